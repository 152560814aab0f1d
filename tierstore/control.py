"""What one request asks of the cache."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import TypeAlias

from tierstore.times import parse_seconds

MAX_BREAKPOINTS = 4

Time: TypeAlias = float | str  # Seconds, or as in the config: "5m", "1h"
Breakpoints: TypeAlias = Mapping[int, Time] | Iterable[tuple[int, Time]]


@dataclass(frozen=True)
class Control:
    """Make one with `Control.of`. Times are in seconds, and a `ttl` of 0 names none."""

    ttl: float = 0
    breakpoints: tuple[tuple[int, float], ...] = ()  # Prefix lengths in tokens, each with its ttl
    no_store: bool = False

    @classmethod
    def of(cls, ttl: Time | None = None, breakpoints: Breakpoints = (), no_store: bool = False) -> "Control":
        """Check and convert. Tokens past the last breakpoint are stored only if there is a `ttl` for them."""
        if ttl is None and breakpoints == () and no_store is False:
            return NO_CONTROL
        try:
            pairs = dict(breakpoints)
        except (TypeError, ValueError):
            raise ValueError("breakpoints must be pairs of a length in tokens and a ttl") from None
        if len(pairs) > MAX_BREAKPOINTS:
            raise ValueError(f"{len(pairs)} breakpoints are past the limit of {MAX_BREAKPOINTS}")
        for tokens in pairs:
            if not isinstance(tokens, Integral) or isinstance(tokens, bool) or not 0 < int(tokens) < 1 << 63:
                raise ValueError(f"a breakpoint's length must be a number of tokens above zero, not {tokens!r:.40}")
        if not isinstance(no_store, bool):
            raise ValueError(f"no_store must be true or false, not {no_store!r:.40}")
        seconds = 0 if ttl is None else parse_seconds(ttl)
        points = tuple((int(tokens), parse_seconds(pairs[tokens])) for tokens in sorted(pairs))
        if any(head < tail for head, tail in pairwise([*(time for _, time in points), seconds])):
            raise ValueError("a longer prefix cannot have a longer ttl than a shorter one, without which it cannot hit")
        return cls(seconds, points, no_store)

    def blocks_to_store(self, blocks: int, block_tokens: int) -> int:
        if self.no_store:
            return 0
        return min(blocks, self.breakpoints[-1][0] // block_tokens) if self.breakpoints and not self.ttl else blocks


NO_CONTROL = Control()
