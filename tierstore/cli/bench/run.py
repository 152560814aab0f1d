"""Takes the measurements."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch

from tierstore import host
from tierstore.cli import measuring
from tierstore.cli.bench import limits
from tierstore.cli.bench.limits import Step
from tierstore.cli.bench.plan import Case
from tierstore.cli.scratch import ScratchDaemon
from tierstore.cli.terminal import progress
from tierstore.client.client import Client, connect
from tierstore.client.results import Hit
from tierstore.config import format_size
from tierstore.layout import Layout

_SECONDS_A_FIGURE = 2.0
_MIN_SAMPLES = 3
_SPARE_BYTES = 64 << 20


@dataclass
class _Operation:
    name: str
    step: Callable[[], Hit]
    before: Step = lambda: None  # Not timed
    limit: tuple[str, Step] | None = None


class _Rig:
    """One prompt length in one daemon: the operations of each tier, in an order that leaves the prompt stored."""

    def __init__(
        self, daemon: ScratchDaemon, client: Client, layout: Layout, length: int, device: torch.device
    ) -> None:
        self._daemon, self._client, self._cache = daemon, client, client.cache("bench", layout)
        self._kv = _normal_kv(layout, length, device)
        self._out = torch.zeros_like(self._kv)
        self._tokens, self._prompts = list(range(length)), itertools.count()

    def _new_prompt(self) -> None:
        self._cache.evict(self._tokens)
        self._client.flush()
        self._tokens[0] = next(self._prompts)

    def _store(self) -> Hit:
        return self._cache.store(self._tokens, self._kv)

    def _load(self) -> Hit:
        return self._cache.load(self._tokens, out=self._out)

    def _lookup(self) -> Hit:
        return self._cache.lookup(self._tokens)

    def dram(self) -> Iterator[_Operation]:
        up = down = ("memcpy", limits.memcpy(self._out, self._kv))
        if self._kv.is_cuda:
            pinned = self._kv.cpu().pin_memory()
            up, down = ("PCIe", limits.gpu_copy(self._out, pinned)), ("PCIe", limits.gpu_copy(pinned, self._kv))
        yield _Operation("store", self._store, self._new_prompt, down)
        self._client.flush()
        yield _Operation("lookup", self._lookup)
        yield _Operation("load", self._load, limit=up)

    def disk(self) -> Iterator[_Operation]:
        file = self._daemon.disk / "plain"

        def store() -> Hit:
            hit = self._store()
            self._client.flush()
            return hit

        def chill() -> None:
            self._cache.evict(self._tokens, "dram")
            measuring.chill(self._daemon, self._client)
            measuring.uncache(file)

        yield _Operation("store", store, self._new_prompt, ("file write", limits.file_write(file, self._kv.nbytes)))
        chill()
        yield _Operation("lookup", self._lookup)
        yield _Operation("load", self._load, chill, ("cold file read", limits.file_read(file)))

    def hbm(self) -> Iterator[_Operation]:
        def promote() -> Hit:
            self._store()
            self._load()
            deadline = time.monotonic() + 60
            while (hit := self._lookup()).tiers["hbm"] < hit.tokens:
                if time.monotonic() > deadline:
                    raise TimeoutError("promotion to HBM did not happen")
            return hit

        yield _Operation("store", promote, self._new_prompt)
        yield _Operation("lookup", self._lookup)
        yield _Operation("load", self._load, limit=("device copy", limits.gpu_copy(self._out, self._kv)))

    def measure(self, tier: str, operation: _Operation, samples: int) -> dict[str, Any]:
        """The operation and its limit take turns, so that a noisy moment slows both."""
        ours: list[float] = []
        theirs: list[float] = []
        deadline = time.monotonic() + _SECONDS_A_FIGURE
        # The first turn pays for first touches, and is left out.
        while len(ours) <= samples and (len(ours) <= _MIN_SAMPLES or time.monotonic() < deadline):
            operation.before()
            if operation.limit:
                theirs.append(_timed(operation.limit[1])[0])
            seconds, hit = _timed(operation.step)
            ours.append(seconds)
            if (hit.tokens if operation.name == "store" else hit.tiers[tier]) != len(self._tokens):
                raise ValueError(f"a {tier} {operation.name} of {len(self._tokens)} tokens gave {hit}")
        if operation.name == "load":
            self._out.view(torch.uint8).zero_()
            operation.before()
            operation.step()
            if not torch.equal(self._out.view(torch.uint8), self._kv.view(torch.uint8)):
                raise ValueError(f"a load from {tier} returned other bytes than were stored")
        p50, p99 = np.percentile(ours[1:], [50, 99]).tolist()
        row: dict[str, Any] = {"samples": len(ours) - 1, "p50_ms": p50 * 1e3, "p99_ms": p99 * 1e3}
        if operation.name != "lookup":
            row["gb_per_s"] = self._kv.nbytes / p50 / 1e9
        if operation.limit:
            limit = float(np.median(theirs[1:]))
            row |= {"limit": operation.limit[0], "limit_gb_per_s": self._kv.nbytes / limit / 1e9}
            row["share_of_limit"] = limit / p50
        return row


def _timed(step: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = step()
    return time.perf_counter() - start, result


def _normal_kv(layout: Layout, length: int, device: torch.device) -> torch.Tensor:
    """Normal values cost the codec about what real KV does. They repeat with a prime period, so no two blocks match."""
    kv = torch.empty(math.prod(layout.shape(length)), dtype=layout.dtype, device=device)
    pattern = torch.randn(4_000_037, generator=torch.Generator().manual_seed(0)).to(device, layout.dtype)
    for part in kv.split(len(pattern)):
        part.copy_(pattern[: len(part)])
    return kv.view(layout.shape(length))


def _why_skip(size: int, tiers: list[str], device: torch.device, directory: Path) -> str | None:
    """The source, the target and the tier each hold a copy."""
    needs = {"memory": (3 * size, host.memory_available() * 0.7)}
    if device.type == "cuda":
        needs["GPU memory"] = (4 * size, torch.cuda.mem_get_info(device)[0] * 0.9)
    if "disk" in tiers:
        needs["disk"] = (4 * size, host.disk_room(directory))
    return next((f"needs {format_size(need)} of {what}" for what, (need, have) in needs.items() if need > have), None)


def run(cases: list[Case], tiers: list[str], samples: int, name: str | None, directory: Path | None) -> dict[str, Any]:
    device, directory = measuring.choose_device(name), directory or platformdirs.user_cache_path()
    rows, skipped = [], []
    if "hbm" in tiers and device.type != "cuda":
        tiers = [tier for tier in tiers if tier != "hbm"]
        skipped.append("hbm: needs a GPU")
    jobs = []
    for case in cases:
        reasons = {n: _why_skip(n * case.layout.token_bytes, tiers, device, directory) for n in case.lengths}
        skipped += [f"{case.model}, {n:,} tokens: {reason}" for n, reason in reasons.items() if reason]
        lengths = [n for n, reason in reasons.items() if not reason]
        # HBM has a daemon to itself, because it would otherwise serve the other tiers' loads.
        groups = ([tier for tier in tiers if tier == "hbm"], [tier for tier in tiers if tier != "hbm"])
        jobs += [(case, lengths, group) for group in groups if group and lengths]
    if not jobs:
        raise ValueError(f"nothing to measure: {'; '.join(skipped)}")
    with progress() as bar:
        task = bar.add_task("starting", total=sum(3 * len(lengths) * len(group) for _, lengths, group in jobs))
        for case, lengths, group in jobs:
            size = lengths[-1] * case.layout.token_bytes + _SPARE_BYTES
            settings: dict[str, dict[str, Any]] = {
                "hbm": {"capacity": size * ("hbm" in group), "granularity": 64},
                "dram": {"capacity": size},
                "disk": {"capacity": 3 * size * ("disk" in group)},
            }
            with ScratchDaemon(settings, directory) as daemon, connect(daemon.address, timeout=60) as client:
                for length in lengths:
                    rig = _Rig(daemon, client, case.layout, length, device)
                    measuring.settle(daemon)
                    for tier in group:
                        for operation in getattr(rig, tier)():
                            place = {"model": case.model, "tokens": length, "tier": tier, "op": operation.name}
                            bar.update(task, description=" ".join(map(str, place.values())), refresh=True)
                            shape = {"layout": case.layout.name, "dtype": case.layout.dtype_name}
                            shape_and_size = shape | {"bytes": length * case.layout.token_bytes}
                            rows.append(place | shape_and_size | rig.measure(tier, operation, samples))
                            bar.advance(task)
                    client.clear("bench")
                    del rig, operation
    return {"device": measuring.device_name(device), "rows": rows, "skipped": skipped}
