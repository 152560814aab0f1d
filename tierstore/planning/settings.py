"""Writes tuned settings into a config file."""

import os
from pathlib import Path
from typing import Any

import tomlkit

from tierstore.config import load_config


def write_config(settings: dict[str, dict[str, Any]], base: Path | None, output: Path) -> None:
    """`output` becomes `base`, with its other keys and its comments, and these settings."""
    document: Any = tomlkit.parse(base.read_text(encoding="utf-8-sig") if base else "")
    for tier, keys in settings.items():
        document.setdefault(tier, tomlkit.table()).update(keys)
    if base and base.parent.resolve() != output.parent.resolve():  # A path is relative to its file.
        given = load_config(base)
        for name in ("server", "disk"):
            section = document.get(name, {})
            for key, value in getattr(given, name):
                if key in section and isinstance(value, Path) and not section[key].startswith(("/", "~")):
                    section[key] = str(value)
    mode = base.stat().st_mode & 0o666 | 0o200 if base else 0o666  # It may hold tokens.
    with open(output, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, mode)) as file:
        os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode & mode)
        file.write(tomlkit.dumps(document))
