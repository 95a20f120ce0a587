"""Names the functions for which new lengths, batches and cache sizes compile nothing. The interpreter must be off."""

from support.kernel_keys import keys_of_call
from topkern._ops.quest.cases import Layout
from topkern._ops.sketch import cases
from topkern._testing.case import Sampler


def keys(b, length):
    layout = Layout([length] * b, 2, page_size=32, padding=0, heads_first=True)
    calls = cases.update("", layout, length % 50 + 1), cases.topk("", layout, topk=48 + length % 99)
    calls += (cases.gqa("", layout, length),)
    return {case.function.__name__: keys_of_call(case.function, case.inputs(Sampler("meta"))) for case in calls}


if __name__ == "__main__":
    first, *others = (keys(b, length) for b, length in [(3, 1000), (4, 16), (16, 2048), (5, 1777), (97, 300)])
    for name, warm in first.items():
        assert all(other[name] and other[name] <= warm for other in others), name
        print(name)
