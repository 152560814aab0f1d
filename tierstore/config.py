"""The daemon's settings: every key, its default, and how it is read from TOML."""

import difflib
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import pytimeparse2
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    StrictInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)

from tierstore import host
from tierstore.address import Address, check_token, default_address
from tierstore.core.policies import POLICIES
from tierstore.keys import BLOCK_TOKENS, SPAN_TOKENS

GIB = 1 << 30
MIN_DISK_BYTES = 1 << 20


class _WholeSize(ByteSize):
    # ByteSize's own pattern ignores trailing text, which would read "1,024MiB" as one byte.
    byte_string_pattern = r"^\s*(\d*\.?\d+)\s*(\w+)?\s*$"


def parse_size(value: object) -> int:
    try:
        size = int(TypeAdapter(_WholeSize).validate_python(str(value)))
    except ValidationError:
        raise ValueError(f'{value!r} is not a size: write bytes, or a number and a unit, as in "32GiB"') from None
    if size >= 1 << 60:
        raise ValueError(f"{value!r} is past the limit of 1 EiB")
    return size


def format_size(size: float) -> str:
    return ByteSize(size).human_readable(separator=" ")


def parse_seconds(value: object) -> float:
    if str(value).strip().lower() == "never":
        return math.inf
    seconds = value if type(value) in (int, float) else pytimeparse2.parse(str(value))
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ValueError(f'{value!r} is not a time above zero: write seconds, or "90s", "5m", "1h", "7d" or "never"')
    return float(seconds)


def format_seconds(seconds: float) -> str:
    if seconds == math.inf:
        return "never"
    unit, length = next((unit for unit in (("h", 3600), ("m", 60)) if seconds % unit[1] == 0), ("s", 1))
    return f"{seconds / length:g}{unit}"


def _suggest(word: str, choices: list[str]) -> str:
    return f'did you mean "{difflib.get_close_matches(word.lower(), choices, 1, 0)[0]}"?'


def _policy(name: str) -> str:
    if name not in POLICIES:
        raise ValueError(f"{name!r} is not one of {', '.join(POLICIES)}: {_suggest(name, list(POLICIES))}")
    return name


def _granularity(tokens: int) -> int:
    if not 0 < tokens < 1 << 31 or tokens % BLOCK_TOKENS:
        raise ValueError(f"{tokens} is not a positive multiple of {BLOCK_TOKENS} tokens")
    return tokens


def _dram_capacity(size: int) -> int:
    if not size:
        raise ValueError("DRAM cannot be turned off, because every block passes through it")
    return size


def _disk_capacity(size: int) -> int:
    if 0 < size < MIN_DISK_BYTES:
        raise ValueError(f"{size} bytes is too small: give at least 1MiB, or 0 to turn the tier off")
    return size


def _addresses(value: object) -> list[Address]:
    if value == []:
        raise ValueError("give at least one address")
    return list(dict.fromkeys(map(Address.parse, value if isinstance(value, list) else [value])))


def _tcp_address(value: object) -> Address:
    address = Address.parse(value)
    if address.path:
        raise ValueError('HTTP needs "HOST:PORT"')
    return address


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not value or "\0" in str(value):
        raise ValueError(f"{value!r} is not a path")
    return Path(info.context or "", os.path.expanduser(value)).absolute()


Size = Annotated[int, BeforeValidator(parse_size)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]
Granularity = Annotated[StrictInt, AfterValidator(_granularity)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ServerConfig(_Section):
    listen: Annotated[list[Address], PlainValidator(_addresses)] = Field(default_factory=lambda: [default_address()])
    token: Annotated[str | None, PlainValidator(check_token)] = Field(None, repr=False)
    http: Annotated[Address | None, PlainValidator(_tcp_address)] = None
    shutdown_deadline: Seconds = 20.0


class TierConfig(_Section):
    ttl: Seconds = math.inf
    max_age: Seconds = math.inf
    granularity: Granularity = BLOCK_TOKENS
    policy: Annotated[str, AfterValidator(_policy)] = "lru"


class HbmConfig(TierConfig):
    capacity: Size | None = None  # None: 4% of each card, which an engine with default settings leaves free.
    ttl: Seconds = 300.0
    granularity: Granularity = SPAN_TOKENS


def _default_dram() -> int:
    size = min(host.memory_limit() // 4, host.memory_available() // 2)
    return size - size % (GIB if size > GIB else 1 << 20)


def _default_disk(settings: dict[str, Any]) -> int:
    # A power of two, so that small changes in free space do not change it from one start to the next.
    size = min(512 * GIB, host.disk_room(settings.get("path", Path())) // 2)
    return 1 << (size.bit_length() - 1) if size >= MIN_DISK_BYTES else 0


class DramConfig(TierConfig):
    capacity: Annotated[Size, AfterValidator(_dram_capacity)] = Field(default_factory=_default_dram)
    ttl: Seconds = 3600.0


class DiskConfig(TierConfig):
    path: Annotated[Path, PlainValidator(_path)] = Field(
        default_factory=lambda: platformdirs.user_cache_path("tierstore")
    )
    capacity: Annotated[Size, AfterValidator(_disk_capacity)] = Field(default_factory=_default_disk)
    ttl: Seconds = 24 * 3600.0


_SECTIONS: dict[str, type[_Section]] = {
    "server": ServerConfig,
    "hbm": HbmConfig,
    "dram": DramConfig,
    "disk": DiskConfig,
}


class Config(_Section):
    server: ServerConfig
    hbm: HbmConfig
    dram: DramConfig
    disk: DiskConfig


def load_config(source: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> Config:
    """Read settings from a TOML file, or a mapping of the same shape. What is left out gets its default."""
    if source is None or isinstance(source, Mapping):
        return _validate(source or {}, "config", Path())
    path = Path(source).expanduser()
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f'{path} is not valid TOML: {error}; text values need plain quotes, as in "1h"') from None
    return _validate(settings, str(path), path.parent)


def _validate(settings: Mapping[str, Any], origin: str, directory: Path) -> Config:
    try:
        return Config.model_validate({name: {} for name in _SECTIONS} | dict(settings), context=directory)
    except ValidationError as failure:
        error = failure.errors()[0]
    place = [str(part) for part in error["loc"]]
    if error["type"] == "model_type":
        reason = f"must be a section, written [{place[0]}]"
    elif error["type"] != "extra_forbidden":
        reason = error["msg"].removeprefix("Value error, ")
    elif len(place) > 1:
        reason = f"unknown key: {_suggest(place[1], list(_SECTIONS[place[0]].model_fields))}"
    elif isinstance(error["input"], Mapping):
        reason = f"unknown section: {_suggest(place[0], list(_SECTIONS))}"
    else:
        reason = f"a key must come under one of [{'], ['.join(_SECTIONS)}]"
    raise ValueError(f"{origin}: {'.'.join(place)}: {reason}")
