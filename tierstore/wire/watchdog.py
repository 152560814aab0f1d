"""Ends a stream that stalls."""

import threading
import time
from typing import Any


class Watchdog:
    """Cancels a stream that stalls. gRPC's own deadline would also end a long one that is going well."""

    def __init__(self, timeout: float, *, cancel_at_end: bool = False) -> None:
        self._timeout, self._cancel_at_end = timeout, cancel_at_end
        self._ended = threading.Event()
        self.progress()

    def watch(self, call: Any) -> Any:
        threading.Thread(target=self._run, args=(call,), name="tierstore-watchdog", daemon=True).start()
        return call

    def progress(self) -> None:
        """It wakes no thread, because it is called for every chunk."""
        self._deadline = time.monotonic() + self._timeout

    def _run(self, call: Any) -> None:
        while (left := self._deadline - time.monotonic()) > 0 and not self._ended.wait(left):
            pass
        if self._cancel_at_end or not self._ended.is_set():
            call.cancel()

    def __enter__(self) -> "Watchdog":
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
