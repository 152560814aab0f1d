"""Serves gRPC. Bytes travel in the streams, and the daemon copies them to and from its arena."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import grpc

from tierstore.core.space import Extents
from tierstore.errors import Unavailable
from tierstore.server.access import Denied, Stranger, confine
from tierstore.server.service import Service
from tierstore.server.transfer import STALL_SECONDS, Batch
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire import tierstore_pb2_grpc as pb_grpc
from tierstore.wire.messages import CHUNK_BYTES, MAX_MESSAGE_BYTES, checked_chunk, chunk_data, read_namespace
from tierstore.wire.watchdog import Watchdog

SERVICE = pb.DESCRIPTOR.services_by_name["Tierstore"]

_CALLS_AT_ONCE = 256
_TENANT_CALLS_AT_ONCE = 64
_STORE_BATCH_BYTES = 32 << 20  # A stream is slow, so it reserves little at a time.
_DETAIL_CHARACTERS = 500  # Escaped, more could pass gRPC's 8 KiB of metadata, and the status would be lost
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second daemon would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 30_000),  # A dead or stopped peer's leases return when a ping goes unanswered.
    ("grpc.keepalive_timeout_ms", 20_000),
]
_STATUS: dict[type[Exception], grpc.StatusCode] = {
    Stranger: grpc.StatusCode.UNAUTHENTICATED,
    Denied: grpc.StatusCode.PERMISSION_DENIED,
    ValueError: grpc.StatusCode.INVALID_ARGUMENT,
    Unavailable: grpc.StatusCode.UNAVAILABLE,
    ConnectionError: grpc.StatusCode.DATA_LOSS,
}


def make_server(service: Service, *, trusted: bool) -> grpc.Server:
    """A server that is not yet bound. Unless its peers are trusted, every call must carry a token."""
    threads, servicer = ThreadPoolExecutor(_CALLS_AT_ONCE, "tierstore-grpc"), _Servicer(service, trusted)
    server = grpc.server(threads, None, [_Door(servicer.caller)], _OPTIONS, _CALLS_AT_ONCE)
    pb_grpc.add_TierstoreServicer_to_server(servicer, server)
    return server


class _Door(grpc.ServerInterceptor):
    """Turns a stranger away, and counts a tenant's call, before gRPC gives a thread to waiting for its request.

    `_counting` guards the count of each tenant's calls under way.
    """

    def __init__(self, caller: Callable[[Any], str | None]) -> None:
        self._caller = caller
        self._calls: Counter[str] = Counter()
        self._counting = threading.Lock()

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if handler_call_details.method.startswith("/grpc.health.v1.Health/"):  # Probes have no token.
            return continuation(handler_call_details)
        try:
            tenant = self._caller(handler_call_details.invocation_metadata)
        except Stranger as error:
            reason = str(error)
            return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(_STATUS[Stranger], reason))
        handler = continuation(handler_call_details)
        if tenant is None or handler is None:
            return handler
        return grpc.stream_stream_rpc_method_handler(
            partial(self._counted, tenant, handler), handler.request_deserializer, handler.response_serializer
        )

    def _counted(self, tenant: str, handler: Any, request: Any, context: Any) -> Iterator[Any]:
        with self._counting:
            if self._calls[tenant] >= _TENANT_CALLS_AT_ONCE:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the tenant has too many calls under way")
            self._calls[tenant] += 1
        try:
            if not handler.request_streaming:
                with Watchdog(STALL_SECONDS) as watchdog:
                    watchdog.watch(context)
                    if (request := next(request, None)) is None:
                        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
            method = handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
            reply = method(request, context)
            yield from reply if handler.response_streaming else [reply]
        finally:
            with self._counting:
                self._calls[tenant] -= 1


class _Servicer:
    def __init__(self, service: Service, trusted: bool) -> None:
        self._service, self._memory, self._trusted = service, service.state.arena.bytes.data, trusted

    def caller(self, metadata: Any) -> str | None:
        token = dict(metadata).get("authorization", "").removeprefix("Bearer ")
        return self._service.access.caller(token, trusted=self._trusted)

    @contextmanager
    def _call(self, context: Any) -> Iterator[str | None]:
        """Give the caller's tenant, and turn an error into a status."""
        try:
            yield self.caller(context.invocation_metadata())
        except tuple(_STATUS) as error:
            code = next(code for kind, code in _STATUS.items() if isinstance(error, kind))
            context.abort(code, str(error)[:_DETAIL_CHARACTERS])

    def __getattr__(self, method: str) -> Callable[[Any, Any], Any]:
        """Every call that has no method below is one request to its handler, and one reply."""
        name = re.sub("(?<=.)([A-Z])", r"_\1", SERVICE.methods_by_name[method].name).lower()

        def unary(request: Any, context: Any) -> Any:
            with self._call(context) as tenant:
                confine(tenant, name, request)
                return getattr(self._service, name)(request)

        return unary

    def Hello(self, request: pb.HelloRequest, context: Any) -> pb.HelloReply:
        with self._call(context) as tenant:
            reply = self._service.hello(request)
            if tenant is not None:
                reply.tenant, reply.arena_socket, reply.boot_id = tenant, "", ""  # The id vouches for an arena socket.
            return reply

    def Flush(self, request: pb.FlushRequest, context: Any) -> pb.FlushReply:
        with self._call(context) as tenant:
            confine(tenant, "flush", request)
            return self._service.flush(request, lambda: not context.is_active())

    def Load(self, request: pb.LoadRequest, context: Any) -> Iterator[pb.LoadReply]:
        request.gpu = ""
        with self._call(context) as tenant, Watchdog(STALL_SECONDS) as watchdog:
            confine(tenant, "load", request)
            watchdog.watch(context)
            with closing(self._service.load(request)) as loading:
                while isinstance(step := loading.next(), Batch):
                    for data in self._chunks(step.extents):
                        if not loading.intact():  # Send no torn byte, and claim nothing from this batch.
                            loading.cut()
                            break
                        watchdog.progress()
                        yield pb.LoadReply(chunk=checked_chunk(data))
                yield pb.LoadReply(result=step)

    def _chunks(self, extents: Extents) -> Iterator[bytes]:
        parts, room = [], CHUNK_BYTES
        for offset, length in extents.tolist():
            while length:
                size = min(length, room)
                parts.append(self._memory[offset : offset + size])
                offset, length, room = offset + size, length - size, room - size
                if not room:
                    yield b"".join(parts)
                    parts, room = [], CHUNK_BYTES
        if parts:
            yield b"".join(parts)

    def Store(self, messages: Iterator[pb.StoreMessage], context: Any) -> pb.Result:
        with self._call(context) as tenant, Watchdog(STALL_SECONDS) as watchdog:
            watchdog.watch(context)
            opening = next(messages, pb.StoreMessage())
            if not opening.HasField("header"):
                raise ValueError("a store must begin with a header")
            confine(tenant, "store", opening.header)
            prefix = opening.header.prefix
            size, stream = read_namespace(prefix.namespace).block_bytes, _Incoming(messages, watchdog.progress)
            with closing(self._service.store(opening.header, _STORE_BATCH_BYTES)) as storing:
                while isinstance(step := storing.next(), Batch):
                    stream.skip_to((step.first - prefix.start) * size)
                    for offset, length in step.extents.tolist():
                        stream.read_into(self._memory[offset : offset + length])
                    if step.first + step.count == storing.blocks:
                        stream.expect_end()
            return step


class _Incoming:
    """The chunks of a store, as one run of bytes."""

    def __init__(self, messages: Iterator[pb.StoreMessage], progress: Callable[[], None]) -> None:
        self._messages, self._progress, self._rest, self._position = messages, progress, memoryview(b""), 0

    def _take(self, most: int) -> memoryview:
        """Empty only at the end of the stream."""
        while not self._rest and (message := next(self._messages, None)) is not None:
            self._rest = memoryview(chunk_data(message.chunk))
        self._progress()
        part, self._rest = self._rest[:most], self._rest[most:]
        self._position += len(part)
        return part

    def _need(self, most: int) -> memoryview:
        if not (part := self._take(most)):
            raise ValueError(f"the stream ended after {self._position:,} bytes, short of block_bytes for each block")
        return part

    def skip_to(self, position: int) -> None:
        while self._position < position:
            self._need(position - self._position)

    def read_into(self, target: memoryview) -> None:
        while target:
            part = self._need(len(target))
            target[: len(part)], target = part, target[len(part) :]

    def expect_end(self) -> None:
        if self._take(1):
            raise ValueError("the stream has more bytes than block_bytes for each whole block")
