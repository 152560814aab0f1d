"""What the two transports have in common."""

from typing import Any, Protocol

from google.protobuf.message import Message

from tierstore.copy.segments import Segments
from tierstore.wire import tierstore_pb2 as pb


class Transport(Protocol):
    """A link to one run of a daemon. Calls raise OSError if it fails, and ValueError if it finds the request bad.

    A call waits no longer than the timeout for each step, and never touches the caller's memory after it returns.
    """

    name: str
    hello: pb.HelloReply
    alive: bool

    def call(self, name: str, request: Message) -> Any: ...

    def load(self, request: pb.LoadRequest, segments: Segments) -> pb.Result: ...

    def store(self, request: pb.StoreRequest, segments: Segments) -> pb.Result: ...

    def close(self) -> None: ...
