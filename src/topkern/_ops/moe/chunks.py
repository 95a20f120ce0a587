"""Running a long call a chunk of tokens at a time, which bounds every kernel's scratch."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from topkern._core.memory import write_back
from topkern._core.plan import Run
from topkern._ops.moe.problem import BY_TOKEN, LinearArgs, LinearProblem, MoeArgs, MoeProblem


def _chunked(prepare: Callable[[Any], Run], example: Any, by_token: tuple[str, ...], most: int) -> Run:
    """`prepare` sees at most `most` tokens. A multiple of 16 keeps all chunks aligned alike."""
    tokens = len(example.x)
    if tokens <= most:
        return prepare(example)

    def part(args: Any, first: int, size: int) -> Any:
        return args._replace(
            **{name: x[first : first + size] for name in by_token if (x := getattr(args, name)) is not None}
        )

    sizes = {first: min(most, tokens - first) for first in range(0, tokens, most)}
    runs = {size: prepare(part(example, 0, size)) for size in set(sizes.values())}

    def run(args: Any) -> None:
        for first, size in sizes.items():
            runs[size](part(args, first, size))

    return run


def _write_zeros(args: Any) -> None:
    write_back(args.out, args.out.new_zeros(()))


def _write_biases(args: Any) -> None:
    """All that experts without channels give."""
    experts = args.topk_ids.long().clamp(min=-1)[..., None] - args.expert_offset
    inside = experts.clamp(0, len(args.w2_bias) - 1)
    parts = args.w2_bias[inside[..., 0]] * args.topk_weights[..., None].float()
    write_back(args.out, parts.where(experts == inside, 0).sum(1))


def layer_in_chunks(
    prepare: Callable[[MoeProblem, MoeArgs], Run], problem: MoeProblem, example: MoeArgs, most: int
) -> Run:
    """`prepare` sees no empty dimension."""
    if 0 in (problem.top_k, problem.experts, problem.inter):
        return _write_biases if problem.experts and example.w2_bias is not None else _write_zeros
    return _chunked(
        lambda part: prepare(dataclasses.replace(problem, tokens=len(part.x)), part), example,
        (*BY_TOKEN, "out"), most,
    )  # fmt: skip


def is_a_matrix(x: Tensor) -> bool:
    """Whether the leading dimensions can be viewed as one."""
    leading = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    return all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(leading))


def linear_in_chunks(
    prepare: Callable[[LinearProblem, LinearArgs], Run], problem: LinearProblem, example: LinearArgs, most: int
) -> Run:
    """`prepare` sees x and out as matrices, and no empty dimension."""
    if problem.k == 0:
        return (lambda args: write_back(args.out, args.bias)) if problem.has_bias else _write_zeros
    tokens, in_place = problem.tokens, is_a_matrix(example.out)

    def flat(args: LinearArgs) -> LinearArgs:
        out = args.out.view(tokens, problem.n) if in_place else args.out.new_empty(tokens, problem.n)
        x_scale = None if args.x_scale is None else args.x_scale.reshape(tokens, args.x_scale.shape[-1])
        return LinearArgs(args.x.reshape(tokens, problem.k), args.w, args.w_scale, args.bias, x_scale, out)

    matrices = _chunked(
        lambda part: prepare(dataclasses.replace(problem, leading=(len(part.x),)), part), flat(example),
        ("x", "x_scale", "out"), most,
    )  # fmt: skip

    def run(args: LinearArgs) -> None:
        matrices(flattened := flat(args))
        if not in_place:
            write_back(args.out, flattened.out.view(args.out.shape))

    return matrices if example.x.dim() == 2 else run
