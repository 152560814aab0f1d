"""tierstore, through its public client and a separate daemon."""

import time
from pathlib import Path

import numpy as np
import torch

import tierstore
from bench.peers.player import Player, free_port
from bench.peers.work import PAGE_TOKENS, Work
from tierstore.cli import measuring
from tierstore.cli.scratch import ScratchDaemon
from tierstore.copy.segments import Segments
from tierstore.keys import BLOCK_TOKENS, block_keys


class Tensor(Player):
    """To and from one KV tensor. With `address`, it is one more client of another player's daemon."""

    def __init__(self, work: Work, directory: Path, tcp: bool = False, dram: int = 0, address: str = "") -> None:
        super().__init__(work, directory)
        self._daemon, token = None, "loopback" if tcp else None
        if not address:
            dram = dram or work.capacity
            settings = {"hbm": {"capacity": 0}, "dram": {"capacity": dram}, "disk": {"capacity": 4 * dram * work.disk}}
            if tcp:
                settings["server"] = {"listen": f"127.0.0.1:{free_port()}", "token": token}
            self._daemon = ScratchDaemon(settings, directory).start()
            address = self._daemon.settings["server"]["listen"]
        self._address, transport = address, "stream" if tcp else "shm"
        self._client = tierstore.connect(address, token=token, transport=transport, timeout=60)
        self._cache = self._client.cache(directory.name, tierstore.Layout(*work.model, torch.bfloat16))
        self._allocate()

    def _allocate(self) -> None:
        self._kv = torch.zeros(self.work.shape, dtype=torch.bfloat16)
        self.use(self._kv.view(torch.uint16).numpy())

    def store(self) -> int:
        return self._cache.store(self.tokens, self._kv).tokens

    def lookup(self) -> int:
        return self._cache.lookup(self.tokens).tokens

    def load(self) -> int:
        return self._cache.load(self.tokens, out=self._kv).tokens

    def forget(self) -> None:
        self._cache.evict(self.tokens)

    def chill(self) -> None:
        self._cache.evict(self.tokens, "dram")
        measuring.chill(self._daemon, self._client)
        if self._cache.lookup(self.tokens).tiers["disk"] != self.work.tokens:
            raise RuntimeError("the prompt is not on disk alone")

    def address(self) -> str:
        return self._address

    def file_bytes(self) -> int:
        return (self._daemon.disk / "blocks.mdb").stat().st_size

    def time_behind_writes(self, prompts: int) -> tuple[list[float], list[float]]:
        """Times of loads while so many other prompts are being written to disk, and of as many loads afterwards."""
        others = [[0, i, *self.tokens[2:]] for i in range(prompts)]
        for tokens in others:
            self._cache.store(tokens, self._kv)
        busy = []
        while (seconds := self.time("load")) and self._client.stats()["unwritten_blocks"]:
            busy.append(seconds)
        for tokens in others:
            self._cache.evict(tokens)
        self._client.flush()
        return busy, [self.time("load") for _ in busy]

    def load_until(self, end: float) -> tuple[int, float]:
        """The bytes loaded, and when that ended. Checking would take the other clients' cores, so it comes later."""
        loads = 0
        while time.monotonic() < end:
            if self.load() != self.work.tokens:
                raise RuntimeError("a load missed")
            loads += 1
        return loads * self.work.bytes, time.monotonic()

    def close(self) -> None:
        self._client.close()
        if self._daemon:
            self._daemon.__exit__()


class Pages(Tensor):
    """To and from an engine's scattered pages, by the lower level that the engine adapters use."""

    def _allocate(self) -> None:
        self._pool = torch.zeros(self.work.paged_shape(), dtype=torch.bfloat16).view(torch.uint16).numpy()
        self._pages = self.work.page_numbers().tolist()
        self.use(self._pool[:, :, 1:])

    def _segments(self) -> Segments:
        pool = self._pool
        pages = np.reshape(self._pages, (-1, BLOCK_TOKENS // PAGE_TOKENS)) * pool.strides[2] + pool.ctypes.data
        return Segments.of(pages, np.arange(2 * len(pool)) * pool.strides[1], pool.strides[2])

    def _keys(self) -> bytes:
        return block_keys(self._cache.blocks.namespace, self.tokens)

    def store(self) -> int:
        return self._cache.blocks.store(self._keys(), self._segments()).tokens

    def load(self) -> int:
        return self._cache.blocks.load(self._keys(), self._segments()).tokens

    def lookup_and_load(self) -> int:
        return min(self.lookup(), self.load())
