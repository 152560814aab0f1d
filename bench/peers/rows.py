"""The rows of the comparison. Each yields its figures, and says how they stand to the target."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.peers.field import Entry, field, settle, take_turns
from bench.peers.work import LLAMA_8B, SMOLLM2, TINY, Work

US, MEMCPY = "tierstore", "memcpy, all cores"
_TENSOR: Entry = ("tierstore.Tensor", {})
_PAGES: Entry = ("tierstore.Pages", {})
_MOONCAKE: dict[str, Entry] = {"Mooncake": ("mooncake.Mooncake", {})}
_VALKEY: dict[str, Entry] = {"Valkey": ("valkey.Valkey", {})}
_LMCACHE: dict[str, Entry] = {
    "LMCache (engine copies)": ("lmcache.LMCache", {"copier": "engine"}),
    "LMCache (server copies)": ("lmcache.LMCache", {"copier": "lmcache"}),
}


@dataclass
class Figures:
    path: str
    unit: str
    values: dict[str, float]
    ratios: dict[str, float]
    target: str
    met: bool


def _rates(work: Work, seconds: dict[str, float]) -> dict[str, float]:
    """GB/s of KV. A system that runs in several ways, named in brackets, is given its best."""
    rates: dict[str, float] = {}
    for way, taken in seconds.items():
        name = way.partition(" (")[0]
        rates[name] = max(rates.get(name, 0), work.bytes / taken / 1e9)
    return rates


def _milliseconds(work: Work, rates: dict[str, float]) -> dict[str, float]:
    return {name: work.bytes / rate / 1e6 for name, rate in rates.items()}


def _over_best_peer(rates: dict[str, float]) -> float:
    return rates[US] / max(rates.get(name, 0) for name in ("LMCache", "Mooncake", "Valkey"))


def _play(work: Work, entries: dict[str, Entry], calls: list[str], rounds: int) -> Iterator[tuple[str, Any]]:
    with field(work, entries) as players:
        for player in players.values() if "store" not in calls else ():
            player("time", "store")
        times = take_turns(players, calls, rounds)
    return ((call, _rates(work, seconds)) for call, seconds in times.items())


def dram(rounds: int) -> Iterator[Figures]:
    work, paged = Work(LLAMA_8B, 4096), "tierstore, pages"
    entries = {US: _TENSOR, paged: _PAGES, MEMCPY: ("limits.Memcpy", {})} | _MOONCAKE | _VALKEY | _LMCACHE
    for call, rates in _play(work, entries, ["store", "load"], rounds):
        pages = {US: rates.pop(paged), "LMCache": rates["LMCache"]}
        peer, limit, lmcache = _over_best_peer(rates), rates[US] / rates[MEMCPY], _over_best_peer(pages)
        ratios, target = {"best peer": peer, "memcpy": limit}, "2× the best peer, or 0.9× memcpy"
        yield Figures(f"DRAM {call}", "GB/s", rates, ratios, target, peer >= 2 or limit >= 0.9)
        yield Figures(f"DRAM {call}, 16-token pages", "GB/s", pages, {"LMCache": lmcache}, "3× LMCache", lmcache >= 3)


def lookup(rounds: int) -> Iterator[Figures]:
    entries = {US: _TENSOR, "LMCache": ("lmcache.LMCache", {})} | _MOONCAKE | _VALKEY
    for work in (Work(TINY, tokens << 10, chunk=chunk) for chunk in (64, 256) for tokens in (32, 128)):
        for _, rates in _play(work, entries, ["lookup"], 10 * rounds):
            path, peer = f"lookup, {work.tokens >> 10}k tokens, peers in units of {work.chunk}", _over_best_peer(rates)
            yield Figures(path, "ms", _milliseconds(work, rates), {"best peer": peer}, "2× the best peer", peer >= 2)


def small(rounds: int) -> Iterator[Figures]:
    work = Work(SMOLLM2, 1024)
    for _, rates in _play(work, {US: _PAGES} | _LMCACHE | _MOONCAKE | _VALKEY, ["lookup_and_load"], 5 * rounds):
        ratios = {"LMCache": rates[US] / rates["LMCache"], "best peer": _over_best_peer(rates)}
        path = "lookup and load, 1,024 tokens"
        yield Figures(path, "ms", _milliseconds(work, rates), ratios, "2× LMCache", ratios["LMCache"] >= 2)


def disk(rounds: int) -> Iterator[Figures]:
    entries = {US: _TENSOR, "bare": ("limits.BareDisk", {})} | _MOONCAKE
    entries |= {f"LMCache (O_DIRECT {on})": ("lmcache.LMCache", {"direct": on}) for on in (False, True)}
    for name, work in {"8B": Work(LLAMA_8B, 4096, disk=True), "135M": Work(SMOLLM2, 24 << 10, disk=True)}.items():
        with field(work, entries) as players:
            for player in players.values():
                player("time", "store")
            for player in players.values():
                player("chill")
            rates = _rates(work, take_turns(players, ["load"], rounds, cold=True)["load"])
            sizes = {"values": players["bare"]("payload_bytes"), "LMDB file": players[US]("file_bytes")}
        peer, bare = _over_best_peer(rates), rates[US] / rates["bare"]
        target, met = "2× the best peer; at least 1× it and 0.85× bare", peer >= 2 or (peer > 1 and bare >= 0.85)
        yield Figures(f"cold disk load, {name} shape", "GB/s", rates, {"best peer": peer, "bare": bare}, target, met)
    # Only in the model's own shape is each block real KV.
    ratios = {f"smaller {name}": work.bytes / size for name, size in sizes.items()}
    met = ratios["smaller values"] >= 1.45 and ratios["smaller LMDB file"] >= 1.25
    values = {name: size / 1e6 for name, size in ({"raw": work.bytes} | sizes).items()}
    yield Figures("disk bytes", "MB", values, ratios, "values 1.45×, file 1.25×", met)


def behind(rounds: int) -> Iterator[Figures]:
    work, prompts = Work(LLAMA_8B, 1024, disk=True), 24
    with field(work, {US: ("tierstore.Tensor", {"dram": (prompts + 2) * work.bytes})}) as players:
        players[US]("time", "store")
        turns = [players[US]("time_behind_writes", prompts) for _ in range(-(-rounds // 2))]
    busy, idle = (np.percentile(np.concatenate(times), 99) * 1e3 for times in zip(*turns, strict=True))
    path = f"p99 of {sum(len(times) for times, _ in turns)} loads during write-behind"
    yield Figures(path, "ms", {"writing": busy, "idle": idle}, {"idle": busy / idle}, "2× or less", busy <= 2 * idle)


def tcp(rounds: int) -> Iterator[Figures]:
    classes = {US: "tierstore.Tensor", "LMCache": "lmcache.LMCache", "Mooncake": "mooncake.Mooncake"}
    entries = {name: (path, {"tcp": True}) for name, path in (classes | {"Valkey": "valkey.Valkey"}).items()}
    entries["bare gRPC"] = ("limits.BareGrpc", {})
    for call, rates in _play(Work(LLAMA_8B, 2048), entries, ["store", "load"], rounds):
        ratios = {name: rates[US] / rates[name] for name in ("LMCache", "bare gRPC")}
        met = ratios["LMCache"] >= 2 and ratios["bare gRPC"] >= 0.85
        ratios["best peer"] = _over_best_peer(rates)
        yield Figures(f"TCP {call}", "GB/s", rates, ratios, "2× LMCache, and 0.85× bare gRPC", met)


def crowd(rounds: int) -> Iterator[Figures]:
    work, clients, ours, limits = Work(LLAMA_8B, 1024), 8, [], []
    whole = Work(LLAMA_8B, clients * work.tokens)
    with (
        field(whole, {MEMCPY: ("limits.Memcpy", {})}) as limit,
        field(work, {US: ("tierstore.Tensor", {"dram": whole.capacity})}) as first,
        field(
            work, {f"client {i}": ("tierstore.Tensor", {"address": first[US]("address")}) for i in range(1, clients)}
        ) as rest,
    ):
        players = [first[US], *rest.values()]
        for player in (*players, limit[MEMCPY]):
            player("time", "store")
        settle()
        for _ in range(rounds):
            limits.append(whole.bytes / limit[MEMCPY]("time", "load") / 1e9)
            for player in players:
                player("wipe")
            start = time.monotonic()
            for player in players:
                player.ask("load_until", start + 0.5)
            loaded, ends = zip(*(player.answer() for player in players), strict=True)
            ours.append(sum(loaded) / (max(ends) - start) / 1e9)
            for player in players:
                player("check")
    rates = {US: statistics.median(ours), MEMCPY: statistics.median(limits)}
    share = rates[US] / rates[MEMCPY]
    yield Figures(
        f"{clients} client processes loading", "GB/s", rates, {"memcpy": share}, "0.85× memcpy", share >= 0.85
    )
