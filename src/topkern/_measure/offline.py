"""Compiling kernels for any GPU with no GPU at hand, and reading the machine code.

    python -m topkern._measure.offline sm90 [CASE...] [--kernel NAME] [--tactics] [--dump DIR] [--hash] [--json]

The public function runs on meta tensors with launches replaced by compilation, so a kernel is specialised exactly as
in a real call. TRITON_INTERPRET must be off.
"""

import argparse
import contextlib
import hashlib
import json
import re
import subprocess
import tempfile
import types
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.runtime.jit import JITFunction

from topkern import _ops
from topkern._core.backends import GLUON
from topkern._core.device import Device
from topkern._core.dispatch import Kernel
from topkern._core.settings import override
from topkern._core.unstable import triton_compiler
from topkern._measure.machine import call_of, tactics_of
from topkern._testing.case import Case
from topkern._testing.targets import TARGETS

_DRIVERS, _ACTIVE, GPUTarget, get_ptxas = triton_compiler()
_MATRIX_INSTRUCTIONS = r"wgmma\.mma_async\S+|tcgen05\.mma\S+|mma\.sync\S+|v_mfma\w+"
_FLOAT_ATOMICS = r"\b(?:atom|red)\.\S*add\S*\.b?f(?:16|32|64)|atomic_(?:pk_)?add_b?f\d\d"


class Usage(NamedTuple):
    """What one compiled function needs and holds."""

    function: str
    shared_bytes: int
    tensor_memory: int
    threads: int
    registers: int
    spilled_bytes: int
    role_registers: list[int]  # the operands of setmaxnreg, which is dropped silently when they exceed the budget
    matrix_instructions: list[str]
    float_atomics: bool
    warnings: list[str]  # ptxas's notices that it serialised a wgmma, which Triton hides


class Launched(NamedTuple):
    compiled: Any
    grid: tuple[int, ...]
    arguments: dict[str, str]  # those that are passed at run time; the constants are in the code


def _described(x: Any) -> str:
    if isinstance(x, torch.Tensor):
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}@{x.storage_offset()}+{list(x.stride())}"
    if isinstance(x, tuple):
        return f"({', '.join(map(_described, x))})"
    if hasattr(x, "block_shape"):  # a tensor descriptor
        return f"{_described(x.base)} as {list(x.shape)}+{list(x.strides)} in {list(x.block_shape)}"
    return repr(x)


@contextlib.contextmanager
def compile_only(device: Device, launches: list[Launched] | None = None) -> Iterator[list[Any]]:
    """Calls in this block compile for `device` and run nothing. Yields the list of compiled functions.

    `launches` is told how each would have been launched.
    """
    target = GPUTarget("hip", device.arch, 64) if device.is_amd else GPUTarget("cuda", device.capability, 32)
    driver = types.SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: device.arch,  # Triton keys its caches by device
        get_current_stream=lambda index: 0,
    )
    compiled, run = [], JITFunction.run

    def record(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        compiled.append(run(self, *args, grid=grid, warmup=True, **kwargs))
        if launches is not None:
            given = dict(zip(self.arg_names, args, strict=False)) | kwargs
            passed = {p.name: _described(given[p.name]) for p in self.params if p.name in given and not p.is_constexpr}
            launches.append(Launched(compiled[-1], tuple(grid), passed))

    with (
        mock.patch.object(_DRIVERS, _ACTIVE, driver),
        mock.patch.object(JITFunction, "run", record),
        override(device=device),
    ):
        yield compiled


def _tool(name: str, *args: Any) -> str:
    tool = get_ptxas(90) if name == "ptxas" else getattr(triton.knobs.nvidia, name)
    done = subprocess.run([tool.path, *args], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern + r"(\d+)", text)[0])


