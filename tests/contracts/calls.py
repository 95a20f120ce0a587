"""A call of each operation, and the same call at other sizes."""

import torch

from topkern import _ops
from topkern._testing.outline import shape_at
from topkern._tuning.keys import is_tunable, tuning_of

_PAGING = {"block_table": "batch pages", "seq_lens": "batch"}
# Of the operations that the tuner passes over, the dimensions that change from step to step.
_AXES = {
    "_append_token": {**dict.fromkeys(("q", "k", "v", "cos", "sin"), "batch"), **_PAGING},
    "_quest_pooled_bounds": dict.fromkeys(("reqs", "seq_lens", "start_page", "end_page"), "batch"),
    "_quest_pooled_scores": {"queries": "batch", "phys_pages": "batch pages"},
    "_rms_norm": {"x": "batch"},
    "_rotary": dict.fromkeys(("q", "k", "cos", "sin"), "batch"),
    "_sketch_decode": {"q": "batch", **_PAGING},
}
FIRST_CASES = {case.operation.name: case for case in reversed(_ops.checks())}


def resized(name, inputs, batch, length, page_size=None):
    """Rows repeat, which keeps indices and lengths valid. With no `page_size`, a table has `length` pages."""
    axes = tuning_of(name).axes if is_tunable(name) else _AXES[name]
    sizes = {"batch": batch, "length": length, "pages": -(-length // (page_size or 1))}
    return {
        field: _cycled(x, shape_at(x.shape, axes[field], sizes)) if field in axes and torch.is_tensor(x) else x
        for field, x in inputs.items()
    }


def _cycled(x, shape):
    if x.is_meta:
        return x.new_empty(shape)
    for dim, size in enumerate(shape):
        x = x.index_select(dim, torch.arange(size, device=x.device) % x.shape[dim])
    return x
