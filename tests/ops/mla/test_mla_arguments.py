import pytest
import torch

from support.backends import posed
from topkern import UnsupportedError, explain, mla_decode, sparse_mla_decode, sparse_mla_prefill, use_backend
from topkern._core.backends import why_not_triton
from topkern._core.checks import FP8
from topkern._core.settings import override
from topkern._ops.mla.cases import Decode, Prefill, SparseDecode
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

CALLS = {
    sparse_mla_prefill: Prefill(queries=2, heads=4, topk=8, rows=20, q_dtype=FP8, lengths=True),
    mla_decode: Decode(lengths=(70, 3), heads=4, q_dtype=FP8),
}


def inputs_of(function):
    return CALLS[function].inputs(Sampler("cpu"))


@pytest.mark.parametrize("function", CALLS)
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q_scale": None}, ValueError, "q_scale is required because q is FP8"),
        ({"kv_scale": None}, ValueError, "kv_scale is required because kv"),
        ({"kv_scale": torch.ones(2)}, ValueError, "kv_scale must have one element"),
        ({"d_v": 577}, ValueError, "d_v must be between 1 and d_qk = 576, got 577"),
        ({"softmax_scale": None}, TypeError, "softmax_scale must be a number"),
        ({"sink": torch.zeros(5)}, ValueError, r"sink must have shape \[h\] with h = 4 as in q, got \[5\]"),
        ({"sink": torch.zeros(4).half()}, TypeError, "sink must be float32"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_written(function, changes, error, message):
    inputs = inputs_of(function)
    out = torch.ones(*inputs["q"].shape[:-1], 512, dtype=torch.bfloat16)
    with pytest.raises(error, match=message):
        function(**inputs | changes, out=out)
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache_format": None}, ValueError, r"kv_cache holds bytes.*'dsv32' \(656.*'dsv4' \(584"),
        ({"cache_format": "v32"}, ValueError, "cache_format must be None or one of"),
        ({"cache_format": "dsv4"}, ValueError, r"kv_cache must have shape \[pages, page_size, 584\]"),
        ({"extra_indices": None}, ValueError, "extra_indices is required with extra_cache"),
        ({"extra_cache": None}, ValueError, "extra_cache is required with extra_indices"),
        ({"extra_cache": torch.zeros(1, 2, 576)}, TypeError, "extra_cache must be uint8"),
    ],
)
def test_a_wrong_format_or_second_cache_is_named(changes, error, message):
    inputs = SparseDecode(batch=1, heads=4, topk=4, cache_format="dsv32", extra_topk=2).inputs(Sampler("cpu"))
    with pytest.raises(error, match=message):
        sparse_mla_decode(**inputs | changes)


def test_an_fp8_q_needs_an_fp8_cache():
    inputs = inputs_of(mla_decode)
    with pytest.raises(TypeError, match="kv_cache must be float8_e4m3fn to go with q, got bfloat16"):
        mla_decode(**inputs | {"kv_cache": inputs["kv_cache"].bfloat16()})


@pytest.mark.parametrize(
    ("function", "name", "at", "value", "message"),
    [
        (sparse_mla_prefill, "indices", (0, 3), 20, r"indices\[0, 3\] must be -1 or below 20, got 20"),
        (sparse_mla_prefill, "topk_lens", 1, 9, r"topk_lens\[1\] must be between 0 and 8, got 9"),
        (mla_decode, "block_table", (0, 1), 4, r"block_table\[0, 1\] must be -1 or below 4, got 4"),
        (mla_decode, "seq_lens", 0, 129, r"seq_lens\[0\] must be between 0 and 128, got 129"),
    ],
)
def test_debugging_names_the_first_bad_value(monkeypatch, function, name, at, value, message):
    monkeypatch.setenv("TOPKERN_DEBUG", "1")
    inputs = inputs_of(function)
    if function is mla_decode:
        inputs["block_table"][1, 1] = 99  # past the length: padding
    else:
        inputs["topk_lens"][0], inputs["indices"][0, 0] = 8, -1
    function(**inputs)
    inputs[name][at] = value
    with pytest.raises(ValueError, match=message):
        function(**inputs)


@pytest.mark.skipif(bool(why_not_triton()), reason="needs Triton")
class TestOnHopper:
    @pytest.fixture(autouse=True)
    def hopper(self):
        with override(device=posed("sm90")):
            yield

    def test_gluon_is_the_default_unless_it_is_avoided(self, monkeypatch):
        with override(device=TARGETS["sm90"]):
            inputs = Decode(lengths=(5,), heads=16).inputs(Sampler("meta"))
            assert explain(mla_decode, **inputs).kernel == "gluon_narrow"
            monkeypatch.setenv("TOPKERN_AVOID", "gluon")
            assert explain(mla_decode, **inputs).kernel == "triton_attend"

    @pytest.mark.parametrize(
        ("heads", "dtype", "kernel"),
        [(32, FP8, "gluon_narrow"), (33, FP8, "gluon_wide_fp8"), (33, torch.float16, "gluon_wide")],
    )
    def test_the_rows_and_the_dtype_pick_the_kernel(self, heads, dtype, kernel):
        inputs = Decode(lengths=(5,), heads=heads, q_dtype=dtype).inputs(Sampler("meta"))
        with use_backend("gluon"):
            assert explain(mla_decode, **inputs).kernel == kernel

    @pytest.mark.parametrize("stored", [{"cache_format": "dsv32"}, {"kv_dtype": FP8}])
    def test_fp8_rows_under_a_16_bit_q_are_decoded(self, stored):
        inputs = SparseDecode(batch=1, heads=16, topk=8, **stored).inputs(Sampler("meta"))
        with use_backend("gluon"):
            assert explain(sparse_mla_decode, **inputs).kernel == "gluon_decoding"

    def test_gluon_declines_a_misaligned_cache(self):
        inputs = inputs_of(sparse_mla_prefill)
        with use_backend("gluon"), pytest.raises(UnsupportedError, match="16-byte aligned"):
            sparse_mla_prefill(**inputs | {"kv": torch.zeros(20, 577).to(FP8)[:, 1:]})
