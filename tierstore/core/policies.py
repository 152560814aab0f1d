"""Eviction policies. A policy ranks blocks; the lowest rank is evicted first, and among equals the deepest.

A use of a block is a use of all before it, so no policy here ranks a block above its own prefix.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_USES = 1023
_TIME_BITS = 53


@dataclass(frozen=True)
class Policy:
    # From the time of a block's last use, in microseconds, and its number of uses.
    rank: Callable[[NDArray[Any], NDArray[Any]], NDArray[np.int64]]
    # If false, a block is ranked when it enters the tier, and again only when a prompt adds blocks after it.
    follows_use: bool = True
    # If true, blocks that no thread claims rank below all others, and claims are cut by what the traffic has taught.
    learns: bool = False


POLICIES = {
    "adaptive": Policy(lambda used, uses: used, learns=True),
    "lru": Policy(lambda used, uses: used),
    "lfu": Policy(lambda used, uses: uses.astype(np.int64) << _TIME_BITS | used),
    "fifo": Policy(lambda used, uses: used, follows_use=False),
}
