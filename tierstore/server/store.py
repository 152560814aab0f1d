"""Puts the store together from its settings, and takes it apart."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from tierstore import host
from tierstore.config import Config, format_size
from tierstore.config.sections import TierConfig
from tierstore.copy import cuda
from tierstore.core.ledger import Ledger
from tierstore.core.warm import warm
from tierstore.server.arena_socket import ArenaServer
from tierstore.server.promoter import Promoter
from tierstore.server.restore import restore
from tierstore.server.service import Service
from tierstore.server.state import State
from tierstore.server.writer import Writer
from tierstore.tiers import arena
from tierstore.tiers.disk.directory import Directory
from tierstore.tiers.disk.format import Catalog, DiskError, budget
from tierstore.tiers.disk.tier import READERS, Disk
from tierstore.tiers.hbm import DEFAULT_SHARE
from tierstore.times import format_seconds

log = logging.getLogger("tierstore")

_SWEEP_SECONDS = 0.25


def steady_clock() -> Callable[[], float]:
    """The time of day when this is called, going on at a steady rate however the system's clock is set later."""
    offset = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return lambda: offset + time.clock_gettime(time.CLOCK_BOOTTIME)


class Store:
    """The tiers, the threads that move blocks between them, and the service. It listens nowhere by itself."""

    def __init__(
        self,
        config: Config,
        clock: Callable[[], float] | None = None,
        read_config: Callable[[], Config] | None = None,
    ) -> None:
        """`read_config` gives the settings for a reload."""
        if config.dram.capacity > host.memory_limit():
            wanted, limit = format_size(config.dram.capacity), format_size(host.memory_limit())
            raise ValueError(f"dram.capacity is {wanted}, but this machine has {limit} of memory")
        self._config = config
        off = {"hbm": "its capacity is 0" if config.hbm.capacity == 0 else cuda.why_no_gpu()}
        off["shared"] = None if config.shared.url else "it has no url"
        with ExitStack() as stack:
            memory = arena.create(config.dram.capacity)
            stack.callback(os.close, memory)
            directory, readers = Directory(config.disk.path), ThreadPoolExecutor(READERS, "tierstore-read")
            opening = readers.submit(self._open_disk, directory, memory, stack)
            try:
                warm()
            finally:
                disk, catalog, off["disk"] = opening.result()
            room = budget(config.disk.capacity) if disk else 0
            tiers = (config.dram.capacity, config.dram), (room, config.disk)
            ledger = Ledger(*tiers, clock or steady_clock(), config.terms)
            if catalog:
                restore(ledger, catalog, directory)
            ledger.counters.disk_errors += disk.replacements if disk else 0
            state = self._state = State(config, ledger, arena.Arena(memory, owner=True), disk)
            state.off = {name: reason for name, reason in off.items() if reason}
            state.arena.warm()
            promoter = None if off["hbm"] else Promoter(state)
            self.service = Service(state, directory, readers, promoter, read_config)
            ledger.trim()
            self.arena_server = ArenaServer(self.service, memory)

            stack.callback(readers.shutdown, cancel_futures=True)
            if self.service.shared:
                stack.callback(self.service.shared.close)
            stack.callback(self.service.prefetches.close)
            if promoter:
                stack.callback(promoter.close)
            self._stopped = threading.Event()
            for job in (self._sweep, Writer(state, disk).run) if disk else (self._sweep,):
                thread = threading.Thread(target=job, name="tierstore-background", daemon=True)
                thread.start()
                stack.callback(thread.join)
            stack.callback(self._stop)
            self._stack = stack.pop_all()

    def _open_disk(
        self, directory: Directory, memory: int, stack: ExitStack
    ) -> tuple[Disk, Catalog, None] | tuple[None, None, str]:
        """The disk and its catalog, or why there is none. One that cannot be used leaves the memory tiers serving."""
        if not self._config.disk.capacity:
            return None, None, "its capacity is 0"
        try:
            with ExitStack() as attempt:
                disk = Disk(directory, self._config.disk.capacity, memory)
                attempt.callback(disk.close)
                catalog = disk.open()
                stack.push(attempt.pop_all())
        except DiskError as error:
            log.error("the disk tier is off: %s", error)
            return None, None, str(error)
        return disk, catalog, None

    def describe(self) -> list[str]:
        """A line for each tier."""
        config, disk = self._config, self._state.ledger.disk
        pool = format_size(config.hbm.capacity) if config.hbm.capacity else f"{DEFAULT_SHARE:.0%}"
        tiers: dict[str, tuple[str, TierConfig]] = {
            "hbm": (f"{pool} on each GPU that a client uses", config.hbm),
            "dram": (format_size(config.dram.capacity), config.dram),
            "disk": (f"{format_size(config.disk.capacity)} in {config.disk.path}, {disk.tokens:,} tokens", config.disk),
        }
        lines = [
            f"{name}: off, {reason}"
            if (reason := self._state.off.get(name))
            else f"{name}: {size}, ttl {format_seconds(rules.ttl)}, {rules.policy}, units of {rules.granularity} tokens"
            for name, (size, rules) in tiers.items()
        ]
        if shared := self.service.shared:
            state = "" if shared.clears.reachable else ", not reachable yet"
            lines.append(f"shared: {config.shared.url}, ttl {format_seconds(config.shared.ttl)}{state}")
        return lines

    def _sweep(self) -> None:
        while not self._stopped.wait(_SWEEP_SECONDS):
            self.service.tick()

    def close(self) -> None:
        """Hang up, write what is unwritten, hottest first, within the deadline, and let go of everything."""
        if self._stopped.is_set():
            return
        with self._stack:
            with self._state.change() as ledger:
                ledger.frozen = True
            self.arena_server.close()
            with self._state.change():
                ledger.expire(ledger.disk.heap.members())  # Or a clock that is set back would revive them
                ticket = self.service.flusher.begin()
                ledger.backlog.put_first(ledger.hottest_first(np.flatnonzero(ledger.backlog.unwritten)))
                deadline = self._state.config.server.shutdown_deadline
                if not self._state.wait(lambda: self.service.flusher.done(ticket), min(deadline, 1e6)):
                    log.warning("server.shutdown_deadline passed with %d blocks not on disk", ledger.backlog.count)

    def _stop(self) -> None:
        self._stopped.set()
        with self._state.change():
            self._state.closing = True
            self._state.work.notify()
        if self._state.disk:
            self._state.disk.stop()
