"""A whole decode step as one private operation, so that it is one call for a model and one case to time."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from topkern._core.checks import FLOATS, Shapes, check_dtype
from topkern._core.dispatch import Kernel
from topkern._core.operation import Operation
from topkern._core.plan import Run
from topkern._core.problem import Outputs, Problem
from topkern._ops.quest.api import UpdateProblem, ranking_queries
from topkern._ops.sketch import api
from topkern._ops.sketch.gqa_api import GqaArgs, GqaProblem, check_attention


class DecodeArgs(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    sketch: Tensor
    block_table: Tensor
    seq_lens: Tensor
    topk: int
    softmax_scale: float | None
    sink: Tensor | None
    out: Tensor
    lse: Tensor
    indices: Tensor


@dataclass(frozen=True, kw_only=True)
class DecodeProblem(Problem):
    update: UpdateProblem
    choice: api.SelectProblem
    attention: GqaProblem

    def outputs(self) -> Outputs:
        return {**self.attention.outputs(), **self.choice.outputs()}

    @property
    def parts(self) -> list[Problem]:
        common = {"device": self.device, "batch_invariant": self.batch_invariant, "unaligned": self.unaligned}
        return [replace(part, **common) for part in (self.update, self.choice, self.attention)]  # type: ignore[arg-type]


class StepKernels(NamedTuple):
    """One back end's kernels for `sketch_update`, `sketch_topk` and `sparse_gqa`, each with its default tactic."""

    update: ModuleType
    choice: ModuleType
    attention: ModuleType

    @property
    def kernels(self) -> list[Kernel]:
        return [Kernel(*module.__name__.rsplit(".", 1)) for module in self]

    def why_not(self, problem: DecodeProblem) -> str | None:
        reasons = (kernel.why_not(part) for kernel, part in zip(self.kernels, problem.parts, strict=True))
        return next(filter(None, reasons), None)

    def prepare(self, problem: DecodeProblem, tactic: object, example: DecodeArgs) -> Run:
        update, choose, attend = (
            kernel.module.prepare(part, kernel.tactics(part)[0], args)
            for kernel, part, args in zip(self.kernels, problem.parts, _split(example), strict=True)
        )

        def run(args: DecodeArgs) -> None:
            updating, choosing, attending = _split(args)
            update(updating)
            choose(choosing)
            attend(attending)

        return run


def _split(args: DecodeArgs) -> tuple[api.UpdateArgs, api.SelectArgs, GqaArgs]:
    k_cache, v_cache, sketch, table, lens = args.k_cache, args.v_cache, args.sketch, args.block_table, args.seq_lens
    k_scale = v_scale = None  # the caches hold floats
    ranking, page_size, indices = ranking_queries(args.q, args.softmax_scale), k_cache.shape[1], args.indices
    return (
        api.UpdateArgs(k_cache, sketch, table, lens, new_lens=1),
        api.SelectArgs(
            ranking, sketch, table, lens, page_size, args.topk, api.FIRST_TOKENS, api.RECENT_TOKENS, indices
        ),
        GqaArgs(args.q, k_cache, v_cache, indices, args.softmax_scale, k_scale, v_scale, args.sink, args.out, args.lse),
    )


def _describe(args: DecodeArgs, shapes: Shapes) -> DecodeProblem:
    attention = check_attention(args, shapes, "b")
    check_dtype("k_cache", args.k_cache, FLOATS)
    paging = api.check_sketch(args, shapes, args.q.dtype)
    rule = api.check_topk(args.topk, api.FIRST_TOKENS, api.RECENT_TOKENS)
    return DecodeProblem(
        update=UpdateProblem(**paging, new_tokens=1),
        choice=api.SelectProblem(**paging, **rule, group=attention["group"]),
        attention=GqaProblem(**attention, n=args.topk, shares_list=False),
    )


_DECODE = Operation(
    "_sketch_decode",
    DecodeArgs,
    _describe,
    updates=("sketch",),
    results=("out", "lse", "indices"),
    varying=("softmax_scale",),
    kernels=("triton_sketch", "cpu_sketch", "torch_sketch"),
)


def _sketch_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, sketch: Tensor, block_table: Tensor, seq_lens: Tensor, topk: int,
    softmax_scale: float | None = None, sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`sketch_update` for each request's last token, `sketch_topk` and `sparse_gqa`. Returns out, lse and indices."""
    done = _DECODE.run(q, k_cache, v_cache, sketch, block_table, seq_lens, topk, softmax_scale, sink)
    return done.out, done.lse, done.indices
