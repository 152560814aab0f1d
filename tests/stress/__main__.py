"""The command behind `make stress`."""

import argparse
import importlib
import math
import os
import random
import sys
import time
import traceback

import tests.stress
from tests.stress import forking
from tests.stress.report import Report

FULL_ROUNDS = {"kills": 1000, "clients": 300, "damage": 500, "calls": 20_000, "readers": 20_000}
SCENARIOS = [*FULL_ROUNDS, "soak"]


def run(name, options):
    scenario, report, began = importlib.import_module(f"tests.stress.{name}"), Report(), time.monotonic()
    print(f"{name}, seed {options.seed}: {scenario.__doc__.splitlines()[0]}", flush=True)
    amount = options.minutes or 30 if name == "soak" else options.rounds or FULL_ROUNDS[name]
    report.deadline = began + 60 * (options.minutes or math.inf)
    try:
        scenario.run(report, options.seed, amount)
    except Exception:
        report.found.append(traceback.format_exc())
    report.measured["took"] = f"{time.monotonic() - began:.0f} s"
    print(*report.lines(), sep="\n", flush=True)
    sys.exit(bool(report.found))


def main():
    parser = argparse.ArgumentParser("python -m tests.stress", description=tests.stress.__doc__)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="may be repeated; by default all")
    parser.add_argument("--rounds", type=int, help=f"by default {FULL_ROUNDS}")
    parser.add_argument("--minutes", type=float, help="the soak's length, by default 30, and the most for any other")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="fixes the choices, not the timing")
    options = parser.parse_args()
    if not all(amount is None or amount > 0 for amount in (options.rounds, options.minutes)):
        parser.error("--rounds and --minutes must be above zero")
    for name in [name for name in os.environ if name.startswith("TIERSTORE_")]:
        del os.environ[name]  # Nothing here may reach a daemon that it did not start.
    forking.warm()
    failed = False
    for name in options.scenario or SCENARIOS:
        process = forking.fork(run, name, options)
        process.join()
        failed |= process.exitcode != 0
    sys.exit(failed)


main()
