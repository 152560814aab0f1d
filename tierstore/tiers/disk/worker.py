"""A disk process. LMDB trusts its file, so a damaged page can crash it: here that costs a few misses, not the daemon.

Run as `python -m tierstore.tiers.disk.worker ROLE FILE CAPACITY ARENA_FD CHANNEL_FD...`. Each channel carries one call
at a time, served by its own thread. The process ends as soon as the daemon's end of a channel closes.
"""

import ctypes
import errno
import os
import resource
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb
import numpy as np
from numpy.typing import NDArray

from tierstore.tiers import record
from tierstore.tiers.arena import Arena
from tierstore.tiers.codec import Bytes
from tierstore.tiers.disk.channel import receive, send
from tierstore.tiers.disk.database import Database
from tierstore.tiers.disk.format import Block, Catalog, Change, Damaged, DiskError, Full, budget, footprint

_WRITER_NICENESS = 10
# LMDB mallocs each piece and frees it at the commit. These have glibc keep that memory for the next batch, because
# fresh pages would add half to the writer's time: M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
_WRITER_MALLOC = {-8: 1, -3: 4 << 20, -1: 80 << 20}
_DELETES_AT_ONCE = 4096
_TIDY_SECONDS = 0.1
_NO_ROOM = [os.strerror(code) for code in (errno.EFBIG, errno.ENOSPC, errno.EDQUOT, errno.EIO)]  # EIO: a short write


class _Scratch(threading.local):
    """Memory that is used again, because fresh pages cost more than the decoding."""

    buffer: Bytes = np.zeros(0, np.uint8)

    def take(self, size: int) -> Bytes:
        if size > len(self.buffer):
            self.buffer = np.empty(size, np.uint8)
        return self.buffer[:size]


class Worker:
    def __init__(self, file: Path, capacity: int, arena: Arena, *, writable: bool) -> None:
        self._file, self._capacity, self._arena, self._writable = file, capacity, arena, writable
        self._records, self._joined = _Scratch(), _Scratch()
        self._encoded: list[Bytes] = []
        self._database: Database | None = None
        self._opening = threading.Lock()
        self.called = threading.Event()

    @property
    def database(self) -> Database:
        with self._opening:
            if self._database is None:
                self._database = Database(self._file, self._capacity, writable=self._writable)
            return self._database

    def tidy(self) -> None:
        """Unmap the file's pages soon after each call, for ever."""
        while self.called.wait():
            time.sleep(_TIDY_SECONDS)
            self.called.clear()
            with self._opening:
                if self._database:
                    self._database.unmap_pages()

    def warm(self) -> None:
        """Load the codec's compiled loops, so that the first real call does not wait for them."""
        identity, block = record.Identity(b"", 0, b""), np.zeros(1024, np.uint8)
        for item_bytes in (2, 4):
            packed = record.pack(identity, block, item_bytes, self._records.take(record.bound(len(block))))
            record.unpack(identity, packed, block)

    def read(self, blocks: list[Block]) -> tuple[int, int]:
        """Decode records into the arena. Return how many were sound before one that was not, and that one's room."""
        most = record.bound(max(block.size for block in blocks))
        records = self.database.read_many([block.row for block in blocks], most, self._records.take)
        for done, (block, packed) in enumerate(zip(blocks, records, strict=True)):
            try:
                with self._arena.filling(block.extents, self._joined.take) as whole:
                    record.unpack(block.identity, packed, whole)
            except ValueError:
                return done, footprint(len(packed))
        return len(blocks), 0

    def encode(self, blocks: list[Block]) -> list[int]:
        """Make records from the arena and keep them for `write`. Return the room that each needs."""
        os.nice(max(0, _WRITER_NICENESS - os.nice(0)))  # Not sooner, because a start waits for `open`
        room, self._encoded = self._records.take(sum(record.bound(block.size) for block in blocks)), []
        for block in blocks:
            whole = self._arena.joined(block.extents, self._joined.take)
            self._encoded.append(record.pack(block.identity, whole, block.item_bytes, room))
            room = room[len(self._encoded[-1]) :]
        return [footprint(len(packed)) for packed in self._encoded]

    def write(self, deleted: NDArray[np.int64], change: Change, chosen: list[int]) -> None:
        """Delete records; then write the chosen ones of the last `encode`, for the first rows of `change`."""
        database, records = self.database, [self._encoded[i] for i in chosen]
        database.forget_dead_readers()
        for start in range(0, len(deleted), _DELETES_AT_ONCE):
            with _file_limit(self._capacity):
                database.remove(deleted[start : start + _DELETES_AT_ONCE])
        # Deleting takes room too, so records may not use the last of it.
        limit = self._capacity - (self._capacity - budget(self._capacity)) // 8 * bool(records)
        try:
            with _file_limit(limit):
                if len(change.rows):
                    database.write(change, records)
        except Full:
            with _file_limit(self._capacity):
                database.remove(deleted[:0])
            with _file_limit(limit):
                database.write(change, records)

    def open(self) -> Catalog:
        """Read the catalog, after bringing the file within its capacity."""
        catalog = self.database.catalog()
        if self._file.stat().st_size > self._capacity:
            self._shrink(catalog)
            catalog = self.database.catalog()
        unused = catalog.namespaces.keys() - catalog.numbers
        if unused:
            self.database.remove_namespaces(unused)
        catalog.namespaces = {number: kept for number, kept in catalog.namespaces.items() if number not in unused}
        return catalog

    def _shrink(self, catalog: Catalog) -> None:
        """An LMDB file never shrinks, so copy named caches and the most recently used records to a new one."""
        entries, smaller = catalog.entries, self._file.with_name("shrinking.tmp")
        order = np.lexsort((entries["depth"], -entries["used"], ~entries["pinned"]))
        kept = order[np.cumsum(entries["size"][order], dtype=np.int64) <= budget(self._capacity)]
        kept = np.sort(kept)  # By row, so that each page of the catalog is written about once
        batches = np.cumsum(entries["size"][kept], dtype=np.int64) // (64 << 20)
        smaller.unlink(missing_ok=True)
        source, target = self.database, Database(smaller, self._capacity, writable=True)
        for batch in np.split(kept, np.flatnonzero(np.diff(batches)) + 1):
            places = zip(catalog.rows[batch].tolist(), entries["size"][batch].tolist(), strict=True)
            records = [source.read(row, np.empty(size, np.uint8)) for row, size in places]
            target.write(Change(catalog.rows[batch], entries[batch], catalog.namespaces), records)
        target.close()
        with self._opening:
            source.close()
            self._database = None
        smaller.replace(self._file)
        Path(f"{smaller}-lock").unlink()


