"""`kill -9` of the daemon under working clients, again and again, on one store."""

import random
import signal
import time
from contextlib import suppress

import psutil

import tierstore
from tests.stress import forking
from tests.stress.crowd import Crowd
from tests.stress.resources import MIB, arenas, check, expect_flat, expect_no_disk_fault, file_bytes, usage
from tierstore.cli.scratch import ScratchDaemon

DISK_BYTES = 64 * MIB
_COLD_EVERY = 50


def run(report, seed, rounds):
    choose, samples = random.Random(seed), []
    settings = {"hbm": {"capacity": 0}, "dram": {"capacity": "8MiB"}, "disk": {"capacity": DISK_BYTES}}
    settings["disk"]["policy"] = "lru"  # So that the clients can tell a loss from an eviction
    with (
        ScratchDaemon(settings) as daemon,
        Crowd(daemon.address, 4, seed, report, documents=200, pause=0.001, disk_bytes=DISK_BYTES) as crowd,
    ):
        crowd.advance()
        for number in report.rounds(rounds):
            crowd.wait_for_checks()
            _work_a_while(crowd, choose.randint(5, 40))
            samples.append(usage(crowd.members()))
            report.expect(len(arenas(crowd.members())) <= 1, "a client keeps a dead daemon's arena")
            _kill(daemon, crowd, choose, report)
            report.expect(file_bytes(daemon.disk) <= DISK_BYTES, "the files are over the capacity")
            with forking.cold(number % _COLD_EVERY == _COLD_EVERY - 1):
                daemon.start()
            crowd.advance()
        crowd.wait_for_checks()
        expect_no_disk_fault(daemon, report)
        crowd.advance()
        daemon.stop(signal.SIGKILL)
        time.sleep(0.5)  # For its disk processes to end
        report.expect((audit := check(daemon.disk))["ok"], f"the store is damaged: {audit}")
        lines = daemon.log.read_text().splitlines()
        report.found += [f"the daemon logged: {line}" for line in lines if "died with status -9" not in line]
    report.expect_tried("kills with blocks on their way to disk", "flushed blocks checked after a kill")
    expect_flat(report, "the clients'", samples)


def _work_a_while(crowd, calls):
    """Counted in calls, so that a round does as much on a busy machine as on an idle one."""
    enough, deadline = crowd.total("calls") + calls, time.monotonic() + 60
    while crowd.total("calls") < enough and time.monotonic() < deadline:
        time.sleep(0.003)


def _kill(daemon, crowd, choose, report):
    """Half of the time its disk processes are killed with it, as when a container is. Else they must end unasked."""
    stats = expect_no_disk_fault(daemon, report)
    time.sleep(choose.uniform(0, 0.004))
    crowd.advance()
    if choose.random() < 0.1:
        stats = _kill_disk_process(daemon, crowd, choose, report)
    children = daemon.children() if choose.random() < 0.5 else []
    doing = crowd.doing()
    daemon.process.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    report.expect(daemon.stop(signal.SIGKILL) == -signal.SIGKILL, "the daemon had ended by itself")
    report.tried.update(
        ["kills", *(f"kills during a {action}" for action in doing & {"store", "load", "flush", "demote"})]
    )
    report.tried["kills with blocks on their way to disk"] += stats["unwritten_blocks"] > 0
    report.tried["kills with disk records under lease"] += stats["tiers"]["disk"]["leased_blocks"] > 0


def _kill_disk_process(daemon, crowd, choose, report):
    """It may die holding LMDB's lock, which the next must be able to take. Return the stats after more work."""
    choose.choice(daemon.children()).kill()
    report.tried["kills of a disk process alone"] += 1
    with tierstore.connect(daemon.address, timeout=60) as client:
        client.flush()
        _work_a_while(crowd, 20)
        return client.stats()
