"""The figures behind the page at /."""

import threading
import time
from collections import deque
from itertools import pairwise

from tierstore.server.overview import Fields, busiest, hit_rates, overview
from tierstore.server.service import Service
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import as_dict

READING_SECONDS = 5
KEPT_SECONDS = 3600
_BARS = 60
_NAMES_SECONDS = 2  # Ranking the namespaces is the costly part, so all viewers share it for so long.


class Dashboard:
    """Keeps an hour of readings, so that a page has a past when it opens. `_lock` guards them and the rankings."""

    def __init__(self, service: Service) -> None:
        self._service, self._lock = service, threading.Lock()
        self._readings = deque([self._read()], KEPT_SECONDS // READING_SECONDS + 1)
        self._ranked: Fields = {}
        self._ranked_until = 0.0

    def _read(self) -> Fields:
        return as_dict(self._service.stats(pb.StatsRequest()))

    def record(self, stopped: threading.Event) -> None:
        while not stopped.wait(READING_SECONDS - self._readings[-1]["uptime_seconds"] % READING_SECONDS):
            with self._lock:
                self._readings.append(self._read())

    def view(self, seconds: int, *, models: bool, tenants: bool) -> Fields:
        """The last so many seconds; 0 is all since the start, with an hour's hit rates."""
        span = seconds or KEPT_SECONDS
        with self._lock:
            now = self._read()
            past = [each for each in self._readings if each["uptime_seconds"] >= now["uptime_seconds"] - span]
            if time.monotonic() >= self._ranked_until:
                namespaces = as_dict(self._service.namespaces(pb.Selection()))["namespaces"]
                self._ranked = {field: busiest(namespaces, field) for field in ("model", "tenant")}
                self._ranked_until = time.monotonic() + _NAMES_SECONDS
            ranked = self._ranked
        step = max(READING_SECONDS, span // _BARS)
        # Each bar begins at the first reading of its step, so that a bar stays the same as the chart moves.
        firsts = {reading["uptime_seconds"] // step: reading for reading in reversed(past)}
        edges = [*reversed(firsts.values()), now]
        return overview(now, edges[0] if seconds and past else None) | {
            "history": [
                {"from": old["uptime_seconds"], "to": new["uptime_seconds"], "rates": hit_rates(new, old)}
                for old, new in pairwise(edges)
            ],
            "models": ranked["model"] if models else None,
            "tenants": ranked["tenant"] if tenants else None,
        }
