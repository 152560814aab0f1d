"""The state machine of the store: events in, decisions out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierstore.core.backlog import Backlog
from tierstore.core.index import ABSENT, NO_ROWS, Index, Keys, Mask, Rows, grown, leading
from tierstore.core.owners import MAX_NAMESPACES, Owner, Owners
from tierstore.core.policies import MAX_USES
from tierstore.core.space import Places
from tierstore.core.tier import Counters, Lease, Rules, Tier
from tierstore.keys import BLOCK_TOKENS, TIERS, Namespace

HBM, DRAM, DISK, MISS = range(4)

Sources = NDArray[np.int8]  # For each block, the fastest tier with a live copy, or MISS


@dataclass
class Prompt:
    """One call's view of a prompt. All that the call does counts as one use, at `time`."""

    owner: Owner
    keys: Keys
    time: int
    length: int = 0  # The blocks that the call uses; `Ledger.use` sets it


class Ledger:
    """Knows every block's copies. The caller holds one lock around each method, and moves the bytes.

    - A row is in the index exactly as long as DRAM or the disk holds it.
    - HBM holds only what DRAM holds, so a hit never depends on which GPU asks, and leaving HBM takes no copy.
    - A block's copies hold the same bytes: a key gets new bytes only after its last copy has gone.
    """

    def __init__(self, dram: tuple[int, Rules], disk: tuple[int, Rules], clock: Callable[[], float]) -> None:
        self.index, self.owners, self.backlog, self.counters = Index(), Owners(), Backlog(), Counters()
        self.hbm: dict[str, Tier] = {}  # By GPU
        self.dram = Tier("dram", *dram, self.index)
        self.disk = Tier("disk", *disk, self.index)
        self.tier_hit_tokens = dict.fromkeys(TIERS, 0)
        self.has_disk = self.disk.capacity > 0
        self.frozen = False  # Once clients are cut off they may still write to their places, so none is given again
        self.writing: Lease | None = None  # The DRAM blocks that the disk writer is reading
        self._for_disk = np.zeros(1, np.bool_)  # In a whole unit of the disk's granularity
        self._passing = np.zeros(1, np.bool_)  # In DRAM only on its way to or from the disk
        self._clock, self._clock_offset, self._last_time = clock, 0, 0
        self._sweep = 0

    # Time

    def now(self) -> int:
        """Microseconds. No two readings are equal, so every call has its own place in the order of use."""
        self._last_time = max(int(self._clock() * 1e6) + self._clock_offset, self._last_time + 1)
        return self._last_time

    def resume_at(self, time: int) -> None:
        """Go on from a time in the records, should the clock have been set back since."""
        self._clock_offset += max(0, time - self.now())

    # Looking

    def prompt(self, namespace: Namespace, keys: Keys, *, create: bool = False) -> Prompt:
        owner = self.owners.by_id.get(namespace.id)
        if owner is None and create:
            owner = self._add_owner(namespace)
        return Prompt(owner or Owner(namespace, 0, 0, retired=True), keys, self.now())

    def _add_owner(self, namespace: Namespace) -> Owner:
        if len(self.owners.by_id) >= MAX_NAMESPACES:
            for number in self.owners.by_number.keys() - set(np.unique(self.index.namespace).tolist()):
                self.owners.retire(self.owners.by_number[number])
        if len(self.owners.by_id) >= MAX_NAMESPACES:
            raise ValueError(f"the store holds its limit of {MAX_NAMESPACES:,} namespaces: clear some")
        return self.owners.add(Owner(namespace, self.owners.last_number + 1, self.now()))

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
        """The sources of the unbroken run of live blocks from `start`."""
        sources = self.sources(self.rows(prompt, start), gpu)
        return sources[: leading(sources != MISS)]

    def _live(self, tier: Tier, rows: Rows, now: int) -> Mask:
        live = tier.fresh(rows, now)
        if tier is self.dram:
            live &= ~self._passing[rows]
            if self.backlog.count:  # It waits here to move to the next tier whose ttl it still meets.
                live |= self.backlog.unwritten[rows] & self.disk.fresh(rows, now)
            for pool in self.hbm.values():
                live |= self._live(pool, rows, now)
        return live & tier.holds(rows)

    # Using

    def use(self, prompt: Prompt, length: int) -> None:
        """Count a use of the prompt's first blocks, those that are held and those that the call will add."""
        prompt.length = length
        index, block_tokens = self.index, prompt.owner.namespace.block_tokens
        self.expire(self.rows(prompt, 0, length))  # First, or the use would revive them
        rows = self.rows(prompt, 0, length)
        held = rows[rows != ABSENT]
        index.used[held] = prompt.time
        index.uses[held] = np.minimum(index.uses[held] + 1, MAX_USES)
        for tier in self._tiers():
            holds = tier.holds(rows)
            if not tier.policy.follows_use:
                missing = np.flatnonzero(~holds[: tier.admits(length, block_tokens)])
                holds[missing[-1] if len(missing) else 0 :] = False
            tier.rank(rows[holds])
        self._passing[rows[: self.dram.admits(length, block_tokens)]] = False
        self._want_on_disk(rows[: self.disk.admits(length, block_tokens)])
        self.backlog.touch(held[self.disk.holds(held)])

    def _want_on_disk(self, rows: Rows) -> None:
        if self.has_disk:
            rows = rows[self.dram.holds(rows) & ~self.disk.holds(rows)]
            self._for_disk[rows] = True
            self.backlog.write(rows[self.disk.fresh(rows, self.now())])

    def count_load(self, prompt: Prompt, sources: Sources, asked: int) -> None:
        """Record a load that asked for so many blocks, and was served those in `sources`."""
        block_tokens = prompt.owner.namespace.block_tokens
        self.counters.hit_tokens += len(sources) * block_tokens
        self.counters.miss_tokens += (asked - len(sources)) * block_tokens
        for name, blocks in zip(TIERS, np.bincount(sources, minlength=3).tolist(), strict=True):
            self.tier_hit_tokens[name] += blocks * block_tokens

    def hold(self, rows: Rows) -> list[Lease]:
        """Keep blocks in the store, each by its slowest copy, which leaves the most room in DRAM."""
        on_disk = self.disk.holds(rows)
        return [Lease(self.disk, rows[on_disk]), Lease(self.dram, rows[~on_disk & self.dram.holds(rows)])]

    # Adding

    def add_gpu(self, gpu: str, capacity: int, rules: Rules) -> None:
        self.hbm[gpu] = Tier("hbm", capacity, rules, self.index)

    def reserve(self, tier: Tier, count: int, size: int) -> Places:
        """Room in an arena for as many of `count` blocks as can have it. Commit it, or give it back to `tier.space`."""
        count, places = 0 if self.frozen else min(count, tier.capacity // size), NO_ROWS
        while len(places) < count:
            missing = (count - len(places)) * size
            if tier.space.free >= missing:
                places = np.concatenate([places, tier.space.take(count - len(places), size)])
                if len(places) == count:
                    break
                missing = tier.space.free + (count - len(places)) * size  # What is free is in crumbs.
            victims = self._victims(tier, missing - tier.space.free)
            if len(victims):
                self._evict_for_room(tier, victims)
            elif tier is self.dram and self.writing:
                self.writing.release()  # A slow disk must not hold up an engine.
                self.writing = None
            else:
                return np.concatenate([places, tier.space.take(count - len(places), size)])
        return places

    def commit(self, prompt: Prompt, blocks: Rows, places: Places) -> None:
        """Add newly stored blocks, given by their positions in the prompt, that have been copied to DRAM."""
        owner, index = prompt.owner, self.index
        new = np.zeros(len(blocks), np.bool_)
        if not owner.retired:
            self.expire(index.find(owner.number, prompt.keys[blocks]))
            new = index.find(owner.number, prompt.keys[blocks]) == ABSENT
        self.dram.space.give(places[~new], owner.namespace.block_bytes)
        blocks, places = blocks[new], places[new]
        rows = index.add(owner.number, prompt.keys[blocks])
        self._grow()
        index.depth[rows], index.born[rows], index.used[rows], index.uses[rows] = blocks, prompt.time, prompt.time, 1
        self._for_disk[rows] = False
        self.promote(self.dram, prompt, blocks, rows, places)
        self._want_on_disk(rows[blocks < self.disk.admits(prompt.length, owner.namespace.block_tokens)])
        self.counters.stored_tokens += len(rows) * owner.namespace.block_tokens

    def promote(self, tier: Tier, prompt: Prompt, blocks: Rows, rows: Rows, places: Places) -> None:
        """Add copies of rows to an arena, unless it got them in the meantime."""
        namespace, new = prompt.owner.namespace, ~tier.holds(rows)
        tier.space.give(places[~new], namespace.block_bytes)
        self._admit(tier, rows[new], places[new])
        if tier is self.dram:
            self._passing[rows[new]] = blocks[new] >= tier.admits(prompt.length, namespace.block_tokens)

    def restore(self, rows: Rows, entries: NDArray[np.void]) -> None:
        """Take in the disk's catalog, before any other event."""
        index = self.index
        index.restore(rows, entries["namespace"], entries["key"])
        self._grow()
        for column in ("depth", "born", "used", "uses"):
            getattr(index, column)[rows] = entries[column]
        self._admit(self.disk, rows, entries["size"])
        self._evict_for_room(self.disk, self._victims(self.disk, self.disk.used_bytes - self.disk.capacity))

    def _admit(self, tier: Tier, rows: Rows, where: NDArray[np.int64]) -> None:
        tier.where[rows] = where
        tier.rank(rows)
        self._tally(tier, rows, 1)
        if tier is self.disk:
            self._for_disk[rows] = True

    def _grow(self) -> None:
        size = self.index.size
        if size > len(self._passing):
            self._passing, self._for_disk = grown(self._passing, size), grown(self._for_disk, size)
            self.backlog.grow(size)
            for tier in self._tiers():
                tier.grow(size)

    # Writing behind

    def flush(self) -> int:
        """Queue all that belongs on disk and is not there, and return the backlog's ticket."""
        rows = self.dram.heap.members()
        rows = rows[self._for_disk[rows] & ~self.disk.holds(rows)]
        self._want_on_disk(self.hottest_first(rows))
        return self.backlog.flush()

    def hottest_first(self, rows: Rows) -> Rows:
        return rows[np.lexsort((self.index.depth[rows], -self.disk.ranks(rows)))]

    def room_on_disk(self, rows: Rows, sizes: NDArray[np.int64]) -> Mask:
        """Evict to fit records, and say which fit. None pushes out a block that is as high in rank and as recent.

        A block's own prefix is always both, so a prompt's tail cannot push out its head.
        """
        disk, index = self.disk, self.index
        free = disk.capacity - disk.used_bytes
        fits = sizes <= disk.capacity
        victims = self._victims(disk, int(sizes[fits].sum()) - free, spare=np.unique(index.used[rows]))
        ranks, taken = disk.ranks(rows), 0
        for i in np.flatnonzero(fits).tolist():
            while free < sizes[i] and taken < len(victims):
                victim = victims[taken]
                if disk.heap.rank[victim] >= ranks[i] and index.used[victim] >= index.used[rows[i]]:
                    break
                free += disk.where[victim]
                taken += 1
            fits[i] = free >= sizes[i]
            free -= sizes[i] * fits[i]
        self._evict_for_room(disk, victims[: self._end_of_unit(disk, victims, taken)])
        return fits

    def written(self, rows: Rows, sizes: NDArray[np.int64]) -> None:
        self._admit(self.disk, rows, sizes)
        self.backlog.settle(rows)

    def not_written(self, rows: Rows) -> None:
        """Count the blocks as dropped, once. Only another use sends them to the disk again."""
        rows = rows[self.backlog.unwritten[rows]]
        self.counters.dropped_tokens += self.tokens(rows)
        self._for_disk[rows] = False
        self.backlog.settle(rows)

    # Removing

    def evict(self, rows: Rows, name: str | None) -> Rows:
        """Remove rows from one tier or all, and return those that were there.

        A block that is evicted from DRAM while it waits for the disk leaves when it is written.
        """
        found = np.zeros(len(rows), np.bool_)
        for tier in self._tiers():
            if name in (None, tier.name) or (name, tier.name) == ("dram", "hbm"):
                found |= (held := tier.holds(rows))
                if name == tier.name == "dram":
                    self._passing[rows[held]] = True
                    held &= ~self.backlog.unwritten[rows]
                self.drop(tier, rows[held])
        if name == "disk":
            found |= self.backlog.unwritten[rows]
            self.backlog.settle(rows)
        return rows[found]

    def clear(self, name: bytes) -> int:
        """Remove a namespace, or all of a model's, by id, from every tier. Return the tokens removed."""
        owners = [owner for owner in self.owners.by_id.values() if name in owner.names]
        rows = np.flatnonzero(np.isin(self.index.namespace, [owner.number for owner in owners]))
        tokens = self.tokens(rows)
        self.evict(rows, None)
        for owner in owners:
            self.owners.retire(owner)
        return tokens

    def expire(self, rows: Rows) -> None:
        """Drop the copies that are past their time. One under a lease stays while the block is live elsewhere."""
        now = self.now()
        for tier in self._tiers():
            dead = rows[tier.holds(rows) & ~self._live(tier, rows, now)]
            if len(dead):
                dead = dead[~self._leased(tier, dead) | (self.sources(dead) == MISS)]
                tier.expired_blocks += int(np.count_nonzero(~tier.fresh(dead, now)))
                self.drop(tier, dead)

    def sweep(self, limit: int) -> None:
        """Expire the next rows in turn. Lookups do not rely on this: it only frees the room."""
        start = self._sweep if self._sweep < self.index.size else 0
        self._sweep = min(start + limit, self.index.size)
        self.expire(np.flatnonzero(self.index.namespace[start : self._sweep]) + start)

    def drop(self, tier: Tier, rows: Rows) -> None:
        """Remove rows that the tier holds, at once. Leases on them are no longer intact."""
        if not len(rows):
            return
        if tier is self.dram:
            for pool in self.hbm.values():
                self.drop(pool, rows[pool.holds(rows)])
            self.backlog.settle(rows)
        if tier is self.disk:
            self.backlog.delete(rows)
        else:
            tier.space.give(tier.where[rows], self.sizes(tier, rows))
        self._tally(tier, rows, -1)
        tier.heap.remove(rows)
        tier.leases[rows] = 0
        tier.version[rows] += 1
        self.index.remove(rows[~self.dram.holds(rows) & ~self.disk.holds(rows)])

    def _evict_for_room(self, tier: Tier, rows: Rows) -> None:
        tier.evicted_blocks += len(rows)
        if tier is self.dram:
            self.not_written(rows)
        self.drop(tier, rows)

    def _victims(self, tier: Tier, size: int, spare: NDArray[np.int64] | None = None) -> Rows:
        """The first unleased rows that free `size` bytes, to the end of a unit, or all there are.

        Rows whose time of last use is in `spare` are passed over.
        """
        if size <= 0:
            return NO_ROWS
        limit = size * tier.heap.count // max(1, tier.used_bytes) + tier.unit(BLOCK_TOKENS) + 1
        while True:
            rows = tier.heap.lowest(limit)
            rows = rows[~self._leased(tier, rows)]
            if spare is not None:
                rows = rows[~np.isin(self.index.used[rows], spare)]
            count = int(np.searchsorted(np.cumsum(self.sizes(tier, rows)), size)) + 1
            count = self._end_of_unit(tier, rows, count)
            if count < len(rows) or limit >= tier.heap.count:
                return rows[:count]
            limit *= 4

    def _end_of_unit(self, tier: Tier, rows: Rows, count: int) -> int:
        """Extend the first `count` victims over the rest of the last one's unit, as far as it was used together."""
        depth, rank = self.index.depth, tier.heap.rank
        while 0 < count < len(rows):
            last, parent = rows[count - 1], rows[count]
            unit = tier.unit(int(self.owners.block_tokens[self.index.namespace[last]]))
            if not depth[last] % unit or rank[parent] != rank[last] or depth[parent] + 1 != depth[last]:
                break
            count += 1
        return count

    def _leased(self, tier: Tier, rows: Rows) -> Mask:
        leased = tier.leases[rows] > 0
        for pool in self.hbm.values() if tier is self.dram else ():
            leased |= pool.leases[rows] > 0
        return leased

    # Measuring

    def _tiers(self) -> list[Tier]:
        return [*self.hbm.values(), self.dram, self.disk]

    def sizes(self, tier: Tier, rows: Rows) -> NDArray[np.int64]:
        return tier.where[rows] if tier is self.disk else self.owners.block_bytes[self.index.namespace[rows]]

    def tokens(self, rows: Rows) -> int:
        return int(self.owners.block_tokens[self.index.namespace[rows]].sum())

    def _tally(self, tier: Tier, rows: Rows, sign: int) -> None:
        tier.used_bytes += sign * int(self.sizes(tier, rows).sum())
        tier.kv_bytes += sign * int(self.sizes(self.dram, rows).sum())
        tier.tokens += sign * self.tokens(rows)
