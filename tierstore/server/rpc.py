"""Serves gRPC. Bytes travel in the streams, and the daemon copies them to and from its arena."""

import hmac
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import grpc

from tierstore.core.space import Extents
from tierstore.errors import Unavailable
from tierstore.server.service import Service
from tierstore.server.transfer import Batch
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire import tierstore_pb2_grpc as pb_grpc
from tierstore.wire.messages import CHUNK_BYTES, MAX_MESSAGE_BYTES, checked_chunk, chunk_data, read_namespace

_CALLS_AT_ONCE = 256
_STORE_BATCH_BYTES = 32 << 20  # A stream is slow, so it reserves little at a time.
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # Or a second daemon would silently share the port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 30_000),  # A dead or stopped peer's leases return when a ping goes unanswered.
    ("grpc.keepalive_timeout_ms", 20_000),
]


def make_server(service: Service, token: str | None) -> grpc.Server:
    """A server that is not yet bound. With a token, every call must carry it."""
    threads = ThreadPoolExecutor(_CALLS_AT_ONCE, "tierstore-grpc")
    server = grpc.server(threads, options=_OPTIONS, maximum_concurrent_rpcs=_CALLS_AT_ONCE)
    pb_grpc.add_TierstoreServicer_to_server(_Servicer(service, token), server)
    return server


def _unary(name: str) -> Any:
    def method(self: "_Servicer", request: Any, context: Any) -> Any:
        with self._call(context) as service:
            return getattr(service, name)(request)

    return method


class _Servicer(pb_grpc.TierstoreServicer):
    def __init__(self, service: Service, token: str | None) -> None:
        self._service, self._memory = service, service.state.arena.bytes.data
        self._authorization = token and f"Bearer {token}".encode()

    @contextmanager
    def _call(self, context: Any) -> Iterator[Service]:
        if self._authorization:
            given = dict(context.invocation_metadata()).get("authorization", "")
            if not hmac.compare_digest(given.encode(), self._authorization):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")
        try:
            yield self._service
        except ValueError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except Unavailable as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except ConnectionError as error:
            context.abort(grpc.StatusCode.DATA_LOSS, str(error))

    Hello, Lookup, Prefetch, Touch = map(_unary, ("hello", "lookup", "prefetch", "touch"))
    Evict, Clear, ClearModel, Stats = map(_unary, ("evict", "clear", "clear_model", "stats"))

    def Flush(self, request: pb.FlushRequest, context: Any) -> pb.FlushReply:
        with self._call(context) as service:
            return service.flush(request, lambda: not context.is_active())

    def Load(self, request: pb.LoadRequest, context: Any) -> Iterator[pb.LoadReply]:
        request.gpu = ""
        with self._call(context) as service, closing(service.load(request)) as loading:
            while isinstance(step := loading.next(), Batch):
                for data in self._chunks(step.extents):
                    if not loading.intact():  # Send no torn byte, and claim nothing from this batch.
                        loading.cut()
                        break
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
        with self._call(context) as service:
            opening = next(messages, pb.StoreMessage())
            if not opening.HasField("header"):
                raise ValueError("a store must begin with a header")
            prefix = opening.header.prefix
            size, stream = read_namespace(prefix.namespace).block_bytes, _Incoming(messages)
            with closing(service.store(opening.header, _STORE_BATCH_BYTES)) as storing:
                while isinstance(step := storing.next(), Batch):
                    stream.skip_to((step.first - prefix.start) * size)
                    for offset, length in step.extents.tolist():
                        stream.read_into(self._memory[offset : offset + length])
                    if step.first + step.count == storing.blocks:
                        stream.expect_end()
            return step


class _Incoming:
    """The chunks of a store, as one run of bytes."""

    def __init__(self, messages: Iterator[pb.StoreMessage]) -> None:
        self._messages, self._rest, self._position = messages, memoryview(b""), 0

    def _take(self, most: int) -> memoryview:
        """Empty only at the end of the stream."""
        while not self._rest and (message := next(self._messages, None)) is not None:
            self._rest = memoryview(chunk_data(message.chunk))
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
