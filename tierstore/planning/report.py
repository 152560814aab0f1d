"""The tuner's findings, as one HTML file that needs no other."""

import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from tierstore.config import format_size, parse_size
from tierstore.times import format_seconds, parse_seconds

Table = tuple[list[str], list[list[str]]]

_NAMES = {"hbm": "HBM", "dram": "DRAM", "disk": "Disk"}
_COUNTED = {"hbm": "hits from HBM", "dram": "hits from HBM or DRAM", "disk": "hits from any tier"}
_INK, _BLUE, _GREY, _RED = "#1c2430", "#1f63c6", "#7b8594", "#c2410c"
_STYLE = f"""
body {{ font: 16px/1.5 system-ui, sans-serif; color: {_INK}; background: #fff; max-width: 62em; margin: 2em auto;
       padding: 0 1em }}
h1 {{ overflow-wrap: anywhere }}
h2 {{ margin: 1.6em 0 .4em }}
table {{ border-collapse: collapse; margin: .6em 0; display: block; overflow-x: auto }}
th, td {{ padding: .25em 1.2em .25em 0; text-align: right; border-bottom: 1px solid #dde1e7 }}
th:first-child, td:first-child {{ text-align: left }}
li {{ margin: .3em 0 }}
svg {{ width: 30em; max-width: 100%; height: auto }}
.quiet {{ color: #566070; font-size: .9em }}
"""


def settings_table(result: dict[str, Any]) -> Table:
    def cell(tier: str, key: str) -> str:
        new, old = (result[part][tier].get(key, "default") for part in ("settings", "given"))
        return str(new) if new == old else f"{new} (was {old})"

    keys = ["capacity", "ttl", "policy"]
    return ["tier", *keys], [[tier, *(cell(tier, key) for key in keys)] for tier in result["tiers"]]


def check_table(result: dict[str, Any]) -> Table:
    names = {"tuned": "tuned", "given": "as given", "lru": "as given, with lru"}
    rows = [
        [names[name], f"{row['hit_rate']:.1%}", f"{row['memory_hit_rate']:.1%}", f"{row['ttft_seconds'] * 1e3:,.0f} ms"]
        for name, row in result["check"].items()
    ]
    return ["settings", "hit rate", "from memory", "mean first token, estimated"], rows


def page(result: dict[str, Any], title: str) -> str:
    searched, assumed, tiers = result["searched"], result["assumed"], result["tiers"]
    policies = list(tiers["dram"]["policies"])
    by_policy = [[_COUNTED[t], *(f"{tiers[t]['policies'][name]:.1%}" for name in policies)] for t in tiers]
    speeds = ", ".join(f"{tier} {format_size(assumed[f'{tier}_bytes_per_second'])}/s" for tier in tiers)
    notes = "".join(f"<li>{escape(note)}</li>" for note in result["notes"])
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>tierstore tune: {escape(title)}</title>
<style>{_STYLE}</style>
<h1>Tuning for {escape(title)}</h1>
<p>{result["requests"]:,} requests over {result["seconds"] / 60:,.0f} minutes. The first {searched["requests"]:,} were
searched, and the rest kept for the check. A hit rate is tokens served over all prompt tokens.</p>
<h2>Settings</h2>
{_table(*settings_table(result))}
<ul>{notes}</ul>
<h2>Check on the requests that were not searched</h2>
{_table(*check_table(result))}
<h2>Policies</h2>
{_table(["with no ttl", *policies], by_policy)}
{"".join(_tier(tier, curves, result) for tier, curves in tiers.items())}
<p class="quiet">Each point of a capacity plot is a replay with no ttl and every tier scaled alike; the optimum knows
the future. A ttl plot counts the hits of one such replay by how long their blocks had been idle.
Assumed: prefill at {assumed["prefill_tokens_per_second"]:,.0f} tokens/s; {speeds}; compression
{assumed["compression"]:g}×. DRAM and disk cost {result["monthly_cost"]:,.2f} a month, at {assumed["rent"]["dram"]:g}
and {assumed["rent"]["disk"]:g} a GiB.</p>
</html>
"""


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + line("th", headings) + "".join(line("td", row) for row in rows) + "</table>"


def _tier(tier: str, curves: dict[str, Any], result: dict[str, Any]) -> str:
    settings, span = result["settings"][tier], result["searched"]["seconds"]
    sizes, rates, optimum = zip(*curves["capacity"], strict=True)
    top = 1.08 * max(*optimum, *rates, 0.01)

    figure, axes = _plot("capacity", top)
    axes.plot(sizes, optimum, "--", color=_GREY, label="optimum")
    axes.plot(sizes, rates, "o-", color=_BLUE, label="replayed")
    if "capacity" in settings:
        axes.axvline(parse_size(settings["capacity"]), color=_RED, label="chosen")
    ticks = [sizes[0]]
    for size in sizes:
        ticks += [size] * (size >= ticks[-1] * (sizes[-1] / sizes[0]) ** 0.16 > ticks[-1])
    axes.set_xticks(ticks, [format_size(size) for size in ticks])
    by_capacity = _svg(figure, axes, f"{tier}: hit rate against capacity")

    figure, axes = _plot("ttl", top)
    times, rates = zip(*curves["ttl"], strict=True)
    axes.plot(times, rates, "o-", color=_BLUE, markersize=4, label="replayed")
    axes.axvline(min(parse_seconds(settings["ttl"]), times[-1]), color=_RED, label=f"chosen: {settings['ttl']}")
    if span / 2 < times[-1]:
        axes.axvspan(max(span / 2, times[0]), times[-1], color=_GREY, alpha=0.15, lw=0, label="trace too short")
    ticks = [10, 60, 300, 3600, 6 * 3600, 24 * 3600, 168 * 3600]
    axes.set_xticks(ticks, [format_seconds(time) for time in ticks])
    by_ttl = _svg(figure, axes, f"{tier}: hit rate against ttl")
    return f"<h2>{_NAMES[tier]}: {_COUNTED[tier]}</h2>\n{by_capacity}\n{by_ttl}\n"


def _plot(label: str, top: float) -> tuple[Figure, Any]:
    figure = Figure((5.4, 3.3), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel=label, ylabel="hit rate", ylim=(0, top))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e9ee")
    return figure, axes


def _svg(figure: Figure, axes: Any, label: str) -> str:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, borderaxespad=0)
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": label}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return f'<svg role="img" aria-label="{label}"' + text.getvalue().partition("<svg")[2]
