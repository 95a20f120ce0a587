"""The host's side of the Triton and Gluon kernels: what each product is compiled for, and which inputs it is given."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from topkern._core.checks import FLOATS, FP8
from topkern._core.device import Device
from topkern._core.launch import cdiv
from topkern._core.memory import span
from topkern._core.plan import Run
from topkern._fp8 import for_kernel
from topkern._ops.moe.chunks import layer_in_chunks, linear_in_chunks
from topkern._ops.moe.formats import E8M0, WeightFormat
from topkern._ops.moe.problem import BLOCK, CHUNK_TOKENS, LinearArgs, LinearProblem, MoeArgs, MoeProblem, ProductProblem

_TRITON_TYPES = {FP8: tl.float8e4nv, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_SMALL = "topk_weights", "topk_ids", "alpha", "beta", "limit", "w13_factor", "w2_factor", "w13_bias", "w2_bias", "bias"
NO_ACTIVATION = (None,) * 3  # alpha, beta and limit, for a product with no gate


@dataclass(frozen=True)
class Product:
    """Rows of activations [., k] times one expert's weights [n, k], transposed. All of it is compiled in.

    A gated product has two panels of n weight rows, which start at `gate_row` and `up_row` and lie `row_step` apart.
    """

    n: int
    k: int
    gated: bool
    gate_row: int
    up_row: int
    row_step: int
    shuffled: bool
    weights: WeightFormat
    e4m3_scales: bool
    expert_stride: int
    row_stride: int
    block_stride: int  # from one run of BLOCK columns to the next
    column_stride: int
    scale_expert_stride: int
    scale_row_stride: int
    scale_column_stride: int
    a_stride: int  # between rows of activations
    a_block: int  # columns of activations under one scale
    scaled: bool  # each step's product has a scale
    operand: tl.dtype  # what is multiplied
    precision: str  # of a product in FP32
    needs_int64: bool  # for an offset within the activations, or within one expert
    ptx: bool
    casts_fp8: bool  # see `encode_fp8`
    dependent: bool
    gate_cap: float | None = None
    up_cap: float | None = None

    @property
    def quantised(self) -> bool:
        """Whether wider activations need a scale to fit the operand."""
        return self.operand in (tl.float8e4nv, tl.float16)


def padded(columns: int) -> int:
    """Scratch rows hold whole blocks, so they are aligned whatever the sizes."""
    return cdiv(columns, BLOCK) * BLOCK


def row_stride(x: Tensor) -> int:
    """PyTorch leaves any number as the stride of a single row, and this one is compiled in."""
    return x.stride(0) if len(x) > 1 else x.shape[1]


def scale_strides(scale: Tensor | None) -> tuple[Any, ...]:
    """A transposed scale has the token count for a stride, so that one alone is passed at run time."""
    if scale is None:
        return tl.constexpr(0), tl.constexpr(0)
    if scale.is_contiguous():
        return tl.constexpr(scale.shape[1]), tl.constexpr(1)
    return scale.stride()


def _product(
    a: Tensor, a_scale: Tensor | None, w: Tensor, w_scale: Tensor | None, dtype: torch.dtype, problem: ProductProblem,
    gated: bool = False, shuffled: bool = False,
) -> Product:  # fmt: skip
    if w.dim() == 4:
        (expert, block, row, column), rows, k = w.stride(), w.shape[2], w.shape[1] * BLOCK
    else:
        (expert, row, column), (rows, k) = w.stride(), w.shape[1:]
        block = BLOCK * column
    n, device, stored = rows // 2 if gated else rows, problem.device, problem.weight_format
    # An FP16 x is exactly two BF16s, so three products on the tensor cores stand in for one in FP32.
    in_parts = stored.nibble and problem.x_dtype == torch.float16 and not device.interpreted
    scale_expert, scale_row, scale_column = (0, 0, 0) if w_scale is None else w_scale.stride()
    # Masked lanes reach up to a block past the last row or column.
    reaches = [
        span(x) // x.element_size() + BLOCK * sum(x.stride())
        for x in (a, a_scale, w[0], None if w_scale is None else w_scale[0])
        if x is not None
    ]
    return Product(
        n=n, k=k * stored.packing, gated=gated, gate_row=0, up_row=n, row_step=1, shuffled=shuffled, weights=stored,
        e4m3_scales=FP8 in stored.scale_dtypes, expert_stride=expert, row_stride=row, block_stride=block,
        column_stride=column, scale_expert_stride=scale_expert, scale_row_stride=scale_row,
        scale_column_stride=scale_column, a_stride=row_stride(a), a_block=BLOCK,
        scaled=a_scale is not None or problem.w_dtype == FP8 or (dtype == torch.float16 and a.dtype != dtype),
        operand=_TRITON_TYPES[dtype], precision="bf16x3" if in_parts else "ieee", needs_int64=max(reaches) >= 2**31,
        ptx=device.takes_ptx, casts_fp8=device.capability >= 90, dependent=device.dependent_launch,
    )  # fmt: skip


def gate_up_product(problem: MoeProblem, args: MoeArgs, a: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Product:
    product = _product(a, scale, args.w13, args.w13_scale, dtype, problem, gated=True, shuffled=problem.shuffled)
    if caps := args.formula.caps:
        product = replace(product, gate_cap=caps[0], up_cap=caps[1])
    if problem.interleaved:
        return replace(product, up_row=1, row_step=2)
    return replace(product, gate_row=product.n, up_row=0) if problem.up_first else product


def down_product(problem: MoeProblem, args: MoeArgs, a: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Product:
    return _product(a, scale, args.w2, args.w2_scale, dtype, problem, shuffled=problem.shuffled)


def linear_product(problem: LinearProblem, args: LinearArgs, a: Tensor, scale: Tensor | None) -> Product:
    assert args.w_scale is not None
    return _product(a, scale, args.w[None], args.w_scale[None], problem.dot_dtype, problem)


def activation_of(args: MoeArgs) -> tuple[Any, ...]:
    """alpha, beta and limit, for `shape_inputs`."""
    formula = args.formula
    return (
        formula.alpha if args.alpha is None else args.alpha,
        formula.beta if args.beta is None else args.beta,
        args.swiglu_limit if args.limit is None else args.limit,
    )


def after_gate_up(args: MoeArgs) -> tuple[Any, ...]:
    """What `finish` takes for the first product."""
    return *activation_of(args), args.w13_factor, args.w13_bias


def _has_plain_rows(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and (x.is_contiguous() or (x.stride(1) == 1 and row_stride(x) % 16 == 0))


def _changes(example: Any, device: Device) -> Iterator[tuple[int, Callable[[Tensor], Tensor | None]]]:
    """Steps that make the inputs plain, by their places. Small ones and a scattered x may be copied; never weights."""
    for i, (name, x) in enumerate(example._asdict().items()):
        if not isinstance(x, Tensor):
            continue
        if name.endswith("_scale") and getattr(example, name.removesuffix("_scale")).dtype in FLOATS:
            yield i, lambda ignored: None
        elif name == "x_scale" and x.dtype != torch.float32:
            yield i, Tensor.float
        elif x.dtype == E8M0 or for_kernel(x, device) is not x:
            yield i, lambda x: x.view(torch.uint8)
        if (name in _SMALL and not x.is_contiguous()) or (name == "x" and not _has_plain_rows(x)):
            yield i, lambda x: x.clone(memory_format=torch.contiguous_format)


def in_plain_chunks(prepare: Callable[[Any, Any, Any], Run]) -> Callable[[Any, Any, Any], Run]:
    """Decorates a kernel's `prepare`, which then sees a chunk of tokens, no empty dimension, and plain inputs."""

    def prepare_chunk(tactic: Any, problem: ProductProblem, example: Any) -> Run:
        if not (changes := list(_changes(example, problem.device))):
            return prepare(problem, tactic, example)

        def plain(args: Any) -> Any:
            values = list(args)
            for i, change in changes:
                values[i] = change(values[i])
            return args._make(values)

        run = prepare(problem, tactic, plain(example))
        return lambda args: run(plain(args))

    def prepare_call(problem: Any, tactic: Any, example: Any) -> Run:
        in_chunks: Any = layer_in_chunks if isinstance(problem, MoeProblem) else linear_in_chunks
        return in_chunks(functools.partial(prepare_chunk, tactic), problem, example, CHUNK_TOKENS)

    return prepare_call
