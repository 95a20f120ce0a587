"""FlashInfer's two MoE functions."""

import enum
import inspect
import json

import pytest
import torch

from support.backends import DEVICE, running_on, same_bits
from support.vectors import each_vector, load_vector
from topkern import UnsupportedError, autotune, quantize_fp8
from topkern._core.settings import override
from topkern._ops.moe import reference
from topkern._ops.moe.problem import MoeArgs
from topkern._testing.case import Sampler, relative_error
from topkern._testing.targets import TARGETS
from topkern._tuning import store
from topkern.compat import flashinfer
from topkern.compat.flashinfer import _moe
from topkern.compat.flashinfer import trtllm_fp8_block_scale_moe as moe
from topkern.compat.flashinfer import trtllm_fp8_block_scale_routed_moe as routed_moe

BF16, INT16, INT32 = torch.bfloat16, torch.int16, torch.int32
FP8_NOISE = 0.04  # the recorded results never round the activation to FP8, as a kernel must
on_each = pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])

# FlashInfer 0.7.8's parameters.
COMMON = (
    "routing_bias, hidden_states, hidden_states_scale, gemm1_weights, gemm1_weights_scale, gemm2_weights, "
    "gemm2_weights_scale, num_experts, top_k, n_group, topk_group, intermediate_size, local_expert_offset, "
    "local_num_experts, routed_scaling_factor, routing_method_type=0, use_shuffled_weight=False, weight_layout=0, "
    "do_finalize=True, enable_pdl=None"
)
SIGNATURES = {
    moe: f"(routing_logits, {COMMON}, tune_max_num_tokens=8192, fp8_quantization_type=1, "
    "num_fused_shared_experts=None, activation_type=3, norm_topk_prob=True, routing_replay_out=None, gemm1_alpha=None, "
    "gemm1_beta=None, gemm1_clamp_limit=None, output=None, valid_hidden_size=None, valid_intermediate_size=None, *, "
    "gemm1_bias=None, gemm2_bias=None, workspace_buffer=None)",
    routed_moe: f"(topk_ids, {COMMON}, gemm1_lora_delta=None, output=None, tune_max_num_tokens=8192, "
    "fp8_quantization_type=1, activation_type=3, gemm1_alpha=None, gemm1_beta=None, gemm1_clamp_limit=None, "
    "valid_hidden_size=None, valid_intermediate_size=None, workspace_buffer=None)",
}


@pytest.fixture(autouse=True)
def on_the_device():
    with torch.device(DEVICE):
        yield


@pytest.fixture
def handed_over(monkeypatch):
    """The arguments of each call that reaches the MoE operation."""
    calls, run = [], _moe.FUSED_MOE.run
    monkeypatch.setattr(_moe.FUSED_MOE, "run", lambda **named: calls.append(MoeArgs(**named)) or run(**named))
    return calls


def layer(tokens=3, experts=4, local=4, device=DEVICE):
    """Every argument that has no default, but for the first."""
    sample = Sampler(device)
    with override(backend="torch"):
        x, x_scale = quantize_fp8(sample.normal(tokens, 128))
        w13, w13_scale = quantize_fp8(sample.normal(local, 256, 128, std=0.1), block=(128, 128))
        w2, w2_scale = quantize_fp8(sample.normal(local, 128, 128, std=0.1), block=(128, 128))
    return {
        "routing_bias": None, "hidden_states": x, "hidden_states_scale": x_scale.T, "gemm1_weights": w13,
        "gemm1_weights_scale": w13_scale, "gemm2_weights": w2, "gemm2_weights_scale": w2_scale, "num_experts": experts,
        "top_k": 2, "n_group": None, "topk_group": None, "intermediate_size": 128, "local_expert_offset": 0,
        "local_num_experts": local, "routed_scaling_factor": None,
    }  # fmt: skip


def exact(given, weights, ids):
    return reference.fused_moe(
        given["hidden_states"], given["gemm1_weights"], given["gemm2_weights"], weights, ids,
        w13_scale=given["gemm1_weights_scale"], w2_scale=given["gemm2_weights_scale"],
        x_scale=given["hidden_states_scale"].T, expert_offset=given["local_expert_offset"], up_first=True,
    )  # fmt: skip


def pack(ids, weights):
    return ids << 16 | weights.to(BF16).view(INT16).int() & 0xFFFF


