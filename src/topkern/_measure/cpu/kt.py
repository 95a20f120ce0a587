"""KTransformers' expert kernels. Only the extension is loaded: it does not link to the torch that its package pins."""

import functools
import importlib.util
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._measure.cpu import ggml
from topkern._measure.cpu.tasks import ExpertsTask, Routes, Task, Weights
from topkern._measure.machine import cores
from topkern._measure.timing import Thunk
from topkern._ops.moe.cases import Layer
from topkern._ops.moe.formats import typed_scale

NAME = "kt-kernel"
LOYALTY = 1.15  # a layer takes seconds to load, so its route stays unless another wins by more than the noise

# From the plainest, each with the flags that it needs beyond those before it.
BUILDS = {
    "avx2": "avx2 fma",
    "avx512_base": "avx512f avx512bw",
    "avx512_vnni": "avx512_vnni",
    "avx512_vbmi": "avx512vbmi",
    "avx512_bf16": "avx512_bf16",
    "amx": "amx_tile amx_int8 amx_bf16",
}
# A route takes the first of its classes that the build has.
CLASSES = {
    "FP8": ("AMXFP8_MOE", "AVX2FP8_MOE"),
    "BF16": ("AMXBF16_MOE", "AVX2BF16_MOE"),
    "Int8": ("AMXInt8_MOE",),
    "Q8_0": ("MOE",),
    "MXFP4": ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE"),
}


def builds_for(flags: set[str]) -> list[str]:
    """Those that a CPU with these flags of Linux's can run, the best first."""
    found: list[str] = []
    for build, needed in BUILDS.items():
        if not flags.issuperset(needed.split()):
            break
        found.insert(0, build)
    return found


@functools.cache
def _path() -> Path | None:
    spec, facts = importlib.util.find_spec("kt_kernel"), Path("/proc/cpuinfo")
    if not (spec and spec.origin and facts.exists()):
        return None
    flags = set(" ".join(re.findall(r"^flags\s*:(.*)", facts.read_text(), re.MULTILINE)[:1]).split())
    names = [*(f"_kt_kernel_ext_{build}.*so" for build in builds_for(flags)), "kt_kernel_ext.*so"]  # or a local build
    return next((path for name in names for path in Path(spec.origin).parent.glob(name)), None)


def is_installed() -> bool:
    return _path() is not None


@functools.cache
def _extension() -> Any:
    spec: Any = importlib.util.spec_from_file_location("kt_kernel_ext", _path())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _pool(workers: int) -> Any:
    config = _extension().WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = 1, [0], [workers]
    return _extension().CPUInfer(config)


def _class_of(stored: str) -> Any:
    return next((getattr(_extension().moe, name) for name in CLASSES[stored] if hasattr(_extension().moe, name)), None)


class Route(NamedTuple):
    stored: str
    workers: int


def _routes() -> dict[str, Route]:
    """Beside its pinned workers, one more thread spins while they work. With no core to spare, fewer may be faster."""
    threads = min(torch.get_num_threads(), cores())
    pools = {"": threads} | ({", one worker less": threads - 1} if threads == cores() > 1 else {})
    usable = [stored for stored in CLASSES if _class_of(stored) and (stored != "Q8_0" or ggml.is_installed())]
    return {stored + note: Route(stored, workers) for stored in usable for note, workers in pools.items()}


def routes(task: Task) -> Routes:
    if not isinstance(task, ExpertsTask):
        return {}
    is_packed = task.weights.layer.packed is not None
    suited = {name: route for name, route in _routes().items() if (route.stored == "MXFP4") == is_packed}
    return {name: functools.partial(_experts, task, route) for name, route in suited.items()}


@functools.cache
def waker(route: str) -> Thunk:
    weights = Weights(Layer(1, 1, 256, 256, top_k=1))
    task = ExpertsTask(weights.first["x"], torch.ones(1, 1), torch.zeros(1, 1), weights, 1)
    return _experts(task, _routes()[route]._replace(stored="BF16"))


def _point(config: Any, field: str, both: Tensor, down: Tensor) -> None:
    for name, stack in zip(("gate", "up", "down"), (*both.chunk(2, 1), down), strict=True):
        setattr(config, f"{name}_{field}", [[matrix.data_ptr() for matrix in stack]])


def _load(task: ExpertsTask, route: Route) -> tuple[Any, ...]:
    """The layer, and the tensors that it goes on reading."""
    extension, weights, experts = _extension(), task.weights, task.experts
    on_a_gpu, identity, shape = torch.zeros(experts, dtype=torch.bool), torch.arange(experts), weights.layer
    pool = _pool(route.workers)
    if task.is_whole:  # it copies the layer twice on the way, which is the run's peak of memory
        weights.release_others(NAME)
    config = extension.moe.MOEConfig(experts, task.topk_ids.shape[1], shape.hidden, shape.inter, on_a_gpu.data_ptr())
    config.layer_idx, config.pool, config.max_len = 0, pool.backend_, max(shape.tokens, 32)
    config.quant_config.bits, config.quant_config.zero_point = 4 if shape.packed else 8, False
    config.quant_config.group_size = weights.block
    parts: tuple[Tensor, ...] = ()
    if route.stored in ("FP8", "MXFP4"):
        given = weights.as_shipped(experts)
        scales = given["w13_scale"], given["w2_scale"]
        parts = tuple(typed_scale(x).bfloat16() for x in scales) if shape.packed else scales
        _point(config, "projs", given["w13"], given["w2"])
        _point(config, "scales", *parts)
    elif route.stored == "BF16":
        _point(config, "projs", *(parts := weights.converted(Tensor.bfloat16, experts)))
    else:
        parts = weights.apart(ggml.to_q8_0 if route.stored == "Q8_0" else Tensor.bfloat16, experts)
        config.gate_proj, config.up_proj, config.down_proj = (part.data_ptr() for part in parts)
        # Its own settings. A sample has fewer tokens than its case, and must still be grouped by expert.
        config.m_block, config.group_min_len, config.group_max_len = 32, 10 if task.is_whole else 2, config.max_len
        config.gate_type = config.up_type = config.down_type = extension.kvcache.ggml_type.Q8_0
        config.hidden_type = extension.kvcache.ggml_type.BF16
    layer = _class_of(route.stored)(config)
    pool.submit(layer.load_weights_task(identity.data_ptr()))
    pool.sync()
    return layer, on_a_gpu, identity, parts if route.stored == "Q8_0" else None


def _experts(task: ExpertsTask, route: Route) -> Thunk:
    pool = _pool(route.workers)
    loaded = task.held(NAME, str(route), functools.partial(_load, task, route))
    count, out = torch.tensor([len(task.x)], dtype=torch.int32), torch.empty_like(task.x)
    tensors = task.topk_ids.long(), task.topk_weights, task.x, out

    def call() -> Tensor:
        addresses = (x.data_ptr() for x in tensors)
        pool.submit(loaded[0].forward_task(count.data_ptr(), task.topk_ids.shape[1], *addresses, False))
        pool.sync()
        return out

    return call
