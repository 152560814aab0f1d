"""Reads LMDB's values straight from the device.

Through LMDB's map, the page cache costs as much CPU as the codec, to keep a second copy of what goes to the DRAM tier.
"""

import ctypes
import errno
import itertools
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tierstore.tiers.codec import Bytes
from tierstore.tiers.disk.format import PAGE_HEADER_BYTES

Place = tuple[int, int]  # A value's first page in the file, and its length

_HEADER = struct.Struct("=Q2xHI")  # Of an LMDB page: its number, its flags, and the pages that its value takes
_OVERFLOW = 0x04


def place_of(value: memoryview, page_bytes: int) -> Place | None:
    """Of a value as LMDB hands it out, if it has pages of its own. Those never move while it exists."""
    if len(value) > page_bytes:
        address = np.frombuffer(value, np.uint8).ctypes.data - PAGE_HEADER_BYTES
        page, flags, pages = _HEADER.unpack(ctypes.string_at(address, PAGE_HEADER_BYTES))
        if flags & _OVERFLOW and pages * page_bytes == _paged(len(value), page_bytes):
            return page, len(value)
    return None


def _paged(length: int, page_bytes: int) -> int:
    return -(-(PAGE_HEADER_BYTES + length) // page_bytes) * page_bytes


class DirectFile:
    def __init__(self, file: Path, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        try:
            self._descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
        except OSError as error:
            if error.errno != errno.EINVAL:  # The file system has only the page cache.
                raise
            self._descriptor = os.open(file, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._descriptor)

    def read(self, records: list[list[Place]], take: Callable[[int], Bytes]) -> Iterator[Bytes]:
        """Each record's values end to end, in memory from `take`. Neighbours in the file are read together."""
        reads, starts, end = list[list[int]](), [], 0  # A read's offset in the file, its start in memory, its size
        for page, length in itertools.chain.from_iterable(records):
            offset, size = page * self._page_bytes, _paged(length, self._page_bytes)
            if not reads or reads[-1][0] + reads[-1][2] != offset:
                reads.append([offset, end, 0])
            reads[-1][2] += size
            starts.append(end + PAGE_HEADER_BYTES)
            end += size
        room = take(end + mmap.PAGESIZE)
        room = room[-room.ctypes.data % mmap.PAGESIZE :]
        for offset, start, size in reads:
            got = os.preadv(self._descriptor, [room[start : start + size].data], offset)
            room[start + got : start + size] = 0
        address, sources = room.ctypes.data, iter(starts)
        for places in records:  # Close the gaps that page headers leave, just before each is used and so cached.
            start = end = next(sources) if places else 0
            for number, (_, length) in enumerate(places):
                if number:
                    ctypes.memmove(address + end, address + next(sources), length)
                end += length
            yield room[start:end]
