"""What the dashboard and `tierstore stats` both show, worked out from the fields of StatsReply."""

from collections import Counter, defaultdict
from itertools import accumulate
from typing import Any

Fields = dict[str, Any]

_IN_MEMORY = ("hbm", "dram")
_BUSIEST = 5
_QUEUES = {"disk": "unwritten_blocks", "shared": "shared_unwritten_blocks"}
_FAULTS = {
    "corrupt_blocks": "corrupt blocks",
    "disk_errors": "disk errors",
    "dropped_tokens": "tokens dropped before the disk",
    "shared_errors": "errors in the shared tier",
    "shared_dropped_tokens": "tokens dropped before the shared tier",
}


def overview(stats: Fields, earlier: Fields | None = None) -> Fields:
    """What is held now, and what has happened since an earlier reading of the same daemon, or since its start."""
    change = _minus(stats, earlier) if earlier else stats
    return {
        "seconds": change["uptime_seconds"],
        **{name: stats[name] for name in ("uptime_seconds", "namespaces", "named_caches", "advice")},
        **{name: change[name] for name in ("requests", "hit_tokens", "miss_tokens", "stored_tokens")},
        "tiers": [
            {
                "name": name,
                "compression": compression(name, tier),
                **{field: tier[field] for field in ("used_bytes", "capacity_bytes", "tokens")},
                **{field: change["tiers"][name][field] for field in ("hit_tokens", "evicted_blocks", "expired_blocks")},
            }
            for name, tier in stats["tiers"].items()
        ],
        "flows": [{"from": source, "to": target, "bytes": size} for source, target, size in _flows(change)],
        "latencies": [_latency(each, stats["latency_bounds"]) for each in change["latencies"] if any(each["counts"])],
        "misses": [
            {"reason": reason, "count": change["misses"][reason], "tokens": tokens}
            for reason, tokens in Counter(change["miss_tokens_by_reason"]).most_common()
            if change["misses"][reason]
        ],
        "queues": {name: stats[field] for name, field in _QUEUES.items() if name in stats["tiers"]},
        "faults": [f"{change[field]:,} {fault}" for field, fault in _FAULTS.items() if change[field]]
        + ["the shared tier does not answer"] * ("shared" in stats["tiers"] and not stats["shared_reachable"]),
    }


def compression(name: str, tier: Fields) -> float | None:
    return tier["kv_bytes"] / tier["used_bytes"] if tier["used_bytes"] and name not in _IN_MEMORY else None


def hit_rates(stats: Fields, earlier: Fields) -> dict[str, float] | None:
    """Each tier's share of the tokens that were asked for between two readings. None if none were."""
    asked = sum(stats[name] - earlier[name] for name in ("hit_tokens", "miss_tokens"))
    hits = {name: tier["hit_tokens"] - earlier["tiers"][name]["hit_tokens"] for name, tier in stats["tiers"].items()}
    return {name: tokens / asked for name, tokens in hits.items()} if asked else None


def busiest(namespaces: list[Fields], field: str) -> list[Fields]:
    """The models or the tenants that were asked for the most tokens, from the entries of a NamespacesReply."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for each in namespaces:
        asked, held = each["hit_tokens"] + each["miss_tokens"], sum(each["bytes"].values())
        totals[each["namespace"][field]].update(asked_tokens=asked, hit_tokens=each["hit_tokens"], bytes=held)
    ranked = sorted(totals.items(), key=lambda item: (-item[1]["asked_tokens"], -item[1]["bytes"]))
    return [{"name": name, **total} for name, total in ranked[:_BUSIEST]]


def _minus(new: Any, old: Any) -> Any:
    if isinstance(new, dict):
        return {key: _minus(value, old[key]) if key in old else value for key, value in new.items()}
    if isinstance(new, list):
        return list(map(_minus, new, old))
    return new - old if isinstance(new, int | float) else new


def _flows(change: Fields) -> list[tuple[str, str, int]]:
    """KV before compression. Every block enters through DRAM, and leaves for an engine from DRAM or HBM."""
    tiers = change["tiers"]
    lower = [name for name in tiers if name not in _IN_MEMORY]
    flows = [("engines", "dram", change["stored_bytes"])]
    flows += [("dram", name, tier["admitted_bytes"]) for name, tier in tiers.items() if name != "dram"]
    if lower:
        flows.append((" + ".join(lower), "dram", max(0, tiers["dram"]["admitted_bytes"] - change["stored_bytes"])))
    flows.append(("dram", "engines", sum(tiers[name]["hit_bytes"] for name in ("dram", *lower))))
    if "hbm" in tiers:
        flows.append(("hbm", "engines", tiers["hbm"]["hit_bytes"]))
    return flows


def _latency(latency: Fields, bounds: list[float]) -> Fields:
    """A percentile is the bound of its bucket, or None past the last."""
    call, tier, counts = latency["call"], latency["tier"], latency["counts"]
    calls, below = sum(counts), list(zip(bounds, accumulate(counts), strict=False))
    return {
        "name": f"load from {tier}" if tier else "load that missed" if call == "load" else call,
        "tier": tier,
        "calls": calls,
        "counts": counts,
        "mean": latency["seconds"] / calls,
        **{f"p{p}": next((bound for bound, count in below if count * 100 >= calls * p), None) for p in (50, 99)},
    }
