"""Which bytes of an arena are free, and which belong to each block."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Places: TypeAlias = NDArray[np.int64]  # A block's place is the offset of its first byte
Extents: TypeAlias = NDArray[np.int64]  # [n, 2]: offset and length

_MOST_PARTS = 16


class Space:
    """Gives a block one extent if there is a hole for it, and otherwise joins up to 16 smaller holes.

    Joining lets blocks of mixed sizes fill the arena; the limit keeps them from crumbling.
    """

    def __init__(self, capacity: int) -> None:
        self.free = capacity
        self._holes: Extents = np.array([[0, capacity]], np.int64)
        self._returned: list[Extents] = []
        self._parts: dict[int, Extents] = {}  # By place, for the blocks that are in several parts

    def take(self, count: int, size: int) -> Places:
        """Places for as many of `count` blocks as fit."""
        if self._returned:
            holes = np.concatenate([self._holes[self._holes[:, 1] > 0], *self._returned])
            self._holes, self._returned = _merged(holes[np.argsort(holes[:, 0], kind="stable")]), []
        offsets, lengths = self._holes.T
        ends = np.minimum(np.cumsum(lengths // size), count)
        taken = np.diff(ends, prepend=0)
        places = np.repeat(offsets - (ends - taken) * size, taken) + np.arange(taken.sum()) * size
        offsets += taken * size
        lengths -= taken * size
        if len(places) < count:
            places = np.concatenate([places, self._take_joined(count - len(places), size)])
        self.free -= len(places) * size
        return places

    def _take_joined(self, count: int, size: int) -> Places:
        offsets, lengths = self._holes.T
        usable = np.flatnonzero(lengths * _MOST_PARTS >= size)
        holes = usable[np.argsort(lengths[usable])].tolist()
        places = []
        for _ in range(min(count, int(lengths[usable].sum()) // size)):
            parts, missing = [], size
            while missing:
                hole = holes[-1]
                length = min(missing, int(lengths[hole]))
                parts.append((int(offsets[hole]), length))
                offsets[hole] += length
                lengths[hole] -= length
                missing -= length
                if not lengths[hole]:
                    holes.pop()
            places.append(parts[0][0])
            self._parts[parts[0][0]] = np.array(parts, np.int64)
        return np.array(places, np.int64)

    def give(self, places: Places, sizes: int | NDArray[np.int64]) -> None:
        if len(places):
            extents = self.extents(places, sizes)
            self._returned.append(extents)
            self.free += int(extents[:, 1].sum())
            for place in self._parts.keys() & places.tolist() if self._parts else ():
                del self._parts[place]

    def extents(self, places: Places, sizes: int | NDArray[np.int64]) -> Extents:
        """The extents of blocks, in the order of their bytes."""
        whole = np.empty((len(places), 2), np.int64)
        whole[:, 0], whole[:, 1] = places, sizes
        if self._parts and len(places):
            whole = np.concatenate(
                [self._parts.get(place, whole[i : i + 1]) for i, place in enumerate(places.tolist())]
            )
        return _merged(whole)


def _merged(extents: Extents) -> Extents:
    """Join each extent to the one before it, where they touch."""
    if len(extents) < 2:
        return extents
    offsets, lengths = extents.T
    starts = np.flatnonzero(np.concatenate([[True], offsets[1:] != (offsets + lengths)[:-1]]))
    merged = extents[starts]
    merged[:, 1] = np.add.reduceat(lengths, starts)
    return merged
