"""`tierstore config check`."""

import math
from pathlib import Path
from typing import Any

from tierstore.config import format_seconds, format_size, load_config

_TIMES = ("ttl", "max_age", "shutdown_deadline")


def check(file: Path) -> dict[str, Any]:
    """The settings that a file gives, with sizes in bytes and times in seconds. The token is not shown."""
    return {name: {key: _plain(key, value) for key, value in section} for name, section in load_config(file)}


def _plain(key: str, value: object) -> object:
    if key == "token":
        return value and "(set)"
    if isinstance(value, list):
        return [str(item) for item in value]
    if value == math.inf:
        return "never"
    return value if value is None or isinstance(value, int | float) else str(value)


def show(settings: dict[str, Any]) -> None:
    print("The config is valid.")
    for name, section in settings.items():
        print(f"[{name}]", ", ".join(f"{key} {_text(key, value)}" for key, value in section.items()))


def _text(key: str, value: Any) -> str:
    if key == "capacity":
        return "automatic" if value is None else format_size(value) if value else "0 (off)"
    if key in _TIMES and value != "never":
        return format_seconds(value)
    return " and ".join(value) if isinstance(value, list) else "not set" if value is None else str(value)
