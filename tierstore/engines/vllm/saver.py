"""Decides which pages to save and when, and holds them until every worker has copied them."""

import threading
from dataclasses import dataclass, field
from itertools import count

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from tierstore.control import Control
from tierstore.engines.vllm.finder import Group
from tierstore.engines.vllm.identity import Scope
from tierstore.engines.vllm.keys import RequestKeys
from tierstore.engines.vllm.messages import Run, Save


@dataclass(frozen=True)
class Source:
    """How one request's pages are stored."""

    scope: Scope
    keys: RequestKeys
    control: Control


@dataclass
class _Held:
    pages: list[KVCacheBlock]
    workers: int  # Those that have yet to report
    ended: threading.Event = field(default_factory=threading.Event)


class Saver:
    """A save has its own reference to each page, so no preemption, abort or moving window can reuse one under it."""

    def __init__(self, cache: KVCacheManager, groups: list[Group], workers: int) -> None:
        self._cache, self._groups, self._workers = cache, groups, workers
        self._numbers = count()
        self._held: dict[int, _Held] = {}
        self._new: list[Save] = []
        self._last_states: list[tuple[Source, int, int, KVCacheBlock]] = []

    @property
    def busy(self) -> bool:
        return bool(self._held or self._last_states)

    def attention(self, request: str, source: Source, start: int, end: int) -> None:
        """Save the attention pages that a request still has between two tokens."""
        runs = []
        for index, (group, table) in enumerate(zip(self._groups, self._cache.get_blocks(request).blocks, strict=True)):
            first = last = min(end // group.block_tokens, len(table))
            # A window has null pages behind it. A DFlash drafter's has them between the ends of chunks too.
            while first > start // group.block_tokens and not table[first - 1].is_null:
                first -= 1
            if not group.recurrent and first < last:
                runs.append((index, first, list(table[first:last])))
        self._add(source, runs)

    def state(self, source: Source, group: int, page: int, end: int) -> None:
        """Save a recurrent state, if vLLM's own cache has that page as the state after `end` tokens."""
        block, size = self._cache.block_pool.blocks[page], self._groups[group].block_tokens
        if not block.is_null and block.block_hash_num_tokens == end and end % size == 0:
            self._add(source, [(group, end // size - 1, [block])])

    def last_state(self, request: str, source: Source, end: int) -> None:
        """vLLM decides whether a finished request's last state is whole only when it frees it, so hold it till then."""
        for index, (group, table) in enumerate(zip(self._groups, self._cache.get_blocks(request).blocks, strict=True)):
            if group.recurrent and not (block := table[end // group.block_tokens - 1]).is_null:
                self._cache.block_pool.touch([block])
                self._last_states.append((source, index, end, block))

    def _add(self, source: Source, runs: list[tuple[int, int, list[KVCacheBlock]]]) -> None:
        pages = [page for _, _, some in runs for page in some]
        if not pages:
            return
        save = Save(next(self._numbers), source.scope, source.control, [])
        for group, first, some in runs:
            size = self._groups[group].block_tokens
            ids = [page.block_id for page in some]
            save.runs.append(Run(group, source.keys.up_to((first + len(some)) * size, size), first, ids))
        self._cache.block_pool.touch(pages)
        self._held[save.number] = _Held(pages, self._workers)
        self._new.append(save)

    def take(self) -> list[Save]:
        while self._last_states:
            source, group, end, block = self._last_states.pop()
            self.state(source, group, block.block_id, end)
            self._cache.block_pool.free_blocks([block])
        saves, self._new = self._new, []
        return saves

    def ended(self, numbers: list[int]) -> None:
        for number in numbers:
            held = self._held[number]
            held.workers -= 1
            if not held.workers:
                self._cache.block_pool.free_blocks(reversed(self._held.pop(number).pages))  # Tails go first.
                held.ended.set()

    def all_ended(self) -> threading.Event:
        """Set when the saves so far have ended, which they do in order."""
        if self._held:
            return next(reversed(self._held.values())).ended
        (ended := threading.Event()).set()
        return ended
