"""`disk.write_budget`."""

from tests.data import BLOCK, LAYOUT, load_exact, prompt
from tests.planning.traffic import KIB, chats_among_one_offs, config_of, trace_of
from tierstore.planning.replay import replay
from tierstore.tiers.disk.format import footprint

DAY = 24 * 3600


def on_disk(client):
    client.flush()
    return client.stats()["tiers"]["disk"]["tokens"] // 64


def test_budget_starts_with_ten_minutes_worth_and_the_rest_is_served_from_dram(embed, clock):
    client = embed(disk={"write_budget": 144 * 10 * BLOCK + 144})
    cache, (tokens, kv) = client.cache("m", LAYOUT), prompt(1, 16 * 64)
    assert cache.store(tokens, kv).tokens == load_exact(cache, tokens, kv).tokens == 16 * 64
    assert (on_disk(client), client.stats()["dropped_tokens"]) == (10, 6 * 64)
    clock.seconds += 1200
    cache.touch(tokens)
    assert on_disk(client) == 16
    cache.evict(tokens, "dram")
    assert load_exact(cache, tokens, kv).tiers["disk"] == 16 * 64


def test_no_more_than_a_days_budget_is_saved_up(embed, clock):
    client = embed(disk={"write_budget": 20 * BLOCK})
    clock.seconds += 30 * DAY
    client.cache("m", LAYOUT).store(*prompt(1, 50 * 64))
    assert on_disk(client) == 20


def test_named_cache_reaches_the_disk_with_no_budget_at_all(embed):
    client = embed(disk={"write_budget": 0})
    cache, (tokens, kv) = client.cache("m", LAYOUT), prompt(1, 256)
    cache.store(*prompt(2, 256))
    cache.store(tokens, kv)
    assert on_disk(client) == 0
    cache.create_named("manual", tokens, ttl="1h")
    assert on_disk(client) == 4


def test_short_budget_goes_to_the_prompts_that_come_back():
    """One written block in twenty is a chat's, and the budget is for one in eight."""
    trace = trace_of(chats_among_one_offs(1200))

    def outcome(**budget):
        return replay(trace.requests, config_of(60, disk={"capacity": "1GiB", **budget}))

    free = outcome()
    allowed = free.disk_bytes // 8
    short = outcome(write_budget=allowed // KIB * footprint(KIB) * DAY // (1200 + 600))
    assert short.disk_bytes <= allowed * 1.01 and short.disk_bytes >= 0.5 * allowed > 500 * KIB
    assert short.hit_rate() > 0.85 * free.hit_rate()
