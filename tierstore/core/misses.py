"""Why a hit ends where it does: a memory of blocks that have gone, and the counts by reason."""

import secrets
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tierstore.core.index import Keys

REASONS = ("new", "too_short", "diverged", "expired", "evicted", "dropped", "corrupt", "unavailable")

_SLOT_BITS = 20
_GONE = np.dtype([("mark", "<u8"), ("used", "<i8"), ("reason", "u1")], align=False)


@dataclass(frozen=True)
class Miss:
    reason: str
    block: int = 0
    idle_seconds: float = 0


class Gone:
    """Each block that leaves the store takes one slot, over whatever was there. One that is forgotten counts as new.

    Nothing but a miss's reason depends on it, so 64 bits of a key are enough.
    """

    def __init__(self) -> None:
        self._slots = np.zeros(1 << _SLOT_BITS, _GONE)
        self._weights = np.array([secrets.randbits(64) | 1 for _ in range(5)], np.uint64)

    def _marks(self, namespaces: NDArray[np.uint32], keys: Keys) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        marks = (keys ^ keys >> np.uint64(32)) @ self._weights[:4] + namespaces * self._weights[4:]
        return marks >> np.uint64(64 - _SLOT_BITS), marks

    def remember(self, namespaces: NDArray[np.uint32], keys: Keys, used: NDArray[np.int64], reason: str) -> None:
        slots, marks = self._marks(namespaces, keys)
        self._slots["mark"][slots], self._slots["used"][slots] = marks, used
        self._slots["reason"][slots] = REASONS.index(reason)

    def recall(self, namespace: int, key: Keys) -> tuple[str, int] | None:
        """The reason why one block left, and the time of its last use."""
        slots, marks = self._marks(np.array([namespace], np.uint32), key)
        mark, used, reason = self._slots[slots[0]].item()
        return (REASONS[reason], used) if mark == int(marks[0]) and reason else None


@dataclass
class Counters:
    """As in StatsReply."""

    requests: int = 0
    hit_tokens: int = 0
    miss_tokens: int = 0
    stored_tokens: int = 0
    stored_bytes: int = 0
    dropped_tokens: int = 0
    corrupt_blocks: int = 0
    disk_errors: int = 0
    misses: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(REASONS, 0)))
    miss_tokens_by_reason: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(REASONS, 0)))
    first_block_misses: int = 0
    near_ttl_misses: int = 0

    def count_miss(self, miss: Miss, tokens: int, ttl: float) -> None:
        self.miss_tokens += tokens
        self.misses[miss.reason] += 1
        self.miss_tokens_by_reason[miss.reason] += tokens
        self.first_block_misses += miss.reason == "new" and miss.block == 0
        self.near_ttl_misses += miss.reason == "expired" and ttl < miss.idle_seconds <= 2 * ttl
