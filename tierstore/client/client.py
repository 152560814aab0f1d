"""The client: a connection to one daemon, and the caches in it."""

import json
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from google.protobuf.message import Message

from tierstore.client.blocks import Blocks
from tierstore.client.connection import Connection, open_transport
from tierstore.client.endpoint import Endpoint, File
from tierstore.client.results import Flushed, Hit, NamedCache, named_caches
from tierstore.client.transport import Transport
from tierstore.control import Time
from tierstore.errors import Unavailable
from tierstore.keys import Namespace
from tierstore.times import parse_seconds
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import as_dict

if TYPE_CHECKING:
    from tierstore.client.cache import Cache
    from tierstore.layout import Layout

_RECORD_POLL_SECONDS = 0.25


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
        given = {"tenant": self.tenant if tenant is None else tenant, "revision": revision, "adapter": adapter}
        names: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        namespace = Namespace(
            model=model, dtype=layout.dtype_name, layout=layout.name, block_bytes=layout.block_bytes, **names
        )
        return Cache(self.blocks(namespace), layout)

    def blocks(self, namespace: Namespace) -> Blocks:
        """The lower level, for a caller with its own keys and memory layout."""
        return Blocks(self._connection, namespace)

    def clear(self, model: str | None = None, *, tenant: str | None = None) -> Hit:
        """Remove every cache of a model, of a tenant, or of both, durably, or raise Unavailable."""
        return Hit(self._call("clear_selected", _selection(model, tenant)).tokens)

    def namespaces(self, model: str | None = None, *, tenant: str | None = None, limit: int = 1000) -> dict[str, Any]:
        """The fields of NamespacesReply in tierstore.proto, or raise Unavailable."""
        return as_dict(self._call("namespaces", _selection(model, tenant, limit)))

    def list_named(self, model: str | None = None, *, tenant: str | None = None) -> list[NamedCache]:
        return named_caches(self._call("list_named", _selection(model, tenant)))

    def extend_named(self, name: str, ttl: Time, *, tenant: str = "") -> NamedCache:
        """Have a named cache expire so long from now."""
        request = pb.Name(**_texts(name=name, tenant=tenant), ttl_seconds=parse_seconds(ttl))
        return named_caches(self._call("extend_named", request))[0]

    def delete_named(self, name: str, *, tenant: str = "") -> NamedCache:
        """Remove the name. Its blocks go on under their own ttl."""
        return named_caches(self._call("delete_named", pb.Name(**_texts(name=name, tenant=tenant))))[0]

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
        return as_dict(self._call("stats", pb.StatsRequest()))

    def settings(self) -> dict[str, Any]:
        """The settings in force, in the shape of the config file, without secrets."""
        return json.loads(self._call("settings", pb.SettingsRequest()).json)

    def reload(self) -> dict[str, list[str]]:
        """Have the daemon read its config again, and return the keys that `changed` and that `need_restart`."""
        reply = self._call("settings", pb.SettingsRequest(reload=True))
        return {"changed": list(reply.changed), "need_restart": list(reply.need_restart)}

    def record(self) -> Iterator[dict[str, Any]]:
        """A few times a second, the fields of a RecordReply with the requests since the last. It may have none.

        It ends only by raising Unavailable, as it does if the daemon restarts, whose ids would be unrelated.
        """
        first = reply = self._call("record", pb.RecordRequest())
        while reply.boot_id == first.boot_id:
            yield as_dict(reply)
            began, reply = time.monotonic(), self._call("record", pb.RecordRequest(cursor=reply.cursor))
            if not reply.requests:
                time.sleep(max(0, began + _RECORD_POLL_SECONDS - time.monotonic()))
        raise Unavailable("the daemon restarted during the recording")

    def _call(self, name: str, request: Message) -> Any:
        return self._connection.require(lambda link: link.call(name, request))

    @property
    def tenant(self) -> str:
        """The tenant that this client's token is bound to; empty if there is none, or while the daemon is away."""
        link = self._connection.current
        return link.hello.tenant if link else ""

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


def _texts(**fields: object) -> dict[str, Any]:
    for name, value in fields.items():
        if not isinstance(value, str | None):
            raise ValueError(f"{name} must be a string, not {type(value).__name__}")
    return fields


def _selection(model: str | None, tenant: str | None, limit: int = 0) -> pb.Selection:
    return pb.Selection(**_texts(model=model, tenant=tenant), limit=limit)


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
    gpu_share: float = 0,
    tls_ca: File = None,
    tls_cert: File = None,
    tls_key: File = None,
) -> Client:
    """Connect to a daemon at "unix:PATH" or "HOST:PORT", or raise Unavailable.

    `address` and `token` default to $TIERSTORE_ADDRESS and $TIERSTORE_TOKEN, and then to the user's own daemon.
    `timeout` is the longest wait for any one step of a call. With `required=False`, a daemon that is not there yet is
    like one that has gone away: calls miss until it comes. `gpu_share` is the part of its GPU's memory that this
    process may come to use: the daemon makes an HBM pool for it only if that fits in the rest.

    TCP beyond loopback always has TLS. `tls_ca` is the authority to trust, if not a public one, and turns TLS on for
    loopback too; `tls_cert` and `tls_key` are for mutual TLS. They default to $TIERSTORE_TLS_CA and so on.
    """
    endpoint = Endpoint.of(address, token, tls_ca, tls_cert, tls_key)
    timeout = check_timeout(timeout)
    if transport not in ("auto", "shm", "stream"):
        raise ValueError(f'transport must be "auto", "shm" or "stream", not {transport!r}')
    if not isinstance(gpu_share, int | float) or not 0 <= gpu_share <= 1:
        raise ValueError(f"gpu_share must be a number from 0 to 1, not {gpu_share!r}")
    reach = partial(open_transport, endpoint, timeout, transport, gpu_share)
    connection = Connection(str(endpoint.address), reach, timeout)
    (connection.require if required else connection.attempt)(lambda link: link)
    return Client(connection)
