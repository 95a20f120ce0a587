"""The private names of PyTorch, Triton and `os` that topkern uses. A release that drops one fails here, by name."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch


@functools.cache
def _private(name: str, of_an_instance: str = "") -> Any:
    try:
        found = pkgutil.resolve_name(name)
        return getattr(found(), of_an_instance) if of_an_instance else found
    except (ImportError, AttributeError) as error:
        package, whole = name.replace(":", ".").partition(".")[0], f"{name}.{of_an_instance}".rstrip(".")
        advice = f"upgrade topkern, or install the {package} that its manual names"
        raise ImportError(f"topkern needs {whole}, which the installed {package} lacks; {advice}") from error


environment = _private("os:environ._data")  # os.environ.get spends most of a microsecond on a missing name
is_profiling = _private("torch.autograd:_profiler_enabled")
count_dispatch_modes = _private("torch:_C._len_torch_dispatch_stack")
in_func_transform = _private("torch:_C._are_functorch_transforms_active")
without_autocast = _private("torch:_C._DisableAutocast")
assert_on_device = _private("torch:_assert_async")
scaled_mm = _private("torch:_scaled_mm")
count_writes = _private("torch:Tensor._version").__get__
global_forward_hooks = _private("torch.nn.modules.module:_global_forward_hooks")
global_forward_pre_hooks = _private("torch.nn.modules.module:_global_forward_pre_hooks")
TORCH_EXTENSION = _private("torch:_C.__file__")
_forward_ad = _private("torch.autograd.forward_ad")
_private("torch.autograd.forward_ad:_current_level")
for _name in ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"):
    _private("torch.nn:Module", _name)  # patched layers read these directly, since `Module.__getattr__` is slow
for _name in ("_apply", "_load_from_state_dict"):
    _private("torch.nn:Module", _name)  # packed layers override these


def in_forward_ad() -> bool:
    return _forward_ad._current_level >= 0


def mark_static_address(x: torch.Tensor) -> None:
    _private("torch._dynamo:mark_static_address")(x)


def onednn_linear() -> list[Callable[..., torch.Tensor]]:
    """oneDNN's linear layer, as torch.compile calls it, and what lays its weight out."""
    return [_private(f"torch:ops.mkldnn.{name}") for name in ("_linear_pointwise", "_reorder_linear_weight")]


def job_store() -> Any:
    """The key-value store of torch.distributed's default group."""
    return _private("torch.distributed.distributed_c10d:_get_default_store")()


def empty_strided(device_type: str) -> Callable[..., torch.Tensor]:
    return _private(f"torch:_C._dynamo.guards._empty_strided_{device_type}")


def current_gpu_getter() -> Callable[[], int]:
    return _private("torch:_C._cuda_getDevice")


def direct_launcher(compiled: Any, grid: Sequence[int], trailing: tuple[Any, ...]) -> Callable[..., None]:
    """What Triton's `compiled[grid]` does, less the bookkeeping for hooks while no profiler has set any."""
    driver, hooks = _private("triton.runtime:driver").active, _private("triton:knobs.runtime")
    _private("triton.compiler:CompiledKernel.run")
    stream_of, device = driver.get_current_stream, driver.get_current_device()
    with_hooks, run = compiled[grid], functools.partial(compiled.run.__call__, *grid)
    function, metadata = compiled.function, compiled.packed_metadata

    def launch(*leading: Any) -> None:
        if getattr(hooks.launch_enter_hook, "calls", True) or getattr(hooks.launch_exit_hook, "calls", True):
            with_hooks(*leading, *trailing)
        else:  # nothing to tell hooks, and no hook before or after
            run(stream_of(device), function, metadata, None, None, None, *leading, *trailing)

    return launch


def triton_interpreter() -> Any:
    """Triton's interpreter, once it is known to have all that `_lang/interpreter.py` wraps or calls."""
    steps = "cast_impl", "create_fp_to_fp", "binary_op", "unary_op", "create_fma", "create_dot", "create_splat"
    methods = *(f"InterpreterBuilder.{x}" for x in steps), "ReduceOps.apply_impl", "ReduceOps.sum", "ScanOps.cumsum"
    others = "TensorHandle", "GridExecutor", "_patch_lang", "_patch_lang_tensor", "_get_np_dtype", "_ir.ROUNDING_MODE"
    for name in (*methods, *others):
        _private(f"triton.runtime.interpreter:{name}")
    return _private("triton.runtime.interpreter")


def triton_compiler() -> tuple[Any, ...]:
    """For compiling with no GPU: the active driver's owner and attribute, `GPUTarget`, and ptxas's finder."""
    _private("triton.runtime:driver._active")
    tools = _private("triton.backends.compiler:GPUTarget"), _private("triton.backends.nvidia.compiler:get_ptxas")
    return _private("triton.runtime:driver"), "_active", *tools
