"""The CPU's benchmark: its inputs, its peers' results and its order of calls. No test depends on a time."""

import itertools

import pytest
import torch
from measure import small_layers

from support.backends import needs_vectors
from topkern._measure.bench import PlannedRow
from topkern._measure.cpu import kt, memory, run
from topkern._measure.cpu.turns import MOST_ROUNDS, Contender, Turns
from topkern._measure.cpu.workloads import workloads
from topkern._measure.roofline import Ceilings
from topkern._ops.moe import reference
from topkern._testing.case import Sampler, WrongResult, relative_error

SMALL = {workload.case.name: workload for workload in small_layers.workloads()}
CEILINGS = Ceilings(1, None, 1)


def test_the_cases_have_the_sizes_of_real_layers():
    cases = {workload.case.name: workload.case for workload in workloads()}
    assert len(cases) == 21 and cases["moe-large-1"].inputs(Sampler("meta"))["w13"].shape == (16, 4096, 7168)
    assert cases["moe-small-1"].nbytes == pytest.approx(8 * 3 * 2048 * 768, rel=0.01)
    assert cases["sparse-decode-128"].flops == 2 * 2048 * 128 * (576 + 512)


@pytest.mark.parametrize("layer", ["moe-24", "moe-mxfp4-24"])
def test_rotated_experts_differ_and_have_the_reference_s_result(layer):
    case = SMALL[layer].case
    inputs = case.inputs(Sampler("cpu"))
    want = SMALL[layer].task(inputs).weights.exact(inputs["topk_weights"], inputs["topk_ids"])
    assert relative_error(reference.fused_moe(**inputs), want) < 1e-12
    for name in ("w13", "w2", "w13_scale", "w2_scale"):
        with pytest.raises(WrongResult):
            case.verify(inputs, reference.fused_moe(**inputs | {name: inputs[name][:1].expand_as(inputs[name])}))


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(("peer", "limit"), [("pytorch", 2e-2), ("ggml", 3e-2), ("kt", 5e-2)])
def test_every_route_of_a_peer_computes_the_case(peer, limit, name):
    if not (module := run.peer(peer)).is_installed():
        pytest.skip(f"{module.NAME} is not installed; benchmarks/install_cpu_peers.sh installs it")
    task = SMALL[name].task(SMALL[name].case.inputs(Sampler("cpu")))
    assert bool(module.routes(task)) == {"kt": "moe" in name, "pytorch": "mxfp4" not in name, "ggml": True}[peer]
    for part in (task, task.sample()):
        limit = 0.1 if name == "indexer" else limit  # a sample has 32 keys to miss
        errors = {route: part.error(make()()) for route, make in module.routes(part).items()}
        assert all(error < limit for error in errors.values()), errors


@pytest.mark.parametrize("name", ["mla-4", "decode-4", "prefill-4"])
def test_peers_are_given_the_attention_that_topkern_computes(name):
    case = SMALL[name].case
    inputs = case.inputs(Sampler("cpu"))
    assert SMALL[name].task(inputs).error(case.function(**inputs)[0].view(-1, 1, 4, 512)) < 4e-3


@pytest.mark.parametrize(
    ("flags", "best"),
    [
        ("sse2", None),
        ("avx2 fma amx_tile", "avx2"),
        ("avx2 fma avx512f avx512bw avx512_vnni avx512vbmi", "avx512_vbmi"),
        (" ".join(kt.BUILDS.values()), "amx"),
    ],
)
def test_kt_kernel_s_build_follows_the_cpu_s_flags(flags, best):
    assert next(iter(kt.builds_for(set(flags.split()))), None) == best


@needs_vectors
@pytest.mark.parametrize("way", memory.WAYS)
def test_a_plain_read_meets_every_word_once(way):
    words = torch.randint(1000, (16 * 16 * 301,), dtype=torch.int32)
    assert memory.reader(words, *way)().sum() == words.sum()


def raced(seconds, rounds=3, **durations):
    """Contenders are named team_route, and the clock moves only by their durations. Returns them, and what happened."""
    now, events = [0.0], []

    def contender(name, duration):
        def call():
            events.append(name)
            now[0] += duration

        wake = (lambda: events.append("wake")) if name.startswith("pool") else None
        return Contender(*name.split("_"), call, wake, is_peer=not name.startswith("ours"))

    contenders = {name: contender(name, duration) for name, duration in durations.items()}
    turns = Turns(lambda: events.append("evict"), lambda: events.append("settle"), lambda: now[0])
    turns.race(list(contenders.values()), rounds, seconds)
    return contenders, events


def test_contenders_take_turns_on_cold_caches_and_a_foreign_pool_runs_alone():
    _, events = raced(0, rounds=2, ours_a=0.01, pool_a=0.01)
    assert events == ["evict", "ours_a", "evict", "settle", "wake", "pool_a", "settle"] * 2


def test_only_a_peer_s_hopeless_routes_are_dropped_and_a_first_short_call_does_not_count():
    contenders, _ = raced(99, ours_a=0.05, one_a=0.01, one_b=0.012, one_c=0.02, two_a=0.1)
    counts = {name: len(contender.samples) for name, contender in contenders.items()}
    assert counts == dict.fromkeys(contenders, MOST_ROUNDS - 1) | {"one_c": 1}


def test_long_calls_are_repeated_only_by_topkern_and_the_fastest_peers():
    contenders, _ = raced(0, ours_a=9, one_a=1, two_a=1.1, three_a=2)
    assert [len(contender.samples) for contender in contenders.values()] == [3, 3, 3, 1]


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [("crash", "the process died (Killed)"), ("raise", "OSError: no such symbol"), ("zeros", "its result is off by 1")],
)
def test_a_peer_in_trouble_costs_only_its_own_line(monkeypatch, trouble, reason):
    monkeypatch.setenv("SMALL_LAYERS_PEER", trouble)
    bench = run.CpuBench(small_layers.workloads, threads=1, quick=True)
    with run.CpuRunner(bench, ["measure.small_layers", "pytorch"]) as runner:
        row = runner.measure(PlannedRow("mla-4", "a kernel", None, None), CEILINGS)
    assert {side.name: side.failure for side in row.peers} == {"Rogue": reason, "PyTorch": None}
    assert row.peer.name == "PyTorch" and row.ratio() == row.peer.us / row.ours.us
    assert ("measure.small_layers" in runner.peers) == (trouble != "crash")


def test_a_wrong_result_of_ours_gets_no_time(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(run, "Turns", lambda evict: Turns(lambda: None, clock=lambda: next(ticks)))
    monkeypatch.setattr("topkern._ops.mla.cases.reference.mla_decode", lambda q, **rest: (q[..., :512].double(),))
    bench = run.CpuBench(small_layers.workloads, torch.get_num_threads())
    row = bench.measure(PlannedRow("mla-4", "a kernel", None, None), CEILINGS, ["pytorch"])
    assert "is off by" in row.ours.failure and row.ours.us is None and row.ratio() is None
