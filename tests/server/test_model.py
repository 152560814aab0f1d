"""The store under random and concurrent use."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tierstore
from tests.data import BLOCK, LAYOUT, eventually, leased, load_exact, noise, same

ODD = tierstore.Layout.mla(3, 100, torch.float32)


def path_tokens(path):
    return [token for step in path for token in [step] * 64]


def path_kv(layout, path, salt=0):
    """Each block's bytes follow from the whole path up to it."""
    blocks = [noise(layout, 64, hash((salt, *path[: i + 1])) % 2**63) for i in range(len(path))]
    return torch.cat(blocks, layout.token_dim)


@pytest.mark.parametrize("seed", range(3))
def test_store_with_room_for_all_agrees_with_a_plain_model(embed, clock, seed):
    choose, settings = random.Random(seed), {"dram": {"ttl": 20}, "disk": {"ttl": 50}}
    client, held = embed(**settings), {}  # By tenant and path: the salt of the bytes, and the last use
    for step in range(250):
        tenant, path = choose.choice("ab"), tuple(choose.choices(range(2), k=choose.randint(1, 4)))
        cache, tokens = client.cache("m", LAYOUT, tenant=tenant), path_tokens(path)
        names = [(tenant, path[: i + 1]) for i in range(len(path))]
        run = next((i for i, name in enumerate(names) if name not in held), len(names))
        action = choose.choices(
            ["store", "load", "touch", "evict", "demote", "clear", "wait", "restart"], [20, 20, 8, 4, 6, 1, 8, 1]
        )[0]
        assert cache.lookup(tokens).tokens == run * 64
        if action == "store":
            assert cache.store(tokens, path_kv(LAYOUT, path, step)).tokens == len(tokens)
            held |= {name: (held.get(name, [step])[0], clock.seconds) for name in names}
        elif action in ("load", "touch"):
            hit = getattr(cache, action)(tokens)
            assert hit.tokens == run * 64
            for i, name in enumerate(names[:run]):
                held[name] = (held[name][0], clock.seconds)
                if action == "load":
                    assert same(hit.kv[:, :, i * 64 : i * 64 + 64], path_kv(LAYOUT, name[1], held[name][0])[:, :, -64:])
        elif action == "evict":
            assert cache.evict(tokens).tokens == 64 * sum(held.pop(name, None) is not None for name in names)
        elif action == "demote":
            cache.evict(tokens, "dram")
        elif action == "clear":
            cache.clear()
            held = {name: value for name, value in held.items() if name[0] != tenant}
        elif action == "wait":
            clock.seconds += 11
            held = {name: value for name, value in held.items() if clock.seconds - value[1] < 50}
        else:
            client.close()
            client = embed(**settings)


@pytest.mark.parametrize("policy", ["lru", "lfu", "fifo"])
def test_threads_that_overfill_every_tier_never_get_a_wrong_byte(serve, policy):
    daemon = serve(dram={"capacity": 24 * BLOCK, "policy": policy}, disk={"capacity": "6MiB", "policy": policy})

    def work(seed):
        choose, hits = random.Random(seed), 0
        for _ in range(150):
            cache = choose.choice(caches)
            path = tuple(choose.choices(range(2), k=choose.randint(1, 9)))
            tokens, kv, action = path_tokens(path), path_kv(cache.layout, path), choose.random()
            if action < 0.45:
                cache.store(tokens, kv)
            elif action < 0.9:
                hits += load_exact(cache, tokens, kv).tokens
            elif action < 0.99:
                cache.evict(tokens, choose.choice([None, "dram", "disk"]))
            else:
                cache.clear()
        return hits

    with (
        tierstore.connect(daemon.address, timeout=30) as client,
        tierstore.connect(daemon.address, timeout=30, transport="stream") as far,
    ):
        caches = [each.cache("m", layout) for each in (client, far) for layout in (LAYOUT, ODD)]
        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(work, range(6)))
        client.flush()
        eventually(lambda: leased(client) == 0)
        stats = client.stats()
        assert stats["tiers"]["disk"]["hit_tokens"] > 0
        assert (stats["corrupt_blocks"], stats["disk_errors"], client.failures, far.failures) == (0, 0, 0, 0)
        client.clear("m")
        whole = list(range(24 * 64))
        assert (
            caches[0].store(whole, noise(LAYOUT, len(whole))).tokens
            == client.stats()["tiers"]["dram"]["tokens"]
            == len(whole)
        )
    assert "Traceback" not in daemon.log.read_text()
