import pytest

import tierstore
from tests.conftest import settings
from tests.data import BLOCK, LAYOUT, load_exact, prompt
from tierstore.config import load_config
from tierstore.inprocess import client_of
from tierstore.server.store import Store


@pytest.fixture
def config():
    return settings(dram={"capacity": 8 * BLOCK, "ttl": 100, "policy": "lru"}, disk={"capacity": 0})


@pytest.fixture
def client(config, clock):
    with client_of(Store(load_config(config), clock, lambda: load_config(config)), 20) as client:
        yield client


def test_a_new_ttl_holds_for_what_is_cached_and_revives_nothing(client, config, clock):
    cache = client.cache("m", LAYOUT)
    for seed in (0, 1):
        cache.store(*prompt(seed, 128))
        clock.seconds += 60
    config["dram"]["ttl"] = "1h"
    assert client.reload() == {"changed": ["dram.ttl"], "need_restart": []}
    clock.seconds += 3000
    assert [load_exact(cache, *prompt(seed, 128)).tokens for seed in (0, 1)] == [0, 128]


def test_a_new_policy_and_quota_take_effect(client, config):
    cache = client.cache("m", LAYOUT, tenant="a")
    for seed in (0, 0, 0, 1):
        cache.store(*prompt(seed, 256))
    config["dram"]["policy"], config["tenants"] = "lfu", {"a": {"dram": 4 * BLOCK}}
    assert {"dram.policy", "tenants.a.dram"} <= set(client.reload()["changed"])
    assert [cache.lookup(prompt(seed, 256)[0]).tokens for seed in (0, 1)] == [256, 0]


def test_a_bad_file_changes_nothing_and_a_key_that_needs_a_restart_is_named(client, config):
    before = client.settings()
    config["dram"] |= {"ttl": 5, "polcy": "lru"}
    with pytest.raises(ValueError, match='did you mean "policy"'):
        client.reload()
    assert client.settings() == before
    config["dram"] = {"capacity": "1MiB", "ttl": 5, "policy": "lru"}
    assert client.reload() == {"changed": ["dram.ttl"], "need_restart": ["dram.capacity"]}
    assert load_config(client.settings()).dram.capacity == 8 * BLOCK


def test_a_token_is_revoked_at_once(serve):
    daemon = serve(server={"token": "admin"}, tenants={"a.token": "old"})
    with tierstore.connect(daemon.address) as admin, tierstore.connect(daemon.address, token="old") as tenant:
        cache = tenant.cache("m", LAYOUT)
        cache.store(*prompt(0, 64))
        daemon.settings["tenants"]["a.token"] = "new"
        daemon.write_config()
        assert admin.reload()["changed"] == ["tenants.a.token"]
        assert cache.lookup(prompt(0, 64)[0]).tokens == 0
    with tierstore.connect(daemon.address, token="new") as tenant:
        assert load_exact(tenant.cache("m", LAYOUT), *prompt(0, 64)).tokens == 64
