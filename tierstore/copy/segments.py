"""Lists of memory segments, and the plan that copies one into another. The CPU and CUDA copiers share the plan."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierstore.native import compiled_brief

Plan: TypeAlias = NDArray[np.int64]  # [n, 3]: source address, target address, length

MAX_PIECE_BYTES = 1 << 16  # So that pieces spread evenly over threads, on the CPU and the GPU


@dataclass(frozen=True)
class Segments:
    """Where the bytes of consecutive blocks are in the caller's memory.

    Block `b` is, for each page address in `pages[b]` and then for each `j`, `lengths[j]` bytes at that address plus
    `offsets[j]`. Addresses are raw: the caller keeps the memory alive until the call returns.
    """

    pages: NDArray[np.int64]
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]
    gpu: int | None = None  # The CUDA device's index, or None for host memory

    @classmethod
    def of(cls, pages: ArrayLike, offsets: ArrayLike, lengths: ArrayLike, gpu: int | None = None) -> "Segments":
        """Check and convert. `pages` is [blocks, pages in a block]; one length may stand for all."""
        pages, offsets = np.array(pages, np.int64, order="C"), np.array(offsets, np.int64).ravel()
        lengths = np.broadcast_to(np.asarray(lengths, np.int64), offsets.shape).copy()
        if pages.ndim != 2 or (lengths <= 0).any():
            raise ValueError("segments need pages of shape [blocks, pages in a block], and lengths above zero")
        return cls(pages, offsets, lengths, gpu)

    def __len__(self) -> int:
        return len(self.pages)

    def __getitem__(self, blocks: slice) -> "Segments":
        return replace(self, pages=self.pages[blocks])

    @property
    def block_bytes(self) -> int:
        return int(self.lengths.sum()) * self.pages.shape[1]

    def plan(self, base: int, extents: NDArray[np.int64], *, load: bool) -> Plan:
        """Pair these segments with extents of the memory at `base`: from there to here if `load`, else back."""
        total = len(self) * self.block_bytes
        if int(extents[:, 1].sum()) != total:
            raise ValueError(f"segments of {total:,} bytes do not match blocks of {int(extents[:, 1].sum()):,}")
        plan = np.empty((self.pages.size * len(self.offsets) + len(extents) + total // MAX_PIECE_BYTES, 3), np.int64)
        count = _pair(self.pages.ravel(), self.offsets, self.lengths, base, np.array(extents), int(load), plan)
        return plan[:count]


def scattered(address: int, extents: NDArray[np.int64]) -> Segments:
    """Extents of an arena, taken as one block."""
    return Segments.of([[address]], extents[:, 0], extents[:, 1])


@compiled_brief
def _pair(pages: Any, offsets: Any, lengths: Any, base: int, extents: Any, side: int, plan: Any) -> int:
    count, extent, there, left = 0, 0, 0, 0
    for page in pages:
        for j in range(len(offsets)):
            here, end = page + offsets[j], page + offsets[j] + lengths[j]
            while here < end:
                while not left:
                    there, left = base + extents[extent, 0], extents[extent, 1]
                    extent += 1
                length = min(end - here, left, MAX_PIECE_BYTES)
                plan[count, side], plan[count, 1 - side], plan[count, 2] = here, there, length
                count += 1
                here, there, left = here + length, there + length, left - length
    return count
