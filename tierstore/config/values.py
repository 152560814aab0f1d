"""The kinds of value that settings have."""

import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)

from tierstore.address import Address, check_token
from tierstore.core.policies import POLICIES
from tierstore.keys import BLOCK_TOKENS
from tierstore.times import parse_seconds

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


def suggest(word: object, choices: Iterable[str]) -> str:
    return f'did you mean "{difflib.get_close_matches(str(word)[:100].lower(), list(choices), 1, 0)[0]}"?'


def _policy(name: str) -> str:
    if name not in POLICIES:
        raise ValueError(f"{name!r} is not one of {', '.join(POLICIES)}: {suggest(name, POLICIES)}")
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


@dataclass(frozen=True)
class Url:
    """Shown without its password."""

    whole: str = field(repr=False)

    @classmethod
    def parse(cls, value: object) -> "Url":
        if not isinstance(value, str) or not re.fullmatch(r"valkeys?://(.*@)?[^\s/@:][^\s/@]*(/\d*)?(\?\S*)?", value):
            raise ValueError('write "valkey://HOST:PORT", or "valkeys://USER:PASSWORD@HOST:PORT" for TLS and a login')
        return cls(value)

    def __str__(self) -> str:
        return re.sub(r"//.*@", "//", self.whole).partition("?")[0]


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("this needs a number")
    return value


Size = Annotated[int, BeforeValidator(parse_size)]
DramSize = Annotated[Size, AfterValidator(_dram_capacity)]
DiskSize = Annotated[Size, AfterValidator(_disk_capacity)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]
Count = Annotated[int, Field(ge=0, lt=1 << 32), BeforeValidator(_not_a_truth_value)]
Ids = Annotated[list[Count], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Granularity = Annotated[int, AfterValidator(_granularity)]
Policy = Annotated[str, AfterValidator(_policy)]
Text = Annotated[str, BeforeValidator(str)]  # TOML reads an unquoted date as a date.
Token = Annotated[str | None, PlainValidator(check_token)]
Addresses = Annotated[list[Address], PlainValidator(_addresses)]
TcpAddress = Annotated[Address | None, PlainValidator(_tcp_address)]
ValkeyUrl = Annotated[Url | None, PlainValidator(Url.parse)]
GivenPath = Annotated[Path, PlainValidator(_path)]
OptionalPath = Annotated[Path | None, PlainValidator(_path)]
