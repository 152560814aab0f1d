"""Keeps LMDB's large values out of the page cache, and reads them straight from the device.

The page cache costs as much CPU as the codec, to keep a second copy of what the DRAM tier has.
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
        values = list(itertools.chain.from_iterable(records))
        sizes = (_paged(length, self._page_bytes) for _, length in values)
        starts = list(itertools.accumulate(sizes, initial=PAGE_HEADER_BYTES))
        room = take(starts[-1] + mmap.PAGESIZE)
        room = rest = room[-room.ctypes.data % mmap.PAGESIZE :]
        for offset, size in self._runs(values):
            got = os.preadv(self._descriptor, [rest[:size].data], offset)
            rest[got:size], rest = 0, rest[size:]
        address, sources = room.ctypes.data, iter(starts)
        for places in records:  # Close the gaps that page headers leave, just before each is used and so cached.
            start = end = next(sources) if places else 0
            for number, (_, length) in enumerate(places):
                if number:
                    ctypes.memmove(address + end, address + next(sources), length)
                end += length
            yield room[start:end]

    def uncache(self, values: list[Place]) -> None:
        """Free the page cache's copy of values that have reached the device."""
        for offset, size in self._runs(sorted(values)):
            os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_DONTNEED)

    def cache_headers(self, values: list[Place]) -> None:
        """Start to read each value's first page. LMDB needs it to delete the value, and would wait for each in turn."""
        for page, _ in values:
            os.posix_fadvise(self._descriptor, page * self._page_bytes, self._page_bytes, os.POSIX_FADV_WILLNEED)

    def _runs(self, values: list[Place]) -> list[list[int]]:
        """The offset and size of each run of values that follow each other in the file."""
        runs = list[list[int]]()
        for page, length in values:
            if not runs or sum(runs[-1]) != page * self._page_bytes:
                runs.append([page * self._page_bytes, 0])
            runs[-1][1] += _paged(length, self._page_bytes)
        return runs