@contextmanager
def _file_limit(size: int) -> Iterator[None]:
    """Have the kernel fail any transaction that would write past this size, however fragmented the file is."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size if hard == resource.RLIM_INFINITY else min(size, hard), hard))
    try:
        yield
    except lmdb.Error as error:
        if any(reason in str(error) for reason in _NO_ROOM):
            raise Full(str(error)) from None
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def _is_damage(error: Exception) -> bool:
    """A damaged page can give any of LMDB's own errors, or a size or row past all bounds. The rest are the system's."""
    if isinstance(error, lmdb.Error):
        return "MDB_" in str(error) or isinstance(error, lmdb.MemoryError | lmdb.InvalidParameterError)
    return isinstance(error, struct.error)


def _serve(worker: Worker, channel: socket.socket) -> None:
    try:
        while True:
            method, arguments = receive(channel)
            try:
                reply = getattr(worker, method)(*arguments)
            except DiskError as error:
                reply = error
            except Exception as error:
                reply = (Damaged if _is_damage(error) else DiskError)(str(error))
            send(channel, reply)
            del reply  # It may be the whole catalog.
            worker.called.set()
    finally:
        os._exit(0)


def main(role: str, file: str, capacity: str, arena: str, *channels: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # Sent to a whole group, they must leave the daemon time to flush.
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for option, value in _WRITER_MALLOC.items() if role == "writer" else ():
        ctypes.CDLL(None).mallopt(option, value)
    worker = Worker(Path(file), int(capacity), Arena(int(arena)), writable=role == "writer")
    for channel in channels:
        threading.Thread(target=_serve, args=(worker, socket.socket(fileno=int(channel))), daemon=True).start()
    threading.Thread(target=worker.tidy, daemon=True).start()
    hang_up = select.poll()
    hang_up.register(int(channels[0]), select.POLLRDHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
