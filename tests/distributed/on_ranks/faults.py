"""Every rank gets an error, and none hangs."""

import datetime
import time

import pytest
import torch
import torch.distributed as dist

from on_ranks.common import layer_for, quantised
from topkern._core.settings import override
from topkern.distributed import _agreement, _experts, expert_parallel_moe, merge_across_ranks, topk_across_ranks

MOE, MERGE, TOPK = expert_parallel_moe, merge_across_ranks, topk_across_ranks


def good_arguments(rank, size):
    layer = layer_for(rank, size, [3] * size, fp8=True)[0]
    return {
        MOE: layer | {"out": torch.full_like(layer["x"], 7)},
        MERGE: {"out": torch.ones(2, 3, 8), "lse": torch.zeros(2, 3), "sink": torch.zeros(3)},
        TOPK: {"scores": torch.rand(2, 5), "k": 3, "positions": torch.arange(rank, 5 * size, size)},
    }


def assert_in_step(rank, size, group=None):
    assert MERGE(torch.full((1, 1), 2.0 * rank), torch.zeros(1), group=group)[0].item() == pytest.approx(size - 1)


def check_ranks_that_disagree(rank, size):
    good = good_arguments(rank, size)

    def layer(**options):
        return layer_for(rank, size, [3] * size, **{"fp8": True, **options})[0] | {"out": None}

    for function, changes, term in [
        (MOE, layer(hidden=256), "the shape of w13"),
        (MOE, layer(share=3), "the shape of w13"),
        (MOE, layer(inter=16), "the shape of w13"),
        (MOE, layer(fp8=False), "the dtype of w13"),
        (MOE, layer(dtype=torch.float16), "the dtype of x"),
        (MOE, quantised(good[MOE]), "the dtype of x"),
        (MOE, layer(top_k=4), "the last dimension of topk_ids"),
        (MOE, {"swiglu_limit": 7.0}, "swiglu_limit"),
        (MOE, {"fp8_dispatch": False}, "fp8_dispatch"),
        (MERGE, {"out": torch.ones(1, 2, 3, 8), "lse": torch.zeros(1, 2, 3)}, "the shape of out"),
        (MERGE, {"out": torch.ones(0, 3, 8), "lse": torch.zeros(0, 3)}, "the shape of out"),
        (MERGE, {"out": torch.ones(2, 3, 8).half()}, "the dtype of out"),
        (MERGE, {"sink": None}, "whether sink is given"),
        (TOPK, {"scores": torch.rand(3, 5)}, "the number of rows of scores"),
        (TOPK, {"scores": torch.rand(2, 5).half()}, "the dtype of scores"),
        (TOPK, {"k": 0}, "k"),
        (TOPK, {"positions": None}, "whether positions is given"),
    ]:
        with pytest.raises(ValueError, match=f"^{term} must be the same on every rank, got .* on rank {size - 1}$"):
            function(**good[function] | (changes if rank == size - 1 else {}))
    with pytest.raises(ValueError, match="got topk_across_ranks on rank 0 and expert_parallel_moe on rank 1"):
        MOE(**good[MOE]) if rank else TOPK(**good[TOPK])
    with pytest.raises(ValueError, match=r"^batch_invariant must"), override(batch_invariant=rank == 0):
        MOE(**good[MOE])
    assert (good[MOE]["out"] == 7).all()
    assert_in_step(rank, size)


