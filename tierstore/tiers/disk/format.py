"""What the daemon and its disk processes agree on. docs/disk-format.md describes the files."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tierstore.keys import Namespace
from tierstore.tiers.record import Identity

VERSION = 1

_PAGE_BYTES, PAGE_HEADER_BYTES = 4096, 16
# Pieces of one size reuse each other's room. With LMDB's header, one is exactly 64 pages.
PIECE_BYTES = 64 * _PAGE_BYTES - PAGE_HEADER_BYTES

ENTRY = np.dtype(
    [
        ("key", "<u8", 4),
        ("born", "<i8"),
        ("used", "<i8"),
        ("namespace", "<u4"),  # 0 in an empty entry
        ("depth", "<u4"),
        ("size", "<u4"),
        ("ttl", "<f4"),
        ("uses", "<u2"),
        ("continued", "?"),
        ("pinned", "?"),
    ]
)
PAGE_ENTRIES = 59  # With its checksum, a page of the catalog fits in one of LMDB's


def keep(entries: NDArray[np.void], wanted: NDArray[np.bool_]) -> NDArray[np.void]:
    """Move the wanted entries to the front, and return those. A copy of a large catalog would slow the start."""
    if wanted.all():
        return entries
    whole, count, step = entries.view(f"V{ENTRY.itemsize}"), 0, 1 << 13
    for start in range(0, len(whole), step):
        part = whole[start : start + step][wanted[start : start + step]]
        whole[count : count + len(part)] = part
        count += len(part)
    return entries[:count]


def footprint(length: int) -> int:
    """The room that a record takes in the file, with its share of the tree, the places and the catalog."""
    pieces = -(-length // PIECE_BYTES)
    stored = length + pieces * PAGE_HEADER_BYTES
    # Short values live in the tree's own pages, which may be half full.
    paged = 2 * stored if stored < _PAGE_BYTES // 2 else stored + -stored % _PAGE_BYTES
    return paged + 48 * pieces + 48 * (pieces + 1) * (length > _PAGE_BYTES) + ENTRY.itemsize


def budget(capacity: int) -> int:
    """The room for records in a file of this size. LMDB needs the rest for gaps, and for pages it cannot reuse yet."""
    return max(0, int(capacity * 0.86) - (128 << 10))


@dataclass
class Change:
    """Catalog entries by row, and the namespaces, with their epochs, that the entries name by number."""

    rows: NDArray[np.int64]
    entries: NDArray[np.void]
    namespaces: dict[int, tuple[Namespace, int]]


@dataclass
class Catalog(Change):
    lost: NDArray[np.int64]  # Rows whose entries fail their checksum
    numbers: set[int]  # Of the namespaces that the entries name


@dataclass(frozen=True)
class Block:
    """A record's row and identity, and the extents of the arena that its bytes come from or go to."""

    row: int
    identity: Identity
    item_bytes: int
    extents: list[list[int]]

    @property
    def size(self) -> int:
        return sum(length for _, length in self.extents)


class DiskError(Exception):
    """A disk operation failed. The store may be sound."""


class Full(DiskError):
    """The file has reached its capacity, or its file system is full."""


class Damaged(DiskError):
    """LMDB refuses the file, or crashed on it."""
