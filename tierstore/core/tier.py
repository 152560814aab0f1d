"""The books of one tier: which rows it holds, until when, and which are leased."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tierstore.core.heap import Heap
from tierstore.core.index import Index, Mask, Rows, grown
from tierstore.core.policies import POLICIES
from tierstore.core.space import Space
from tierstore.keys import BLOCK_TOKENS


class Rules(Protocol):
    """A tier's section of the config. Times are in seconds."""

    ttl: float
    max_age: float
    granularity: int
    policy: str


class Tier:
    """`where` is a block's place in `space`. The disk has no `space`, and there `where` is the record's size."""

    def __init__(self, name: str, capacity: int, rules: Rules, index: Index) -> None:
        self.name, self.capacity, self.rules = name, capacity, rules
        self.policy = POLICIES[rules.policy]
        self.space = Space(0 if name == "disk" else capacity)
        self.heap = Heap(index)
        self._index = index
        self.where = np.zeros(1, np.int64)
        self.leases = np.zeros(1, np.uint16)
        self.version = np.zeros(1, np.uint32)  # Advances whenever the row leaves the tier
        self.used_bytes = self.kv_bytes = self.tokens = 0
        self.evicted_blocks = self.expired_blocks = 0
        self.grow(index.size)

    def grow(self, size: int) -> None:
        if size > len(self.where):
            self.where, self.leases, self.version = (grown(c, size) for c in (self.where, self.leases, self.version))
            self.heap.grow(size)

    def holds(self, rows: Rows) -> Mask:
        return self.heap.has(rows)

    def fresh(self, rows: Rows, now: int) -> Mask:
        """Whether rows are within this tier's ttl and max_age, held or not."""
        fresh = self._index.used[rows] >= now - self.rules.ttl * 1e6
        if self.rules.max_age < np.inf:
            fresh &= self._index.born[rows] >= now - self.rules.max_age * 1e6
        return fresh

    def unit(self, block_tokens: int) -> int:
        """Blocks in one unit of admission. The finest granularity admits every block, however small."""
        granularity = self.rules.granularity
        return 1 if granularity == BLOCK_TOKENS else max(1, granularity // block_tokens)

    def admits(self, blocks: int, block_tokens: int) -> int:
        """How many of a prompt's blocks are in whole units."""
        return blocks - blocks % self.unit(block_tokens)

    def ranks(self, rows: Rows) -> NDArray[np.int64]:
        return self.policy.rank(self._index.used[rows], self._index.uses[rows])

    def rank(self, rows: Rows) -> None:
        self.heap.put(rows, self.ranks(rows))


class Lease:
    """Keeps rows that a tier holds from being evicted for room.

    It does not stop an explicit evict or a clear, so whoever reads under a lease asks afterwards whether it is intact.
    """

    def __init__(self, tier: Tier, rows: Rows) -> None:
        self.tier, self.rows = tier, rows
        self._versions = tier.version[rows]
        self._active = True
        tier.leases[rows] += 1

    def intact(self) -> Mask:
        """Which rows have stayed in their place since the lease began. It may be asked after `release`."""
        return self.tier.version[self.rows] == self._versions

    def release(self) -> None:
        if self._active:
            self._active = False
            self.tier.leases[self.rows[self.intact()]] -= 1


@dataclass
class Counters:
    hit_tokens: int = 0
    miss_tokens: int = 0
    stored_tokens: int = 0
    dropped_tokens: int = 0
    corrupt_blocks: int = 0
    disk_errors: int = 0