def machine_code(compiled: Any) -> str:
    if "amdgcn" in compiled.asm:
        return compiled.asm["amdgcn"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cubin").write_bytes(compiled.asm["cubin"])
        return _tool("nvdisasm", "-c", Path(folder, "kernel.cubin"))


def digest(compiled: Any) -> str:
    """Of the instructions alone. Compile without line information, which would change with every edit."""
    return hashlib.sha256(machine_code(compiled).encode()).hexdigest()[:16]


def usage(compiled: Any, assemble_again: bool = False) -> Usage:
    """`assemble_again` reruns ptxas for sm90 to see its warnings, which doubles the time."""
    warnings = []
    if "amdgcn" in compiled.asm:
        code = compiled.asm["amdgcn"]
        registers, spilled = _number(r"\.vgpr_count:\s*", code), _number(r"\.private_segment_fixed_size:\s*", code)
    else:
        code = compiled.asm["ptx"]
        with tempfile.TemporaryDirectory() as folder:
            ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            cubin.write_bytes(compiled.asm["cubin"])
            report = _tool("cuobjdump", "-res-usage", cubin)
            registers, spilled = _number("REG:", report), _number("STACK:", report)
            if assemble_again:
                ptx.write_text(code)
                log = _tool("ptxas", "-v", "--gpu-name=sm_90a", ptx, "-o", cubin)
                warnings = [line for line in log.splitlines() if re.search(r"C75\d\d|Performance Loss", line)]
    facts = compiled.metadata
    return Usage(
        compiled.name,
        facts.shared,
        getattr(facts, "tmem_size", 0) or 0,
        facts.num_warps * facts.target.warp_size,
        registers,
        spilled,
        sorted({int(count) for count in re.findall(r"setmaxnreg\S+\s+(\d+)", code)}),
        sorted(set(re.findall(_MATRIX_INSTRUCTIONS, code))),
        re.search(_FLOAT_ATOMICS, code) is not None,
        warnings,
    )


def compile_case(
    case: Case, kernel: str, device: Device, tactic: Any = None, launches: list[Launched] | None = None
) -> list[Any]:
    """The functions that `kernel` compiles for `case`, by default with its default tactic; none if it declines."""
    with compile_only(device, launches) as compiled, override(kernel=kernel, tactic=tactic):
        if (call := call_of(case, device)).explain().kernel is not None:
            call.run()
    return compiled


def _summary(compiled: Any, facts: Usage) -> str:
    opcodes = Counter(re.findall(r"^\s+/\*\w+\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9]+)", machine_code(compiled), re.MULTILINE))
    shown = ("HGMMA", "QGMMA", "HMMA", "LDGSTS", "LDG", "LDSM", "STSM", "PRMT", "SHFL", "BAR", "STL", "LDL")
    counts = " ".join(f"{name}={opcodes[name]}" for name in shown if opcodes[name])
    sizes = f"shared={facts.shared_bytes} registers={facts.registers} spilled={facts.spilled_bytes}"
    return "\n    ".join([f"{facts.function} {sizes} instructions={opcodes.total()} {counts}", *facts.warnings])


def _fingerprint(launch: Launched) -> dict[str, Any]:
    compiled, facts = launch.compiled, launch.compiled.metadata
    return {
        "function": compiled.name, "digest": digest(compiled), "grid": launch.grid, "warps": facts.num_warps,
        "shared_bytes": facts.shared, "dependent": getattr(facts, "launch_pdl", False), "arguments": launch.arguments,
    }  # fmt: skip


def _report(label: str, kernel: Kernel, launch: Launched, options: argparse.Namespace) -> None:
    compiled = launch.compiled
    if options.hash:
        record = _fingerprint(launch)
        text = " ".join(f"{name}={value}" for name, value in record.items())
    else:
        facts = usage(compiled, assemble_again=kernel.traits is GLUON and "wgmma" in compiled.asm["ptx"])
        record, text = facts._asdict(), "" if options.json else _summary(compiled, facts)
    if options.json:
        print(json.dumps({"case": label, "kernel": kernel.name, **record}), flush=True)
    else:
        print(label, kernel.name, text, flush=True)
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
        for suffix, text in (("ttgir", compiled.asm["ttgir"]), ("asm", machine_code(compiled))):
            (options.dump / f"{label}.{compiled.name}.{suffix}").write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("cases", nargs="*", help="beginnings of case names; by default, all cases that CI compiles")
    parser.add_argument("--kernel", default="", help="the beginning of a kernel's name")
    parser.add_argument("--tactics", action="store_true", help="compile every tactic, not only the default")
    parser.add_argument("--dump", type=Path, help="write each function's TTGIR and machine code into this folder")
    parser.add_argument("--hash", action="store_true", help="print each launch's digest of code, grid and arguments")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each function")
    options = parser.parse_intermixed_args()
    if options.hash:
        triton.knobs.compilation.disable_line_info = True
    cases = {case.name: case for case in _ops.compiled()}
    if options.cases:
        known = {case.name: case for case in _ops.checks() + _ops.benchmarks(full=True)} | cases
        cases = {name: case for name, case in known.items() if name.startswith(tuple(options.cases))}
    device = TARGETS[options.target]
    for case in cases.values():
        for kernel in case.operation.kernels:
            if not kernel.traits.is_for_gpus or not kernel.name.startswith(options.kernel):
                continue
            for i, tactic in enumerate(tactics_of(case, kernel, device) if options.tactics else [None]):
                if tactic is not None and not options.json:
                    print(tactic)
                launches: list[Launched] = []
                compile_case(case, kernel.name, device, tactic, launches)
                for launch in launches:
                    _report(f"{case.name}.{i}" if i else case.name, kernel, launch, options)


if __name__ == "__main__":
    main()
