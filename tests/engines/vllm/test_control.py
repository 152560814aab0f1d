"""Cache control through `kv_transfer_params`, what the response says, and what the daemon counts."""

import signal
import time

import pytest

import tierstore
from tests.engines.process import eventually, stats


def names(vllm, **options):
    listed = vllm.complete([1, 2, 3], ask={"named": {}}, **options).told["named"]
    return {one["name"]: one["tokens"] for one in listed}


def reason(result):
    return result.told["miss"] and (result.told["miss"]["reason"], result.told["miss"]["token"])


@pytest.fixture
def on(engine, serve):
    """A daemon with these settings, and an engine on it."""

    def start(kind="full", arguments=None, **sections):
        daemon = serve(**sections)
        return daemon, engine(kind, options={"address": daemon.address}, **arguments or {})

    return start


@pytest.mark.ci
@pytest.mark.parametrize("kind", ["full", "full and window", "full and mamba"])
def test_each_request_is_counted_once_with_the_reason_that_its_response_gives(engine, daemon, prompt, kind):
    vllm, tokens = engine(kind, tensor_parallel_size=2, pipeline_parallel_size=2), prompt(330)
    results = [vllm.complete(some) for some in (tokens, tokens, tokens[:160] + prompt(170), prompt(10))]
    assert list(map(reason, results)) == [("new", 0), None, ("diverged", 160), ("too_short", 0)]
    assert [result.told["usage"] for result in results[:2]] == [
        {"read": 0, "written": 320, "uncached": 10},
        {"read": 320, "written": 0, "uncached": 10},
    ]
    counted = stats(daemon)
    assert (counted["requests"], counted["miss_tokens"]) == (4, 320 + 160)
    assert {name: n for name, n in counted["misses"].items() if n} == {"new": 1, "diverged": 1, "too_short": 1}


def test_preempted_requests_and_the_engines_own_hits_are_counted_once(engine, daemon, prompt):
    vllm, prompts = engine(pages=45, max_model_len=640), [prompt(100) for _ in range(4)]
    results = [vllm.add(tokens, 150) for tokens in prompts]
    vllm.run()
    assert vllm.preemptions
    assert [result.told["usage"]["read"] for result in results] == [0] * 4
    vllm.complete(tokens := prompt(100))
    own = vllm.add(tokens)
    vllm.run()
    assert (own.told["usage"]["read"], reason(own), stats(daemon)["requests"]) == (96, None, 6)


def test_a_ttl_and_breakpoints_say_what_is_stored_and_for_how_long(engine, daemon, prompt):
    vllm, brief, split = engine(), prompt(330), prompt(330)
    vllm.complete(brief, ask={"ttl": 0.5})
    first = vllm.complete(split, 100, ask={"breakpoints": [[100, "1h"], [200, 0.5]]})
    assert (first.told["usage"]["written"], stats(daemon)["stored_tokens"]) == (192, 320 + 192)
    time.sleep(0.6)
    results = [vllm.complete(tokens) for tokens in (brief, split)]
    assert [(result.cached, reason(result)) for result in results] == [(0, ("expired", 0)), (96, ("expired", 96))]
    assert results[0].told["miss"]["idle_seconds"] > 0.5


@pytest.mark.parametrize("kind", ["full", "full and mamba"])
def test_no_store_reads_but_adds_nothing(engine, daemon, prompt, kind):
    vllm, tokens = engine(kind), prompt(330)
    vllm.complete(tokens)
    stored = stats(daemon)["stored_tokens"]
    result = vllm.complete(tokens + prompt(200), 50, ask={"no_store": True})
    assert result.told["usage"] == {"read": 320, "written": 0, "uncached": 210}
    assert stats(daemon)["stored_tokens"] == stored


@pytest.mark.ci
def test_a_bad_ask_is_answered_with_its_cause_and_stores_nothing(engine, daemon, prompt):
    vllm, tokens = engine(), prompt(100)
    asks = [
        ("1h", "tierstore: "),
        ({"no_stor": True}, "no_stor: not one of ttl, breakpoints, no_store"),
        ({"no_store": "yes"}, "no_store"),
        *(({"ttl": ttl}, "tierstore.ttl") for ttl in ("soon", "", "nan", -1, 0, True, [1], float("nan"), "1" * 10**6)),
        *(({"breakpoints": some}, "breakpoint") for some in (5, [5], [[0, 1]], [["5", 1]], [[5, 1]] * 5, [[2**63, 1]])),
        ({"breakpoints": [[16, "5m"], [32, "1h"]]}, "a longer prefix cannot have a longer ttl"),
        ({"named": {"create": "a"}}, "need a ttl"),
        ({"named": {"create": "a", "delete": "a", "ttl": 5}}, "give one of"),
        ({"named": {"create": "a" * 201, "ttl": 5}}, "named.create"),
        ({"named": {"make": "a"}}, "not one of create"),
        ({"keep_warm": -1}, "keep_warm"),
        ({"provider": "acme"}, "not one of anthropic"),
    ]
    for ask, cause in asks:
        result = vllm.complete(tokens, ask=ask)
        assert (len(result.tokens), cause in result.told["error"], len(result.told["error"]) < 200) == (1, True, True)
    outside = vllm.complete(tokens, extra_args={"kv_transfer_params": {"no_store": True}})
    assert outside.told["error"] == 'put no_store inside "tierstore"'
    assert (stats(daemon)["stored_tokens"], vllm.events["ask_failed"]) == (0, len(asks) + 1)


