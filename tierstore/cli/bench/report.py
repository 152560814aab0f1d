"""Shows the measurements, as a table and as a plot."""

import itertools
import sys
from pathlib import Path
from typing import Any

from tierstore.cli.terminal import print_table

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"hbm": "#009e73", "dram": "#0072b2", "disk": "#d55e00"}


def _by(rows: list[dict[str, Any]], field: str) -> dict[Any, list[dict[str, Any]]]:
    return {value: [row for row in rows if row[field] == value] for value in dict.fromkeys(row[field] for row in rows)}


def _cells(row: dict[str, Any]) -> list[str]:
    cells = [
        row["tier"],
        row["op"],
        f"{row['tokens']:,}",
        str(row["samples"]),
        f"{row['p50_ms']:,.2f}",
        f"{row['p99_ms']:,.2f}",
    ]
    if "gb_per_s" in row:
        cells.append(f"{row['gb_per_s']:.1f}")
    if "limit" in row:
        cells += [f"{row['limit']} {row['limit_gb_per_s']:5.1f}", f"{row['share_of_limit']:.0%}"]
    return cells


def show(result: dict[str, Any]) -> None:
    print(f"On {result['device']}, through a daemon, by shared memory")
    for model, rows in _by(result["rows"], "model").items():
        print(f"\n{model} ({rows[0]['dtype']}, {rows[0]['bytes'] / rows[0]['tokens'] / 1024:g} KiB a token)")
        ordered = itertools.chain.from_iterable(
            same for tier in _by(rows, "tier").values() for same in _by(tier, "op").values()
        )
        headings = ["tier", "op", "tokens", "n", "p50 ms", "p99 ms", "GB/s", "limit, GB/s", "of limit"]
        print_table(headings, map(_cells, ordered), left=2)
    print("\nmemcpy is one thread. A disk store includes the flush; a disk load starts outside the page cache.")
    print("GB/s counts KV before compression. With fewer than 100 samples (n), p99 is near the slowest.")
    for reason in result["skipped"]:
        print(f"Skipped {reason}")


def check_plot_path(path: Path) -> None:
    """Before the measurements, so that they are not wasted."""
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"the plot's name must end in one of {', '.join(_FORMATS)}, not {path.name!r}")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write the plot: {path.parent} is not a directory")


def plot(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    models = _by(result["rows"], "model")
    figure = Figure(figsize=(13, 0.6 + 3.6 * len(models)), layout="constrained")
    figure.suptitle(f"tierstore on {result['device']}: p50, shaded to p99")
    for (model, rows), panels in zip(models.items(), figure.subplots(len(models), 3, squeeze=False), strict=True):
        for (operation, measured), axes in zip(_by(rows, "op").items(), panels, strict=True):
            for tier, points in _by(measured, "tier").items():
                tokens, p50, p99 = ([point[name] for point in points] for name in ("tokens", "p50_ms", "p99_ms"))
                axes.loglog(tokens, p50, "o-", color=_COLOURS[tier], label=tier)
                axes.fill_between(tokens, p50, p99, color=_COLOURS[tier], alpha=0.2, linewidth=0)
                if "limit" in points[0]:
                    limit = [point["p50_ms"] * point["share_of_limit"] for point in points]
                    axes.loglog(tokens, limit, "x--", color=_COLOURS[tier], linewidth=1, label=points[0]["limit"])
            axes.set_xticks(tokens, [f"{count:,}" for count in tokens])
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
            axes.set(title=f"{model}: {operation}", xlabel="tokens", ylabel="ms")
            axes.grid(alpha=0.3)
            axes.legend()
    figure.savefig(path, dpi=110)
    print(f"Drew {path}", file=sys.stderr)
