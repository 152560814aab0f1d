"""Conversions between messages and the objects that they stand for."""

from dataclasses import asdict
from functools import lru_cache
from typing import Any

import xxhash
from google.protobuf.message import Message

from tierstore.keys import BLOCK_TOKENS, TIERS, Namespace
from tierstore.wire import tierstore_pb2 as pb

CHUNK_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 64 << 20


def namespace_message(namespace: Namespace) -> pb.Namespace:
    return pb.Namespace(**asdict(namespace))


def read_namespace(message: pb.Namespace) -> Namespace:
    return _parse_namespace(message.SerializeToString())


@lru_cache(1024)
def _parse_namespace(data: bytes) -> Namespace:
    fields = as_dict(pb.Namespace.FromString(data))
    fields |= {"block_tokens": fields["block_tokens"] or BLOCK_TOKENS, "ranks": fields["ranks"] or 1}
    return Namespace(**fields)


def as_dict(message: Message) -> dict[str, Any]:
    """Every field of a message made of scalars and maps by tier. Unlike protobuf's JSON, numbers stay numbers."""
    values = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {
        name: {key: as_dict(value[key]) for key in TIERS if key in value} if hasattr(value, "items") else value
        for name, value in values.items()
    }


def checked_chunk(data: bytes) -> pb.Chunk:
    return pb.Chunk(data=data, checksum=xxhash.xxh3_64_intdigest(data))


def chunk_data(chunk: pb.Chunk) -> bytes:
    data = chunk.data
    if chunk.HasField("checksum") and xxhash.xxh3_64_intdigest(data) != chunk.checksum:
        raise ConnectionError("a chunk does not match its checksum")
    return data