def test_a_response_passed_on_as_a_request_changes_nothing(engine, prompt):
    vllm, tokens = engine(), prompt(100)
    passed = {"tierstore_result": vllm.complete(prompt(100)).told, "transfer_id": "another connector's"}
    assert "error" not in vllm.complete(tokens, extra_args={"kv_transfer_params": passed}).told
    assert vllm.complete(tokens).cached == 96


@pytest.mark.parametrize("kind", ["full", "full and window", "full and mamba"])
def test_a_named_cache_outlives_the_ttls_and_a_restart_on_every_rank(on, prompt, kind):
    daemon, vllm = on(kind, {"tensor_parallel_size": 2}, dram={"ttl": 2}, disk={"ttl": 2})
    manual, other = prompt(330), prompt(330)
    vllm.complete(other)
    assert vllm.complete(manual, ask={"named": {"create": "manual", "ttl": "1h"}}).told["pending"]
    assert names(vllm) == {"manual": 320}
    time.sleep(2)
    daemon.restart()
    eventually(lambda: vllm.complete(manual + prompt(20)).cached == 320)
    assert vllm.complete(other).cached == 0


def test_names_are_extended_and_deleted_only_under_their_own_salt(engine, daemon, prompt):
    vllm, tokens = engine(), prompt(100)

    def act(salt="ours", **named):
        return vllm.complete(tokens, salt=salt, ask={"named": named}).told

    act()
    assert act(create="a", ttl=100)["named"] == [{"name": "a", "tokens": 96, "expires_in": pytest.approx(100, abs=30)}]
    assert act(extend="a", ttl="1h")["named"][0]["expires_in"] > 3000
    with tierstore.connect(daemon.address) as client:
        (whole,) = (one.name for one in client.list_named())
    for salt in (None, "theirs"):
        assert names(vllm, salt=salt) == {}
        assert all("no named cache" in act(salt, delete=name)["error"] for name in ("a", whole))
    assert act(delete="a")["named"] == []


def test_a_name_past_the_quota_is_refused_on_every_rank(on, prompt):
    one_rank = 96 * 4 * 2 * 2 * 8 * 2
    _, vllm = on("full", {"tensor_parallel_size": 2, "dtype": "bfloat16"}, control={"named_quota": one_rank * 3 // 2})
    tokens, ask = prompt(100), {"named": {"create": "a", "ttl": "1h"}}
    assert vllm.complete(tokens, ask=ask).told["pending"]
    assert names(vllm) == {}
    assert "control.named_quota" in vllm.complete(tokens, ask=ask).told["error"]
    assert (names(vllm), vllm.events["ask_failed"]) == ({}, 2)


def test_keep_warm_holds_a_prefix_past_its_ttl_until_it_is_stopped(on, prompt):
    _, vllm = on(dram={"ttl": 2}, disk={"capacity": 0})
    warm, other = prompt(100), prompt(100)
    vllm.complete(other)
    vllm.complete(warm, ask={"keep_warm": "10m"})
    time.sleep(2.5)
    assert (vllm.complete(warm, ask={"keep_warm": 0}).cached, vllm.complete(other).cached) == (96, 0)
    time.sleep(2.5)
    assert vllm.complete(warm).cached == 0


def test_prefetch_promotes_even_what_the_engine_has(engine, daemon, prompt):
    vllm, tokens = engine(), prompt(330)
    vllm.complete(tokens)
    daemon.restart()
    for ask in ({}, {"prefetch": True}):
        assert stats(daemon)["tiers"]["dram"]["tokens"] == 0
        vllm.add(tokens, ask=ask)
        vllm.run()
    eventually(lambda: stats(daemon)["tiers"]["dram"]["tokens"] == 320)


@pytest.mark.parametrize("kind", ["full", "window"])
def test_the_operators_minimum_and_step_decide_the_hit(on, prompt, kind):
    _, vllm = on(kind, control={"min_tokens": 256, "step": 128})
    short, long = prompt(200), prompt(500)
    results = [vllm.complete(tokens) for tokens in (short, long, short, long)][2:]
    assert [(result.cached, reason(result)) for result in results] == [(0, ("too_short", 0)), (384, None)]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_asks_fail_no_request_while_the_daemon_is_away(engine, daemon, prompt, fault):
    vllm = engine(options={"timeout": 1})
    daemon.process.send_signal(fault)
    ask = {"named": {"create": "a", "ttl": "1h"}, "keep_warm": "1h", "prefetch": True}
    for _ in range(3):
        result = vllm.complete(prompt(100), ask=ask)
        assert (len(result.tokens), reason(result), result.told["usage"]["written"]) == (1, ("unavailable", 0), 0)
        assert result.told.keys() - {"usage", "miss"} in ({"error"}, {"pending"})
