"""The table of blocks: one row for each block that any tier holds, in flat arrays."""

import secrets
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierstore.native import compiled_brief

Keys: TypeAlias = NDArray[np.uint64]  # [blocks, 4]
Rows: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

ABSENT = 0  # The row of every key that is not in the table. No tier holds it, so it needs no special case.
NO_ROWS: Rows = np.zeros(0, np.int64)
_COLUMNS = ("key", "namespace", "depth", "born", "used", "uses", "continued", "ttl", "kept_until", "_free")


def grown(column: NDArray[Any], size: int) -> NDArray[Any]:
    """A longer copy. Its zeros take no memory until they are written."""
    longer = np.zeros((size, *column.shape[1:]), column.dtype)
    if column.any():
        longer[: len(column)] = column
    return longer


def leading(mask: Mask) -> int:
    """How many are true before the first that is false."""
    return len(mask) if mask.all() else int(mask.argmin())


class Index:
    """Finds a row by namespace number and key, in a hash table with linear probing. A row's number never changes."""

    def __init__(self) -> None:
        self.key: Keys = np.zeros((1, 4), np.uint64)
        self.namespace = np.zeros(1, np.uint32)  # 0 in a free row
        self.depth = np.zeros(1, np.uint32)  # The block's position in its prompt
        self.born = np.zeros(1, np.int64)  # Microseconds, at the first store
        self.used = np.zeros(1, np.int64)  # Microseconds, at the last use
        self.uses = np.zeros(1, np.uint16)
        self.continued = np.zeros(1, np.bool_)  # Whether a block after it has been stored
        # These two stay zero, and so take no memory, until a request sets one. `has_terms` says whether any has.
        self.ttl = np.zeros(1, np.float32)  # Seconds, in place of the last tier's
        self.kept_until = np.zeros(1, np.int64)  # Microseconds, while a named cache has it
        self.has_terms = False
        self._slots = np.zeros(2, np.int32)
        self._free = np.zeros(1, np.int32)  # A stack of free rows
        self._free_count = 0
        self._end = 1  # No row from here on has been used
        self._seed = np.uint64(secrets.randbits(64))  # Callers choose keys, and must not be able to choose slots

    @property
    def size(self) -> int:
        return len(self.namespace)

    def find(self, namespace: int, keys: Keys) -> Rows:
        rows = np.empty(len(keys), np.int64)
        _find(self._slots, self._seed, self.key, self.namespace, namespace, keys, rows)
        return rows

    def add(self, namespace: int, keys: Keys) -> Rows:
        """Give rows to distinct keys that have none."""
        reused = min(len(keys), self._free_count)
        self._free_count -= reused
        fresh = np.arange(self._end, self._end + len(keys) - reused)
        rows = np.concatenate([self._free[self._free_count : self._free_count + reused], fresh])
        self._place(rows, namespace, keys)
        return rows

    def restore(self, rows: Rows, namespaces: NDArray[np.uint32], keys: Keys) -> None:
        """Fill an empty table, with each key in the row that it had before."""
        self._place(rows, namespaces, keys)
        self._push_free(np.flatnonzero(self.namespace[: self._end] == 0)[:0:-1])

    def remove(self, rows: Rows) -> None:
        _unlink(self._slots, self._seed, self.key, self.namespace, rows)
        self.namespace[rows], self.continued[rows] = 0, False
        if self.has_terms:
            self.ttl[rows], self.kept_until[rows] = 0, 0
        self._push_free(rows[::-1])

    def _push_free(self, rows: Rows) -> None:
        self._free[self._free_count : self._free_count + len(rows)] = rows
        self._free_count += len(rows)

    def _place(self, rows: Rows, namespaces: int | NDArray[np.uint32], keys: Keys) -> None:
        self._end = max(self._end, int(rows.max(initial=0)) + 1)
        if self._end > self.size:
            size = 1 << self._end.bit_length()
            for name in _COLUMNS:
                setattr(self, name, grown(getattr(self, name), size))
            self._slots = np.zeros(2 * size, np.int32)
            _link(self._slots, self._seed, self.key, self.namespace, np.flatnonzero(self.namespace))
        self.key[rows], self.namespace[rows] = keys, namespaces
        _link(self._slots, self._seed, self.key, self.namespace, rows)


@compiled_brief
def _home(slots: Any, seed: Any, namespace: Any, keys: Any, i: Any) -> Any:
    mixed = seed ^ np.uint64(namespace)
    for word in range(4):
        mixed = (mixed ^ keys[i, word]) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return np.int64(mixed) & (len(slots) - 1)


@compiled_brief
def _find(slots: Any, seed: Any, held: Any, namespaces: Any, namespace: int, keys: Any, rows: Any) -> None:
    for i in range(len(keys)):
        slot = _home(slots, seed, namespace, keys, i)
        while True:
            row = slots[slot]
            same = namespaces[row] == namespace
            for word in range(4):
                same &= held[row, word] == keys[i, word]
            if same or row == ABSENT:
                break
            slot = (slot + 1) & (len(slots) - 1)
        rows[i] = row


@compiled_brief
def _link(slots: Any, seed: Any, held: Any, namespaces: Any, rows: Any) -> None:
    for row in rows:
        slot = _home(slots, seed, namespaces[row], held, row)
        while slots[slot] != ABSENT:
            slot = (slot + 1) & (len(slots) - 1)
        slots[slot] = row


@compiled_brief
def _unlink(slots: Any, seed: Any, held: Any, namespaces: Any, rows: Any) -> None:
    wrap = len(slots) - 1
    for row in rows:
        gap = _home(slots, seed, namespaces[row], held, row)
        while slots[gap] != row:
            gap = (gap + 1) & wrap
        # Move back each later entry whose probe passes through the gap, so that no tombstones build up.
        slot = (gap + 1) & wrap
        while slots[slot] != ABSENT:
            other = np.int64(slots[slot])
            if (slot - _home(slots, seed, namespaces[other], held, other)) & wrap >= (slot - gap) & wrap:
                slots[gap], gap = other, slot
            slot = (slot + 1) & wrap
        slots[gap] = ABSENT
