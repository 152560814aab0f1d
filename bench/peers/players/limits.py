"""The hardware's limits: the same bytes moved with no store around them."""

import ctypes
import mmap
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
    """Two threads a core read one plain file by O_DIRECT, and check, decode and copy it with tierstore's routines."""

    def __init__(self, work: Work, directory: Path) -> None:
        super().__init__(work, directory)
        self._kv, self._file = np.zeros(work.shape, np.uint16), directory / "records"
        self._threads, self._count = ThreadPoolExecutor(2 * host.cores()), work.tokens // BLOCK_TOKENS
        self._size, self._identity = work.bytes // self._count, record.Identity(b"", 0, b"")
        run = self._kv.strides[2] * BLOCK_TOKENS
        pages = self._kv.ctypes.data + run * np.arange(self._count)[:, None]
        self._segments = Segments.of(pages, np.arange(2 * len(self._kv)) * self._kv.strides[1], run)
        room = _paged(record.bound(self._size))
        memory = np.ones(4 * host.cores() * room + mmap.PAGESIZE, np.uint8)
        self._scratch = memory[-memory.ctypes.data % mmap.PAGESIZE :][: -mmap.PAGESIZE + len(memory)].reshape(
            -1, 2, room
        )
        self.use(self._kv)

    def _move(self, i: int, block: np.ndarray, *, load: bool) -> None:
        cpu.copy(self._segments[i : i + 1].plan(block.ctypes.data, np.array([[0, self._size]]), load=load), threads=1)

    def store(self) -> int:
        packed, block = self._scratch[0, 0], self._scratch[0, 1, : self._size]
        self._places = []
        with self._file.open("wb") as stream:
            for i in range(self._count):
                self._move(i, block, load=False)
                length = len(record.pack(self._identity, block, 2, packed))
                self._places.append((stream.tell(), length))
                stream.write(packed[: _paged(length)])
        return self.work.tokens

    def load(self) -> int:
        descriptor, blocks = os.open(self._file, os.O_RDONLY | os.O_DIRECT), enumerate(self._places)

        def read(scratch: np.ndarray) -> None:
            for i, (offset, length) in blocks:
                os.preadv(descriptor, [scratch[0, : _paged(length)]], offset)
                record.unpack(self._identity, scratch[0, :length], scratch[1, : self._size])
                self._move(i, scratch[1], load=True)

        list(self._threads.map(read, self._scratch))
        os.close(descriptor)
        return self.work.tokens

    def chill(self) -> None:
        uncache([self._file])

    def payload_bytes(self) -> int:
        return sum(length for _, length in self._places)


def _paged(size: int) -> int:
    return size + -size % mmap.PAGESIZE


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
