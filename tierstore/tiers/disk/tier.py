"""The disk tier as the daemon sees it."""

import logging
import os
import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tierstore import host
from tierstore.tiers.disk.directory import Directory
from tierstore.tiers.disk.format import Block, Catalog, Change, Damaged, DiskError
from tierstore.tiers.disk.process import Process

log = logging.getLogger("tierstore")

READERS = min(host.cores(), 8) + 2  # Two more than can decode, so that the device is never idle
_CRASH_LIMIT = 3


class Disk:
    """One process reads, on several threads. Another writes, at low priority, so a read never queues behind a write.

    Every method raises DiskError if it fails.
    """

    def __init__(self, directory: Directory, capacity: int, arena: int) -> None:
        self.directory, self.capacity = directory, capacity
        self._inherited = [arena, directory.lock()]  # The children hold the lock until the last of them is gone.
        arguments = [str(directory.data), str(capacity), str(arena)]
        self._reader = Process(["reader", *arguments], self._inherited, READERS)
        self._writer = Process(["writer", *arguments], self._inherited, 1)
        self.lost_record = False  # A record that the books hold was missing from the file, or of another length
        self.replacements = 0

    def open(self) -> Catalog:
        """What the disk holds. The first start compiles the codec, so that goes on in the background."""
        try:
            self.directory.check_version()
            threading.Thread(target=self._warm, name="tierstore-warm-disk", daemon=True).start()
            try:
                return self._writer.call("open", seconds=None)
            except Damaged as error:
                return self.start_afresh(str(error))
        except OSError as error:
            raise DiskError(f"cannot use {self.directory.path}: {error.strerror}") from None

    def _warm(self) -> None:
        with suppress(DiskError):  # A real read meets the same error, and counts it.
            self._reader.call("warm")

    def why_lost(self) -> str | None:
        """None while the store is worth keeping. A damaged tree is not: LMDB cannot mend it, and writes spread it."""
        if not os.path.exists(self.directory.data):
            return "its file was deleted"
        if self._reader.crashes + self._writer.crashes >= _CRASH_LIMIT:
            return "LMDB keeps crashing on its file"
        return "LMDB has lost a record" if self.lost_record else self._reader.refusal or self._writer.refusal

    def file_bytes(self) -> int:
        with suppress(OSError):
            return self.directory.data.stat().st_size
        return 0

    def start_afresh(self, reason: str) -> Catalog:
        """Replace a store that is damaged or gone with an empty one."""
        self._reader.stop()
        self._writer.stop()
        self.lost_record, self.replacements = False, self.replacements + 1
        try:
            if not os.fstat(self._inherited[1]).st_nlink:
                deleted, self._inherited[1] = self._inherited[1], self.directory.lock()
                os.close(deleted)
            self.directory.check_version()
            aside = self.directory.set_aside()
        except OSError as error:
            raise DiskError(f"cannot replace the store in {self.directory.path}: {error}") from None
        kept = f"; the old file is {aside}, which can be deleted" if aside.exists() else ""
        log.error("the disk tier starts empty: %s%s", reason, kept)
        return self._writer.call("open")

    def read(self, blocks: list[Block]) -> tuple[int, int]:
        """Decode blocks into the arena. Return how many were sound before one that was not, and that one's room."""
        return self._reader.call("read", blocks)

    def encode(self, blocks: list[Block]) -> NDArray[np.int64]:
        """Take blocks from the arena for the next `write`, and return the room that each needs."""
        return np.array(self._writer.call("encode", blocks) if blocks else [], np.int64)

    def write(self, deleted: NDArray[np.int64], change: Change, chosen: list[int]) -> None:
        """Delete rows, then write the chosen blocks of the last `encode`, and `change`. Durable on return."""
        self._writer.call("write", deleted, change, chosen)

    def stop(self) -> None:
        """Fail the calls under way, and all later ones."""
        self._reader.stop(for_good=True)
        self._writer.stop(for_good=True)

    def close(self) -> None:
        self.stop()
        os.close(self._inherited[1])
