"""The LMDB file: records in pieces, and a catalog of them. Only the child processes open it."""

import itertools
import json
import mmap
import struct
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import xxhash
from numpy.typing import NDArray

from tierstore.keys import Namespace
from tierstore.tiers.arena import madvise
from tierstore.tiers.codec import Bytes
from tierstore.tiers.disk.direct import DirectFile, Place, place_of
from tierstore.tiers.disk.format import ENTRY, PAGE_ENTRIES, PIECE_BYTES, Catalog, Change, Damaged, keep

_ROW = struct.Struct(">I")
_PIECE = struct.Struct(">IH")
_PLACE = struct.Struct("<QI")
_TABLE_BYTES = PAGE_ENTRIES * ENTRY.itemsize
_DENSE_CATALOG = 1 / 64  # From this share of the file, it is quickest to read all of that, in huge pages


def _sealed(key: bytes, data: bytes) -> bytes:
    return xxhash.xxh3_64_digest(key + data) + data


def _unsealed(key: Any, value: Any) -> bytes | None:
    data = bytes(value[8:])
    return data if xxhash.xxh3_64_digest(bytes(key) + data) == value[:8] else None


def _mapping_of(file: Path) -> tuple[int, int]:
    """The address and size of LMDB's map, which it does not tell."""
    lines, name = Path("/proc/self/maps").read_bytes().splitlines(), b" " + bytes(file.resolve())
    ends = [int(end, 16) for line in lines if line.endswith(name) for end in line.split()[0].split(b"-")]
    return (ends[0], ends[1] - ends[0]) if ends else (0, 0)


