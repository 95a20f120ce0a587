"""The `topkern` command."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import topkern
from topkern import _startup
from topkern._cli import bench, check, generate, info, tune
from topkern._cli.output import printable
from topkern._measure.workers import one_line

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
for _command in (bench.bench, check.check, generate.generate, info.info, tune.tune):
    app.command()(_command)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """GPU and CPU kernels for serving sparse, long-context language models."""
    if version or context.invoked_subcommand is None:
        print(f"topkern {topkern.__version__}" if version else context.get_help())
        raise typer.Exit


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A command fails by raising; the error is printed as one line."""
    try:
        _startup.finish()
        status = typer.main.get_command(app).main(args, "topkern", standalone_mode=False) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has gone, and Python would try to flush once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except Exception as error:
        print(f"topkern: {printable(_message(error))}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    if status == 130:
        print("topkern: interrupted", file=sys.stderr)
    return status


def _message(error: Exception) -> str:
    if hasattr(error, "format_message"):  # a usage error; its class is private to some versions of Typer
        return " ".join(error.format_message().split())
    if isinstance(error, (ValueError, TypeError, OSError, ImportError, NotImplementedError)) and str(error):
        return " ".join(str(error).split())
    return one_line(error)
