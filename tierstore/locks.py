"""Lock files, which keep two daemons off one socket or directory. The kernel frees one when its holders die."""

import fcntl
import os
import time
from pathlib import Path


def lock_file(path: Path, wait_seconds: float = 0) -> int | None:
    """The descriptor that holds the lock, or None if another process keeps it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                os.close(descriptor)
                return None
            time.sleep(0.05)
        else:
            return descriptor
