"""What the three builds of FlashMLA share. In the base case q is 0 and the live rows hold 1 and 3."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.backends import DEVICE, running_on, same_bits
from topkern import explain, mla_cache_append, mla_decode
from topkern._core.operation import intercepted
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS
from topkern.compat import flash_mla, sglang, vllm

each_build = pytest.mark.parametrize("shim", [flash_mla, vllm, sglang], ids=["flash_mla", "vllm", "sglang"])
on_each = pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
LN2, INF = math.log(2), math.inf


@pytest.fixture(autouse=True)
def on_the_device():
    with torch.device(DEVICE):
        yield


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def rows(d=64):
    kv = torch.full((8, 1, d), torch.nan, dtype=torch.bfloat16)
    kv[4], kv[5] = 1, 3
    return kv


def dense(**changes):
    """The second request is empty."""
    return {
        "q": torch.zeros(2, 1, 3, 64, dtype=torch.bfloat16),
        "k_cache": rows().view(2, 4, 1, 64),
        "block_table": ints([[1], [0]]),
        "cache_seqlens": ints([2, 0]),
        "head_dim_v": 32,
        "tile_scheduler_metadata": flash_mla.FlashMLASchedMeta(),
    } | changes


def sparse(**changes):
    """Each page has a spare token after it, as in FlashMLA's own tests, and the table is a dummy."""
    cache = torch.full((2, 5, 656), 0xFF, dtype=torch.uint8)[:, :4]
    mla_cache_append(rows(576)[4:6, 0], cache, ints([4, 5]), cache_format="dsv32")
    return dense(
        q=torch.zeros(2, 1, 3, 576, dtype=torch.bfloat16), k_cache=cache.unsqueeze(2), block_table=ints([[], []]),
        head_dim_v=512, is_fp8_kvcache=True, indices=ints([[[4, -1, 5, 8, -7]], [[-1] * 5]]),
    ) | changes  # fmt: skip


def prefill(**changes):
    q, indices = torch.zeros(2, 3, 64, dtype=torch.bfloat16), ints([[[4, -1, 5, 8, -7]], [[-1] * 5]])
    return {"q": q, "kv": rows(), "indices": indices, "sm_scale": 1.0, "d_v": 32} | changes


def assert_rows(x, *values):
    assert x.flatten(1).float().tolist() == [pytest.approx([value] * x[0].numel(), abs=1e-6) for value in values]


@on_each
@each_build
@pytest.mark.parametrize("call", [dense, sparse])
def test_decode_gives_a_natural_lse_with_heads_before_queries_and_inf_when_empty(shim, call, backend):
    arguments = call()
    with running_on(backend):
        out, lse = shim.flash_mla_with_kvcache(**arguments)
    assert (out.shape, lse.shape) == ((2, 1, 3, arguments["head_dim_v"]), (2, 3, 1))
    assert_rows(out, 2, 0)
    assert_rows(lse, LN2, INF)


@on_each
@pytest.mark.parametrize(
    ("function", "options", "lses"),
    [
        (flash_mla.flash_mla_sparse_fwd, {}, (LN2, INF)),
        (vllm.flash_mla_sparse_fwd, {}, (LN2, INF)),
        (vllm.flash_mla_sparse_prefill, {}, (1, -INF)),
        (sglang.flash_mla_sparse_fwd, {}, (1, INF)),
        (sglang.flash_mla_sparse_fwd, {"use_legacy": False}, (LN2, INF)),
    ],
)
def test_prefill_has_its_peer_s_base_and_empty_value(function, options, lses, backend):
    with running_on(backend):
        out, max_logits, lse = function(**prefill(), **options)
    assert_rows(out, 2, 0)
    assert_rows(max_logits, 0, -INF)
    assert_rows(lse, *lses)


class Work(TorchDispatchMode):
    """Notes each operator that is more than a view or an allocation, and the storages that it is given."""

    def __init__(self):
        super().__init__()
        self.names, self.storages = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator is not torch.ops.aten.empty.memory_format:
            self.names.append(operator.name())
            self.storages |= {x.untyped_storage().data_ptr() for x in args if isinstance(x, torch.Tensor)}
        return operator(*args, **kwargs or {})


CALLS = {
    "mla_decode": ("flash_mla_with_kvcache", dense),
    "sparse_mla_decode": ("flash_mla_with_kvcache", sparse),
    "sparse_mla_prefill": ("flash_mla_sparse_fwd", prefill),
}


