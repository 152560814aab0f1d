"""Valkey, through redis-py with its C parser."""

from pathlib import Path

import numpy as np
import redis

from bench.peers.player import Player, free_port
from bench.peers.work import Work


class Valkey(Player):
    def __init__(self, work: Work, directory: Path, tcp: bool = False) -> None:
        super().__init__(work, directory)
        port, path = free_port(), f"{directory}/sock"
        options = ["--bind", "127.0.0.1", "--port", port, "--unixsocket", path, "--save", "", "--dir", directory]
        self.serve([".venv-valkey/server/bin/valkey-server", *options], port)
        place = {"host": "127.0.0.1", "port": port} if tcp else {"unix_socket_path": path}
        self._client = redis.Redis(**place)
        self._chunks = np.zeros(work.bytes // 2, np.uint16).reshape(work.tokens // work.chunk, -1)
        self.use(self._chunks)

    def store(self) -> int:
        pipeline = self._client.pipeline(transaction=False)
        for key, chunk in zip(self.chunk_keys(), self._chunks, strict=True):
            pipeline.set(key, chunk.data.cast("B"))
        return sum(pipeline.execute()) * self.work.chunk

    def lookup(self) -> int:
        """EXISTS counts the keys. It is quicker than asking which they are, as a real lookup would have to."""
        return self._client.exists(*self.chunk_keys()) * self.work.chunk

    def load(self) -> int:
        for key, chunk in zip(self.chunk_keys(), self._chunks, strict=True):
            chunk[:] = np.frombuffer(self._client.get(key), np.uint16)
        return self.work.tokens

    lookup_and_load = load

    def forget(self) -> None:
        self._client.flushall()
