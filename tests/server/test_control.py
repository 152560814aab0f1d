"""Per-request ttls, breakpoints, profiles and keep_warm."""

import pytest

import tierstore
from tests.data import LAYOUT, eventually, load_exact, prompt

HOUR = 3600


@pytest.fixture(params=["with a disk", "without"])
def open_store(request, embed):
    """The last tier's ttl is an hour."""
    if request.param == "without":
        return lambda **sections: embed(disk={"capacity": 0}, dram={"ttl": HOUR}, **sections)
    return lambda **sections: embed(disk={"ttl": HOUR}, dram={"ttl": 600}, **sections)


def stored(client, seed=1, length=256, **control):
    cache, (tokens, kv) = client.cache("m", LAYOUT), prompt(seed, length)
    cache.store(tokens, kv, **control)
    client.flush()
    return cache, tokens, kv


@pytest.mark.parametrize("ttl", [10, 5 * HOUR])
def test_a_requests_ttl_replaces_the_last_tiers_and_use_refreshes_it(open_store, clock, ttl):
    cache, tokens, kv = stored(open_store(), ttl=ttl)
    for _ in range(2):
        clock.seconds += ttl - 1
        assert load_exact(cache, tokens, kv).tokens == 256
    clock.seconds += ttl + 1
    assert cache.lookup(tokens).tokens == 0


def test_the_operator_caps_it(open_store, clock):
    cache, tokens, _ = stored(open_store(control={"max_ttl": "2h"}), ttl="never")
    clock.seconds += 2 * HOUR - 1
    assert cache.lookup(tokens).tokens == 256
    clock.seconds += 2
    assert cache.lookup(tokens).tokens == 0


def test_a_block_keeps_the_longest_ttl_that_was_asked_for(open_store, clock):
    cache, tokens, kv = stored(open_store(), ttl=10)
    cache.store(tokens[:192], kv[:, :, :192])
    cache.touch(tokens[:64], ttl="3h")
    cache.store(tokens, kv, ttl=5)
    for seconds, left in ((8, 256), (4, 192), (HOUR, 64), (2 * HOUR, 0)):
        clock.seconds += seconds
        assert cache.lookup(tokens).tokens == left


def test_each_breakpoint_has_its_own_ttl(open_store, clock):
    cache, tokens, _ = stored(open_store(), length=512, breakpoints={130: "2h", 256: "5m"}, ttl="1m")
    for seconds, left in ((50, 512), (20, 256), (300, 128), (2 * HOUR, 0)):
        clock.seconds += seconds
        assert cache.lookup(tokens).tokens == left


def test_a_ttl_survives_a_restart(embed, clock):
    with embed(disk={"ttl": HOUR}) as client:
        _, tokens, kv = stored(client, breakpoints=[(128, "9h")], ttl=60)
    clock.seconds += 8 * HOUR
    assert load_exact(embed(disk={"ttl": HOUR}).cache("m", LAYOUT), tokens, kv).tokens == 128


@pytest.mark.parametrize("transport", ["shm", "stream"])
def test_nothing_is_stored_past_the_last_breakpoint_or_with_no_store(serve, transport):
    with tierstore.connect(serve().address, transport=transport) as client:
        cache, (tokens, kv) = client.cache("m", LAYOUT), prompt(1, 256)
        assert cache.store(tokens, kv, no_store=True).tokens == 0
        assert cache.store(tokens, kv, breakpoints={128: "1h"}).tokens == 128
        assert cache.store(tokens, kv, no_store=True).usage == tierstore.Usage(read=128, uncached=128)
        assert load_exact(cache, tokens, kv).tokens == client.stats()["stored_tokens"] == 128


@pytest.mark.parametrize(
    ("control", "cause"),
    [
        ({"ttl": 0}, "above zero"),
        ({"ttl": "soon"}, "soon"),
        ({"ttl": float("nan")}, "nan"),
        ({"breakpoints": {64 * n: 60 for n in range(1, 6)}}, "limit of 4"),
        ({"breakpoints": {64: "1m", 128: "1h"}}, "longer ttl"),
        ({"breakpoints": {64: "1m"}, "ttl": "1h"}, "longer ttl"),
        ({"breakpoints": [64]}, "pairs"),
        ({"breakpoints": {-64: 1}}, "length"),
        ({"no_store": "no"}, "true or false"),
    ],
)
def test_bad_control_is_refused_by_name(embed, control, cause):
    with pytest.raises(ValueError, match=cause):
        stored(embed(disk={"capacity": 0}), **control)


@pytest.mark.parametrize(
    ("profile", "length", "hit", "lifetime"),
    [
        ("anthropic", 1000, 0, 0),
        ("anthropic", 1100, 1088, 300),
        ("openai", 1279, 1152, 600),
        ("deepseek", 100, 64, 6 * HOUR),
        ("gemini", 1024, 1024, 300),
        ("qwen", 300, 256, 300),
    ],
)
def test_a_profile_sets_the_minimum_the_step_and_the_lifetime(embed, clock, profile, length, hit, lifetime):
    cache, tokens, kv = stored(embed(profile=profile, disk={"capacity": 0}), length=length)
    assert load_exact(cache, tokens, kv).tokens == hit
    clock.seconds += lifetime * 0.99
    assert cache.lookup(tokens).tokens == hit
    clock.seconds += lifetime * 0.02
    assert cache.lookup(tokens).tokens == 0


def test_a_shared_prefix_under_the_minimum_does_not_hit_and_use_does_not_pass_max_age(embed, clock):
    cache, tokens, _ = stored(embed(profile="openai"), length=2048)
    hit = cache.lookup([*tokens[:1000], *range(2000)])
    assert (hit.tokens, hit.miss.reason, hit.miss.block) == (0, "diverged", 15)
    for minutes in range(9, 64, 9):
        clock.seconds += 9 * 60
        assert cache.touch(tokens).tokens == (2048 if minutes < 60 else 0)


def test_keep_warm_holds_a_prefix_in_dram_until_its_time_is_up(embed, clock):
    client = embed(dram={"ttl": 100}, disk={"ttl": 200})
    cache, tokens, _ = stored(client)
    cache.evict(tokens, "dram")
    assert cache.keep_warm(tokens, 1000).tokens == 256
    eventually(lambda: cache.lookup(tokens).tiers["dram"] == 256)
    other = client.cache("other", LAYOUT)
    for seed in range(4):  # A sweep has run once an expired block has gone.
        other.store(*prompt(seed, 64), ttl=1)
        clock.seconds += 60
        eventually(lambda: client.namespaces("other")["namespaces"][0]["tokens"]["dram"] == 0)
        other.store(*prompt(seed, 64), ttl=1)
        clock.seconds += 2
        eventually(lambda: client.namespaces("other")["namespaces"][0]["tokens"]["dram"] == 0)
        assert cache.lookup(tokens).tiers["dram"] == 256
    cache.keep_warm(tokens, 0)
    clock.seconds += 201
    assert cache.lookup(tokens).tokens == 0
