"""Messages on the arena socket: a length, then the bytes."""

import array
import socket
import struct
from contextlib import suppress

from google.protobuf.message import Message

from tierstore.wire.messages import MAX_MESSAGE_BYTES

_LENGTH = struct.Struct("<I")
_SO_PEERGROUPS = 59


def send(peer: socket.socket, message: Message) -> None:
    data = message.SerializeToString()
    peer.sendall(_LENGTH.pack(len(data)) + data, socket.MSG_NOSIGNAL)


def receive(peer: socket.socket) -> bytes:
    (length,) = _LENGTH.unpack(_exactly(peer, _LENGTH.size))
    if length > MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message of {length:,} bytes is past the limit of {MAX_MESSAGE_BYTES:,}")
    return _exactly(peer, length)


def _exactly(peer: socket.socket, length: int) -> bytes:
    parts = []
    while length:
        part = peer.recv(min(length, 1 << 18))
        if not part:
            raise ConnectionError("the connection was closed")
        parts.append(part)
        length -= len(part)
    return b"".join(parts)


def peer_ids(peer: socket.socket) -> tuple[int, set[int]]:
    """The user id and the group ids of the process at the other end, as they were when it connected."""
    _, user, group = struct.unpack("iII", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    groups = {group}
    with suppress(OSError):  # More groups than Python will fetch
        groups.update(array.array("I", peer.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)))
    return user, groups
