"""The handlers of every call, behind both gRPC and the arena socket. A bad request raises ValueError."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tierstore.config import Config
from tierstore.core.holdings import Sources
from tierstore.core.index import ABSENT
from tierstore.core.misses import Miss
from tierstore.core.owners import selection_id
from tierstore.core.prompt import Prompt
from tierstore.keys import MAX_BLOCKS, TIERS
from tierstore.server.access import Access
from tierstore.server.clearing import Clearer
from tierstore.server.errands import Errands
from tierstore.server.flushing import Flusher
from tierstore.server.loading import Loading
from tierstore.server.named import NamedCaches
from tierstore.server.promoter import Promoter
from tierstore.server.recorder import Recorder
from tierstore.server.reloading import Reloader
from tierstore.server.reports import Reports
from tierstore.server.requests import Prefix, read_prefix, read_selection, read_wait
from tierstore.server.shared import SharedTier
from tierstore.server.state import State
from tierstore.server.storing import Storing
from tierstore.server.transfer import BATCH_BYTES, Batch
from tierstore.server.warmer import Warmer
from tierstore.tiers.disk.directory import Directory
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import read_namespace

_SWEEP_ROWS = 1 << 15


class Service:
    """Each call is the attribute of its name in ArenaCall."""

    def __init__(
        self,
        state: State,
        directory: Directory,
        readers: Executor,
        promoter: Promoter | None,
        read_config: Callable[[], Config] | None,
    ) -> None:
        self.state, self._ledger = state, state.ledger
        self._readers, self._promoter = readers, promoter
        self.arena_socket, self._boot_id = "", secrets.token_hex(16)
        self.access, self.prefetches = Access(state.config), Errands("tierstore-prefetch")
        self._warmer, self._recorder = Warmer(state, self._prefetch), Recorder(self._boot_id)
        named = self._named = NamedCaches(state, directory)
        self._clearer = Clearer(state, directory)
        url = state.config.shared.url
        self.shared = SharedTier(state, url.whole, self._clearer, directory) if url else None
        reports = self._reports = Reports(state, named, self.shared)
        self.flusher = Flusher(state, self.shared, self._boot_id)

        self.create_named, self.list_named = named.create, named.select
        self.extend_named, self.delete_named = named.extend, named.delete
        self.stats, self.namespaces, self.record = reports.stats, reports.namespaces, self._recorder.since
        self.flush = self.flusher.flush
        self.settings = Reloader(state, self.access, self._warmer, read_config).settings

    def tick(self) -> None:
        """The work that time brings, a few times a second."""
        self._warmer.beat()
        self._named.expire()
        with self.state.change() as ledger:
            ledger.sweep(_SWEEP_ROWS)

    def hello(self, _: pb.HelloRequest) -> pb.HelloReply:
        return pb.HelloReply(boot_id=self._boot_id, arena_socket=self.arena_socket, tiers=self.state.tiers)

    def pool(self, request: pb.PoolRequest) -> pb.PoolReply:
        pool = self._promoter and self._promoter.pool(request.gpu, request.caller_share)
        return pb.PoolReply(ipc_handle=pool.handle, address=pool.address) if pool else pb.PoolReply()

    def _find(self, message: pb.Prefix) -> Prefix:
        prefix = read_prefix(message)
        return replace(prefix, reach=self.shared.reader.reach(prefix)) if self.shared and not message.local else prefix

    def lookup(self, message: pb.Prefix) -> pb.Result:
        return self._look(time.monotonic(), self._find(message))

    def announce(self, message: pb.Prefix) -> pb.Result:
        return self._look(time.monotonic(), self._find(message), count=True)

    def _look(self, began: float, prefix: Prefix, *, count: bool = False) -> pb.Result:
        with self.state.lock:
            prompt = prefix.prompt(self._ledger)
            sources = prefix.match(self._ledger, prompt)
            end = prefix.start + len(sources)
            miss = self._ledger.explain(prompt, end)
            if count:
                self._count(prompt, sources[:0], end, miss)
        self._reports.timed("lookup", began)
        return self._result(prompt, sources, miss)

    def prefetch(self, message: pb.Prefix) -> pb.Result:
        result = self._look(time.monotonic(), prefix := self._find(message))
        if result.tokens > result.tiers.get("hbm", 0) + result.tiers["dram"]:
            self._prefetch(prefix)
        return result

    def _prefetch(self, prefix: Prefix) -> None:
        def finish(prompt: Prompt, served: Sources) -> pb.Result:
            self._share(prompt, prefix.start + len(served))
            return pb.Result()

        def load() -> None:
            """It copies nothing and counts no hit."""
            room = self._ledger.room(self._ledger.dram, prefix.namespace.tenant)
            request = pb.LoadRequest(max_blocks=min(MAX_BLOCKS, room // 2 // prefix.namespace.block_bytes))
            with closing(self._loading(prefix, request, finish)) as loading:
                while isinstance(loading.next(), Batch):
                    pass

        self.prefetches.submit(load)

    def touch(self, message: pb.Prefix) -> pb.Result:
        message.start = 0
        prefix = self._find(message)
        with self.state.change() as ledger:
            prompt = prefix.prompt(ledger)
            sources = prefix.match(ledger, prompt)
            ledger.use(prompt, len(sources))
            self._share(prompt, len(sources))
            return self._result(prompt, sources, ledger.explain(prompt, len(sources)))

    def keep_warm(self, request: pb.KeepWarmRequest) -> pb.Result:
        prefix = read_prefix(request.prefix)
        if not request.seconds >= 0:
            raise ValueError(f"seconds must be 0 or more, not {request.seconds}")
        with self.state.change() as ledger:
            prompt = prefix.prompt(ledger)
            sources = ledger.match(prompt, prefix.start)
            if request.seconds:
                ledger.use(prompt, prefix.start + len(sources))
            self._warmer.keep(prefix, prompt, request.seconds)
            return self._result(prompt, sources, ledger.explain(prompt, prefix.start + len(sources)))

    def load(self, request: pb.LoadRequest) -> Loading:
        began, prefix = time.monotonic(), self._find(request.prefix)

        def finish(prompt: Prompt, served: Sources) -> pb.Result:
            end = prefix.start + len(served)
            with self.state.lock:
                miss = self._ledger.explain(prompt, end)
                if miss and end < self._ledger.usable(prompt, prefix.reach):
                    miss = Miss("unavailable", end)
                if miss and miss.reason == "unavailable" and request.HasField("max_blocks"):
                    miss = miss if len(served) < request.max_blocks else None  # The caller wanted no more.
                self._count(prompt, served, end, miss)
                self._share(prompt, end)
            if self._promoter and len(served):
                self._promoter.submit(prompt, request.gpu)
            self._reports.timed("load", began, TIERS[served.max()] if len(served) else "")
            return self._result(prompt, served, miss)

        return self._loading(prefix, request, finish)

    def _loading(
        self, prefix: Prefix, request: pb.LoadRequest, finish: Callable[[Prompt, Sources], pb.Result]
    ) -> Loading:
        read_shared = self.shared.reader.submit if self.shared else None
        return Loading(self.state, self._readers, prefix, request, read_wait(request.wait_seconds), finish, read_shared)

    def store(self, request: pb.StoreRequest, batch_bytes: int = BATCH_BYTES) -> Storing:
        began, wait = time.monotonic(), None if request.no_wait else read_wait(request.wait_seconds)

        def advanced(prompt: Prompt, end: int, ended: bool) -> None:
            self._share(prompt, end)
            if ended:
                self._reports.timed("store", began)

        return Storing(self.state, read_prefix(request.prefix), wait, batch_bytes, advanced)

    def _share(self, prompt: Prompt, end: int) -> None:
        if self.shared:
            with self.state.lock:
                self.shared.writer.offer(prompt, end)

    def _count(self, prompt: Prompt, served: Sources, end: int, miss: Miss | None) -> None:
        self._ledger.count(prompt, served, end, miss)
        if prompt.tokens:
            self._recorder.add(prompt)

    def _result(self, prompt: Prompt, sources: Sources, miss: Miss | None) -> pb.Result:
        tokens = (np.bincount(sources, minlength=len(TIERS)) * prompt.owner.namespace.block_tokens).tolist()
        why: Any = miss and vars(miss)
        return pb.Result(tokens=sum(tokens), tiers={n: tokens[TIERS.index(n)] for n in self.state.tiers}, miss=why)

    def evict(self, request: pb.EvictRequest) -> pb.Result:
        prefix, wait = read_prefix(request.prefix), read_wait(request.wait_seconds)
        if request.tier not in ("", *TIERS):
            raise ValueError(f"tier {request.tier!r:.40} is not one of {', '.join(TIERS)}")
        with self.state.change() as ledger:
            prompt = prefix.prompt(ledger)
            ledger.expire(ledger.rows(prompt, prefix.start))
            rows = ledger.rows(prompt, prefix.start)
            rows = ledger.evict(rows[rows != ABSENT], request.tier or None)
            count = len(rows) if request.tier else int(np.count_nonzero(~ledger.last.holds(rows)))
            if request.tier == "dram":
                self.state.wait(lambda: not ledger.backlog.unwritten[rows].any(), wait)
                ledger.expire(rows)
            if self.shared and request.tier in ("", "shared"):
                count = max(count, self.shared.writer.delete(prompt.owner, prefix.keys[prefix.start :], wait))
        return pb.Result(tokens=count * prefix.namespace.block_tokens)

    def clear(self, message: pb.Namespace) -> pb.Result:
        return self._clear(read_namespace(message).id, narrow=True)

    def clear_selected(self, selection: pb.Selection) -> pb.Result:
        model, tenant = read_selection(selection)
        if model == "" or (model is None and tenant is None):
            raise ValueError("name a model, a tenant or both to clear; a model's name must not be empty")
        return self._clear(selection_id(model, tenant), narrow=model is not None and tenant is not None)

    def _clear(self, name: bytes, *, narrow: bool) -> pb.Result:
        if self.shared:
            return pb.Result(tokens=self.shared.clears.clear(name, narrow=narrow))
        tokens = self._clearer.begin({name})
        self._clearer.finish()
        return pb.Result(tokens=tokens)
