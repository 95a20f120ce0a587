"""A bounded table of what was worked out for a signature."""

import threading
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """When full, it drops the oldest entry that was not read lately. A read only marks its entry, and so is cheap."""

    def __init__(self, capacity: int = 4096) -> None:
        self.capacity, self._lock = capacity, threading.Lock()
        self._entries: dict[Hashable, list[Any]] = {}  # [value, whether it was read since it last came up]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, key: Hashable) -> T:
        entry = self._entries[key]
        entry[1] = True
        return entry[0]

    def __setitem__(self, key: Hashable, value: T) -> None:
        with self._lock:
            while len(self._entries) >= self.capacity:
                kept, was_read = self._entries.pop(oldest := next(iter(self._entries)))
                if was_read:
                    self._entries[oldest] = [kept, False]
            self._entries[key] = [value, False]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