def check_a_rank_with_bad_arguments(rank, size):
    good = good_arguments(rank, size)
    wrong = [
        (MOE, "x_scale", "one", TypeError),
        (MOE, "w2_scale", None, ValueError),
        (MOE, "swiglu_limit", -1.0, ValueError),
        (MOE, "fp8_dispatch", 1, TypeError),
        (MOE, "out", torch.zeros(()).bfloat16().expand(3, 128), ValueError),
        (MERGE, "check", None, TypeError),
        (MERGE, "sink", torch.zeros(4), ValueError),
        (TOPK, "k", -1, ValueError),
        (TOPK, "k", 1.5, TypeError),
        (TOPK, "positions", torch.arange(6), ValueError),
        (TOPK, "starts", torch.zeros(2), TypeError),
        (TOPK, "ends", torch.arange(3), ValueError),
    ]
    for function, arguments in good.items():
        for name, x in arguments.items():
            if isinstance(x, torch.Tensor):
                wrong += [
                    (function, name, [1], TypeError),
                    (function, name, torch.zeros(x.shape, dtype=torch.int16), TypeError),
                    (function, name, x.new_zeros(()), ValueError),
                    (function, name, x.to("meta"), ValueError),
                ]
    for turn, (function, name, value, kind) in enumerate(wrong):
        culprit = turn % size
        told = "" if rank == culprit else f"rank {culprit} of the group raised {kind.__name__}: .*"
        with pytest.raises(kind if rank == culprit else RuntimeError, match=rf"{told}\b{name}\b"):
            function(**good[function] | ({name: value} if rank == culprit else {}))
    with pytest.raises(TypeError, match=r"^k must"):  # on all at once
        TOPK(torch.ones(1, 1), None)
    assert (good[MOE]["out"] == 7).all()
    assert_in_step(rank, size)


def check_other_refusals_reach_every_rank(rank, size):
    good = good_arguments(rank, size)
    with pytest.raises((ValueError, RuntimeError), match="out must be on a device that the group serves"):
        MERGE(*(torch.ones(shape, device="cpu" if rank else "meta") for shape in ((1, 8), (1,))))
    with pytest.raises(RuntimeError, match="no kernel takes"), override(backend=None if rank else "gluon"):
        MOE(**layer_for(rank, size, [3] * size)[0])
    for function, name, value in [
        (MOE, "topk_ids", torch.full((3, 3), 2 * size)),
        (TOPK, "positions", torch.arange(5).flip(0)),
        (TOPK, "positions", torch.arange(5) - 9),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=f"{name}.* must be"), override(debug=True):
            function(**good[function] | ({} if rank else {name: value}))
    if size > 2:
        with pytest.raises(ValueError, match="scores must have at most 2147483648 columns on all ranks"):
            TOPK(torch.ones(0, 2**30), 1)
    with pytest.raises(TypeError, match="group must be a process group"):
        TOPK(**good[TOPK], group="all")
    assert_in_step(rank, size)


def fail_in_the_experts(patch, fail):
    run = _experts._run_experts

    def run_experts(args, record, rows, first_expert):
        return fail() if len(rows) else run(args, record, rows, first_expert)

    patch.setattr(_experts, "_run_experts", run_experts)


def impatient_group(seconds):
    group = dist.new_group()
    dist.barrier()
    group.set_timeout(datetime.timedelta(seconds=seconds))
    return group


def check_a_rank_that_never_comes(rank, size):
    group, started = impatient_group(1), time.monotonic()
    if rank > 0:
        with pytest.raises(RuntimeError):
            assert_in_step(rank, size, group)
        assert time.monotonic() - started < 30
        with pytest.raises(RuntimeError, match="group is out of step since merge_across_ranks failed midway"):
            assert_in_step(rank, size, group)
    assert_in_step(rank, size)


def check_a_rank_that_fails_midway_and_goes_on(rank, size):
    """Its next call must not be taken for the results that the others are waiting for."""
    layer, group = layer_for(rank, size, [8] * size)[0], impatient_group(4)

    def run_out_of_memory():
        raise MemoryError

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError if rank else MemoryError):
        if rank == 0:
            fail_in_the_experts(patch, run_out_of_memory)
        MOE(**layer, group=group)
    with pytest.raises(RuntimeError, match="group is out of step"):
        MOE(**layer, group=group)
    assert_in_step(rank, size)


def check_an_unchecked_call_that_fails(rank, size):
    group = dist.new_group()
    with pytest.raises(ValueError, match="positions is required with check=False"):
        TOPK(torch.ones(1, 4), 2, group=group, check=False)
    with pytest.raises(RuntimeError, match="group is out of step"):
        assert_in_step(rank, size, group)


def check_the_opening_takes_its_device_from_the_group(rank, size):
    """Not from an argument: on a group with two back ends, a misplaced tensor would open on the wrong one."""
    group = dist.new_group()
    for config, device in [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "get_backend_config", lambda group, config=config: config)
            patch.setattr(_agreement, "_backends", {})
            assert _agreement.CollectiveCall("merge_across_ranks", group, True).device.type == device
