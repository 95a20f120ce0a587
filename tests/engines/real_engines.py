"""The real vLLM and SGLang on a CPU. `.ci/engines` installs them and runs this file; plain `pytest` passes it by."""

import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from engines import calls

from support.peer_signatures import QUEST_ALGORITHM, SGLANG, VLLM
from support.sglang_pools import pages_of, quest_over, summarise
from topkern._testing.case import Sampler
from topkern.compat.sglang import QuestAlgorithm
from topkern.engines._takeover import plain_signature


@pytest.fixture(scope="module", autouse=True)
def without_cuda():
    """Stand-ins for three binaries that need CUDA to load. None of the engines' own Python is touched."""
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    for name in ("flash_mla", "flash_mla.flash_mla_interface", "vllm._flashmla_C"):
        sys.modules[name] = MagicMock()


@pytest.fixture(autouse=True)
def asked_for(monkeypatch):
    monkeypatch.setenv("TOPKERN_ENGINE", "1")


def test_vllm(caplog):
    for module, functions in VLLM.items():
        for name, text in functions.items():
            function = getattr(import_module(module), name)
            if function.__name__ != name:  # the placeholder of a machine with no GPU
                function = getattr(import_module("vllm.third_party.flashmla.flash_mla_interface"), name)
            assert plain_signature(function) == text
    backend = import_module("vllm.v1.attention.backends.mla.flashmla_sparse")  # holds the functions by name

    import_module("vllm.plugins").load_general_plugins()
    assert "topkern took over in vllm" in caplog.text
    assert calls.operations_of(calls.call_vllm) == calls.VLLM_OPERATIONS + calls.LOGITS_OPERATIONS

    def through_the_backend():
        layer = SimpleNamespace(
            prefill_padding=64, softmax_scale=1.0, _should_use_bf16_small_head_kernel=lambda *sizes: True
        )
        q, kv, indices, _ = calls.prefill().values()
        calls.expect(backend.FlashMLASparseImpl._bf16_flash_mla_kernel(layer, q, kv[:, 0], indices[:, 0]))

    assert calls.operations_of(through_the_backend) == ["sparse_mla_prefill"]


def test_sglang(caplog):
    for module, functions in SGLANG.items():
        assert {name: plain_signature(getattr(import_module(module), name)) for name in functions} == functions

    import_module("sglang.srt.plugins").load_plugins()
    assert "topkern took over in sglang" in caplog.text
    assert calls.operations_of(calls.call_sglang) == calls.SGLANG_OPERATIONS + calls.LOGITS_OPERATIONS

    backend = import_module("sglang.srt.layers.attention.dsa_backend").DeepseekSparseAttnBackend
    seen = calls.operations_of(lambda: calls.expect(backend._call_flash_mla_sparse_fwd(None, **calls.prefill()), lse=1))
    assert seen == ["sparse_mla_prefill"]


@pytest.mark.parametrize("seed", range(20))
def test_quest_chooses_sglang_s_pages_as_requests_grow(seed):
    theirs = import_module("sglang.srt.mem_cache.sparsity.algorithms.quest_algorithm").QuestAlgorithm
    assert {name: plain_signature(getattr(theirs, name)) for name in QUEST_ALGORITHM} == QUEST_ALGORITHM
    sample, page = Sampler("cpu", seed), (1, 4, 16, 5)[seed % 4]
    k_buffer = sample.normal(201 * page, 2, 32, dtype=torch.bfloat16)
    table = ((1 + sample.permutation(200)[:, None]) * page + torch.arange(page).int()).view(4, -1)
    options = {"sparsity_ratio": (0.7, 0.3, 0.05)[seed % 3], "num_recent_pages": 1 + seed % 5}
    both = [quest_over(kind, k_buffer, table, page, **options) for kind in (theirs, QuestAlgorithm)]
    reqs, mask = sample.permutation(4).long()[:3], torch.tensor([True, seed % 2 == 0, True])
    lengths = sample.integers(6 * page, 40 * page, 3).long()  # shorter ones meet the two bugs that ours mends
    for step in range(8):
        queries, pages = sample.normal(3, *((8, 32) if step % 2 else (64,)), dtype=torch.bfloat16), []
        for quest in both:
            summarise(quest, reqs, lengths + step, "decode" if step else "extend")
            pages.append(pages_of(quest, queries, reqs, lengths + step, mask))
        assert pages[0] == pages[1]
        assert all(
            torch.equal(*(getattr(x, key)[0] for x in both)) for key in ("page_k_min", "page_k_max", "page_valid")
        )
