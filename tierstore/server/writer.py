"""Write-behind: moves blocks from DRAM to disk, and keeps the catalog up to date."""

import time

import numpy as np

from tierstore.core.index import NO_ROWS, Rows
from tierstore.core.tier import Lease
from tierstore.server.state import State
from tierstore.tiers.disk.format import ENTRY, Change, DiskError, Full, budget
from tierstore.tiers.disk.tier import Disk

_BATCH_BYTES = 64 << 20
_BATCH_BLOCKS = 1024
_TOUCH_SECONDS = 5.0  # How far the catalog's times of last use may lag
_YIELD_SECONDS = 0.25  # How long a batch waits for reads to end
_PAUSE_SECONDS = 0.5  # After a failure
_TRIES_WHEN_FULL = 4


class Writer:
    """`run` is the only thread that writes to the disk tier or adds to its books."""

    def __init__(self, state: State, disk: Disk) -> None:
        self._state, self._ledger, self._disk = state, state.ledger, disk
        self._budget = budget(disk.capacity)
        self._batch_bytes = min(_BATCH_BYTES, self._ledger.dram.capacity // 4, self._budget // 32)
        self._touches_due = 0.0

    def run(self) -> None:
        state, backlog = self._state, self._ledger.backlog
        while not state.closing:
            with state.lock:
                state.work.wait_for(lambda: backlog.urgent or state.closing, _TOUCH_SECONDS)
                state.changed.wait_for(lambda: not state.reading, _YIELD_SECONDS)
            if not state.closing and not self._round():
                with state.lock:
                    state.wait(lambda: backlog.flushes_done < backlog.flushes_asked, _PAUSE_SECONDS)

    def _round(self) -> bool:
        """Write one batch, and say whether that worked. What does not reach the disk is counted as dropped."""
        state, ledger = self._state, self._ledger
        usable = self._replace_lost_store()
        with state.lock:
            rows = self._take_batch()
            flushes = ledger.backlog.take_flushes()
            lease = ledger.writing = Lease(ledger.dram, rows)
            blocks = state.disk_blocks(rows, ledger.dram.where[rows])
        try:
            if usable:
                self._write(lease, self._disk.encode(blocks), touch=flushes > 0)
            return usable
        except DiskError as error:
            with state.lock:
                state.disk_failed("write to", error)
            return False
        finally:
            with state.change():
                ledger.not_written(rows[lease.intact()])
                lease.release()
                ledger.writing = None
                ledger.backlog.flushes_done += flushes

    def _take_batch(self) -> Rows:
        ledger, batch, room = self._ledger, dict[int, None](), self._batch_bytes
        while room > 0 and (rows := ledger.backlog.take(_BATCH_BLOCKS - len(batch))) is not None:
            sizes = np.cumsum(ledger.dram.sizes(rows))
            count = min(len(rows), int(np.searchsorted(sizes, room)) + 1)
            if count < len(rows):
                ledger.backlog.put_first(rows[count:])
            batch |= dict.fromkeys(rows[:count].tolist())  # A row that was reused may be in the queue twice.
            room -= int(sizes[count - 1]) if count else 0
            if len(batch) == _BATCH_BLOCKS:
                break
        return np.array(list(batch), np.int64)

    def _write(self, lease: Lease, sizes: np.ndarray, *, touch: bool) -> None:
        """Write until it fits. Gaps in the file, or other users of the file system, can leave less than the budget."""
        tier = self._ledger.disk
        for tries_left in reversed(range(_TRIES_WHEN_FULL)):
            try:
                self._try_write(lease, sizes, touch=touch)
            except Full:
                with self._state.lock:
                    tier.capacity = tier.used_bytes - tier.used_bytes // 32
                if self._disk.file_bytes() < self._budget:  # So it has met a limit that is not its own
                    with self._state.lock:
                        self._state.disk_failed("write to", Full("its file system is full, so it holds less"))
                if not tries_left:
                    raise
            else:
                # Pages that a read kept from reuse can fail a write to a file that holds little.
                least = budget(self._disk.file_bytes()) * 3 // 4
                with self._state.lock:
                    tier.capacity += self._budget // 1024 * bool(len(sizes))
                    tier.capacity = min(self._budget, max(least, tier.capacity))
                return

    def _try_write(self, lease: Lease, sizes: np.ndarray, *, touch: bool) -> None:
        state, ledger, backlog = self._state, self._ledger, self._ledger.backlog
        with state.lock:
            # A block that left its place while it was being encoded may be torn, and must not reach the file.
            chosen = np.flatnonzero(lease.intact() & backlog.unwritten[lease.rows])
            chosen = chosen[ledger.room_on_disk(lease.rows[chosen], sizes[chosen])]
            rows, touched = lease.rows[chosen], NO_ROWS
            if touch or time.monotonic() >= self._touches_due:
                self._touches_due = time.monotonic() + _TOUCH_SECONDS
                touched = backlog.take_touched()
                touched = touched[ledger.disk.holds(touched)]
            change = self._change(np.concatenate([rows, touched]), np.r_[sizes[chosen], ledger.disk.where[touched]])
            deleted = backlog.take_deleted()
        try:
            if len(deleted) or len(change.rows):
                self._disk.write(deleted, change, chosen.tolist())
        except DiskError:
            with state.lock:
                backlog.delete(np.union1d(deleted, rows))  # Whether the rows were written is unknown.
                backlog.touch(touched)
            raise
        with state.lock:
            wanted = lease.intact()[chosen] & backlog.unwritten[rows]
            ledger.written(rows[wanted], sizes[chosen][wanted])
            backlog.delete(rows[~wanted])
            backlog.touch(rows[wanted & (ledger.index.used[rows] != change.entries["used"][: len(rows)])])

    def _change(self, rows: Rows, sizes: np.ndarray) -> Change:
        entries = np.zeros(len(rows), ENTRY)
        entries["size"], entries["pinned"] = sizes, self._ledger.disk.pinned(rows)
        for column in ("key", "born", "used", "namespace", "depth", "ttl", "uses", "continued"):
            entries[column] = getattr(self._ledger.index, column)[rows]
        owners = (self._ledger.owners.by_number[number] for number in np.unique(entries["namespace"]).tolist())
        return Change(rows, entries, {owner.number: (owner.namespace, owner.epoch) for owner in owners})

    def _replace_lost_store(self) -> bool:
        """Start an empty store if the file is gone or keeps crashing LMDB. Say whether there is a store to write to."""
        state, ledger = self._state, self._ledger
        if not (reason := self._disk.why_lost()):
            return True
        with state.change():
            ledger.drop(ledger.disk, rows := ledger.disk.heap.members(), "corrupt")
            ledger.backlog.take_deleted()
            # What DRAM still holds is written again, ahead of any flush that is waiting.
            ledger.backlog.write(rows := ledger.hottest_first(rows[ledger.dram.holds(rows)]))
            ledger.backlog.put_first(rows)
            ledger.counters.disk_errors += 1
        try:
            self._disk.start_afresh(reason)
        except DiskError as error:
            with state.lock:
                state.disk_failed("replace", error)
            return False
        return True
