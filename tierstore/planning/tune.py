"""`tierstore tune`: chooses settings on the first part of a trace, and checks them on the rest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tierstore.config import GIB, Config, format_size
from tierstore.config.values import MIN_DISK_BYTES
from tierstore.core.policies import POLICIES
from tierstore.keys import LOCAL_TIERS
from tierstore.planning.cost import Hardware, Rent
from tierstore.planning.optimum import Future
from tierstore.planning.replay import IDLE_TIMES, Outcome, capacities
from tierstore.planning.traces import Trace
from tierstore.planning.workers import Advance, replay_each
from tierstore.times import format_seconds

MIN_REQUESTS = 20

_SEARCHED = 0.7  # Of the requests
_TIE = 0.002  # Hit rates that differ by less are taken as equal
_WORSE = 0.005  # A choice that does this much worse in the check is not made
_DRAM_SHARES = (1, 0.9, 0.7, 0.4, 0.15)  # Of a cost budget
_SCALES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 2)
_MIB = 1 << 20
_DAY = 24 * 3600


@dataclass(frozen=True)
class Budget:
    """Bytes, and money a month. Without a cost, a size that is not given is the config's."""

    memory: int | None
    disk: int | None
    cost: float | None
    rent: Rent

    def splits(self, config: Config) -> list[dict[str, int]]:
        """The ways to spend it, as capacities."""
        if self.cost is None:
            disk = config.disk.capacity if self.disk is None else self.disk
            return [{"dram": self.memory or config.dram.capacity, "disk": disk}]
        most = 1 << 50
        most_disk = (most if config.disk.capacity else 0) if self.disk is None else self.disk
        money, rent, splits = self.cost * GIB, self.rent, []
        for share in _DRAM_SHARES:
            dram = min(money * share / rent.dram, self.memory or most)
            disk = _whole(min((money - dram * rent.dram) / rent.disk, most_disk))
            dram = _whole(min((money - disk * rent.disk) / rent.dram, self.memory or most))
            if dram and (split := {"dram": dram, "disk": disk}) not in splits:
                splits.append(split)
        if not splits:
            raise ValueError(f"the budget does not buy 1 MiB of DRAM at {rent.dram:g} a GiB")
        return splits

    def replays(self, config: Config) -> int:
        splits = len(self.splits(config))
        return splits * (splits > 1) + len(POLICIES) + len(_SCALES) + 3


