import errno
import mmap
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tierstore.cli.measuring import cached_pages, uncache
from tierstore.tiers.disk import channel, direct
from tierstore.tiers.disk.database import Database
from tierstore.tiers.disk.format import ENTRY, PIECE_BYTES, Change, keep

# Around each point where LMDB keeps a record, or its last piece, in another way
LENGTHS = [1, 2000, 4096, 4097, 8176, 8177] + [
    n * PIECE_BYTES + more for n in (1, 3) for more in (-1, 0, 1, 4096, 4097)
]
MOST = max(LENGTHS)


@pytest.fixture
def database(tmp_path):
    opened = Database(tmp_path / "blocks.mdb", 1 << 28, writable=True)
    yield opened
    opened.close()


def write(database, records):
    database.write(Change(np.array(list(records)), np.zeros(len(records), ENTRY), {}), list(records.values()))


def read(database, rows, most=MOST):
    return [bytes(record) for record in database.read_many(rows, most, lambda size: np.ones(size + 3, np.uint8)[3:])]


def test_records_of_every_length_stay_exact_as_others_take_their_neighbours_pages(database):
    random, held = np.random.default_rng(0), {}
    for _ in range(12):
        rows = random.choice(24, 9, replace=False).tolist()
        new = {row: random.integers(256, size=random.choice(LENGTHS), dtype=np.uint8) for row in rows[:7]}
        write(database, new)
        database.remove(np.array(rows[7:]))
        held = {row: record for row, record in (held | new).items() if row not in rows[7:]}
        assert read(database, list(range(24))) == [bytes(held.get(row, b"")) for row in range(24)]


def test_large_records_are_read_around_the_page_cache_and_neighbours_together(database, monkeypatch):
    write(database, {row: np.full(2 * PIECE_BYTES, row, np.uint8) for row in range(8)})
    preadv, sizes = os.preadv, []
    monkeypatch.setattr(direct.os, "preadv", lambda *arguments: sizes.append(preadv(*arguments)) or sizes[-1])
    assert read(database, list(range(8))) == [bytes([row]) * 2 * PIECE_BYTES for row in range(8)]
    assert sum(sizes) == 16 << 18 and len(sizes) <= 3


def cached_bytes(file):
    return int(cached_pages(file).sum()) * mmap.PAGESIZE


def test_writes_and_deletes_leave_the_page_cache_to_others(tmp_path, database):
    file = tmp_path / "blocks.mdb"
    (probe := tmp_path / "probe").write_bytes(bytes(1 << 20))
    if not uncache(probe):
        pytest.skip("this file system keeps its files in memory")
    for rows in (range(32), range(32, 64), [64]):
        write(database, {row: np.full(4 * PIECE_BYTES, row, np.uint8) for row in rows})
    assert cached_bytes(file) < 8 << 20
    database.remove(np.arange(64))
    assert cached_bytes(file) < 8 << 20


def test_file_system_without_direct_reads_serves_too(tmp_path, monkeypatch):
    def refuse(file, flags, plain=os.open):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return plain(file, flags)

    monkeypatch.setattr(direct.os, "open", refuse)
    database = Database(tmp_path / "blocks.mdb", 1 << 28, writable=True)
    write(database, {1: np.full(MOST, 7, np.uint8)})
    assert read(database, [1]) == [b"\7" * MOST]
    database.close()


def test_record_longer_than_its_block_allows_is_cut_short(database):
    write(database, {1: np.ones(3 * PIECE_BYTES, np.uint8)})
    assert len(read(database, [1], 2 * PIECE_BYTES + 5)[0]) == 2 * PIECE_BYTES


def test_large_catalog_with_gaps_reaches_the_other_process_whole(database):
    random = np.random.default_rng(0)
    rows = np.flatnonzero(random.random(40_000) < 0.7)
    entries = np.frombuffer(random.bytes(len(rows) * ENTRY.itemsize), ENTRY).copy()
    entries["namespace"] = np.where(rows == rows[-5], 9, 1 + rows // 30_000)
    database.write(Change(rows, entries, {}), [])
    ours, theirs = socket.socketpair()
    with ours, theirs, ThreadPoolExecutor() as thread:
        thread.submit(channel.send, theirs, database.catalog())
        catalog = channel.receive(ours)
    assert np.array_equal(catalog.rows, rows) and catalog.entries.tobytes() == entries.tobytes()
    assert catalog.numbers == {1, 2, 9}
    assert keep(catalog.entries, rows % 3 == 0).tobytes() == entries[rows % 3 == 0].tobytes()
