"""The adapters, against stand-ins that keep the peers' layouts, limits and conventions."""

import contextlib
import ctypes
import importlib.util
import lzma
import math
import os
import sys
import tarfile
import types
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peer_adapters import common, deep_gemm, flash_mla, q8kv8, sglang, sglang_moe, vllm
from torch.nn.attention import SDPBackend

from support.processes import printed_by
from topkern import _ops
from topkern._core.checks import FP8
from topkern._core.device import describe_device
from topkern._measure import cudnn, peers
from topkern._measure.timing import Timing, WallTimer
from topkern._ops.dsa import cases as indexer
from topkern._ops.mla import reference
from topkern._ops.mla.cases import Decode, Prefill, SparseDecode
from topkern._ops.moe import reference as moe_reference
from topkern._ops.moe.cases import MODELS, Layer
from topkern._testing.case import Sampler, WrongResult
from topkern._testing.targets import TARGETS
from topkern.compat import deep_gemm as logits

BF16, FP32, INT32 = torch.bfloat16, torch.float32, torch.int32


def sparse_prefill(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, heads=(64, 128), **scales):
    assert q.shape[1] in heads and kv.shape[1] == indices.shape[1] == 1 and indices.dtype == INT32
    assert attn_sink is None or attn_sink.shape == q.shape[1:2]
    out, lse, max_logits = reference.sparse_mla_prefill(
        q, kv[:, 0], indices[:, 0], softmax_scale=sm_scale, d_v=d_v, sink=attn_sink, topk_lens=topk_length, **scales
    )
    return [out.to(BF16), max_logits.float(), lse.float().nan_to_num(neginf=math.inf)]


class FakeFlashMla:
    def flash_mla_sparse_fwd(self, *args):
        out, max_logits, lse = sparse_prefill(*args)
        return out, max_logits * math.log2(math.e), lse * math.log2(math.e)

    def get_mla_metadata(self, cache_seqlens=None, rows=None, heads_k=None, is_fp8_kvcache=False):
        return ((rows, is_fp8_kvcache), "splits") if cache_seqlens is not None else ("empty", None)

    def flash_mla_with_kvcache(self, *args, **options):
        return (self.sparse if "indices" in options else self.dense)(*args, **options)

    def sparse(self, q, cache, table, lens, d_v, schedule, splits, softmax_scale, is_fp8_kvcache, indices, attn_sink):
        assert q.shape[2] in (64, 128) and cache.shape[2:] == (1, 656) and is_fp8_kvcache and schedule == "empty"
        assert indices.dtype == INT32 and indices.min() >= -1 and indices.max() < cache.shape[0] * cache.shape[1]
        out, lse, *_ = reference.sparse_mla_decode(
            q, cache[:, :, 0], indices, softmax_scale=softmax_scale, d_v=d_v, sink=attn_sink, cache_format="dsv32"
        )
        return out.to(BF16), lse.float().nan_to_num(neginf=math.inf).transpose(1, 2)

    def dense(
        self, q, cache, table, lens, d_v, schedule, splits, softmax_scale, causal, descale_q=None, descale_k=None
    ):
        assert cache.shape[1:3] == (64, 1) and table.dtype == lens.dtype == INT32
        assert schedule == ((q.shape[1] * q.shape[2], True) if q.dtype == FP8 else "empty")
        assert q.dtype != FP8 or (descale_q.shape, descale_k.shape, descale_k.dtype) == ((1,), (1,), FP32)
        out, lse, *_ = reference.mla_decode(
            q, cache[:, :, 0], table, lens, softmax_scale=softmax_scale, d_v=d_v, causal=causal, q_scale=descale_q,
            kv_scale=descale_k,
        )  # fmt: skip
        return out.to(BF16), lse.float().nan_to_num(neginf=math.inf).transpose(1, 2)


def fake_vllm_prefill(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, out):
    return sparse_prefill(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, heads=(16,))


