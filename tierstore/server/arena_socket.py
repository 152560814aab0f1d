"""Serves clients that share the daemon's memory. A connection carries one call at a time, and owns its leases."""

import logging
import socket
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from tierstore.errors import Unavailable
from tierstore.server.access import Stranger
from tierstore.server.service import Service
from tierstore.server.transfer import STALL_SECONDS, Batch, Transfer
from tierstore.wire import frames
from tierstore.wire import tierstore_pb2 as pb

log = logging.getLogger("tierstore")

MAX_CONNECTIONS = 4096

_REPLY_FIELD = {field.message_type: field.name for field in pb.ArenaReply.DESCRIPTOR.fields}


class ArenaServer:
    """One thread for each connection. `_lock` guards the table of them."""

    def __init__(self, service: Service, arena: int) -> None:
        self._service, self._arena = service, arena
        self._listeners: list[tuple[socket.socket, Path]] = []
        self._peers: dict[socket.socket, threading.Thread] = {}
        self._closed = False
        self._lock = threading.Lock()

    def listen(self, path: Path) -> None:
        """The caller holds the path's lock, so a socket that is there is a dead daemon's."""
        listener = socket.socket(socket.AF_UNIX)
        self._listeners.append((listener, path))
        listener.bind(str(path))
        # A file's mode cannot name several users, so with any trusted, the check of each peer's ids is the guard.
        server = self._service.state.config.server
        path.chmod(0o666 if server.trusted_users or server.trusted_groups else 0o600)
        listener.listen(MAX_CONNECTIONS)
        threading.Thread(target=self._accept, args=(listener,), name="tierstore-accept", daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed:
            try:
                peer, _ = listener.accept()
            except OSError:
                time.sleep(0.05)  # Out of descriptors, or closed
                continue
            if self._service.access.trusts(*frames.peer_ids(peer)):
                self.adopt(peer)
            else:
                peer.close()

    def adopt(self, peer: socket.socket) -> None:
        with self._lock:
            if self._closed or len(self._peers) >= MAX_CONNECTIONS:
                peer.close()
                return
            self._peers[peer] = threading.Thread(target=self._serve, args=(peer,), name="tierstore-call", daemon=True)
            try:
                self._peers[peer].start()
            except RuntimeError:  # Out of threads
                del self._peers[peer]
                peer.close()

    def _serve(self, peer: socket.socket) -> None:
        try:
            while True:
                peer.settimeout(None)
                call = pb.ArenaCall.FromString(frames.receive(peer))
                frames.send(peer, reply := self._answer(peer, call))
                if reply.HasField("hello"):
                    socket.send_fds(peer, [b"\0"], [self._arena])
        except (OSError, DecodeError):
            pass
        except Exception:
            if not self._closed:
                log.exception("a call failed, and its connection is closed")
        finally:
            with self._lock:
                del self._peers[peer]
                peer.close()

    def _answer(self, peer: socket.socket, call: pb.ArenaCall) -> pb.ArenaReply:
        name = call.WhichOneof("call")
        try:
            if name is None or name == "next":
                raise ValueError("this daemon does not know that call")
            if name == "hello" and self._service.access.caller(call.hello.token, trusted=True) is not None:
                raise Unavailable("a tenant's token gets no shared memory")
            reply = getattr(self._service, name)(getattr(call, name))
        except ValueError as error:
            return pb.ArenaReply(invalid=str(error))
        except (Unavailable, Stranger) as error:
            return pb.ArenaReply(unavailable=str(error))
        if name in ("load", "store"):
            # A stalled reader loses its lease and gets a miss. A stalled writer may still write, so it keeps its room.
            peer.settimeout(STALL_SECONDS if name == "load" else None)
            reply = self._transfer(peer, reply)
        return pb.ArenaReply(**{_REPLY_FIELD[reply.DESCRIPTOR]: reply})

    def _transfer(self, peer: socket.socket, transfer: Transfer) -> pb.Result:
        with closing(transfer):
            while isinstance(step := transfer.next(), Batch):
                lease = pb.Lease(first=step.first, count=step.count, extents=step.extents.tobytes(), hbm=step.hbm)
                frames.send(peer, pb.ArenaReply(lease=lease))
                if not pb.ArenaCall.FromString(frames.receive(peer)).HasField("next"):
                    raise ConnectionError("a lease must be answered with `next`")
        return step

    def close(self) -> None:
        """Hang up on everyone. The ledger must be frozen first."""
        with self._lock:
            self._closed = True
            threads = list(self._peers.values())
            for peer in (*self._peers, *(listener for listener, _ in self._listeners)):
                with suppress(OSError):
                    peer.shutdown(socket.SHUT_RDWR)
        for listener, path in self._listeners:
            listener.close()
            path.unlink(missing_ok=True)
        deadline = time.monotonic() + 1
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
