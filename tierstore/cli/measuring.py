"""What the demo and the benchmark both need to measure honestly."""

import ctypes
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from tierstore import host
from tierstore.cli.scratch import ScratchDaemon
from tierstore.client.client import Client
from tierstore.copy import cuda


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() and not cuda.why_no_gpu() else "cpu"
    if name == "cpu":
        return torch.device(name)
    gpus = {f"cuda:{index}" for index in range(torch.cuda.device_count())}
    if (name := "cuda:0" if name == "cuda" else name) not in gpus:
        raise ValueError(f"device {name!r} is not one of this machine's: {', '.join(['cpu', *sorted(gpus)])}")
    if reason := cuda.why_no_gpu():
        raise ValueError(f"{reason}: {cuda.INSTALL}")
    return torch.device(name)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({device})"
    return f"CPU ({host.cpu_name()}, {host.cores()} cores)"


def wait_until(done: Callable[[], bool], what: str, seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{what} did not happen in {seconds:g} s")
        time.sleep(0.01)


def settle(daemon: ScratchDaemon) -> None:
    """Wait, for a minute at most, for the daemon and this process to end their start-up work."""
    processes, before = [*daemon.processes(), psutil.Process()], -1.0
    for _ in range(600):
        used = sum(sum(process.cpu_times()[:2]) for process in processes)
        if used - before < 0.015:
            break
        before = used
        time.sleep(0.1)


def cached_pages(file: Path) -> NDArray[np.bool_]:
    """Which of a file's pages are in the page cache. If that cannot be told, all of them."""
    with file.open("rb") as stream:
        mapped = np.frombuffer(mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    resident = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    failed = ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, (mapped.ctypes.data, len(mapped), resident.ctypes.data)))
    return (resident & 1).astype(np.bool_) | bool(failed)


def uncache(file: Path) -> bool:
    """Put a file out of the page cache, and say whether that worked. Pages that a process has mapped stay."""
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return not cached_pages(file)[16:].any()  # The first pages are LMDB's own, and hold no KV.


def chill(daemon: ScratchDaemon, client: Client) -> None:
    """Make the next read from the daemon's disk tier a cold one."""
    client.flush()
    try:
        wait_until(lambda: uncache(daemon.disk / "blocks.mdb"), "", seconds=5)
    except TimeoutError:
        raise ValueError(f"files in {daemon.disk.parent} stay in the page cache: give --dir on a real disk") from None
