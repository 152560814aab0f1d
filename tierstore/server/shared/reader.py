"""Finds blocks in the shared tier, and promotes them to DRAM."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from tierstore.core.holdings import MISS
from tierstore.core.index import ABSENT, leading
from tierstore.core.ledger import CARRIED
from tierstore.core.prompt import Prompt
from tierstore.core.tier import Lease
from tierstore.server.fetcher import Fetched, fetch
from tierstore.server.requests import Prefix
from tierstore.server.shared.clears import Clears
from tierstore.server.state import State
from tierstore.tiers.shared import MAX_BLOCK_BYTES, Place, SharedError, Valkey

_THREADS = 8
_FIRST_ASK, _MOST_ASKED = 4, 512  # Most prompts miss at once, and then one short question is enough.


class Reader:
    """Only its own threads wait for Valkey, so that a call can give up on them. They are not the disk's."""

    def __init__(self, state: State, valkey: Valkey, clears: Clears) -> None:
        self._state, self._ledger, self._valkey, self._clears = state, state.ledger, valkey, clears
        self._finders = ThreadPoolExecutor(_THREADS, "tierstore-shared-find")
        self._readers = ThreadPoolExecutor(_THREADS, "tierstore-shared-read")
        self.skipped = 0  # Calls that would have asked, had it been reachable

    def reach(self, prefix: Prefix) -> int:
        """The end of the run of blocks that are here or in the shared tier, if that is past the local run; else 0."""
        with self._state.lock:
            prompt = prefix.prompt(self._ledger)
            rows = self._ledger.rows(prompt, prefix.start, self._ledger.usable(prompt, len(prefix.keys)))
            missing = prefix.start + np.flatnonzero(self._ledger.sources(rows) == MISS)
            if not len(missing) or prefix.namespace.block_bytes > MAX_BLOCK_BYTES:
                return 0
            if not (generation := self._clears.generation(prompt.owner)):
                self.skipped += 1
                return 0
        found, step, deadline = 0, _FIRST_ASK, time.monotonic() + self._state.config.shared.timeout
        while found < len(missing):
            commands = [("EXISTS", Place(generation, bytes(key)).name) for key in prefix.keys[missing[found:][:step]]]
            asking = self._finders.submit(self._valkey.run, commands)
            try:
                count = leading(np.array(asking.result(self._state.config.shared.timeout)) == 1)
            except (SharedError, TimeoutError) as error:
                asking.cancel()
                if isinstance(error, TimeoutError):
                    self._valkey.failed("it did not answer within shared.timeout")
                return 0
            found, step = found + count, min(8 * step, _MOST_ASKED)
            if count < len(commands) or (found < len(missing) and time.monotonic() > deadline):
                return int(missing[found]) if found else 0
        return prefix.start + len(rows)

    def submit(self, prompt: Prompt, first: int, count: int) -> Future[Fetched]:
        return self._readers.submit(self._fetch, prompt, first, count)

    def _fetch(self, prompt: Prompt, first: int, count: int) -> Fetched:
        """As `fetch`, after reading the blocks that are in no local tier."""
        state, ledger, namespace = self._state, self._ledger, prompt.owner.namespace
        with state.change():
            generation = None if prompt.owner.retired else self._clears.generation(prompt.owner)
            ledger.expire(ledger.rows(prompt, first, first + count))
            rows = ledger.rows(prompt, first, first + count)
            wanted = first + np.flatnonzero(rows == ABSENT) if generation else rows[:0]
            holds = ledger.hold(rows)
            places = ledger.reserve(ledger.dram, len(wanted), namespace.block_bytes, namespace.tenant)
            extents = [ledger.dram.space.extents(place, namespace.block_bytes) for place in places[:, None]]
        terms: list[tuple[int, float]] = []
        try:
            with suppress(SharedError):
                if generation and len(places):
                    self._read(
                        [Place(generation, bytes(key)) for key in prompt.keys[wanted[: len(places)]]], extents, terms
                    )
        finally:
            with state.change():
                ledger.dram.space.give(places[len(terms) :], namespace.block_bytes)
                new = ledger.commit(prompt, wanted[: len(terms)], places[: len(terms)], np.array(terms, CARRIED))
                holds.append(Lease(ledger.dram, new))
        fetched = fetch(state, prompt, first, count)
        with state.change():
            for hold in holds:
                hold.release()
        fetched.no_room |= len(terms) == len(places) < len(wanted)
        return fetched

    def _read(self, places: list[Place], extents: list[np.ndarray], terms: list[tuple[int, float]]) -> None:
        """Decode records into the arena and note their terms, up to the first that is missing, bad or too old."""
        state = self._state
        max_age = min(state.config.shared.max_age, self._ledger.terms.max_age)
        values = self._valkey.run([("GET", place.name) for place in places])
        for place, parts, value in zip(places, extents, values, strict=True):
            if value is None:
                return
            try:
                with state.arena.filling(parts) as block:
                    born, ttl = place.unpack(value, block)
            except ValueError:
                with state.lock:
                    self._ledger.counters.corrupt_blocks += 1
                    state.warn("a shared record failed its checksum, and is a miss: see corrupt_blocks")
                born, ttl = -1, 0
            with state.lock:
                now = self._ledger.now()
            if born < 0 or born < now - max_age * 1e6:
                self._valkey.run([("UNLINK", place.name)])
                return
            terms.append((min(born, now), ttl))

    def close(self) -> None:
        self._finders.shutdown(wait=False, cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
