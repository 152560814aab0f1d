"""The gRPC transport, for other hosts and other users: bytes travel in the streams."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message

from tierstore.client.endpoint import Endpoint
from tierstore.copy import cpu, cuda
from tierstore.copy.segments import Segments
from tierstore.errors import Unavailable
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire import tierstore_pb2_grpc as pb_grpc
from tierstore.wire.messages import CHUNK_BYTES, MAX_MESSAGE_BYTES, checked_chunk, chunk_data, read_control
from tierstore.wire.watchdog import Watchdog

# A failed transport is replaced, and must not inherit gRPC's back-off, which grows to minutes.
_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_STAGE_BYTES = 4 << 20


class Streams:
    name = "stream"

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._timeout = timeout
        self._metadata = [("authorization", f"Bearer {endpoint.token}")] if endpoint.token else []
        if endpoint.tls:
            self._channel = grpc.secure_channel(
                str(endpoint.address), grpc.ssl_channel_credentials(*endpoint.tls), _OPTIONS
            )
        else:
            self._channel = grpc.insecure_channel(str(endpoint.address), _OPTIONS)
        self._stub = pb_grpc.TierstoreStub(self._channel)
        self.alive = True
        self.hello: pb.HelloReply = self.call("hello", pb.HelloRequest())

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.FutureCancelledError:
            raise TimeoutError("timed out") from None
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
            if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.PERMISSION_DENIED):
                raise ValueError(details) from None
            if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED):
                self.alive = False
            timed_out = code in (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED)
            raise Unavailable("timed out" if timed_out else details.rpartition("; last error: ")[2]) from None

    def call(self, name: str, request: Message) -> Any:
        with self._errors():
            method = getattr(self._stub, name.title().replace("_", ""))
            return method(request, timeout=self._timeout, metadata=self._metadata)

    def load(self, request: pb.LoadRequest, segments: Segments) -> pb.Result:
        stage, result, done, filled = _Stage(segments), None, 0, 0
        with self._errors(), Watchdog(self._timeout, cancel_at_end=True) as watchdog:
            for reply in watchdog.watch(self._stub.Load(request, metadata=self._metadata)):
                watchdog.progress()
                data = memoryview(chunk_data(reply.chunk))
                while data:
                    size = min(len(data), len(stage.bytes) - filled)
                    stage.bytes[filled : filled + size], data, filled = data[:size], data[size:], filled + size
                    if filled == len(stage.bytes):
                        done, filled = done + stage.move(done, stage.blocks, load=True), 0
                if reply.HasField("result"):
                    result = reply.result
        done += stage.move(done, filled // segments.block_bytes, load=True)
        if result is None or result.tokens > done * request.prefix.namespace.block_tokens:
            raise ConnectionError("the stream ended early")
        return result

    def store(self, request: pb.StoreRequest, segments: Segments) -> pb.Result:
        prefix, block_tokens = request.prefix, request.prefix.namespace.block_tokens
        prefix.local = True
        held = self.call("lookup", prefix).tokens // block_tokens
        wanted = read_control(prefix.control).blocks_to_store(prefix.start + len(segments), block_tokens)
        segments = segments[: max(held, wanted - prefix.start)]  # What is not to be stored does not leave this host.
        prefix.start += held
        stage, reading, failures = _Stage(segments[held:]), threading.Lock(), []

        def messages() -> Iterator[pb.StoreMessage]:
            yield pb.StoreMessage(header=request)
            for first in range(0, len(segments) - held, stage.blocks):
                if not reading.acquire(blocking=False):  # The call has returned.
                    return
                try:
                    data = stage.bytes[: stage.move(first, stage.blocks, load=False) * segments.block_bytes]
                except Exception as error:
                    failures.append(error)
                    return
                finally:
                    reading.release()
                for start in range(0, len(data), CHUNK_BYTES):
                    watchdog.progress()
                    yield pb.StoreMessage(chunk=checked_chunk(bytes(data[start : start + CHUNK_BYTES])))

        try:
            with self._errors(), Watchdog(self._timeout, cancel_at_end=True) as watchdog:
                return watchdog.watch(self._stub.Store.future(messages(), metadata=self._metadata)).result()
        finally:
            reading.acquire()  # gRPC runs `messages` on its own thread, which must be done with the caller's memory.
            if failures:
                raise failures[0]

    def close(self) -> None:
        """The channel closes with its last reference, after the calls under way."""
        self.alive = False


class _Stage:
    """Host memory for a few whole blocks, between the caller's segments and the stream."""

    def __init__(self, segments: Segments) -> None:
        self._segments, self._gpu = segments, None if segments.gpu is None else cuda.gpu(segments.gpu)
        self.blocks = max(1, min(len(segments), _STAGE_BYTES // segments.block_bytes))
        size = self.blocks * segments.block_bytes
        self._array = self._gpu.pinned_array(size) if self._gpu else np.empty(size, np.uint8)
        self.bytes = self._array.data

    def move(self, first: int, count: int, *, load: bool) -> int:
        """Copy blocks from the stage if `load`, else to it. Return how many there were."""
        part = self._segments[first : first + count]
        plan = part.plan(self._array.ctypes.data, np.array([[0, len(part) * part.block_bytes]]), load=load)
        if self._gpu:
            self._gpu.copy(plan, over_pcie=True)
        else:
            cpu.copy(plan)
        return len(part)
