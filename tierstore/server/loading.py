"""One load: leases a prefix batch by batch, in order, while the disk and the shared tier read ahead."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future

import numpy as np

from tierstore.core.holdings import DISK, HBM, SHARED, Sources
from tierstore.core.index import leading
from tierstore.core.prompt import Prompt
from tierstore.core.tier import Lease
from tierstore.server.fetcher import Fetched, fetch
from tierstore.server.requests import Prefix
from tierstore.server.state import State
from tierstore.server.transfer import BATCH_BYTES, ROOM_SECONDS, Batch
from tierstore.tiers.disk.tier import READERS
from tierstore.wire import tierstore_pb2 as pb

# In one read, unless a block is larger. Each costs about a millisecond of CPU, but only whole ones overlap.
_READ_BYTES = 16 << 20
_LEAST_READ_BYTES = 2 << 20
_READ_BLOCKS = 256


class Loading:
    def __init__(
        self,
        state: State,
        readers: Executor,
        prefix: Prefix,
        request: pb.LoadRequest,
        wait_seconds: float,
        finish: Callable[[Prompt, Sources], pb.Result],
        read_shared: Callable[[Prompt, int, int], Future[Fetched]] | None,
    ) -> None:
        namespace, start = prefix.namespace, prefix.start
        self._state, self._finish = state, finish
        self._reads = {DISK: lambda *blocks: readers.submit(fetch, state, *blocks), SHARED: read_shared}
        self._gpu, self._wait_seconds, self._size = request.gpu, wait_seconds, namespace.block_bytes
        with state.change() as ledger:
            self._prompt = prefix.prompt(ledger, create=prefix.reach > 0)
            sources = prefix.match(ledger, self._prompt, request.gpu)
            if request.HasField("max_blocks"):
                sources = sources[: max(0, ledger.usable(self._prompt, start + request.max_blocks) - start)]
            self._sources = sources
            self._start, self._end = start, start + len(self._sources)
            ledger.use(self._prompt, self._end)
            self._holds = ledger.hold(ledger.rows(self._prompt, start, self._end))
        self._at = self._planned = start  # Blocks before `_at` are confirmed; before `_planned`, in `_ahead`
        self._ahead: deque[tuple[int, Future[Fetched] | None]] = deque()
        self._lease: Lease | None = None
        # Reading ahead takes room in DRAM, and may have a quarter of it.
        self._room = max(1, ledger.room(ledger.dram, namespace.tenant) // 4 // self._size)

    def intact(self) -> bool:
        """Whether what has been copied so far from the present batch is good."""
        with self._state.lock:
            return self._lease is not None and bool(self._lease.intact().all())

    def cut(self) -> None:
        """End the hit before the present batch."""
        self._end = self._at
        self.close()
        self._lease = None

    def next(self) -> Batch | pb.Result:
        state = self._state
        self._confirm()
        deadline = time.monotonic() + min(ROOM_SECONDS, self._wait_seconds)
        while self._at < self._end and (fetched := self._fetch()):
            lease = self._lease = fetched.lease
            with state.lock:
                # A block that was removed since its lease began has no place, and its old one may be another's.
                if count := leading(lease.intact()):
                    extents = lease.tier.space.extents(lease.tier.where[lease.rows[:count]], self._size)
                    return Batch(self._at, count, extents, hbm=lease.tier.name == "hbm")
                if len(lease.rows) or not fetched.no_room or state.closing or time.monotonic() > deadline:
                    break
                # Blocks that have reached the disk since the load began need not be kept in DRAM.
                state.changed.wait(0.02)
                self._release_holds()
                self._holds = state.ledger.hold(state.ledger.rows(self._prompt, self._at, self._end))
        self.close()
        served = 0 if self._prompt.owner.retired else max(0, state.ledger.usable(self._prompt, self._at) - self._start)
        return self._finish(self._prompt, self._sources[:served])

    def _confirm(self) -> None:
        """A block that left its place during the copy may be torn, so the hit ends before it."""
        if lease := self._lease:
            with self._state.change():
                good = leading(lease.intact())
                lease.release()
            self._lease = None
            self._at += good
            if good < len(lease.rows):
                self._end = self._at

    def _fetch(self) -> Fetched | None:
        self._plan_ahead()
        count, read = self._ahead[0]
        try:
            fetched = read.result(self._wait_seconds) if read else self._from_memory(count)
        except TimeoutError:
            return None
        self._ahead.popleft()
        if len(fetched.lease.rows) < count:
            self._drop_ahead()
            self._planned = self._at + len(fetched.lease.rows)
        return fetched

    def _plan_ahead(self) -> None:
        while self._planned < self._end and len(self._ahead) < 2 * READERS:
            rest = self._sources[self._planned - self._start :]
            read = self._reads.get(rest[0])
            count = leading(rest[: self._batch_blocks(rest[0])] == rest[0])
            if self._ahead and self._planned + count - self._at > self._room:
                break
            self._ahead.append((count, read(self._prompt, self._planned, count) if read else None))
            self._planned += count

    def _batch_blocks(self, source: int) -> int:
        if source == HBM:  # It is copied in less time than a few more leases would take.
            return len(self._sources)
        if source not in self._reads:
            return max(1, BATCH_BYTES // self._size)
        share = max(_LEAST_READ_BYTES, len(self._sources) * self._size // (2 * READERS))
        return max(1, min(min(share, _READ_BYTES) // self._size, _READ_BLOCKS, self._room // READERS))

    def _from_memory(self, count: int) -> Fetched:
        if self._sources[self._at - self._start] == HBM:
            with self._state.lock:
                pool = self._state.ledger.hbm[self._gpu]
                rows = self._state.ledger.rows(self._prompt, self._at, self._at + count)
                if np.all(pool.holds(rows)):
                    return Fetched(Lease(pool, rows))
        return fetch(self._state, self._prompt, self._at, count)

    def _drop_ahead(self) -> None:
        while self._ahead:
            _, read = self._ahead.pop()
            if read and not read.cancel():
                read.add_done_callback(self._release_read)

    def _release_read(self, read: Future[Fetched]) -> None:
        with self._state.change():
            read.result().lease.release()

    def _release_holds(self) -> None:
        for hold in self._holds:
            hold.release()

    def close(self) -> None:
        self._drop_ahead()
        with self._state.change():
            self._release_holds()
            if self._lease:
                self._lease.release()
