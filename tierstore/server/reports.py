"""The calls that say what the store holds, and how it is doing."""

import bisect
import heapq
import threading
import time

import numpy as np

from tierstore.core.owners import Owner
from tierstore.core.tier import CAUSES, Tier
from tierstore.server.advice import advise
from tierstore.server.named import NamedCaches
from tierstore.server.requests import selects
from tierstore.server.shared import SharedTier
from tierstore.server.state import State
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import namespace_message

_BOUNDS = [float(f"{digit}e{power}") for power in range(-5, 1) for digit in (1, 2.5, 5)]  # 10 µs to 5 s
_MOST_LISTED = 1 << 16


class Reports:
    """`_timing` guards the latencies."""

    def __init__(self, state: State, named: NamedCaches, shared: SharedTier | None) -> None:
        self._shared = shared
        self._state, self._ledger, self._named, self._started = state, state.ledger, named, time.monotonic()
        kinds = [("lookup", ""), ("store", ""), *(("load", tier) for tier in ("", *state.tiers))]
        self._latencies = {
            (call, tier): pb.Latency(call=call, tier=tier, counts=[0] * (len(_BOUNDS) + 1)) for call, tier in kinds
        }
        self._timing = threading.Lock()

    def timed(self, call: str, began: float, tier: str = "") -> None:
        """Note a call that began at this reading of `time.monotonic`, and ends now."""
        seconds, latency = time.monotonic() - began, self._latencies[call, tier]
        with self._timing:
            latency.counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
            latency.seconds += seconds

    def stats(self, _: pb.StatsRequest) -> pb.StatsReply:
        ledger = self._ledger
        with self._state.lock, self._timing:
            reply = pb.StatsReply(
                uptime_seconds=time.monotonic() - self._started,
                tiers={name: self._tier_stats(name) for name in self._state.tiers},
                namespaces=len(ledger.owners.by_id),
                unwritten_blocks=ledger.backlog.count,
                advice=list(advise(ledger)),
                latency_bounds=_BOUNDS,
                latencies=list(self._latencies.values()),
                named_caches=len(self._named),
                **vars(ledger.counters),
            )
        if self._state.disk:
            reply.tiers["disk"].capacity_bytes = self._state.disk.capacity
        if shared := self._shared:
            reply.tiers["shared"].admitted_bytes = shared.writer.written_bytes
            reply.shared_reachable = shared.clears.reachable
            reply.shared_errors = shared.valkey.errors + shared.reader.skipped
            reply.shared_unwritten_blocks = shared.writer.unwritten_blocks
            reply.shared_dropped_tokens = shared.writer.dropped_tokens
        return reply

    def _parts(self, name: str) -> list[Tier]:
        ledger = self._ledger
        return {"hbm": list(ledger.hbm.values()), "dram": [ledger.dram], "disk": [ledger.disk], "shared": []}[name]

    def _tier_stats(self, name: str) -> pb.TierStats:
        parts, summed = self._parts(name), ("used_bytes", "kv_bytes", "tokens", "admitted_bytes")
        removed = {cause: sum(tier.removed_blocks[cause] for tier in parts) for cause in CAUSES}
        return pb.TierStats(
            capacity_bytes=sum(tier.capacity for tier in parts),
            blocks=sum(tier.heap.count for tier in parts),
            leased_blocks=sum(int(np.count_nonzero(tier.leases)) for tier in parts),
            hit_tokens=self._ledger.tier_hit_tokens[name],
            hit_bytes=self._ledger.tier_hit_bytes[name],
            evicted_blocks=removed["room"] + removed["quota"],
            expired_blocks=removed["ttl"] + removed["max_age"],
            removed_blocks=removed,
            ttl_seconds=min(getattr(self._state.config, name).ttl, 1e12),
            **{field: sum(getattr(tier, field) for tier in parts) for field in summed},
        )

    def namespaces(self, selection: pb.Selection) -> pb.NamespacesReply:
        with self._state.lock:
            owners = list(self._ledger.owners.by_id.values())
        owners = [owner for owner in owners if selects(selection, owner.namespace)]
        limit = min(selection.limit or 1000, _MOST_LISTED)
        busiest = heapq.nlargest(limit, owners, key=lambda owner: owner.hit_tokens + owner.miss_tokens)
        return pb.NamespacesReply(namespaces=map(self._namespace_stats, busiest), total=len(owners))

    def _namespace_stats(self, owner: Owner) -> pb.NamespaceStats:
        namespace = owner.namespace
        stats = pb.NamespaceStats(
            namespace=namespace_message(namespace), hit_tokens=owner.hit_tokens, miss_tokens=owner.miss_tokens
        )
        with self._state.lock:
            for name in set(self._state.tiers) - {"shared"}:
                parts = self._parts(name)
                stats.tokens[name] = (
                    sum(int(tier.owner_blocks[owner.number]) for tier in parts) * namespace.block_tokens
                )
                stats.bytes[name] = sum(int(tier.owner_bytes[owner.number]) for tier in parts)
        return stats
