"""Background work that only makes later calls quicker, and so can be skipped."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

log = logging.getLogger("tierstore")

_MAX_WAITING = 64


class Errands:
    """Runs jobs in order on one thread. A job is dropped if too many are waiting, or after `close`."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._room = threading.Semaphore(_MAX_WAITING)

    def submit(self, job: Callable[..., None], *arguments: object) -> None:
        if self._room.acquire(blocking=False):
            with suppress(RuntimeError):
                self._thread.submit(job, *arguments).add_done_callback(self._ended)

    def _ended(self, job: Future[None]) -> None:
        self._room.release()
        if not job.cancelled() and job.exception():
            log.error("a background job failed", exc_info=job.exception())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
