"""The shared-memory transport: calls go over the arena socket, and the client copies once, to or from an arena."""

import logging
import os
import select
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from google.protobuf.message import Message

from tierstore.copy import cpu, cuda
from tierstore.copy.segments import Segments
from tierstore.errors import Unavailable
from tierstore.tiers.arena import Arena
from tierstore.tiers.hbm import Pool
from tierstore.wire import frames
from tierstore.wire import tierstore_pb2 as pb

log = logging.getLogger("tierstore")

_NEXT = pb.ArenaCall(next=pb.Next())
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_transports: "weakref.WeakSet[SharedMemory]" = weakref.WeakSet()


def _let_go_after_fork() -> None:
    """A forked child may outlive its parent and the daemon. A socket would keep its leases, and an arena its memory."""
    for peer in list(_sockets):
        peer.close()
    for transport in list(_transports):
        transport.alive, transport._arena, transport._pools = False, None, {}


os.register_at_fork(after_in_child=_let_go_after_fork)


class SharedMemory:
    """Each call has a socket to itself, from a pool. `_lock` guards the pool, and `_opening` the table of GPUs."""

    name = "shm"

    def __init__(
        self,
        dial: Callable[[], socket.socket],
        timeout: float,
        token: str = "",
        *,
        gpu_share: float = 0,
        same_process: bool = False,
    ) -> None:
        self._gpu_share = gpu_share
        self._dial, self._timeout, self._token, self._same_process = dial, timeout, token, same_process
        self._idle: list[socket.socket] = []
        self._pools: dict[int, Pool | None] = {}
        self._lock, self._opening = threading.Lock(), threading.Lock()
        self._watched, self.hello, descriptor = self._greet()
        try:
            self._arena: Arena | None = Arena(descriptor)
        finally:
            os.close(descriptor)
        self.alive = True
        _transports.add(self)
        threading.Thread(target=self._watch, name="tierstore-watch", daemon=True).start()

    def _greet(self) -> tuple[socket.socket, pb.HelloReply, int]:
        peer = self._dial()
        _sockets.add(peer)
        try:
            peer.settimeout(self._timeout)
            hello = _exchange(peer, pb.ArenaCall(hello=pb.HelloRequest(token=self._token)))
            _, descriptors, _, _ = socket.recv_fds(peer, 1, 1)
            if not descriptors:
                raise ConnectionError("the daemon sent no arena")
        except BaseException:
            peer.close()
            raise
        return peer, hello, descriptors[0]

    def _watch(self) -> None:
        """Unmap a dead daemon's arena even if this client is idle, or a restart would double the memory."""
        with self._watched:
            hang_up = select.poll()
            hang_up.register(self._watched, select.POLLIN)
            hang_up.poll()
            self.close()

    @contextmanager
    def _socket(self) -> Iterator[socket.socket]:
        """After any failure the socket is closed, which gives up its lease. By then the copy has ended."""
        with self._lock:
            peer = self._idle.pop() if self._idle else None
        if peer is None:
            peer, hello, descriptor = self._greet()
            os.close(descriptor)
            if hello.boot_id != self.hello.boot_id:  # Its offsets would be into an arena that is not ours.
                self.close()
        reusable = False
        try:
            if not self.alive:
                raise ConnectionError("the daemon has gone")
            yield peer
            reusable = True
        finally:
            with self._lock:
                if reusable and self.alive:
                    self._idle.append(peer)
                else:
                    peer.close()

    def call(self, name: str, request: Message) -> Any:
        with self._socket() as peer:
            return _exchange(peer, pb.ArenaCall(**{name: request}))  # type: ignore[arg-type]

    def load(self, request: pb.LoadRequest, segments: Segments) -> pb.Result:
        pool = self._pool(segments.gpu)
        request.gpu = pool.gpu.uuid if pool else ""
        return self._transfer(pb.ArenaCall(load=request), request.prefix.start, segments, pool)

    def store(self, request: pb.StoreRequest, segments: Segments) -> pb.Result:
        return self._transfer(pb.ArenaCall(store=request), request.prefix.start, segments, None)

    def _transfer(self, call: pb.ArenaCall, start: int, segments: Segments, pool: Pool | None) -> pb.Result:
        arena, load = self._arena, call.HasField("load")
        gpu = None if segments.gpu is None else cuda.gpu(segments.gpu)
        if arena is None:
            raise ConnectionError("the daemon has gone")
        with self._socket() as peer:
            step = _exchange(peer, call)
            while isinstance(step, pb.Lease):
                extents = np.frombuffer(step.extents, np.int64).reshape(-1, 2)
                part = segments[step.first - start : step.first - start + step.count]
                if not step.hbm:
                    arena.prepare(extents, gpu)
                plan = part.plan(pool.address if step.hbm and pool else arena.address, extents, load=load)
                if gpu:
                    gpu.copy(plan, over_pcie=not step.hbm)
                else:
                    cpu.copy(plan)
                step = _exchange(peer, _NEXT)
        arena.warm(gpu)
        return step

    def _pool(self, index: int | None) -> Pool | None:
        if index is None or "hbm" not in self.hello.tiers:
            return None
        with self._opening:
            if index not in self._pools:
                gpu, pool = cuda.gpu(index), None
                reply = self.call("pool", pb.PoolRequest(gpu=gpu.uuid, caller_share=self._gpu_share))
                if reply.ipc_handle and self._same_process:  # CUDA IPC does not work within a process.
                    pool = Pool(gpu, reply.address, reply.ipc_handle, None)
                elif reply.ipc_handle:
                    try:
                        pool = Pool.open(gpu, reply.ipc_handle)
                    except cuda.CudaError as error:
                        log.warning("cannot open the daemon's HBM pool, so DRAM serves this GPU: %s", error)
                self._pools[index] = pool
            return self._pools.get(index)

    def close(self) -> None:
        """Calls under way keep the memory that they are copying until they end."""
        with self._lock:
            self.alive, self._arena, self._pools = False, None, {}
            while self._idle:
                self._idle.pop().close()
            with suppress(OSError):
                self._watched.shutdown(socket.SHUT_RDWR)


def _exchange(peer: socket.socket, call: pb.ArenaCall) -> Any:
    frames.send(peer, call)
    reply = pb.ArenaReply.FromString(frames.receive(peer))
    kind = reply.WhichOneof("reply")
    if kind == "invalid":
        raise ValueError(reply.invalid)
    if kind is None or kind == "unavailable":
        raise Unavailable(reply.unavailable)
    return getattr(reply, kind)
