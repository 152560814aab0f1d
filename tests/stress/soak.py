"""32 clients for a long time, on prompts that are ten times what the tiers hold."""

import time

from tests.stress import forking
from tests.stress.crowd import Crowd
from tests.stress.prompts import NAMESPACES
from tests.stress.resources import (
    MIB,
    check,
    expect_all_room_returns,
    expect_flat,
    expect_no_disk_fault,
    file_bytes,
    usage,
)
from tierstore.cli.scratch import ScratchDaemon

CLIENTS = 32
DRAM_BYTES, DISK_BYTES = 32 * MIB, 96 * MIB
_BLOCKS_A_DOCUMENT = 17  # Three that all of its prompts share, then two ways at each of three more
_SAMPLES = 120


def run(report, seed, minutes):
    document_bytes = _BLOCKS_A_DOCUMENT * sum(namespace.block_bytes for namespace in NAMESPACES)
    documents = -(-10 * (DRAM_BYTES + DISK_BYTES) // document_bytes)
    settings = {"hbm": {"capacity": 0}, "dram": {"capacity": DRAM_BYTES}, "disk": {"capacity": DISK_BYTES}}
    settings["disk"]["write_budget"] = "300GB"  # About half of what the clients would write in a day
    samples, files = {"the daemon's": [], "the clients'": []}, []
    with forking.cold(), ScratchDaemon(settings) as daemon:
        with Crowd(daemon.address, CLIENTS, seed, report, documents=documents, pause=0.4) as crowd:
            crowd.advance()
            crowd.wait_for_checks()
            began = time.monotonic()
            for number in range(1, _SAMPLES + 1):
                time.sleep(max(0, began + minutes * 60 * number / _SAMPLES - time.monotonic()))
                samples["the daemon's"].append(usage(daemon.processes()))
                samples["the clients'"].append(usage(crowd.members()))
                files.append((file_bytes(daemon.disk), len(list(daemon.disk.rglob("*")))))
            cpu = sum(sum(process.cpu_times()[:2]) for process in (*daemon.processes(), *crowd.members()))
        stats = expect_no_disk_fault(daemon, report)
        expect_all_room_returns(daemon, report)
        report.expect(daemon.stop() == 0, "the daemon did not end cleanly")
        report.expect((audit := check(daemon.disk))["ok"], f"the store is damaged: {audit}")
        report.expect(not daemon.log.read_text(), f"the daemon logged: {daemon.log.read_text()[:2000]}")
    report.tried.update({"clients": CLIENTS, "seconds": round(minutes * 60)})
    report.tried.update(
        {f"blocks evicted from {name}": tier["evicted_blocks"] for name, tier in stats["tiers"].items()}
    )
    report.tried["tokens that did not reach the disk"] = stats["dropped_tokens"]
    report.measured["cores used"] = f"{cpu / minutes / 60:.2f}"
    report.measured["files at most"] = f"{max(files)[0] / MIB:.1f} MiB of {DISK_BYTES // MIB}, {files[-1][1]} names"
    report.expect(max(files)[0] <= DISK_BYTES, "the files went over the capacity")
    report.expect(files[-1][1] <= 2 * CLIENTS + 8, "there are more files than a mark and a name for each client")
    for whose, series in samples.items():
        expect_flat(report, whose, series)
