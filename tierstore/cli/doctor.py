"""`tierstore doctor`."""

import os
import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any, Literal

from tierstore import host
from tierstore.cli.options import Target, read_config
from tierstore.config import Config, format_size
from tierstore.copy import cuda
from tierstore.errors import Unavailable


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "missing", "problem"]  # Only a problem keeps the daemon from working as configured.
    detail: str
    fix: str = ""


def examine(daemon: Target) -> dict[str, Any]:
    config = read_config(daemon.config)
    findings = [_memory(config), _disk(config), *_gpu(), *_engines(), *_daemon(daemon)]
    if config.shared.url and not _installed("valkey"):
        findings.append(Finding("shared", "problem", "Valkey's client is not installed", "install the valkey extra"))
    system = f"Linux {platform.release()}, Python {platform.python_version()}, {host.cores()} cores"
    findings.insert(0, Finding("system", "ok", system))
    return {"ok": all(found.status != "problem" for found in findings), "checks": list(map(asdict, findings))}


def show(result: dict[str, Any]) -> None:
    for found in result["checks"]:
        print(f"{found['status']:8} {found['name']:13} {found['detail']}")
        if found["fix"]:
            print(f"{'':22} fix: {found['fix']}")


def _installed(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _memory(config: Config) -> Finding:
    detail = f"{format_size(config.dram.capacity)} for the tier, of {format_size(host.memory_limit())} of memory"
    if config.dram.capacity > host.memory_limit():
        return Finding("dram", "problem", detail, "lower dram.capacity")
    return Finding("dram", "ok", detail)


def _disk(config: Config) -> Finding:
    path, capacity = config.disk.path, config.disk.capacity
    if not capacity:
        return Finding("disk", "missing", "the tier is off", "set disk.capacity, with disk.path on an SSD")
    existing = host.nearest_existing(path)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        return Finding("disk", "problem", f"cannot write to {existing}", "set disk.path to a directory of this user's")
    kind, room = host.file_system(existing), host.disk_room(path)
    detail = f"{format_size(capacity)} for the tier in {path} ({kind}), which has room for {format_size(room)}"
    if kind in ("tmpfs", "ramfs") or kind.startswith(("nfs", "cifs")):
        return Finding("disk", "problem", detail, "set disk.path to a local disk")
    if capacity > room:
        return Finding("disk", "problem", detail, "lower disk.capacity, or free some room")
    return Finding("disk", "ok", detail)


def _gpu() -> Iterator[Finding]:
    import torch

    yield Finding(
        "torch", "ok", f"{torch.__version__}, {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPU only'}"
    )
    major = (torch.version.cuda or "").partition(".")[0]
    cupy = [name for name in ("cupy-cuda12x", "cupy-cuda13x") if _installed(name)]
    if major and cupy and cupy != [f"cupy-cuda{major}x"]:
        fix = f"pip uninstall {' '.join(cupy)}, then pip install cupy-cuda{major}x"
        yield Finding("hbm", "problem", f"{' and '.join(cupy)} installed, but torch uses CUDA {major}", fix)
    elif not torch.cuda.is_available():
        fix = f"on a machine with an NVIDIA GPU and a CUDA build of torch, {cuda.INSTALL}"
        yield Finding("hbm", "missing", "torch sees no GPU, so the tiers are DRAM and disk", fix)
    elif reason := cuda.why_no_gpu():
        yield Finding("hbm", "problem", f"{reason}, so CUDA tensors cannot be copied", cuda.INSTALL)
    else:
        yield Finding("hbm", "ok", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))))


def _engines() -> Iterator[Finding]:
    for name in ("vllm", "sglang", "transformers"):
        if version := _installed(name):
            yield Finding(name, "ok", version)
        else:
            yield Finding(name, "missing", "not in this environment", f"to use it, pip install {name}")


def _daemon(daemon: Target) -> Iterator[Finding]:
    address, _ = daemon.find()
    try:
        with daemon.connect(timeout=2) as client:
            stats = client.stats()
            yield Finding("daemon", "ok", f"at {address}, by {client.transport}, with {', '.join(stats['tiers'])}")
    except Unavailable as error:
        yield Finding("daemon", "missing", str(error))
        return
    if "shared" in stats["tiers"] and not stats["shared_reachable"]:
        yield Finding(
            "shared", "problem", "the daemon cannot reach Valkey", "check shared.url, and see the daemon's log"
        )
