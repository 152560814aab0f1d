"""Reads settings from TOML and the environment, and names what is wrong with them."""

import math
import os
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tierstore.config.sections import Config, Section, TenantConfig
from tierstore.config.values import suggest

MAX_FILE_BYTES = 16 << 20

_SECTIONS: dict[str, Any] = {name: key.annotation for name, key in Config.model_fields.items() if name != "profile"}
_SECTIONS["tenants"] = TenantConfig


@cache
def profiles() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files("tierstore").joinpath("profiles.toml").read_text(encoding="utf-8"))


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | None = None, environment: Mapping[str, str] | None = None
) -> Config:
    """Read a TOML file, or a mapping of the same shape. TIERSTORE_SECTION_KEY in `environment` overrides either."""
    if source is None or isinstance(source, Mapping):
        settings, origin, directory = dict(source or {}), "config", Path()
    else:
        path = Path(source).expanduser()
        settings, origin, directory = _read(path), str(path), path.parent
    variables = _override(settings, environment or {})
    try:
        return Config.model_validate(_with_defaults(settings), context=directory)
    except ValidationError as failure:
        error = failure.errors()[0]
        place = ".".join(map(str, error["loc"]))
        raise ValueError(": ".join(filter(None, (variables.get(place, origin), place, _reason(error))))) from None
    except ValueError as error:
        raise ValueError(f"{variables.get('profile', origin)}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is past the limit of 16 MiB")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f'{path} is not valid TOML: {error}; text values need plain quotes, as in "1h"') from None


def _override(settings: dict[str, Any], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variable that set each key. Those that name no section are the client's, or Kubernetes'."""
    variables = {}
    for variable, value in environment.items():
        section, _, key = variable.removeprefix("TIERSTORE_").lower().partition("_")
        if not variable.startswith("TIERSTORE_") or not value:
            continue
        if variable == "TIERSTORE_PROFILE":
            settings["profile"], variables["profile"] = value, variable
        elif section in _SECTIONS and section != "tenants" and isinstance(settings.get(section, {}), Mapping):
            listed = key in ("listen", "trusted_users", "trusted_groups")
            settings[section] = {**settings.get(section, {}), key: value.split(",") if listed else value}
            variables[f"{section}.{key}"] = variable
    return variables


def _with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    settings = {name: {} for name in _SECTIONS} | settings
    if (name := settings.get("profile")) is not None:
        if not isinstance(name, str) or name not in profiles():
            raise ValueError(f"profile: {name!r} is not one of {', '.join(profiles())}: {suggest(name, profiles())}")
        for section, defaults in profiles()[name].items():
            if isinstance(settings[section], Mapping):
                settings[section] = {**defaults, **settings[section]}
    return settings


def _reason(error: Any) -> str:
    place = [str(part) for part in error["loc"]]
    if error["type"] in ("model_type", "dict_type"):
        return f"must be a section, written [{'.'.join(place)}]"
    if error["type"] != "extra_forbidden":
        return str(error["msg"]).removeprefix("Value error, ")
    if place[-1] == "profile":
        return "profile goes at the top of the file, before any section"
    if len(place) > 1:
        return f"unknown key: {suggest(place[-1], _SECTIONS[place[0]].model_fields)}"
    if isinstance(error["input"], Mapping):
        return f"unknown section: {suggest(place[0], _SECTIONS)}"
    return f"a key other than profile must come under one of [{'], ['.join(_SECTIONS)}]"


def plain(value: Any) -> Any:
    """Settings as a mapping that `load_config` takes, with sizes in bytes and times in seconds, and no secrets."""
    if isinstance(value, Section):
        keys = type(value).model_fields
        return {key: plain(item) for key, item in value if item is not None and keys[key].repr}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if value == math.inf:
        return "never"
    return value if isinstance(value, int | float) else str(value)
