"""The store and its client in one process."""

import atexit
import os
import socket
from collections.abc import Mapping
from typing import Any

from tierstore.client.client import Client, check_timeout
from tierstore.client.connection import Connection
from tierstore.client.shared import SharedMemory
from tierstore.config import load_config
from tierstore.errors import Unavailable
from tierstore.server.store import Store


def embedded(config: str | os.PathLike[str] | Mapping[str, Any] | None = None, *, timeout: float = 5) -> Client:
    """Run a store inside this process, from a TOML file or a mapping of the same shape. It listens nowhere.

    Closing the client, or leaving the program, flushes the store and ends it.
    """
    check_timeout(timeout)
    return client_of(Store(load_config(config), read_config=lambda: load_config(config)), timeout)


def client_of(store: Store, timeout: float) -> Client:
    process, running = os.getpid(), [store]  # Emptied on close, so that a closed client keeps no memory

    def dial() -> socket.socket:
        if os.getpid() != process or not running:  # A forked child has a copy of the books, but the same arena.
            raise Unavailable("an embedded store serves only the process that made it: use `tierstore serve`")
        ours, theirs = socket.socketpair()
        running[0].arena_server.adopt(theirs)
        return ours

    def close() -> None:
        atexit.unregister(close)
        if os.getpid() == process and running:
            running.pop().close()

    atexit.register(close)
    connection = Connection("embedded", lambda: SharedMemory(dial, timeout, same_process=True), timeout)
    connection.require(lambda link: link)
    return Client(connection, close)
