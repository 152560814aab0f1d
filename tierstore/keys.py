"""Namespaces, and the rolling hashes that name a prompt's blocks within one."""

import array
import hashlib
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 64
SPAN_TOKENS = 1024
KEY_BYTES = 32
LOCAL_TIERS = ("hbm", "dram", "disk")
TIERS = (*LOCAL_TIERS, "shared")

MAX_BLOCKS = 1 << 20
MAX_BLOCK_BYTES = 1 << 30
MAX_BLOCK_TOKENS = 1 << 20
MAX_NAME_BYTES = 4096
MAX_TOKEN_ID = (1 << 32) - 1

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "float8_e4m3fn": 1, "float8_e5m2": 1, "uint8": 1}

Tokens: TypeAlias = Sequence[int] | Any  # or any array or tensor of integers


@dataclass(frozen=True, kw_only=True)
class Namespace:
    """Everything but the tokens that decides what a block's bytes are."""

    model: str
    revision: str = ""
    adapter: str = ""
    tenant: str = ""
    dtype: str
    layout: str = ""
    block_bytes: int
    block_tokens: int = BLOCK_TOKENS
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                if not isinstance(value, int) or not 0 <= value < 1 << 32:
                    raise ValueError(f"{field.name} must be an integer from 0 to {MAX_TOKEN_ID}, not {value!r}")
            elif not isinstance(value, str):
                raise ValueError(f"{field.name} must be a string, not {type(value).__name__}")
            elif len(value.encode()) > MAX_NAME_BYTES:
                raise ValueError(f"{field.name} is longer than the limit of {MAX_NAME_BYTES} bytes")
        if not self.model:
            raise ValueError("model must not be empty")
        if self.dtype not in ITEM_BYTES:
            raise ValueError(f"dtype {self.dtype!r:.40} is not one of {', '.join(ITEM_BYTES)}")
        if not 0 < self.block_bytes <= MAX_BLOCK_BYTES or self.block_bytes % ITEM_BYTES[self.dtype]:
            raise ValueError(f"a block must be whole {self.dtype} values, at most 1 GiB, not {self.block_bytes} bytes")
        if not 0 < self.block_tokens <= MAX_BLOCK_TOKENS:
            raise ValueError(f"block_tokens must be from 1 to {MAX_BLOCK_TOKENS:,}")
        if self.rank >= self.ranks:
            raise ValueError(f"rank {self.rank} must be below ranks, which is {self.ranks}")

    @cached_property
    def id(self) -> bytes:
        """SHA-256 of the fields, each tagged and length-prefixed so that no two namespaces encode alike."""
        digest = hashlib.sha256(b"tierstore namespace 1")
        for field in fields(self):
            for part in (field.name.encode(), str(getattr(self, field.name)).encode()):
                digest.update(struct.pack("<I", len(part)) + part)
        return digest.digest()


def model_id(model: str) -> bytes:
    """Stands for every namespace of a model, and is the id of none."""
    return hashlib.sha256(b"tierstore model 1" + model.encode()).digest()


def token_ids(tokens: Any) -> NDArray[np.uint32]:
    """Check one prompt's tokens, and return them as a contiguous array."""
    from tierstore import hashing  # It brings in numba, which the light commands do without.

    if isinstance(tokens, list) and (ids := hashing.list_as_array(tokens)) is not None:
        return ids
    if isinstance(tokens, list | tuple | range):
        try:
            return np.frombuffer(array.array("I", tokens), np.uint32)
        except (TypeError, OverflowError):
            raise ValueError(_first_bad_token(tokens)) from None
    if not hasattr(tokens, "dtype"):
        raise ValueError(f"tokens must be a list, array or tensor of integers, not {type(tokens).__name__}")
    if "int" not in getattr(tokens.dtype, "name", str(tokens.dtype)) and 0 not in tokens.shape:
        raise ValueError(f"tokens must be integers, not {tokens.dtype}")
    ids = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
    if ids.ndim != 1:
        raise ValueError(f"tokens must be one prompt, with one dimension, not of shape {list(ids.shape)}")
    if len(ids) and (ids.min() < 0 or ids.max() > MAX_TOKEN_ID):
        raise ValueError(_first_bad_token(ids.tolist()))
    return np.ascontiguousarray(ids, np.uint32)


def _first_bad_token(tokens: Sequence[Any]) -> str:
    def good(token: Any) -> bool:
        try:
            return 0 <= operator.index(token) <= MAX_TOKEN_ID
        except TypeError:
            return False

    position = next(i for i, token in enumerate(tokens) if not good(token))
    return f"token {position} is {tokens[position]!r:.40}: token ids are integers from 0 to {MAX_TOKEN_ID}"


def block_keys(namespace: Namespace, tokens: Tokens) -> bytes:
    """The key of each whole block, end to end. A key hashes the namespace and every token up to the block's end.

    The key of a span of 1,024 tokens is that of its last block.
    """
    from tierstore import hashing

    ids = token_ids(tokens)
    check_block_count(len(ids) // namespace.block_tokens)
    return hashing.rolling_sha256(namespace.id, ids, namespace.block_tokens)


def check_block_count(count: int) -> None:
    if count > MAX_BLOCKS:
        raise ValueError(f"a prompt of {count:,} blocks is past the limit of {MAX_BLOCKS:,}")


def count_keys(keys: bytes, start: int = 0) -> int:
    """Check a prompt's keys and a call's first block, and return the number of blocks."""
    if not isinstance(keys, bytes) or len(keys) % KEY_BYTES:
        raise ValueError(f"keys must be bytes, {KEY_BYTES} for each block")
    count = len(keys) // KEY_BYTES
    check_block_count(count)
    if not 0 <= start <= count:
        raise ValueError(f"start is block {start}, but the prompt has {count}")
    return count


def key_array(keys: bytes) -> NDArray[np.uint64]:
    """Keys as [blocks, 4] words. A key covers its whole prefix, so one prompt cannot have the same key twice."""
    words = np.frombuffer(keys, np.uint64).reshape(-1, KEY_BYTES // 8).copy()
    heads = np.sort(words[:, 0])
    if (heads[1:] == heads[:-1]).any() and len(np.unique(words, axis=0)) < len(words):
        raise ValueError("a key occurs twice in one prompt: each must stand for the whole prefix up to its block")
    return words
