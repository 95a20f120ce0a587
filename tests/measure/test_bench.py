import functools
import sys
import types

import pytest
import torch
from measure import troubles

from support.backends import needs_triton
from topkern import _ops, merge_attention
from topkern._measure import plot
from topkern._measure.bench import Bench, PlannedRow, Row, Runner, Side, plan_entries, select
from topkern._measure.peers import Rival
from topkern._measure.roofline import Ceilings
from topkern._testing.targets import TARGETS

CEILINGS = Ceilings(matmul_tflops=1, fp8_tflops=None, read_gbps=1)  # 4 us for the 4000 bytes of a troubled case
BENCH = Bench(troubles.cases, torch.device("cpu"), make_timer=troubles.FixedTimer)


def entry(case, peer=None):
    return PlannedRow(case, "torch_merge", None, peer)


@pytest.fixture
def add_peer(monkeypatch):
    def add(name, spoil=lambda result: result, build=None, winner=None):
        def prepare(case, inputs, bundle):
            return Rival(lambda: spoil(merge_attention(**inputs)), functools.partial(case.verify, inputs), winner)

        adapter = types.SimpleNamespace(NAME=name.upper(), FILES=(), BUILD=build, prepare=prepare)
        monkeypatch.setitem(sys.modules, f"peer_adapters.{name}", adapter)
        return name

    return add


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["sp1"], ["SP1-bf16", "SP1-fp8"]),
        (["SP2-BF16"], ["SP2-bf16"]),
        (["Q1", "dd3-fp8", "q1-bf16"], ["Q1-bf16", "DD3-fp8"]),
    ],
)
def test_names_select_cases_or_their_variants(names, chosen):
    assert [case.name for case in select(_ops.benchmarks(full=False), names)] == chosen


def test_a_family_s_name_selects_its_labels():
    assert [case.name for case in select(_ops.benchmarks(full=False), ["q"])] == ["Q1-bf16", "Q2-bf16", "Q3-bf16"]


@pytest.mark.parametrize("name", ["S", "SP1-", "SP11", ""])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(ValueError, match=f"no case is named '{name}'; the cases are .*SP1-bf16, SP1-fp8"):
        select(_ops.benchmarks(full=False), ["SP1", name])


@needs_triton
@pytest.mark.parametrize(
    ("arch", "backend", "kernel"),
    [("sm90", None, "gluon_wide"), ("sm90", "triton", "triton_attend"), ("sm100", None, "triton_attend"),
     ("sm100", "gluon", None)],
)  # fmt: skip
def test_a_case_gets_one_row_with_the_kernel_that_dispatch_chooses(arch, backend, kernel):
    entries = plan_entries(select(_ops.benchmarks(full=True), ["SP1-bf16"]), TARGETS[arch], backend, has_bundle=False)
    assert [(item.kernel, item.forced) for item in entries] == [(kernel, backend)]


def test_a_row_holds_both_sides_of_both_timings(add_peer):
    row = BENCH.measure(entry("OK1-fp32", add_peer("fair")), CEILINGS)
    assert (row.ours.us, row.ours.sustained_us, row.ours.host_us, row.peer.name) == (10, 12, 7, "FAIR")
    assert (row.roofline, row.bound, row.ratio(), row.ratio("sustained_us")) == (0.4, "memory", 1.5, 2)
    assert 0 < row.ours.error == row.peer.error < 1e-6


def test_a_peer_that_chooses_among_kernels_is_named_by_its_winner(add_peer):
    assert BENCH.measure(entry("OK1-fp32", add_peer("fair", winner="Second")), CEILINGS).peer.name == "Second"


def test_quick_leaves_out_the_sustained_timing(add_peer):
    bench = Bench(troubles.cases, BENCH.device, quick=True, make_timer=troubles.FixedTimer)
    row = bench.measure(entry("OK1-fp32", add_peer("fair")), CEILINGS)
    assert (row.ratio(), row.ours.sustained_us, row.ratio("sustained_us")) == (1.5, None, None)


def test_a_wrong_result_gets_no_time():
    row = BENCH.measure(entry("WRONG-fp32"), CEILINGS)
    assert (row.ours.us, row.roofline) == (None, None)
    assert "off by 0.1" in row.ours.failure


def test_a_wrong_peer_gives_no_ratio(add_peer):
    row = BENCH.measure(entry("OK1-fp32", add_peer("wrong", lambda result: (2 * result[0], result[1]))), CEILINGS)
    assert (row.ours.us, row.ratio()) == (10, None)
    assert "off by 1" in row.peer.failure


@pytest.mark.parametrize("good_calls", [0, 1], ids=["at-once", "when-captured"])
def test_a_peer_that_raises_does_not_cost_our_time(add_peer, good_calls):
    fates = iter([True] * good_calls + [False])
    peer = add_peer("broken", lambda result: result if next(fates) else troubles.fail())
    row = Runner(BENCH).measure(entry("OK1-fp32", peer), CEILINGS)
    assert (row.ours.us, row.ours.failure, row.ratio()) == (10, None, None)
    assert (row.peer.name, row.peer.failure) == ("BROKEN", "RuntimeError: CUDA error: out of luck")


def test_our_failure_is_not_blamed_on_the_peer(add_peer):
    row = Runner(BENCH).measure(entry("RAISE-fp32", add_peer("fair")), CEILINGS)
    assert (row.ours.failure, row.peer) == ("RuntimeError: CUDA error: out of luck", None)


def test_a_child_never_holds_two_builds_of_flash_mla(add_peer, monkeypatch):
    runner, log = Runner(BENCH), []
    monkeypatch.setattr(runner.worker, "stop", lambda: log.append("new child"))
    for name, build in (("a", "one"), ("b", None), ("a", "one"), ("c", "two"), ("b", None), ("a", "one")):
        log.append(runner.measure(entry("OK1-fp32", add_peer(name, build=build)), CEILINGS).peer.name)
    assert log == ["A", "B", "A", "new child", "C", "B", "new child", "A"]


def test_a_crash_in_a_child_loses_no_other_row():
    entries = [entry("CRASH-fp32"), PlannedRow("OK1-fp32", None, "gluon", None), entry("OK2-fp32")]
    with Runner(BENCH, processes=1) as runner:
        assert list(runner.compile(entries)) == entries[::2]
        crashed, declined, timed = (runner.measure(item, CEILINGS) for item in entries)
    assert "illegal memory access" in crashed.ours.failure
    assert declined.ours == Side(None)
    assert timed.roofline == 0.4


def test_the_figure_shows_ratios_where_there_is_a_peer_and_the_roofline_elsewhere():
    pytest.importorskip("matplotlib")
    rows = [
        Row("SP1-fp8", "gluon", Side("gluon_wide", us=10), Side("q8kv8", us=15), floor_us=5),
        Row("SP2-fp8", None, Side("triton_attend", failure="wrong")),
        Row("TK1-fp32", None, Side("triton_topk", us=10), floor_us=4),
    ]
    panels = [
        (axes.get_yticklabels()[0].get_text(), [bar.get_width() for bar in axes.patches], axes.texts[0].get_text())
        for axes in plot.figure(rows, "a title").axes
    ]
    assert panels == [("SP1-fp8", [1.5], "1.50x q8kv8"), ("TK1-fp32", [40], "40%")]
