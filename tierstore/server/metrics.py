"""The daemon's stats, for Prometheus. Every label's values come from a fixed list, and none from a user."""

from collections.abc import Iterator
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tierstore.server.overview import Fields, compression
from tierstore.server.service import Service
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import as_dict

_Table = dict[str, tuple[type[Counter | Gauge], str]]

# By field of StatsReply, and then of TierStats. A field that is a map gets the label `reason`.
DAEMON: _Table = {
    "uptime_seconds": (Gauge, "Time since the daemon started."),
    "namespaces": (Gauge, "Namespaces that hold data or have been asked for."),
    "named_caches": (Gauge, "Named caches."),
    "requests": (Counter, "Whole prompts that were loaded or announced."),
    "hit_tokens": (Counter, "Tokens that were served: the prefill saved."),
    "miss_tokens": (Counter, "Tokens that were asked for and not served."),
    "misses": (Counter, "Hits that ended before their prompt did."),
    "miss_tokens_by_reason": (Counter, "The tokens that those hits lacked."),
    "first_block_misses": (Counter, "Misses of a prompt whose first block was new."),
    "near_ttl_misses": (Counter, "Misses that twice the ttl would have made hits."),
    "stored_tokens": (Counter, "Tokens that were new to the store."),
    "stored_bytes": (Counter, "Their KV."),
    "unwritten_blocks": (Gauge, "The depth of the disk's queue."),
    "dropped_tokens": (Counter, "Tokens that were meant for the disk and did not reach it."),
    "corrupt_blocks": (Counter, "Records that failed their checksum."),
    "disk_errors": (Counter, "Disk reads and writes that failed for any other reason."),
}
SHARED: _Table = {
    "shared_unwritten_blocks": (Gauge, "The depth of the shared tier's queue."),
    "shared_dropped_tokens": (Counter, "Tokens that were meant for the shared tier and did not reach it."),
    "shared_errors": (Counter, "Commands that Valkey failed, and calls that skipped it while it did not answer."),
}
TIER: _Table = {
    "capacity_bytes": (Gauge, "The tier's limit. The shared tier's fill is Valkey's to report, and is 0 here."),
    "used_bytes": (Gauge, "What its blocks take."),
    "kv_bytes": (Gauge, "What they would take without compression."),
    "blocks": (Gauge, "Blocks held."),
    "tokens": (Gauge, "Tokens held."),
    "leased_blocks": (Gauge, "Blocks that are in use, and cannot be evicted for room."),
    "ttl_seconds": (Gauge, "The idle time after which a block leaves."),
    "hit_tokens": (Counter, "Tokens that loads found in the tier."),
    "hit_bytes": (Counter, "Their KV."),
    "admitted_bytes": (Counter, "KV that has entered the tier, before compression."),
    "evicted_blocks": (Counter, "Blocks that left for room or a quota."),
    "expired_blocks": (Counter, "Blocks that left for ttl or max_age."),
    "removed_blocks": (Counter, "Blocks that left, by reason."),
}


def make_registry(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Stats(service))
    ProcessCollector(registry=registry)
    return registry


class _Stats(Collector):
    def __init__(self, service: Service) -> None:
        self._service, self._version = service, version("tierstore")

    def collect(self) -> Iterator[Metric]:
        stats = as_dict(self._service.stats(pb.StatsRequest()))
        tiers = stats["tiers"]
        yield InfoMetricFamily("tierstore_build", "The daemon's version.", {"version": self._version})
        yield from _families("tierstore", DAEMON | SHARED if "shared" in tiers else DAEMON, [], {(): stats})
        yield from _families("tierstore_tier", TIER, ["tier"], {(name,): tier for name, tier in tiers.items()})

        up = Gauge("tierstore_tier_up", "0 for a tier that is configured and cannot be used.", labels=["tier"])
        wanted = {"disk": False} if self._service.state.config.disk.capacity else {}
        in_use = {name: name != "shared" or stats["shared_reachable"] for name in tiers}
        for name, usable in (wanted | in_use).items():
            up.add_metric([name], usable)
        yield up

        ratios = Gauge("tierstore_tier_compression_ratio", "KV held for each byte that it takes.", labels=["tier"])
        for name, tier in tiers.items():
            if tier["capacity_bytes"]:
                ratios.add_metric([name], compression(name, tier) or 1)
        yield ratios

        meaning = "How long calls took, with the client's copy. A load that hit is under the slowest tier that it used."
        latencies = HistogramMetricFamily("tierstore_call_duration_seconds", meaning, labels=["call", "tier"])
        bounds = [*map(floatToGoString, stats["latency_bounds"]), "+Inf"]
        for each in stats["latencies"]:
            buckets = list(zip(bounds, accumulate(each["counts"]), strict=True))
            latencies.add_metric([each["call"], each["tier"] or "none"], buckets, each["seconds"])
        yield latencies


def _families(
    prefix: str, table: _Table, labels: list[str], sources: dict[tuple[str, ...], Fields]
) -> Iterator[Metric]:
    for field, (kind, meaning) in table.items():
        family = kind(f"{prefix}_{field}", meaning, labels=[*labels, "reason"])
        for values, source in sources.items():
            if isinstance(source[field], dict):
                for reason, count in source[field].items():
                    family.add_metric([*values, reason], count)
            else:
                family.add_metric(values, source[field])
        yield family
