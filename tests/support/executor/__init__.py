"""Runs the PTX that Triton compiles on the CPU, with host pointers as device pointers. The interpreter must be off.

    with executing(Executor(TARGETS["sm90"])):
        kernel[grid](cpu_tensor, ...)    # raises Finding where a GPU could misbehave

    driver.py      the Triton driver            parser.py       PTX as statements
    launch.py      arguments, and one grid      opcodes.py      which operation of the machine an opcode is
    calls.py       rules for topkern's calls    arithmetic.py   the opcodes that touch registers alone
    native.py      building the C++             program.py      statements as the machine's instructions
    machine/       the GPU; machine.cpp lists its parts

CONTRIBUTING.md says what it checks and what it cannot see.
"""

from support.executor.driver import Executor, executing
from support.executor.launch import Finding

__all__ = ["Executor", "Finding", "executing"]
