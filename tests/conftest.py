"""With no GPU, Triton kernels run in the interpreter, and with `-m ptx` their compiled code runs in the executor.

The interpreter must be chosen before Triton is imported, so one process cannot do both.
"""

import gc
import importlib.util
import os
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# What the developer has tuned must not change a test's kernels, nor a test the developer's file.
_cache_folder = tempfile.TemporaryDirectory(prefix="topkern-tests-")
os.environ["TOPKERN_CACHE_DIR"] = _cache_folder.name
os.environ.pop("TOPKERN_TUNING_FILE", None)
# Compiled CPU code is keyed by its source, so workers and runs may share it.
_code_folder = Path(__file__).parents[1] / ".pytest_cache" / "cpu"
_code_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
Path(_cache_folder.name, "cpu").symlink_to(_code_folder)

OTHER_VECTOR_UNITS = "avx2", "avx512", "neon"
# These spend their time on compilers and child processes.
THOROUGH = (
    "cli/test_command.py",
    "compat/test_attention_vectors.py",
    "distributed/test_distributed.py",
    "examples/",
    "launcher/",
    "measure/",
    "test_compile.py",
    "test_packaging.py",
    "tuning/test_operations.py",
    "tuning/test_ranks.py",
    "tuning/test_warmup.py",
    "vector/test_compiling.py",
)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "vectors: replays a peer's recorded call, on the GPU if there is one")
    if torch.cuda.is_available():
        return
    if config.option.markexpr.split()[:1] == ["ptx"]:
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # compiling takes a fifth less time
    else:
        os.environ["TRITON_INTERPRET"] = "1"
        if importlib.util.find_spec("triton"):
            from support import strict_interpreter

            strict_interpreter.install()


def pytest_collection_finish():
    """Tracing a kernel makes many objects, and full collections over all that is imported took a fifth of the time."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 50)


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


def _has_parameter(item, *beginnings):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and value.partition("_")[0] in beginnings for value in values)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if needs_compiler := _has_parameter(item, "triton", "gluon"):
            item.add_marker(pytest.mark.ptx)
        is_simulated = (needs_compiler and not torch.cuda.is_available()) or _has_parameter(item, *OTHER_VECTOR_UNITS)
        if is_simulated or item.nodeid.removeprefix("tests/").startswith(THOROUGH):
            item.add_marker(pytest.mark.thorough)
    items.sort(key=lambda item: item.path.name != "test_compile.py")  # the longest first, so that no worker ends idle
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="takes minutes; run with --slow"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test that the interpreter leaves to the executor must not be left out there too."""
    from support.backends import NOT_INTERPRETED

    report = yield
    if report.skipped and NOT_INTERPRETED in str(report.longrepr) and not item.get_closest_marker("ptx"):
        report.outcome, report.longrepr = "failed", "this test runs Gluon, so it needs @pytest.mark.ptx"
    return report
