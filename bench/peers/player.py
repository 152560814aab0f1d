"""One system in a process of its own, in its own environment. It times its own calls, and checks every byte."""

import array
import ctypes
import hashlib
import importlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.peers.work import Work

_SET_PARENT_DEATH_SIGNAL = 1
die_with_parent = partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))


class Player:
    """A subclass starts its servers, calls `use`, and has the calls that its rows need. Each returns the tokens hit."""

    def __init__(self, work: Work, directory: Path) -> None:
        self.work, self.directory = work, directory
        self.tokens = random.Random(0).choices(range(128_000), k=work.tokens)
        self.servers: list[subprocess.Popen[bytes]] = []
        self._expected = work.values()

    def use(self, *buffers: NDArray[np.uint16]) -> None:
        """Name the memory that stores read and loads fill. Together the buffers hold exactly one prompt."""
        self._buffers = buffers
        self._parts = [part.reshape(buffers[0].shape) for part in np.split(self._expected.ravel(), len(buffers))]

    def serve(self, command: Sequence[object], port: int, **environment: str) -> None:
        server = subprocess.Popen(list(map(str, command)), env=os.environ | environment, preexec_fn=die_with_parent)
        self.servers.append(server)

        def listening() -> bool:
            if server.poll() is not None:
                raise RuntimeError(f"{command[0]} ended with status {server.returncode}")
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", port))

        wait_until(listening)

    def forget(self) -> None:
        """Remove the prompt from the store."""

    def chill(self) -> None:
        """Leave the prompt on disk alone, and outside the page cache."""
        raise NotImplementedError

    def tidy(self) -> None:
        """What must follow a call, but keeps no engine waiting."""

    def close(self) -> None:
        for server in self.servers:
            server.kill()
            server.wait()

    def time(self, call: str) -> float:
        """Seconds for one call. A store is of a new prompt with new bytes, and a load goes into zeroed memory."""
        if call == "store":
            self.forget()
            self.tokens[0] += 1
            self._expected ^= 1
            for buffer, part in zip(self._buffers, self._parts, strict=True):
                buffer[...] = part
        if loads := call.endswith("load"):
            self.wipe()
        start = time.perf_counter()
        tokens = getattr(self, call)()
        seconds = time.perf_counter() - start
        self.tidy()
        if tokens != self.work.tokens:
            raise RuntimeError(f"{call} gave {tokens:,} tokens of {self.work.tokens:,}")
        if loads:
            self.check()
        return seconds

    def wipe(self) -> None:
        for buffer in self._buffers:
            buffer.fill(0)

    def check(self) -> None:
        for buffer, part in zip(self._buffers, self._parts, strict=True):
            if not all(np.array_equal(a.view(np.uint64), b.view(np.uint64)) for a, b in zip(buffer, part, strict=True)):
                raise RuntimeError("a load returned other bytes than were stored")

    def chunk_keys(self) -> list[str]:
        """For stores that know nothing of tokens: a rolling SHA-256, by the quickest way in the standard library."""
        data, step = array.array("I", self.tokens).tobytes(), 4 * self.work.chunk
        rolling, keys = hashlib.sha256(), []
        for start in range(0, len(data), step):
            rolling.update(data[start : start + step])
            keys.append(rolling.hexdigest())
        return keys


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(done: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds:g} s")
        time.sleep(0.02)


def uncache(files: list[Path]) -> None:
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(channel: Connection) -> None:
    path, work, directory, options = channel.recv()
    module, name = path.split(".")
    player = getattr(importlib.import_module(f"bench.peers.players.{module}"), name)(work, directory, **options)
    try:
        channel.send(None)
        while call := channel.recv():
            channel.send(getattr(player, call[0])(*call[1:]))
    finally:
        player.close()


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
    os._exit(0)  # The peers' clients leave threads behind.