def chosen(device=DEVICE):
    ids = torch.tensor([[3, 0], [-1, 2], [1, 99]], dtype=INT32, device=device)
    return ids, torch.tensor([[0.75, -0.5], [1, 2], [0.25, 1]], dtype=BF16, device=device)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_parameters_are_flashinfer_s(function):
    parameters = inspect.signature(function).parameters.values()
    assert str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])) == SIGNATURES[function]


@on_each
@each_vector("moe_trtllm_*")
def test_a_recorded_layer(name, backend):
    given, facts = load_vector(name)
    want = given.pop("output")
    with running_on(backend):
        got = getattr(flashinfer, facts["function"])(**{"routing_bias": None} | given | facts["args"])
    assert got.dtype == BF16 and relative_error(got, want.double()) < FP8_NOISE


@pytest.mark.ptx
def test_forcing_gluon_leaves_the_router_in_triton():
    logits, given = Sampler(DEVICE).normal(3, 4), layer(local=1) | {"top_k": 4}
    with running_on("gluon"):
        out = moe(logits, **given)
    assert relative_error(out, exact(given, logits.softmax(1), torch.arange(4).expand(3, 4))) < FP8_NOISE


@on_each
@each_vector("route_*")
def test_a_recorded_routing(name, backend, handed_over):
    recorded, facts = load_vector(name)
    logits, want, want_weights = (recorded[key] for key in ("routing_logits", "topk_ids", "topk_weights"))
    given = layer(len(logits), local=1) | facts["args"] | {"routing_bias": recorded.get("routing_bias")}
    given["local_expert_offset"] = int(want.flatten().cpu().mode().values)  # the busiest expert is the local one
    replay = torch.full((len(logits) + 1, given["top_k"]), -7, dtype=INT16)
    with running_on(backend):
        out = moe(logits, **given, routing_replay_out=replay)
    (ids, ours), (sorted_want, theirs) = replay[:-1].int().sort(), want.sort()
    assert torch.equal(ids, sorted_want) and (replay[-1] == -7).all()
    weights = handed_over[0].topk_weights.gather(1, ours)
    assert relative_error(weights, want_weights.gather(1, theirs).double()) < 4e-3
    assert relative_error(out, exact(given, want_weights, want)) < FP8_NOISE


@on_each
@pytest.mark.parametrize("method", [11, 12, 2])
def test_two_methods_add_the_bias_to_the_logits(method, backend, handed_over):
    logits = torch.tensor([[3.0, 3, 0.25, 9]]).log()  # scores of 0.75, 0.75, 0.2 and 0.9
    given = layer(1, local=1) | {"routing_bias": torch.tensor([0, 0.1, 2.6, -0.9]), "routed_scaling_factor": 1.9}
    with running_on(backend):
        moe(logits, **given, routing_method_type=method)
    want = {11: ([3, 2], [0.9 / 1.1, 0.2 / 1.1]), 12: ([3, 2], [0.9, 0.2]), 2: ([2, 1], [0.2 / 0.95, 0.75 / 0.95])}
    assert handed_over[0].topk_ids.tolist() == [want[method][0]]
    assert (handed_over[0].topk_weights[0].float() / 1.9).tolist() == pytest.approx(want[method][1], rel=4e-3)


@pytest.mark.parametrize("method", [0, 1, 3, 4, 5, 6, 8, 9])
def test_bias_and_factor_act_only_where_they_do_in_flashinfer(method):
    logits, given = Sampler(DEVICE).normal(3, 4), layer() | {"routing_method_type": method}
    changed = given | {"routing_bias": torch.tensor([9.0, 0, 0, -9]), "routed_scaling_factor": 2.5}
    assert same_bits(moe(logits, **given), moe(logits, **changed))


@on_each
def test_packed_and_separate_ids_give_the_same_bits(backend):
    given, (ids, weights) = layer(), chosen()
    with running_on(backend):
        out = routed_moe(pack(ids, weights), **given)
        assert same_bits(routed_moe(pack(ids, weights).T.contiguous().T, **given), out)
        assert same_bits(routed_moe((ids, weights.float()), **given), out)
    assert relative_error(out, exact(given, weights, ids)) < FP8_NOISE


def test_hidden_states_may_be_16_bit():
    given, (ids, weights) = layer(), chosen()
    x = (given["hidden_states"].float() * given["hidden_states_scale"].T).half()
    out = routed_moe((ids.long(), weights), **given | {"hidden_states": x, "hidden_states_scale": None})
    assert out.dtype == torch.float16 and relative_error(out, exact(given, weights, ids)) < FP8_NOISE


