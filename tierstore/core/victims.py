"""Chooses the blocks that a tier gives up for room. It removes none."""

import numpy as np
from numpy.typing import NDArray

from tierstore.core.claims import CLAIMED
from tierstore.core.history import Thread
from tierstore.core.index import NO_ROWS, Mask, Rows
from tierstore.core.tier import Tier
from tierstore.keys import BLOCK_TOKENS

_MOST_ROUNDS = 4  # Claims are cut by the block, so blocks of mixed sizes may take more than one round
_QUICK_SCAN = 1 << 16  # Rows


def victims(tier: Tier, size: int, tenant: str | None = None, spare: NDArray[np.int64] | None = None) -> Rows:
    """The first rows, of one tenant's or of all, that free `size` bytes, to the end of a unit, or all there are.

    Rows that are leased or pinned are passed over, and so are those whose time of last use is in `spare`, sorted.
    """
    if size <= 0:
        return NO_ROWS
    if tier.claims and tenant is None and _all_claimed(tier):  # The usual case, which needs no first look
        tier.release(-(-size * tier.heap.count // tier.used_bytes), [])
    rows = _lowest(tier, size, tenant, spare)
    for _ in range(_MOST_ROUNDS if tier.claims and tenant is None else 0):
        claimed = int(np.count_nonzero(tier.heap.rank[rows] >= CLAIMED))
        if not claimed or not tier.release(claimed, []):
            break
        rows = _lowest(tier, size, tenant, spare)
    return rows


def weigh(tier: Tier, threads: list[Thread], count: int, size: int) -> int:
    """Cut claims to make room for `count` blocks that threads offer, theirs among them. Return how deep theirs go."""
    assert tier.claims
    missing = count * size - tier.space.free
    if not _all_claimed(tier):
        rows = _lowest(tier, missing, None, None)
        missing -= int(tier.sizes(rows[tier.heap.rank[rows] < CLAIMED]).sum())
    tier.release(-(-missing // size), threads)
    return max(map(tier.claims.length, threads))


def _all_claimed(tier: Tier) -> bool:
    return tier.used_bytes > 0 and bool(tier.heap.rank[tier.heap.first()] >= CLAIMED)


def _lowest(tier: Tier, size: int, tenant: str | None, spare: NDArray[np.int64] | None) -> Rows:
    limit = size * tier.heap.count // max(1, tier.used_bytes) + tier.unit(BLOCK_TOKENS) + 1
    while True:
        rows = tier.heap.lowest(limit) if tenant is None else _lowest_of(tier, tenant, limit)
        last_try = len(rows) < limit
        rows = rows[~tier.leased(rows) & ~tier.pinned(rows)]
        if spare is not None:
            used = tier.index.used[rows]
            rows = rows[spare.take(spare.searchsorted(used), mode="clip") != used]
        count = int(np.searchsorted(np.cumsum(tier.sizes(rows)), size)) + 1
        count = _end_of_unit(tier, rows, count)
        if count < len(rows) or last_try:
            return rows[:count]
        limit *= 4


def _lowest_of(tier: Tier, tenant: str, limit: int) -> Rows:
    """As `Heap.lowest`, among one tenant's rows. It reads all of a large tier's, so it keeps a list for later calls."""
    heap, own = tier.heap, np.zeros(len(tier.owner_bytes), np.bool_)
    own[tier.owners.numbers(tenant)] = True
    rows, ranks = tier.shortlists.pop(tenant, (NO_ROWS, NO_ROWS))
    rows = rows[tier.holds(rows) & (heap.rank[rows] == ranks) & own[tier.index.namespace[rows]]]
    if len(rows) < limit:
        rows, most = heap.members(), limit + heap.count // 256
        rows = rows[own[tier.index.namespace[rows]]]
        if len(rows) > most:
            ranks = heap.rank[rows]
            rows = rows[ranks <= np.partition(ranks, most)[most]]
        rows = rows[np.lexsort((-tier.index.depth[rows].astype(np.int64), heap.rank[rows]))][:most]
    if heap.count > _QUICK_SCAN:
        tier.shortlists[tenant] = rows, heap.rank[rows]
    return rows[:limit]


def trade(tier: Tier, rows: Rows, sizes: NDArray[np.int64], free: int, tenant: str | None = None) -> tuple[Mask, Rows]:
    """Which new rows fit, and the victims for them. None pushes out a block that is as high in rank and as recent.

    A block's own prefix is always both, so a prompt's tail cannot push out its head.
    """
    used, ranks, fits, taken = tier.index.used, tier.ranks(rows), sizes <= tier.capacity, 0
    if not len(rows) or sizes.sum() <= free:
        return fits, NO_ROWS
    lowest = victims(tier, int(sizes[fits].sum()) - free, tenant, spare=np.sort(used[rows]))
    if fits.all() and free + tier.where[lowest].sum() >= sizes.sum() and used[lowest].max() < used[rows].min():
        return fits, lowest
    for i in np.flatnonzero(fits).tolist():
        while free < sizes[i] and taken < len(lowest):
            victim = lowest[taken]
            if tier.heap.rank[victim] >= ranks[i] and used[victim] >= used[rows[i]]:
                break
            free += tier.where[victim]
            taken += 1
        fits[i] = free >= sizes[i]
        free -= sizes[i] * fits[i]
    return fits, lowest[: _end_of_unit(tier, lowest, taken)]


def _end_of_unit(tier: Tier, rows: Rows, count: int) -> int:
    """Extend the first `count` victims over the rest of the last one's unit, as far as it was used together."""
    depth, rank = tier.index.depth, tier.heap.rank
    while 0 < count < len(rows):
        last, parent = rows[count - 1], rows[count]
        unit = tier.unit(int(tier.owners.block_tokens[tier.index.namespace[last]]))
        if not depth[last] % unit or rank[parent] != rank[last] or depth[parent] + 1 != depth[last]:
            break
        count += 1
    return count
