import signal

import pytest

import tierstore
from tests.data import BLOCK, LAYOUT, eventually, load_exact, prompt

SMALL = {"dram": {"capacity": 32 * BLOCK, "ttl": 60}, "disk": {"capacity": 128 * BLOCK, "ttl": 60}}
TOKENS, KV = prompt(0, 512)


def named(client, name="manual", ttl="1h", tenant=None):
    cache = client.cache("m", LAYOUT, tenant=tenant)
    cache.store(TOKENS, KV)
    return cache, cache.create_named(name, TOKENS, ttl)


def churn(client):
    for seed in range(1, 40):
        client.cache("m", LAYOUT).store(*prompt(seed, 512))
        client.flush()


@pytest.mark.parametrize("disk", [SMALL["disk"], {"capacity": 0}])
def test_it_stays_through_pressure_idleness_and_evict_until_it_expires(embed, clock, disk):
    client = embed(**SMALL | {"disk": disk})
    cache, made = named(client)
    assert (made.name, made.model, made.tokens, made.bytes) == ("manual", "m", 512, 8 * BLOCK)
    churn(client)
    cache.evict(TOKENS)
    clock.seconds += 3000
    assert client.list_named()[0].expires_in_seconds == pytest.approx(600, abs=1)
    assert cache.lookup(TOKENS).tokens == 512
    clock.seconds += 601
    assert (cache.lookup(TOKENS).tokens, client.list_named()) == (0, [])


def test_it_survives_a_kill_and_a_lower_capacity(serve):
    daemon = serve(dram=SMALL["dram"], disk={"capacity": 128 * BLOCK})
    with tierstore.connect(daemon.address) as client:
        cache, _ = named(client)
        daemon.restart(signal.SIGKILL)
        churn(client)
        daemon.settings["disk"]["capacity"] = 40 * BLOCK
        daemon.restart()
        assert [(made.name, made.tokens) for made in client.list_named()] == [("manual", 512)]
        assert load_exact(cache, TOKENS, KV).tokens == 512


def test_extend_and_delete_are_durable_and_leave_other_names_whole(embed, clock, tmp_path):
    with embed(**SMALL) as client:
        cache, _ = named(client)
        cache.create_named("head", TOKENS[:128], "1h")
        client.extend_named("head", "5h")
        client.delete_named("manual")
    clock.seconds += 4 * 3600
    client = embed(**SMALL)
    assert [made.name for made in client.list_named()] == ["head"]
    assert client.cache("m", LAYOUT).lookup(TOKENS).tokens == 128
    clock.seconds += 2 * 3600
    with pytest.raises(ValueError, match="no named cache 'head'"):
        client.extend_named("head", "1h")
    eventually(lambda: not list((tmp_path / "disk" / "named").iterdir()))


def test_a_clear_takes_the_name_and_the_same_prefix_stored_again_does_not_bring_it_back(embed):
    with embed(**SMALL) as client:
        cache, _ = named(client)
        assert cache.clear().tokens == 512
        cache.store(TOKENS, KV)
        assert client.list_named() == []
    assert embed(**SMALL).list_named() == []


def test_each_tenant_has_its_own_names(embed):
    client = embed(**SMALL)
    for tenant in ("a", "b"):
        named(client, "../é\n", tenant=tenant)
    client.delete_named("../é\n", tenant="a")
    assert [(made.tenant, made.name) for made in client.list_named()] == [("b", "../é\n")]


def test_what_cannot_be_guaranteed_is_refused(embed):
    client = embed(**SMALL, control={"named_quota": 10 * BLOCK, "max_ttl": "2h", "max_age": "90m"})
    cache, _ = named(client)
    refusals = {
        "named_quota": lambda: cache.create_named("more", TOKENS, "1h"),
        "only 512 tokens": lambda: cache.create_named("manual", [*TOKENS, *TOKENS], "1h"),
        "max_ttl": lambda: client.extend_named("manual", "3h"),
        "max_age": lambda: client.extend_named("manual", "100m"),
        "a name must": lambda: cache.create_named("", TOKENS, "1h"),
    }
    for cause, call in refusals.items():
        with pytest.raises(ValueError, match=cause):
            call()
    assert cache.create_named("manual", TOKENS, "10m").expires_in_seconds == pytest.approx(600, abs=1)
    assert client.stats()["named_caches"] == 1
