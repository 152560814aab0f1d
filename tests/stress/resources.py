"""What processes and a store take from the machine."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from statistics import median

import tierstore
from tests.stress.crowd import wait_until
from tests.stress.prompts import NAMESPACES, Prompt

MIB = 1 << 20


def usage(processes):
    """Memory is what is private: the arena and the page cache have limits of their own."""
    memory = [process.memory_info() for process in processes]
    return {
        "MiB": sum(each.rss - each.shared for each in memory) / MIB,
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
    }


def expect_flat(report, whose, samples):
    """The first quarter is for filling up. The last may be over the second by 5% and 16, which is the noise."""
    quarter = len(samples) // 4
    for name in samples[0] if quarter else ():
        levels = [median(each[name] for each in samples[i * quarter :][:quarter]) for i in range(4)]
        report.measured[f"{whose} {name}, by quarter"] = ", ".join(f"{level:.0f}" for level in levels)
        report.expect(levels[3] <= 1.05 * levels[1] + 16, f"{whose} {name} grew")


def arenas(processes):
    """The inodes of the arenas that are mapped or open. Each is its whole capacity in host memory."""
    inodes = set()
    for process in processes:
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        inodes |= {int(line.split()[4]) for line in lines if "tierstore-dram" in line}
        for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "tierstore-dram" in str(descriptor.readlink()):
                    inodes.add(descriptor.stat().st_ino)
    return inodes


def file_bytes(directory):
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def check(directory):
    """The verdict of `tierstore check`."""
    command = [sys.executable, "-m", "tierstore", "check", str(directory), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout and not done.stderr, done.stderr
    result = json.loads(done.stdout)
    assert done.returncode == (not result["ok"]), done
    return result


def expect_all_room_returns(daemon, report):
    """With every client gone, nothing is leased or reserved: one prompt can have the whole of DRAM."""
    with tierstore.connect(daemon.address, timeout=60) as client:
        client.flush()
        tiers, namespace = client.stats()["tiers"], NAMESPACES[-1]
        whole = Prompt(namespace, [-1] * (tiers["dram"]["capacity_bytes"] // namespace.block_bytes))

        def fits():
            client.clear(namespace.model)
            return whole.store(client.blocks(namespace), wait=False).tokens == whole.tokens

        try:
            wait_until(lambda: not any(t["leased_blocks"] for t in client.stats()["tiers"].values()), "leases to end")
            wait_until(fits, "all of DRAM to be free", seconds=20)
        except TimeoutError as error:
            report.found.append(str(error))


def expect_no_disk_fault(daemon, report):
    with tierstore.connect(daemon.address, timeout=60) as client:
        stats = client.stats()
    for name in ("corrupt_blocks", "disk_errors"):
        report.expect(not stats[name], f"{name} is {stats[name]} on a sound disk: {daemon.log.read_text()[-300:]}")
    return stats
