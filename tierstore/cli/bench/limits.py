"""This machine's own limits: the plainest way to move the same bytes. Each function returns a step to be timed."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

Step = Callable[[], object]

_FILE_PIECE_BYTES = 8 << 20


def memcpy(target: torch.Tensor, source: torch.Tensor) -> Step:
    """One call of the C library's, on one thread."""
    return lambda: ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


def gpu_copy(target: torch.Tensor, source: torch.Tensor) -> Step:
    """One contiguous copy: within the card, or over PCIe if a side is pinned host memory."""
    device = target.device if target.is_cuda else source.device

    def step() -> None:
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(device)

    return step


def file_write(file: Path, size: int) -> Step:
    piece = np.random.default_rng(0).bytes(min(size, _FILE_PIECE_BYTES))

    def step() -> None:
        with file.open("wb") as stream:
            for start in range(0, size, len(piece)):
                stream.write(memoryview(piece)[: size - start])
            stream.flush()
            os.fsync(stream.fileno())

    return step


def file_read(file: Path) -> Step:
    piece = bytearray(_FILE_PIECE_BYTES)

    def step() -> None:
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(piece):
                pass

    return step
