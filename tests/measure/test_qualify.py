"""benchmarks/qualify.py, on cases that take no time."""

import functools
import itertools
import json
import runpy
import time
import types
from fnmatch import filter as matching

import pytest
import torch
from measure import troubles

from support.backends import needs_triton
from topkern import _ops
from topkern._measure.bench import Bench, PlannedRow, Row, Side
from topkern._measure.check import Check
from topkern._measure.cpu.workloads import workloads
from topkern._testing.targets import TARGETS

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def script(pytestconfig):
    return runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "qualify.py"))


@pytest.fixture
def qualify(script, tmp_path, capsys):
    def run(checks, cases, seconds=600):
        bench = Bench(functools.partial(troubles.named, *cases), CPU, True, None, troubles.FixedTimer)
        source = functools.partial(troubles.named, *checks)
        status = script["qualify"](source, bench, tmp_path / "results.json", seconds, time.monotonic())
        return status, capsys.readouterr().out

    return run


def test_failures_are_shown_and_the_rest_is_kept_for_the_next_run(qualify, tmp_path):
    status, out = qualify(["OK1-fp32", "WRONG-fp32"], ["NAN-fp32", "OK2-fp32"])
    assert status == 1
    assert "FAILED merge_attention's torch_merge on WRONG-fp32: out's worst row" in out and "FAILED NAN-fp32" in out
    assert json.loads((tmp_path / "results.json").read_text())["rows"]["OK2-fp32"]["ours"]["us"] == 10

    status, out = qualify(["OK1-fp32"], ["OK2-fp32"], seconds=1e-6)
    assert status == 0 and "10.0 us" in out and "Everything was reached" in out


def test_what_the_time_did_not_reach_is_open_and_no_failure(qualify):
    status, out = qualify(["OK1-fp32"], ["HANG-fp32"], seconds=0.5)
    assert status == 3 and "are open" in out and "FAILED" not in out


@pytest.mark.parametrize("text", ["notes", "[1]", '{"rows": {}}'])
def test_a_foreign_file_is_not_overwritten(qualify, tmp_path, text):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ValueError, match=r"--json names .* did not write"):
        qualify(["OK1-fp32"], ["OK1-fp32"])
    assert (tmp_path / "results.json").read_text() == text


def timed(script, tmp_path, row):
    runner = types.SimpleNamespace(bench=Bench(list, CPU), run=lambda job: None, measure=lambda entry, ceilings: row)
    results, entries = (
        script["Results"](tmp_path / "results.json", "a machine", True),
        [PlannedRow(row.case, "ours", None, "r")],
    )
    script["time_all"](runner, entries, results)
    return entries, results


def test_a_failed_peer_does_not_cost_our_time_and_is_tried_again(script, tmp_path, capsys):
    row = Row("OK1-fp32", None, Side("ours", us=10), Side("Rival", failure="no luck"))
    entries, results = timed(script, tmp_path, row)
    failure, figures = capsys.readouterr().out.splitlines()
    assert failure == "FAILED OK1-fp32, Rival: no luck" and "10.0 us" in figures
    assert json.loads(results.path.read_text())["rows"]["OK1-fp32"]["ours"]["us"] == 10
    assert not results.is_timed(entries[0])


@pytest.mark.parametrize(("ours", "ending"), [(Side("ours", us=10), "; ready"), (Side("ours", failure="hung"), "")])
def test_a_kernel_is_ready_only_if_its_cases_were_timed_too(script, tmp_path, capsys, ours, ending):
    entries, results = timed(script, tmp_path, Row("OK1-fp32", None, ours))
    check = Check("merge_attention", "ours", "OK2-fp32")
    results.errors[script["label"](check)] = 0.0
    script["report"]([check], entries, results)
    assert f"ours: 1 of 1 checks passed, {int(bool(ending))} of 1 cases timed{ending}\n" in capsys.readouterr().out


def test_verdicts(script):
    def verdict(case, ratio):
        return script["verdict"]({"case": case, "ratio": ratio, "ours": {"us": 21}, "read_us": 20})

    assert verdict("SP1-fp8", 1.5) == "least 1.45 met; goal 1.8 missed"
    assert verdict("MB-1-fp8", 1.8) == "least 1.85 MISSED; 1.05 plain reads, goal 1.1 met"
    assert verdict("moe-large-1", 2) == "least 1.15 met; 1.05 plain reads, most 1.3 met, goal 1.05 met"
    assert verdict("MD-1-mxfp4", None) == "1.05 plain reads, goal 1.1 met"
    assert verdict("SP1-fp8", None) == verdict("TK1-fp32", 2) == ""
    row = {"case": "sketch", "ratio": 3, "ours": {"us": 10}, "peers": [{"name": "PyTorch", "us": 60}]}
    assert script["verdict"](row) == "6.00x PyTorch, least 5 met; goal 8 missed"


def test_every_case_of_a_cpu_has_a_target(script):
    assert all(script["target_of"](workload.case.name) for workload in workloads())


@pytest.mark.parametrize(("read_us", "status"), [(20, 0), (10, 1)])
def test_a_result_of_bench_is_judged(script, tmp_path, capsys, read_us, status):
    row = {"case": "moe-small-1", "ours": {"name": "cpu_moe", "us": 24, "failure": None}, "peer": {"name": "ggml"}}
    row |= {"ratio": 2, "roofline": 0.5, "read_us": read_us}
    (path := tmp_path / "bench.json").write_text(json.dumps({"rows": [row]}))
    assert script["main"](["--judge", str(path)]) == status
    assert f"2.00x ggml  least 1.15 met; {24 / read_us:.2f} plain reads" in capsys.readouterr().out


@needs_triton
def test_on_hopper_every_target_has_a_case_with_a_peer(script, tmp_path):
    entries = script["ordered_entries"](functools.partial(_ops.benchmarks, full=True), TARGETS["sm90"], tmp_path)
    cases = [entry.case for entry in entries if entry.peer] + [workload.case.name for workload in workloads()]
    alone = [entry.case for entry in entries if not entry.peer]
    assert all(matching(cases if "least" in goal else alone, pattern) for pattern, goal in script["TARGETS"].items())
    assert entries[0].case == "SP1-fp8"
    families = [family for family, _ in itertools.groupby(entry.case[:2].rstrip("123") for entry in entries)]
    assert families[:4] == ["SP", "DD", "Q", "MA"]
