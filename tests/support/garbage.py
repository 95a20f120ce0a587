"""Indices that a kernel must not trust."""

import math

import torch
from hypothesis import strategies as st


def garbage(draw, dtype, limit, *shape):
    """Integers in and around range(limit), and the extremes of their dtype."""
    extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, -1] + [2**32, 2**57, -(2**32)] * (dtype == torch.int64)
    values, count = st.one_of(st.sampled_from(extremes), st.integers(-2, limit + 2)), math.prod(shape)
    return torch.tensor(draw(st.lists(values, min_size=count, max_size=count)), dtype=dtype).view(shape)
