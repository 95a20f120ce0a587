"""Building C++ into libraries, which are kept by their text's hash so that workers and runs share them."""

import ctypes
import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock

from topkern._core.processor import host_unit

SOURCES = Path(__file__).with_name("machine")
CACHE = Path(__file__).parents[3] / ".pytest_cache" / "executor"
FLAGS = "-std=c++20 -O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -fwrapv -shared -fPIC"


def build(text, headers):
    """`headers` are the files of machine/ that `text` includes."""
    everything = [FLAGS, repr(host_unit()), text, *((SOURCES / header).read_text() for header in headers)]
    path = CACHE / f"{hashlib.sha256(''.join(everything).encode()).hexdigest()[:24]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                partial = path.with_suffix(".part")
                command = ["g++", *FLAGS.split(), f"-I{SOURCES}", "-x", "c++", "-", "-o", partial]
                subprocess.run(command, input=text, text=True, check=True)
                partial.rename(path)
    return ctypes.CDLL(str(path))
