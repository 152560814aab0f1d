"""The books of one tier: which rows it holds, until when, and which are leased."""

import math
from collections import Counter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tierstore.core.backlog import Backlog
from tierstore.core.claims import CLAIMED, Claims
from tierstore.core.hazard import Hazard
from tierstore.core.heap import Heap
from tierstore.core.history import FORK, Thread
from tierstore.core.index import Index, Mask, Rows, grown
from tierstore.core.owners import Owners
from tierstore.core.policies import POLICIES
from tierstore.core.prompt import Prompt
from tierstore.core.space import Space
from tierstore.keys import BLOCK_TOKENS

# Why a block leaves a tier, and what a later miss on it is put down to if that was its last copy
CAUSES = {
    "room": "evicted",
    "quota": "evicted",
    "asked": "evicted",
    "passed": "evicted",
    "ttl": "expired",
    "max_age": "expired",
    "corrupt": "corrupt",
    "cleared": "new",
}
_LAST_TO_GO = np.iinfo(np.int64).max


class Rules(Protocol):
    """A tier's section of the config. Times are in seconds."""

    ttl: float
    max_age: float
    granularity: int
    policy: str


class Tier:
    """`where` is a block's place in `space`. The disk has no `space`, and there `where` is the record's size."""

    def __init__(self, name: str, capacity: int, rules: Rules, index: Index, owners: Owners, hazard: Hazard) -> None:
        self.name, self.capacity = name, capacity
        self.index, self.owners, self._hazard = index, owners, hazard
        self.backlog: Backlog | None = None  # Of the rows that wait here to be written to the next tier
        self.is_last = False  # The slowest tier, where a request's ttl counts and named caches are kept
        self.above: list[Tier] = []  # Those whose copies need this one's
        self.space = Space(0 if name == "disk" else capacity)
        self.heap = Heap(index)
        self.where = np.zeros(1, np.int64)
        self.leases = np.zeros(1, np.uint16)
        self.version = np.zeros(1, np.uint32)  # Advances whenever the row leaves the tier
        self.used_bytes = self.kv_bytes = self.tokens = self.admitted_bytes = 0
        self.owner_blocks, self.owner_bytes = np.zeros(1, np.int64), np.zeros(1, np.int64)  # By owner's number
        self.reserved_bytes: Counter[str] = Counter()  # By tenant, for stores under way
        self.shortlists: dict[str, tuple[Rows, NDArray[np.int64]]] = {}  # By tenant: its lowest rows, and their ranks
        self.removed_blocks = dict.fromkeys(CAUSES, 0)
        self.rules, self.policy, self.max_age = rules, POLICIES[rules.policy], rules.max_age
        self.claims = Claims(index, self.heap, hazard) if self.policy.learns else None
        self.grow(index.size)

    def follow(self, rules: Rules, max_age: float = math.inf) -> None:
        """Take new rules, and a limit on age that holds for every tier."""
        policy, self.policy = self.policy, POLICIES[rules.policy]
        self.rules, self.max_age = rules, min(rules.max_age, max_age)
        if policy is not self.policy:
            self.claims = Claims(self.index, self.heap, self._hazard) if self.policy.learns else None
            self.rank(self.heap.members())

    def grow(self, size: int) -> None:
        if size > len(self.where):
            self.where, self.leases, self.version = (grown(c, size) for c in (self.where, self.leases, self.version))
            self.heap.grow(size)
            if self.claims:
                self.claims.counts = grown(self.claims.counts, size)
        if (owners := len(self.owners.block_bytes)) > len(self.owner_bytes):
            self.owner_blocks, self.owner_bytes = grown(self.owner_blocks, owners), grown(self.owner_bytes, owners)

    def holds(self, rows: Rows) -> Mask:
        return self.heap.has(rows)

    def fresh(self, rows: Rows, now: int) -> Mask:
        """Whether rows are within their ttl and max_age in this tier, held or not."""
        index = self.index
        ttl: Any = self.rules.ttl
        if index.has_terms:
            asked = index.ttl[rows].astype(np.float64)
            ttl = np.where(asked > 0, asked if self.is_last else np.minimum(asked, ttl), ttl)
        fresh = index.used[rows] >= now - ttl * 1e6
        if index.has_terms and self.is_last:
            fresh |= index.kept_until[rows] >= now
        return fresh & self.young(rows, now) if self.max_age < math.inf else fresh

    def young(self, rows: Rows, now: int) -> Mask:
        return self.index.born[rows] >= now - self.max_age * 1e6

    def pinned(self, rows: Rows) -> Mask:
        """Whether this tier keeps rows for a named cache."""
        pins = self.is_last and self.index.has_terms
        return self.index.kept_until[rows] > 0 if pins else np.zeros(len(rows), np.bool_)

    def leased(self, rows: Rows) -> Mask:
        leased = self.leases[rows] > 0
        for tier in self.above:
            leased |= tier.leases[rows] > 0
        return leased

    def unit(self, block_tokens: int) -> int:
        """Blocks in one unit of admission. The finest granularity admits every block, however small."""
        granularity = self.rules.granularity
        return 1 if granularity == BLOCK_TOKENS else max(1, granularity // block_tokens)

    def admits(self, blocks: int, block_tokens: int) -> int:
        """How many of a prompt's blocks are in whole units."""
        return blocks - blocks % self.unit(block_tokens)

    def ranks(self, rows: Rows) -> NDArray[np.int64]:
        ranks = self.policy.rank(self.index.used[rows], self.index.uses[rows])
        if self.claims:
            np.add(ranks, CLAIMED, out=ranks, where=self.claims.counts[rows].astype(np.bool_))
        return np.where(self.pinned(rows), _LAST_TO_GO, ranks) if self.index.has_terms else ranks

    def rank(self, rows: Rows) -> None:
        if len(rows):
            self.heap.put(rows, self.ranks(rows))

    def claim(self, prompt: Prompt, thread: Thread, rows: Rows, time: int) -> None:
        """As `Claims.renew`. An engine's ranks each store their shard of a prompt under the same keys."""
        namespace, whole = prompt.owner.namespace, None
        if namespace.ranks > 1:
            whole = namespace.model, namespace.tenant, thread.kind == FORK, prompt.keys[: thread.length][-1].tobytes()
        if self.claims:
            self.claims.renew(thread, rows, time, self.unit(namespace.block_tokens), whole)

    def release(self, count: int, offered: list[Thread]) -> bool:
        """As `Claims.release`. A block keeps its claim while it is leased or unwritten."""
        unwritten = self.backlog.unwritten if self.backlog else np.zeros(0, np.bool_)
        return self.claims is not None and self.claims.release(count, (self.leases, unwritten), offered)

    def sizes(self, rows: Rows) -> NDArray[np.int64]:
        return self.where[rows] if self.name == "disk" else self.owners.block_bytes[self.index.namespace[rows]]

    def tenant_bytes(self, tenant: str) -> int:
        return int(self.owner_bytes[self.owners.numbers(tenant)].sum()) + self.reserved_bytes[tenant]

    def admit(self, rows: Rows, where: NDArray[np.int64]) -> None:
        self.where[rows] = where
        self.rank(rows)
        self.admitted_bytes += self._tally(rows, 1)

    def remove(self, rows: Rows, cause: str) -> None:
        """Leases on the rows are no longer intact."""
        if self.name != "disk":
            self.space.give(self.where[rows], self.sizes(rows))
        self._tally(rows, -1)
        self.heap.remove(rows)
        self.leases[rows] = 0
        self.version[rows] += 1
        self.removed_blocks[cause] += len(rows)

    def _tally(self, rows: Rows, sign: int) -> int:
        """Return the rows' size before compression."""
        numbers, sizes = self.index.namespace[rows], sign * self.sizes(rows)
        np.add.at(self.owner_blocks, numbers, sign)
        np.add.at(self.owner_bytes, numbers, sizes)
        kv_bytes = int(self.owners.block_bytes[numbers].sum())
        self.used_bytes += int(sizes.sum())
        self.kv_bytes += sign * kv_bytes
        self.tokens += sign * int(self.owners.block_tokens[numbers].sum())
        return kv_bytes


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
