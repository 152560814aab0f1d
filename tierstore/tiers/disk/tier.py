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
_DAMAGE_LIMIT = 3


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
        """None while the store is worth keeping."""
        if self._reader.damage + self._writer.damage >= _DAMAGE_LIMIT:
            return "LMDB keeps failing on its file"
        return None if os.path.exists(self.directory.data) else "its file was deleted"

    def start_afresh(self, reason: str) -> Catalog:
        """Replace a store that is damaged or gone with an empty one."""
        self._reader.stop()
        self._writer.stop()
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

    def read(self, blocks: list[Block]) -> int:
        """Decode blocks into the arena, and return how many were sound before the first that was not."""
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
