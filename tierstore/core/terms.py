"""The operator's terms for requests: which prefixes may hit, how long they may be kept, and each tenant's room."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tierstore.control import Control
from tierstore.core.index import Rows


@dataclass(frozen=True)
class Terms:
    """Times are in seconds."""

    min_tokens: int = 0
    step: int = 0  # Past the minimum, a hit grows by so many tokens at a time
    ttl: float = 0  # What a store asks for if it names none; 0 leaves it to the tiers
    max_ttl: float = math.inf
    max_age: float = math.inf  # In every tier
    quotas: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # Bytes, by tenant and then tier

    def usable(self, blocks: int, block_tokens: int) -> int:
        """How many of a whole prompt's first blocks may hit."""
        spare = blocks * block_tokens - self.min_tokens
        if spare < 0:
            return 0
        return blocks - spare % self.step // block_tokens if self.step else blocks

    def ttls(self, control: Control, blocks: Rows, block_tokens: int, *, storing: bool) -> NDArray[np.float32]:
        """What a call asks for the blocks at these positions: 0 where it names nothing."""
        asked = np.full(len(blocks), control.ttl or (self.ttl if storing else 0), np.float64)
        for tokens, seconds in reversed(control.breakpoints):
            asked[blocks < tokens // block_tokens] = seconds
        return np.clip(asked, 1e-6 * (asked > 0), self.max_ttl).astype(np.float32)