def _whole(size: float) -> int:
    """Rounded down to a size that is easy to read."""
    unit = GIB if size >= 32 * GIB else _MIB
    return int(size // unit * unit)


def _with(config: Config, **keys: Mapping[str, Any]) -> Config:
    """Each key has its values by tier."""
    changes = {tier: {key: values[tier] for key, values in keys.items() if tier in values} for tier in LOCAL_TIERS}
    return config.model_copy(update={t: getattr(config, t).model_copy(update=changes[t]) for t in LOCAL_TIERS})


def _first_of_best(rates: Sequence[float]) -> int:
    return next(i for i, rate in enumerate(rates) if rate >= max(rates) - _TIE)


class Tuner:
    """A tier is judged by the hit rate of it and those above it, so one replay tries a setting in every tier."""

    def __init__(self, trace: Trace, config: Config, budget: Budget, hardware: Hardware, advance: Advance) -> None:
        if len(trace.requests) < MIN_REQUESTS:
            raise ValueError(
                f"the trace is too short to judge a ttl or anything else: it has {len(trace.requests)} requests, "
                f"and tuning needs {MIN_REQUESTS} at the very least"
            )
        self._trace, self._given, self._budget, self._hardware, self._advance = trace, config, budget, hardware, advance
        self._searched = Trace(trace.requests[: int(len(trace.requests) * _SEARCHED)])
        self._future = Future(self._searched)
        self._notes: list[str] = []

    def _try(self, configs: Sequence[Config], stage: str, trace: Trace | None = None) -> list[Outcome]:
        requests = (trace or self._searched).requests
        return replay_each(requests, configs, self._hardware.compression, stage, self._advance)

    def run(self) -> dict[str, Any]:
        given = self._spend()
        tiers = list(capacities(given))
        timeless = _with(given, ttl=dict.fromkeys(tiers, math.inf))
        trials = [_with(timeless, policy=dict.fromkeys(tiers, name)) for name in POLICIES]
        outcomes = dict(zip(POLICIES, self._try(trials, "policies"), strict=True))
        rates = {tier: {name: outcome.hit_rate(tier) for name, outcome in outcomes.items()} for tier in tiers}
        policies = {tier: list(POLICIES)[_first_of_best(list(rates[tier].values()))] for tier in tiers}
        scaled = self._scaled(_with(timeless, policy=policies))
        by_size = list(zip(scaled, self._try(scaled, "capacities"), strict=True))

        chosen: dict[str, dict[str, Any]] = {"capacity": {}, "ttl": {}, "policy": policies}
        curves = {}
        for tier in tiers:
            size, best = capacities(given)[tier], outcomes[policies[tier]]
            sizes = sorted(
                (
                    {capacities(c)[tier]: o.hit_rate(tier) for c, o in by_size} | {size: rates[tier][policies[tier]]}
                ).items()
            )
            ttls = np.cumsum(best.idle[: LOCAL_TIERS.index(tier) + 1].sum(0)) / self._searched.tokens
            ttl, judged = self._ttl(tier, ttls, max(chosen["ttl"].values(), default=0))
            chosen["ttl"][tier] = ttl
            if tier != "hbm":
                within = [point for point in sizes if point[0] <= size]
                enough = within[_first_of_best([rate for _, rate in within])][0]
                chosen["capacity"][tier] = min(size, 2 * enough) if judged else size
                if 2 * enough < size:
                    self._notes.append(f"{tier} needs only {format_size(enough)} for the traffic that was searched.")
            room = self._hardware.compression if tier == "disk" else 1
            curves[tier] = {
                "policies": rates[tier],
                "capacity": [[size, rate, self._future.hit_rate(int(size * room))] for size, rate in sizes],
                "ttl": [list(point) for point in zip(IDLE_TIMES.tolist(), ttls[:-1].tolist(), strict=True)],
                "ttl_judged": judged,
            }
        if self._given.control.ttl:
            self._notes.append(f"control.ttl, {format_seconds(self._given.control.ttl)}, replaces the last tier's ttl.")
        tuned, check = self._check(given, _with(given, **chosen))
        return {
            "requests": len(self._trace.requests),
            "seconds": self._trace.seconds,
            "searched": {"requests": len(self._searched.requests), "seconds": self._searched.seconds},
            "settings": self._settings(tuned),
            "given": self._settings(given),
            "monthly_cost": self._budget.rent.of(capacities(tuned)),
            "check": check,
            "notes": self._notes,
            "tiers": curves,
            "assumed": asdict(self._hardware) | {"rent": asdict(self._budget.rent)},
        }

    def _spend(self) -> Config:
        """The given config, with the capacities that get the most hits from the budget, and then the quickest."""
        configs = [_with(self._given, capacity=split) for split in self._budget.splits(self._given)]
        if len(configs) == 1:
            return configs[0]
        outcomes = self._try([_with(each, ttl=dict.fromkeys(LOCAL_TIERS, math.inf)) for each in configs], "budget")
        order = sorted(range(len(configs)), key=lambda i: self._hardware.first_token(outcomes[i])["mean"])
        return configs[order[_first_of_best([outcomes[i].hit_rate() for i in order])]]

    def _scaled(self, config: Config) -> list[Config]:
        """Smaller and larger tiers. A size past all that the trace stores would show nothing."""
        tops = {tier: min(size, self._future.distinct_bytes) for tier, size in capacities(config).items()}
        least = max(MIN_DISK_BYTES, *(request.block_bytes for request in self._searched.requests))
        return [
            _with(config, capacity={tier: max(least, _whole(top * scale)) for tier, top in tops.items()})
            for scale in _SCALES
        ]

    def _ttl(self, tier: str, rates: Any, above: float) -> tuple[float, bool]:
        """The shortest ttl that keeps a tier's hits, and whether the trace is long enough to tell.

        A trace shows no return after a longer pause than itself. So a ttl is lengthened on any evidence, but shortened
        only if the trace could have shown the hits that it is there for.
        """
        given, span = getattr(self._given, tier).ttl, self._searched.seconds
        times, first = [*map(float, IDLE_TIMES), math.inf, math.inf], int(np.argmax(rates >= rates[-1] * (1 - _TIE)))
        needed = times[first]
        doubted = max(needed, min(given, _DAY))
        if judged := span >= 2 * doubted and rates[-1] > 0:
            return max(needed, min(times[first + 1], given), above), True  # With a step to spare
        ttl = max(needed, given, above)
        if span < 2 * doubted:
            self._notes.append(
                f"The trace is too short to judge the {tier} ttl of {format_seconds(doubted)}: that takes a recording "
                f"of {format_seconds(math.ceil(2 * doubted / _SEARCHED / 3600) * 3600)} or more. "
                f"The ttl {'stays' if ttl == given else 'grows to'} {format_seconds(ttl)}, and the capacity is not cut."
            )
        return ttl, judged

    def _check(self, given: Config, tuned: Config) -> tuple[Config, dict[str, Any]]:
        """Replay the whole trace, so that the tiers are warm, and count only the part that was not searched."""
        configs = {"tuned": tuned, "given": given, "lru": _with(given, policy=dict.fromkeys(LOCAL_TIERS, "lru"))}
        check: dict[str, Any] = {}
        for name, whole in zip(configs, self._try(list(configs.values()), "check", self._trace), strict=True):
            rest = whole.since(len(self._searched.requests))
            check[name] = {
                "hit_rate": rest.hit_rate(),
                "memory_hit_rate": rest.hit_rate("dram"),
                "ttft_seconds": self._hardware.first_token(rest)["mean"],
            }
        if check["tuned"]["hit_rate"] < check["given"]["hit_rate"] - _WORSE:
            self._notes.append(
                f"The search's choice hit only {check['tuned']['hit_rate']:.1%} in the check, so the given settings "
                "are kept. The traffic may have changed during the trace."
            )
            return given, check | {"tuned": check["given"]}
        return tuned, check

    @staticmethod
    def _settings(config: Config) -> dict[str, dict[str, Any]]:
        """As they are written in a file."""
        settings: dict[str, dict[str, Any]] = {}
        for tier in LOCAL_TIERS:
            section, own = getattr(config, tier), settings.setdefault(tier, {})
            if (size := section.capacity) is not None:
                unit, name = next(each for each in ((GIB, "GiB"), (_MIB, "MiB"), (1, "")) if size % each[0] == 0)
                own["capacity"] = f"{size // unit}{name}" if size and name else size
            if size != 0:
                own |= {"ttl": format_seconds(section.ttl), "policy": section.policy}
        return settings
