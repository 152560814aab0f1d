"""Runs the chosen rows, prints each as a line of a Markdown table, and keeps their figures in build/peers."""

import argparse
import json
import socket
import sys
from dataclasses import asdict

from bench.peers import rows, scale
from bench.peers.field import HOME
from tierstore import host

_ALL = (rows.dram, rows.lookup, rows.small, rows.disk, rows.behind, rows.tcp, rows.crowd, scale.scale)
ROWS = {row.__name__: row for row in _ALL}


def line(figures: rows.Figures) -> str:
    values = "; ".join(f"{name} {value:.3g}" for name, value in figures.values.items())
    ratios = "; ".join(f"{ratio:.2f}× {name}" for name, ratio in figures.ratios.items())
    cells = (f"{figures.path}, {figures.unit}", values, ratios, figures.target, "yes" if figures.met else "**no**")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("bench/peers/run", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each player in the slower rows")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(ROWS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Mooncake listens on every interface: use bench/peers/run, which leaves it only loopback")
    machine = f"{host.cpu_name()}, {host.cores()} cores"
    print(f"On {machine}\n\n| path | figures | ratio | target | met |\n|---|---|---|---|---|", flush=True)
    for name in arguments.rows or ROWS:
        results = [{"machine": machine} | asdict(figures) for figures in _shown(ROWS[name](arguments.rounds))]
        (HOME / f"{name}.json").write_text(json.dumps(results, indent=1, default=bool))


def _shown(row):
    for figures in row:
        print(line(figures), flush=True)
        yield figures


main()
