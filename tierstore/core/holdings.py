"""What the tiers hold: finds the live copies of a block, and removes them."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from tierstore.core.behind import WriteBehind
from tierstore.core.history import History
from tierstore.core.index import ABSENT, Index, Mask, Rows, leading
from tierstore.core.misses import Counters, Gone, Miss
from tierstore.core.owners import Owner, Owners
from tierstore.core.prompt import Prompt
from tierstore.core.terms import Terms
from tierstore.core.tier import CAUSES, Lease, Rules, Tier
from tierstore.core.victims import victims
from tierstore.keys import TIERS

HBM, DRAM, DISK, SHARED, MISS = range(5)

Sources = NDArray[np.int8]  # For each block, the fastest tier with a live copy, or MISS


class Holdings:
    """Knows every block's copies. The caller holds one lock around each method, and moves the bytes.

    - A row is in the index exactly as long as DRAM or the disk holds it.
    - HBM holds only what DRAM holds, so a hit never depends on which GPU asks, and leaving HBM takes no copy.
    - A block's copies hold the same bytes: a key gets new bytes only after its last copy has gone.
    """

    def __init__(
        self, dram: tuple[int, Rules], disk: tuple[int, Rules], clock: Callable[[], float], terms: Terms | None = None
    ) -> None:
        self.index, self.owners, self.counters, self._history = Index(), Owners(), Counters(), History()
        self.hbm: dict[str, Tier] = {}  # By GPU
        self.dram = Tier("dram", *dram, self.index, self.owners, self._history.hazard)
        self.disk = Tier("disk", *disk, self.index, self.owners, self._history.hazard)
        behind = self._behind = WriteBehind(self.dram, self.disk, self.counters, self._history.hazard, self.now)
        self.backlog, self.flush, self.hottest_first = behind.backlog, behind.flush, behind.hottest_first
        self.written, self.not_written = behind.written, behind.not_written
        self.tier_hit_tokens, self.tier_hit_bytes = dict.fromkeys(TIERS, 0), dict.fromkeys(TIERS, 0)
        self.has_disk = self.disk.capacity > 0
        self.last = self.disk if self.has_disk else self.dram
        self.last.is_last = True
        self.has_forgotten = False  # Whether a namespace has left without a clear, so its records may still be on disk
        self.frozen = False  # Once clients are cut off they may still write to their places, so none is given again
        self.writing: Lease | None = None  # The DRAM blocks that the disk writer is reading
        self._passing = np.zeros(1, np.bool_)  # In DRAM only on its way to or from the disk
        self._gone = Gone()
        self._clock, self._clock_offset, self._last_time = clock, 0, 0
        self._sweep = 0
        self.follow({"dram": dram[1], "disk": disk[1]}, terms or Terms())

    def follow(self, rules: Mapping[str, Rules], terms: Terms) -> None:
        """Take new rules, by the name of their tier, and new terms. What has expired under the old ones stays so."""
        self.expire(np.flatnonzero(self.index.namespace))
        self.terms = terms
        for tier in self._tiers():
            tier.follow(rules[tier.name], terms.max_age)
        self._behind.follow(getattr(rules["disk"], "write_budget", None) if self.has_disk else None)

    # Time

    def now(self) -> int:
        """Microseconds. No two readings are equal, so every call has its own place in the order of use."""
        self._last_time = max(int(self._clock() * 1e6) + self._clock_offset, self._last_time + 1)
        return self._last_time

    def resume_at(self, time: int) -> None:
        """Go on from a time in the records, should the clock have been set back since."""
        self._clock_offset += max(0, time - self.now())

    # Looking

    def rows(self, prompt: Prompt, start: int = 0, end: int | None = None) -> Rows:
        keys = prompt.keys[start:end]
        return np.zeros(len(keys), np.int64) if prompt.owner.retired else self.index.find(prompt.owner.number, keys)

    def sources(self, rows: Rows, gpu: str | None = None) -> Sources:
        """Where each block would come from. `gpu` names the one HBM pool that counts; None lets any count."""
        now, sources = self.now(), np.full(len(rows), MISS, np.int8)
        for source, tier in ((DISK, self.disk), (DRAM, self.dram)):
            sources[self._live(tier, rows, now)] = source
        for name, tier in self.hbm.items():
            if gpu in (None, name):
                sources[self._live(tier, rows, now)] = HBM
        return sources

    def match(self, prompt: Prompt, start: int = 0, gpu: str | None = None) -> Sources:
        """The sources of the unbroken run of live blocks from `start`, as far as the terms let it hit."""
        sources = self.sources(self.rows(prompt, start), gpu)
        return sources[: max(0, self.usable(prompt, start + leading(sources != MISS)) - start)]

    def usable(self, prompt: Prompt, blocks: int) -> int:
        return self.terms.usable(blocks, prompt.owner.namespace.block_tokens) if prompt.tokens else blocks

    def explain(self, prompt: Prompt, end: int) -> Miss | None:
        """Why a hit ends before this block, or None if no more could have hit."""
        block_tokens = prompt.owner.namespace.block_tokens
        most = self.storable(self.usable(prompt, len(prompt.keys)), block_tokens)
        if end >= most:
            return Miss("too_short") if prompt.tokens and not end else None
        # The terms may have cut the hit short of the block that is missing, by up to this much.
        rows = self.rows(prompt, end, end + max(self.terms.min_tokens, self.terms.step) // block_tokens + 2)
        live = leading(self.sources(rows) != MISS)
        if self.usable(prompt, end + live) > end or live == len(rows):
            return Miss("unavailable", end)
        block = end + live
        if rows[live] != ABSENT:
            gone: tuple[str, int] | None = ("expired", int(self.index.used[rows[live]]))
        else:
            gone = self._gone.recall(prompt.owner.number, prompt.keys[block : block + 1])
        if gone:
            return Miss(gone[0], block, max(0, prompt.time - gone[1]) / 1e6)
        forked = block and self.index.continued[self.rows(prompt, block - 1, block)[0]]
        return Miss("diverged" if forked else "new", block)

    def storable(self, blocks: int, block_tokens: int) -> int:
        """How many of a prompt's blocks some tier would admit."""
        return max(self.dram.admits(blocks, block_tokens), self.last.admits(blocks, block_tokens))

    def _live(self, tier: Tier, rows: Rows, now: int) -> Mask:
        live = tier.fresh(rows, now)
        if tier is self.dram:
            live &= ~self._passing[rows]
            if self.backlog.count:  # It waits here to move to the next tier whose ttl it still meets.
                live |= self.backlog.unwritten[rows] & self.disk.fresh(rows, now)
            for pool in self.hbm.values():
                live |= self._live(pool, rows, now)
        return live & tier.holds(rows)

    # Removing

    def evict(self, rows: Rows, name: str | None) -> Rows:
        """Remove rows from one tier or all, and return those that were there. Named caches keep their last copy.

        A block that is evicted from DRAM while it waits for the disk leaves when it is written.
        """
        found = np.zeros(len(rows), np.bool_)
        for tier in self._tiers():
            if name in (None, tier.name) or (name, tier.name) == ("dram", "hbm"):
                found |= (held := tier.holds(rows) & ~tier.pinned(rows))
                if name == tier.name == "dram":
                    self._passing[rows[held]] = True
                    held &= ~self.backlog.unwritten[rows]
                self.drop(tier, rows[held], "asked")
        if name == "disk":
            found |= self.backlog.unwritten[rows]
            self.backlog.settle(rows)
        return rows[found]

    def clear(self, name: bytes) -> int:
        """Remove a namespace, or a selection of them, by id, from every tier. Return the tokens removed."""
        return self._retire([owner for owner in self.owners.by_id.values() if name in owner.names], "cleared")

    def _retire(self, owners: list[Owner], cause: str) -> int:
        rows = np.flatnonzero(np.isin(self.index.namespace, [owner.number for owner in owners]))
        tokens = self.tokens(rows)
        for tier in self._tiers():
            self.drop(tier, rows[tier.holds(rows)], cause)
        for owner in owners:
            self.owners.retire(owner)
        return tokens

    def expire(self, rows: Rows) -> bool:
        """Drop the copies that are past their time, and say whether there were any.

        One under a lease stays while the block is live elsewhere.
        """
        now, found = self.now(), False
        for tier in self._tiers():
            dead = rows[tier.holds(rows) & ~self._live(tier, rows, now)]
            if len(dead):
                found = True
                dead = dead[~tier.leased(dead) | (self.sources(dead) == MISS)]
                fresh, young = tier.fresh(dead, now), tier.young(dead, now)
                for cause, chosen in (("passed", fresh), ("ttl", young & ~fresh), ("max_age", ~young)):
                    self.drop(tier, dead[chosen], cause)
        return found

    def sweep(self, limit: int) -> None:
        """Expire the next rows in turn. Lookups do not rely on this: it only frees the room."""
        start = self._sweep if self._sweep < self.index.size else 0
        self._sweep = min(start + limit, self.index.size)
        self.expire(np.flatnonzero(self.index.namespace[start : self._sweep]) + start)

    def trim(self) -> None:
        """Evict what is past a capacity or a quota that has been lowered."""
        self._evict(self.disk, victims(self.disk, self.disk.used_bytes - self.disk.capacity), "room")
        for tenant, quotas in self.terms.quotas.items():
            for tier in self._tiers():
                if tier.name in quotas:
                    self._evict(tier, victims(tier, tier.tenant_bytes(tenant) - quotas[tier.name], tenant), "quota")

    def drop(self, tier: Tier, rows: Rows, cause: str) -> None:
        """Remove rows that the tier holds, at once, for one of CAUSES. Leases on them are no longer intact."""
        if not len(rows):
            return
        for pool in tier.above:
            self.drop(pool, rows[pool.holds(rows)], cause)
        if tier is self.dram:
            self.backlog.settle(rows)
        if tier is self.disk:
            self.backlog.delete(rows)
        tier.remove(rows, cause)
        index, rows = self.index, rows[~self.dram.holds(rows) & ~self.disk.holds(rows)]
        if cause != "cleared":
            dropped = self._behind.dropped[rows]
            for reason, some in ((CAUSES[cause], rows[~dropped]), ("dropped", rows[dropped])):
                if len(some):
                    self._gone.remember(index.namespace[some], index.key[some], index.used[some], reason)
        index.remove(rows)

    def _evict(self, tier: Tier, rows: Rows, cause: str) -> None:
        if tier is self.dram and len(rows):
            self.not_written(rows)
        self.drop(tier, rows, cause)

    # Measuring

    def _tiers(self) -> list[Tier]:
        return [*self.hbm.values(), self.dram, self.disk] if self.has_disk else [*self.hbm.values(), self.dram]

    def tokens(self, rows: Rows) -> int:
        return int(self.owners.block_tokens[self.index.namespace[rows]].sum())
