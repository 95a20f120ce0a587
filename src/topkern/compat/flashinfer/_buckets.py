"""FlashInfer's helpers for the buckets of a `DynamicTensorSpec`."""

import functools
from collections.abc import Callable, Sequence

from topkern._core.launch import next_power_of_2, previous_power_of_2
from topkern._tuning.runner_keys import round_to_nearest_bucket

# Hybrid buckets are the powers of two, and these between them.
_EVEN_STEPS = (*range(256, 2048, 256), *range(2048, 4097, 512))


def next_positive_power_of_2(x: int) -> int:
    return next_power_of_2(x)


def last_positive_power_of_2(x: int) -> int:
    return previous_power_of_2(x) if x > 0 else 0


def nearest_in_buckets(x: int, buckets: Sequence[int]) -> int:
    """The next power of two, kept between the first bucket and the last."""
    return min(max(next_power_of_2(x), buckets[0]), buckets[-1])


def map_to_hybrid_bucket_uncapped(x: int) -> int:
    is_between = _EVEN_STEPS[0] < x < _EVEN_STEPS[-1]
    return round_to_nearest_bucket(x, _EVEN_STEPS, round_map=True) if is_between else next_power_of_2(x)


def map_to_hybrid_bucket(x: int, max_num_tokens: int) -> int:
    return min(map_to_hybrid_bucket_uncapped(x), max_num_tokens)


def get_hybrid_num_tokens_buckets(max_num_tokens: int, min_num_tokens: int = 1) -> tuple[int, ...]:
    """Ascending, and ending at `max_num_tokens`. Up to 256 they double from `min_num_tokens`."""
    small = (size for shift in range(9) if (size := max(min_num_tokens, 1) << shift) <= _EVEN_STEPS[0])
    large = (_EVEN_STEPS[-1] << shift for shift in range(max_num_tokens.bit_length()))
    return tuple(sorted({min(size, max_num_tokens) for size in (*small, *_EVEN_STEPS[1:], *large, max_num_tokens)}))


# A mapper is part of a call's signature, so equal arguments give the same object.
@functools.cache
def make_hybrid_bucket_mapper(max_num_tokens: int) -> Callable[[int], int]:
    return functools.partial(map_to_hybrid_bucket, max_num_tokens=max_num_tokens)


@functools.cache
def make_bucket_mapper(buckets: tuple[int, ...], round_map: bool = False) -> Callable[[int], int]:
    """`round_to_nearest_bucket` for buckets in any order."""
    round_to_nearest_bucket(0, buckets)  # refuses an empty tuple now
    return functools.partial(round_to_nearest_bucket, buckets=sorted(buckets), round_map=round_map)
