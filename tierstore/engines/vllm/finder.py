"""Finds the longest prefix that every rank can load, on a background thread."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from vllm.lora.request import LoRARequest

from tierstore.client.client import Client
from tierstore.client.results import Hit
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
class Query:
    scope: Scope
    lora: LoRARequest | None
    keys: list[bytes]  # For each cache group, up to `end`
    local: int  # The engine's own hit
    end: int
    tokens: int
    announce: bool  # Only a request's first lookup has the daemon count it.


@dataclass(frozen=True)
class Shortfall:
    """Why a hit ends, as the response has it."""

    reason: str
    token: int
    idle_seconds: float = 0

    @classmethod
    def of(cls, hit: Hit, block_tokens: int) -> "Shortfall | None":
        return cls(hit.miss.reason, hit.miss.block * block_tokens, hit.miss.idle_seconds) if hit.miss else None


@dataclass(frozen=True)
class Match:
    scope: Scope | None  # None if the request's KV has no safe name
    end: int = 0
    disk_tokens: int = 0  # With those in the shared tier
    miss: Shortfall | None = None


class Finder:
    """Takes no lease, so an answer may be ignored. `_busy_since` is written by the lookup thread alone."""

    def __init__(self, client: Client, adapters: Adapters, groups: list[Group], alignment: int) -> None:
        self._client, self._adapters, self._groups, self._alignment = client, adapters, groups, alignment
        self._thread = ThreadPoolExecutor(1, "tierstore-vllm-lookup")
        self._busy_since: float | None = None
        self._last_error = ""

    @property
    def stalled(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > PATIENCE_SECONDS

    def submit(self, query: Query) -> Future[Match]:
        return self._thread.submit(self._run, query)

    def _run(self, query: Query) -> Match:
        self._busy_since, base, lora = time.monotonic(), query.scope, query.lora
        try:
            scope = self._adapters.scope(base, lora.lora_path, lora.is_3d_lora_weight) if lora else base
            return self._match(scope, query) if scope else Match(None)
        except Exception as error:
            if repr(error) != self._last_error:
                self._last_error, refusal = repr(error), isinstance(error, ValueError)
                log.error("tierstore: requests are not cached while lookups fail: %s", error, exc_info=not refusal)
            return Match(None)
        finally:
            self._busy_since = None

    def _match(self, scope: Scope, query: Query) -> Match:
        local, end, announce, miss = min(query.local, query.end), query.end, query.announce, None
        shards = [
            (group, keys, self._client.blocks(scope.namespace(shard)))
            for group, keys in zip(self._groups, query.keys, strict=True)
            for shard in group.shards
        ]
        # Groups that need every block go first: they rule out the most.
        shards.sort(key=lambda shard: shard[0].unneeded(end))
        for _ in range(_MAX_ROUNDS):
            tiers: Counter[str] = Counter()
            for group, keys, blocks in shards:
                span, look, announce = group.span(local, end), blocks.announce if announce else blocks.lookup, False
                hit = look(_head(keys, span), span.start, prompt_tokens=query.tokens)
                miss = miss or Shortfall.of(hit, group.block_tokens)
                if not self._client.transport:
                    return Match(scope, miss=Shortfall("unavailable", local))
                tiers |= Counter(hit.tiers)
                reached = span.start * group.block_tokens + hit.tokens
                if reached < end or end <= local:  # Every longer hit needs the missing block too.
                    end = reached - reached % self._alignment
                    break
            else:
                for group, keys, blocks in shards:
                    span = group.span(local, end)
                    blocks.prefetch(_head(keys, span), span.start)
                return Match(scope, end, tiers["disk"] + tiers["shared"], miss)
            if end <= local:
                break
        return Match(scope, miss=miss)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _head(keys: bytes, span: range) -> bytes:
    return keys[: span.stop * KEY_BYTES]
