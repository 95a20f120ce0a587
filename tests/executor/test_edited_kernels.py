"""Mistakes planted in the PTX of real kernels. Unedited, each of these runs passes in tests/ops."""

import re

import pytest

pytest.importorskip("triton", reason="needs Triton")

import triton

from support.backends import executor_only, posed
from support.executor import Finding
from support.executor.calls import executing_calls
from topkern import _ops
from topkern._core.settings import override
from topkern._measure.offline import tactics_of
from topkern._testing.case import WrongResult

pytestmark = executor_only

CASES = {case.name: case for case in _ops.checks()}
WIDE_FP8, WIDE = ("prefill-wide-fp8", "gluon_wide_fp8"), ("prefill-narrow-bf16", "gluon_wide")
NARROW = "prefill-narrow-bf16", "gluon_narrow"
GRID_WAIT = r"griddepcontrol\.wait[^;]*;"
PROXY_FENCE = r"fence\.proxy[^;]*;"


def run_edited(case, kernel, old, new, tactic=None):
    with (
        executing_calls(posed("sm90"), lambda ptx: re.sub(old, new, ptx)),
        override(device=posed("sm90"), kernel=kernel, tactic=tactic),
    ):
        return CASES[case].run("cpu")


@pytest.mark.parametrize(
    ("run", "old", "new"),
    [
        pytest.param(WIDE_FP8, "0x6420", "0x4620", id="bytes swapped in inline PTX"),
        pytest.param(WIDE_FP8, r"(ldmatrix\S*)\.trans", r"\1", id="ldmatrix not transposed"),
        pytest.param(NARROW, "1, 1, 1, 0;", "1, 1, 0, 0;", id="wgmma operand not transposed"),
    ],
)
def test_a_wrong_layout_gives_wrong_values(run, old, new):
    with pytest.raises((WrongResult, Finding)):
        run_edited(*run, old, new)


@pytest.mark.parametrize(
    ("run", "old", "new", "complaint"),
    [
        pytest.param(WIDE, r"(wgmma.wait_group\S*\s+)0", r"\g<1>1", "unfinished accumulator", id="wgmma not awaited"),
        pytest.param(WIDE, PROXY_FENCE, "", "no proxy fence:", id="no proxy fences"),
        pytest.param(WIDE, r"(mbarrier.init.*), 129", r"\1, 130", "deadlock", id="one arrival too few"),
        pytest.param(NARROW, r"cp\.async\.wait_group[^;]*;", "", "race", id="cp.async not awaited"),
        pytest.param(
            ("indexer-decode-fp8", "gluon_decode"), GRID_WAIT, "", "race between grids",
            id="no wait for the grid before",
        ),
        pytest.param(
            ("route-softmax", "triton_route"), GRID_WAIT, "", "before griddepcontrol.wait",
            id="no wait for the caller's kernel",
        ),
        pytest.param(
            ("moe-many-tokens-fp8", "gluon_grouped"), r"\.release\.", ".relaxed.", "race between grids",
            id="a relaxed counter",
        ),
    ],
)  # fmt: skip
def test_a_missing_order_is_found(run, old, new, complaint):
    with pytest.raises(Finding, match=complaint):
        run_edited(*run, old, new)


@pytest.mark.parametrize(("run", "file"), [(WIDE, "gluon_wide.py"), (("topk-long-rows", "triton_topk"), "topk.py")])
def test_a_race_names_its_source_lines_once_a_file_s_barriers_are_gone(run, file, monkeypatch):
    monkeypatch.setattr(CASES[run[0]].operation, "plans", {})
    barrier = rf"(// {file}:.*\n(?:(?!\s*\.loc).*\n)*?)\s*bar\.sync[^;]*;"
    with triton.knobs.compilation.scope(), pytest.raises(Finding, match=r"race: \S+ at \w+\.py:\d+.* AFTER \S+ at "):
        triton.knobs.compilation.disable_line_info = False
        run_edited(*run, barrier, r"\1")


def test_only_a_tactic_that_says_so_may_omit_the_fence_after_cp_async():
    case, name = NARROW
    (kernel,) = (kernel for kernel in CASES[case].operation.kernels if kernel.name == name)
    unfenced = next(tactic for tactic in tactics_of(CASES[case], kernel, posed("sm90")) if not tactic.fenced)
    assert run_edited(*NARROW, "^", "", unfenced) > 0
    with pytest.raises(Finding, match=r"no proxy fence after cp\.async"):
        run_edited(*NARROW, PROXY_FENCE, "")
