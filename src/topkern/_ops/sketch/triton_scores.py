"""Scoring tokens by their sketch in Triton.

A program owns one KV head and a stretch of one request, and streams its sketch through a pipelined loop. Each warp
takes tokens of its own. It picks their levels two channels at a time, in the registers that the product reads, so no
estimated key is ever stored. It has no barriers of its own. A token that cannot be read scores NaN.
"""

import triton
import triton.language as tl

from topkern._lang.basics import INF, load_clamped, release_dependents, wait_for_producer
from topkern._ops.quest.triton_select import PAGING, load_queries

VARYING = [*PAGING, "pool", "topk", "first_tokens", "recent_tokens", "first_row"]


@triton.jit
def ranked_range(length: tl.tensor, topk: tl.tensor, first_tokens: tl.tensor, recent_tokens: tl.tensor):
    """The range of positions that compete. All others are kept."""
    covered = length <= topk
    return tl.where(covered, 0, first_tokens), tl.where(covered, 0, length - recent_tokens)


@triton.jit
def load_pages(table_ptr, entry_stride: tl.tensor, entry: tl.tensor, wanted: tl.tensor, pool: tl.tensor):
    """Entries of one row of the table as int32, and whether each is a page of the cache."""
    page = tl.load(table_ptr + entry.to(tl.int64) * entry_stride, wanted, other=0)
    return page.to(tl.int32), wanted & (page >= 0) & (page < pool)


