"""Finds the longest prefix that every rank can load, on a background thread."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from vllm.lora.request import LoRARequest

from tierstore.client.client import Client
from tierstore.engines.vllm.identity import Adapters, Scope
from tierstore.keys import KEY_BYTES, Namespace

log = logging.getLogger("tierstore")

PATIENCE_SECONDS = 0.5  # After so long a lookup is a miss, and no more are queued behind it
_MAX_ROUNDS = 256  # Recurrent state is held at a few blocks only, and each round steps back by one


@dataclass(frozen=True)
class Group:
    """One of the engine's cache groups."""

    block_tokens: int
    unneeded: Callable[[int], int]  # How many leading tokens a request no longer needs once it has so many
    recurrent: bool
    shards: list[Namespace]

    def span(self, local: int, end: int) -> range:
        """The blocks that take a request from the engine's own hit to `end`."""
        return range(max(local, self.unneeded(end)) // self.block_tokens, end // self.block_tokens)


@dataclass(frozen=True)
class Match:
    scope: Scope | None  # None if the request's KV has no safe name
    end: int = 0
    disk_tokens: int = 0


class Finder:
    """Takes no lease, so an answer may be ignored. `_busy_since` is written by the lookup thread alone."""

    def __init__(self, client: Client, adapters: Adapters, groups: list[Group], alignment: int) -> None:
        self._client, self._adapters, self._groups, self._alignment = client, adapters, groups, alignment
        self._thread = ThreadPoolExecutor(1, "tierstore-vllm-lookup")
        self._busy_since: float | None = None

    @property
    def stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > PATIENCE_SECONDS

    def submit(self, scope: Scope, lora: LoRARequest | None, keys: list[bytes], local: int, end: int) -> Future[Match]:
        return self._thread.submit(self._run, scope, lora, keys, local, end)

    def _run(self, base: Scope, lora: LoRARequest | None, keys: list[bytes], local: int, end: int) -> Match:
        self._busy_since = time.monotonic()
        try:
            scope = self._adapters.scope(base, lora.lora_path, lora.is_3d_lora_weight) if lora else base
            return self._match(scope, keys, local, end) if scope else Match(None)
        except Exception:
            log.exception("tierstore: a lookup failed, and its request will not be cached")
            return Match(None)
        finally:
            self._busy_since = None

    def _match(self, scope: Scope, keys: list[bytes], local: int, end: int) -> Match:
        shards = [
            (group, some, self._client.blocks(scope.namespace(shard)))
            for group, some in zip(self._groups, keys, strict=True)
            for shard in group.shards
        ]
        # Groups that need every block go first: they rule out the most.
        shards.sort(key=lambda shard: shard[0].unneeded(end))
        if end <= local:
            shards[0][2].lookup(b"")  # Each request learns whether the daemon is there.
        for _ in range(_MAX_ROUNDS):
            if end <= local:
                return Match(scope)
            for group, some, blocks in shards:
                span = group.span(local, end)
                reached = span.start * group.block_tokens + blocks.lookup(_head(some, span), span.start).tokens
                if not self._client.transport:
                    return Match(scope)
                if reached < end:  # Every longer hit needs the missing block too.
                    end = reached - reached % self._alignment
                    break
            else:
                tiers: Counter[str] = Counter()
                for group, some, blocks in shards:
                    span = group.span(local, end)
                    tiers |= Counter(blocks.prefetch(_head(some, span), span.start).tiers)
                return Match(scope, end, tiers["disk"])
        return Match(scope)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _head(keys: bytes, span: range) -> bytes:
    return keys[: span.stop * KEY_BYTES]
