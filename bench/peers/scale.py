"""The row of 10 million tiny blocks. Its store takes minutes to fill, so it is kept in build/peers for the next run."""

import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tierstore
from bench.peers.field import HOME, settle
from bench.peers.rows import Figures
from tierstore.cli import measuring
from tierstore.cli.scratch import ScratchDaemon
from tierstore.client.blocks import Blocks
from tierstore.client.client import Client
from tierstore.copy.segments import Segments
from tierstore.keys import BLOCK_TOKENS, Namespace, block_keys

_PROMPTS, _IN_MEMORY, _BLOCKS, _BLOCK_BYTES = 20_000, 2_000, 500, 64
_NAMESPACE = Namespace(model="scale", dtype="uint8", block_bytes=_BLOCK_BYTES)


def _tokens(prompt: int) -> np.ndarray:
    return np.arange(prompt, prompt + _BLOCKS * BLOCK_TOKENS, dtype=np.uint32)


def _move(blocks: Blocks, prompt: int, *, load: bool) -> None:
    values = np.random.default_rng(prompt).integers(256, size=(_BLOCKS, _BLOCK_BYTES), dtype=np.uint8)
    memory = np.zeros_like(values) if load else values
    segments = Segments.of(memory.ctypes.data + _BLOCK_BYTES * np.arange(_BLOCKS)[:, None], [0], _BLOCK_BYTES)
    hit = (blocks.load if load else blocks.store)(block_keys(_NAMESPACE, _tokens(prompt)), segments)
    if hit.tokens != _BLOCKS * BLOCK_TOKENS or not np.array_equal(memory, values):
        raise RuntimeError(f"prompt {prompt} did not come back whole")


@contextmanager
def _daemon(directory: Path) -> Iterator[tuple[ScratchDaemon, Client]]:
    dram = {"capacity": _IN_MEMORY * _BLOCKS * _BLOCK_BYTES}
    disk = {"capacity": "8GiB", "ttl": "never", "path": str(directory)}
    with (
        ScratchDaemon({"hbm": {"capacity": 0}, "dram": dram, "disk": disk}, HOME) as daemon,
        tierstore.connect(daemon.address, timeout=60) as client,
    ):
        yield daemon, client


def _fill(directory: Path) -> None:
    with _daemon(directory) as (_, client):
        blocks = client.blocks(_NAMESPACE)
        for prompt in range(client.stats()["tiers"]["disk"]["blocks"] // _BLOCKS, _PROMPTS):
            _move(blocks, prompt, load=False)
            if not (prompt + 1) % (_IN_MEMORY // 2):
                client.flush()
                print(f"{(prompt + 1) * _BLOCKS:,} blocks are on disk", file=sys.stderr)


def _memory(daemon: ScratchDaemon) -> int:
    """What the daemon and its disk processes have of their own: not the arena, and not the page cache."""
    return sum(info.rss - info.shared for info in (process.memory_info() for process in daemon.processes()))


def _lookup_seconds(blocks: Blocks, prompt: int) -> float:
    tokens, start = _tokens(prompt), time.perf_counter()
    if blocks.lookup(block_keys(_NAMESPACE, tokens)).tokens != len(tokens):
        raise RuntimeError(f"prompt {prompt} is not held")
    return time.perf_counter() - start


def scale(rounds: int) -> Iterator[Figures]:
    kept, spare, random = HOME / "scale", HOME / "scale-empty", np.random.default_rng(0)
    _fill(kept)
    shutil.rmtree(spare, ignore_errors=True)
    measuring.uncache(kept / "blocks.mdb")
    start = time.perf_counter()
    with _daemon(kept) as (daemon, client):
        full = client.blocks(_NAMESPACE)
        _move(full, 0, load=True)
        ready = time.perf_counter() - start
        for prompt in random.choice(_PROMPTS, _IN_MEMORY, replace=False).tolist():
            _move(full, prompt, load=True)
        held = {name: tier["blocks"] for name, tier in client.stats()["tiers"].items()}
        if held != {"dram": _IN_MEMORY * _BLOCKS, "disk": _PROMPTS * _BLOCKS}:
            raise RuntimeError(f"the store holds {held} blocks: delete {kept}")
        client.flush()
        with _daemon(spare) as (empty_daemon, empty_client):
            empty = empty_client.blocks(_NAMESPACE)
            _move(empty, 0, load=False)
            empty_client.flush()
            settle()
            prompts = random.integers(_PROMPTS, size=50 * rounds).tolist()
            turns = [(_lookup_seconds(full, prompt), _lookup_seconds(empty, 0)) for prompt in prompts]
            size = (_memory(daemon) - _memory(empty_daemon)) / held["disk"]
    ours, alone = (statistics.median(times) * 1e3 for times in zip(*turns, strict=True))
    yield Figures("10 million blocks: RAM a block", "bytes", {"tierstore": size}, {}, "100 or less", size <= 100)
    values, ratio = {"full": ours, "empty": alone}, ours / alone
    yield Figures("10 million blocks: lookup", "ms", values, {"empty": ratio}, "1.5× or less", ratio <= 1.5)
    yield Figures("10 million blocks: start to first load", "s", {"tierstore": ready}, {}, "5 or less", ready <= 5)