@triton.jit
def _pick_pairs(words: tl.tensor, pair: tl.tensor, low: tl.tensor, high: tl.tensor, PTX: tl.constexpr):
    """The levels that the bits of channels 2 * pair and 2 * pair + 1 stand for, in the halves of a word."""
    if PTX:  # prmt spreads the top bit of any byte, and lop3 selects by a mask
        top, selector = words << (7 - pair // 2), 0xAA88 + pair % 2 * 0x1111
        mask = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", [top, selector], tl.uint32, True, 1)
        operands = [high, low, mask]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", operands, tl.uint32, True, 1)
    else:
        mask = (words >> (pair // 2 + pair % 2 * 8) & 0x00010001) * 0xFFFF
        return low ^ ((low ^ high) & mask)


@triton.jit
def _load_by_word(
    first_ptr, exists: tl.tensor, STRIDE: tl.constexpr, COUNT: tl.constexpr, PIECE: tl.constexpr, USED: tl.constexpr,
    WORDS: tl.constexpr,
):  # fmt: skip
    """[runs, COUNT, WORDS]: consecutive values for each word of channels, of which USED exist, STRIDE apart.

    They pass through shared memory with the words' pieces side by side, so that a warp reads them from distinct banks.
    """
    index = tl.arange(0, COUNT // PIECE)[None, :, None, None] * PIECE + tl.arange(0, PIECE)[None, None, None, :]
    word = tl.arange(0, WORDS)[None, None, :, None]
    x = tl.load(first_ptr[:, None, None, None] + word * STRIDE + index, exists[:, None, None, None] & (word < USED), 0)
    return tl.reshape(tl.permute(x, 0, 1, 3, 2), exists.shape[0], COUNT, WORDS)


@triton.jit
def _estimated_keys(
    pages_ptr, exists: tl.tensor, offset: tl.tensor, PAGE: tl.constexpr, D: tl.constexpr, WORDS: tl.constexpr,
    RUN: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """BF16 [runs, RUN, 16, WORDS, 2] for runs that begin at `offset` in their pages. `_channels` has that order."""
    USED: tl.constexpr = (D + 31) // 32
    at = pages_ptr.to(tl.pointer_type(tl.uint32))
    low = _load_by_word(at, exists, 16, 16, 4, USED, WORDS)[:, None, :, :]
    high = _load_by_word(at + 16 * USED, exists, 16, 16, 4, USED, WORDS)[:, None, :, :]
    words = _load_by_word(at + 32 * USED + offset, exists, PAGE, RUN, min(RUN, 8), USED, WORDS)
    pairs = _pick_pairs(words[:, :, None, :], tl.arange(0, 16).to(tl.uint32)[None, None, :, None], low, high, PTX)
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _channels(WORDS: tl.constexpr):
    """Two channels of each word in turn. A thread of the product then holds whole words."""
    column = tl.arange(0, WORDS * 32)
    return column // 2 % WORDS * 32 + column // (2 * WORDS) * 2 + column % 2


@triton.jit
def _split_bf16(x: tl.tensor):
    """FP32 as its leading BF16 and the exact rest."""
    lead = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return lead.to(tl.bfloat16), tl.where(tl.abs(x) == INF, 0.0, x - lead)


@triton.jit
def _query_terms(
    q_ptr, q_strides: tl.tuple, first: tl.tensor, GROUP: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr,
    WORDS: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """BF16 [WARPS, channels, HEADS] that sum to q, since FP16 cannot hold every level. The last head fills the tile."""
    member = tl.minimum(first + tl.arange(0, HEADS), GROUP - 1)
    q = tl.trans(load_queries(q_ptr, q_strides, member, _channels(WORDS), GROUP, D))
    q = tl.broadcast_to(q[None], WARPS, WORDS * 32, HEADS)
    if q.dtype == tl.bfloat16:
        return (q,)
    else:
        lead, rest = _split_bf16(q.to(tl.float32))
        if q.dtype == tl.float16:
            return rest.to(tl.bfloat16), lead
        else:
            middle, rest = _split_bf16(rest)
            return rest.to(tl.bfloat16), middle, lead


@triton.jit
def _best_head(keys: tl.tensor, terms: tl.tuple):
    """Each token's greatest score over the heads. `tl.max` passes over NaN, unless every head gives it."""
    logits = tl.dot(keys, terms[0])
    for i in tl.static_range(1, len(terms)):
        logits = tl.dot(keys, terms[i], logits)
    return tl.max(logits, 2)


@triton.jit(do_not_specialize=[*VARYING, "shares"])
def score(
    q_ptr, sketch_ptr, table_ptr, lens_ptr, scores_ptr, q_strides: tl.tuple, head_stride: tl.tensor,
    table_stride: tl.tensor, entry_stride: tl.tensor, lens_stride: tl.tensor, capacity: tl.tensor, pool: tl.tensor,
    topk: tl.tensor, first_tokens: tl.tensor, recent_tokens: tl.tensor, first_row: tl.tensor, width: tl.tensor,
    shares: tl.tensor, H_KV: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, HEADS: tl.constexpr, WORDS: tl.constexpr, RUN: tl.constexpr, TOKENS: tl.constexpr,
    WARPS: tl.constexpr, PTX: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """RUN divides the page size, and TOKENS the `width` of a row of scores."""
    wait_for_producer(DEPENDENT)
    release_dependents(DEPENDENT)
    rows = tl.num_programs(0) // shares
    row, share = tl.program_id(0) % rows, tl.program_id(0) // rows
    request, head = ((first_row + row) // H_KV).to(tl.int64), ((first_row + row) % H_KV).to(tl.int64)
    length = load_clamped(lens_ptr + request * lens_stride, 0, capacity)
    _, end = ranked_range(length, topk, first_tokens, recent_tokens)
    q_ptr += request * q_strides[0] + head * GROUP * q_strides[1]
    terms = _query_terms(q_ptr, q_strides, 0, GROUP, D, HEADS, WORDS, WARPS)
    table_ptr += request * table_stride
    sketch_ptr += head * head_stride
    scores_ptr += row.to(tl.int64) * width

    steps = tl.cdiv(end, TOKENS)
    each = tl.cdiv(steps, shares)
    for step in range(share * each, tl.minimum(share * each + each, steps)):
        run = (step * (TOKENS // RUN) + tl.arange(0, TOKENS // RUN)).to(tl.uint32)  # unsigned division is cheaper
        page, exists = load_pages(table_ptr, entry_stride, run // (PAGE // RUN), (run * RUN).to(tl.int32) < end, pool)
        offset = (run % (PAGE // RUN)).to(tl.int32) * RUN
        keys = _estimated_keys(sketch_ptr + page.to(tl.int64) * PAGE_STRIDE, exists, offset, PAGE, D, WORDS, RUN, PTX)
        keys = tl.reshape(keys, WARPS, TOKENS // WARPS, WORDS * 32)
        best = _best_head(keys, terms)
        if GROUP > HEADS:
            for others in tl.range(HEADS, GROUP, HEADS, num_stages=1):
                more = _query_terms(q_ptr, q_strides, others, GROUP, D, HEADS, WORDS, WARPS)
                best = tl.maximum(best, _best_head(keys, more))
        best = tl.where(exists[:, None], tl.reshape(best, TOKENS // RUN, RUN), float("nan"))
        tl.store(scores_ptr + step * TOKENS + tl.arange(0, TOKENS), tl.reshape(best, TOKENS))