@each_build
@pytest.mark.parametrize("operation", CALLS)
def test_a_call_is_one_operation_on_the_caller_s_own_cache(shim, operation):
    name, call = CALLS[operation]
    arguments = call()
    with Work() as work:
        getattr(shim, name)(**arguments)
    assert work.names == [f"topkern::{operation}"]
    assert arguments.get("kv", arguments.get("k_cache")).untyped_storage().data_ptr() in work.storages


@pytest.mark.parametrize(("shim", "operation"), list(zip([vllm, sglang, flash_mla], CALLS, strict=True)))
def test_a_full_graph_gives_the_eager_bits(shim, operation):
    torch.compiler.reset()
    function, arguments = getattr(shim, CALLS[operation][0]), CALLS[operation][1]()
    assert same_bits(torch.compile(function, fullgraph=True, backend="aot_eager")(**arguments), function(**arguments))


@each_build
def test_any_schedule_will_do_and_none_goes_stale(shim):
    meta = shim.get_mla_metadata()[0]
    assert isinstance(meta, shim.FlashMLASchedMeta)
    for schedule, splits in ((meta, None), (ints([[-5] * 8]), ints([9, 9, 9]))):
        for length, want in ((2, 2), (1, 1)):
            arguments = dense(tile_scheduler_metadata=schedule, num_splits=splits, cache_seqlens=ints([length, 0]))
            assert_rows(shim.flash_mla_with_kvcache(**arguments)[0], want, 0)


def test_flash_mla_s_schedule_ignores_the_older_arguments():
    assert flash_mla.get_mla_metadata(ints([5]), 128, 1, topk=2048) == (flash_mla.FlashMLASchedMeta(), None)


@pytest.mark.parametrize("function", [vllm.get_mla_metadata, vllm.get_mla_metadata_dense_fp8, sglang.get_mla_metadata])
def test_schedule_tensors_have_the_peer_s_shapes(function, monkeypatch):
    monkeypatch.setattr("topkern.compat._mla.describe_device", lambda device: TARGETS["sm90"])
    for query_rows, kv_heads, parts in ((16, 1, 132), (64, 1, 132), (128, 1, 66), (64, 2, 66), (64 * 200, 1, 1)):
        schedule, splits = function(ints([5, 0, 7]), query_rows, kv_heads)
        assert (schedule.shape, splits.shape) == ((parts, 8), (4,))
        assert all(x.dtype == torch.int32 and x.device == DEVICE and not x.any() for x in (schedule, splits))
    with pytest.raises(TypeError, match="num_heads_k must be an int, got NoneType"):
        function(ints([5]), 16, None)


def test_each_kv_head_serves_its_own_query_heads():
    sample = Sampler(DEVICE)
    q, cache, sink = sample.normal(2, 2, 6, 64), sample.normal(2, 4, 2, 64), sample.normal(6)
    call = dense(q=q, k_cache=cache, cache_seqlens=ints([4, 3]), causal=True, attn_sink=sink)
    out, lse = flash_mla.flash_mla_with_kvcache(**call)
    for head, own in enumerate((slice(0, 3), slice(3, 6))):
        want = mla_decode(
            q[:, :, own], cache[:, :, head], call["block_table"], call["cache_seqlens"], softmax_scale=1 / 8, d_v=32,
            sink=sink[own],
        )  # fmt: skip
        assert same_bits((out[:, :, own], lse.mT[:, :, own]), want)

    kv, given = torch.cat([rows(), 2 * rows()], 1), torch.empty(1, 2, 32, dtype=torch.bfloat16)
    call = prefill(q=torch.zeros(1, 2, 64, dtype=torch.bfloat16), kv=kv, indices=ints([[[4, 5], [5, -1]]]))
    assert vllm.flash_mla_sparse_fwd(**call, out=given)[0] is given
    assert_rows(given[0], 2, 6)


def test_several_kv_heads_write_out_as_a_kernel_would():
    kv, indices = torch.cat([rows(), 2 * rows()], 1), ints([[[4, 5], [5, -1]]])
    call = prefill(q=torch.zeros(1, 2, 64, dtype=torch.bfloat16), kv=kv, indices=indices)
    with torch.inference_mode():
        given = torch.full((1, 2, 32), 7, dtype=torch.bfloat16)
    assert explain(vllm.flash_mla_sparse_fwd, **call, out=given).kernel
    assert (given == 7).all()
    vllm.flash_mla_sparse_fwd(**call, out=given)
    assert_rows(given[0], 2, 6)
    with pytest.raises(ValueError, match="out is written, so its elements must not share memory"):
        vllm.flash_mla_sparse_fwd(**call, out=given[:, :1].expand(1, 2, 32))

    compiled, given = torch.compile(vllm.flash_mla_sparse_fwd, backend="eager", fullgraph=True), torch.zeros_like(given)
    compiled(**call, out=given)
    assert_rows(given[0], 2, 6)


