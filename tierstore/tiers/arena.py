"""The DRAM tier's memory: a memfd that the daemon, its disk processes and its clients all map."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierstore.copy.cuda import CudaError, Gpu

_CHUNK_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20
_POPULATE_READ, _POPULATE_WRITE, _COLLAPSE = 22, 23, 25
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
madvise = _libc.madvise  # mmap.madvise would hold the GIL
madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_ssize_t


Take = Callable[[int], NDArray[np.uint8]]  # Gives so many bytes


def _fresh(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)


def create(size: int) -> int:
    """A descriptor for new memory, which has no name to leave behind, and a size that no client can change."""
    descriptor = os.memfd_create("tierstore-dram", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    return descriptor


def _mapped(descriptor: int) -> NDArray[np.uint8]:
    """At an address that huge pages fit. It lies over part of an empty mapping, and is unmapped with that."""
    size = os.fstat(descriptor).st_size
    room = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE, prot=0)
    address = np.frombuffer(room, np.uint8).ctypes.data
    address += -address % _HUGE_PAGE_BYTES
    if _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == -1:
        raise OSError(ctypes.get_errno(), "cannot map the DRAM tier")
    madvise(address, size, mmap.MADV_DONTDUMP)
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    memory.room = room
    return np.frombuffer(memory, np.uint8)


class Arena:
    """One process's mapping. It is unmapped with its last reference, so a copy in progress keeps it alive.

    A page is slow on first touch, and a GPU can reach only pinned ones. Both are dealt with in chunks: at once for
    those that a copy needs, and in the background for the rest. `_lock` guards the chunks' states.
    """

    def __init__(self, descriptor: int, *, owner: bool = False) -> None:
        self.bytes = _mapped(descriptor)
        self.address: int = self.bytes.ctypes.data
        self._owner = owner
        self._chunks = -(-len(self.bytes) // _CHUNK_BYTES)
        self._populated: set[int] = set()
        self._pinned: dict[int, Callable[[], None]] = {}
        self._warming: set[bool] = set()
        self._lock = threading.Lock()
        weakref.finalize(self, _unpin, self._pinned, self.bytes, os.getpid()).atexit = False

    def prepare(self, extents: NDArray[np.int64], gpu: Gpu | None = None) -> None:
        """Make extents ready for a copy by the CPU, or by a GPU."""
        if len(self._pinned if gpu else self._populated) < self._chunks:
            for offset, length in extents.tolist():
                for chunk in range(offset // _CHUNK_BYTES, (offset + length - 1) // _CHUNK_BYTES + 1):
                    self._prepare(chunk, gpu)

    def joined(self, extents: ArrayLike, take: Take = _fresh) -> NDArray[np.uint8]:
        """A block in one piece: in place, or copied to memory from `take` if it has several extents."""
        parts = self._parts(extents)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, out=take(sum(map(len, parts))))

    @contextlib.contextmanager
    def filling(self, extents: ArrayLike, take: Take = _fresh) -> Iterator[NDArray[np.uint8]]:
        """As `joined`, for a block to be written. It has reached its extents when the body ends without an error."""
        parts = self._parts(extents)
        whole = parts[0] if len(parts) == 1 else take(sum(map(len, parts)))
        yield whole
        for part in parts if len(parts) > 1 else ():
            part[:], whole = whole[: len(part)], whole[len(part) :]

    def _parts(self, extents: ArrayLike) -> list[NDArray[np.uint8]]:
        self.prepare(table := np.asarray(extents))
        return [self.bytes[offset : offset + length] for offset, length in table.tolist()]

    def warm(self, gpu: Gpu | None = None) -> None:
        """Start to prepare the whole arena in the background, unless that has been done."""
        if bool(gpu) not in self._warming:
            self._warming.add(bool(gpu))
            arguments = (weakref.ref(self), self._chunks, gpu)
            threading.Thread(target=_warm, args=arguments, name="tierstore-warm", daemon=True).start()

    def _prepare(self, chunk: int, gpu: Gpu | None) -> None:
        address = self.address + chunk * _CHUNK_BYTES
        size = min(_CHUNK_BYTES, len(self.bytes) - chunk * _CHUNK_BYTES)
        if chunk not in self._populated:
            if self._owner:  # Linux gives shared memory huge pages only on request, and only around a present page.
                for start in range(address, address + size, _HUGE_PAGE_BYTES):
                    madvise(start, 1, _POPULATE_WRITE)
                madvise(address, size, _COLLAPSE)
            # Where these fail, pages are small, or fault in one by one.
            madvise(address, size, _POPULATE_WRITE if self._owner else _POPULATE_READ)
            self._populated.add(chunk)
        if gpu and chunk not in self._pinned:
            with self._lock:
                if chunk not in self._pinned:
                    gpu.pin(address, size)
                    self._pinned[chunk] = lambda: gpu.unpin(address)


def _warm(reference: "weakref.ref[Arena]", chunks: int, gpu: Gpu | None) -> None:
    with contextlib.suppress(CudaError):  # The copy that needs the chunk meets the same error, and reports it.
        for chunk in range(chunks):
            if arena := reference():
                arena._prepare(chunk, gpu)
            del arena


def _unpin(pinned: dict[int, Callable[[], None]], still_mapped: Any, process: int) -> None:
    with contextlib.suppress(CudaError):
        for unpin in pinned.values() if process == os.getpid() else ():
            unpin()
