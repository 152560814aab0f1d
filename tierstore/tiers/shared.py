"""The shared tier's store: one Valkey, or a Valkey Cluster. docs/shared-tier.md describes its keys."""

import logging
import struct
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tierstore.tiers import record
from tierstore.tiers.codec import Bytes

log = logging.getLogger("tierstore")

Command: TypeAlias = tuple[Any, ...]

MAX_BLOCK_BYTES = 256 << 20  # Valkey refuses values past 512 MiB
_REST_SECONDS = 1.0  # After a failure, so that one call waits for a sick cluster and not every one
_TERMS = struct.Struct("<qf")  # The block's first store, in microseconds, and the ttl that a request gave it, or 0


class SharedError(Exception):
    """Valkey failed a command, or is being left alone after that."""


@dataclass(frozen=True)
class Place:
    """Where a block is kept. A namespace has a new generation after each clear."""

    generation: bytes
    key: bytes

    @property
    def name(self) -> str:
        return f"tierstore:1:{self.generation[:16].hex()}:{self.key.hex()}"

    def pack(self, block: Bytes, item_bytes: int, born: int, ttl: float) -> memoryview:
        out = np.empty(_TERMS.size + record.bound(len(block)), np.uint8)
        _TERMS.pack_into(out.data, 0, born, ttl)
        length = len(record.pack(self._identity(out), block, item_bytes, out[_TERMS.size :]))
        return out[: _TERMS.size + length].data

    def unpack(self, value: bytes, block: Bytes) -> tuple[int, float]:
        """Fill a block and return its first store and its ttl, or raise ValueError."""
        data = np.frombuffer(value, np.uint8)
        record.unpack(self._identity(data), data[_TERMS.size :], block)
        return _TERMS.unpack_from(value)

    def _identity(self, value: Bytes) -> record.Identity:
        return record.Identity(self.generation + value[: _TERMS.size].tobytes(), 0, self.key)


class Valkey:
    """Thread-safe. `_connecting` lets one thread at a time find out what is behind the URL."""

    def __init__(self, url: str, timeout: float) -> None:
        try:
            from valkey.exceptions import OutOfMemoryError

            from tierstore.tiers.valkey_client import memory, open_client
        except ImportError:
            raise ValueError("shared.url needs the Valkey client: pip install 'tierstore[valkey]'") from None
        self._connect, self._full = partial(open_client, url, timeout), OutOfMemoryError
        self._memory = memory
        self._client: Any = None
        self._connecting = threading.Lock()
        self._rest_until, self._failing = 0.0, False
        self.errors = 0

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rest_until

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """Send commands together, each to its key's shard. One that Valkey refuses gives an exception as its reply.

        A large reply is good only until the same thread's next call.
        """
        self._memory.reuse()
        if self.resting:
            raise SharedError("it failed a moment ago")
        try:
            pipeline = self._connected().pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            replies = pipeline.execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, Exception) and not isinstance(reply, self._full):
                    raise reply
        except Exception as error:  # The cluster client lets errors of many kinds out.
            self.failed(str(error) or type(error).__name__)
            raise SharedError(str(error)) from None
        if self._failing and time.monotonic() > self._rest_until + 10 * _REST_SECONDS:
            self._failing = False
            log.warning("the shared tier is back")
        return list(replies)

    def failed(self, reason: str) -> None:
        self.errors += 1
        self._rest_until = time.monotonic() + _REST_SECONDS
        if not self._failing:
            self._failing = True
            log.warning("the shared tier misses until Valkey answers: %s", reason)

    def _connected(self) -> Any:
        with self._connecting:
            if self._client is None:
                self._client = self._connect()
            return self._client

    def close(self) -> None:
        self._rest_until = float("inf")
        if self._client:
            self._client.close()
