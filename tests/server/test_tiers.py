"""How blocks move between DRAM and disk, under pressure and with time."""

import pytest

from tests.data import BLOCK, LAYOUT, eventually, leased, load_exact, prompt

NO_DISK = {"capacity": 0}


def test_tiers_say_where_each_block_was_and_a_load_promotes(embed):
    cache = embed().cache("m", LAYOUT)
    tokens, kv = prompt(1, 640)
    cache.store(tokens, kv)
    assert cache.evict(tokens, "dram").tokens == 640
    assert cache.lookup(tokens).tiers == {"dram": 0, "disk": 640}
    assert load_exact(cache, tokens[:256], kv).tiers == {"dram": 0, "disk": 256}
    assert load_exact(cache, tokens, kv).tiers == {"dram": 256, "disk": 384}
    assert load_exact(cache, tokens, kv).tiers == {"dram": 640, "disk": 0}


def test_prefetch_promotes_without_counting_a_hit(embed):
    client = embed()
    cache = client.cache("m", LAYOUT)
    tokens, kv = prompt(1, 640)
    cache.store(tokens, kv)
    cache.evict(tokens, "dram")
    assert cache.prefetch(tokens).tiers == {"dram": 0, "disk": 640}
    eventually(lambda: cache.lookup(tokens).tiers["dram"] == 640)
    assert client.stats()["hit_tokens"] == 0
    assert load_exact(cache, tokens, kv).tokens == 640


@pytest.mark.parametrize("tier", ["dram", "disk"])
@pytest.mark.parametrize(("policy", "victim"), [("lru", 1), ("lfu", 2), ("fifo", 0)])
def test_each_policy_picks_its_own_victim(embed, tier, policy, victim):
    if tier == "dram":
        client = embed(dram={"capacity": 96 * BLOCK, "policy": policy}, disk=NO_DISK)
    else:
        client = embed(disk={"capacity": 123 * BLOCK, "policy": policy})
    cache, prompts = client.cache("m", LAYOUT), [prompt(seed, 32 * 64) for seed in range(4)]
    for tokens, kv in prompts[:3]:
        cache.store(tokens, kv)
        client.flush()
    for used in (1, 1, 1, 0, 0, 2):
        cache.touch(prompts[used][0])
    cache.store(*prompts[3])
    for tokens, _ in prompts if tier == "disk" else ():
        cache.evict(tokens, "dram")
    held = [load_exact(cache, *each).tokens for each in prompts]
    assert held.pop(victim) < 256
    assert held == [2048] * 3


@pytest.mark.parametrize("policy", ["lru", "lfu", "fifo"])
def test_eviction_takes_the_tail_of_a_prompt_that_grew(embed, policy):
    cache = embed(dram={"capacity": 10 * BLOCK, "policy": policy}, disk=NO_DISK).cache("m", LAYOUT)
    tokens, kv = prompt(1, 640)
    cache.store(tokens[:320], kv[:, :, :320])
    cache.store(tokens, kv)
    cache.store(*prompt(2, 192))
    assert load_exact(cache, tokens, kv).tokens == 448


def test_lookup_changes_nothing(embed, clock):
    cache = embed(dram={"capacity": 4 * BLOCK, "ttl": 10}, disk=NO_DISK).cache("m", LAYOUT)
    first, second, third = (prompt(seed, 128) for seed in range(3))
    cache.store(*first)
    cache.store(*second)
    cache.lookup(first[0])
    cache.store(*third)
    assert cache.lookup(first[0]).tokens == 0
    clock.seconds += 9
    assert cache.lookup(second[0]).tokens == 128
    clock.seconds += 2
    assert cache.lookup(second[0]).tokens == 0


@pytest.mark.parametrize("use", ["load", "touch", "store"])
def test_use_restarts_the_ttl_but_never_revives(embed, clock, use):
    cache = embed(dram={"ttl": 10}, disk=NO_DISK).cache("m", LAYOUT)
    tokens, kv = prompt(1, 128)
    cache.store(tokens, kv)
    for _ in range(3):
        clock.seconds += 9
        getattr(cache, use)(tokens, *([prompt(9, 128)[1]] if use == "store" else []))
    assert load_exact(cache, tokens, kv).tokens == 128
    clock.seconds += 11
    assert cache.touch(tokens).tokens == cache.load(tokens).tokens == 0


def test_block_that_expires_in_dram_stays_on_disk_until_its_ttl(embed, clock):
    client = embed(dram={"ttl": 10}, disk={"ttl": 100})
    cache = client.cache("m", LAYOUT)
    tokens, kv = prompt(1, 256)
    cache.store(tokens, kv)
    clock.seconds += 11
    assert cache.lookup(tokens).tokens == 256
    client.flush()
    assert load_exact(cache, tokens, kv).tiers == {"dram": 0, "disk": 256}
    clock.seconds += 101
    assert cache.load(tokens).tokens == 0
    eventually(lambda: not any(tier["used_bytes"] for tier in client.stats()["tiers"].values()))
    assert client.stats()["tiers"]["disk"]["expired_blocks"] == 4


