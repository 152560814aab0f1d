"""The hardware's limits: the same bytes moved with no store around them."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

from bench.peers.player import Player, free_port, uncache
from bench.peers.work import Work
from tierstore import host
from tierstore.copy import cpu
from tierstore.copy.segments import Segments
from tierstore.keys import BLOCK_TOKENS
from tierstore.tiers import record

_MESSAGE_BYTES = 1 << 20


class Memcpy(Player):
    """The C library's, with a thread and one contiguous share for each core."""

    def __init__(self, work: Work, directory: Path) -> None:
        super().__init__(work, directory)
        self._own, self._held = np.zeros((2, *work.shape), np.uint16)
        self._threads = ThreadPoolExecutor(host.cores())
        self.use(self._own)

    def _copy(self, target: np.ndarray, source: np.ndarray) -> int:
        shares = (np.array_split(array.ravel(), host.cores()) for array in (target, source))
        list(self._threads.map(lambda a, b: ctypes.memmove(a.ctypes.data, b.ctypes.data, a.nbytes), *shares))
        return self.work.tokens

    def store(self) -> int:
        return self._copy(self._held, self._own)

    def load(self) -> int:
        return self._copy(self._own, self._held)


class BareDisk(Player):
    """Each core reads its share of one plain file, and checks, decodes and copies it with tierstore's own routines."""

    def __init__(self, work: Work, directory: Path) -> None:
        super().__init__(work, directory)
        self._kv, self._file = np.zeros(work.shape, np.uint16), directory / "records"
        self._threads, self._count = ThreadPoolExecutor(host.cores()), work.tokens // BLOCK_TOKENS
        self._size, self._identity = work.bytes // self._count, record.Identity(b"", 0, b"")
        run = self._kv.strides[2] * BLOCK_TOKENS
        pages = self._kv.ctypes.data + run * np.arange(self._count)[:, None]
        self._segments = Segments.of(pages, np.arange(2 * len(self._kv)) * self._kv.strides[1], run)
        self._scratch = np.ones((host.cores(), 2, record.bound(self._size)), np.uint8)
        self.use(self._kv)

    def _move(self, i: int, block: np.ndarray, *, load: bool) -> None:
        cpu.copy(self._segments[i : i + 1].plan(block.ctypes.data, np.array([[0, self._size]]), load=load), threads=1)

    def store(self) -> int:
        packed, block = self._scratch[0, 0], self._scratch[0, 1, : self._size]
        self._offsets = [0]
        with self._file.open("wb") as stream:
            for i in range(self._count):
                self._move(i, block, load=False)
                self._offsets.append(self._offsets[-1] + stream.write(record.pack(self._identity, block, 2, packed)))
        return self.work.tokens

    def load(self) -> int:
        def read(share: np.ndarray, scratch: np.ndarray) -> int:
            with self._file.open("rb", buffering=0) as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
                stream.seek(self._offsets[share[0]])
                for i in share.tolist():
                    packed, block = scratch[0, : self._offsets[i + 1] - self._offsets[i]], scratch[1, : self._size]
                    stream.readinto(packed)
                    record.unpack(self._identity, packed, block)
                    self._move(i, block, load=True)
            return len(share) * BLOCK_TOKENS

        return sum(self._threads.map(read, np.array_split(np.arange(self._count), host.cores()), self._scratch))

    def chill(self) -> None:
        uncache([self._file])

    def payload_bytes(self) -> int:
        return self._offsets[-1]


class BareGrpc(Player):
    """One stream of 1 MiB messages between two processes' memory, with no protobuf and no checksum."""

    def __init__(self, work: Work, directory: Path) -> None:
        super().__init__(work, directory)
        port, self._kv = free_port(), np.zeros(work.shape, np.uint16)
        self.serve([sys.executable, "-m", __name__, port, work.bytes], port)
        self._channel = grpc.insecure_channel(f"127.0.0.1:{port}")
        self.use(self._kv)

    def store(self) -> int:
        self._channel.stream_unary("/Bare/Put")(_messages(self._kv))
        return self.work.tokens

    def load(self) -> int:
        _fill(self._kv, self._channel.unary_stream("/Bare/Get")(b""))
        return self.work.tokens


def _messages(array: np.ndarray):
    memory = array.data.cast("B")
    return (bytes(memory[at : at + _MESSAGE_BYTES]) for at in range(0, len(memory), _MESSAGE_BYTES))


def _fill(array: np.ndarray, messages) -> bytes:
    memory = array.data.cast("B")
    for i, message in enumerate(messages):
        memory[i * _MESSAGE_BYTES : i * _MESSAGE_BYTES + len(message)] = message
    return b""


def _serve_bare_grpc(port: int, size: int) -> None:
    held, server = np.ones(size, np.uint8), grpc.server(ThreadPoolExecutor(1))
    methods = {
        "Put": grpc.stream_unary_rpc_method_handler(lambda messages, _: _fill(held, messages)),
        "Get": grpc.unary_stream_rpc_method_handler(lambda *_: _messages(held)),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    threading.Event().wait()


if __name__ == "__main__":
    _serve_bare_grpc(*map(int, sys.argv[1:]))
