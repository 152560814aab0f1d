"""`tierstore config check`."""

from pathlib import Path
from typing import Any

from tierstore.config import format_size, load_config, plain
from tierstore.times import format_seconds

_TIMES = ("ttl", "max_age", "shutdown_deadline")


def check(file: Path) -> dict[str, Any]:
    """The settings that a file gives, with sizes in bytes and times in seconds. The token is not shown."""
    return plain(load_config(file))


def show(settings: dict[str, Any]) -> None:
    print("The config is valid.")
    for name, section in settings.items():
        if name == "profile":
            continue
        print(f"[{name}]", ", ".join(f"{key} {_text(key, value)}" for key, value in section.items()))


def _text(key: str, value: Any) -> str:
    if key == "capacity":
        return "automatic" if value is None else format_size(value) if value else "0 (off)"
    if key in _TIMES and value != "never":
        return format_seconds(value)
    return " and ".join(map(str, value)) if isinstance(value, list) else "not set" if value is None else str(value)
