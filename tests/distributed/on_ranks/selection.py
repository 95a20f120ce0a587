import itertools

import torch

import topkern
from on_ranks.common import WAYS, backends, joining, strided
from topkern._core.settings import override
from topkern._ops.topk import reference
from topkern.distributed import topk_across_ranks


def assert_selects(selection, want, positions):
    """`positions` [n] are this rank's."""
    assert all(x.dtype == torch.int32 for x in selection)
    assert torch.equal(selection.positions, want)
    column_of = {position: column for column, position in enumerate(positions.tolist())}
    for row, columns, count in zip(want.tolist(), selection.columns.tolist(), selection.counts.tolist(), strict=True):
        mine = [column_of[position] for position in row if position in column_of]
        assert columns == mine + [-1] * (len(row) - len(mine)) and count == len(mine)


def awkward_scores(n):
    special = torch.tensor([0.0, -0.0, 1e-45, -1e-45, torch.inf, -torch.inf, torch.nan, -3.4028235e38])
    rows = [
        torch.randn(n), -torch.rand(n), torch.ones(n), torch.randint(-2, 2, (n,)).float(), torch.arange(n).float(),
        special[torch.randint(8, (n,))], special[torch.randint(2, (n,))], 1 + torch.randperm(n) * 2.0**-23,
        torch.full((n,), torch.nan),
    ]  # fmt: skip
    return torch.stack(rows)


def check_any_split_gives_one_ranks_choice(rank, size):
    n = 60
    owners = torch.arange(n) % size, torch.randint(size, (n,)), torch.full((n,), size - 1)
    for owner, way, k in itertools.product(owners, WAYS, (1, 17, 70)):
        scores = awkward_scores(n).to(torch.bfloat16 if k == 1 else torch.float32)
        positions = (owner == rank).nonzero()[:, 0]
        with joining(way):
            selection = topk_across_ranks(scores[:, positions], k, positions=positions, check=k != 17)
        assert_selects(selection, topkern.topk_indices(scores, k), positions)
        assert torch.equal(selection.positions, reference.topk_indices(scores, k).int())


def check_consecutive_shards_need_no_positions(rank, size):
    widths = [11, 0, 40, 3][:size]
    scores, positions = awkward_scores(sum(widths)), torch.arange(sum(widths)).split(widths)[rank]
    for backend in backends(size):
        with backend:
            selection = topk_across_ranks(strided(scores[:, positions]), 8)
        assert_selects(selection, topkern.topk_indices(scores, 8), positions)


def check_crowded_and_equal_scores(rank, size):
    scores = torch.stack([1 + torch.arange(20000) * 2.0**-23, torch.ones(20000)])
    positions = torch.arange(size - 1 - rank, 20000, size)
    chosen = topk_across_ranks(scores[:, positions], 2048, positions=positions).positions
    assert chosen.tolist() == [list(range(17952, 20000)), list(range(2048))]


def check_bounds_and_positions_by_row(rank, size):
    n, k = 12 * size, 5
    scores, positions = torch.randint(3, (7, n)).float(), torch.arange(rank, n, size)
    starts, ends = torch.randint(n // 2, (7,)), torch.randint(n + 1, (7,))
    low, high = torch.searchsorted(positions, starts), torch.searchsorted(positions, ends)
    unseen = (positions < starts[:, None]) | (positions >= ends[:, None])
    by_row = strided(positions.expand(7, -1).masked_fill(unseen, -5).int())
    mine = scores[:, positions].masked_fill(unseen, torch.inf)
    selection = topk_across_ranks(mine, k, positions=by_row, starts=low, ends=high)
    assert_selects(selection, topkern.topk_indices(scores, k, starts=starts, ends=ends), positions)


def check_positions_up_to_the_end_of_int32(rank, size):
    positions = torch.tensor([-1, 2**31 - size + rank, 2**31, 2**32 + rank])
    selection = topk_across_ranks(torch.ones(1, 4), size + 2, positions=positions)
    assert_selects(selection, torch.tensor([[*range(2**31 - size, 2**31), -1, -1]]).int(), positions[1:2].expand(2))


def check_padding_takes_no_candidates_place(rank, size):
    positions, scores = torch.tensor([-1, rank, -1]), torch.tensor([[99.0, rank, 99.0]])
    for debug in (False, True):
        with override(debug=debug):
            assert topk_across_ranks(scores, 1, positions=positions).positions.tolist() == [[size - 1]]


def check_empty_selections(rank, size):
    for rows, n, k in ((0, 4, 3), (2, 4, 0), (2, 0, 3)):
        assert_selects(topk_across_ranks(torch.ones(rows, n), k), torch.full((rows, k), -1).int(), torch.arange(n))
