"""Repairs for Triton's interpreter (3.6 to 3.9), which computes BF16 and e4m3 wrongly without an error.

It works on BF16's raw bits, truncates when it narrows, loses the carry into e4m3's exponent and does not saturate.
These patches lean on private names, so tests/lang/test_interpreter.py probes each of them.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from topkern._core.unstable import triton_interpreter

interpreter = triton_interpreter()
Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

_NARROW = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().numpy()


def wrap(owner: type, name: str, new: Callable[..., Any]) -> None:
    """Replace a method by `new(old, self, ...)`."""
    old = getattr(owner, name)
    setattr(owner, name, lambda self, *args, **kwargs: new(old, self, *args, **kwargs))


@functools.cache
def repair() -> None:
    for name in ("cast_impl", "create_fp_to_fp"):
        wrap(Builder, name, _cast)
    for name in ("binary_op", "unary_op", "create_fma"):
        wrap(Builder, name, _arithmetic)
    wrap(Builder, "create_dot", _dot)
    wrap(Builder, "create_splat", _splat)
    wrap(interpreter.ReduceOps, "apply_impl", _reduce)
    wrap(interpreter.ReduceOps, "sum", _refuse_narrow)
    wrap(interpreter.ScanOps, "cumsum", _refuse_narrow)
    Builder.get_bf16 = lambda self, value: _store_as(np.array([value]), tl.bfloat16)
    Builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    Builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    Builder.create_histogram = _histogram
    tl.constexpr.__rmod__ = lambda self, other: other % self.value  # a loop's variable is a plain int here
    patch_tensor = interpreter._patch_lang_tensor

    def allow_run_time_bounds(tensor: Any, scope: Any) -> None:  # Triton 3.6 with NumPy 2.4
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = allow_run_time_bounds
    _patch_once_a_launch()


def _patch_once_a_launch() -> None:
    """Every call of a device function patches the whole language again, which takes most of a kernel's time."""
    patch_language, patched = interpreter._patch_lang, set[str]()

    def patch_if_new(fn: Any) -> Any:
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            return patch_language(fn)

    def launch(old: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        try:
            with np.errstate(all="ignore"):  # log(0) and the unused side of a `where` are everyday values in a kernel
                return old(self, *args, **kwargs)
        finally:
            patched.clear()

    interpreter._patch_lang = patch_if_new
    wrap(interpreter.GridExecutor, "__call__", launch)


def _is_narrow(x: Any) -> bool:
    return isinstance(x, Handle) and x.dtype.scalar.name in _NARROW


def _widen(x: Any) -> Any:
    if not _is_narrow(x):
        return x
    if x.dtype.scalar.name == "bf16":
        return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return Handle(_E4M3_VALUES[x.data], tl.float32)


def _store_as(values: np.ndarray, dtype: Any) -> Any:
    """Round to nearest even. e4m3 saturates, as the GPU's conversion does."""
    if dtype.name not in _NARROW:
        return Handle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    wide = torch.from_numpy(np.array(values, dtype=np.float32))
    real, bits = _NARROW[dtype.name]
    return Handle((wide.clamp(-448, 448) if dtype.is_fp8() else wide).to(real).view(bits).numpy(), dtype)


def _cast(old: Any, self: Any, source: Any, target: Any, *mode: Any) -> Any:
    toward_zero = mode and mode[0] == interpreter._ir.ROUNDING_MODE.RTZ
    if toward_zero or not (_is_narrow(source) or target.scalar.name in _NARROW):
        return old(self, source, target, *mode)
    return _store_as(_widen(source).data, target.scalar)


def _arithmetic(old: Any, self: Any, *args: Any) -> Any:
    if not _is_narrow(args[0]):
        return old(self, *args)
    result = old(self, *map(_widen, args))
    return result if result.data.dtype == bool else _store_as(result.data, args[0].dtype.scalar)


def _dot(old: Any, self: Any, a: Any, b: Any, acc: Any, *rest: Any) -> Any:
    """In FP64, since NumPy's FP32 product rounds a row by its place, and a GPU's treats all rows alike."""
    if not acc.dtype.scalar.is_floating():
        return old(self, a, b, acc, *rest)
    left, right = (_widen(x).data.astype(np.float64) for x in (a, b))
    return Handle((left @ right + acc.data).astype(acc.data.dtype), acc.dtype.scalar)


def _splat(old: Any, self: Any, target: Any, x: Any) -> Any:
    """A comparison's result keeps the dtype of its operands, so a scalar condition would spread into integers."""
    return old(self, target, Handle(x.data, tl.int1) if x.data.dtype == bool else x)


def _histogram(self: Any, values: Any, bins: int, mask: Any) -> Any:
    counted = (values.data >= 0) & (values.data < bins) & (True if mask is None else mask.data)
    return Handle(np.bincount(values.data[counted].astype(np.int64), minlength=bins).astype(np.int32), tl.int32)


# The interpreter applies a combining function of our own element by element, which takes minutes.
_REDUCTIONS: dict[str, tuple[np.ufunc, ...]] = {
    "_xor_combine": (np.bitwise_xor,),
    "_elementwise_max": (np.fmax,),  # Triton's own way warns where all are NaN
    "join_ranges": (np.fmin, np.fmax),
}


def _reduce(old: Any, self: Any, inputs: Any) -> Any:
    ufuncs = _REDUCTIONS.get(self.combine_fn.fn.__name__)
    if ufuncs is None:
        return old(self, inputs)
    results = tuple(
        self.to_tensor(ufunc.reduce(x.handle.data, axis=self.axis, keepdims=self.keep_dims), x.dtype)
        for ufunc, x in zip(ufuncs, inputs, strict=True)
    )
    return results[0] if len(results) == 1 else results


def _refuse_narrow(old: Any, self: Any, x: Any) -> Any:
    if _is_narrow(x.handle):
        raise TypeError("the interpreter cannot sum BF16 or FP8: convert to FP32 first")
    return old(self, x)
