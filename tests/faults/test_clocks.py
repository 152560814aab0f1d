"""A system clock that jumps. Only this process's view of it is changed."""

import time

import pytest

import tierstore
from tests.conftest import settings
from tests.data import LAYOUT, eventually, load_exact, prompt

YEAR = 365 * 24 * 3600


@pytest.fixture
def jump(monkeypatch):
    real = time.time

    def by(seconds):
        monkeypatch.setattr(time, "time", lambda: real() + seconds)
        monkeypatch.setattr(time, "time_ns", lambda: int((real() + seconds) * 1e9))

    return by


def test_jump_forward_empties_no_tier(jump, tmp_path):
    tokens, kv = prompt(1, 128)
    with tierstore.embedded(settings(disk={"path": tmp_path})) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(tokens, kv)
        client.flush()
        jump(YEAR)
        assert load_exact(cache, tokens, kv).tiers["dram"] == client.stats()["tiers"]["disk"]["tokens"] == 128


def test_jump_back_keeps_nothing_past_its_ttl(jump):
    tokens, kv = prompt(1, 128)
    with tierstore.embedded(settings(dram={"ttl": 1}, disk={"capacity": 0})) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(tokens, kv)
        jump(-YEAR)
        eventually(lambda: cache.lookup(tokens).tokens == 0)
        assert client.stats()["stored_tokens"] == 128


def test_clock_set_back_between_runs_revives_nothing_and_loses_nothing(embed, clock):
    rules, old, recent = {"dram": {"ttl": 10}, "disk": {"ttl": 100}}, prompt(1, 128), prompt(2, 128)
    with embed(**rules) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(*old)
        clock.seconds += 60
        cache.store(*recent)
        client.flush()
        clock.seconds += 60
        assert cache.lookup(old[0]).tokens == 0
    clock.seconds -= YEAR
    cache = embed(**rules).cache("m", LAYOUT)
    assert [load_exact(cache, *each).tokens for each in (old, recent)] == [0, 128]
    clock.seconds += 101
    assert cache.lookup(recent[0]).tokens == 0


@pytest.mark.parametrize("disk", [{}, {"capacity": 0}], ids=["disk on", "disk off"])
def test_clear_after_the_clock_was_set_back_is_durable(embed, clock, disk):
    tokens, kv = prompt(1, 128)
    with embed() as client:
        client.cache("m", LAYOUT).store(tokens, kv)
    clock.seconds -= 3600
    with embed(disk=disk) as client:
        client.cache("m", LAYOUT).clear()
    with embed() as client:
        assert client.cache("m", LAYOUT).lookup(tokens).tokens == 0
        client.cache("m", LAYOUT).store(tokens, kv)
    assert load_exact(embed().cache("m", LAYOUT), tokens, kv).tokens == 128
