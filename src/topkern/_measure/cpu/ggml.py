"""llama.cpp's kernels, from the library that llama-cpp-python builds. The graphs are those that llama.cpp makes."""

import ctypes
import functools
import importlib.util
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from topkern._measure.cpu.tasks import AttentionTask, ExpertsTask, IndexerTask, Routes, Task
from topkern._measure.timing import Thunk

NAME = "ggml"
Q8_0, MXFP4 = 8, 39
BLOCK_VALUES, BLOCK_BYTES = 32, {Q8_0: 34, MXFP4: 17}
REPACKING = "_Z35ggml_backend_cpu_repack_buffer_typev"
TYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 26}


def _path() -> Path | None:
    """The package is never imported."""
    spec = importlib.util.find_spec("llama_cpp")
    return next(Path(spec.origin).parent.glob("lib/libggml-cpu.*"), None) if spec and spec.origin else None


def is_installed() -> bool:
    return _path() is not None


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_path()))
    library.ggml_cpu_init()
    return library


def _call(name: str, *args: Any, result: Any = ctypes.c_void_p) -> Any:
    function, as_c = getattr(_library(), f"ggml_{name}"), {int: ctypes.c_int64, float: ctypes.c_float}
    function.restype = result
    value = function(*(as_c[type(x)](x) if type(x) in as_c else x for x in args))
    return ctypes.c_void_p(value) if result is ctypes.c_void_p else value


