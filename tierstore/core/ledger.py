"""The state machine of the store: events in, decisions out."""

import numpy as np
from numpy.typing import NDArray

from tierstore.control import NO_CONTROL, Control
from tierstore.core.holdings import Holdings, Sources
from tierstore.core.index import ABSENT, NO_ROWS, Keys, Mask, Rows, grown, leading
from tierstore.core.misses import Miss
from tierstore.core.owners import MAX_NAMESPACES, MAX_TENANT_NAMESPACES, Owner
from tierstore.core.policies import MAX_USES
from tierstore.core.prompt import Prompt
from tierstore.core.space import Places
from tierstore.core.tier import Lease, Rules, Tier
from tierstore.core.victims import trade, victims, weigh
from tierstore.keys import TIERS, Namespace

CARRIED = np.dtype([("born", np.int64), ("ttl", np.float32)])  # A ttl of 0 is none.


class Ledger(Holdings):
    """Uses the holdings and adds to them, under the same lock."""

    # Naming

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

    def commit(self, prompt: Prompt, blocks: Rows, places: Places, carried: NDArray[np.void] | None = None) -> Rows:
        """Add blocks, given by their positions in the prompt, that have been copied to DRAM. Return the new rows.

        Blocks from another host keep the terms in `carried`, and do not count as stored.
        """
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
        if carried is None:
            self.counters.stored_tokens += len(rows) * owner.namespace.block_tokens
            self.counters.stored_bytes += len(rows) * owner.namespace.block_bytes
        else:
            self._carry(prompt.control, rows, carried[new])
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
        return rows

    def _carry(self, control: Control, rows: Rows, carried: NDArray[np.void]) -> None:
        index, own = self.index, carried["ttl"] > 0
        index.born[rows] = carried["born"]
        if own.any():
            asked = index.ttl[rows[own]] if control.ttl or control.breakpoints else 0
            index.ttl[rows[own]] = np.maximum(asked, np.minimum(carried["ttl"][own], self.terms.max_ttl))
            index.has_terms = True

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
