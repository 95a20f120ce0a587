"""Every kernel compiles for every target, fits it, and keeps the instructions that make it fast. No GPU is needed.

Compiling runs in a subprocess, since the interpreter cannot be switched off once Triton is imported. To repeat sm90
on other versions of Triton, list their `pip install --target` folders in TOPKERN_TEST_TRITONS, as in PATH.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import topkern
from support.backends import needs_triton
from support.processes import OTHER_TRITONS, printed_by
from topkern import _ops
from topkern._core.operation import OPERATIONS
from topkern._testing.targets import TARGETS

pytestmark = needs_triton

# sm86 gets sm80's instructions and sm120's shared memory, and sm89 nearly sm120's code. sm100 has the most room.
SLOW = "sm86", "sm89", "sm100"
MAX_THREADS = 1024
TENSOR_MEMORY_COLUMNS = 512
# Bytes of stack for a thread. The first row whose beginnings match the kernel's and the target's names applies.
SPILL_LIMITS = [
    ("gluon_decoding", "sm90", 192),
    ("gluon_grouped", "sm90", 32),
    ("gluon_narrow", "sm90", 64),
    ("gluon_wide", "sm90", 256),
    ("triton_attend", "", 640),
    ("triton_grouped", "sm90", 64),
    ("triton_indexer", "sm90", 16),
    ("triton_topk", "", 128),
    ("", "", 0),
]


def compile_offline(target, *options, triton_folder=None):
    """One record for each compiled function."""
    printed = printed_by("-m", "topkern._measure.offline", target, "--json", *options, triton_folder=triton_folder)
    return [json.loads(line) for line in printed.splitlines()]


def assert_complete(records, backend):
    """Operations of one family share kernels."""
    family_of = {case.name: case.operation.kernels[0].package for case in _ops.compiled()}
    listed = {tuple(k) for op in OPERATIONS.values() for k in op.kernels if k.backend == backend}
    assert {(family_of[record["case"]], record["kernel"]) for record in records} == listed


def misfits(record, target):
    is_topk = record["function"] in ("rank", "_mark_share")  # the indexer's and the sketch's own copies
    name = "triton_topk" if is_topk else record["kernel"]
    spills = next(n for kernel, arch, n in SPILL_LIMITS if name.startswith(kernel) and target.startswith(arch))
    limits = {
        "shared_bytes": TARGETS[target].shared_bytes,
        "threads": MAX_THREADS,
        "tensor_memory": TENSOR_MEMORY_COLUMNS,
        "spilled_bytes": spills,
    }
    yield from (f"{name} is {record[name]}, over {limit}" for name, limit in limits.items() if record[name] > limit)
    if record["float_atomics"]:
        yield "a floating-point atomic add makes its bits vary from run to run"


def slow_paths(record, ttgir):
    """What the compiler does to a Gluon function without a word."""
    instructions = record["matrix_instructions"]
    if instructions or "ttng.warp_group_dot" in ttgir or "tt.dot" in ttgir:
        wgmmas = [name for name in instructions if name.startswith("wgmma")]
        if not wgmmas:
            yield f"it multiplies without wgmma: {instructions}"
        elif "fp8" in record["case"] and not any("e4m3" in name for name in wgmmas):
            yield f"no wgmma takes e4m3: {wgmmas}"
    if "ttg.warp_specialize" in ttgir and not record["role_registers"]:
        yield "setmaxnreg was dropped: the roles ask for more registers than there are"
    yield from record["warnings"]


def assert_none(records, find_faults):
    faults = [f"{r['case']} {r['kernel']} {r['function']}: {fault}" for r in records for fault in find_faults(r)]
    assert not faults, "\n".join(faults)


@pytest.fixture(params=[None, *(OTHER_TRITONS or ["unset"])], ids=lambda folder: Path(folder or "installed").name)
def triton_folder(request):
    if request.param and not OTHER_TRITONS:
        pytest.skip("TOPKERN_TEST_TRITONS names no other version of Triton")
    return request.param


def test_gluon_kernels_on_hopper(triton_folder, tmp_path):
    records = compile_offline("sm90", "--kernel", "gluon", "--dump", tmp_path, triton_folder=triton_folder)
    assert_complete(records, "gluon")

    def ttgir(record):
        return (tmp_path / f"{record['case']}.{record['function']}.ttgir").read_text()

    assert_none(records, lambda record: [*misfits(record, "sm90"), *slow_paths(record, ttgir(record))])


@pytest.mark.slow
@pytest.mark.parametrize("which", ["", "--tactics"], ids=["every-case", "every-tactic"])
def test_other_forms_of_the_gluon_kernels_fit_and_keep_their_wgmmas(triton_folder, which):
    records = compile_offline("sm90", which, "--kernel", "gluon", triton_folder=triton_folder)
    assert records and all(record["shared_bytes"] <= TARGETS["sm90"].shared_bytes for record in records)
    assert_none(records, lambda record: record["warnings"])


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
def test_a_digest_follows_the_code_and_not_the_file_that_holds_it(target, tmp_path):
    def launches(case):
        return compile_offline(target, case, "--hash")

    (first,), others = launches("merge-two-parts"), launches("merge")
    assert first in others and len({launch["digest"] for launch in others}) > 1
    assert len(first["grid"]) == 3 and any("float32[" in value for value in first["arguments"].values())

    moved = shutil.copytree(Path(topkern.__file__).parent, tmp_path / "topkern") / "_ops/merge/triton_merge.py"
    moved.write_text("\n\n" + moved.read_text())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        patch.setenv("TRITON_DISABLE_LINE_INFO", "0")
        assert launches("merge-two-parts") == [first]


def test_triton_kernels_on_hopper(triton_folder):
    records = compile_offline("sm90", "--kernel", "triton", triton_folder=triton_folder)
    assert_complete(records, "triton")
    assert_none(records, lambda record: misfits(record, "sm90"))


@pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in TARGETS if name != "sm90"],
)
def test_other_targets_get_every_triton_kernel_and_no_gluon(target):
    records = compile_offline(target)
    assert_complete(records, "triton")
    assert_none(records, lambda record: misfits(record, target))
