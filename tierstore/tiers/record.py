"""A block as it is kept outside memory: a header, then the codec's payload."""

import struct
from dataclasses import dataclass

import xxhash

from tierstore.tiers import codec
from tierstore.tiers.codec import Bytes

VERSION = 1
_CHECKSUM = struct.Struct("<Q")
_FIELDS = struct.Struct("<HBBIQ")  # Version, codec, bytes in a value, bytes in the block, bytes in the payload
HEADER_BYTES = _CHECKSUM.size + _FIELDS.size


@dataclass(frozen=True)
class Identity:
    """What a record must be. The checksum covers it, so a record that is read for any other block fails."""

    namespace: bytes
    epoch: int
    key: bytes

    def checksum(self, record: Bytes) -> int:
        digest = xxhash.xxh3_64(self.namespace + self.epoch.to_bytes(8, "little") + self.key)
        digest.update(record[_CHECKSUM.size :].data)
        return digest.intdigest()


def bound(block_bytes: int) -> int:
    return HEADER_BYTES + codec.bound(block_bytes)


def pack(identity: Identity, block: Bytes, item_bytes: int, out: Bytes) -> Bytes:
    """Write a record at the start of `out`, which has room for `bound`, and return it."""
    kind, length = codec.encode(block, item_bytes, out[HEADER_BYTES:])
    record = out[: HEADER_BYTES + length]
    _FIELDS.pack_into(record.data, _CHECKSUM.size, VERSION, kind, item_bytes, len(block), length)
    _CHECKSUM.pack_into(record.data, 0, identity.checksum(record))
    return record


def unpack(identity: Identity, record: Bytes, block: Bytes) -> None:
    """Fill a block from its record, or raise ValueError."""
    if len(record) < HEADER_BYTES or _CHECKSUM.unpack_from(record.data)[0] != identity.checksum(record):
        raise ValueError("the record does not match its checksum")
    version, kind, item_bytes, size, length = _FIELDS.unpack_from(record.data, _CHECKSUM.size)
    if (version, size, length) != (VERSION, len(block), len(record) - HEADER_BYTES) or item_bytes not in (1, 2, 4):
        raise ValueError("the record's header does not describe this block")
    codec.decode(kind, record[HEADER_BYTES:], item_bytes, block)
