"""One store: reserves room for the blocks that are missing, batch by batch, and commits them."""

from collections.abc import Callable

import numpy as np

from tierstore.core.index import ABSENT, NO_ROWS, leading
from tierstore.core.prompt import Prompt
from tierstore.core.space import Places
from tierstore.server.requests import Prefix
from tierstore.server.state import State
from tierstore.server.transfer import ROOM_SECONDS, Batch
from tierstore.wire import tierstore_pb2 as pb

_STAGING_BYTES = 64 << 20


class Storing:
    """The store holds every block of its prompt until it ends, so that its tail cannot push out its head."""

    def __init__(
        self,
        state: State,
        prefix: Prefix,
        wait_seconds: float | None,
        batch_bytes: int,
        advanced: Callable[[Prompt, int, bool], None],
    ) -> None:
        """Without `wait_seconds` the store never waits, and keeps only what DRAM has room for.

        `advanced` is told the block that the store has reached, and whether it has ended there.
        """
        namespace, start = prefix.namespace, prefix.start
        self._state, self._wait_seconds, self._size = state, wait_seconds, namespace.block_bytes
        self.blocks, self._advanced, self._written = len(prefix.keys), advanced, NO_ROWS
        self._batch = max(1, batch_bytes // self._size)
        with state.change() as ledger:
            self._fit = ledger.room(ledger.dram, namespace.tenant) // self._size
            length = prefix.control.blocks_to_store(self.blocks, namespace.block_tokens)
            length = ledger.usable(prefix.prompt(ledger), length)
            if not (ledger.has_disk and wait_seconds and self._fit):
                length = min(length, self._fit + start * ledger.has_disk)
            self._end = ledger.storable(length, namespace.block_tokens)
            self._prompt = prefix.prompt(ledger, create=self._end > 0)
            ledger.use(self._prompt, length, storing=True, start=start)
            self._holds = ledger.hold(ledger.rows(self._prompt, 0, length))
            if wait_seconds is None:
                self._end = ledger.offer(self._prompt, start, self._end)
        self._at = start
        self._limit = start + self._fit if wait_seconds is None else self._fit  # Blocks from here on wait for the disk
        self._places = NO_ROWS

    def next(self) -> Batch | pb.Result:
        with self._state.change() as ledger:
            if len(self._places):
                blocks = np.arange(self._at, self._at + len(self._places))
                new = ledger.commit(self._prompt, blocks, self._swap_places(NO_ROWS))
                self._written = np.concatenate([self._written, ledger.index.depth[new]])
                self._holds += ledger.hold(ledger.rows(self._prompt, self._at, self._at + len(blocks)))
                self._at += len(blocks)
            reached = min(self._at, self._prompt.length)
            if self._reserve():
                self._advanced(self._prompt, reached, False)
                return Batch(self._at, len(self._places), ledger.dram.space.extents(self._places, self._size))
            self.close()
            held, block_tokens = len(ledger.match(self._prompt)), self._prompt.owner.namespace.block_tokens
            self._advanced(self._prompt, min(self._at, self._prompt.length), True)
        return pb.Result(tokens=held * block_tokens, written_tokens=int((self._written < held).sum()) * block_tokens)

    def _swap_places(self, places: Places) -> Places:
        """Room that is reserved counts against the tenant's quota."""
        old, self._places = self._places, places
        reserved, tenant = self._state.ledger.dram.reserved_bytes, self._prompt.owner.namespace.tenant
        reserved[tenant] += (len(places) - len(old)) * self._size
        if not reserved[tenant]:
            del reserved[tenant]
        return old

    def _reserve(self) -> bool:
        ledger, count = self._state.ledger, 0
        while not count:
            if self._at >= self._end or self._prompt.owner.retired:
                return False
            rows = ledger.rows(self._prompt, self._at, min(self._end, self._at + self._batch))
            held = leading(rows != ABSENT)
            self._at += held
            count = leading(rows[held:] == ABSENT)
        if self._at >= self._limit and not self._wait_for_disk():
            return False

        def reserved() -> bool:
            if not len(self._places):
                most, tenant = min(count, self._limit - self._at), self._prompt.owner.namespace.tenant
                self._swap_places(ledger.reserve(ledger.dram, most, self._size, tenant))
            return len(self._places) > 0

        return reserved() or self._state.wait(reserved, min(ROOM_SECONDS, self._wait_seconds or 0))

    def _wait_for_disk(self) -> bool:
        """Let a prompt larger than DRAM go on as its head reaches the disk. False if the disk takes no more.

        The blocks that are not on disk never fill DRAM, because a load needs room there for those that are.
        """
        ledger = self._state.ledger
        lead = max(1, self._fit - max(1, min(self._fit // 4, _STAGING_BYTES // self._size)))
        while self._wait_seconds and ledger.has_disk:
            rows = ledger.rows(self._prompt, 0, self._at)
            behind = np.flatnonzero(~ledger.disk.holds(rows) & (rows != ABSENT))
            if len(behind) < lead:
                self._release_holds()
                self._holds = ledger.hold(rows)
                self._limit = self._at + lead - len(behind)
                return True
            oldest = rows[behind[0]]
            if not ledger.backlog.unwritten[oldest]:
                break
            if not self._state.wait(lambda row=oldest: not ledger.backlog.unwritten[row], self._wait_seconds):  # type: ignore[misc]
                break
        return False

    def _release_holds(self) -> None:
        for hold in self._holds:
            hold.release()

    def close(self) -> None:
        with self._state.change() as ledger:
            ledger.dram.space.give(self._swap_places(NO_ROWS), self._size)
            self._release_holds()
