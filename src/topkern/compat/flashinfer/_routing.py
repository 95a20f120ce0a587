"""FlashInfer's routing methods as options of the routing operation, and its forms of given ids."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core import settings
from topkern._core.backends import GLUON, TRITON
from topkern._core.checks import FLOATS, INDICES, check_int
from topkern._ops.route.api import RAW, ROUTE, RouteArgs
from topkern.compat._arguments import flag
from topkern.compat.flashinfer._arguments import Tensors, number_of, once_a_signature, present, refuse
from topkern.compat.flashinfer._enums import RoutingMethodType


class Method(NamedTuple):
    scoring: str
    renormalize: bool = False
    biased: bool = False  # whether routing_bias and routed_scaling_factor act
    rank_scores: bool = False  # whether the bias is added to the scores, not to the logits


METHODS: dict[int, Method] = {
    RoutingMethodType.Default: Method("softmax"),
    RoutingMethodType.Renormalize: Method("softmax", renormalize=True),
    RoutingMethodType.DeepSeekV3: Method("sigmoid", renormalize=True, biased=True, rank_scores=True),
    RoutingMethodType.Llama4: Method("sigmoid"),
    RoutingMethodType.RenormalizeNaive: Method("softmax", renormalize=True),
    RoutingMethodType.TopK: Method(RAW),
    RoutingMethodType.SigmoidRenorm: Method("sigmoid", renormalize=True),
    RoutingMethodType.MiniMax2: Method("sigmoid", renormalize=True, biased=True, rank_scores=True),
    RoutingMethodType.Sigmoid: Method("sigmoid"),
    RoutingMethodType.TopKSigmoid: Method("sigmoid"),
    RoutingMethodType.LogitBiasSigmoidRenorm: Method("sigmoid", renormalize=True, biased=True),
    RoutingMethodType.LogitBiasSigmoid: Method("sigmoid", biased=True),
}


def _groups(number: int, n_group: Any, topk_group: Any, experts: int) -> dict[str, int]:
    groups = 1 if n_group is None else check_int("n_group", n_group)
    if groups <= 1:
        return {}
    if number != RoutingMethodType.DeepSeekV3:
        raise ValueError(f"n_group must be None or 1 unless routing_method_type is 2 (DeepSeekV3), got {groups}")
    if experts % groups:
        raise ValueError(f"n_group must divide num_experts = {experts}, got {groups}")
    if topk_group is None or not 1 <= check_int("topk_group", topk_group) <= groups:
        raise ValueError(f"topk_group must be between 1 and n_group = {groups}, got {topk_group}")
    return {"n_groups": groups, "topk_groups": int(topk_group)}


def _no_pairs(tensors: Tensors) -> tuple[Tensor, Tensor]:
    ids = torch.empty(0, tensors["top_k"], dtype=torch.int32, device=tensors.device)
    return ids.bfloat16(), ids


@once_a_signature
def _options(
    tensors: Tensors, logits: Any, bias: Any, method_type: Any, n_group: Any, topk_group: Any, factor: Any,
    norm_topk_prob: Any, replay: Any,
) -> tuple[bool, dict[str, Any]]:  # fmt: skip
    """Whether the bias acts, and the plain fields of RouteArgs."""
    number = check_int("routing_method_type", method_type)
    if number not in METHODS:
        raise refuse("routing_method_type", number, "0 to 9, 11 or 12")
    method, tokens = METHODS[number], tensors["tokens"]
    if not flag("norm_topk_prob", norm_topk_prob) and number == RoutingMethodType.SigmoidRenorm:
        method = Method(method.scoring)
    if tokens and present(logits) is None:
        raise ValueError(
            f"routing_logits must have shape [{tokens}, {tensors['num_experts']}], got none; "
            "experts that are already chosen go to trtllm_fp8_block_scale_routed_moe"
        )
    tensors.optional("routing_logits", logits, "tokens num_experts", FLOATS)
    tensors.optional("routing_bias", bias if method.biased else None, "num_experts", FLOATS)
    if isinstance(replay, Tensor) and replay.dim() == 2 and replay.numel() and not replay.is_sparse:
        if replay.shape[0] < tokens:
            raise ValueError(f"routing_replay_out must have at least {tokens} rows, got shape {list(replay.shape)}")
        replay = replay[:tokens]
    tensors.optional("routing_replay_out", replay, "tokens top_k", (torch.int16,))
    factor = number_of("routed_scaling_factor", factor) if method.biased and factor is not None else 1.0
    options = {"scoring": method.scoring, "renormalize": method.renormalize, "rank_scores": method.rank_scores}
    groups = _groups(number, n_group, topk_group, tensors["num_experts"])
    return method.biased, {**options, **groups, "top_k": tensors["top_k"], "scale": factor, "bf16_weights": True}


def _run_router(logits: Tensor, **named: Any) -> RouteArgs:
    """The router has no Gluon kernel, and must not keep a caller from those of the experts."""
    if not torch.compiler.is_compiling() and settings.forced_backend() == GLUON.name:
        with settings.override(backend=TRITON.name):
            return ROUTE.run(logits, **named)
    return ROUTE.run(logits, **named)


def route(
    tensors: Tensors, logits: Any, bias: Any, method_type: Any, n_group: Any, topk_group: Any, factor: Any,
    norm_topk_prob: Any, shared_experts: int, replay: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """BF16 weights, as FlashInfer's kernel rounds them, and global ids, in one launch."""
    biased, options = _options(tensors, logits, bias, method_type, n_group, topk_group, factor, norm_topk_prob, replay)
    if (tokens := tensors["tokens"]) == 0:
        return _no_pairs(tensors)
    bias, replay = present(bias) if biased else None, None if present(replay) is None else replay[:tokens]
    done = _run_router(logits, bias=bias, replay=replay, shared_experts=shared_experts, **options)
    return done.topk_weights, done.topk_ids


@once_a_signature
def _check_ids(tensors: Tensors, *given: Any) -> None:
    if len(given) == 1:
        tensors.require("topk_ids", given[0], "tokens top_k", (torch.int32,))
    else:
        tensors.require("the weights in topk_ids", given[1], "tokens top_k", FLOATS)
        tensors.require("the ids in topk_ids", given[0], "tokens top_k", INDICES)


def unpack(tensors: Tensors, topk_ids: Any) -> tuple[Tensor, Tensor]:
    """Weights and global ids from (ids, weights), or from int32s that hold an id above a BF16 weight."""
    is_pair = isinstance(topk_ids, (tuple, list))
    if is_pair and len(topk_ids) != 2:
        raise ValueError(f"topk_ids must be a packed tensor or (ids, weights), got {len(topk_ids)} items")
    if tensors["tokens"] == 0 and present(topk_ids[0] if is_pair else topk_ids) is None:
        return _no_pairs(tensors)
    if is_pair:
        _check_ids(tensors, *topk_ids)
        return topk_ids[1], topk_ids[0]
    _check_ids(tensors, topk_ids)
    return topk_ids.unsqueeze(-1).view(torch.bfloat16)[..., 0], topk_ids >> 16
