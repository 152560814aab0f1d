"""The order in which a tier gives up its blocks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore.core.index import Index, Mask, Rows, grown
from tierstore.native import compiled_brief


class Heap:
    """A binary heap of rows, by lowest rank and then greatest depth, that can re-rank or remove any row."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._rows = np.zeros(1, np.int32)  # From position 1
        self.position = np.zeros(1, np.int32)  # 0 for a row that is not in the heap
        self.rank = np.zeros(1, np.int64)
        self.count = 0

    def grow(self, size: int) -> None:
        self._rows, self.position, self.rank = (grown(c, size) for c in (self._rows, self.position, self.rank))

    def has(self, rows: Rows) -> Mask:
        return self.position[rows].astype(np.bool_)

    def members(self) -> Rows:
        return self._rows[1 : self.count + 1].astype(np.int64)

    def first(self) -> int:
        return int(self._rows[1]) if self.count else 0

    def put(self, rows: Rows, ranks: NDArray[np.int64]) -> None:
        """Add rows, or change their ranks."""
        self.count = _put(self._rows, self.position, self.rank, self._index.depth, self.count, rows, ranks)

    def remove(self, rows: Rows) -> None:
        self.count = _remove(self._rows, self.position, self.rank, self._index.depth, self.count, rows)

    def lowest(self, limit: int) -> Rows:
        """The first rows in order. The heap keeps them."""
        rows = np.empty(min(limit, self.count), np.int64)
        _pop(self._rows, self.position, self.rank, self._index.depth, self.count, rows)
        self.count -= len(rows)
        self.put(rows, self.rank[rows])
        return rows


@compiled_brief
def _before(rank: Any, depth: Any, a: Any, b: Any) -> Any:
    return rank[a] < rank[b] or (rank[a] == rank[b] and depth[a] > depth[b])


@compiled_brief
def _settle(heap: Any, position: Any, rank: Any, depth: Any, count: int, at: Any, row: Any) -> None:
    """Put a row in the gap at a position, and move it up or down to where it belongs."""
    while at > 1 and _before(rank, depth, row, heap[at // 2]):
        heap[at] = heap[at // 2]
        position[heap[at]] = at
        at //= 2
    while 2 * at <= count:
        child = 2 * at
        if child < count and _before(rank, depth, heap[child + 1], heap[child]):
            child += 1
        if not _before(rank, depth, heap[child], row):
            break
        heap[at] = heap[child]
        position[heap[at]] = at
        at = child
    heap[at], position[row] = row, at


@compiled_brief
def _put(heap: Any, position: Any, rank: Any, depth: Any, count: int, rows: Any, ranks: Any) -> int:
    for i in range(len(rows)):
        row = rows[i]
        if not position[row]:
            count += 1
            position[row] = count
        rank[row] = ranks[i]
        _settle(heap, position, rank, depth, count, np.int64(position[row]), np.int32(row))
    return count


@compiled_brief
def _remove(heap: Any, position: Any, rank: Any, depth: Any, count: int, rows: Any) -> int:
    for row in rows:
        at, position[row] = np.int64(position[row]), 0
        count -= 1
        if at <= count:
            _settle(heap, position, rank, depth, count, at, heap[count + 1])
    return count


@compiled_brief
def _pop(heap: Any, position: Any, rank: Any, depth: Any, count: int, rows: Any) -> None:
    for i in range(len(rows)):
        rows[i] = heap[1]
        count = _remove(heap, position, rank, depth, count, rows[i : i + 1])
