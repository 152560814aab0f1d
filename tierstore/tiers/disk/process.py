"""The daemon's handle on a disk process."""

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import weakref
from typing import Any

from tierstore.tiers.disk.channel import receive, send
from tierstore.tiers.disk.format import Damaged, DiskError

STALL_SECONDS = 60.0
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE)


class _Child:
    def __init__(self, arguments: list[str], descriptors: list[int], channels: int) -> None:
        pairs = [socket.socketpair() for _ in range(channels)]
        theirs = [pair[1].fileno() for pair in pairs]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tierstore.tiers.disk.worker", *arguments, *map(str, theirs)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[*descriptors, *theirs],
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,
        )
        self.blamed = threading.Lock()
        self.idle: queue.LifoQueue[socket.socket] = queue.LifoQueue()
        for ours, end in pairs:
            end.close()
            self.idle.put(ours)
            weakref.finalize(self, ours.close).atexit = False

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Process:
    """Starts the process when it is needed, and again after it dies. `_lock` guards which child is the current one."""

    def __init__(self, arguments: list[str], descriptors: list[int], channels: int) -> None:
        self._start = lambda: _Child(arguments, descriptors, channels)
        self._child: _Child | None = None
        self._closed = False
        self.crashes = 0  # Since `stop`
        self.refusal: str | None = None  # What LMDB has found wrong with its file since `stop`
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: Any, seconds: float | None = STALL_SECONDS) -> Any:
        """Whether this returns or raises DiskError, the call has stopped touching the arena."""
        child = self._current()
        channel = child.idle.get()
        try:
            channel.settimeout(seconds)
            send(channel, (method, arguments))
            reply = receive(channel)
        except TimeoutError:
            child.kill()
            raise DiskError(f"the disk did not answer in {seconds:g} s") from None
        except OSError:
            child.kill()
            status = child.process.returncode
            damaged = -status in _FAULTS  # A kill from outside says nothing about the file.
            self.crashes += damaged and child.blamed.acquire(blocking=False)  # Once, however many calls it failed
            raise (Damaged if damaged else DiskError)(f"the disk process died with status {status}") from None
        finally:
            child.idle.put(channel)
        if isinstance(reply, Damaged):
            self.refusal = str(reply)
        if isinstance(reply, DiskError):
            raise reply
        return reply

    def _current(self) -> _Child:
        with self._lock:
            if self._closed:
                raise DiskError("the disk is closed")
            if self._child is None or self._child.process.poll() is not None:
                try:
                    self._child = self._start()
                except OSError as error:
                    raise DiskError(f"cannot start a disk process: {error}") from None
            return self._child

    def stop(self, *, for_good: bool = False) -> None:
        with self._lock:
            self._closed |= for_good
            self.crashes, self.refusal = 0, None
            if self._child:
                self._child.kill()
                self._child = None