class _Options(ctypes.Structure):
    _fields_: ClassVar = [("size", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("no_alloc", ctypes.c_bool)]


class _Plan(ctypes.Structure):
    _fields_: ClassVar = [("work_size", ctypes.c_size_t), ("work", ctypes.c_void_p), ("rest", ctypes.c_void_p * 8)]


class Graph:
    """`graph.mul_mat(a, b)` is ggml_mul_mat(context, a, b). ggml lists dimensions from the innermost."""

    def __init__(self) -> None:
        self.context, self.kept = _call("init", _Options(1 << 20, None, True)), list[Any]()
        weakref.finalize(self, _call, "free", self.context)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(_call, name, self.context)

    def _shaped_as(self, data: Tensor, blocks: int) -> Any:
        *outer, width = data.shape
        sizes = [width if data.dtype in TYPES else width // BLOCK_BYTES[blocks] * BLOCK_VALUES, *reversed(outer)]
        return self.new_tensor(TYPES.get(data.dtype, blocks), len(sizes), (ctypes.c_int64 * len(sizes))(*sizes))

    def repacked(self, data: Tensor, blocks: int) -> Any:
        """A copy in the layout that llama.cpp gives such weights when it loads them."""
        tensor, buffer_type = self._shaped_as(data, blocks), getattr(_library(), REPACKING)
        buffer_type.restype = ctypes.c_void_p
        buffer = self._owned(_call("backend_buft_alloc_buffer", buffer_type(), data.nbytes))
        _call("backend_tensor_alloc", buffer, tensor, _call("backend_buffer_get_base", buffer))
        _call("backend_tensor_set", tensor, data.data_ptr(), 0, data.nbytes)
        return tensor

    def over(self, data: Tensor, blocks: int = Q8_0) -> Any:
        """A ggml tensor on the memory of a contiguous one of PyTorch's. Bytes are taken for `blocks`."""
        tensor = self._shaped_as(data, blocks)
        buffer = self._owned(_call("backend_cpu_buffer_from_ptr", data.data_ptr(), data.nbytes))
        _call("backend_tensor_alloc", buffer, tensor, data.data_ptr())
        self.kept.append(data)
        return tensor

    def compile(self, result: Any, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Thunk:
        graph = self.new_graph()
        _call("build_forward_expand", graph, result)
        self._owned(self.backend_alloc_ctx_tensors_from_buft(_call("backend_cpu_buffer_type")))
        plan = _call("graph_plan", graph, torch.get_num_threads(), None, result=_Plan)
        self.kept.append(torch.empty(plan.work_size + 64, dtype=torch.uint8))
        plan.work, nbytes = self.kept[-1].data_ptr(), torch.Size(shape).numel() * dtype.itemsize
        memory: Any = (ctypes.c_char * nbytes).from_address(_call("get_data", result).value)
        memory.owner = self  # the graph lives as long as its call or its result
        out = torch.frombuffer(memory, dtype=dtype)

        def call() -> Tensor:
            if status := _call("graph_compute", graph, ctypes.byref(plan), result=ctypes.c_int):
                raise RuntimeError(f"ggml_graph_compute gave the status {status}")
            return out.view(*shape)

        return call

    def _owned(self, buffer: Any) -> Any:
        weakref.finalize(self, _call, "backend_buffer_free", buffer)
        return buffer


def waker(route: str) -> Thunk:
    graph = Graph()
    return graph.compile(graph.relu(graph.over(torch.zeros(64))), (64,))


def to_q8_0(matrix: Tensor) -> Tensor:
    out = torch.empty(len(matrix), matrix.shape[1] // BLOCK_VALUES * BLOCK_BYTES[Q8_0], dtype=torch.uint8)
    _call("quantize_chunk", Q8_0, matrix.data_ptr(), out.data_ptr(), 0, *matrix.shape, None)
    return out


def to_mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    """The same weights in ggml's blocks: the scale, then 16 bytes that hold columns j and j + 16."""
    low, high = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape, 2, 16).unbind(-2)
    return torch.cat([scales[..., None], low | high << 4], -1).flatten(1)


def _formats(task: ExpertsTask) -> list[str]:
    if not task.weights.layer.packed:
        return ["Q8_0"]
    # It repacks MXFP4 for AVX2 and for Arm's dot products, and would crash elsewhere.
    can_repack = any(_call(f"cpu_has_{feature}", result=ctypes.c_int) for feature in ("avx2", "dotprod"))
    return ["MXFP4", "MXFP4, repacked"] if can_repack and hasattr(_library(), REPACKING) else ["MXFP4"]


def routes(task: Task) -> Routes:
    if isinstance(task, ExpertsTask):
        return {how: functools.partial(_experts, task, how) for how in _formats(task)}
    if isinstance(task, IndexerTask):
        ways = ["mul_mat", *(["lightning_indexer"] if hasattr(_library(), "ggml_lightning_indexer") else [])]
        return {f"FP16 {how}": functools.partial(_indexer, task, how != "mul_mat") for how in ways}
    return {f"FP16 {how}": functools.partial(_attention, task, how) for how in ("mul_mat", "flash", "flash, folded")}


def _weights(task: ExpertsTask, how: str) -> tuple[Any, ...]:
    """w13, w2, and the graph that owns them."""
    owner, weights = Graph(), task.weights
    if how == "Q8_0":
        return *map(owner.over, weights.converted(to_q8_0, task.experts)), owner
    w13, w2 = (to_mxfp4(weights.first[name][0], weights.first[f"{name}_scale"][0]) for name in ("w13", "w2"))
    place = owner.over if how == "MXFP4" else owner.repacked
    return *(place(stack, MXFP4) for stack in weights.stacked(w13, w2, task.experts)), owner


def _experts(task: ExpertsTask, how: str) -> Thunk:
    graph, (tokens, hidden), top_k = Graph(), task.x.shape, task.topk_ids.shape[1]
    w13, w2, owner = task.held(NAME, how, functools.partial(_weights, task, how))
    graph.kept.append(owner)
    x, mix, ids = map(graph.over, (task.x.float()[:, None], task.topk_weights[..., None], task.topk_ids))
    y = graph.mul(graph.mul_mat_id(w2, graph.swiglu(graph.mul_mat_id(w13, x, ids)), ids), mix)
    slots = [graph.view_2d(y, hidden, tokens, 4 * hidden * top_k, 4 * hidden * i) for i in range(top_k)]
    return graph.compile(functools.reduce(graph.add, slots), (tokens, hidden))


def _attention(task: AttentionTask, how: str) -> Thunk:
    """A graph for one query at a time, whose gathered rows then stay in cache.

    "folded" passes a KV head's query heads as its queries. llama.cpp does not, but it can be quicker.
    """
    graph, (_, h_kv, group, d), d_v = Graph(), task.q.shape, task.d_v
    q, out = torch.empty(h_kv, group, d), torch.empty(*task.q.shape[:3], d_v)
    listed = None if task.indices is None else task.indices[0].clone()
    keys, n, row_bytes = graph.over(task.stored(task.keys, torch.float16)), task.keys.shape[1], 2 * d
    if listed is not None:
        keys, n, row_bytes = graph.get_rows(keys, graph.over(listed)), len(listed), 4 * d
    values = graph.view_3d(keys, d_v, n, 1, row_bytes, n * row_bytes, 0)
    if how == "mul_mat":
        if listed is None:  # a second cache
            values = graph.over(
                task.stored((task.keys[..., :d_v] if task.values is None else task.values).mT, torch.float16)
            )
        else:
            values = graph.cont(graph.transpose(values))
        result = graph.mul_mat(values, graph.soft_max_ext(graph.mul_mat(keys, graph.over(q)), None, task.scale, 0.0))
    else:
        values = values if task.values is None else graph.over(task.stored(task.values, torch.float16))
        queries = graph.over(q.view(-1, 1, d) if how == "flash" else q)
        result = graph.flash_attn_ext(queries, keys, values, None, task.scale, 0.0, 0.0)
    is_folded = how == "flash, folded"
    compute = graph.compile(result, (group, h_kv, d_v) if is_folded else (h_kv, group, d_v))

    def call() -> Tensor:
        for i, query in enumerate(task.q):
            q.copy_(query)
            if listed is not None and task.indices is not None:
                listed.copy_(task.indices[i])
            out[i] = compute().transpose(0, 1) if is_folded else compute()
        return out

    return call


def _indexer(task: IndexerTask, fused: bool) -> Thunk:
    graph, keys = Graph(), task.keys.half()
    weights = graph.over(task.weights.clone())
    if fused:
        mask = graph.over(torch.zeros(len(keys), dtype=torch.float16))
        scores = graph.lightning_indexer(graph.over(task.q), graph.over(keys[:, None]), weights, mask)
    else:
        scores = graph.mul_mat(graph.relu(graph.mul_mat(graph.over(task.q.half()), graph.over(keys))), weights)
    return graph.compile(graph.top_k(scores, task.topk), (task.topk,), torch.int32)