def fake_q8kv8(pointers, t, n, h, d, topk, sm_scale, stream):
    def at(i, dtype, *shape):
        memory = pointers[i] and (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(pointers[i])
        return torch.frombuffer(memory, dtype=dtype).view(shape) if pointers[i] else None

    q, kv, indices = at(0, FP8, t, h, d), at(1, FP8, n, 1, d), at(2, INT32, t, 1, topk)
    sink, lens = at(3, FP32, h), at(4, INT32, t)
    assert not kv[-topk:].view(torch.uint8).any() and (sink is None or lens is not None)
    results = sparse_prefill(q, kv, indices, sm_scale, 512, sink, lens, q_scale=at(5, FP32, 1), kv_scale=at(6, FP32, 1))
    for i, result in enumerate(results, 7):
        at(i, result.dtype, *result.shape).copy_(result)
    return 0


class FakeSglang:
    """Every module of SGLang and DeepGEMM that the adapters load."""

    MoeRunnerConfig = types.SimpleNamespace
    fp8_mqa_logits, fp8_paged_mqa_logits = map(staticmethod, (logits.fp8_mqa_logits, logits.fp8_paged_mqa_logits))
    get_paged_mqa_logits_metadata = staticmethod(logits.get_paged_mqa_logits_metadata)

    def __init__(self):
        self.fused_moe, self.pdl, self.configs, self.ran = self, False, None, None

    def get_num_sms(self):
        return 132

    def get_pdl(self):
        return self.pdl

    def set_pdl(self, on):
        self.pdl = on

    @contextlib.contextmanager
    def override_config(self, *configs):
        self.configs = configs
        yield

    def fused_experts_impl(self, x, w1, w2, weights, ids, use_fp8_w8a8, w1_scale, w2_scale, block_shape, filter_expert):
        assert use_fp8_w8a8 and block_shape == [128, 128] and (ids.dtype, weights.dtype) == (INT32, FP32)
        assert -filter_expert <= ids.min() and ids.max() < len(w1)
        self.ran = "SGLang"
        return moe_reference.fused_moe(x, w1, w2, weights, ids, w13_scale=w1_scale, w2_scale=w2_scale).to(BF16)

    def DeepGemmMoeQuantInfo(self, *fields):
        return fields

    def DeepGemmRunnerCore(self, config):
        return self

    def pre_permute_standard_to_deep_gemm(self, batch, weights, config, state):
        assert not config.inplace and os.environ["SGLANG_DEEPGEMM_STANDARD_LAYOUT"] == "masked"
        state.update(routing=batch.topk_output[:2], is_partial=config.num_experts > config.num_local_experts)
        return batch.hidden_states

    def run(self, rows, weights, state):
        assert self.pdl
        out = self.fused_experts_impl(rows, *weights[:2], *state["routing"], *weights[2:], state["is_partial"])
        self.ran = "DeepGEMM"
        return out

    def post_permute_deep_gemm_to_standard(self, rows, weights, config, state):
        return types.SimpleNamespace(hidden_states=rows)

    def topk_transform_ragged_v2(self, scores, seq_lens, *, out_offsets, out_indices, row_starts):
        assert seq_lens.dtype == out_indices.dtype == INT32 and seq_lens.min() >= 0
        for row, start, length, offset, out in zip(scores, row_starts, seq_lens, out_offsets, out_indices, strict=True):
            window = row[start : start + length].nan_to_num(-math.inf)
            best = window.topk(min(len(out), length)).indices  # by score, not by position
            out.fill_(-1)[: len(best)] = best + offset

    def plan_topk_v2(self, seq_lens):
        return seq_lens.tolist()

    def topk_transform_paged_v2(self, scores, seq_lens, page_tables, out, page_size, plan):
        assert plan == seq_lens.tolist() and len(page_tables) == len(scores) and page_tables.dtype == INT32
        zeros = torch.zeros_like(seq_lens)
        self.topk_transform_ragged_v2(scores, seq_lens, out_offsets=zeros, out_indices=out, row_starts=zeros)
        out.copy_(out.where(out < 0, page_tables.gather(1, out.clamp_min(0).long() // page_size) * 64 + out % 64))


@pytest.fixture
def fake_sglang(monkeypatch):
    fake = FakeSglang()
    monkeypatch.setattr(sglang, "load", lambda bundle, module: fake)
    monkeypatch.setenv("SGLANG_DEEPGEMM_STANDARD_LAYOUT", "auto")
    return fake


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(flash_mla, "load", lambda bundle: FakeFlashMla())
    monkeypatch.setattr(vllm, "load", lambda bundle: types.SimpleNamespace(sparse_prefill_fwd=fake_vllm_prefill))
    monkeypatch.setattr(q8kv8, "load", lambda bundle: fake_q8kv8)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: types.SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(cudnn, "BACKEND", SDPBackend.MATH)


def rival_for(adapter, case):
    return adapter.prepare(case, case.inputs(Sampler("cpu")), None)


@pytest.mark.parametrize(
    ("adapter", "shape"),
    [
        (flash_mla, Prefill(queries=3, heads=64, topk=128, max_logits=True)),
        (flash_mla, Prefill(queries=6, heads=20, topk=128, d_qk=512, sink=True, lengths=True, hostile=True)),
        (flash_mla, Decode(lengths=(70, 0, 200), heads=16, index_dtype=torch.int64)),
        (flash_mla, Decode(lengths=(70, 200), heads=8, s_q=2, q_dtype=FP8)),
        (flash_mla, SparseDecode(batch=2, s_q=2, heads=64, topk=64, cache_format="dsv32")),
        (flash_mla, SparseDecode(batch=3, heads=16, topk=128, cache_format="dsv32", sink=True, hostile=True)),
        (vllm, Prefill(queries=3, heads=16, topk=128, index_dtype=torch.int64)),
        (q8kv8, Prefill(queries=3, heads=16, topk=128, q_dtype=FP8, max_logits=True)),
        (q8kv8, Prefill(queries=3, heads=64, topk=128, q_dtype=FP8, d_qk=512, sink=True)),
    ],
    ids=lambda value: getattr(value, "NAME", type(value).__name__),
)
def test_an_adapter_translates_there_and_back(adapter, shape):
    rival = rival_for(adapter, shape.named("case"))
    out, *statistics = rival.call()
    assert rival.verify((out, *statistics)) < 3e-3
    with pytest.raises(WrongResult):
        rival.verify((out.flip(0), *statistics))


@pytest.mark.parametrize(("times", "winner"), [((1, 2), "SGLang"), ((2, 1), "DeepGEMM")])
@pytest.mark.parametrize("options", [{}, {"routed": 16}, {"hostile": True}], ids=str)
def test_the_faster_of_sglang_s_two_layers_is_the_rival(options, times, winner, fake_sglang, monkeypatch):
    monkeypatch.setattr(WallTimer, "burst", lambda timer, calls: [Timing(us, 0) for us in times])
    rival = rival_for(sglang_moe, Layer(5, 4, 128, 128, top_k=3, **options).named("case"))
    out = rival.call()
    assert (rival.name, fake_sglang.ran, fake_sglang.pdl) == (winner, winner, False) and rival.verify(out) < 3e-3
    with pytest.raises(WrongResult):
        rival.verify(out.flip(0))


def test_sglang_gets_tuned_tiles_for_every_model(fake_sglang):
    assert sglang_moe.TUNED.keys() == {(model.experts, model.hidden, model.inter) for model in MODELS.values()}
    fake_sglang.fused_experts_impl = lambda *args, **options: None
    x, w2 = torch.empty(20, 2048, device="meta"), torch.empty(32, 7168, 2048, device="meta")
    sglang_moe._triton(sglang_moe.Layer(x, None, w2, None, None, None, None, 256), None)()
    shared = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_warps": 4}
    assert fake_sglang.configs == (
        shared | {"BLOCK_SIZE_N": 64, "num_stages": 3},
        shared | {"BLOCK_SIZE_N": 128, "num_stages": 2, "USE_TMA": True},
    )


def test_the_masked_layout_is_used_wherever_it_fits():
    layouts = [sglang_moe.layout_for(8192, model.experts, model.hidden, model.inter) for model in MODELS.values()]
    assert layouts == ["compact", "masked", "masked"]


@pytest.mark.parametrize(
    "shape",
    [
        indexer.Prefill(t=7, n=300, heads=32, hostile=True),
        indexer.Decode(lengths=(150, 0, 9)),
        indexer.Decode(lengths=(150, 1, 70), s_q=2, index_dtype=torch.int64),
    ],
    ids=["prefill", "decode", "decode-two"],
)
def test_the_indexer_s_choice_is_put_in_our_order(shape, fake_sglang):
    rival = rival_for(deep_gemm, replace(shape, exact=False).choosing("case", 16))
    chosen = rival.call()
    assert rival.verify(chosen) == 0
    with pytest.raises(WrongResult):
        rival.verify(chosen.flip(0))


@pytest.mark.parametrize("name", ["Q1-bf16", "Q3-bf16", "KS3-bf16"])
def test_dense_attention_reads_every_token(name):
    case = next(case for case in _ops.benchmarks(full=False) if case.name == name)
    inputs = case.inputs(Sampler("cpu"))
    rival = cudnn.prepare(case, inputs, None)
    covering = {"topk" if "topk" in inputs else "budget": int(inputs["seq_lens"].max())}
    out, (dense, *_) = rival.call(), case.function(**inputs | covering)
    assert rival.verify(out) < 4e-3
    assert (out[:, :, 0] - dense).float().norm() < 6e-3 * dense.float().norm()
    with pytest.raises(WrongResult):
        rival.verify(case.function(**inputs)[0])


def test_what_a_peer_cannot_take_is_refused_before_its_launch(fake_sglang):
    with pytest.raises(ValueError, match="a topk that 128 divides"):
        rival_for(q8kv8, Prefill(queries=1, heads=64, topk=100, q_dtype=FP8).named("case"))
    with pytest.raises(ValueError, match="takes no sink"):
        rival_for(flash_mla, Decode(lengths=(5,), heads=16, sink=True).named("case"))
    with pytest.raises(ValueError, match="takes no topk_lens"):
        rival_for(flash_mla, SparseDecode(batch=1, heads=16, topk=64, cache_format="dsv32", lengths=True).named("case"))
    with pytest.raises(ValueError, match="no swiglu_limit"):
        rival_for(sglang_moe, Layer(1, 2, 128, 128, top_k=1, swiglu_limit=1).named("case"))
    with pytest.raises(ValueError, match="pages of 64 tokens"):
        rival_for(deep_gemm, indexer.Decode(lengths=(5,), page_size=16).choosing("case", 4))


def test_a_failed_launch_is_reported(monkeypatch):
    monkeypatch.setattr(q8kv8, "load", lambda bundle: lambda *args: 9)
    with pytest.raises(RuntimeError, match="CUDA error 9"):
        rival_for(q8kv8, Prefill(queries=1, heads=64, topk=128, q_dtype=FP8).named("case")).call()


def test_each_case_meets_its_peer():
    expected = {"SP1-bf16": "flash_mla", "SP2-bf16-max-logits": "flash_mla", "SP2-fp8-max-logits": "q8kv8"}
    expected |= {"SP3-bf16": "vllm", "SP6-bf16": "vllm", "SP6-fp8": "q8kv8", "DD3-fp8": "flash_mla"}
    expected |= {"Q2-bf16": "cudnn", "KS1-bf16": "cudnn", "TK1-fp32": None, "QZ1-bf16": None, "SD1-fp8": "flash_mla"}
    expected |= dict.fromkeys(["MA-1-fp8", "MB-128-fp8", "MC-8192-fp8", "MS-1024-fp8"], "sglang_moe")
    expected |= dict.fromkeys(["IX1-fp8", "IX2-fp8"], "deep_gemm")
    assert expected.keys() <= {case.name for case in _ops.benchmarks(full=True)}
    assert {name: peers.peer_for(name, TARGETS["sm90"], True) for name in expected} == expected


def test_without_a_bundle_only_cudnn_runs_and_only_on_nvidia():
    assert [peers.peer_for(name, TARGETS["sm80"], False) for name in ("SP1-bf16", "Q1-bf16")] == [None, "cudnn"]
    for device in (TARGETS["gfx942"], describe_device(torch.device("cpu"))):
        assert peers.peer_for("Q1-bf16", device, False) is None


def test_a_bundle_must_hold_what_the_cases_need(tmp_path):
    (tmp_path / "q8kv8.so").touch()
    with pytest.raises(ValueError, match=r"lacks its adapters; python benchmarks/build_peers\.py"):
        peers.check_bundle(tmp_path, TARGETS["sm90"], ["SP3-fp8"])
    (tmp_path / "adapters").mkdir()
    peers.check_bundle(tmp_path, TARGETS["sm90"], ["SP3-fp8", "Q1-bf16"])
    with pytest.raises(ValueError, match=r"lacks vllm_flashmla\.so\.xz; python benchmarks/build_peers\.py"):
        peers.check_bundle(tmp_path, TARGETS["sm90"], ["SP3-fp8", "SP3-bf16"])
    with pytest.raises(ValueError, match=r"needs a Hopper GPU \(sm90\), and this is sm100"):
        peers.check_bundle(tmp_path, TARGETS["sm100"], ["SP3-fp8"])


def test_a_bundle_s_files_are_importable_for_a_moment(tmp_path):
    (tmp_path / "packed.xz").write_bytes(lzma.compress(b"VALUE = 7"))
    before = list(sys.path)
    with common.installed(tmp_path, {"packed.xz": "some_peer/ops.py"}):
        module = importlib.import_module("some_peer.ops")
    assert (module.VALUE, sys.path, Path(module.__file__).exists()) == (7, before, False)


def test_sglang_s_archive_is_unpacked_once_and_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPKERN_CACHE_DIR", str(tmp_path / "cache"))
    with tarfile.open(tmp_path / sglang.ARCHIVE, "w:xz") as archive:
        archive.add(__file__, "sglang/kernel.py")
    site = sglang.unpacked(tmp_path)
    (site / "compiled").touch()
    assert sglang.unpacked(tmp_path) == site and sorted(os.listdir(site)) == ["compiled", "sglang"]

    (tmp_path / sglang.ARCHIVE).write_bytes((tmp_path / sglang.ARCHIVE).read_bytes()[:2000])
    with pytest.raises(tarfile.TarError):
        sglang.unpacked(tmp_path)
    assert list(site.parent.iterdir()) == [site]


def test_the_script_builds_the_files_that_the_adapters_load(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location(
        "build_peers", Path(__file__).parents[2] / "benchmarks/build_peers.py"
    )
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    members = [*script.COPIES.values(), *((name, f"{folder}a.h") for name, folder in script.Q8KV8_HEADERS.items())]
    members += [("sglang", "sglang/kernels/jit/include/a.h"), ("sglang", "sglang/test/a.py")]
    members += [("sgl_deep_gemm", "deep_gemm/a.py"), ("apache_tvm_ffi", "tvm_ffi/include/a.h"), ("msgspec", "a.py")]
    (tmp_path / "python3.12").mkdir()
    for name, member in members:
        folder = tmp_path / "python3.12" if name in script.FOR_ONE_PYTHON else tmp_path
        with zipfile.ZipFile(folder / f"{name}-{script.VERSIONS[name]}-py3-none-any.whl", "a") as wheel:
            wheel.writestr(member, member)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OSError, match="nvcc is not on the PATH"):
        script.build(tmp_path / "bundle", tmp_path)

    nvcc = tmp_path / "nvcc"
    nvcc.write_text(
        '#!/bin/sh\nfor last; do case $last in -I*) [ -d "${last#-I}" ] || exit 1;; esac; done\necho >"$last"'
    )
    nvcc.chmod(0o755)
    script.build(tmp_path / "bundle", tmp_path, python="3.12")
    with tarfile.open(tmp_path / "bundle" / sglang.ARCHIVE) as archive:
        names = set(archive.getnames())
    assert {"./deep_gemm/a.py", "./prebuilt/sgl_kernel_jit_dpsk_v4_topk_v2_true_mode1.so"} <= names
    assert not {"./sglang/test/a.py", "./sgl_kernel/flashmla_ops.abi3.so"} & names
    needed = {file for name in peers.PEERS.values() for file in peers.adapter(name, None).FILES}
    assert set(os.listdir(tmp_path / "bundle")) == needed | {"adapters"}
    load = "import sys, pathlib, topkern._measure.peers as p; print(p.adapter('vllm', pathlib.Path(sys.argv[1])))"
    monkeypatch.undo()
    assert str(tmp_path / "bundle/adapters") in printed_by("-c", load, tmp_path / "bundle")
    assert lzma.decompress((tmp_path / "bundle/vllm_flashmla.so.xz").read_bytes()) == b"vllm/_flashmla_C.abi3.so"
