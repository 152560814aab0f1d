"""The HBM tier's memory: one pool on each GPU, which the daemon owns and shares by CUDA IPC."""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress

from tierstore.copy.cuda import CudaError, Gpu

DEFAULT_SHARE = 0.04
CONTEXT_BYTES = 1 << 30  # Allowed for the daemon's CUDA context, which comes with a pool


class Pool:
    """A pool's address in this process. It is given up with its last reference, as an arena is."""

    def __init__(self, gpu: Gpu, address: int, handle: bytes, release: Callable[[int], None] | None) -> None:
        self.gpu, self.address, self.handle = gpu, address, handle
        if release:
            weakref.finalize(self, _release, release, address, os.getpid()).atexit = False

    @classmethod
    def create(cls, gpu: Gpu, size: int) -> "Pool":
        return cls(gpu, *gpu.allocate(size), gpu.free)

    @classmethod
    def open(cls, gpu: Gpu, handle: bytes) -> "Pool":
        """Map another process's pool."""
        return cls(gpu, gpu.open_shared(handle), handle, gpu.close_shared)


def _release(release: Callable[[int], None], address: int, process: int) -> None:
    if process == os.getpid():  # CUDA does not survive a fork.
        with suppress(CudaError):
            release(address)
