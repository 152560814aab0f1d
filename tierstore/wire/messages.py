"""Conversions between messages and the objects that they stand for."""

from collections.abc import Mapping, MutableSequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import xxhash
from google.protobuf.message import Message

from tierstore.control import MAX_BREAKPOINTS, NO_CONTROL, Control
from tierstore.keys import BLOCK_TOKENS, TIERS, Namespace
from tierstore.wire import tierstore_pb2 as pb

CHUNK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 64 << 20


def namespace_message(namespace: Namespace) -> pb.Namespace:
    return pb.Namespace(**asdict(namespace))


def read_namespace(message: pb.Namespace) -> Namespace:
    message.DiscardUnknownFields()  # Or the cache would keep them, however large
    return _parse_namespace(message.SerializeToString())


@lru_cache(1024)
def _parse_namespace(data: bytes) -> Namespace:
    fields = as_dict(pb.Namespace.FromString(data))
    fields |= {"block_tokens": fields["block_tokens"] or BLOCK_TOKENS, "ranks": fields["ranks"] or 1}
    return Namespace(**fields)


def control_message(control: Control) -> pb.Control | None:
    if control == NO_CONTROL:
        return None
    points = [pb.Breakpoint(tokens=tokens, ttl_seconds=seconds) for tokens, seconds in control.breakpoints]
    return pb.Control(ttl_seconds=control.ttl, breakpoints=points, no_store=control.no_store)


def read_control(message: pb.Control) -> Control:
    points = tuple((point.tokens, point.ttl_seconds) for point in message.breakpoints[: MAX_BREAKPOINTS + 1])
    return Control.of(message.ttl_seconds or None, points, message.no_store)


def as_dict(value: Any) -> Any:
    """A message with every field. Unlike in protobuf's JSON, numbers stay numbers, and tiers are in their order."""
    if isinstance(value, Message):
        return {field.name: as_dict(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, Mapping):
        return {key: as_dict(value[key]) for key in (*TIERS, *sorted(value)) if key in value}
    return [as_dict(item) for item in value] if isinstance(value, MutableSequence) else value


def checked_chunk(data: bytes) -> pb.Chunk:
    return pb.Chunk(data=data, checksum=xxhash.xxh3_64_intdigest(data))


def chunk_data(chunk: pb.Chunk) -> bytes:
    data = chunk.data
    if chunk.HasField("checksum") and xxhash.xxh3_64_intdigest(data) != chunk.checksum:
        raise ConnectionError("a chunk does not match its checksum")
    return data
