"""What this machine or container offers."""

import os
import shutil
from pathlib import Path

import psutil


def cores() -> int:
    return len(os.sched_getaffinity(0))


def memory_limit() -> int:
    """The machine's memory, or the tightest limit on this process's control group."""
    limits = [psutil.virtual_memory().total]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller in ("", "memory"):
            name = "memory.limit_in_bytes" if controller else "memory.max"
            relative = Path(group.lstrip("/"))
            files = (Path("/sys/fs/cgroup", controller, level, name) for level in (relative, *relative.parents))
            values = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
            limits += [int(value) for value in values if value.isdigit()]
    return min(limits)


def memory_available() -> int:
    return min(psutil.virtual_memory().available, memory_limit())


def nearest_existing(path: Path) -> Path:
    return next(level for level in (path, *path.absolute().parents) if os.path.exists(level))


def disk_room(path: Path) -> int:
    """Bytes that a directory could hold: what its file system has free, and what its files take now."""
    held = sum(file.stat().st_size for file in path.glob("*.mdb")) if os.access(path, os.R_OK | os.X_OK) else 0
    return shutil.disk_usage(nearest_existing(path)).free + held


def file_system(path: Path) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), os.uname().machine)
