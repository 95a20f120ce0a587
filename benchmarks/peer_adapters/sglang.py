"""Loading SGLang 1.0.1's kernels and their Python drivers, and DeepGEMM, without SGLang's server.

What the drivers ask of a running server is answered by stand-ins, with every switch off. No kernel is changed.
"""

import contextlib
import functools
import hashlib
import logging
import os
import shutil
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from topkern._storage.files import cache_folder

ARCHIVE = "sglang.tar.xz"
BUILD = "sglang"  # it has a `sgl_kernel` of its own
RUNNER = "sglang.srt.layers.moe.moe_runner"
TOPK = "sglang.kernels.ops.attention.dsv4.topk"

# Packages whose __init__ would import the server.
_HOLLOW = (
    "sglang", "sglang.srt", "sglang.srt.layers", "sglang.srt.layers.moe", RUNNER,
    "sglang.srt.layers.moe.token_dispatcher", "sglang.srt.distributed", "sglang.srt.distributed.device_communicators",
    "sglang.srt.mem_cache",
)  # fmt: skip
_TOPK_ENTRIES = ("topk_transform_paged", "topk_transform_ragged", "topk_plan")


class _Off:
    """Any setting, however nested, is false."""

    enable_fused_moe_sum_all_reduce = enable_deterministic_inference = False  # these two reach a kernel

    def __getattr__(self, name: str) -> "_Off":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Off":
        return self

    def __bool__(self) -> bool:
        return False


def load(bundle: Path, module: str) -> Any:
    """A module of SGLang, or `deep_gemm`."""
    _install(bundle)
    return import_module(module)


def unpacked(bundle: Path) -> Path:
    """The archive's files, in the user's cache folder. They must last, as kernels are compiled from them when used."""
    archive = bundle / ARCHIVE
    site = cache_folder() / "peers" / hashlib.sha256(archive.read_bytes()).hexdigest()[:16]
    if not site.is_dir():
        site.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=site.parent) as draft, tarfile.open(archive, "r|xz") as files:
            files.extractall(Path(draft, "site"), filter="data")
            try:
                Path(draft, "site").rename(site)
            except OSError:
                if not site.is_dir():  # else another process was first
                    raise
    return site


@functools.cache
def _install(bundle: Path) -> None:
    site = unpacked(bundle)
    sys.path.insert(0, str(site))
    if nvcc := shutil.which("nvcc"):
        os.environ.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))  # for DeepGEMM's compiler
    _leave_out_the_server(site)
    _use_prebuilt(site)


def _stand_in(name: str, **members: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    return module


def _hollow(site: Path, name: str) -> None:
    parent, _, child = name.rpartition(".")
    package = _stand_in(name, __path__=[str(site.joinpath(*name.split(".")))])
    if parent:
        setattr(sys.modules[parent], child, package)


def _replace(module: str, **members: Any) -> None:
    vars(import_module(module)).update(members)


def _no(*args: Any, **kwargs: Any) -> bool:
    return False


def _no_context(*args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def _leave_out_the_server(site: Path) -> None:
    """The order matters: each stand-in is in place before the first import that wants it."""
    off = _Off()
    for name in _HOLLOW:
        _hollow(site, name)
    for name in ("meteorjson", "pybase64", "orjson", "setproctitle"):
        _stand_in(name)
    _stand_in("sglang.srt.utils.network", is_port_available=None)
    _replace("sglang.srt.runtime_context", get_exec=off, get_parallel=off, get_flags=off, get_forward=off)
    _stand_in("sglang.srt.batch_invariant_ops", is_batch_invariant_mode_enabled=_no)
    _stand_in("sglang.srt.distributed.device_communicators.pynccl_allocator", use_symmetric_memory=_no_context)
    _stand_in(
        "sglang.srt.layers.dp_attention", is_allocation_symmetric=_no, is_dp_attention_enabled=_no,
        __getattr__=off.__getattr__,
    )  # fmt: skip
    _stand_in("sglang.srt.layers.offloader", get_offloader=off)
    _stand_in("sglang.srt.layers.moe.token_dispatcher.standard", StandardCombineInput=SimpleNamespace)
    _stand_in(
        "sglang.srt.layers.deep_gemm_wrapper.compile_utils", DeepGemmKernelType=off,
        deep_gemm_execution_hook=_no_context, contiguous_m_alignment=lambda: 128,
    )  # fmt: skip
    for method in ("warning_once", "info_once"):  # which the server adds to every logger
        setattr(logging.Logger, method, _no)
    logging.getLogger("sglang").setLevel(logging.ERROR)
    import_module("sglang.kernels")
    _replace("sglang.srt.utils", dispose_tensor=_no)  # it would free the inputs of the next replay
    _hollow(site, TOPK.rpartition(".")[0])
    backends = import_module("sglang.srt.layers.moe.utils").MoeA2ABackend
    _replace("sglang.srt.layers.moe.utils", get_moe_a2a_backend=lambda: backends.NONE)
    _replace(RUNNER, MoeRunnerConfig=import_module(f"{RUNNER}.base").MoeRunnerConfig)


def _use_prebuilt(site: Path) -> None:
    """SGLang compiles any CUDA module that the archive lacks; its top-k then as benchmarks/build_peers.py does."""
    built = {path.stem: path for path in site.glob("prebuilt/*.so")}
    loader = import_module("sglang.kernels.jit.utils.compile.loader")
    find, compile_topk = loader._find_prebuilt, import_module(TOPK).load_jit

    def find_prebuilt(*, spec: Any, scope: Path) -> Any:
        return built.get(spec.module_name) or find(spec=spec, scope=scope)

    def load_topk(*args: Any, cuda_wrappers: Any, extra_cuda_cflags: Any, **options: Any) -> Any:
        flags = [flag for flag in extra_cuda_cflags if "MAX_C" not in flag and "split-compile" not in flag]
        entries = [entry for entry in cuda_wrappers if entry[0] in _TOPK_ENTRIES]
        return compile_topk(*args, cuda_wrappers=entries, extra_cuda_cflags=flags, **options)

    _replace(loader.__name__, _find_prebuilt=find_prebuilt)
    _replace(TOPK, load_jit=load_topk)
    # Without the probe's flags, the source uses its own cluster counts for Hopper.
    _replace("sglang.kernels.jit.utils.occupancy", get_max_active_clusters=lambda *args, **kwargs: 0)
