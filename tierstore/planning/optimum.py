"""The hit rate of a cache that knows the future."""

import numpy as np

from tierstore.core.heap import Heap
from tierstore.core.index import Index, leading
from tierstore.planning.traces import Trace


class Future:
    """When each block of each request is next wanted."""

    def __init__(self, trace: Trace) -> None:
        self._trace, requests = trace, trace.requests
        lengths = np.array([len(request.blocks) for request in requests])
        self._ends = np.cumsum(lengths)
        blocks = np.concatenate([request.blocks for request in requests])
        _, first, rows = np.unique(blocks, return_index=True, return_inverse=True)
        self._rows = rows + 1
        asker = np.repeat(np.arange(len(requests)), lengths)
        order = np.argsort(rows, kind="stable")
        again = rows[order[1:]] == rows[order[:-1]]
        self._next = np.full(len(rows), len(requests))
        self._next[order[:-1][again]] = asker[order[1:][again]]
        self._depths = np.r_[0, first - (self._ends - lengths)[asker[first]]].astype(np.uint32)
        self._sizes = np.r_[0, np.array([request.block_bytes for request in requests])[asker[first]]]
        block_tokens = np.array([request.block_tokens for request in requests])
        self._unlimited = int(block_tokens[asker[order[1:][again]]].sum()) / trace.tokens
        self.distinct_bytes = int(self._sizes.sum())

    def hit_rate(self, capacity: int) -> float:
        """Belady's rule: give up the block that is wanted last. It is exact where blocks are of one size."""
        if capacity >= self.distinct_bytes:
            return self._unlimited
        index, hits, used = Index(), 0, 0
        index.depth = self._depths
        heap, smallest = Heap(index), int(self._sizes[1:].min(initial=1 << 62))
        heap.grow(len(self._depths))
        for request, end in zip(self._trace.requests, self._ends.tolist(), strict=True):
            start = end - len(request.blocks)
            rows = self._rows[start:end]
            held = heap.has(rows)
            hits += leading(held) * request.block_tokens
            used += int(self._sizes[rows[~held]].sum())
            heap.put(rows, -self._next[start:end])
            if used > capacity:
                rows = heap.lowest(-((capacity - used) // smallest))
                freed = np.cumsum(self._sizes[rows])
                count = int(freed.searchsorted(used - capacity)) + 1
                heap.remove(rows[:count])
                used -= int(freed[count - 1])
        return hits / self._trace.tokens