def test_max_age_counts_from_the_first_store(embed, clock):
    client = embed(dram={"max_age": 10}, disk={"max_age": 30})
    cache = client.cache("m", LAYOUT)
    tokens, kv = prompt(1, 128)
    cache.store(tokens, kv)
    client.flush()
    for tiers in ({"dram": 128, "disk": 0}, *[{"dram": 0, "disk": 128}] * 2, {"dram": 0, "disk": 0}):
        clock.seconds += 8
        assert load_exact(cache, tokens, kv).tiers == tiers
    newer = prompt(2, 128)[1]
    cache.store(tokens, newer)
    assert load_exact(cache, tokens, newer).tokens == 128


def test_last_use_survives_a_restart(embed, clock):
    used, idle = prompt(1, 128), prompt(2, 128)
    with embed(disk={"ttl": 100}) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(*used)
        cache.store(*idle)
        client.flush()
        clock.seconds += 90
        cache.touch(used[0])
    clock.seconds += 20
    cache = embed(disk={"ttl": 100}).cache("m", LAYOUT)
    assert [load_exact(cache, *each).tokens for each in (used, idle)] == [128, 0]


@pytest.mark.parametrize(
    ("dram", "disk", "stored", "tiers", "after_restart"),
    [
        (256, 64, 448, {"dram": 256, "disk": 192}, 448),
        (64, 256, 448, {"dram": 448, "disk": 0}, 256),
        (256, 128, 384, {"dram": 256, "disk": 128}, 384),
    ],
)
def test_a_tier_admits_only_whole_units(embed, dram, disk, stored, tiers, after_restart):
    tokens, kv = prompt(1, 500)
    with embed(dram={"granularity": dram}, disk={"granularity": disk}) as client:
        cache = client.cache("m", LAYOUT)
        assert cache.store(tokens, kv).tokens == stored
        assert client.flush().dropped == 0
        assert [load_exact(cache, tokens, kv).tiers for _ in range(2)] == [tiers] * 2
    assert load_exact(embed().cache("m", LAYOUT), tokens, kv).tokens == after_restart


def test_eviction_takes_whole_units(embed):
    cache = embed(dram={"capacity": 14 * BLOCK, "granularity": 256}, disk=NO_DISK).cache("m", LAYOUT)
    tokens, kv = prompt(1, 768)
    cache.store(tokens, kv)
    cache.store(*prompt(2, 256))
    assert cache.lookup(tokens).tokens == 512


@pytest.mark.parametrize("dram_blocks", [1, 2, 7, 32])
def test_prompt_larger_than_dram_streams_through_it(embed, dram_blocks):
    client = embed(dram={"capacity": dram_blocks * BLOCK})
    cache = client.cache("m", LAYOUT)
    tokens, kv = prompt(1, 100 * 64)
    assert cache.store(tokens, kv).tokens == 6400
    assert load_exact(cache, tokens, kv).tokens == 6400
    assert client.flush().dropped == 0
    assert leased(client) == 0


@pytest.mark.parametrize(
    ("dram", "disk", "least"),
    [(8 * BLOCK, 0, 8), (BLOCK - 1, "8MiB", 0), (8 * BLOCK, "4MiB", 45), ("4MiB", "1MiB", 64)],
)
def test_store_larger_than_every_tier_keeps_the_prefix_that_fits(embed, dram, disk, least):
    cache = embed(dram={"capacity": dram}, disk={"capacity": disk}).cache("m", LAYOUT)
    tokens, kv = prompt(1, 200 * 64)
    kept = cache.store(tokens, kv).tokens
    assert least * 64 <= kept < len(tokens)
    assert [load_exact(cache, tokens, kv).tokens for _ in range(2)] == [kept] * 2


def test_flush_counts_what_the_disk_could_not_take(embed):
    tokens, kv = prompt(1, 64 * 64)
    with embed(disk={"capacity": "1MiB"}) as client:
        client.cache("m", LAYOUT).store(tokens, kv)
        dropped = client.flush().dropped
        assert client.flush().dropped == 0
    kept = load_exact(embed().cache("m", LAYOUT), tokens, kv).tokens
    assert kept > 0
    assert kept + dropped == len(tokens)


def test_evicted_blocks_stay_evicted_after_a_restart(embed):
    tokens, kv = prompt(1, 256)
    with embed() as client:
        cache = client.cache("m", LAYOUT)
        cache.store(tokens, kv)
        client.flush()
        assert cache.evict(tokens).tokens == 256
    assert embed().cache("m", LAYOUT).lookup(tokens).tokens == 0
