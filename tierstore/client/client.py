"""The client: a connection to one daemon, and the caches in it."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tierstore.address import Address, check_token, default_address
from tierstore.client.blocks import Blocks, Hit
from tierstore.client.connection import Connection, open_transport
from tierstore.client.transport import Transport
from tierstore.errors import Unavailable
from tierstore.keys import Namespace
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import as_dict

if TYPE_CHECKING:
    from tierstore.client.cache import Cache
    from tierstore.layout import Layout


@dataclass(frozen=True)
class Flushed:
    dropped: int  # Tokens that did not reach the disk, since this client's last flush or else the daemon's start


class Client:
    """Thread-safe. It reconnects by itself after the daemon restarts, and in a forked child."""

    def __init__(self, connection: Connection, on_close: Callable[[], None] = lambda: None) -> None:
        self._connection, self._on_close = connection, on_close
        self._flushed = pb.FlushReply()

    def cache(
        self,
        model: str,
        layout: "Layout",
        *,
        tenant: str | None = None,
        revision: str | None = None,
        adapter: str | None = None,
    ) -> "Cache":
        """The KV of one model. Caches that differ in any argument share nothing."""
        from tierstore.client.cache import Cache  # These two bring in torch.
        from tierstore.layout import Layout

        if not isinstance(layout, Layout):
            raise ValueError(f"layout must be a tierstore.Layout, not {type(layout).__name__}")
        given = {"tenant": tenant, "revision": revision, "adapter": adapter}
        names: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        namespace = Namespace(
            model=model, dtype=layout.dtype_name, layout=layout.name, block_bytes=layout.block_bytes, **names
        )
        return Cache(self.blocks(namespace), layout)

    def blocks(self, namespace: Namespace) -> Blocks:
        """The lower level, for a caller with its own keys and memory layout."""
        return Blocks(self._connection, namespace)

    def clear(self, model: str) -> Hit:
        """Remove every cache of a model, whatever its tenant, revision or adapter, durably, or raise Unavailable."""
        if not isinstance(model, str):
            raise ValueError(f"model must be a string, not {type(model).__name__}")
        return Hit(self._connection.require(lambda link: link.call("clear_model", pb.Model(name=model))).tokens)

    def flush(self) -> Flushed:
        """Return when all that is held is on disk, or raise Unavailable."""

        def wait(link: Transport) -> pb.FlushReply:
            request = pb.FlushRequest(wait_seconds=self._connection.wait_seconds)
            first = reply = link.call("flush", request)
            while not reply.done:
                request.ticket = reply.ticket
                try:
                    reply = link.call("flush", request)
                except ValueError:  # It does not know the ticket.
                    reply = pb.FlushReply()
                if reply.boot_id != first.boot_id:
                    raise Unavailable("the daemon restarted during the flush")
            return reply

        reply = self._connection.require(wait)
        last, self._flushed = self._flushed, reply
        return Flushed(max(0, reply.dropped_tokens - last.dropped_tokens * (last.boot_id == reply.boot_id)))

    def stats(self) -> dict[str, Any]:
        """The fields of StatsReply in tierstore.proto, or raise Unavailable."""
        return as_dict(self._connection.require(lambda link: link.call("stats", pb.StatsRequest())))

    @property
    def transport(self) -> str | None:
        """How bytes travel: "shm" or "stream". None while the daemon is away."""
        link = self._connection.current
        return link.name if link and not self._connection.failing else None

    @property
    def failures(self) -> int:
        """Data calls that returned zero tokens because the daemon or the GPU failed them."""
        return self._connection.failures

    def close(self) -> None:
        self._connection.close()
        self._on_close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a number of seconds above zero, not {timeout!r}")
    return min(timeout, 1e6)


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    timeout: float = 5,
    transport: Literal["auto", "shm", "stream"] = "auto",
    required: bool = True,
) -> Client:
    """Connect to a daemon at "unix:PATH" or "HOST:PORT", or raise Unavailable.

    `address` and `token` default to $TIERSTORE_ADDRESS and $TIERSTORE_TOKEN, and then to the user's own daemon.
    `timeout` is the longest wait for any one step of a call. With `required=False`, a daemon that is not there yet is
    like one that has gone away: calls miss until it comes.
    """
    place = default_address() if address is None else Address.parse(address)
    timeout = check_timeout(timeout)
    if transport not in ("auto", "shm", "stream"):
        raise ValueError(f'transport must be "auto", "shm" or "stream", not {transport!r}')
    if token := token or os.environ.get("TIERSTORE_TOKEN"):
        token = check_token(token.strip() if isinstance(token, str) else token)
    connection = Connection(str(place), lambda: open_transport(place, token, timeout, transport), timeout)
    (connection.require if required else connection.attempt)(lambda link: link)
    return Client(connection)
