"""Every argument of every public function, made wrong in every way: the error names it, and nothing is written."""

import copy
import inspect
import re

import pytest
import torch

import topkern
from support.backends import same_bits
from support.valid_calls import valid_calls
from topkern import UnsupportedError
from topkern._core.operation import OPERATIONS
from topkern.compat import deep_gemm, flash_mla, flashinfer, sglang, vllm

CALLS = list(valid_calls())
# What docs/compat.md lists as accepted and never read.
UNREAD = {"tile_scheduler_metadata", "num_splits", "schedule_meta", "enable_pdl", "tune_max_num_tokens"}
UNREAD |= {"workspace_buffer"}
ALSO_UNREAD = {
    "get_mla_metadata": {"num_heads_q", "is_fp8_kvcache", "topk"},
    "trtllm_fp8_block_scale_routed_moe": {
        "routing_bias", "n_group", "topk_group", "routed_scaling_factor", "routing_method_type",
    },
}  # fmt: skip
ANY_RANK = {("quantize_fp8", "x"), ("fp8_linear", "x")}


class Alien:
    """Of a type that nothing takes."""


def label(function):
    return f"{function.__module__.split('.')[2] + '.' if 'compat' in function.__module__ else ''}{function.__name__}"


def sparse_like(x):
    nowhere = torch.empty(x.dim(), 0, dtype=torch.int64)
    return torch.sparse_coo_tensor(nowhere, x.new_empty(0), x.shape, check_invariants=False)


def wrong_tensors(x, alone):
    """(what is wrong, the tensor, whether it must be refused). A size that nothing else shares is free."""
    yield "rank", x[(None,) * 3].expand(2, 1, 1, *x.shape), True
    yield "dtype", torch.zeros(x.shape, dtype=torch.complex64), True
    yield "layout", sparse_like(x), True
    if not alone:
        yield "device", x.to("meta"), True
    for dimension in range(x.dim()):
        yield f"size {dimension}", x.repeat_interleave(2, dimension), False


def wrong_values(value, alone):
    yield "type", Alien(), True
    if isinstance(value, torch.Tensor):
        yield from wrong_tensors(value, alone)
    elif isinstance(value, tuple):
        for i, part in enumerate(value):
            for kind, wrong, must_fail in wrong_values(part, alone):
                yield f"{kind} of part {i}", (*value[:i], wrong, *value[i + 1 :]), must_fail


def tensors_of(arguments):
    parts = [part for x in arguments.values() for part in (x if isinstance(x, tuple) else [x])]
    return [x for x in parts if isinstance(x, torch.Tensor)]


def fault(function, arguments, name, wrong, must_fail):
    given = copy.deepcopy(arguments)
    try:
        function(**given | {name: wrong})
    except (TypeError, ValueError, UnsupportedError) as error:
        # A size that only `out` shares is free, so then it is `out` that does not fit.
        if not re.search(rf"\b{name}\b" + ("" if must_fail else "|^out must have shape"), str(error)):
            return f"the error does not name it: {error}"
        return None if all(map(same_bits, tensors_of(given), tensors_of(arguments))) else "a tensor was written"
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:200]}"
    return "accepted" if must_fail else None


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=[label(function) for function, _ in CALLS])
def test_a_wrong_argument_is_named_before_anything_is_written(function, arguments):
    function(**copy.deepcopy(arguments))
    faults, alone = [], len(tensors_of(arguments)) == 1
    for name, parameter in inspect.signature(function).parameters.items():
        if name in UNREAD | ALSO_UNREAD.get(function.__name__, set()) or arguments.get(name, ...) is None:
            continue
        for kind, wrong, must_fail in wrong_values(arguments.get(name, parameter.default), alone):
            must_fail &= not (kind == "rank" and (function.__name__, name) in ANY_RANK)
            if found := fault(function, arguments, name, wrong, must_fail):
                faults.append(f"{name}, wrong {kind}: {found}")
    assert not faults, "\n".join(faults)


def test_the_table_holds_every_operation_and_shim():
    shims = {getattr(peer, name) for peer in (deep_gemm, flash_mla, flashinfer, sglang, vllm) for name in peer.__all__}
    wanted = {getattr(topkern, name) for name in topkern.__all__ if name in OPERATIONS}
    wanted |= {shim for shim in shims if inspect.isfunction(shim)}
    take_no_tensor = {
        flash_mla.get_mla_metadata,
        deep_gemm.get_num_sms,
        flashinfer.autotune,
        vllm.is_flashmla_supported,
        *(getattr(flashinfer, name) for name in flashinfer.__all__ if "bucket" in name or "power_of_2" in name),
    }
    assert {function for function, _ in CALLS} == wanted - take_no_tensor
