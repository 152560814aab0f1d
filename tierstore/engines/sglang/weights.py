"""Which weights this process serves. SGLang shows a back end no tensors, so they are known by their files."""

import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import try_to_load_from_cache
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from tierstore.engines.fingerprint import of_files

_SUFFIXES = {".bin", ".gguf", ".json", ".pt", ".pth", ".py", ".safetensors"}
_NEVER_LOADED = (".", "__pycache__", "checkpoint-", "onnx", "original", "runs")  # Directories beside the weights
# Another process may still be downloading these, and the hash of a page covers its tokens.
_NOT_WEIGHTS = ("added_tokens", "chat_template", "generation_config", "special_tokens", "tokenizer", "vocab.")
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_WRITERS = (
    f"{_UPDATER}.begin_weight_update",
    f"{_UPDATER}.load_weights_from_distributed",
    f"{_UPDATER}.update_weights_from_disk",
    f"{_UPDATER}.update_weights_from_ipc",
    f"{_UPDATER}.update_weights_from_tensor",
    "sglang.srt.model_executor.weight_checker.WeightChecker._reset_tensors",
)

changed = threading.Event()  # Set before the first write to this process's weights


@cache
def watch() -> None:
    """Have every update set `changed`. SGLang tells a back end of none, and keeps using the same page hashes."""

    def before_update(*_: Any, **__: Any) -> None:
        changed.set()

    for target in _WRITERS:
        HookRegistry.register(target, before_update, HookType.BEFORE)
    HookRegistry.apply_hooks()
    if missing := set(_WRITERS) - HookRegistry._patched:  # It only logs a hook that fails.
        raise ValueError(f"tierstore cannot see weight updates without {min(missing)}: use a tested SGLang release")


def fingerprint(source: str, revision: str | None = None, download_dir: str | None = None) -> str:
    """Of a file, a directory, or a repository that SGLang has downloaded from Hugging Face."""
    if os.path.exists(source):
        files = _files(Path(source).absolute())
        started = process_start()
        for file in files:
            links = [path for path in (file, *file.parents) if path.is_symlink()]
            if max(file.stat().st_ctime, *(path.lstat().st_ctime for path in (file, *links))) > started:
                raise ValueError(
                    f"{file} changed after this server started, so tierstore cannot tell what was loaded: "
                    "start the server again"
                )
    else:  # A snapshot's files never change.
        files = [file for snapshot in _snapshots(source, revision, download_dir) for file in _files(snapshot)]
    if not os.path.isfile(source) and all(file.suffix in (".json", ".py") for file in files):
        raise ValueError(f"tierstore finds no weight files for {source}: download them, and give SGLang the directory")
    return of_files(files)


def process_start() -> float:
    return psutil.Process().create_time() + 1  # Linux rounds the time of boot down to a second.


def _files(path: Path) -> list[Path]:
    if path.is_file():  # A GGUF file may be the first of several, or have its config beside it.
        shards = path.parent.glob(f"{path.name.rpartition('-00001-of-')[0]}-*-of-*.gguf")
        return sorted({path, *shards, *path.parent.glob("config.json")}) if path.suffix == ".gguf" else [path]
    files = []
    for directory, children, names in os.walk(path, followlinks=True):
        children[:] = sorted(name for name in children if not name.startswith(_NEVER_LOADED))
        files += [Path(directory, name) for name in names if not name.startswith(_NOT_WEIGHTS)]
    return [file for file in files if file.suffix in _SUFFIXES]


def _snapshots(repository: str, revision: str | None, download_dir: str | None) -> list[Path]:
    """With --download-dir, the weights are in one cache and the config may be in the other."""
    found = set()
    for directory in {None, download_dir}:
        for name in ("config.json", "adapter_config.json", "params.json", "model.safetensors.index.json"):
            try:
                file = try_to_load_from_cache(repository, name, directory, revision)
            except ValueError:  # It is not a repository's name.
                return []
            if isinstance(file, str):
                found.add(Path(file).parent)
    if download_dir:
        found |= {Path(download_dir, *snapshot.parts[-3:]) for snapshot in found}
    return sorted(found)
