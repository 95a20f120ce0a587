"""The definition, in FP64."""

import torch
from torch import Tensor


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    result, r = x.double().clone(), cos.shape[2]
    first, second = result[..., : r // 2], result[..., r // 2 : r]
    terms = torch.cat([first, second], 3) * cos[:, :, None], torch.cat([-second, first], 3) * sin[:, :, None]
    result[..., :r] = sum(term.to(x.dtype).double() for term in terms)
    return result.to(x.dtype)
