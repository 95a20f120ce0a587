"""What the indexer and the cache operations promise beyond their values: tracing, capture, few compiles."""

from pathlib import Path

import pytest
import torch

from support.backends import DEVICE, needs_gpu, needs_triton, running_on, same_bits
from support.processes import printed_by
from topkern import dsa_decode_topk
from topkern._core.device import TARGETS
from topkern._core.settings import override
from topkern._ops.cache.cases import Shape
from topkern._ops.cache.formats import FORMATS
from topkern._ops.cache.index_format import index_format
from topkern._ops.dsa.cases import Decode, Prefill
from topkern._testing.case import Sampler

CASES = {
    "append": lambda n: Shape(packing=FORMATS["dsv32"], tokens=n).append(""),
    "gather": lambda n: Shape(packing=FORMATS["dsv4"], tokens=n).gather(""),
    "index-append": lambda n: Shape(packing=index_format(128), tokens=n).index_append(""),
    "prefill": lambda n: Prefill(t=n, n=20 * n, heads=8).choosing("", 8),
    "decode": lambda n: Decode(lengths=(70 * n,) * n, heads=8).choosing("", 8),
}


@pytest.mark.parametrize("name", CASES)
def test_one_dynamic_graph_serves_other_sizes(name):
    torch.compiler.reset()
    compiled = torch.compile(CASES[name](2).function, fullgraph=True, dynamic=True, backend="aot_eager")
    for case in map(CASES[name], (2, 3)):
        inputs = case.inputs(Sampler(DEVICE))
        assert case.verify(inputs, compiled(**inputs)) == 0


@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_pytorch_kernels_are_right_with_a_gpu_s_block_sizes(name):
    with override(backend="torch", device=TARGETS["sm90"]):
        assert CASES[name](2).run(DEVICE) == 0


@needs_gpu
@pytest.mark.parametrize("backend", ["torch", "triton", "gluon"])
def test_a_captured_graph_follows_new_lengths(backend):
    inputs = Decode(lengths=(200,)).inputs(Sampler(DEVICE)) | {"topk": 32}
    with running_on(backend):
        want = dsa_decode_topk(**inputs)
        inputs["seq_lens"].fill_(64)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = dsa_decode_topk(**inputs)
    inputs["seq_lens"].fill_(200)
    graph.replay()
    assert same_bits(result, want)


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton", "gluon"])
def test_offsets_beyond_32_bits(backend):
    with running_on(backend):  # skips one that cannot run here
        assert printed_by(Path(__file__).with_name("far_slots.py"), backend, interpreted=True).split() == [backend]


@needs_triton
def test_new_sizes_compile_nothing():
    assert len(printed_by(Path(__file__).with_name("new_sizes.py")).split()) == 7
