"""What a replay's hits are worth, in time and in money."""

from dataclasses import dataclass

import numpy as np

from tierstore.config import GIB
from tierstore.config.sections import PricesConfig
from tierstore.planning.replay import Outcome


@dataclass(frozen=True)
class Hardware:
    """What a trace cannot tell."""

    prefill_tokens_per_second: float
    hbm_bytes_per_second: int
    dram_bytes_per_second: int
    disk_bytes_per_second: int
    compression: float

    def first_token(self, outcome: Outcome) -> dict[str, float]:
        """Seconds to load each request's hit and prefill the rest, with no queue."""
        speeds = np.array([self.hbm_bytes_per_second, self.dram_bytes_per_second, self.disk_bytes_per_second])
        uncached = outcome.tokens / self.prefill_tokens_per_second
        seconds = (outcome.tokens - outcome.served.sum(1)) / self.prefill_tokens_per_second
        seconds += (outcome.served / speeds).sum(1) * outcome.token_bytes
        p50, p99 = np.percentile(seconds, [50, 99]).tolist()
        return {"mean": float(seconds.mean()), "p50": p50, "p99": p99, "mean_without_cache": float(uncached.mean())}


@dataclass(frozen=True)
class Rent:
    """The price of a GiB for a month."""

    dram: float
    disk: float

    def of(self, capacities: dict[str, int]) -> float:
        return (capacities["dram"] * self.dram + capacities.get("disk", 0) * self.disk) / GIB


def bill(outcome: Outcome, prices: PricesConfig) -> dict[str, float]:
    """For the prompts' tokens. A trace has no named caches and asks for no ttl, so no other price applies."""
    tokens, read = int(outcome.tokens.sum()), int(outcome.served.sum())
    written = int(np.minimum(outcome.stored, outcome.tokens - outcome.served.sum(1)).sum())
    weighted = tokens - read - written + read * prices.read + written * prices.write
    return {"cost": weighted * prices.input / 1e6, "cost_without_cache": tokens * prices.input / 1e6}
