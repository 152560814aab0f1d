"""Requests as times and block ids, and the files that hold them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TextIO

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from tierstore.keys import MAX_BLOCK_BYTES, MAX_BLOCKS

MAX_LINE = 64 << 20
MAX_CONVERSATION_BYTES = 1 << 30
MAX_SECONDS = 1e9  # From the first request to the last

_Time = Annotated[float, Field(allow_inf_nan=False)]
_Tokens = Annotated[int, Field(ge=0, lt=1 << 40)]
_Size = Annotated[int, Field(gt=0, le=MAX_BLOCK_BYTES)]
_Ids = Annotated[list[int], Field(max_length=MAX_BLOCKS)]


class _Line(BaseModel):
    timestamp: _Time  # Milliseconds
    input_length: _Tokens
    hash_ids: _Ids
    block_size: _Size | None = None
    block_bytes: _Size | None = None


class _Turn(BaseModel):
    t: _Time
    model: str = ""
    tokens: _Tokens = Field(alias="in")
    hash_ids: _Ids


class _Conversation(BaseModel):
    requests: list[Any]
    t: _Time = 0
    block_size: _Size = 64
    hash_id_scope: str = "local"


@dataclass(frozen=True)
class Request:
    seconds: float
    tokens: int
    blocks: NDArray[np.uint64]  # For each whole block, a number that stands for the prefix up to its end
    block_tokens: int
    block_bytes: int  # 0 if the file does not say

    @classmethod
    def of(
        cls, seconds: float, tokens: int, ids: list[int], block_tokens: int, block_bytes: int, scope: int = 0
    ) -> "Request":
        """Chain the ids, so that a block is the same only after the same blocks, and in the same scope."""
        if len(ids) > -(-tokens // block_tokens):
            raise ValueError(
                f"{len(ids):,} hash_ids are too many for {tokens:,} tokens in blocks of {block_tokens}: "
                "give --block-size"
            )
        count = min(len(ids), tokens // block_tokens)
        mixed = np.fromiter(map(hash, ids), np.int64, count).view(np.uint64)
        for salt in (np.uint64(hash((scope, block_tokens)) % 2**64), np.arange(count, dtype=np.uint64)):
            mixed = (mixed + salt) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(32)
        return cls(seconds, tokens, np.cumsum(mixed), block_tokens, block_bytes)


class Trace:
    """Requests in order of time, from 0, each with its size."""

    def __init__(self, requests: Iterable[Request], token_bytes: int | None = None) -> None:
        """`token_bytes` replaces the sizes that the requests came with."""
        ordered = sorted(requests, key=lambda request: request.seconds)
        if not any(request.tokens for request in ordered):
            raise ValueError("the trace has no requests")
        if ordered[-1].seconds - ordered[0].seconds > MAX_SECONDS:
            raise ValueError("the trace's times span over 30 years: a timestamp is in milliseconds, and t in seconds")
        self.requests = []
        for request in ordered:
            size = token_bytes * request.block_tokens if token_bytes else request.block_bytes
            if not size:
                raise ValueError("the trace does not say how large its KV is: give --model or --bytes-per-token")
            if size > MAX_BLOCK_BYTES:
                raise ValueError(f"a block of {request.block_tokens:,} tokens would be past the limit of 1 GiB")
            self.requests.append(replace(request, seconds=request.seconds - ordered[0].seconds, block_bytes=size))
        self.seconds = self.requests[-1].seconds
        self.tokens = sum(request.tokens for request in ordered)


def read(paths: Sequence[Path], block_tokens: int = 512) -> Iterator[Request]:
    """Read JSONL files, conversations (.json), and folders of either. `block_tokens` is for lines that give none."""
    files = [file for path in paths for file in (sorted(path.glob("*.json*")) if path.is_dir() else [path])]
    for number, path in enumerate(files, 1):
        try:
            with path.open(encoding="utf-8-sig") as file:
                if path.suffix.lower() == ".json" and (conversation := _conversation(file)):
                    scope = 0 if conversation.hash_id_scope == "global" else number
                    yield from _turns(conversation.requests, conversation.block_size, scope)
                else:
                    yield from _lines(file, block_tokens)
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text: unpack it, or save it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}: {_reason(error)}") from None


def _lines(file: TextIO, block_tokens: int) -> Iterator[Request]:
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        try:
            if len(text) == MAX_LINE:
                raise ValueError("it is past the limit of 64 MiB")
            if text := text.strip().removeprefix("\ufeff"):  # Files that are joined keep their BOMs.
                line = _Line.model_validate_json(text)
                size = line.block_size or block_tokens
                yield Request.of(line.timestamp / 1000, line.input_length, line.hash_ids, size, line.block_bytes or 0)
        except ValueError as error:
            raise ValueError(f"line {number}: {_reason(error)}") from None


def _conversation(file: TextIO) -> _Conversation | None:
    """None if the file begins with anything else, and so may be JSONL."""
    text = file.read(MAX_CONVERSATION_BYTES)
    if len(text) == MAX_CONVERSATION_BYTES:
        raise ValueError("it is past the limit of 1 GiB for a .json file")
    first = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[0] if text.strip() else None
    if isinstance(first, dict) and "requests" in first:
        return _Conversation.model_validate_json(text)
    file.seek(0)
    return None


def _turns(entries: list[Any], block_tokens: int, scope: int) -> Iterator[Request]:
    for number, entry in enumerate(entries, 1):
        try:
            if isinstance(entry, dict) and "requests" in entry:  # A sub-agent
                agent = _Conversation.model_validate(entry)
                own = list(_turns(agent.requests, block_tokens, scope))
                shift = agent.t if any(request.seconds < agent.t for request in own) else 0  # Timed from its start
                yield from (replace(request, seconds=request.seconds + shift) for request in own)
            else:
                turn = _Turn.model_validate(entry)
                model = hash((scope, *turn.model.encode(errors="replace")))
                yield Request.of(turn.t, turn.tokens, turn.hash_ids, block_tokens, 0, model)
        except ValueError as error:
            raise ValueError(f"request {number}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    reason = first["msg"].replace(" at line 1 column", " at column")
    return ": ".join([*map(str, first["loc"][:1]), reason[0].lower() + reason[1:]])


def line_of(recorded: dict[str, Any]) -> str:
    """A request from `Client.record`, in Mooncake's format with the block's size added."""
    line = {
        "timestamp": round(recorded["seconds"] * 1000, 3),
        "input_length": recorded["prompt_tokens"],
        "block_size": recorded["block_tokens"],
        "block_bytes": recorded["block_bytes"],
        "hash_ids": recorded["ids"],
    }
    return json.dumps(line, separators=(",", ":")) + "\n"
