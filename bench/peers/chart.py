"""Draws docs/performance.png from the figures of the last run: `python -m bench.peers.chart`."""

import json

from matplotlib.figure import Figure

from bench.peers.field import HOME

_PANELS = {
    "DRAM load": "Load from DRAM, GB/s",
    "cold disk load, 8B shape": "Load from cold disk, GB/s",
    "TCP load": "Load across TCP, GB/s",
    "lookup, 128k tokens, peers in units of 64": "Time to look up 128k tokens, 64 a key, ms",
}
_ORDER = ["tierstore", "Mooncake", "LMCache", "Valkey"]
_OURS, _PEER, _LIMIT = "#0072b2", "#8a939b", "#dde1e4"


def main() -> None:
    rows = {row["path"]: row for file in HOME.glob("*.json") for row in json.loads(file.read_text())}
    figure = Figure(figsize=(9.5, 4.6), layout="constrained")
    figure.suptitle(f"{rows['DRAM load']['machine']}, no GPU. Loads are of an 8B model's shape. Pale bars are limits.")
    for (path, title), axes in zip(_PANELS.items(), figure.subplots(2, 2).flat, strict=True):
        values = rows[path]["values"]
        names = [name for name in _ORDER if name in values] + [name for name in values if name not in _ORDER]
        colours = [_OURS if name == "tierstore" else _PEER if name in _ORDER else _LIMIT for name in names]
        axes.bar_label(axes.barh(names, [values[name] for name in names], color=colours), fmt="%.1f", padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.12, ylim=(4.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig("docs/performance.png", dpi=110)


if __name__ == "__main__":
    main()
