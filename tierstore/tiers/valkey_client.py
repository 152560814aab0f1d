"""Opens the official client, with a parser that receives a large value straight into its own memory.

The client's own parsers copy each value twice more, under the GIL, which costs half as much again as decoding it.
"""

import threading
from functools import partial
from typing import Any

import numpy as np
import valkey
from valkey._parsers.resp2 import _RESP2Parser
from valkey._parsers.socket import SocketBuffer
from valkey.cluster import ClusterParser

_LARGE_BYTES = 1 << 16
_REUSED_BYTES = 24 << 20


class _Memory(threading.local):
    """A thread's large values, in memory that is used again: fresh pages cost as much as receiving into them."""

    def __init__(self) -> None:
        self._bytes, self._used = np.empty(_REUSED_BYTES, np.uint8), 0

    def take(self, size: int) -> memoryview:
        start, self._used = self._used, self._used + size
        return (self._bytes[start : self._used] if self._used <= _REUSED_BYTES else np.empty(size, np.uint8)).data

    def reuse(self) -> None:
        """The values that this thread has received are no longer needed."""
        self._used = 0


memory = _Memory()


class _Buffer(SocketBuffer):
    def read(self, length: int) -> Any:
        if length < _LARGE_BYTES:
            return super().read(length)
        value = memory.take(length + len(b"\r\n"))
        rest = value[self._buffer.readinto(value) :]
        while rest:
            if not (count := self._sock.recv_into(rest)):
                raise valkey.ConnectionError("Valkey closed the connection")
            rest = rest[count:]
        return value[:length]


class _Parser(_RESP2Parser):
    EXCEPTION_CLASSES = ClusterParser.EXCEPTION_CLASSES

    def on_connect(self, connection: Any) -> None:
        super().on_connect(connection)
        self._buffer = _Buffer(connection._sock, self.socket_read_size, connection.socket_timeout)


def _use_parser(connection: Any, *, greet: bool) -> None:
    if greet:
        connection.on_connect()
    connection.set_parser(_Parser)
    connection._parser.on_connect(connection)


def open_client(url: str, timeout: float) -> Any:
    """For one server or a cluster, whichever is there."""
    options = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    tls: dict[str, Any] = {"ssl_check_hostname": True} if url.startswith("valkeys:") else {}
    single: Any = valkey.Valkey.from_url(url, valkey_connect_func=partial(_use_parser, greet=True), **options, **tls)
    if not single.info("cluster")["cluster_enabled"]:
        return single
    single.close()
    return valkey.ValkeyCluster.from_url(
        url,
        valkey_connect_func=partial(_use_parser, greet=False),
        connection_pool_class=partial(valkey.ConnectionPool, **tls),  # The cluster client would drop that option.
        cluster_error_retry_attempts=1,
        **options,
    )
