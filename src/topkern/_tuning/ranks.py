"""Keeping the ranks of a torch.distributed job on the same entries."""

import json
from typing import Any

import torch.distributed as dist

from topkern._core.unstable import job_store
from topkern._measure.workers import one_line
from topkern._tuning.file import Entry, identity
from topkern._tuning.keys import digest
from topkern._tuning.search import warn


class Board:
    """The job's key-value store, on which the first entry posted for a key binds every rank that tunes that key.

    Nothing here waits for another rank, so any of them may tune, and at any time.
    """

    def __init__(self, is_used: bool = True) -> None:
        has_ranks = is_used and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.store: Any = job_store() if has_ranks else None

    def look(self, wanted: Entry) -> Entry | None:
        return self._ask(wanted, lambda name: self.store.get(name) if self.store.check([name]) else None)

    def post(self, entry: Entry) -> Entry:
        """Offer `entry`, and return the first that any rank posted for its key."""
        return self._ask(entry, lambda name: self.store.compare_set(name, "", json.dumps(entry))) or entry

    def _ask(self, entry: Entry, question: Any) -> Entry | None:
        if self.store is None:
            return None
        try:
            answer = question(f"topkern/{digest(identity(entry))}")
        except RuntimeError as error:
            self.store = None
            warn(f"this rank's tuning is not shared, as the job's store does not answer ({error})")
            return None
        return json.loads(answer) if answer else None


def check_group(group: Any) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group must be a process group that this rank is in, got {type(group).__name__}")


def exchange(settled: list[Entry], others: list[Entry], group: Any) -> list[Entry]:
    """One collective. Every rank gets all entries; for a key that several hold, the lowest rank's.

    What a rank has `settled` comes before what any merely holds, which may be stale.
    """
    gathered: list[Any] = [None] * dist.get_world_size(group)
    try:
        dist.all_gather_object(gathered, (settled, others), group)
    except RuntimeError as error:
        raise RuntimeError(
            f"the ranks could not exchange their tuning: every rank of group must end its autotune() block within the "
            f"group's timeout. This rank keeps its own winners ({one_line(error)})"
        ) from error
    table: dict[str, Entry] = {}
    for entries in [*(first for first, _ in gathered), *(second for _, second in gathered)]:
        for entry in entries:
            table.setdefault(identity(entry), entry)
    return list(table.values())
