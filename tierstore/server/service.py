"""The handlers of every call, behind both gRPC and the arena socket. A bad request raises ValueError."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import asdict

import numpy as np

from tierstore.core.index import ABSENT, Keys
from tierstore.core.ledger import Prompt, Sources
from tierstore.core.tier import Tier
from tierstore.errors import Unavailable
from tierstore.keys import MAX_BLOCKS, TIERS, Namespace, block_keys, count_keys, key_array, model_id
from tierstore.server.errands import Errands
from tierstore.server.loading import Loading
from tierstore.server.promoter import Promoter
from tierstore.server.state import State
from tierstore.server.storing import Storing
from tierstore.server.transfer import BATCH_BYTES, Batch
from tierstore.tiers.disk.directory import Directory
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import read_namespace

_DEFAULT_WAIT_SECONDS = 4.0
_MAX_WAIT_SECONDS = 3600.0


def _read_prefix(prefix: pb.Prefix) -> tuple[Namespace, Keys, int]:
    namespace = read_namespace(prefix.namespace)
    if prefix.tokens and prefix.keys:
        raise ValueError("a prefix has tokens or keys, not both")
    keys = block_keys(namespace, list(prefix.tokens)) if prefix.tokens else prefix.keys
    count_keys(keys, prefix.start)
    return namespace, key_array(keys), prefix.start


def _seconds(value: float) -> float:
    if not value >= 0:
        raise ValueError(f"wait_seconds must be 0 or more, not {value}")
    return min(value, _MAX_WAIT_SECONDS)


class Service:
    def __init__(self, state: State, directory: Directory, readers: Executor, promoter: Promoter | None) -> None:
        self.state, self._ledger = state, state.ledger
        self._directory, self._readers, self._promoter = directory, readers, promoter
        self.tiers = [name for name, on in zip(TIERS, (promoter, True, state.disk), strict=True) if on]
        self.arena_socket = ""
        self.prefetches = Errands("tierstore-prefetch")
        self._boot_id, self._started = secrets.token_hex(16), time.monotonic()

    def hello(self, _: pb.HelloRequest) -> pb.HelloReply:
        return pb.HelloReply(boot_id=self._boot_id, arena_socket=self.arena_socket, tiers=self.tiers)

    def pool(self, request: pb.PoolRequest) -> pb.PoolReply:
        pool = self._promoter and self._promoter.pool(request.gpu)
        return pb.PoolReply(ipc_handle=pool.handle, address=pool.address) if pool else pb.PoolReply()

    def lookup(self, prefix: pb.Prefix) -> pb.Result:
        namespace, keys, start = _read_prefix(prefix)
        with self.state.lock:
            prompt = self._ledger.prompt(namespace, keys)
            return self._result(prompt, self._ledger.match(prompt, start))

    def prefetch(self, prefix: pb.Prefix) -> pb.Result:
        result = self.lookup(prefix)
        if result.tiers.get("disk"):
            self.prefetches.submit(self._prefetch, _read_prefix(prefix))
        return result

    def _prefetch(self, prefix: tuple[Namespace, Keys, int]) -> None:
        """A load that copies nothing and counts no hit."""
        request = pb.LoadRequest(max_blocks=min(MAX_BLOCKS, self._ledger.dram.capacity // 2 // prefix[0].block_bytes))
        loading = Loading(self.state, self._readers, prefix, request, _DEFAULT_WAIT_SECONDS, lambda *_: pb.Result())
        with closing(loading):
            while isinstance(loading.next(), Batch):
                pass

    def touch(self, prefix: pb.Prefix) -> pb.Result:
        namespace, keys, _ = _read_prefix(prefix)
        with self.state.change() as ledger:
            prompt = ledger.prompt(namespace, keys)
            sources = ledger.match(prompt)
            ledger.use(prompt, len(sources))
        return self._result(prompt, sources)

    def load(self, request: pb.LoadRequest) -> Loading:
        def finish(prompt: Prompt, served: Sources) -> pb.Result:
            with self.state.lock:
                self._ledger.count_load(prompt, served, len(prompt.keys) - request.prefix.start)
            if self._promoter and len(served):
                self._promoter.submit(prompt, request.gpu)
            return self._result(prompt, served)

        wait = _seconds(request.wait_seconds) or _DEFAULT_WAIT_SECONDS
        return Loading(self.state, self._readers, _read_prefix(request.prefix), request, wait, finish)

    def store(self, request: pb.StoreRequest, batch_bytes: int = BATCH_BYTES) -> Storing:
        wait = None if request.no_wait else _seconds(request.wait_seconds) or _DEFAULT_WAIT_SECONDS
        return Storing(self.state, _read_prefix(request.prefix), wait, batch_bytes)

    def _result(self, prompt: Prompt, sources: Sources) -> pb.Result:
        tokens = (np.bincount(sources, minlength=len(TIERS)) * prompt.owner.namespace.block_tokens).tolist()
        return pb.Result(tokens=sum(tokens), tiers={name: tokens[TIERS.index(name)] for name in self.tiers})

    def evict(self, request: pb.EvictRequest) -> pb.Result:
        namespace, keys, start = _read_prefix(request.prefix)
        if request.tier not in ("", *TIERS):
            raise ValueError(f"tier {request.tier!r} is not one of {', '.join(TIERS)}")
        wait = _seconds(request.wait_seconds) or _DEFAULT_WAIT_SECONDS
        with self.state.change() as ledger:
            prompt = ledger.prompt(namespace, keys)
            ledger.expire(ledger.rows(prompt, start))
            rows = ledger.rows(prompt, start)
            rows = ledger.evict(rows[rows != ABSENT], request.tier or None)
            if request.tier == "dram":
                self.state.wait(lambda: not ledger.backlog.unwritten[rows].any(), wait)
                ledger.expire(rows)
        return pb.Result(tokens=len(rows) * namespace.block_tokens)

    def clear(self, message: pb.Namespace) -> pb.Result:
        return self._clear(read_namespace(message).id)

    def clear_model(self, model: pb.Model) -> pb.Result:
        if not model.name:
            raise ValueError("model must not be empty")
        return self._clear(model_id(model.name))

    def _clear(self, name: bytes) -> pb.Result:
        with self.state.change() as ledger:
            tokens, now = ledger.clear(name), ledger.now()
        try:
            self._directory.mark_cleared(name, now)
        except OSError as error:
            raise Unavailable(f"cleared until the next restart only: cannot write to the disk tier: {error}") from None
        return pb.Result(tokens=tokens)

    def flush(self, request: pb.FlushRequest, cancelled: Callable[[], bool] = lambda: False) -> pb.FlushReply:
        backlog, ticket, done = self._ledger.backlog, request.ticket, True
        wait = _seconds(request.wait_seconds) or None
        with self.state.change() as ledger:
            if ticket > backlog.flushes_asked:
                raise ValueError(f"ticket {ticket} is not from this daemon")
            if self.state.disk:
                ticket = ticket or ledger.flush()
                self.state.wait(lambda: backlog.flushes_done >= ticket or cancelled(), wait)
                done = backlog.flushes_done >= ticket
            if self.state.closing:
                raise Unavailable("the daemon is shutting down")
            dropped = ledger.counters.dropped_tokens
        return pb.FlushReply(done=done, ticket=ticket, dropped_tokens=dropped, boot_id=self._boot_id)

    def stats(self, _: pb.StatsRequest) -> pb.StatsReply:
        ledger = self._ledger
        with self.state.lock:
            parts = {"hbm": list(ledger.hbm.values()), "dram": [ledger.dram], "disk": [ledger.disk]}
            reply = pb.StatsReply(
                uptime_seconds=time.monotonic() - self._started,
                tiers={name: self._tier_stats(name, parts[name]) for name in self.tiers},
                namespaces=len(ledger.owners.by_id),
                unwritten_blocks=ledger.backlog.count,
                **asdict(ledger.counters),
            )
        if self.state.disk:
            reply.tiers["disk"].capacity_bytes = self.state.disk.capacity
        return reply

    def _tier_stats(self, name: str, parts: list[Tier]) -> pb.TierStats:
        summed = ("used_bytes", "kv_bytes", "tokens", "evicted_blocks", "expired_blocks")
        return pb.TierStats(
            capacity_bytes=sum(tier.capacity for tier in parts),
            blocks=sum(tier.heap.count for tier in parts),
            leased_blocks=sum(int(np.count_nonzero(tier.leases)) for tier in parts),
            hit_tokens=self._ledger.tier_hit_tokens[name],
            **{field: sum(getattr(tier, field) for tier in parts) for field in summed},
        )
