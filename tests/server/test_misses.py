"""Every result says what it used and why it missed, and the daemon adds that up."""

import pytest
import torch

import tierstore
from tests.data import BLOCK, LAYOUT, prompt
from tierstore import Miss, Usage
from tierstore.keys import block_keys

TOKENS, KV = prompt(0, 300)


@pytest.fixture
def client(embed):
    return embed(dram={"capacity": 8 * BLOCK, "ttl": 100}, disk={"capacity": 0})


@pytest.fixture
def cache(client):
    cache = client.cache("m", LAYOUT)
    cache.store(TOKENS, KV)
    return cache


def test_usage_adds_up_to_the_prompt_in_each_providers_words(cache):
    tokens, kv = prompt(0, 400)
    assert cache.load(tokens).usage == Usage(read=256, uncached=144)
    usage = cache.store(tokens, kv).usage
    assert usage == Usage(read=256, written=128, uncached=16)
    assert usage.as_provider("anthropic") == {
        "input_tokens": 16,
        "cache_read_input_tokens": 256,
        "cache_creation_input_tokens": 128,
    }
    assert usage.as_provider("openai") == {"prompt_tokens": 400, "prompt_tokens_details": {"cached_tokens": 256}}
    assert usage.as_provider("deepseek")["prompt_cache_hit_tokens"] == 256
    assert usage.as_provider("gemini")["cached_content_token_count"] == 256
    with pytest.raises(ValueError, match="anthropic"):
        usage.as_provider("other")


def test_new_short_and_diverged_prompts_are_told_apart(client, cache):
    assert cache.load(TOKENS).miss is None
    assert cache.load(TOKENS[:63]).miss == Miss("too_short")
    assert cache.load([9] * 200).miss == Miss("new", 0)
    assert cache.load(TOKENS * 2).miss == Miss("new", 4)
    assert cache.load([*TOKENS[:130], *[9] * 100]).miss == Miss("diverged", 2)
    stats = client.stats()
    assert {reason: count for reason, count in stats["misses"].items() if count} == {
        "too_short": 1,
        "new": 2,
        "diverged": 1,
    }
    assert (stats["requests"], stats["miss_tokens"]) == (5, sum(stats["miss_tokens_by_reason"].values()))
    assert stats["miss_tokens_by_reason"]["diverged"] == 64


def test_an_expired_block_says_how_long_it_was_idle_before_and_after_it_is_removed(cache, clock):
    clock.seconds += 150
    for _ in range(2):
        miss = cache.lookup(TOKENS).miss
        assert (miss.reason, miss.idle_seconds) == ("expired", pytest.approx(150, abs=1))
        cache.evict(TOKENS)


def test_an_evicted_tail_is_named(cache):
    cache.store(*prompt(1, 6 * 64))
    hit = cache.load(TOKENS)
    assert (hit.tokens, hit.miss.reason, hit.miss.block) == (128, "evicted", 2)


def test_a_block_that_never_reached_the_disk_was_dropped(embed):
    client = embed(dram={"capacity": 4 * BLOCK}, tenants={"t": {"disk": 0}})
    cache = client.cache("m", LAYOUT, tenant="t")
    cache.store(TOKENS, KV)
    client.flush()
    cache.store(*prompt(1, 256))
    assert cache.load(TOKENS).miss.reason == "dropped"


def test_a_damaged_record_is_corrupt_and_a_fork_is_remembered_across_a_restart(embed, tmp_path):
    with embed() as client:
        client.cache("m", LAYOUT).store(TOKENS, KV)
    file = tmp_path / "disk" / "blocks.mdb"
    needle = KV[0, 0, 192].contiguous().view(torch.uint8).numpy().tobytes()
    assert needle in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(needle, bytes(len(needle))))
    cache = embed().cache("m", LAYOUT)
    assert cache.lookup([*TOKENS[:64], *[9] * 64]).miss == Miss("diverged", 1)
    hit = cache.load(TOKENS)
    assert (hit.tokens, hit.miss.reason, hit.miss.block) == (192, "corrupt", 3)


def test_without_a_daemon_the_reason_is_unavailable(tmp_path):
    with tierstore.connect(f"unix:{tmp_path}/none", required=False) as client:
        hit = client.cache("m", LAYOUT).load(TOKENS)
    assert (hit.miss, hit.usage) == (Miss("unavailable"), Usage(uncached=300))


def test_advice_names_a_short_ttl(client, cache, clock):
    for seed in range(1, 25):
        cache.store(*prompt(seed, 64))
        clock.seconds += 150 if seed % 2 else 250
        cache.load(prompt(seed, 64)[0])
    assert client.stats()["advice"] == ["50% of misses expired within twice dram.ttl: double it"]


def test_advice_names_a_timestamp_in_the_system_prompt(client, cache):
    assert client.stats()["advice"] == []
    for seed in range(1, 25):
        tokens, kv = prompt(seed, 128)
        cache.load(tokens)
        cache.store(tokens, kv)
    assert ["timestamp" in sentence for sentence in client.stats()["advice"]] == [True]


def test_a_recording_has_each_request_once_and_neither_tokens_nor_keys(client, cache):
    keys, recording = block_keys(cache.blocks.namespace, TOKENS), client.record()
    assert next(recording)["requests"] == []
    cache.lookup(TOKENS)
    cache.load(TOKENS)
    cache.blocks.announce(keys[:64], prompt_tokens=130)
    client.cache("other", LAYOUT).load(TOKENS)
    first, second, other = next(recording)["requests"]
    assert [request["prompt_tokens"] for request in (first, second, other)] == [300, 130, 300]
    assert first["ids"][:2] == second["ids"] and len({*first["ids"], *other["ids"]}) == 8
    assert not any((2 * number).to_bytes(8)[:6] in keys for number in first["ids"])
    assert next(recording)["requests"] == []
