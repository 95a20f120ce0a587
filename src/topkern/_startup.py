"""While the `topkern` command imports PyTorch, which takes seconds, Ctrl-C ends it at once and with no traceback."""

import os
import signal
import sys

_program = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
_is_command = os.path.basename(_program) == "topkern" and signal.getsignal(signal.SIGINT) is signal.default_int_handler
if _is_command:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish() -> None:
    """From here on, Ctrl-C raises KeyboardInterrupt again."""
    if _is_command:
        signal.signal(signal.SIGINT, signal.default_int_handler)
