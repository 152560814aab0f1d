"""Decides whether SGLang's threads may call the daemon.

They work through their queues one call at a time, so a stopped daemon would cost each queued request a whole timeout.
After one failure the gate shuts, calls miss at once, and a thread of its own waits for the daemon.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from prometheus_client import Counter, Gauge

from tierstore.client.blocks import Blocks
from tierstore.client.client import Client
from tierstore.engines.sglang import weights
from tierstore.errors import Unavailable

log = logging.getLogger("tierstore")

_RETRY_SECONDS = 0.25
_CACHE_LOGS = (
    "sglang.srt.managers.cache_controller",
    "sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller",
    "sglang.srt.mem_cache.unified_radix_cache",
)
_FAILED_WRITE = ("Write page to storage", "Write sidecar pages to storage", "HiCache storage backup operation")


@cache
def _metrics() -> tuple[Gauge, Counter]:
    """With --enable-metrics, SGLang serves what any of its processes records."""
    return (
        Gauge("sglang:tierstore_connected", "Ranks that reach the daemon", ["transport"], multiprocess_mode="livesum"),
        Counter("sglang:tierstore_skipped_calls", "Calls that missed because tierstore could not be used", ["reason"]),
    )


class Gate:
    """`_clearing` guards `_clear_owed`."""

    def __init__(self, client: Client, blocks: Blocks) -> None:
        self._client, self._blocks = client, blocks
        self._clearing, self._clear_owed = threading.Lock(), False
        self._closing, self._told_of_update = threading.Event(), False
        self._refusal = ""
        self._report()
        for name in _CACHE_LOGS:
            logging.getLogger(name).addFilter(self._worth_logging)
        self._thread = threading.Thread(target=self._watch, name="tierstore-gate", daemon=True)
        self._thread.start()

    def call(self, count_pages: Callable[[], int]) -> int:
        """Its result stands only if the gate is still open afterwards. An error would end SGLang's thread."""
        try:
            if not self.open():
                return 0
            pages = count_pages()
        except ValueError as error:
            _metrics()[1].labels("refused").inc()
            if str(error) != self._refusal:
                self._refusal = str(error)
                log.error("tierstore refuses this server's calls, so they miss: %s", error)
            return 0
        return pages if self.open() else 0

    def open(self) -> bool:
        """Count a miss if not."""
        if reason := self._shut_because():
            _metrics()[1].labels(reason).inc()
        return not reason

    def _shut_because(self) -> str | None:
        if weights.changed.is_set():
            return "weights_updated"
        return "unavailable" if self._clear_owed or not self._client.transport else None

    def clear(self) -> None:
        """SGLang reports success whatever happens here, so nothing is served until the clear has been done."""
        with self._clearing:
            self._clear_owed = True
        if not (self._client.transport and self._settle_clear()):
            log.warning("tierstore is away: this server will clear the model when it is back, and misses until then")

    def _settle_clear(self) -> bool:
        with self._clearing, suppress(Unavailable):
            if self._clear_owed:
                self._client.clear(self._blocks.namespace.model)
                self._clear_owed = False
        return not self._clear_owed

    def _watch(self) -> None:
        while not self._closing.wait(_RETRY_SECONDS):
            if not self._client.transport:
                with suppress(ValueError):  # A refusal is an answer too.
                    self._blocks.lookup(b"")
            if self._client.transport:
                self._settle_clear()
            if weights.changed.is_set() and not self._told_of_update:
                self._told_of_update = True
                log.warning("the weights were updated, so tierstore is off until this server is restarted")
            self._report()

    def _report(self) -> None:
        current = None if self._closing.is_set() else self._client.transport
        for transport in ("shm", "stream"):
            _metrics()[0].labels(transport).set(transport == current)

    def _worth_logging(self, record: logging.LogRecord) -> bool:
        """SGLang warns of every write that fails. The cause has been logged once."""
        return not ((self._shut_because() or self._refusal) and str(record.msg).startswith(_FAILED_WRITE))

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._report()
        for name in _CACHE_LOGS:
            logging.getLogger(name).removeFilter(self._worth_logging)
