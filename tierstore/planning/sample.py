"""Made-up traffic, for trying the commands without a trace."""

import itertools
import random
from collections.abc import Iterator

from tierstore.planning.traces import Request

_BLOCK_TOKENS = 256
_TOKEN_BYTES = 128 << 10  # An 8B model's


def sample(conversations: int = 600, seconds: float = 4 * 3600, seed: int = 0) -> Iterator[Request]:
    """Three applications, each with a system prompt: one-off questions on long texts, slow chats and quick agents."""
    draw, ids = random.Random(seed), itertools.count()

    def blocks(mean: float) -> list[int]:
        return list(itertools.islice(ids, 1 + int(draw.expovariate(1 / mean))))

    # The system prompt, the blocks in the first turn, the chance of another turn, and the median seconds before it
    applications = [(blocks(2), 60, 0.05, 60), (blocks(4), 8, 0.7, 120), (blocks(20), 20, 0.93, 15)]
    for _ in range(conversations):
        system, first, goes_on, gap = draw.choices(applications, [5, 4, 1])[0]
        time, prompt = draw.uniform(0, seconds), system + blocks(first)
        while time < seconds:
            tokens = len(prompt) * _BLOCK_TOKENS + draw.randrange(_BLOCK_TOKENS)
            yield Request.of(time, tokens, prompt, _BLOCK_TOKENS, _BLOCK_TOKENS * _TOKEN_BYTES)
            if draw.random() > goes_on:
                break
            time, prompt = time + gap * draw.lognormvariate(0, 0.8), prompt + blocks(2)
