"""The daemon's stats, for Prometheus."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tierstore.address import Address

_GAUGES = {"uptime_seconds", "namespaces", "unwritten_blocks", "blocks", "tokens", "leased_blocks"}


def _family(prefix: str, name: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    kind = GaugeMetricFamily if name in _GAUGES or name.endswith("_bytes") else CounterMetricFamily
    return kind(f"{prefix}_{name}", name.replace("_", " "), labels=labels)


class _Stats(Collector):
    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        stats = self._read()
        tiers = stats.pop("tiers")
        for name, value in ((name, value) for name, value in stats.items() if isinstance(value, int | float)):
            family = _family("tierstore", name, [])
            family.add_metric([], value)
            yield family
        for name in tiers["dram"].keys() - {"removed_blocks"}:
            family = _family("tierstore_tier", name, ["tier"])
            for tier, values in tiers.items():
                family.add_metric([tier], values[name])
            yield family


def serve_metrics(address: Address, read: Callable[[], dict[str, Any]]) -> tuple[int, Callable[[], None]]:
    """Start serving, and return the port and a function that stops it."""
    registry = CollectorRegistry()
    registry.register(_Stats(read))
    server, _ = start_http_server(address.port, address.host.strip("[]"), registry)

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return server.server_port, stop
