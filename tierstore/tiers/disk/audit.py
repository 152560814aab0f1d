"""Reads every record of a disk store that is not in use, and changes nothing."""

import fcntl
import multiprocessing
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from tierstore.errors import Unavailable
from tierstore.tiers import record
from tierstore.tiers.disk.database import Database
from tierstore.tiers.disk.directory import Directory
from tierstore.tiers.disk.format import PAGE_ENTRIES, VERSION
from tierstore.tiers.disk.process import STALL_SECONDS

_REPORT_SECONDS = 0.2


@dataclass
class Audit:
    namespaces: int = 0
    records: int = 0  # That the catalog lists
    sound_records: int = 0
    corrupt_records: int = 0
    corrupt_catalog_pages: int = 0
    kv_bytes: int = 0  # In the sound records, before compression
    failure: str | None = None  # Why the file could not be read to its end

    @property
    def ok(self) -> bool:
        return not (self.corrupt_records or self.corrupt_catalog_pages or self.failure)


def audit(path: Path, on_progress: Callable[[Audit], None] = lambda _: None) -> Audit:
    """No daemon can start on the store until this returns. It forks, so call it from a process with one thread."""
    directory = Directory(path)
    if not path.is_dir() or not directory.data.exists():
        raise ValueError(f"{path} is not the directory of a disk tier: it has no {directory.data.name}")
    if directory.version() > VERSION:
        raise ValueError(f"{path} is in format {directory.version()}, which needs a newer tierstore")
    with ExitStack() as stack:
        try:
            with suppress(FileNotFoundError):  # A copy of the store may lack it.
                fcntl.flock(stack.enter_context((path / "lock").open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Unavailable(f"a tierstore is using {path}: stop it first") from None
        directory.data.open("rb").close()  # A file that this user may not read is not a damaged one.
        # Even a reader writes to LMDB's lock file, which is made beside the name that it is given.
        link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tierstore-")), directory.data.name)
        link.symlink_to(directory.data.absolute())
        return _in_child(link, on_progress)


def _in_child(file: Path, on_progress: Callable[[Audit], None]) -> Audit:
    """A damaged page can crash LMDB, or send it round in circles."""
    context, result = multiprocessing.get_context("fork"), Audit()
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(file, ours, theirs))
    child.start()
    theirs.close()
    try:
        while ours.poll(STALL_SECONDS):
            on_progress(result := ours.recv())
        result.failure = f"the disk did not answer in {STALL_SECONDS:g} s"
    except EOFError:
        child.join()
        if status := child.exitcode:
            result.failure = f"its reader died: {signal.strsignal(-status) if status < 0 else f'status {status}'}"
    finally:
        child.kill()
        child.join()
        ours.close()
    return result


def _report(file: Path, parents_end: Connection, parent: Connection) -> None:
    parents_end.close()  # So that a send fails once the parent has gone
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # LMDB prints its failed assertions.
    result, due = Audit(), 0.0
    try:
        for _ in _read_all(file, result):
            if time.monotonic() >= due:
                parent.send(result)
                due = time.monotonic() + _REPORT_SECONDS
    except Exception as error:
        result.failure = str(error).removeprefix(f"{file}: ") or type(error).__name__
    parent.send(result)


def _read_all(file: Path, result: Audit) -> Iterator[None]:
    """Add to `result`, and yield before each record."""
    database = Database(file, 0, writable=False)
    catalog = database.catalog()
    result.namespaces, result.records = len(np.unique(catalog.entries["namespace"])), len(catalog.rows)
    result.corrupt_catalog_pages = len(catalog.lost) // PAGE_ENTRIES
    largest = max((namespace.block_bytes for namespace, _ in catalog.namespaces.values()), default=0)
    packed, block = np.empty(record.bound(largest), np.uint8), np.empty(largest, np.uint8)
    for row, entry in zip(catalog.rows, catalog.entries, strict=True):
        yield
        try:
            namespace, epoch = catalog.namespaces[int(entry["namespace"])]
            identity = record.Identity(namespace.id, epoch, entry["key"].tobytes())
            record.unpack(identity, database.read(int(row), packed), block[: namespace.block_bytes])
        except (KeyError, ValueError):
            result.corrupt_records += 1
        else:
            result.sound_records += 1
            result.kv_bytes += namespace.block_bytes
