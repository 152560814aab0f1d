"""Messages between the daemon and a disk process. Arrays go beside the pickle, or a catalog is copied five times."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

_HEADER = struct.Struct("<QQ")  # The pickle's length, and the number of arrays
_LENGTH = struct.Struct("<Q")
_LARGE_BYTES = 1 << 16


def send(channel: socket.socket, message: object) -> None:
    arrays: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if large := buffer.raw().nbytes >= _LARGE_BYTES:
            arrays.append(buffer.raw())
        return not large

    data = pickle.dumps(message, 5, buffer_callback=stays_inside)
    channel.sendall(_HEADER.pack(len(data), len(arrays)) + data, socket.MSG_NOSIGNAL)
    for array in arrays:
        channel.sendall(_LENGTH.pack(len(array)), socket.MSG_NOSIGNAL)
        channel.sendall(array, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket) -> Any:
    length, count = _HEADER.unpack(_exactly(channel, _HEADER.size))
    data = _exactly(channel, length)
    arrays = [_exactly(channel, *_LENGTH.unpack(_exactly(channel, _LENGTH.size))) for _ in range(count)]
    return pickle.loads(data, buffers=arrays)


def _exactly(channel: socket.socket, length: int) -> memoryview:
    whole = rest = np.empty(length, np.uint8).data
    while rest:
        if not (got := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other process has gone")
        rest = rest[got:]
    return whole
