"""Which blocks go from DRAM to the disk."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tierstore.core.allowance import Allowance
from tierstore.core.backlog import Backlog
from tierstore.core.hazard import Hazard
from tierstore.core.index import Mask, Rows, grown
from tierstore.core.misses import Counters
from tierstore.core.prompt import Prompt
from tierstore.core.tier import Tier


class WriteBehind:
    """Fills the backlog, within the write budget, and counts what does not get to the disk."""

    def __init__(self, dram: Tier, disk: Tier, counters: Counters, hazard: Hazard, now: Callable[[], int]) -> None:
        self._dram, self._disk, self._index = dram, disk, dram.index
        self._counters, self._hazard, self._now = counters, hazard, now
        self.backlog = dram.backlog = Backlog()
        self.allowance: Allowance | None = None
        self.wanted = np.zeros(1, np.bool_)  # In a whole unit of the disk's granularity
        self.dropped = np.zeros(1, np.bool_)  # Meant for the disk, and did not get there

    def grow(self, size: int) -> None:
        self.wanted, self.dropped = grown(self.wanted, size), grown(self.dropped, size)
        self.backlog.grow(size)

    def follow(self, budget: int | None) -> None:
        if budget != (self.allowance and self.allowance.budget):
            self.allowance = None if budget is None else Allowance(budget, self._now())

    def want(self, rows: Rows, prompt: Prompt | None = None) -> None:
        """Queue those of the rows that only DRAM holds. Each must come after its prefix."""
        disk = self._disk
        if disk.is_last and len(rows := rows[self._dram.holds(rows) & ~disk.holds(rows)]):
            self.wanted[rows] = True
            rows = rows[disk.fresh(rows, self._now()) & ~self.backlog.unwritten[rows]]
            if self.allowance and len(rows):
                paid = self._pay(self.allowance, rows, prompt)
                self._drop(rows[~paid & ~self.dropped[rows]])
                self.wanted[rows], rows = paid, rows[paid]
            self.backlog.write(rows)

    def _pay(self, allowance: Allowance, rows: Rows, prompt: Prompt | None) -> Mask:
        """Pay for the first rows, as far as the budget goes. Those of named caches are never refused."""
        sizes, depths, now = self._dram.sizes(rows), self._index.depth[rows], self._now()
        paid = np.cumsum(sizes) <= allowance.left(now)
        if prompt:
            if prompt.disk_length is None:
                prompt.disk_length = self._worth_writing(allowance, prompt, int(depths[0]), now)
            paid &= depths < prompt.disk_length
            if not paid.all():  # No tail is written without its head.
                prompt.disk_length = 0
        paid |= self._disk.pinned(rows)
        allowance.spend(int(sizes[paid].sum()))
        return paid

    def _worth_writing(self, allowance: Allowance, prompt: Prompt, start: int, now: int) -> int:
        """All of the prompt, or only the fork that it starts from, or nothing."""
        for thread in reversed(prompt.threads):
            size = (thread.length - start) * prompt.owner.namespace.block_bytes
            if size > 0 and allowance.favors(self._hazard.chance(thread.slot, self._disk.rules.ttl), size, now):
                return thread.length
        return 0

    def flush(self) -> int:
        """Queue all that belongs on disk and is not there, and return the backlog's ticket."""
        rows = self._dram.heap.members()
        self.want(self.hottest_first(rows[self.wanted[rows] & ~self._disk.holds(rows)]))
        return self.backlog.flush()

    def hottest_first(self, rows: Rows) -> Rows:
        return rows[np.lexsort((self._index.depth[rows], -self._disk.ranks(rows)))]

    def written(self, rows: Rows, sizes: NDArray[np.int64]) -> None:
        self._disk.admit(rows, sizes)
        if self.allowance:  # They were paid for at their size before compression.
            self.allowance.spend(int((sizes - self._dram.sizes(rows)).sum()))
        self.wanted[rows], self.dropped[rows] = True, False
        self.backlog.settle(rows)

    def not_written(self, rows: Rows) -> None:
        """Count the blocks as dropped, once. Only another use sends them to the disk again."""
        if self.backlog.count:
            rows = rows[self.backlog.unwritten[rows]]
            self._drop(rows)
            self.backlog.settle(rows)

    def _drop(self, rows: Rows) -> None:
        self._counters.dropped_tokens += int(self._dram.owners.block_tokens[self._index.namespace[rows]].sum())
        self.wanted[rows], self.dropped[rows] = False, True
