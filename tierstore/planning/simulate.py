"""`tierstore simulate`: what one config would have done with a trace."""

from dataclasses import asdict
from typing import Any

from tierstore.config import Config, load_config, profiles
from tierstore.keys import LOCAL_TIERS
from tierstore.planning.cost import Hardware, bill
from tierstore.planning.optimum import Future
from tierstore.planning.replay import capacities, replay
from tierstore.planning.traces import Trace
from tierstore.planning.workers import Advance, replay_each

_DAY = 24 * 3600


def simulate(trace: Trace, config: Config, hardware: Hardware) -> dict[str, Any]:
    outcome, future, sizes = replay(trace.requests, config, hardware.compression), Future(trace), capacities(config)
    served = dict(zip(LOCAL_TIERS, outcome.served.sum(0).tolist(), strict=True))
    return {
        "requests": len(trace.requests),
        "seconds": trace.seconds,
        "prompt_tokens": trace.tokens,
        "distinct_bytes": future.distinct_bytes,
        "hit_tokens": sum(served.values()),
        "hit_rate": outcome.hit_rate(),
        "optimum_hit_rate": future.hit_rate(sizes["dram"] + int(sizes.get("disk", 0) * hardware.compression)),
        "unlimited_hit_rate": future.hit_rate(future.distinct_bytes),
        "tiers": {
            tier: {
                "capacity_bytes": size,
                "policy": getattr(config, tier).policy,
                "hit_tokens": served[tier],
                "hit_rate": served[tier] / trace.tokens,
                "share": served[tier] / max(1, sum(served.values())),
            }
            for tier, size in sizes.items()
        },
        "disk_written_bytes": outcome.disk_bytes,
        "disk_written_bytes_per_day": round(outcome.disk_bytes * _DAY / trace.seconds) if trace.seconds >= 1 else None,
        "ttft_seconds": hardware.first_token(outcome),
        **bill(outcome, config.prices),
        "assumed": asdict(hardware),
    }


def compare_profiles(trace: Trace, config: Config, hardware: Hardware, advance: Advance) -> dict[str, Any]:
    """The config's tiers under each hosted API's terms and prices. The config's own profile keeps its overrides."""
    configs = {}
    for name in profiles():
        theirs = config if name == config.profile else load_config({"profile": name})
        configs[name] = config.model_copy(update={"control": theirs.control, "prices": theirs.prices})
    outcomes = replay_each(trace.requests, list(configs.values()), hardware.compression, "profiles", advance)
    return {
        name: {"hit_rate": outcome.hit_rate(), **bill(outcome, each.prices), "prices": each.prices.model_dump()}
        for (name, each), outcome in zip(configs.items(), outcomes, strict=True)
    }
