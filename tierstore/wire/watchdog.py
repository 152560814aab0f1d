"""Ends a stream that stalls."""

import threading
from typing import Any


class Watchdog:
    """Cancels a stream that stalls. gRPC's own deadline would also end a long one that is going well."""

    def __init__(self, timeout: float, *, cancel_at_end: bool = False) -> None:
        self._timeout, self._cancel_at_end = timeout, cancel_at_end
        self._progress, self._ended = threading.Event(), False

    def watch(self, call: Any) -> Any:
        threading.Thread(target=self._run, args=(call,), name="tierstore-watchdog", daemon=True).start()
        return call

    def progress(self) -> None:
        self._progress.set()

    def _run(self, call: Any) -> None:
        while not self._ended and self._progress.wait(self._timeout):
            self._progress.clear()
        if self._cancel_at_end or not self._ended:
            call.cancel()

    def __enter__(self) -> "Watchdog":
        return self

    def __exit__(self, *_: object) -> None:
        self._ended = True
        self.progress()