def test_enums_hints_and_empty_optional_tensors_change_nothing():
    number = enum.IntEnum("Number", {"zero": 0, "one": 1, "two": 2, "three": 3})
    logits, given, empty = Sampler(DEVICE).normal(3, 4), layer(), torch.empty(0)
    options = {
        "routing_method_type": number.two, "weight_layout": number.zero, "fp8_quantization_type": number.one,
        "activation_type": number.three, "n_group": 0, "topk_group": 0, "enable_pdl": False, "tune_max_num_tokens": 4,
        "valid_hidden_size": 128, "valid_intermediate_size": 128, "workspace_buffer": empty, "routing_bias": empty,
        "routing_replay_out": empty, "gemm1_alpha": empty, "output": torch.full((3, 128), torch.nan, dtype=BF16),
    }  # fmt: skip
    assert moe(logits, **given | options) is options["output"]
    assert same_bits(options["output"], moe(logits, **given, routing_method_type=2))


def test_a_replay_buffer_may_have_any_number_of_spare_rows():
    for rows in (3, 8):
        moe(torch.eye(4)[1:], **layer(), routing_replay_out=(replay := torch.full((rows, 2), 7, dtype=INT16)))
        assert replay.tolist() == [[1, 0], [2, 0], [3, 0]] + [[7, 7]] * (rows - 3)


def test_no_tokens_need_no_routing_tensors():
    given, empty = layer(0), torch.empty(0, dtype=INT32)
    outs = [moe(logits, **given) for logits in (None, empty, torch.empty(0, 4))]
    outs += [routed_moe(ids, **given) for ids in (None, empty, (empty, empty), (empty.view(0, 2), None))]
    assert {(out.shape, out.dtype) for out in outs} == {((0, 128), BF16)}


@pytest.mark.filterwarnings("error:topkern")
@pytest.mark.parametrize("owner", ["topkern", "flashinfer"])
def test_calls_inside_autotune_are_tuned_and_give_the_same_result(owner, tmp_path, monkeypatch):
    monkeypatch.setenv("TOPKERN_CACHE_DIR", str(tmp_path))
    logits, given, empty = Sampler(DEVICE).normal(3, 4), layer() | {"tune_max_num_tokens": 3}, torch.empty(0)
    nothing = layer(0)

    def calls():
        return (
            moe(logits, **given | {"routing_bias": empty}, routing_method_type=2), moe(None, **nothing),
            routed_moe(pack(*chosen()), **given), routed_moe(chosen(), **given), routed_moe(empty, **nothing),
        )  # fmt: skip

    cache = tmp_path / "tuned.json"
    try:
        with override(backend="torch"):
            before = calls()
            with (autotune if owner == "topkern" else flashinfer.autotune)(cache=cache):
                assert same_bits(calls(), before)
            torch.testing.assert_close(calls(), before)
    finally:
        store.forget()
    tuned = {entry["key"]["operation"] for entry in json.loads(cache.read_text())["entries"] if "kernel" in entry}
    assert tuned == {"moe_route", "fused_moe"}


def test_weights_and_activations_are_handed_over_uncopied(handed_over):
    given, facts = load_vector("moe_trtllm_shuffled")
    del given["output"]
    moe(**given, **facts["args"], routing_bias=None)
    names = {"x": "hidden_states", "w13": "gemm1_weights", "w2": "gemm2_weights"}
    for ours, theirs in [*names.items(), *((f"{a}_scale", f"{b}_scale") for a, b in names.items())]:
        assert getattr(handed_over[0], ours).data_ptr() == given[theirs].data_ptr()


def test_no_value_is_read_on_the_host():
    given = layer(device="meta")
    with override(backend="torch", device=TARGETS["sm90"]):  # reading a meta tensor raises
        assert moe(torch.empty(3, 4, device="meta"), **given).is_meta
        assert routed_moe(pack(*chosen("meta")), **given).is_meta


