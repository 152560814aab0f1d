"""The state machine of the store: events in, decisions out."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from tierstore.control import NO_CONTROL, Control
from tierstore.core.behind import WriteBehind
from tierstore.core.history import History
from tierstore.core.index import ABSENT, NO_ROWS, Index, Keys, Mask, Rows, grown, leading
from tierstore.core.misses import Counters, Gone, Miss
from tierstore.core.owners import MAX_NAMESPACES, MAX_TENANT_NAMESPACES, Owner, Owners
from tierstore.core.policies import MAX_USES
from tierstore.core.prompt import Prompt
from tierstore.core.space import Places
from tierstore.core.terms import Terms
from tierstore.core.tier import CAUSES, Lease, Rules, Tier
from tierstore.core.victims import trade, victims, weigh
from tierstore.keys import TIERS, Namespace

HBM, DRAM, DISK, SHARED, MISS = range(5)

Sources = NDArray[np.int8]  # For each block, the fastest tier with a live copy, or MISS


class Ledger:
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

    def prompt(
        self, namespace: Namespace, keys: Keys, control: Control = NO_CONTROL, tokens: int = 0, *, create: bool = False
    ) -> Prompt:
        owner = self.owners.by_id.get(namespace.id)
        if owner is None and create:
            owner = self._add_owner(namespace)
        return Prompt(owner or Owner(namespace, 0, 0, retired=True), keys, self.now(), control, tokens)

    def _add_owner(self, namespace: Namespace) -> Owner:
        owners = self.owners
        if (
            namespace.tenant in self.terms.quotas
            and len(own := owners.numbers(namespace.tenant)) >= MAX_TENANT_NAMESPACES
        ):
            self._retire_idlest(own)
        elif len(owners.by_number) >= MAX_NAMESPACES:
            self._retire_idlest(list(owners.by_number))
        owner = owners.add(Owner(namespace, owners.last_number + 1, self.now()))
        self._grow()
        return owner

    def _retire_idlest(self, numbers: list[int]) -> None:
        """Make room for more namespaces. It reads every row, so it makes room for many."""
        used = np.zeros(len(self.owners.block_bytes), np.int64)
        np.maximum.at(used, self.index.namespace, self.index.used)
        owners = [self.owners.by_number[number] for number in numbers]
        owners.sort(key=lambda owner: (len(owner.pinned) > 0, max(used[owner.number], owner.epoch)))
        self.has_forgotten = True
        self._retire(owners[: len(owners) // 64 + 1], "room")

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

    # Using

    def use(self, prompt: Prompt, length: int, *, storing: bool = False, start: int = 0) -> None:
        """Count a use of the prompt's first blocks: those that are held, and those that it will add from `start`."""
        prompt.length = length
        index, block_tokens = self.index, prompt.owner.namespace.block_tokens
        rows = self.rows(prompt, 0, length)
        if self.expire(rows):  # First, or the use would revive them
            rows = self.rows(prompt, 0, length)
        held = rows[rows != ABSENT]
        index.used[held] = prompt.time
        index.uses[held] = np.minimum(index.uses[held] + 1, MAX_USES)
        blocks = np.flatnonzero(rows)
        self._lengthen(prompt, blocks, held, storing=storing)
        if (shallow := index.depth[held] < blocks).any():  # They were stored without the keys before them.
            moved = [(tier.heap, held[shallow & tier.holds(held)]) for tier in self._tiers()]
            for heap, some in moved:
                heap.remove(some)
            index.depth[held[shallow]] = blocks[shallow]
            for heap, some in moved:
                heap.put(some, heap.rank[some])
        self._observe(prompt, rows, start, storing=storing)
        for tier in self._tiers():
            holds = tier.holds(rows)
            if not tier.policy.follows_use:
                missing = np.flatnonzero(~holds[: tier.admits(length, block_tokens)])
                holds[missing[-1] if len(missing) else 0 :] = False
            tier.rank(rows[holds])
        self._passing[rows[: self.dram.admits(length, block_tokens)]] = False
        if self.has_disk:
            self._behind.want(rows[: self.disk.admits(length, block_tokens)], prompt)
            self.backlog.touch(held[self.disk.holds(held)])

    def _observe(self, prompt: Prompt, rows: Rows, start: int, *, storing: bool) -> None:
        """Learn from a use, and let its threads claim its rows."""
        owner, keys, learners = prompt.owner, prompt.keys, [tier for tier in self._tiers() if tier.claims]
        if not owner.retired and len(keys) and (learners or self._behind.allowance):
            known, whole = max(start, leading(rows != ABSENT)), prompt.tokens > 0
            prompt.threads = self._history.observe(
                owner.number, keys, prompt.time / 1e6, known, storing=storing, whole=whole
            )
        for tier in learners:
            for thread in prompt.threads:
                tier.claim(prompt, thread, rows[: thread.length], self._last_time)

    def offer(self, prompt: Prompt, start: int, end: int) -> int:
        """How far a store that no one waits for should go, after its `use`.

        Where DRAM is the last tier and is full, the adaptive policy declines what is worse than all that it holds.
        """
        dram, size = self.dram, prompt.owner.namespace.block_bytes
        if self.has_disk or not dram.claims or not prompt.threads:
            return end
        absent = self.rows(prompt, 0, end) == ABSENT
        count = int(np.count_nonzero(absent[start:]))
        if count * size <= dram.space.free:
            return end
        return min(end, start if absent[:start].any() else weigh(dram, prompt.threads, count, size))

    def _lengthen(self, prompt: Prompt, blocks: Rows, rows: Rows, *, storing: bool, new: bool = False) -> None:
        """Give rows the ttl that a call asks for, unless they have a longer one: other requests may count on that."""
        index, default = self.index, self.last.rules.ttl
        if not (index.has_terms or self.terms.ttl or prompt.control.ttl or prompt.control.breakpoints):
            return
        index.has_terms = True
        asked = self.terms.ttls(prompt.control, blocks, prompt.owner.namespace.block_tokens, storing=storing)
        wanted = np.where(asked > 0, asked, default if storing else 0)
        longer = new | (wanted > np.where(index.ttl[rows] > 0, index.ttl[rows], default))
        index.ttl[rows[longer]] = asked[longer]

    def pin(self, owner: Owner, prefixes: list[tuple[Keys, int]]) -> None:
        """Keep these of an owner's blocks in the last tier, each until its time, and no others."""
        index, self.index.has_terms = self.index, True
        before = owner.pinned[index.namespace[owner.pinned] == owner.number]
        index.kept_until[before], found = 0, [NO_ROWS]
        for keys, until in sorted(prefixes, key=lambda prefix: prefix[1]):
            rows = index.find(owner.number, keys)
            found.append(rows[rows != ABSENT])
            index.kept_until[found[-1]] = until
            self._behind.want(found[-1])
        owner.pinned = np.unique(np.concatenate(found))
        changed = np.union1d(before, owner.pinned)
        self.last.rank(changed[self.last.holds(changed)])
        self.backlog.touch(changed[self.disk.holds(changed)])

    def count(self, prompt: Prompt, sources: Sources, end: int, miss: Miss | None) -> None:
        """Record a call that was served the blocks in `sources`, and lacked those from `end` on if there is a miss."""
        owner, counters, namespace = prompt.owner, self.counters, prompt.owner.namespace
        counters.requests += prompt.tokens > 0
        counters.hit_tokens += len(sources) * namespace.block_tokens
        owner.hit_tokens += len(sources) * namespace.block_tokens
        for name, blocks in zip(TIERS, np.bincount(sources, minlength=len(TIERS)).tolist(), strict=True):
            self.tier_hit_tokens[name] += blocks * namespace.block_tokens
            self.tier_hit_bytes[name] += blocks * namespace.block_bytes
        if miss:
            missed = (len(prompt.keys) - end) * namespace.block_tokens
            counters.count_miss(miss, missed, self.terms.ttl or self.last.rules.ttl)
            owner.miss_tokens += missed

    def hold(self, rows: Rows) -> list[Lease]:
        """Keep blocks in the store, each by its slowest copy, which leaves the most room in DRAM."""
        on_disk = self.disk.holds(rows)
        return [Lease(self.disk, rows[on_disk]), Lease(self.dram, rows[~on_disk & self.dram.holds(rows)])]

    # Adding

    def add_gpu(self, gpu: str, capacity: int, rules: Rules) -> None:
        pool = self.hbm[gpu] = Tier("hbm", capacity, rules, self.index, self.owners, self._history.hazard)
        pool.follow(rules, self.terms.max_age)
        self.dram.above.append(pool)

    def room(self, tier: Tier, tenant: str) -> int:
        """The most bytes that a tenant may have in a tier."""
        return min(tier.capacity, self.terms.quotas.get(tenant, {}).get(tier.name, tier.capacity))

    def reserve(self, tier: Tier, count: int, size: int, tenant: str = "") -> Places:
        """Room in an arena for as many of `count` blocks as can have it. Commit it, or give it back to `tier.space`."""
        room = self.room(tier, tenant)
        count, places = 0 if self.frozen else min(count, room // size), NO_ROWS
        if room < tier.capacity:
            self._evict(tier, victims(tier, tier.tenant_bytes(tenant) + count * size - room, tenant), "quota")
            count = min(count, max(0, room - tier.tenant_bytes(tenant)) // size)
            if not count and tier is self.dram and self.writing:
                self.writing.release()
                self.writing = None
        while len(places) < count:
            missing = (count - len(places)) * size
            if tier.space.free >= missing:
                places = np.concatenate([places, tier.space.take(count - len(places), size)])
                if len(places) == count:
                    break
                missing = tier.space.free + (count - len(places)) * size  # What is free is in crumbs.
            if len(lowest := victims(tier, missing - tier.space.free)):
                self._evict(tier, lowest, "room")
            elif tier is self.dram and self.writing:
                self.writing.release()  # A slow disk must not hold up an engine.
                self.writing = None
            else:
                return np.concatenate([places, tier.space.take(count - len(places), size)])
        return places

    def commit(self, prompt: Prompt, blocks: Rows, places: Places) -> Rows:
        """Add blocks, given by their positions in the prompt, that have been copied to DRAM. Return the new rows."""
        owner, index = prompt.owner, self.index
        new = np.zeros(len(blocks), np.bool_)
        if not owner.retired:
            if (found := index.find(owner.number, prompt.keys[blocks])).any() and self.expire(found):
                found = index.find(owner.number, prompt.keys[blocks])
            new = found == ABSENT
        self.dram.space.give(places[~new], owner.namespace.block_bytes)
        blocks, places = blocks[new], places[new]
        rows = index.add(owner.number, prompt.keys[blocks])
        self._grow()
        index.depth[rows], index.born[rows], index.used[rows], index.uses[rows] = blocks, prompt.time, prompt.time, 1
        self._behind.wanted[rows] = self._behind.dropped[rows] = False
        self._lengthen(prompt, blocks, rows, storing=True, new=True)
        parents = index.find(owner.number, prompt.keys[blocks[blocks > 0] - 1])
        index.continued[parents] = parents != ABSENT
        for tier in self._tiers():
            if tier.claims:
                tier.claims.add(prompt.threads, blocks, rows)
        if (claims := self.dram.claims) and len(rows) and prompt.threads:
            thread, end = prompt.threads[-1], int(blocks[-1]) + 1
            if claims.length(thread) < end:  # It was cut to make this room. Unwritten blocks must not go first.
                self.dram.claim(prompt, thread, path := self.rows(prompt, 0, end), self.now())
                self.dram.rank(path[self.dram.holds(path)])
        self.promote(self.dram, prompt, blocks, rows, places)
        self._behind.want(rows[blocks < self.disk.admits(prompt.length, owner.namespace.block_tokens)], prompt)
        self.counters.stored_tokens += len(rows) * owner.namespace.block_tokens
        self.counters.stored_bytes += len(rows) * owner.namespace.block_bytes
        return rows

    def promote(self, tier: Tier, prompt: Prompt, blocks: Rows, rows: Rows, places: Places) -> None:
        """Add copies of rows to an arena, unless it got them in the meantime."""
        namespace, new = prompt.owner.namespace, ~tier.holds(rows)
        tier.space.give(places[~new], namespace.block_bytes)
        tier.admit(rows[new], places[new])
        if tier is self.dram:
            self._passing[rows[new]] = blocks[new] >= tier.admits(prompt.length, namespace.block_tokens)

    def restore(self, rows: Rows, entries: NDArray[np.void]) -> None:
        """Take in the disk's catalog, before any other event. Then pin, and `trim`."""
        index, step = self.index, 1 << 13
        index.restore(rows, entries["namespace"], entries["key"])
        self._grow()
        for start in range(0, len(rows), step):  # Each part stays in the cache for all of its columns.
            some, part = rows[start : start + step], entries[start : start + step]
            for column in ("depth", "born", "used", "uses", "continued"):
                getattr(index, column)[some] = part[column]
            if part["ttl"].any():
                index.ttl[some], index.has_terms = np.minimum(part["ttl"], self.terms.max_ttl), True
            self.disk.admit(some, part["size"])
        self.disk.admitted_bytes, self._behind.wanted[rows] = 0, True

    def _grow(self) -> None:
        size = self.index.size
        if size > len(self._passing):
            self._passing = grown(self._passing, size)
            self._behind.grow(size)
        for tier in (*self.hbm.values(), self.dram, self.disk):
            tier.grow(size)

    # Writing behind

    def room_on_disk(self, rows: Rows, sizes: NDArray[np.int64]) -> Mask:
        """Evict to fit records, within each tenant's quota and then the capacity, and say which fit."""
        disk, fits = self.disk, np.ones(len(rows), np.bool_)
        numbers = self.index.namespace[rows]
        tenants = {self.owners.by_number[number].namespace.tenant for number in set(numbers.tolist())}
        for tenant in tenants & self.terms.quotas.keys():
            if (room := self.room(disk, tenant)) < disk.capacity:
                own = np.isin(numbers, self.owners.numbers(tenant))
                fits[own], lowest = trade(disk, rows[own], sizes[own], room - disk.tenant_bytes(tenant), tenant)
                self._evict(disk, lowest, "quota")
        within = np.flatnonzero(fits)
        fits[within], lowest = trade(disk, rows[within], sizes[within], disk.capacity - disk.used_bytes)
        self._evict(disk, lowest, "room")
        return fits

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
