"""`tierstore stats`."""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import pairwise

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table

from tierstore.cli.terminal import console, format_duration, table
from tierstore.client.client import Client
from tierstore.config import format_size
from tierstore.errors import Unavailable
from tierstore.server.overview import Fields, busiest, hit_rates, overview

_READINGS = 60
_BARS = "▁▂▃▄▅▆▇█"
_NAME_WIDTH = 48


def show(client: Client, stats: Fields) -> None:
    view, out = overview(stats), console()
    out.print("\n".join(_summary(view, client.settings()["prices"])))
    for each in (_tiers(view), *_details(view, client)):
        out.print(Group("", each))


def watch(client: Client, interval: float, as_json: bool) -> None:
    """It outlasts a restart of the daemon. Into a pipe, it prints one update after another."""
    readings: deque[Fields] = deque(maxlen=_READINGS + 1)
    out = console(None)
    in_place = out.is_terminal and not as_json
    live = Live(console=out, screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), live if in_place else nullcontext():
        while True:
            frame: RenderableType
            try:
                stats = client.stats()
                if readings and stats["uptime_seconds"] < readings[-1]["uptime_seconds"]:
                    readings.clear()
                readings.append(stats)
                frame = json.dumps(stats) if as_json else _frame(client, readings)
            except Unavailable as error:
                readings.clear()
                frame = json.dumps({"error": str(error)}) if as_json else f"{error}; still trying"
            if in_place:
                live.update(frame, refresh=True)
            elif as_json:
                print(frame, flush=True)
            else:
                out.print(Group(frame, ""))
            time.sleep(interval)


def _frame(client: Client, readings: deque[Fields]) -> Group:
    view = overview(readings[-1])
    recent = overview(readings[-1], readings[-2]) if len(readings) > 1 else view
    rates = [hit_rates(new, old) for old, new in pairwise(readings)]
    rows = [
        (
            name,
            "".join(_BARS[round(rate[name] * (len(_BARS) - 1))] if rate else "·" for rate in rates).rjust(_READINGS),
            f"{rates[-1][name]:.0%}" if rates and rates[-1] else "",
        )
        for name in readings[-1]["tiers"]
    ]
    history = table(["tier", "hit rate over time", "now"], rows, left=2)
    details = Columns(_details(view, client, recent), padding=(1, 4))
    return Group(*_summary(view, client.settings()["prices"]), "", _tiers(view), "", history, "", details)


def _summary(view: Fields, prices: Fields) -> Iterator[str]:
    hit, asked = view["hit_tokens"], view["hit_tokens"] + view["miss_tokens"]
    yield (
        f"up {format_duration(view['uptime_seconds'])}; requests: {view['requests']:,}; "
        f"namespaces: {view['namespaces']:,}; named caches: {view['named_caches']:,}"
    )
    saved = f"prefill saved: {hit:,} of {asked:,} tokens ({hit / max(1, asked):.1%})"
    if prices["model"]:
        worth = hit / 1e6 * prices["input"] * (1 - prices["read"])
        saved += f", worth {worth:,.2f} at the prices for {prices['model']}"
    yield saved
    waiting = "".join(f"; {blocks:,} blocks wait for the {tier} tier" for tier, blocks in view["queues"].items())
    yield f"stores: {view['stored_tokens']:,} new tokens{waiting}"
    yield f"faults: {'; '.join(view['faults']) or 'none'}"
    yield from (f"advice: {sentence}" for sentence in view["advice"])


def _tiers(view: Fields) -> Table:
    counts = ("tokens", "hit_tokens", "evicted_blocks", "expired_blocks")
    rows = [
        (
            tier["name"],
            *(format_size(tier[size]) if tier["capacity_bytes"] else "" for size in ("used_bytes", "capacity_bytes")),
            f"{tier['compression']:.2f}×" if tier["compression"] else "",
            *(f"{tier[count]:,}" if tier["capacity_bytes"] or count == "hit_tokens" else "" for count in counts),
        )
        for tier in view["tiers"]
    ]
    return table(["tier", "used", "capacity", "compression", "tokens", "hit tokens", "evicted", "expired"], rows)


def _details(view: Fields, client: Client, recent: Fields | None = None) -> Iterator[Table]:
    """With `recent`, a flow's rate is over that time, and not since the start."""
    recent = recent or view
    rows = [
        (f"{flow['from']} → {flow['to']}", format_size(flow["bytes"]), format_size(now["bytes"] / recent["seconds"]))
        for flow, now in zip(view["flows"], recent["flows"], strict=True)
    ]
    yield table(["flow", "KV", "a second"], rows)
    if view["misses"]:
        reasons = [(miss["reason"], f"{miss['count']:,}", f"{miss['tokens']:,}") for miss in view["misses"]]
        yield table(["miss", "times", "tokens"], reasons)
    if view["latencies"]:
        times = [
            (each["name"], f"{each['calls']:,}", *(_ms(each[figure]) for figure in ("mean", "p50", "p99")))
            for each in view["latencies"]
        ]
        yield table(["latency, ms", "calls", "mean", "p50 ≤", "p99 ≤"], times)
    namespaces = client.namespaces()["namespaces"]
    for field in ("model", "tenant"):
        ranked = busiest(namespaces, field)
        if any(each["name"] for each in ranked):
            yield table([field, "tokens asked", "hit", "held"], map(_busy, ranked))


def _ms(seconds: float | None) -> str:
    return "∞" if seconds is None else f"{seconds * 1e3:,.2f}"


def _busy(each: Fields) -> tuple[str, ...]:
    name, asked = each["name"] or "(none)", each["asked_tokens"]
    name = name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 1]}…"
    return name, f"{asked:,}", f"{each['hit_tokens'] / max(1, asked):.0%}", format_size(each["bytes"])
