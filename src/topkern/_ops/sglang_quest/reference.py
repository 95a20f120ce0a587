"""The definitions, in FP64."""

import torch
from torch import Tensor


def pooled_bounds(
    k_buffer, req_to_token, reqs, seq_lens, start_page, end_page, page_size, page_k_min, page_k_max, page_valid
) -> None:
    """SGLang's summaries, written in place."""
    for row, length, start, end in torch.stack([reqs, seq_lens, start_page, end_page], 1).tolist():
        if not 0 <= row < len(req_to_token):
            continue
        for position, slots in enumerate(req_to_token[row, : max(length, 0)].long().split(page_size)):
            if start <= position < end and len(slots) and 0 <= slots[0] < len(k_buffer):
                page, keys = slots[0] // page_size, k_buffer[slots[(slots >= 0) & (slots < len(k_buffer))]].float()
                page_k_min[page], page_k_max[page], page_valid[page] = keys.amin(0), keys.amax(0), True


def pooled_scores(queries, page_k_min, page_k_max, page_valid, phys_pages) -> Tensor:
    """SGLang's scores: one for all heads."""
    q, pages = queries.double()[:, None], phys_pages.long().clamp(0, len(page_valid) - 1)
    scores = torch.maximum(q * page_k_min[pages], q * page_k_max[pages]).sum((2, 3))
    return torch.where((pages == phys_pages) & page_valid[pages], scores, -torch.inf)
