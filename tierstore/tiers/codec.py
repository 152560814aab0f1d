"""Lossless compression for KV.

The sign and mantissa of a KV value are close to noise, while its exponent takes few values. So the exponents go to
zstd in a plane of their own, and the rest is kept as it is. docs/disk-format.md has the layout.
"""

import threading
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from tierstore.native import compiled

RAW, EXPONENT_ZSTD = 0, 1

Bytes = NDArray[np.uint8]

# Exponents hardly repeat in runs. The smallest match search leaves entropy coding alone, which is smaller and faster.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, chain_log=6, search_log=1, window_log=17
)
_MIN_SAVING = 0.03


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _PerThread()
RUN_VALUES = 1 << 19  # Coded together: enough to hide Python's cost, and few enough to stay in the cache


def bound(size: int) -> int:
    """The room that `encode` needs for a block."""
    return size + size // 64 + 1024


def encode(block: Bytes, item_bytes: int, out: Bytes) -> tuple[int, int]:
    """Write a block's payload to `out`, and return its codec and length."""
    at, plane = 0, np.empty(RUN_VALUES, np.uint8)
    for start in range(0, len(block), RUN_VALUES * item_bytes):
        run = block[start : start + RUN_VALUES * item_bytes]
        count = len(run) // item_bytes
        rest = out[at : at + len(run) - count]
        _SPLIT[item_bytes](run.view(f"<u{item_bytes}"), plane[:count], rest)
        frame = _zstd.compressor.compress(plane[:count].data)
        at += len(rest)
        out[at : at + 4 + len(frame)].data[:] = len(frame).to_bytes(4, "little") + frame
        at += 4 + len(frame)
    if at > len(block) * (1 - _MIN_SAVING):
        out[: len(block)] = block
        return RAW, len(block)
    return EXPONENT_ZSTD, at


def decode(codec: int, payload: Bytes, item_bytes: int, block: Bytes) -> None:
    """Fill a block from its payload, or raise ValueError."""
    if codec == RAW and len(payload) == len(block):
        block[:] = payload
        return
    if codec != EXPONENT_ZSTD:
        raise ValueError(f"a payload of {len(payload)} bytes in codec {codec} is not a block of {len(block)}")
    at, plane = 0, np.empty(RUN_VALUES, np.uint8)
    for start in range(0, len(block), RUN_VALUES * item_bytes):
        run = block[start : start + RUN_VALUES * item_bytes]
        count = len(run) // item_bytes
        rest = payload[at : at + len(run) - count]
        at += len(run) - count + 4
        frame = payload[at : at + int.from_bytes(payload[at - 4 : at].data, "little")]
        at += len(frame)
        try:
            decoded = _zstd.decompressor.stream_reader(frame.data).readinto(plane[:count].data) if len(frame) else 0
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
        if decoded != count:
            raise ValueError("the payload is cut short")
        _MERGE[item_bytes](plane[:count], rest, run.view(f"<u{item_bytes}"))


# A value is rotated left by one bit, which moves the sign to the bottom and makes the top byte the exponent.


@compiled
def _split16(values: Any, plane: Any, rest: Any) -> None:
    for i in range(len(values)):
        plane[i] = values[i] >> 7
        rest[i] = values[i] << 1 | values[i] >> 15


@compiled
def _merge16(plane: Any, rest: Any, values: Any) -> None:
    for i in range(len(values)):
        values[i] = rest[i] << 15 | plane[i] << 7 | rest[i] >> 1


def _split32(values: Any, plane: Any, rest: Any) -> None:
    _split_halves(values, plane, rest[2 * len(values) :], rest[: 2 * len(values)].view("<u2"))


def _merge32(plane: Any, rest: Any, values: Any) -> None:
    _merge_halves(plane, rest[2 * len(values) :], rest[: 2 * len(values)].view("<u2"), values)


@compiled
def _split_halves(values: Any, plane: Any, rest: Any, low: Any) -> None:
    for i in range(len(values)):
        plane[i] = values[i] >> 23
        rest[i] = values[i] >> 16 << 1 | values[i] >> 31
        low[i] = values[i]


@compiled
def _merge_halves(plane: Any, rest: Any, low: Any, values: Any) -> None:
    for i in range(len(values)):
        values[i] = rest[i] << 31 | plane[i] << 23 | rest[i] >> 1 << 16 | low[i]


# A value of one byte goes to zstd whole.
_SPLIT: dict[int, Any] = {1: lambda values, plane, rest: np.copyto(plane, values), 2: _split16, 4: _split32}
_MERGE: dict[int, Any] = {1: lambda plane, rest, values: np.copyto(values, plane), 2: _merge16, 4: _merge32}
