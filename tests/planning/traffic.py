"""Small traces and configs. A block is 64 tokens, and 1 KiB."""

import itertools
import random

from tierstore.config import load_config
from tierstore.planning.traces import Request, Trace

KIB = 1024


def trace_of(prompts):
    """From pairs of a time and a list of ids."""
    return Trace(Request.of(seconds, 64 * len(ids), ids, 64, KIB) for seconds, ids in prompts)


def config_of(blocks, policy="lru", ttl="never", **sections):
    dram = {"capacity": blocks * KIB, "ttl": ttl, "policy": policy}
    return load_config({"hbm": {"capacity": 0}, "dram": dram, "disk": {"capacity": 0}} | sections)


def branching(count, seed, seconds_apart=1):
    """Each prompt takes a random part of a recent one, and adds to it. LRU is about the best there is for that."""
    draw, ids, prompts = random.Random(seed), itertools.count(), [[]]
    for _ in range(count):
        earlier = prompts[-1 - min(len(prompts) - 1, int(draw.expovariate(1 / 8)))]
        head = earlier[: draw.choice([len(earlier), draw.randint(0, len(earlier))])][:14]
        prompts.append(head + list(itertools.islice(ids, draw.randint(1, 4))))
    return [(i * seconds_apart, prompt) for i, prompt in enumerate(prompts[1:])]


def chats_among_one_offs(seconds, gap=40, seed=0):
    """Long prompts that never come back, one a second, and short chats of 8 turns, after one system prompt."""
    draw, ids = random.Random(seed), itertools.count(1)
    prompts = [(time, [0, *itertools.islice(ids, 24)]) for time in range(seconds)]
    for time in range(0, seconds, 10):
        chat = [0, *itertools.islice(ids, 5)]
        for _ in range(8):
            prompts.append((time, chat))
            time, chat = time + gap * draw.uniform(0.7, 1.3), [*chat, next(ids)]
    return sorted((prompt for prompt in prompts if prompt[0] < seconds), key=lambda prompt: prompt[0])
