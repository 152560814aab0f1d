"""Flips bytes of a store's file, mostly in LMDB's own pages, or cuts it short, and has a daemon use it."""

import os
import random
import shutil
import signal
import struct
import tempfile
from pathlib import Path

import tierstore
from tests.stress.prompts import NAMESPACES, Prompt
from tests.stress.resources import check
from tierstore import Namespace
from tierstore.cli.scratch import ScratchDaemon

_PAGE = 4096
_HEADER = struct.Struct("<QHHHH")  # An LMDB page's number, padding, flags, and the two ends of its free space
_TRANSACTION_NUMBER = range(144, 152)  # In a meta page
_KINDS = {1: "branch page", 2: "leaf page", 4: "head of a large value", 8: "meta page"}
_TINY = Namespace(model="stress", dtype="uint8", block_bytes=200)  # These live in the tree's own pages.
_PROMPTS = [Prompt(_TINY, [0] * 150), *(Prompt(each, [first, 0]) for each in NAMESPACES for first in range(2))]
_TRIES_TO_HEAL = 4


def run(report, seed, rounds):
    settings = {"hbm": {"capacity": 0}, "dram": {"capacity": "8MiB"}, "disk": {"capacity": "32MiB"}}
    with ScratchDaemon(settings) as daemon, tempfile.TemporaryDirectory() as kept:
        with tierstore.connect(daemon.address, timeout=60) as client:
            for prompt in _PROMPTS:
                prompt.store(client.blocks(prompt.namespace))
                client.flush()
        daemon.stop()
        shutil.copytree(daemon.disk, kept, dirs_exist_ok=True)
        places = _places(Path(kept, "blocks.mdb").read_bytes())
        for number in report.rounds(rounds):
            shutil.rmtree(daemon.disk)
            shutil.copytree(kept, daemon.disk)
            daemon.log.write_text("")
            _round(daemon, places, random.Random(f"{seed} {number}"), report)
            daemon.stop(signal.SIGKILL)
    report.expect_tried("rounds that lost blocks")


def _places(data):
    """By kind, the offsets of the bytes that mean something in each page."""
    places = {"value": [range(2 * _PAGE, len(data))]}
    for start in range(0, len(data), _PAGE):
        number, _, flags, lower, upper = _HEADER.unpack_from(data, start)
        if number == start // _PAGE and (kind := _KINDS.get(flags)):
            runs = {4: [(0, 48)], 8: [(0, 152)]}.get(
                flags, [(0, lower), (upper, min(upper + 64, _PAGE)), (upper, _PAGE)]
            )
            places.setdefault(kind, []).extend(range(start + low, start + high) for low, high in runs if low < high)
    return places


def _damage(file, places, choose):
    """Return the kind of damage, and where it is."""
    kind = choose.choice([*places, *_KINDS.values(), "leaf page", "cut"])
    if kind == "cut":
        os.truncate(file, size := choose.randrange(file.stat().st_size))
        return "cuts", size
    offsets = sorted({choose.choice(choose.choice(places[kind])) for _ in range(choose.choice([1, 1, 3, 10]))})
    flips = [(offset, 1 << choose.randrange(8)) for offset in offsets]
    with file.open("r+b", buffering=0) as data:
        for offset, bit in flips:
            os.pwrite(data.fileno(), bytes([os.pread(data.fileno(), 1, offset)[0] ^ bit]), offset)
    return f"flips in a {kind}", [(*divmod(offset, _PAGE), bit) for offset, bit in flips]


def _may_go_back(kind, where):
    """LMDB takes the meta page with the higher transaction number, and the other describes a sound file too."""
    return kind != "cuts" and any(page < 2 and offset in _TRANSACTION_NUMBER for page, offset, _ in where)


def _round(daemon, places, choose, report):
    running = choose.random() < 0.3
    if running:
        daemon.start()
    kind, where = _damage(daemon.disk / "blocks.mdb", places, choose)
    report.tried.update([kind, "rounds", *["rounds under a running daemon"] * running])
    try:
        audit = None if running else check(daemon.disk)
        if not running:
            daemon.start()
        with tierstore.connect(daemon.address, timeout=60) as client:
            lost = sum(each.tokens - each.load(client.blocks(each.namespace)).tokens for each in _PROMPTS)
            report.tried["rounds that lost blocks"] += lost > 0
            stats, log = client.stats(), daemon.log.read_text()
            assert client.failures == 0, "a call failed"
            if lost and _may_go_back(kind, where):
                report.tried["rounds that may have gone back one transaction unnoticed"] += 1
            elif lost:
                assert stats["corrupt_blocks"] or stats["disk_errors"], "a loss was not counted"
                assert "tierstore: " in log, "a loss was not logged"
                assert not (audit and audit["ok"]), "`tierstore check` missed it"
        _expect_healing(daemon)
        report.tried["files set aside"] += (daemon.disk / "damaged.mdb").exists()
        assert "Traceback" not in daemon.log.read_text(), "the daemon logged a traceback"
    except (AssertionError, tierstore.Unavailable) as error:
        report.found.append(f"{error}, after {kind} at {where}{' under a running daemon' * running}")


def _expect_healing(daemon):
    """With no one's help, the disk comes to hold all that it held, and keeps it through a kill."""
    for _ in range(_TRIES_TO_HEAL):
        with tierstore.connect(daemon.address, timeout=60) as client:
            client.flush()
            for prompt in _PROMPTS:
                blocks = client.blocks(prompt.namespace)
                blocks.evict(prompt.keys)
                prompt.store(blocks)
                assert prompt.load(blocks).tokens == prompt.tokens, "memory does not serve"
            dropped = client.flush().dropped
        if not dropped:
            daemon.restart(signal.SIGKILL)
            with tierstore.connect(daemon.address, timeout=60) as client:
                if all(each.load(client.blocks(each.namespace)).tokens == each.tokens for each in _PROMPTS):
                    return
    raise AssertionError(f"the disk tier did not heal ({''.join(daemon.log.read_text().splitlines()[-1:])})")
