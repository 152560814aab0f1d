"""Drives the server's ledger as an engine and the daemon's threads would, with no bytes and no waiting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tierstore.config import GIB, Config
from tierstore.core.holdings import DISK, HBM
from tierstore.core.index import ABSENT, Keys, leading
from tierstore.core.ledger import Ledger
from tierstore.core.prompt import Prompt
from tierstore.core.space import Places, Space
from tierstore.core.tier import Lease, Tier
from tierstore.keys import LOCAL_TIERS, Namespace
from tierstore.planning.traces import Request
from tierstore.tiers.disk.format import budget, footprint

DEFAULT_HBM = int(0.04 * 80 * GIB)  # The default pool, on a card of 80 GiB
IDLE_TIMES = np.array([10, 30, 60, 120, 300, 600, 1200, 1800] + [3600 * h for h in (1, 2, 4, 6, 12, 24, 48, 168)])

_GPU = "simulated"
_SWEEPS = 16  # In a ttl
_footprint = cache(footprint)


@dataclass
class Outcome:
    """The first four have a row for each request."""

    tokens: NDArray[np.int64]
    served: NDArray[np.int64]  # Tokens, by tier
    stored: NDArray[np.int64]  # Tokens
    token_bytes: NDArray[np.float64]
    idle: NDArray[np.int64]  # Tokens served, by tier and by the first of IDLE_TIMES that their idle time was within
    disk_bytes: int  # Written

    def hit_rate(self, tier: str = "disk") -> float:
        """The share of tokens that came from a tier or a faster one."""
        return float(self.served[:, : LOCAL_TIERS.index(tier) + 1].sum() / max(1, self.tokens.sum()))

    def since(self, start: int) -> "Outcome":
        """With the rows of the requests from one on."""
        return replace(
            self, **{key: getattr(self, key)[start:] for key in ("tokens", "served", "stored", "token_bytes")}
        )


def capacities(config: Config) -> dict[str, int]:
    """Of the tiers that are on."""
    hbm = DEFAULT_HBM if config.hbm.capacity is None else config.hbm.capacity
    sizes = hbm, config.dram.capacity, config.disk.capacity
    return {tier: size for tier, size in zip(LOCAL_TIERS, sizes, strict=True) if size}


class _Count(Space):
    """An arena in which it does not matter where a block lies."""

    def take(self, count: int, size: int) -> Places:
        count = min(count, self.free // size)
        self.free -= count * size
        return np.zeros(count, np.int64)

    def give(self, places: Places, sizes: int | NDArray[np.int64]) -> None:
        self.free += len(places) * sizes if isinstance(sizes, int) else int(sizes.sum())


def replay(requests: Sequence[Request], config: Config, compression: float = 1.0) -> Outcome:
    """Each request loads what it can to one GPU, and then offers the rest. The disk is never behind."""
    return _Replay(config, compression).run(requests)


class _Replay:
    def __init__(self, config: Config, compression: float) -> None:
        self._seconds, self._compression, self._disk_bytes = 0.0, compression, 0
        dram, disk = (config.dram.capacity, config.dram), (budget(config.disk.capacity), config.disk)
        ledger = self._ledger = Ledger(dram, disk, lambda: 1 + self._seconds, config.terms)
        if hbm := capacities(config).get("hbm"):
            ledger.add_gpu(_GPU, hbm, config.hbm)
        for tier in (ledger.dram, *ledger.hbm.values()):
            tier.space = _Count(tier.capacity)
        self._sweeps = dict.fromkeys((*ledger.hbm.values(), ledger.dram, ledger.disk), 0.0)
        self._idle = np.zeros((len(LOCAL_TIERS), len(IDLE_TIMES) + 1), np.int64)

    def run(self, requests: Sequence[Request]) -> Outcome:
        served, stored = np.zeros((len(requests), len(LOCAL_TIERS)), np.int64), np.zeros(len(requests), np.int64)
        namespaces = {
            (tokens, size): Namespace(model="trace", dtype="uint8", block_bytes=size, block_tokens=tokens)
            for tokens, size in {(request.block_tokens, request.block_bytes) for request in requests}
        }
        for i, request in enumerate(requests):
            self._seconds = request.seconds
            self._sweep()
            keys = np.zeros((len(request.blocks), 4), np.uint64)
            keys[:, 0] = request.blocks
            namespace = namespaces[request.block_tokens, request.block_bytes]
            served[i] = blocks = self._load(self._ledger.prompt(namespace, keys, tokens=request.tokens))
            stored[i] = self._store(namespace, keys, request.tokens, int(blocks.sum()))
        tokens, block_tokens, block_bytes = np.array([(r.tokens, r.block_tokens, r.block_bytes) for r in requests]).T
        served, stored = served * block_tokens[:, None], stored * block_tokens
        return Outcome(tokens, served, stored, block_bytes / block_tokens, self._idle, self._disk_bytes)

    def _sweep(self) -> None:
        """Only the room is at stake: a block that has expired is never served."""
        for tier, last in self._sweeps.items():
            life = min(tier.rules.ttl, tier.max_age, self._ledger.terms.ttl or math.inf)
            if self._seconds - last > life / _SWEEPS:
                self._sweeps[tier] = self._seconds
                self._ledger.expire(tier.heap.members())

    def _load(self, prompt: Prompt) -> NDArray[np.int64]:
        """As `Loading`. Return the blocks that came from each tier."""
        ledger = self._ledger
        sources = ledger.match(prompt, 0, _GPU)
        rows = ledger.rows(prompt, 0, len(sources))
        idle = IDLE_TIMES.searchsorted((prompt.time - ledger.index.used[rows]) / 1e6)
        np.add.at(self._idle, (sources, idle), prompt.owner.namespace.block_tokens)
        ledger.use(prompt, len(sources))
        served = np.bincount(sources, minlength=len(LOCAL_TIERS))
        if served[DISK]:
            holds, size = ledger.hold(rows), prompt.owner.namespace.block_bytes
            blocks = np.flatnonzero(~ledger.dram.holds(rows))
            while len(blocks) and len(places := ledger.reserve(ledger.dram, len(blocks), size)):
                some, blocks = blocks[: len(places)], blocks[len(places) :]
                ledger.promote(ledger.dram, prompt, some, rows[some], places)
            for hold in holds:
                hold.release()
        if ledger.hbm and served[HBM] < ledger.hbm[_GPU].admits(len(rows), prompt.owner.namespace.block_tokens):
            self._promote(ledger.hbm[_GPU], prompt)
        return served

    def _promote(self, pool: Tier, prompt: Prompt) -> None:
        """As `Promoter`."""
        ledger, namespace = self._ledger, prompt.owner.namespace
        rows = ledger.rows(prompt, 0, prompt.length)
        most = min(leading(ledger.dram.holds(rows)), pool.capacity // namespace.block_bytes)
        rows = rows[: pool.admits(most, namespace.block_tokens)]
        held = pool.holds(rows)
        head, blocks = Lease(pool, rows[held]), np.flatnonzero(~held)
        places = ledger.reserve(pool, len(blocks), namespace.block_bytes)
        head.release()
        ledger.promote(pool, prompt, blocks[: len(places)], rows[blocks[: len(places)]], places)

    def _store(self, namespace: Namespace, keys: Keys, tokens: int, start: int) -> int:
        """As `Storing`. A prompt that is larger than DRAM reaches the disk in pieces. Return the blocks added."""
        ledger, size, added = self._ledger, namespace.block_bytes, 0
        prompt, fit = ledger.prompt(namespace, keys, tokens=tokens, create=True), ledger.dram.capacity // size
        length = min(ledger.usable(prompt, len(keys)), len(keys) if ledger.has_disk and fit else fit)
        ledger.use(prompt, length, storing=True, start=start)
        end, places = ledger.storable(length, namespace.block_tokens), None
        while len(blocks := np.flatnonzero((rows := ledger.rows(prompt, 0, end)) == ABSENT)):
            holds = ledger.hold(rows)
            if places is None and (end := ledger.offer(prompt, start, end)) <= blocks[-1]:
                blocks = blocks[blocks < end]
            places = ledger.reserve(ledger.dram, len(blocks), size)
            if len(places):
                added += len(ledger.commit(prompt, blocks[: len(places)], places))
            written = self._write()
            for hold in holds:
                hold.release()
            if len(places) == len(blocks) or not written:
                break
        if ledger.backlog.count:
            self._write()
        return added

    def _write(self) -> bool:
        """As `Writer`. Return whether anything was written."""
        ledger, before = self._ledger, self._disk_bytes
        while (rows := ledger.backlog.take(1 << 20)) is not None:
            lengths = np.ceil(ledger.dram.sizes(rows) / self._compression).astype(np.int64)
            sizes = np.fromiter(map(_footprint, lengths.tolist()), np.int64, len(rows))
            fits = ledger.room_on_disk(rows, sizes)
            ledger.written(rows[fits], sizes[fits])
            if not fits.all():
                ledger.not_written(rows)
            self._disk_bytes += int(lengths[fits].sum())
            ledger.backlog.take_deleted()
        return self._disk_bytes > before
