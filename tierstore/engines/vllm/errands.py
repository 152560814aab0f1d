"""Named caches, `keep_warm` and `prefetch`. They may wait for the disk, so they have a thread of their own."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tierstore.client.blocks import Blocks
from tierstore.client.client import Client
from tierstore.engines.vllm.asks import Ask, Named
from tierstore.engines.vllm.finder import Group, Match
from tierstore.engines.vllm.identity import Scope, digest
from tierstore.errors import Unavailable
from tierstore.keys import count_keys

log = logging.getLogger("tierstore")

_MAX_QUEUED = 256


@dataclass(frozen=True)
class Errand:
    ask: Ask
    salt: str | None
    lookup: Future[Match] | None  # It brings the scope.
    keys: list[bytes]  # For each cache group, up to `end`
    end: int


class Errands:
    """They run in order, so a listing shows what earlier requests named. Each gives its part of the response."""

    def __init__(self, client: Client, groups: list[Group], timeout: float) -> None:
        self._client, self._groups, self._timeout = client, groups, timeout
        self._thread = ThreadPoolExecutor(1, "tierstore-vllm-errand")
        self._room = threading.Semaphore(_MAX_QUEUED)
        self.failures = 0  # Written by the thread alone

    def before(self, errand: Errand) -> Future[dict[str, Any]]:
        """As the request arrives. What needs a prefix that is not held yet is left pending."""
        return self._submit(errand, None)

    def after(self, errand: Errand, saved: threading.Event) -> None:
        """What was left pending, once the request's pages are in the store."""
        self._submit(errand, saved)

    def _submit(self, errand: Errand, saved: threading.Event | None) -> Future[dict[str, Any]]:
        if self._room.acquire(blocking=False):
            return self._thread.submit(self._run, errand, saved)
        refusal: Future[dict[str, Any]] = Future()
        refusal.set_result({"error": f"{_MAX_QUEUED} such requests are waiting for the store: try again later"})
        return refusal

    def _run(self, errand: Errand, saved: threading.Event | None) -> dict[str, Any]:
        try:
            if saved:
                saved.wait(2 * self._timeout)
            scope = errand.lookup and errand.lookup.result().scope
            if not self._client.transport:
                raise Unavailable
            if not scope:
                raise ValueError("this request is not cached")
            return self._carry_out(errand, scope, last_try=bool(saved))
        except (ValueError, Unavailable) as error:
            self.failures += 1
            if saved:  # The response has gone.
                log.warning("tierstore: a prefix was not named or kept warm: %s", error)
            # The daemon's address and files are not for the engine's users.
            return {"error": "the store is unavailable" if isinstance(error, Unavailable) else str(error)}
        finally:
            self._room.release()

    def _carry_out(self, errand: Errand, scope: Scope, *, last_try: bool) -> dict[str, Any]:
        ask, named = errand.ask, errand.ask.named or Named()
        shards = [
            (self._client.blocks(scope.namespace(shard)), keys, group.span(0, errand.end).start)
            for group, keys in zip(self._groups, errand.keys, strict=True)
            for shard in group.shards
        ]
        # Callers with another salt or model can neither see nor change these names, and none can reach the operator's.
        folder = f"vllm/{digest([scope.model, errand.salt or ''])}/"
        held = [(blocks.prefetch if ask.prefetch else blocks.lookup)(keys, start) for blocks, keys, start in shards]
        lacking = any(
            hit.tokens < (count_keys(keys) - start) * blocks.namespace.block_tokens
            for hit, (blocks, keys, start) in zip(held, shards, strict=True)
        )
        pending = bool(named.create or ask.keep_warm) and lacking and not last_try
        if named.create and named.ttl and not pending:
            self._create(folder + named.create, named.ttl, shards, errand.end, scope.tenant)
        elif named.extend and named.ttl and not last_try:
            self._client.extend_named(folder + named.extend, named.ttl, tenant=scope.tenant)
        elif named.delete and not last_try:
            self._client.delete_named(folder + named.delete, tenant=scope.tenant)
        if ask.keep_warm is not None and not pending:
            for blocks, keys, start in shards:
                blocks.keep_warm(keys, ask.keep_warm, start)
        reply: dict[str, Any] = {"pending": True} if pending else {}
        if ask.named and not last_try:
            reply["named"] = [
                {"name": one.name.removeprefix(folder), "tokens": one.tokens, "expires_in": one.expires_in_seconds}
                for one in self._client.list_named(scope.model, tenant=scope.tenant)
                if one.name.startswith(folder)
            ]
        return reply

    def _create(
        self, name: str, ttl: float | str, shards: list[tuple[Blocks, bytes, int]], end: int, tenant: str
    ) -> None:
        """On every rank and cache group or on none, because part of a prefix would be listed and never hit."""
        for done, (blocks, keys, start) in enumerate(shards):
            try:
                blocks.create_named(name, keys, ttl, start, prompt_tokens=end)
            except (ValueError, Unavailable):
                if done:
                    with suppress(ValueError, Unavailable):
                        self._client.delete_named(name, tenant=tenant)
                raise

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
