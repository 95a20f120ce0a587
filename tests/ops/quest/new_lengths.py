"""Names each function for which new lengths, widths and cache sizes need no new kernel. The interpreter must be off."""

from support.kernel_keys import keys_of_call
from topkern import quest_decode, quest_select, quest_update, topk_indices
from topkern._core.checks import FLOATS
from topkern._ops.quest import pooled_cases
from topkern._ops.quest.cases import Layout, for_select, for_update, paged_inputs
from topkern._ops.quest.pooled_api import _quest_pooled_bounds, _quest_pooled_scores
from topkern._testing.case import Sampler


def arguments(b, length):
    sample = Sampler("meta")
    decode = paged_inputs(sample, Layout([length] * b, 32, 1, padding=0, heads_first=True)) | {"budget": 512}
    return {
        topk_indices: {"scores": sample.normal(b, length // 16 * 4), "k": length % 99 + 1, "ends": decode["seq_lens"]},
        quest_update: for_update(decode) | {"new_lens": length % 50 + 1},
        quest_select: for_select(decode),
        quest_decode: decode,
        _quest_pooled_bounds: pooled_cases._bounds("", length, 16, 8, 128, FLOATS[0]).inputs(sample),
        _quest_pooled_scores: pooled_cases._scores("", b, length, 8, 128, FLOATS[0]).inputs(sample),
    }


if __name__ == "__main__":
    first, *others = (arguments(b, length) for b, length in [(3, 1000), (4, 16), (16, 4096), (5, 7777), (17, 300)])
    for function, inputs in first.items():
        warm = keys_of_call(function, inputs)
        assert warm and all(keys_of_call(function, other[function]) == warm for other in others), function.__name__
        print(function.__name__)