@each_build
def test_no_tokens_give_empty_results(shim):
    nothing = {"q": torch.zeros(0, 1, 3, 64, dtype=torch.bfloat16), "block_table": ints([[0]])[:0]}
    out, lse = shim.flash_mla_with_kvcache(**dense(**nothing, cache_seqlens=ints([])))
    assert (out.shape, lse.shape) == ((0, 1, 3, 32), (0, 3, 1))


def wrong_calls():
    def cache(width):
        return torch.zeros(2, 4, 1, width, dtype=torch.uint8)

    for width in (288, 352, 528):
        yield sparse(k_cache=cache(width)), ValueError, f"the {width}-byte format is not served"
    yield sparse(indices=None), ValueError, "indices is required because k_cache has the 656-byte format"
    yield sparse(causal=True), ValueError, "causal must be False with indices"
    yield sparse(extra_k_cache=cache(288)), ValueError, r"extra_k_cache must have shape \[blocks, page_size, 1, 656\]"
    yield sparse(extra_k_cache=cache(656)), ValueError, "extra_indices_in_kvcache is required with extra_k_cache"
    yield sparse(topk_length=ints([1])), ValueError, r"^topk_length must have shape \[b\]"
    yield dense(topk_length=ints([1, 1])), ValueError, "topk_length belongs to sparse attention"
    yield dense(cache_seqlens=None), TypeError, "^cache_seqlens must be a tensor"
    yield dense(head_dim_v=65), ValueError, "^head_dim_v must be between 1 and"
    yield dense(attn_sink=torch.zeros(4)), ValueError, "^attn_sink must have shape"
    yield dense(k_cache=rows()), ValueError, r"k_cache must have shape \[blocks, page_size, h_k, width\]"
    yield dense(k_cache=rows().view(1, 4, 2, 64)), ValueError, "q must have a multiple of the 2 heads of k_cache, got 3"
    yield dense(k_cache=rows().view(2, 4, 1, 64).half()), TypeError, "^k_cache must be bfloat16"


@each_build
def test_errors_name_the_peer_s_arguments(shim):
    for arguments, kind, message in wrong_calls():
        with pytest.raises(kind, match=message):
            shim.flash_mla_with_kvcache(**arguments)
    for changes, kind, message in (
        ({"sm_scale": None}, TypeError, "^sm_scale must be a number"),
        ({"indices": ints([[4], [5]])}, ValueError, r"indices must have shape \[s_q, h_kv, topk\]"),
        ({"kv": rows(32)}, ValueError, r"kv must have shape \[s_kv, h_kv, 64\]"),
        ({"kv": rows().to(torch.float8_e4m3fn)}, TypeError, "kv must be bfloat16.*sparse_mla_q8kv8_prefill_fwd"),
    ):
        with pytest.raises(kind, match=message):
            shim.flash_mla_sparse_fwd(**prefill(**changes))


@each_build
def test_the_tenth_argument_of_another_build_is_noticed(shim):
    tenth = torch.ones(1) if shim is flash_mla else False
    with pytest.raises(TypeError, match=r"the 10th argument is is_fp8_kvcache in compat\.flash_mla"):
        shim.flash_mla_with_kvcache(*dense().values(), None, None, False, tenth)


with_descales = pytest.mark.parametrize("shim", [vllm, sglang], ids=["vllm", "sglang"])


def random_dense(dtype):
    sample = Sampler(DEVICE)
    return dense(q=sample.normal(2, 1, 3, 64, dtype=dtype), k_cache=sample.normal(2, 4, 1, 64, dtype=dtype))


@on_each
@with_descales
def test_descales_beside_bf16_change_nothing(shim, backend):
    call = random_dense(torch.bfloat16)
    with running_on(backend):
        want = shim.flash_mla_with_kvcache(**call)
        for scale in (torch.tensor([0.5]), torch.tensor([3.0, 4.0])):  # the peers' docstrings ask for one a request
            assert same_bits(shim.flash_mla_with_kvcache(*call.values(), None, None, False, scale, scale), want)


@with_descales
def test_fp8_needs_both_descales(shim):
    call = random_dense(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="descale_q and descale_k are required because q is FP8"):
        shim.flash_mla_with_kvcache(**call, is_fp8_kvcache=True)
    for kind in (AssertionError, ValueError):
        with pytest.raises(kind, match="got descale_k=None"):
            shim.flash_mla_with_kvcache(**call, descale_q=1.0)
    with pytest.raises(ValueError, match=r"^descale_q must have one element, got shape \[2\]"):
        shim.flash_mla_with_kvcache(**call, descale_q=torch.ones(2), descale_k=1.0)


