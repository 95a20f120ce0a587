"""No data moves before all ranks are known to make the same call.

Collectives that do not match hang or corrupt memory under NCCL. So a call opens with one that matches whatever the
arguments are: each rank sends each other a digest of its terms, and a count. A rank whose own arguments are bad takes
part too. If the digests differ every rank sees it, and a second collective, also of fixed size, carries the reasons.
"""

import contextlib
import hashlib
import json
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from topkern._core import settings
from topkern._core.device import is_capturing
from topkern._core.launch import cdiv

Terms = dict[str, Any]  # what must be equal on all ranks, by the name that an error gives it

REFUSAL = 0  # in place of a digest
REPORT_BYTES = 4096
LONGEST_TEXT = 300  # JSON may spend 12 bytes on a character
# Gathering all parts is one collective. Dealing out the rows and gathering the results is two, but moves fewer bytes.
# It is chosen once it spares a rank this many, which take about as long as a collective takes to start.
WORTH_A_COLLECTIVE = 4 << 20

_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, str]] = weakref.WeakKeyDictionary()
_abandoned: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


class CollectiveCall:
    """One rank's side of one call. It uses two collectives, which NCCL and Gloo both have."""

    def __init__(self, name: str, group: dist.ProcessGroup | None, check: bool) -> None:
        if not dist.is_initialized():
            raise RuntimeError("topkern.distributed needs a process group: call torch.distributed.init_process_group")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank is in, got {type(group).__name__}")
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.name, self.check = name, check
        self.has_begun = not check  # other ranks may be waiting in a collective of this call's own
        self.is_over = False  # every rank has left the call
        if self.group not in _backends:
            pairs = (pair.partition(":") for pair in dist.get_backend_config(self.group).split(","))
            _backends[self.group] = {device_type: backend for device_type, _, backend in pairs}
        self.device_types = _backends[self.group]
        # From the group, not from an argument, which may be on the wrong device and so pick another back end.
        self.device = torch.device("cpu")
        if self.device_types.get("cuda") == "nccl" or "cpu" not in self.device_types:
            self.device = self.group.bound_device_id or torch.device(
                "cuda" if "cuda" in self.device_types else next(iter(self.device_types))
            )

    def runs_on(self, name: str, x: Tensor) -> None:
        if x.device.type not in self.device_types:
            wanted = " or ".join(self.device_types)
            raise ValueError(f"{name} must be on a device that the group serves ({wanted}), got {x.device}")
        if x.device.type == self.device.type:
            if self.device.index not in (None, x.device.index):
                raise ValueError(f"{name} must be on {self.device}, to which the group is bound, got {x.device}")
            self.device = x.device
        if x.is_cuda and self.check and is_capturing():
            self.is_over = True  # a refusal cannot be sent from a graph either
            raise RuntimeError(f"this call of {self.name} waits for the other ranks, so a CUDA graph cannot hold it")

    def exchange(
        self, received: Tensor, sent: Tensor, arriving: list[int] | None = None, leaving: list[int] | None = None
    ) -> Tensor:
        """Rank r gets `leaving[r]` rows and gives `arriving[r]`; equal shares by default."""
        dist.all_to_all_single(received, sent, arriving, leaving, group=self.group)
        return received

    def gather(self, parts: Tensor, mine: Tensor) -> Tensor:
        """Fill `parts` [size, ...] with every rank's `mine`."""
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # the older name
        gather(parts.view(-1), mine.view(-1), group=self.group)
        return parts

    def share_of(self, rows: int, row_bytes: int) -> int:
        """How many of `rows` a rank should join, when every rank holds a part of each and wants all the results."""
        share = cdiv(rows, self.size)
        spared = (self.size - 1) * (rows - 2 * share) * row_bytes
        return share if spared >= WORTH_A_COLLECTIVE else rows

    def agree(self, terms: Terms, counts: Tensor | int = 0) -> tuple[list[int], list[int]]:
        """Syncs. `counts` holds a number for each rank; returns them, and the number that each rank had for us."""
        if not self.check:
            return [], []
        terms = {"the function": self.name, **terms, "batch_invariant": settings.current().batch_invariant}
        digest = 1 + int.from_bytes(hashlib.blake2b(repr(terms).encode(), digest_size=7).digest(), "little")
        sent, received = self._open(digest, counts)
        if any(theirs != digest for theirs, _ in received):
            reports = self._report({"terms": {name: _text(value) for name, value in terms.items()}})
            raise _explain(self.name, reports)
        return [count for _, count in sent], [count for _, count in received]

    def refuse(self, error: Exception) -> None:
        self._open(REFUSAL, 0)
        self._report({"error": _text(f"{type(error).__name__}: {error}")})

    def _open(self, digest: int, counts: Tensor | int) -> list[list[list[int]]]:
        headers = torch.full((2, self.size, 2), digest, dtype=torch.int64, device=self.device)
        headers[0, :, 1] = counts
        self.has_begun = True
        self.exchange(headers[1], headers[0])
        return headers.tolist()

    def _report(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        text = bytearray(json.dumps(report).encode().ljust(REPORT_BYTES))
        mine = torch.frombuffer(text, dtype=torch.uint8).to(self.device)
        texts = self.gather(mine.new_empty(self.size, REPORT_BYTES), mine).tolist()
        self.is_over = True
        return [json.loads(bytes(theirs)) for theirs in texts]


def _text(value: Any) -> str:
    return str(value).removeprefix("torch.")[:LONGEST_TEXT]


def _explain(function: str, reports: list[dict[str, Any]]) -> Exception:
    for rank, report in enumerate(reports):
        if "error" in report:
            return RuntimeError(f"{function} was called off, as rank {rank} of the group raised {report['error']}")
    for name, first in reports[0]["terms"].items():
        for rank, report in enumerate(reports):
            if (theirs := report["terms"].get(name)) != first:
                return ValueError(
                    f"{name} must be the same on every rank, got {first} on rank 0 and {theirs} on rank {rank}"
                )
    return ValueError(f"the arguments of {function} must agree on every rank, and do not")


@contextlib.contextmanager
def collectively(name: str, group: dist.ProcessGroup | None, check: bool = True) -> Iterator[CollectiveCall]:
    """The body checks its arguments, does all that it can alone, calls `agree`, and only then communicates.

    An error before `agree` reaches every rank, and the group stays usable. After it, the others are left waiting until
    their timeout, and this rank's next collective could be taken for the one that they wait in: so it makes no more.
    """
    call = CollectiveCall(name, group, check is not False)
    if call.group in _abandoned:
        raise RuntimeError(f"group is out of step since {_abandoned[call.group]}; make a new group")
    try:
        try:
            if not isinstance(check, bool):
                raise TypeError(f"check must be a bool, got {type(check).__name__}")
            with torch.no_grad():
                yield call
        except Exception as error:
            if not (call.has_begun or call.is_over):
                call.refuse(error)
            raise
    except BaseException as error:
        if not call.is_over:
            _abandoned[call.group] = f"{name} failed midway with {_text(repr(error))}"
        raise
