"""Prompts and KV for tests, and ways to check them."""

import time

import torch

import tierstore

LAYOUT = tierstore.Layout(layers=2, kv_heads=2, head_dim=64, dtype=torch.bfloat16)
BLOCK = LAYOUT.block_bytes  # 64 KiB


def noise(layout, tokens, seed=0, device="cpu"):
    """Every bit pattern, NaNs included. It does not compress."""
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(256, (tokens * layout.token_bytes,), dtype=torch.uint8, generator=generator)
    return data.to(device).view(layout.dtype).view(layout.shape(tokens))


def prompt(seed, tokens, layout=LAYOUT):
    """Tokens that share no prefix with another seed's, and their KV."""
    return [seed, *range(1, tokens)], noise(layout, tokens, seed)


def same(a, b):
    """Equal bit for bit."""
    return (
        a.shape == b.shape
        and a.dtype == b.dtype
        and torch.equal(*(t.cpu().contiguous().view(-1).view(torch.uint8) for t in (a, b)))
    )


def load_exact(cache, tokens, kv):
    """Load, check that whatever hit is right, and return the hit."""
    hit = cache.load(tokens)
    assert same(hit.kv, kv.narrow(cache.layout.token_dim, 0, hit.tokens))
    assert sum(hit.tiers.values()) == hit.tokens
    return hit


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def leased(client):
    return sum(tier["leased_blocks"] for tier in client.stats()["tiers"].values())
