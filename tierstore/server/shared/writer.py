"""Write-behind to the shared tier. Each use of a block restarts its ttl there, and writes it if it is missing."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from tierstore.core.index import ABSENT, Keys, grown
from tierstore.core.owners import Owner
from tierstore.core.prompt import Prompt
from tierstore.core.tier import Lease
from tierstore.keys import ITEM_BYTES
from tierstore.server.shared.clears import Clears
from tierstore.server.state import State
from tierstore.tiers.shared import MAX_BLOCK_BYTES, Command, Place, SharedError, Valkey

log = logging.getLogger("tierstore")

_MOST_QUEUED = 1 << 18  # Blocks
_BATCH_BLOCKS = 256
_BATCH_BYTES = 8 << 20
_REFRESH_SECONDS = 60.0  # A block's ttl is restarted at most this often, or 16 times in one ttl
_NEVER_MS = 1 << 42  # Every record has an expiry, so that `volatile-lru` evicts records and nothing else.


@dataclass
class _Job:
    blocks: int
    run: Callable[[], None]


class Writer:
    """One thread runs jobs in order. The state's lock guards the queue, the counts and `_offered`."""

    def __init__(self, state: State, valkey: Valkey, clears: Clears) -> None:
        self._state, self._ledger, self._valkey, self._clears = state, state.ledger, valkey, clears
        self._jobs: deque[_Job] = deque()
        self._work = threading.Condition(state.lock)
        self._offered = np.zeros(1, np.int64)  # By row: when it was last queued. Before the row's `born`, never.
        self.unwritten_blocks = self.dropped_tokens = self.written_bytes = self.flushes_done = 0
        self._thread = threading.Thread(target=self._run, name="tierstore-shared-write", daemon=True)
        self._thread.start()

    def offer(self, prompt: Prompt, end: int) -> None:
        """With the lock held: a call has used the prompt up to this block."""
        index, namespace = self._ledger.index, prompt.owner.namespace
        if prompt.owner.retired or namespace.block_bytes > MAX_BLOCK_BYTES:
            return
        rows = self._ledger.rows(prompt, 0, end)
        if index.size > len(self._offered):
            self._offered = grown(self._offered, index.size)
        ttls = np.where(index.ttl[rows] > 0, index.ttl[rows], self._state.config.shared.ttl).astype(np.float64)
        recently = prompt.time - np.minimum(ttls / 16, _REFRESH_SECONDS) * 1e6
        due = (self._offered[rows] < np.maximum(index.born[rows], recently)) | (rows == ABSENT)
        due |= bool(prompt.control.ttl or prompt.control.breakpoints)
        keys = prompt.keys[:end][due]
        if self.unwritten_blocks + len(keys) > _MOST_QUEUED:
            self.dropped_tokens += len(keys) * namespace.block_tokens
            return
        self._offered[rows[due]] = prompt.time
        for first in range(0, len(keys), _BATCH_BLOCKS):
            some = keys[first : first + _BATCH_BLOCKS]
            self._queue(_Job(len(some), partial(self._send, prompt.owner, some)))

    def delete(self, owner: Owner, keys: Keys, seconds: float) -> int:
        """With the lock held: remove records, after the writes that are queued, and return how many there were."""
        counts: list[int] = []

        def run() -> None:
            with self._state.lock:
                generation = self._clears.generation(owner)
            count = 0
            with suppress(SharedError):
                for some in np.split(keys, range(_BATCH_BLOCKS, len(keys), _BATCH_BLOCKS)) if generation else ():
                    count += sum(self._valkey.run([("UNLINK", Place(generation or b"", bytes(k)).name) for k in some]))
            counts.append(count)

        self._forget(owner, keys)
        self._queue(_Job(0, run))
        return counts[0] if self._state.wait(lambda: counts, seconds) else 0

    def flush(self, ticket: int) -> None:
        """With the lock held: `flushes_done` reaches the ticket when all that is queued now has been tried."""
        self._queue(_Job(0, partial(setattr, self, "flushes_done", ticket)))

    def _queue(self, job: _Job) -> None:
        self._jobs.append(job)
        self.unwritten_blocks += job.blocks
        self._work.notify()

    def _forget(self, owner: Owner, keys: Keys) -> None:
        """Have the next use offer these blocks again."""
        rows = self._ledger.index.find(owner.number, keys)
        self._offered[rows[rows < len(self._offered)]] = 0

    def _run(self) -> None:
        while True:
            with self._state.lock:
                self._work.wait_for(lambda: self._jobs or self._state.closing)
                if self._state.closing:
                    return
                job = self._jobs.popleft()
            try:
                job.run()
            except Exception:  # Flushes wait for this thread.
                log.exception("a write to the shared tier failed")
            with self._state.change():
                self.unwritten_blocks -= job.blocks

    def _send(self, owner: Owner, keys: Keys) -> None:
        unsent = np.ones(len(keys), np.bool_)
        with self._state.lock:
            generation, lives = self._clears.generation(owner), self._lives(owner, keys)
        with suppress(SharedError):
            if generation and not owner.retired:
                places, commands = [Place(generation, bytes(key)) for key in keys], list[Command]()
                for place, life in zip(places, lives, strict=True):
                    commands += [("PEXPIRE", place.name, max(1, life), "GT"), ("EXISTS", place.name)]
                unsent = (np.array(self._valkey.run(commands)[1::2]) == 0) & (np.array(lives) > 0)
                missing, step = np.flatnonzero(unsent), max(1, _BATCH_BYTES // owner.namespace.block_bytes)
                for some in np.split(missing, range(step, len(missing), step)):
                    unsent[some] = ~self._write(owner, keys[some], [(places[i], lives[i]) for i in some])
        with self._state.lock:
            if not owner.retired:
                self._forget(owner, keys[unsent])
                self.dropped_tokens += int(unsent.sum()) * owner.namespace.block_tokens

    def _lives(self, owner: Owner, keys: Keys) -> list[int]:
        """Milliseconds from now until each block expires. One that is not here is of unknown age."""
        index, now, rules = self._ledger.index, self._ledger.now(), self._state.config.shared
        rows, max_age = index.find(owner.number, keys), min(rules.max_age, self._ledger.terms.max_age)
        idle = np.where(rows == ABSENT, 0, now - index.used[rows]) / 1e6
        ttls = np.where(index.ttl[rows] > 0, index.ttl[rows], rules.ttl)
        lives = np.minimum(ttls - idle, max_age - (now - index.born[rows]) / 1e6)
        return np.clip(lives * 1e3, 0, _NEVER_MS).astype(np.int64).tolist()

    def _write(self, owner: Owner, keys: Keys, targets: list[tuple[Place, int]]) -> np.ndarray:
        """Write the blocks that DRAM holds, and say which Valkey has now."""
        state, ledger, namespace = self._state, self._ledger, owner.namespace
        with state.lock:
            rows = ledger.index.find(owner.number, keys)
            held = np.flatnonzero(ledger.dram.holds(rows))
            lease = Lease(ledger.dram, rows[held])
            blocks = state.disk_blocks(lease.rows, ledger.dram.where[lease.rows])
            terms = zip(ledger.index.born[lease.rows].tolist(), ledger.index.ttl[lease.rows].tolist(), strict=True)
        try:
            values = [
                targets[i][0].pack(state.arena.joined(block.extents), ITEM_BYTES[namespace.dtype], *own)
                for i, block, own in zip(held, blocks, terms, strict=True)
            ]
        finally:
            with state.change():
                intact = lease.intact()  # A block that left its place may be torn, and must not get a good checksum.
                lease.release()
        sets = {i: value for i, value, whole in zip(held.tolist(), values, intact, strict=True) if whole}
        commands = [("SET", targets[i][0].name, value, "PX", targets[i][1], "NX") for i, value in sets.items()]
        done = np.zeros(len(keys), np.bool_)
        for i, reply in zip(sets, self._valkey.run(commands) if commands else (), strict=True):
            done[i] = not isinstance(reply, Exception)
            self.written_bytes += namespace.block_bytes * (reply is True)
            if not done[i]:
                state.warn("Valkey is full and evicts nothing: set its maxmemory-policy to volatile-lru")
        return done

    def close(self) -> None:
        with self._state.lock:
            self._work.notify()
        self._thread.join(5)
