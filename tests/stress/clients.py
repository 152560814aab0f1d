"""Clients that are killed, or stopped and later resumed, half-way through a copy, while the others carry on."""

import os
import random
import signal

import psutil

import tierstore
from tests.stress.crowd import Crowd, wait_until
from tests.stress.prompts import NAMESPACES
from tests.stress.resources import expect_all_room_returns, expect_no_disk_fault
from tierstore.cli.scratch import ScratchDaemon
from tierstore.copy import cpu
from tierstore.core.policies import POLICIES


def _signal_in_mid_copy(slot):
    """Make this client send itself the signal in its slot, with half of a copy's bytes moved."""
    copy = cpu.copy

    def in_halves(plan, *options):
        if not slot["signal"] or not len(plan):
            return copy(plan, *options)
        number, slot["signal"] = int(slot["signal"]), 0
        first, second = plan.copy(), plan.copy()
        first[:, 2] //= 2
        second[:, :2] += first[:, 2:]
        second[:, 2] -= first[:, 2]
        copy(first, *options)
        os.kill(os.getpid(), number)
        return copy(second, *options)

    cpu.warm()
    cpu.copy = in_halves


def run(report, seed, rounds):
    choose = random.Random(seed)
    settings = {"hbm": {"capacity": 0}, "dram": {"capacity": "6MiB"}, "disk": {"capacity": "16MiB"}}
    settings["control"] = {"named_quota": "2MiB"}  # The default dips for a moment when a write finds no room.
    for tier in ("dram", "disk"):
        settings[tier]["policy"] = report.measured[f"{tier} policy"] = choose.choice(list(POLICIES))
    with ScratchDaemon(settings) as daemon:
        with Crowd(daemon.address, 4, seed, report, documents=20, prepare=_signal_in_mid_copy) as crowd:
            crowd.advance()
            crowd.wait_for_checks()
            for _ in report.rounds(rounds):
                (_kill if choose.random() < 0.4 else _stop)(daemon, crowd, choose.randrange(4), choose, report)
        expect_all_room_returns(daemon, report)
        expect_no_disk_fault(daemon, report)
        report.expect_no_traceback(daemon)
    report.expect_tried("clients killed in mid-copy", "clients stopped in mid-copy", "bytes loaded and checked")


def _kill(daemon, crowd, victim, choose, report):
    crowd.slots["signal"][victim] = signal.SIGKILL
    wait_until(lambda: crowd.processes[victim].exitcode == -signal.SIGKILL, "a client to begin a copy")
    report.tried["clients killed in mid-copy"] += 1
    crowd.start(victim)


def _stop(daemon, crowd, victim, choose, report):
    """While it is stopped, the others fill DRAM again. Often its blocks are removed first, so their room is reused."""
    process = crowd.members()[victim]
    crowd.slots["signal"][victim] = signal.SIGSTOP
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, "a client to begin a copy")
    if choose.random() < 0.7:
        with tierstore.connect(daemon.address, timeout=60) as client:
            client.clear(NAMESPACES[0].model)
    enough = crowd.total("bytes stored") + (8 << 20)
    wait_until(lambda: crowd.total("bytes stored") > enough, "the other clients to carry on")
    process.resume()
    report.tried["clients stopped in mid-copy"] += 1