class Database:
    """A record is found by its row in the daemon's index, and the catalog is a saved copy of those rows."""

    def __init__(self, file: Path, capacity: int, *, writable: bool) -> None:
        self._file = file
        size = file.stat().st_size if file.exists() else 0
        self._env = lmdb.open(
            str(file),
            subdir=False,
            map_size=2 * max(capacity, size) + (1 << 30),  # Even a delete fails in a full map.
            readonly=not writable,
            readahead=False,  # A page's neighbours are most often records, which are not read through the map.
            mode=0o600,
            max_dbs=4,
            lib_version=0,
        )
        # Each takes one transaction to make. One that is missing later has been lost to damage.
        names = (b"pieces", b"places", b"catalog", b"namespaces")
        new = writable and self._env.info()["last_txnid"] < len(names)
        self._pieces, self._places, self._catalog, self._namespaces = (
            self._env.open_db(name, create=new) for name in names
        )
        self._page_bytes = self._env.stat()["psize"]
        self._direct = DirectFile(file, self._page_bytes)
        self._map = _mapping_of(file)
        self._cached = list[Place]()  # The last write's values, which are still in the page cache

    def close(self) -> None:
        self._map = 0, 0  # Those addresses may go to other memory.
        self._env.close()
        self._direct.close()

    def unmap_pages(self) -> None:
        """Leave what was read to the page cache. Mapped, it would count as this process's memory and be slow to go."""
        self._advise(mmap.MADV_DONTNEED)

    def _advise(self, *advice: int) -> None:
        for each in advice:
            madvise(*self._map, each)

    def forget_dead_readers(self) -> None:
        """A killed reader's snapshot would keep freed pages from being reused."""
        self._env.reader_check()

    def read(self, row: int, out: Bytes) -> Bytes:
        """As `read_many`, for one record, into `out`."""
        (record,) = self.read_many([row], len(out), lambda size: np.empty(size, np.uint8))
        out[: len(record)] = record
        return out[: len(record)]

    def read_many(self, rows: list[int], most: int, take: Callable[[int], Bytes]) -> Iterator[Bytes]:
        """As much as there is of each record, up to `most` bytes, in memory from `take`. Its checksum is the judge."""
        with self._env.begin(buffers=True) as txn:  # No page is reused while this lasts.
            places = [self._places_of(txn, row) for row in rows]
            places = [own if sum(length for _, length in own) <= most else [] for own in places]
            for row, own, record in zip(rows, places, self._direct.read(places, take), strict=True):
                if len(record) == len(own) * PIECE_BYTES:  # The rest, if any, is in the tree's own pages.
                    rest = self._each_piece(txn, row, len(own), most - len(record))
                    record = np.frombuffer(b"".join([record.data, *rest]), np.uint8)
                yield record

    def _places_of(self, txn: Any, row: int) -> list[Place]:
        key = _ROW.pack(row)
        return list(_PLACE.iter_unpack(_unsealed(key, txn.get(key, b"", db=self._places)) or b""))

    def _each_piece(self, txn: Any, row: int, number: int, most: int) -> Iterator[memoryview]:
        while (piece := txn.get(_PIECE.pack(row, number), db=self._pieces)) is not None and len(piece) <= most:
            yield piece
            if len(piece) < PIECE_BYTES:
                break
            number, most = number + 1, most - len(piece)

    def remove(self, rows: NDArray[np.int64]) -> None:
        """Delete records. Even with none this commits, which lets LMDB reuse what the last transaction freed."""
        with self._env.begin(write=True, buffers=True) as txn:
            self._direct.cache_headers([place for row in rows.tolist() for place in self._places_of(txn, row)])
            for row in rows.tolist():
                self._delete_pieces(txn, row)
            self._edit_catalog(txn, rows, np.zeros(len(rows), ENTRY))
            txn.put(_ROW.pack(0), b"", db=self._namespaces)

    def write(self, change: Change, records: list[Bytes]) -> None:
        """In one transaction, write the records of the first rows in `change`, and the catalog entries of all."""
        written = list[Place]()
        with self._env.begin(write=True, buffers=True) as txn:
            for number, (namespace, epoch) in change.namespaces.items():
                key = _ROW.pack(number)
                value = _sealed(key, json.dumps({"epoch": epoch, "namespace": asdict(namespace)}).encode())
                if txn.get(key, db=self._namespaces) != value:
                    txn.put(key, value, db=self._namespaces)
            for row, record in zip(change.rows.tolist(), records, strict=False):
                self._delete_pieces(txn, row)
                written += self._put_pieces(txn, row, record)
            self._edit_catalog(txn, change.rows, change.entries)
            # Only now, so that the commit reuses that memory. A hypervisor takes back what is left free.
            self._direct.uncache(self._cached)
        self._cached = written

    def _put_pieces(self, txn: Any, row: int, record: Bytes) -> list[Place]:
        places = list[Place]()
        for number, start in enumerate(range(0, len(record), PIECE_BYTES)):
            key = _PIECE.pack(row, number)
            txn.put(key, record[start : start + PIECE_BYTES].data, db=self._pieces)
            if len(places) == number and len(record) > self._page_bytes:
                places += filter(None, [place_of(txn.get(key, db=self._pieces), self._page_bytes)])
        if places:
            key = _ROW.pack(row)
            txn.put(key, _sealed(key, b"".join(_PLACE.pack(*place) for place in places)), db=self._places)
        return places

    def _delete_pieces(self, txn: Any, row: int) -> None:
        number = 0
        while txn.delete(_PIECE.pack(row, number), db=self._pieces):
            number += 1
        txn.delete(_ROW.pack(row), db=self._places)

    def _edit_catalog(self, txn: Any, rows: NDArray[np.int64], entries: NDArray[np.void]) -> None:
        order = np.argsort(rows, kind="stable")
        pages, starts = np.unique(rows[order] // PAGE_ENTRIES, return_index=True)
        for page, members in zip(pages.tolist(), np.split(order, starts[1:]), strict=False):
            key = _ROW.pack(page)
            old = _unsealed(key, txn.get(key, b"", db=self._catalog))
            table = np.frombuffer(old, ENTRY).copy() if old else np.zeros(PAGE_ENTRIES, ENTRY)
            table[rows[members] % PAGE_ENTRIES] = entries[members]
            if table["namespace"].any():
                txn.put(key, _sealed(key, table.tobytes()), db=self._catalog)
            else:
                txn.delete(key, db=self._catalog)

    def catalog(self) -> Catalog:
        pages, damaged, namespaces = list[int](), [], {}
        with self._env.begin(buffers=True) as txn:
            count = txn.stat(self._catalog)["entries"]
            if (share := count * _TABLE_BYTES / self._file.stat().st_size) > 1:
                raise Damaged("its catalog is larger than its file")
            if share > _DENSE_CATALOG:
                self._advise(mmap.MADV_NORMAL, mmap.MADV_HUGEPAGE)
            tables = np.empty(count * _TABLE_BYTES, np.uint8).data
            for key, value in itertools.islice(cursor := iter(txn.cursor(self._catalog)), count):
                if table := _unsealed(key, value):
                    tables[len(pages) * _TABLE_BYTES : (len(pages) + 1) * _TABLE_BYTES] = table
                    pages.append(_ROW.unpack(key)[0])
                elif len(key) == _ROW.size:
                    damaged.append(_ROW.unpack(key)[0])
            self._advise(mmap.MADV_RANDOM, mmap.MADV_NOHUGEPAGE)
            if len(pages) + len(damaged) != count or next(cursor, None) or pages != sorted(set(pages)):
                raise Damaged("its catalog has pages missing or out of order")
            for key, value in txn.cursor(self._namespaces):
                if text := _unsealed(key, value):
                    fields = json.loads(text)
                    namespaces[_ROW.unpack(key)[0]] = (Namespace(**fields["namespace"]), fields["epoch"])
        entries = np.frombuffer(tables, ENTRY, len(pages) * PAGE_ENTRIES)
        numbers = entries["namespace"].copy()
        changes = numbers[np.flatnonzero(np.diff(numbers, prepend=np.uint32(0)))]  # Neighbours mostly share one.
        held = numbers != 0
        return Catalog(
            _rows_of(pages)[held], keep(entries, held), namespaces, _rows_of(damaged), set(changes.tolist()) - {0}
        )

    def remove_namespaces(self, numbers: set[int]) -> None:
        with self._env.begin(self._namespaces, write=True) as txn:
            for number in numbers:
                txn.delete(_ROW.pack(number))


def _rows_of(pages: list[int]) -> NDArray[np.int64]:
    return (np.array(pages, np.int64)[:, None] * PAGE_ENTRIES + np.arange(PAGE_ENTRIES)).ravel()
