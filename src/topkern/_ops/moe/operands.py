"""The host's side of the Triton and Gluon kernels: what each product is compiled for, and which inputs it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.device import Device
from topkern._core.launch import cdiv
from topkern._core.memory import span
from topkern._core.plan import Run
from topkern._ops.fp8 import for_kernel
from topkern._ops.moe.chunks import layer_in_chunks, linear_in_chunks
from topkern._ops.moe.formats import WeightFormat
from topkern._ops.moe.problem import BLOCK, CHUNK_TOKENS, LinearArgs, LinearProblem, MoeArgs, MoeProblem, ProductProblem

_TRITON_TYPES = {FP8: tl.float8e4nv, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Product:
    """Rows of activations [., k] times one expert's weights [n, k], transposed. All of it is compiled in.

    A gated product has two panels of n weight rows, which start at `gate_row` and `up_row`.
    """

    n: int
    k: int
    gated: bool
    gate_row: int
    up_row: int
    shuffled: bool
    weights: WeightFormat
    expert_stride: int
    row_stride: int
    block_stride: int  # from one run of BLOCK columns to the next
    column_stride: int
    scale_expert_stride: int
    scale_row_stride: int
    scale_column_stride: int
    a_stride: int  # between rows of activations
    scaled: bool  # the weights or the activations have scales
    operand: tl.dtype  # what is multiplied
    wide: bool  # an offset within the activations, or within one expert, may need 64 bits
    ptx: bool
    direct: bool  # see `encode_fp8`
    dependent: bool

    @property
    def quantised(self) -> bool:
        return self.operand == tl.float8e4nv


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
    gated: bool = False, up_first: bool = False, shuffled: bool = False,
) -> Product:  # fmt: skip
    if w.dim() == 4:
        (expert, block, row, column), rows, k = w.stride(), w.shape[2], w.shape[1] * BLOCK
    else:
        (expert, row, column), (rows, k) = w.stride(), w.shape[1:]
        block = BLOCK * column
    n, device = rows // 2 if gated else rows, problem.device
    scale_expert, scale_row, scale_column = (0, 0, 0) if w_scale is None else w_scale.stride()
    # Masked lanes reach up to a block past the last row or column.
    reaches = [
        span(x) // x.element_size() + BLOCK * sum(x.stride())
        for x in (a, a_scale, w[0], None if w_scale is None else w_scale[0])
        if x is not None
    ]
    return Product(
        n=n, k=k, gated=gated, gate_row=n if up_first else 0, up_row=0 if up_first else n, shuffled=shuffled,
        weights=problem.weight_format, expert_stride=expert, row_stride=row, block_stride=block, column_stride=column,
        scale_expert_stride=scale_expert, scale_row_stride=scale_row, scale_column_stride=scale_column,
        a_stride=row_stride(a), scaled=a_scale is not None or w_scale is not None, operand=_TRITON_TYPES[dtype],
        wide=max(reaches) >= 2**31, ptx=device.takes_ptx, direct=device.capability >= 90,
        dependent=device.dependent_launch,
    )  # fmt: skip


def gate_up_product(problem: MoeProblem, args: MoeArgs, a: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Product:
    options = {"gated": True, "up_first": problem.up_first, "shuffled": problem.shuffled}
    return _product(a, scale, args.w13, args.w13_scale, dtype, problem, **options)


def down_product(problem: MoeProblem, args: MoeArgs, a: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Product:
    return _product(a, scale, args.w2, args.w2_scale, dtype, problem, shuffled=problem.shuffled)


def linear_product(problem: LinearProblem, args: LinearArgs, a: Tensor, scale: Tensor | None) -> Product:
    assert args.w_scale is not None
    return _product(a, scale, args.w[None], args.w_scale[None], problem.dot_dtype, problem)


def activation_of(args: MoeArgs) -> tuple[Any, ...]:
    """alpha, beta and limit, for `tiles.shape_inputs`."""
    return args.alpha, args.beta, args.swiglu_limit if args.limit is None else args.limit


def _packed(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _has_plain_rows(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and (x.is_contiguous() or (x.stride(1) == 1 and row_stride(x) % 16 == 0))


def _with_plain_inputs(prepare: Callable[[Any], Run], example: Any, small: tuple[str, ...], device: Device) -> Run:
    """Copies the `small` inputs that are not contiguous, and an x whose rows are scattered; never the weights."""
    tensors = {name: x for name, x in example._asdict().items() if isinstance(x, Tensor)}
    copied = [name for name in small if name in tensors and not tensors[name].is_contiguous()]
    copied += [] if _has_plain_rows(example.x) else ["x"]
    as_bytes = [name for name, x in tensors.items() if for_kernel(x, device) is not x]
    ignored = {f"{name}_scale": None for name, x in tensors.items() if x.dtype != FP8 and f"{name}_scale" in tensors}
    if not (copied or as_bytes or ignored):
        return prepare(example)

    def plain(args: Any) -> Any:
        changed: dict[str, Any] = {name: for_kernel(getattr(args, name), device) for name in as_bytes} | ignored
        return args._replace(**changed | {name: _packed(changed.get(name, getattr(args, name))) for name in copied})

    run = prepare(plain(example))
    return lambda args: run(plain(args))


def prepare_layer(prepare: Callable[[MoeProblem, MoeArgs], Run], problem: MoeProblem, example: MoeArgs) -> Run:
    """`prepare` sees a chunk of tokens, with plain inputs."""

    def chunk(part: MoeProblem, args: MoeArgs) -> Run:
        small = "topk_weights", "topk_ids", "alpha", "beta", "limit"
        return _with_plain_inputs(lambda plain: prepare(part, plain), args, small, part.device)

    return layer_in_chunks(chunk, problem, example, CHUNK_TOKENS)


def prepare_linear(
    prepare: Callable[[LinearProblem, LinearArgs], Run], problem: LinearProblem, example: LinearArgs
) -> Run:
    def chunk(part: LinearProblem, args: LinearArgs) -> Run:
        return _with_plain_inputs(lambda plain: prepare(part, plain), args, ("bias",), part.device)

    return linear_in_chunks(chunk, problem, example, CHUNK_TOKENS)
