"""The adaptive policy's books in one tier: which threads still have a claim on each block."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore.core.hazard import SLOTS, Hazard
from tierstore.core.heap import Heap
from tierstore.core.history import Thread
from tierstore.core.index import ABSENT, Index, Mask, Rows
from tierstore.native import compiled_brief

CLAIMED = 1 << 60  # Added to the rank of a block with a claim, so that all those without one go first

_MOST_ROWS = 1 << 22  # In all claims together. Past it the oldest go, and their blocks leave in the order of LRU.
_MOST_RELEASES = 64  # For one eviction, which bounds its time


@dataclass(slots=True)
class _Claim:
    thread: Thread
    rows: NDArray[np.int32]  # By depth, from the first block; ABSENT for one that the store lacks
    length: int  # Of `rows`, as far as it is still claimed
    time: int  # A row that was born later is another block's by now
    unit: int
    whole: Hashable  # The same for the shards of one prompt, which are of no use apart. None if there are none.


class Claims:
    """A thread claims its whole prefix, and the worst claim is cut from its end. So no head goes before its tail.

    Claims only order the heap. One that is out of date costs a hit at worst.
    """

    def __init__(self, index: Index, heap: Heap, hazard: Hazard) -> None:
        self._index, self._heap, self._hazard = index, heap, hazard
        self.counts = np.zeros(index.size, np.uint16)  # By row.
        self._claims: dict[int, _Claim] = {}  # By slot, the oldest first
        self._live = np.zeros(SLOTS, np.bool_)
        self._shards: defaultdict[Hashable, set[int]] = defaultdict(set)  # Slots, by `whole`
        self._rows = 0

    def length(self, thread: Thread) -> int:
        claim = self._claims.get(thread.slot)
        return claim.length if claim and claim.thread is thread else 0

    def renew(self, thread: Thread, rows: Rows, time: int, unit: int, whole: Hashable) -> None:
        """Claim a thread's first rows, and keep what it had past them. The caller ranks the rows."""
        old = self._claims.get(thread.slot)
        if old and old.thread is thread and old.length > len(rows):
            rest = old.rows[len(rows) : old.length]
            rows = np.concatenate([rows, np.where(self._index.born[rest] <= old.time, rest, ABSENT)])
        claim = _Claim(thread, rows.astype(np.int32), len(rows), time, unit, whole)
        _claim(self.counts, rows)
        if old:
            self._drop(old)
        if len(rows):
            self._claims[thread.slot], self._live[thread.slot] = claim, True
            self._rows += len(rows)
            if whole:
                self._shards[whole].add(thread.slot)
        while self._rows > _MOST_ROWS:
            self._drop(next(iter(self._claims.values())))

    def add(self, threads: list[Thread], blocks: Rows, rows: Rows) -> None:
        """Put new rows in the places that the threads' claims have kept for them."""
        self.counts[rows] = 0
        for thread in threads:
            if length := self.length(thread):
                _add(self.counts, self._claims[thread.slot].rows[:length], blocks, rows)

    def release(self, count: int, busy: tuple[Any, Mask], offered: list[Thread]) -> bool:
        """Cut the worst claims until `count` more blocks have none, and say whether any was cut.

        A cut stops at a row that either of the `busy` columns marks. The blocks that `offered` threads have yet to
        store count as if they were held, so what is left of those claims says how much of the offer is wanted.
        """
        skipped, wanted = [], count
        for _ in range(_MOST_RELEASES):
            if count <= 0 or (slot := self._hazard.worst(self._live, len(self._claims))) < 0:
                break
            claim = self._claims[slot]
            unstored = claim.length
            if claim.thread in offered:
                unstored = max((self.length(other) for other in offered if other is not claim.thread), default=0)
            others = [self._claims[other] for other in self._shards.get(claim.whole, ()) if other != slot]
            count -= self._cut(claim, -(-count // (len(others) + 1)), 0, unstored, busy)
            for other in others:
                count -= self._cut(other, other.length, claim.length, other.length, busy)
                if not other.length:
                    self._drop(other)
            if claim.length:
                self._live[slot] = False
                skipped.append(slot)
            else:
                self._drop(claim)
        for slot in skipped:
            self._live[slot] = slot in self._claims
        return count < wanted

    def _drop(self, claim: _Claim) -> None:
        if claim.length:
            self._cut(claim, claim.length, 0, claim.length, _NEVER_BUSY)
        del self._claims[claim.thread.slot]
        self._live[claim.thread.slot] = False
        self._rows -= len(claim.rows)
        if claim.whole:
            self._shards[claim.whole].remove(claim.thread.slot)
            if not self._shards[claim.whole]:
                del self._shards[claim.whole]

    def _cut(self, claim: _Claim, count: int, least: int, unstored: int, busy: tuple[Any, Mask]) -> int:
        """Free up to `count` blocks, past the first `least`, and return how many."""
        heap, rows = self._heap, claim.rows[: claim.length]
        claim.length, gained, freed = _cut(
            self.counts, rows, self._index.born, claim.time, heap.position, *busy, count, least, unstored, claim.unit
        )
        if len(freed):
            ranks = heap.rank[freed]
            heap.put(freed, np.where(ranks < 2 * CLAIMED, ranks & ~CLAIMED, ranks))
        return gained


_NEVER_BUSY = np.zeros(0, np.uint16), np.zeros(0, np.bool_)


@compiled_brief
def _claim(counts: Any, rows: Any) -> None:
    for row in rows:
        counts[row] += row != ABSENT


@compiled_brief
def _add(counts: Any, claimed: Any, blocks: Any, rows: Any) -> None:
    for i in range(len(rows)):
        if blocks[i] < len(claimed):
            claimed[blocks[i]] = rows[i]
            counts[rows[i]] += 1


@compiled_brief
def _cut(
    counts: Any,
    rows: Any,
    born: Any,
    time: int,
    held: Any,
    leases: Any,
    unwritten: Any,
    count: int,
    least: int,
    unstored: int,
    unit: int,
) -> tuple[int, int, Any]:
    """The length that is left, the blocks gained, and the held rows that now have no claim."""
    length, gained, found, freed = len(rows), 0, 0, np.empty(len(rows), np.int64)
    while length > least and (gained < count or length % unit):
        row = rows[length - 1]
        if row == ABSENT or born[row] > time:
            gained += length > unstored
        elif counts[row]:
            if counts[row] == 1 and held[row]:
                if (row < len(leases) and leases[row]) or (row < len(unwritten) and unwritten[row]):
                    break
                freed[found] = row
                found += 1
                gained += 1
            counts[row] -= 1
        length -= 1
    return length, gained, freed[:found]
