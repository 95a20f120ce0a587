"""FlashInfer's autotuner interface, with runners as its users write them."""

import dataclasses
import inspect

import pytest
import torch

from support.tuning import entries_in, nothing_tuned  # noqa: F401
from topkern import explain, merge_attention, moe_route
from topkern._measure.timing import Captured, Timing
from topkern._tuning import store
from topkern._tuning.session import Session
from topkern.compat import flashinfer
from topkern.compat.flashinfer import (
    AutoTuner,
    ConstraintSpec,
    DynamicTensorSpec,
    TunableRunner,
    TuningConfig,
    autotune,
)

pytestmark = pytest.mark.filterwarnings("error:topkern")

# As in FlashInfer 0.7.8. search_cache has three more there, all by keyword and for its own use.
SIGNATURES = {
    "autotune": "tune_mode=True, cache=None, tuning_buckets=None, round_up=None, skip_ops=None, "
    "cuda_graph_profile_replays=None, tie_tolerance=None",
    "AutoTuner": "warmup=3, repeat=10, stream_delay_micro_secs=5000",
    "AutoTuner.get": "",
    "AutoTuner.choose_one": "self, custom_op, runners, tuning_config, inputs, **kwargs",
    "AutoTuner.search_cache": "self, custom_op, runners, input_shapes, tuning_config, inputs=None",
    "AutoTuner.save_configs": "self, path",
    "AutoTuner.load_configs": "self, path",
    "AutoTuner.clear_cache": "self",
    "AutoTuner.reset_statistics": "self",
    "TunableRunner.get_valid_tactics": "self, inputs, profile",
    "TunableRunner.get_cache_key_extras": "self, inputs",
    "TunableRunner.forward": "self, inputs, tactic=-1, do_preparation=False, **kwargs",
    "TunableRunner.__call__": "self, inputs, **kwargs",
    "DynamicTensorSpec": "input_idx, dim_idx, gen_tuning_buckets, map_to_tuning_buckets",
    "ConstraintSpec": "input_idx, dim_idx, infer_shape",
    "TuningConfig": "*, dynamic_tensor_specs=(), constraint_specs=(), tensor_initializers=(), use_cold_l2_cache=False, "
    "use_cuda_graph=False, cuda_graph_profile_replays=1, profiling_repeat=None, use_cold_l2_graph_replay=False, "
    "cold_chain_launches=1, value_aware_input_indices=(), profile_arena_input_indices=(), inputs_pre_hook=None, "
    "use_cuda_graph_individual_timing=False",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters_are_flashinfers(name):
    owner, _, member = name.partition(".")
    found = getattr(flashinfer, owner)
    parameters = inspect.signature(getattr(found, member) if member else found).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == f"({SIGNATURES[name]})"


class Meter:
    """A timer that reads what the runner says that its last run cost."""

    spent = 1.0

    def capture(self, call):
        return Captured(call, call())

    def burst(self, contenders):
        return [(contender.replay(), Timing(Meter.spent, 0))[1] for contender in contenders]


real_timer = Session.__init__.__kwdefaults__["make_timer"]


@pytest.fixture(autouse=True)
def metered(monkeypatch):
    monkeypatch.setitem(Session.__init__.__kwdefaults__, "make_timer", lambda device: Meter())
    AutoTuner.get().reset_statistics()


class Runner(TunableRunner):
    """Doubles its first input. A tactic is fastest where it equals the number of rows."""

    def __init__(self, tactics=(2, 4, 8), work=None, cost=None):
        self.tactics, self.log = tactics, []
        self.work_cache = work or (lambda inputs, tactic, **kwargs: 2 * inputs[0].float())
        self.cost_cache = cost or (lambda rows, tactic: 1 if tactic == rows else 2)

    def get_valid_tactics(self, inputs, profile):
        assert profile.get_opt_shapes() == tuple(x.shape if torch.is_tensor(x) else (0,) for x in inputs)
        return list(self.tactics)

    def forward(self, inputs, tactic=-1, do_preparation=False, **kwargs):
        self.log.append((inputs, tactic, do_preparation, kwargs))
        Meter.spent = self.cost_cache(max(len(x) for x in inputs[:4] if torch.is_tensor(x) and not x.is_meta), tactic)
        return self.work_cache(inputs, tactic, **kwargs)


def rounded_down(size):
    return 1 << max(size.bit_length() - 1, 0)


def rows_of(*inputs, buckets=(2, 4, 8), **options):
    spec = DynamicTensorSpec(inputs, (0,) * len(inputs), buckets, rounded_down)
    return TuningConfig(dynamic_tensor_specs=(spec,), **options)


def choose(runner, *inputs, config=None, name="double", **kwargs):
    inputs = [torch.ones(x, 3) if i == 0 and isinstance(x, int) else x for i, x in enumerate(inputs)]
    chosen, tactic = AutoTuner.get().choose_one(name, [runner], config or rows_of(0), inputs, **kwargs)
    assert chosen is runner
    return tactic


def test_outside_a_block_a_miss_is_the_fallback_and_nothing_runs():
    assert choose(runner := Runner(), 4) == -1 and runner.log == []
    assert not AutoTuner.get().is_tuning_mode and AutoTuner.get().stats.cache_misses == 1


def test_tuning_mode_can_be_set():
    tuner = AutoTuner.get()
    with autotune():
        tuner.is_tuning_mode = False
        assert choose(runner := Runner(), 5) == -1 and runner.log == []
    try:
        tuner.is_tuning_mode = True
        assert choose(runner, 5) == 4
    finally:
        tuner.is_tuning_mode = False
    assert choose(runner, 2) == 2


def test_every_bucket_is_tuned_and_the_next_call_runs_no_trial(tmp_path):
    runner = Runner()
    with autotune():
        assert AutoTuner.get().is_tuning_mode and choose(runner, 5) == 4
        assert runner.log[0][1:3] == (-1, True) and sum(call[2] for call in runner.log) == 3
        runner.log.clear()
        assert choose(runner, 2) == 2
    assert [choose(runner, rows) for rows in (1, 3, 7, 15, 16)] == [-1, 2, 4, 8, -1]
    assert runner.log == [] and list(tmp_path.iterdir()) == []
    assert AutoTuner.get().stats.tuned_op_successful_configs == {"double": 3}


def test_the_real_timer_finds_the_tactic_with_less_work(monkeypatch):
    monkeypatch.setitem(Session.__init__.__kwdefaults__, "make_timer", real_timer)
    runner = Runner((20000, 1), work=lambda inputs, tactic: [None for _ in range(tactic)] and None)
    with autotune():
        assert choose(runner, 4, config=TuningConfig()) == 1


def test_the_best_of_several_runners_wins():
    runners = [Runner((), cost=lambda *_: 1), Runner((1,), cost=lambda *_: 9), Runner((7,), cost=lambda *_: 2)]
    with autotune():
        assert AutoTuner.get().choose_one("op", runners, rows_of(0), [torch.ones(4, 3)]) == (runners[2], 7)


@pytest.mark.parametrize("config", [TuningConfig(), rows_of(0, 1)], ids=["static", "dynamic"])
def test_tuning_leaves_the_callers_tensors_and_generator_alone(config):
    def work(inputs, tactic, count):
        count += torch.rand(())
        inputs[0] += 1

    x, count, state = torch.zeros(4, 3), torch.zeros(()), torch.get_rng_state()
    with autotune(), torch.inference_mode():
        runner = Runner(work=work)
        tactic = choose(runner, x, None, config=config, count=count)
    assert count == 0 and torch.equal(torch.get_rng_state(), state)
    runner([x, None], tactic=tactic, count=count)
    assert tactic == 4 and x.unique().tolist() == [1]


@pytest.mark.parametrize("absent", [None, torch.empty(0), torch.empty(0, 8), torch.empty(99, 8, device="meta"), 2.5, 7])
def test_an_absent_input_is_carried_through_and_the_size_comes_from_the_next(absent):
    runner, option = Runner(work=lambda inputs, tactic, option: inputs[1] * 2), object()
    config = dataclasses.replace(
        rows_of(0, 1, buckets=lambda size: (2, rounded_down(size))), constraint_specs=(ConstraintSpec(0, 1, len),)
    )
    with autotune():
        found = AutoTuner.get().choose_one("op", [runner], config, [absent, torch.ones(9, 3)], option=option)
    assert found == (runner, 8) and {len(inputs[1]) for inputs, *_ in runner.log} == {2, 8}
    assert all(inputs[0] is absent and kwargs["option"] is option for inputs, _, _, kwargs in runner.log)


def test_no_tokens_take_the_fallback():
    with autotune():
        assert choose(runner := Runner(), 0) == -1 and runner.log == []


@pytest.mark.parametrize(
    "x",
    [torch.ones(4, 3).half(), torch.ones(4, 3).to(torch.float8_e4m3fn), torch.ones(3, 4).T, torch.ones(4, 9)[:, :3]],
    ids=["half", "fp8", "transposed", "padded"],
)
def test_another_dtype_or_layout_misses_and_is_tuned_in_its_own_kind(x):
    runner = Runner()
    with autotune():
        choose(runner, 4)
    assert choose(runner, x) == -1
    runner.log.clear()
    with autotune():
        assert choose(runner, x) == 4
    assert {(y.dtype, y.stride()) for (y,), *_ in runner.log if len(y) == 4} == {(x.dtype, x.stride())}


def test_the_name_the_attributes_the_hash_and_the_extras_are_in_the_key():
    class Hashed(Runner):
        size = extra = 0

        def __hash__(self):
            return self.size

        def get_cache_key_extras(self, inputs):
            return (self.extra,)

    with autotune():
        choose(Runner(), 4), choose(hashed := Hashed(), 4)
    assert [choose(Runner(), 4), choose(Runner(), 4, name="other"), choose(Runner((4, 2)), 4)] == [4, -1, -1]
    for size, extra, tactic in [(0, 0, 4), (1, 0, -1), (0, torch.half, -1), (0, [1], -1)]:
        hashed.size, hashed.extra = size, extra
        assert choose(hashed, 4) == tactic


def test_a_runner_that_sets_an_attribute_as_it_prepares_is_found_again():
    runner = Runner(work=lambda inputs, tactic: setattr(runner, "workspace", torch.empty(5)))
    with autotune():
        assert choose(runner, 4) == 4
    assert choose(runner, 8) == 8


def test_inputs_follow_constraints_initialisers_and_the_hook():
    def hook(inputs):
        inputs[3].zero_()
        return inputs

    config = rows_of(
        0, 1, constraint_specs=(ConstraintSpec(2, 1, lambda shapes: 3 * shapes[0][0]),), inputs_pre_hook=hook,
        tensor_initializers=((0, lambda shape, dtype, device: torch.full(shape, 7, dtype=dtype, device=device)),),
    )  # fmt: skip
    runner, weights = Runner(), torch.ones(1).expand(1, 5)
    with autotune():
        choose(runner, 3, torch.tensor([5, 6, 5]), torch.ones(1, 9), weights, config=config)
    x, ids, scales, zeroed = runner.log[-1][0]
    assert (x.unique().tolist(), ids.unique().tolist(), len(ids), scales.shape) == ([7], [5, 6], 8, (1, 24))
    assert not zeroed.any() and weights.all()
    assert choose(runner, 9, torch.ones(9).long(), torch.ones(1, 27), weights, config=config) == 8


def _returns_half(inputs, tactic):
    out = torch.empty_like(inputs[0])
    out[:, : 1 if tactic == 4 else 3] = inputs[0][:, : 1 if tactic == 4 else 3]
    return out


def _writes_half(inputs, tactic):
    inputs[1][:, : 1 if tactic == 4 else 3] = inputs[0][:, : 1 if tactic == 4 else 3]


def _raises(inputs, tactic):
    return 1 / (tactic - 4)


@pytest.mark.parametrize(("work", "message"), [(_returns_half, "WRONG"), (_writes_half, "WRONG"), (_raises, "failed")])
def test_a_tactic_that_is_wrong_or_raises_loses(work, message):
    with autotune(), pytest.warns(RuntimeWarning, match=f"Runner with tactic 4 .*{message}") as caught:
        # The caller's output already holds the right answer.
        assert choose(Runner(work=work), 4, torch.ones(4, 3), config=TuningConfig()) == 2
    assert len(caught) == 1 and AutoTuner.get().stats.failed_tactics == {"double::Runner": {4}}


def test_tactics_may_round_and_use_a_workspace_as_they_like():
    def work(inputs, tactic):
        inputs[1].fill_(tactic + 1)
        inputs[0].copy_(inputs[0].bfloat16() * 2 if tactic == 4 else inputs[0] * 2)

    with autotune():
        assert choose(Runner(work=work), 4, torch.zeros(1, dtype=torch.uint8)) == 4


@pytest.mark.parametrize(("error", "message"), [(ValueError, "failed"), (torch.OutOfMemoryError, "out of memory")])
def test_with_no_tactic_left_the_fallback_is_returned(error, message):
    def work(inputs, tactic):
        raise error

    with autotune(), pytest.warns(RuntimeWarning, match=message):
        assert choose(Runner(work=work), 4) == -1


def test_buckets_rounding_ties_and_skipped_names():
    runner = Runner()
    with autotune(tuning_buckets=(8, 2)):
        assert choose(runner, 5) == 2 and {len(inputs[0]) for inputs, *_ in runner.log} == {2, 8}
        with autotune(False, round_up=True):
            assert [choose(runner, rows) for rows in (1, 3, 99)] == [2, 8, 8]
    close = Runner((1, 2, 3), cost=lambda rows, tactic: {1: 150, 2: 115}.get(tactic, 100))
    with autotune(tie_tolerance=0.2):
        assert choose(close, 4) == 2
    with autotune(skip_ops="double"), autotune(skip_ops={"other"}):
        runner.log.clear()
        assert choose(runner, 8) == choose(runner, 8, name="other") == -1 and runner.log == []


@dataclasses.dataclass
class Tile:
    rows: int


@pytest.mark.parametrize("tactic", [(4, "fast"), Tile(4), {"rows": 4}, "four"])
def test_a_file_gives_a_new_process_the_runners_own_tactic(tmp_path, tactic):
    def runner():
        return Runner([0, tactic], cost=lambda rows, used: 1 + (used == 0))

    with autotune(cache=str(file := tmp_path / "mine.json")), autotune():
        choose(runner(), 4)
    store.forget()
    assert choose(fresh := runner(), 4) == -1
    with autotune(False, file):
        assert choose(fresh, 4) is tactic and fresh.log == []


def test_a_stored_tactic_that_is_no_longer_offered_is_not_returned():
    runner = Runner([2, 4])
    with autotune():
        choose(runner, 4)
    runner.tactics.pop()
    assert choose(runner, 5) == -1


def test_one_key_never_gives_a_tactic_that_these_runners_and_inputs_do_not_offer():
    class Limited(Runner):
        def get_valid_tactics(self, inputs, profile):
            return [tactic for tactic in self.tactics if tactic <= inputs[1]]

    with autotune():
        assert choose(Limited([2, 4]), 4, 4) == 4
    assert [choose(Limited(tactics), 4, 4) for tactics in ([2, 4], [2], [4], [2])] == [4, -1, 4, -1]
    runner = Limited([2, 4])
    assert [choose(runner, 4, most) for most in (4, 2, 8)] == [4, -1, 4]


def test_each_of_tuning_buckets_is_measured_and_a_size_takes_the_one_below():
    runner = Runner((4, 6, 9))
    with autotune(tuning_buckets=(4, 6, 9)):
        assert [choose(runner, rows) for rows in (1, 5, 6, 8, 99)] == [4, 4, 6, 6, 9]
    with autotune(False, tuning_buckets=(4, 6, 9), round_up=True):
        assert [choose(runner, rows) for rows in (1, 5, 7, 99)] == [4, 6, 9, 9]


def test_configs_are_searched_saved_cleared_and_loaded(tmp_path):
    tuner, runner, file = AutoTuner.get(), Runner(), tmp_path / "saved.json"
    with autotune():
        choose(runner, 4)
    assert tuner.search_cache("double", [runner], ((9, 3),), rows_of(0)) == (True, 0, 8, None)
    assert tuner.search_cache("double", [runner], ((9, 3),), rows_of(0), [torch.ones(9, 3).half()])[:3] == (
        False,
        0,
        -1,
    )
    tuner.save_configs(file)
    tuner.clear_cache()
    assert choose(runner, 4) == -1
    assert tuner.load_configs(file) and choose(runner, 4) == 4


def test_flashinfers_own_file_gives_one_warning_and_is_kept(tmp_path):
    (file := tmp_path / "theirs.json").write_text(text := '{"_metadata": {}}')
    with pytest.warns(RuntimeWarning, match="not one of topkern's") as caught, autotune(cache=file):
        assert choose(Runner(), 4) == 4
    assert len(caught) == 1 and file.read_text() == text


def _moe(routed):
    generator = torch.Generator().manual_seed(0)
    x, w13, w2 = (
        torch.randn(shape, generator=generator).to(torch.float8_e4m3fn)
        for shape in [(3, 128), (2, 256, 128), (2, 128, 128)]
    )
    layer = (
        None,
        x,
        torch.ones(1, 3),
        w13,
        torch.ones(2, 2, 1),
        w2,
        torch.ones(2, 1, 1),
        2,
        1,
        None,
        None,
        128,
        0,
        2,
        None,
    )
    if routed:
        routing = torch.tensor([[0], [1], [1]], dtype=torch.int32), torch.ones(3, 1).bfloat16()
        return flashinfer.trtllm_fp8_block_scale_routed_moe(routing, *layer)
    return flashinfer.trtllm_fp8_block_scale_moe(torch.eye(3, 2), *layer)


@pytest.mark.parametrize("routed", [False, True])
def test_the_moe_functions_are_tuned_up_to_their_token_count_and_nothing_else_is(tmp_path, routed):
    before = _moe(routed)
    with autotune(cache=(file := tmp_path / "moe.json")):
        assert torch.equal(_moe(routed), before)
        merge_attention(torch.ones(2, 3, 8), torch.ones(2, 3))
    tuned = {
        (entry["key"]["operation"], entry["key"]["buckets"]["tokens"]) for entry in entries_in(file) if entry["us"]
    }
    assert tuned == {(name, n) for name in ["fused_moe", "moe_route"][: 2 - routed] for n in (1, 2, 4)}


@pytest.mark.parametrize(("given", "served"), [(2, 1), (1, 2)])
def test_a_tuned_token_count_is_found_though_its_rows_are_aligned_otherwise(tmp_path, given, served):
    def call(tokens):
        x, w13, w2 = (torch.ones(x).to(torch.float8_e4m3fn) for x in [(tokens, 256), (3, 32, 256), (3, 256, 16)])
        scaled = x, torch.ones(2, tokens), w13, torch.ones(3, 1, 2), w2, torch.ones(3, 2, 1)
        flashinfer.trtllm_fp8_block_scale_moe(torch.eye(tokens, 3), None, *scaled, 3, 2, None, None, 16, 0, 3, None)

    with autotune(cache=(file := tmp_path / "moe.json"), tuning_buckets=(1, 2)):
        call(given)
    with autotune(cache=file, tuning_buckets=(1, 2)):
        call(served)
    assert len(entries_in(file)) == 4


def test_skipping_the_moe_leaves_it_its_defaults():
    def source():
        return explain(moe_route, torch.ones(1, 4), top_k=1).source

    with autotune():
        moe_route(torch.ones(1, 4), top_k=1)
    assert source() == "tuned in this process"
    with autotune(skip_ops="flashinfer::trtllm_fp8_block_scale_moe"):
        assert source() == "the kernel's rule"


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("cache", 3, TypeError),
        ("tuning_buckets", (), ValueError),
        ("tuning_buckets", (0,), ValueError),
        ("skip_ops", 3, TypeError),
        ("cuda_graph_profile_replays", 0, ValueError),
        ("tie_tolerance", 1, ValueError),
        ("tie_tolerance", "0", TypeError),
    ],
)
def test_a_bad_option_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name} must"), autotune(**{name: value}):
        pytest.fail("the block ran")
    assert not AutoTuner.get().is_tuning_mode


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("custom_op", None, TypeError),
        ("runners", [], ValueError),
        ("runners", Runner(), TypeError),
        ("tuning_config", None, TypeError),
        ("tuning_config", rows_of(1), ValueError),
        ("tuning_config", TuningConfig(constraint_specs=(ConstraintSpec(0, 2, len),)), ValueError),
        ("inputs", torch.ones(2), TypeError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    good = {"custom_op": "op", "runners": [Runner()], "tuning_config": rows_of(0), "inputs": [torch.ones(2, 3)]}
    with pytest.raises(error, match=f"^{name} "):
        AutoTuner.get().choose_one(**good | {name: value})