def test_both_compile_into_one_graph():
    def both(logits, packed, given):
        return moe(logits, **given, routing_method_type=7), routed_moe(packed, **given)

    torch.compiler.reset()
    args = Sampler(DEVICE).normal(3, 4), pack(*chosen()), layer() | {"routed_scaling_factor": 2.5}
    assert same_bits(torch.compile(both, fullgraph=True, backend="aot_eager")(*args), both(*args))


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *(
            (function, name, value)
            for function in (moe, routed_moe)
            for name, value in {
                "do_finalize": False, "fp8_quantization_type": 2, "activation_type": 6, "weight_layout": 1,
                "valid_hidden_size": 64, "valid_intermediate_size": 64,
            }.items()
        ),
        (moe, "routing_method_type", 10),
        (moe, "gemm1_bias", zeros(4, 256)),
        (moe, "gemm2_bias", zeros(4, 128)),
        (routed_moe, "gemm1_lora_delta", zeros(3, 2, 256)),
    ],
)  # fmt: skip
def test_an_option_that_is_not_served_is_refused_by_name(function, name, value):
    with pytest.raises(UnsupportedError, match=f"^{name} must be"):
        function(zeros(3, 4) if function is moe else chosen(), **layer(), **{name: value})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"routing_logits": None}, ValueError, r"routing_logits must have shape \[3, 4\], got none; .*routed_moe"),
        ({"routing_logits": zeros(3, 8)}, ValueError, "routing_logits must have shape .* num_experts = 4"),
        (
            {"routing_logits": torch.empty(3, 4, device="meta")},
            ValueError,
            "routing_logits must be on .* hidden_states",
        ),
        ({"hidden_states_scale": zeros(3, 1)}, ValueError, r"hidden_states_scale must have shape \[hidden/128, tokens"),
        ({"hidden_states_scale": None}, ValueError, "hidden_states_scale is required"),
        ({"gemm2_weights_scale": zeros(4, 1, 2)}, ValueError, "gemm2_weights_scale must have shape"),
        ({"gemm1_weights": zeros(4, 256, 128)}, TypeError, "gemm1_weights must be float8_e4m3fn"),
        ({"intermediate_size": 256}, ValueError, "gemm1_weights must have shape .* as in intermediate_size"),
        ({"local_expert_offset": 1}, ValueError, r"local_expert_offset \+ local_num_experts must be at most"),
        ({"num_fused_shared_experts": 1, "local_num_experts": 3}, ValueError, "needs all 4 experts local"),
        ({"n_group": 2, "topk_group": 1}, ValueError, "n_group must be None or 1 unless routing_method_type is 2"),
        ({"n_group": 2, "routing_method_type": 2}, ValueError, "topk_group must be between 1 and n_group = 2"),
        ({"routed_scaling_factor": "2", "routing_method_type": 2}, TypeError, "routed_scaling_factor must be a number"),
        ({"top_k": [2]}, TypeError, "top_k must be an int, got list"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int, got float"),
        ({"routing_replay_out": zeros(2, 2, dtype=INT16)}, ValueError, "routing_replay_out must have at least 3 rows"),
        ({"output": zeros(3, 128)}, TypeError, "output must be bfloat16, got float32"),
        ({"output": zeros(1, 128, dtype=BF16).expand(3, 128)}, ValueError, "output is written, so its elements"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(options, error, message):
    written = {"routing_replay_out": torch.full((3, 2), 7, dtype=INT16), "output": torch.full((3, 128), 7, dtype=BF16)}
    right = {"routing_logits": zeros(3, 4)} | layer()
    moe(**right, **{name: x.clone() for name, x in written.items()})  # a call that passed vouches for no other
    with pytest.raises(error, match=message):
        moe(**right | written | options)
    assert all((x == 7).all() for x in written.values())


@pytest.mark.parametrize(
    ("topk_ids", "error", "message"),
    [
        (zeros(3, 2, dtype=torch.int64), TypeError, "topk_ids must be int32, got int64"),
        (zeros(0, dtype=INT32), ValueError, r"topk_ids must have shape \[tokens, top_k\], got \[0\]"),
        ((zeros(3, 2, dtype=INT32), None), TypeError, "the weights in topk_ids must be a tensor"),
        ((zeros(3, 2), zeros(3, 2, dtype=INT32)), TypeError, "the weights in topk_ids must be bfloat16 or"),
        ((zeros(3, 2, dtype=INT32),), ValueError, r"topk_ids must be a packed tensor or \(ids, weights\)"),
    ],
)
def test_bad_ids_are_named(topk_ids, error, message):
    with pytest.raises(error, match=message):
        routed_moe(topk_ids, **layer())
