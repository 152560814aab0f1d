"""`tierstore config check` and `tierstore config show`."""

import sys
import textwrap
from collections.abc import Iterator
from typing import Any, get_args

import tomlkit
from pydantic.fields import FieldInfo

from tierstore.cli.options import Target, read_config
from tierstore.cli.terminal import printable
from tierstore.config import Config, format_size, parse_size, plain
from tierstore.config.sections import Section, TenantConfig
from tierstore.errors import Unavailable
from tierstore.times import format_seconds, parse_seconds

_UNITS = (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))


def in_force(daemon: Target) -> tuple[dict[str, Any], str]:
    """The daemon's settings, or with none those that a start would use, and a sentence that says which."""
    address, _ = daemon.find()
    try:
        with daemon.connect() as client:
            return client.settings(), f"The settings in force in the daemon at {address}."
    except Unavailable as error:
        if daemon.address:  # This host's defaults say nothing about that daemon.
            raise
        origin = f"No daemon answered, so these are the settings that a start would use ({error})."
        print("tierstore:", origin, file=sys.stderr)
        return plain(read_config(daemon.config)), origin


def commented(settings: dict[str, Any], origin: str) -> str:
    """A config file, with each key under its description."""
    lines = [*_comment(f"{origin} Secrets are left out: add them before you start a daemon with this file."), ""]
    lines += _key("profile", Config.model_fields["profile"], settings)
    for heading, kind, values in _sections(settings):
        lines += ["", heading]
        for name, field in kind.model_fields.items():
            lines += _key(name, field, values)
    return "\n".join(lines) + "\n"


def show_summary(settings: dict[str, Any]) -> None:
    print("The config is valid.")
    for heading, kind, values in _sections(settings):
        texts = (
            f"{name} {_text(kind.model_fields[name], value)}" for name, value in values.items() if value not in ("", [])
        )
        print(heading, ", ".join(texts))


def _sections(settings: dict[str, Any]) -> Iterator[tuple[str, type[Section], dict[str, Any]]]:
    for name, field in Config.model_fields.items():
        if name == "tenants":
            for tenant, values in settings[name].items():
                yield f"[{tomlkit.key([name, tenant]).as_string()}]", TenantConfig, values
        elif isinstance(kind := field.annotation, type) and issubclass(kind, Section):
            yield f"[{name}]", kind, settings[name]


def _key(name: str, field: FieldInfo, values: dict[str, Any]) -> list[str]:
    if name not in values:
        return [*_comment(field.description or ""), f"# {name} is {'not set' if field.repr else 'never shown'}."]
    return [*_comment(field.description or ""), f"{name} = {tomlkit.item(_exact(field, values[name])).as_string()}"]


def _comment(text: str) -> list[str]:
    return textwrap.wrap(printable(" ".join(text.split())), 120, initial_indent="# ", subsequent_indent="# ")


def _parsed_by(parse: object, *kinds: Any) -> bool:
    return any(getattr(kind, "func", None) is parse or _parsed_by(parse, *get_args(kind)) for kind in kinds)


def _exact(field: FieldInfo, value: Any) -> Any:
    """With a unit, where that loses nothing."""
    if _parsed_by(parse_size, field.annotation, *field.metadata) and value:
        return next((f"{value // size}{unit}" for unit, size in _UNITS if value % size == 0), value)
    if _parsed_by(parse_seconds, field.annotation, *field.metadata) and value != "never" and value % 1 == 0:
        return format_seconds(value)
    return value


def _text(field: FieldInfo, value: Any) -> str:
    if _parsed_by(parse_size, field.annotation, *field.metadata):
        return format_size(value) if value else "0"
    return " and ".join(map(str, value)) if isinstance(value, list) else str(_exact(field, value))
