"""The store's directory: its lock, its format version, the marks that clears leave, and the named caches."""

import os
import re
import threading
from pathlib import Path

import xxhash

from tierstore.errors import Unavailable
from tierstore.locks import lock_file
from tierstore.tiers.disk.format import VERSION, DiskError

UNDATED = (1 << 63) - 1  # For a clear while the tier is off: the records may be ahead of the clock. A start dates it.
_WAIT_FOR_CHILDREN_SECONDS = 2.0  # The disk processes of a killed daemon hold the lock for a moment longer.


class Directory:
    """Marks and the version are in file names. A name cannot be half written, and renaming needs no free space."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.data = path / "blocks.mdb"
        self._marks = path / "cleared"
        self._named = path / "named"
        self._marking = threading.Lock()

    def lock(self) -> int:
        """Make the directory if need be, and return the descriptor that holds its lock."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = lock_file(self.path / "lock", _WAIT_FOR_CHILDREN_SECONDS)
        except OSError as error:
            raise DiskError(f"cannot use {self.path}: {error.strerror}") from None
        if descriptor is None:
            raise Unavailable(f"another tierstore is using {self.path}: stop it, or set another disk.path")
        return descriptor

    def version(self) -> int:
        matches = (re.fullmatch(r"format-(\d+)", name) for name in os.listdir(self.path))
        return max((int(match[1]) for match in matches if match), default=VERSION)

    def check_version(self) -> None:
        if self.version() > VERSION:
            raise DiskError(f"{self.path} is in format {self.version()}, which needs a newer tierstore")
        (self.path / f"format-{VERSION}").touch(mode=0o600)
        for folder in (self._marks, self._named):
            folder.mkdir(mode=0o700, exist_ok=True)

    def set_aside(self) -> Path:
        """Keep the last damaged file for inspection, and make way for a new one."""
        aside = self.path / "damaged.mdb"
        if self.data.exists():
            self.data.replace(aside)
        Path(f"{self.data}-lock").unlink(missing_ok=True)
        return aside

    def cleared(self) -> dict[bytes, int]:
        """For the id of each namespace or model, when it was last cleared. Records from an earlier epoch are void."""
        marks = (re.fullmatch(r"([0-9a-f]{64})\.(\d+)", name) for name in os.listdir(self._marks))
        return dict(sorted((bytes.fromhex(mark[1]), int(mark[2])) for mark in marks if mark))

    def mark_cleared(self, name: bytes, time: int) -> None:
        """Durable on return. It needs no disk process, and is done even while the tier is off."""
        if not os.path.exists(self._marks) or self.version() > VERSION:
            return
        with self._marking:
            earlier = sorted(self._marks.glob(f"{name.hex()}.*"))
            mark = self._marks / f"{name.hex()}.{time:020}"
            if not earlier:
                mark.touch(mode=0o600)
            elif earlier[-1] < mark:
                earlier[-1].rename(mark)
            _sync(self._marks)

    def keep_marks(self, names: set[bytes], now: int) -> None:
        """Remove all other marks, which have no records left to void. None that stays may void a later store."""
        kept = {name.hex() for name in names}
        for mark in list(self._marks.iterdir()):
            if mark.stem not in kept:
                mark.unlink()
            elif (present := mark.with_suffix(f".{now:020}")) < mark:
                mark.replace(present)

    def named(self) -> list[str]:
        return [f"named/{name}" for name in os.listdir(self._named)]

    def read(self, name: str) -> bytes | None:
        """What `write` put in a file. None if it is missing, or fails its checksum."""
        try:
            sealed = (self.path / name).read_bytes()
        except FileNotFoundError:
            return None
        return sealed[8:] if xxhash.xxh3_64_digest(sealed[8:]) == sealed[:8] else None

    def write(self, name: str, data: bytes | None) -> None:
        """Replace a file whole, or remove it. Durable on return."""
        file = self.path / name
        if data is None:
            file.unlink(missing_ok=True)
        else:
            draft = file.with_name("draft")
            draft.touch(mode=0o600)
            draft.write_bytes(xxhash.xxh3_64_digest(data) + data)
            _sync(draft)
            draft.replace(file)
        _sync(file.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
