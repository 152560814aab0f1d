"""The connector's part of the engine's own metrics and periodic log line."""

from collections import Counter
from typing import Any

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

EVENTS = ("call_failed", "lookup_late", "load_short", "save_dropped", "request_bypassed", "ask_failed")


class Stats(KVConnectorStats):
    """`data` has the transport, which is empty while the daemon is away, and counts of the events since the last."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        events: Counter[str] = Counter(self.data.get("events")) + Counter(other.data.get("events"))
        return Stats(self.data | other.data | {"events": dict(events)})

    def reduce(self) -> dict[str, int]:
        return {"tierstore_connected": int(bool(self.data["transport"])), **self.data["events"]}


class Prometheus(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labels: list[str], values: dict[int, list[object]]) -> None:
        super().__init__(config, types, labels, values)
        self._connected = types[prometheus_client.Gauge](
            name="vllm:tierstore_connected",
            documentation="1 while the tierstore daemon answers, under the transport in use.",
            labelnames=[*labels, "transport"],
            multiprocess_mode="mostrecent",
        )
        self._events = types[prometheus_client.Counter](
            name="vllm:tierstore_events",
            documentation="Times that tierstore fell back to a miss or left KV unsaved, by cause.",
            labelnames=[*labels, "event"],
        )
        for engine in values:
            self.observe({"transport": "", "events": dict.fromkeys(EVENTS, 0)}, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        values = self.per_engine_labelvalues[engine_idx]
        for transport in ("shm", "stream"):
            self._connected.labels(*values, transport).set(transport == transfer_stats_data["transport"])
        for event, times in transfer_stats_data["events"].items():
            self._events.labels(*values, event).inc(times)