@with_descales
def test_a_bf16_q_over_an_fp8_cache_needs_descale_k_alone(shim):
    call = dense(k_cache=rows().view(2, 4, 1, 64).to(torch.float8_e4m3fn))
    assert_rows(shim.flash_mla_with_kvcache(**call, descale_k=0.25)[0], 0.5, 0)
    with pytest.raises(ValueError, match=r"^descale_k is required because k_cache is FP8"):
        shim.flash_mla_with_kvcache(**call)


@on_each
def test_vllm_fills_a_slice_of_heads_and_nothing_around_it(backend):
    for function, call, shape in (
        (vllm.flash_mla_with_kvcache, dense(), (2, 1, 5, 32)),
        (vllm.flash_mla_sparse_fwd, prefill(), (2, 5, 32)),
    ):
        whole = torch.full(shape, 7, dtype=torch.bfloat16)
        given = whole[..., :3, :]
        with running_on(backend):
            assert function(**call, out=given)[0] is given
        assert_rows(given, 2, 0)
        assert (whole[..., 3:, :] == 7).all()


def test_an_audit_names_the_peer_s_argument(monkeypatch):
    monkeypatch.setenv("TOPKERN_DEBUG", "1")
    with pytest.raises(ValueError, match=r"^cache_seqlens\[1\] must be between 0 and"):
        flash_mla.flash_mla_with_kvcache(**dense(cache_seqlens=ints([2, 99])))


@pytest.mark.parametrize("call", [dense, sparse])
@pytest.mark.parametrize("is_traced", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_vllm_s_batch_invariance_reaches_the_kernel_for_that_call_alone(call, is_traced):
    seen, function, arguments = [], vllm.flash_mla_with_kvcache, call()
    if is_traced:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")

    def note(call, proceed):
        seen.append(call.problem.batch_invariant)
        return proceed(call)

    with intercepted(note):
        for wanted in (True, False):
            assert_rows(function(**arguments, enable_batch_invariant=wanted)[0], 2, 0)
    assert seen == [True, False]


def test_vllm_s_kernels_are_supported_everywhere():
    questions = vllm.is_flashmla_supported, vllm.is_flashmla_dense_supported, vllm.is_flashmla_sparse_supported
    assert [question() for question in questions] == [(True, None)] * 3


def test_sglang_s_options_are_served_or_refused_by_name():
    assert_rows(sglang.flash_mla_with_kvcache(**sparse(), kv_format="V32")[0], 2, 0)
    for option, message in (
        ({"kv_format": "V32_NO_ROPE"}, "'V32_NO_ROPE' is not served"),
        ({"kv_format": "V4"}, "k_cache must hold 584 bytes a token"),
        ({"use_legacy": False}, "use_legacy must be True"),
        ({"heads_per_group": 16}, "heads_per_group must be 0"),
    ):
        with pytest.raises(ValueError, match=message):
            sglang.flash_mla_with_kvcache(**sparse(), **option)


@each_build
def test_export_keeps_the_batch_free(shim):
    class Step(torch.nn.Module):
        def forward(self, q, table, lengths):
            schedule = shim.get_mla_metadata(lengths, 2, 1)
            return shim.flash_mla_with_kvcache(q, ramp, table, lengths, 16, *schedule)[0]

    def requests(batch):
        return torch.zeros(batch, 1, 2, 32), torch.zeros(batch, 1, dtype=torch.int32), torch.arange(1, batch + 1)

    ramp = torch.arange(16.0)[None, :, None, None].repeat(1, 1, 1, 32)
    free = {0: torch.export.Dim("batch", min=2, max=512)}
    step = torch.export.export(Step(), requests(3), dynamic_shapes=[free] * 3).module()
    assert step(*requests(5))[:, 0, 0, 0].tolist() == pytest.approx([0, 0.5, 1, 1.5, 2])


@each_build
def test_a_draft_past_the_table_takes_no_key_from_the_token_before_it(shim):
    cache = torch.tensor([1.0, 1, 1, 9]).view(1, 4, 1, 1).repeat(1, 1, 1, 32)
    out, _ = shim.flash_mla_with_kvcache(torch.zeros(1, 2, 1, 32), cache, ints([[0]]), ints([5]), 32, None, causal=True)
    assert (out == 3).all()


def test_tensor_metadata_is_traced():
    torch.compiler.reset()
    traced = torch.compile(vllm.get_mla_metadata, fullgraph=True, backend="eager")
    assert same_bits(traced(torch.tensor([5, 9]), 16, 1), vllm.get_mla_metadata(torch.tensor([5, 9]), 16, 1))
