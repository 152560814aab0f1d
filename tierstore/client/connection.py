"""Chooses a transport, and replaces it when its daemon goes."""

import logging
import os
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tierstore.client.endpoint import Endpoint
from tierstore.client.shared import SharedMemory
from tierstore.client.transport import Transport
from tierstore.copy.cuda import CudaError
from tierstore.errors import Unavailable

log = logging.getLogger("tierstore")

Reply = TypeVar("Reply")


def open_transport(endpoint: Endpoint, timeout: float, wanted: str, gpu_share: float) -> Transport:
    """Shared memory if the daemon will share it with this process, and streams otherwise."""
    address, token = endpoint.address, endpoint.token
    if address.path and not os.path.exists(address.path):
        raise Unavailable("no daemon is there: start one with `tierstore serve`")
    if address.path and wanted != "stream":
        try:
            return SharedMemory(lambda: _dial(address.arena_socket, timeout), timeout, token, gpu_share=gpu_share)
        except OSError as error:
            if isinstance(error, ConnectionRefusedError):
                raise Unavailable("its daemon has gone: start one with `tierstore serve`") from None
            if wanted == "shm" or isinstance(error, TimeoutError):
                raise

    from tierstore.client.streams import Streams  # Local clients do without gRPC, which does not survive a fork.

    streams = Streams(endpoint, timeout)
    if not address.path and wanted != "stream" and streams.hello.arena_socket:
        with suppress(OSError):
            path = Path(streams.hello.arena_socket)
            shared = SharedMemory(lambda: _dial(path, timeout), timeout, gpu_share=gpu_share)
            if shared.hello.boot_id == streams.hello.boot_id:
                return shared
            shared.close()  # Another host's daemon uses the same path as one here.
    if wanted == "shm":
        raise Unavailable("shared memory needs the daemon's own host, a user that it trusts, and no tenant's token")
    return streams


def _dial(path: Path, timeout: float) -> socket.socket:
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.settimeout(timeout)
        peer.connect(str(path))
    except BaseException:
        peer.close()
        raise
    return peer


class Connection:
    """`_opening` lets one thread at a time reconnect, and `_counting` guards the counts."""

    def __init__(self, name: str, open_transport: Callable[[], Transport], timeout: float) -> None:
        self.name, self._open = name, open_transport
        self.wait_seconds = 0.7 * timeout  # So that the daemon ends a slow call before the client gives up on it
        self.failures, self._cuda_error = 0, ""
        self.failing = self.closed = False
        self._reset()
        _connections.add(self)

    def _reset(self) -> None:
        self._transport: Transport | None = None
        self._opening, self._counting = threading.Lock(), threading.Lock()
        self._attempts, self._last_error = 0, ""

    @property
    def current(self) -> Transport | None:
        transport = self._transport
        return transport if transport and transport.alive else None

    def _connected(self) -> Transport:
        if self.closed:
            raise ValueError("the client is closed")
        if transport := self.current:
            return transport
        attempts = self._attempts
        with self._opening:
            if transport := self.current:
                return transport
            if attempts != self._attempts:  # This thread has already waited for an attempt that failed.
                raise Unavailable(self._last_error)
            try:
                self._transport = self._open()
            except OSError as error:
                self._last_error = str(error)
                raise
            finally:
                self._attempts += 1
            return self._transport

    def require(self, action: Callable[[Transport], Reply]) -> Reply:
        """For calls that must not fail silently."""
        try:
            reply = action(self._connected())
        except OSError as error:
            raise Unavailable(f"tierstore at {self.name}: {error}") from None
        if self.failing:
            self.failing = False
            log.warning("tierstore at %s is back", self.name)
        return reply

    def attempt(self, action: Callable[[Transport], Reply]) -> Reply | None:
        """For data calls: a failure is counted, logged once for each outage, and returned as None."""
        try:
            return self.require(action)
        except CudaError as error:  # Calls that copy nothing go on working, so this is no outage.
            with self._counting:
                self.failures += 1
                first, self._cuda_error = str(error) != self._cuda_error, str(error)
            if first:
                log.warning("%s; copies miss while that lasts", error)
            return None
        except Unavailable as error:
            with self._counting:
                self.failures += 1
                first, self.failing = not self.failing, True
            if first:
                log.warning("%s; calls miss until it is back", error)
            return None

    def close(self) -> None:
        self.closed = True
        with self._opening:
            if self._transport:
                self._transport.close()
            self._transport = None


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


def _reconnect_after_fork() -> None:
    for connection in list(_connections):
        connection._reset()


os.register_at_fork(after_in_child=_reconnect_after_fork)
