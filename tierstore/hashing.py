"""The two loops of a lookup that grow with the prompt: reading a list of tokens, and hashing it.

Python's own ways spend most of their time around each token and each digest. These call the same C functions directly.
"""

import ctypes
import hashlib
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierstore.native import address_of, call, compiled_brief, memcpy

_DIGEST_BYTES = 32
_CONTEXT_BYTES = 128  # OpenSSL's SHA256_CTX has 112
_API = ctypes.pythonapi
_LIST_CALLS = tuple(map(address_of, (_API.PyList_GetItem, _API.PyLong_AsUnsignedLong, _API.PyErr_Clear)))


def list_as_array(values: list[Any]) -> NDArray[np.uint32] | None:
    """None unless each value is an int that fits."""
    words = np.empty(len(values), np.uint32)
    return words if _read_list(_LIST_CALLS, id(values), words) else None


@compiled_brief
def _read_list(calls: Any, values: int, words: Any) -> bool:
    """It needs the GIL. Both calls check their arguments and run no Python code, so the list cannot change."""
    item, integer, clear_error = calls
    for i in range(len(words)):
        value = call(integer, call(item, values, i, 0), 0, 0)
        if not 0 <= value < 1 << 32:
            call(clear_error, 0, 0, 0)
            return False
        words[i] = value
    return True


def _openssl() -> tuple[int, ...] | None:
    """The SHA-256 behind hashlib. A Python with OpenSSL linked in, such as uv's, may not export it."""
    with suppress(ImportError, AttributeError, OSError):
        library = ctypes.CDLL(__import__("_hashlib").__file__)
        return tuple(map(address_of, (library.SHA256_Init, library.SHA256_Update, library.SHA256_Final)))
    return None


_SHA256_CALLS = _openssl()


def rolling_sha256(seed: bytes, words: NDArray[np.uint32], step: int) -> bytes:
    """The digests, end to end, of the seed and the first `step` words, the first `2 * step`, and so on."""
    parts = np.ascontiguousarray(words[: len(words) // step * step], "<u4").reshape(-1, step)
    if not _SHA256_CALLS:
        rolling = hashlib.sha256(seed)
        return b"".join(rolling.update(part) or rolling.digest() for part in parts)  # type: ignore[func-returns-value]
    digests, contexts = np.empty(len(parts) * _DIGEST_BYTES, np.uint8), np.empty(2 * _CONTEXT_BYTES, np.uint8)
    start = np.frombuffer(seed, np.uint8)
    _roll(_SHA256_CALLS, contexts, start, parts.ctypes.data, 4 * step, digests)
    return digests.tobytes()


@compiled_brief
def _roll(calls: Any, contexts: Any, seed: Any, data: int, step: int, digests: Any) -> None:
    (begin, update, end), rolling, spare = calls, contexts.ctypes.data, contexts.ctypes.data + _CONTEXT_BYTES
    call(begin, rolling, 0, 0)
    call(update, rolling, seed.ctypes.data, len(seed))
    for i in range(len(digests) // _DIGEST_BYTES):
        call(update, rolling, data + i * step, step)
        memcpy(spare, rolling, _CONTEXT_BYTES)
        call(end, digests.ctypes.data + i * _DIGEST_BYTES, spare, 0)


@cache
def warm() -> None:
    """Load the compiled loops, which would otherwise happen in the first request."""
    list_as_array([0])
    rolling_sha256(b"", np.zeros(1, np.uint32), 1)
