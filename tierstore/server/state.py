"""What the daemon's threads share."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tierstore.config import Config
from tierstore.core.index import Rows
from tierstore.core.ledger import Ledger
from tierstore.core.space import Places
from tierstore.errors import Unavailable
from tierstore.keys import ITEM_BYTES, TIERS
from tierstore.tiers.arena import Arena
from tierstore.tiers.disk.format import Block, DiskError
from tierstore.tiers.disk.tier import Disk
from tierstore.tiers.record import Identity

log = logging.getLogger("tierstore")

_QUIET_SECONDS = 60.0


class State:
    """One lock guards the ledger and the fields here. No one copies bytes or does I/O while holding it."""

    def __init__(self, config: Config, ledger: Ledger, arena: Arena, disk: Disk | None) -> None:
        self.config, self.ledger, self.arena, self.disk = config, ledger, arena, disk
        self.off: dict[str, str] = {}  # Why each tier that is off is so
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.work = threading.Condition(self.lock)  # Wakes only the disk writer
        self.closing = False
        self.reading: set[int] = set()  # Rows that are being read from disk
        self._logged: dict[str, float] = {}

    @property
    def tiers(self) -> list[str]:
        return [name for name in TIERS if name not in self.off]

    def require_disk(self) -> None:
        """For calls that promise the disk, if the config has one."""
        if self.config.disk.capacity and not self.disk:
            raise Unavailable(f"nothing reaches the disk tier, which is off: {self.off['disk']}")

    @contextmanager
    def change(self) -> Iterator[Ledger]:
        """Hold the lock, and then wake whoever may be waiting for what was done."""
        with self.lock:
            try:
                yield self.ledger
            finally:
                self.changed.notify_all()
                self._wake_writer()

    def wait(self, done: Callable[[], object], seconds: float | None) -> bool:
        """With the lock held: let go of it until `done`, the time is up, or the daemon closes."""
        self._wake_writer()
        self.changed.wait_for(lambda: self.closing or done(), seconds)
        return bool(done())

    def _wake_writer(self) -> None:
        if self.ledger.backlog.urgent:
            self.work.notify()

    def disk_blocks(self, rows: Rows, places: Places) -> list[Block]:
        """Describe rows, at places in DRAM, to a disk process."""
        index, blocks = self.ledger.index, []
        for i, row in enumerate(rows.tolist()):
            owner = self.ledger.owners.by_number[int(index.namespace[row])]
            namespace = owner.namespace
            extents = self.ledger.dram.space.extents(places[i : i + 1], namespace.block_bytes).tolist()
            identity = Identity(namespace.id, owner.epoch, index.key[row].tobytes())
            blocks.append(Block(row, identity, ITEM_BYTES[namespace.dtype], extents))
        return blocks

    def disk_failed(self, action: str, error: DiskError) -> None:
        self.ledger.counters.disk_errors += 1
        self.warn("cannot %s the disk tier: %s", action, error)

    def warn(self, message: str, *arguments: object) -> None:
        """Log a kind of failure at most once a minute. The counters have every one."""
        now = time.monotonic()
        if not self.closing and now >= self._logged.get(message, now):
            self._logged[message] = now + _QUIET_SECONDS
            log.warning(message, *arguments)
