"""The replay, held to plain models and to a live daemon."""

import itertools
import json
import signal
import subprocess
import sys
from collections import OrderedDict
from functools import cache

import numpy as np
import pytest

import tierstore
from tests.data import BLOCK, LAYOUT, noise
from tests.planning.traffic import KIB, branching, config_of, trace_of
from tierstore.config import load_config
from tierstore.planning.cost import Hardware
from tierstore.planning.optimum import Future
from tierstore.planning.replay import replay
from tierstore.planning.simulate import compare_profiles, simulate
from tierstore.planning.traces import Trace, read

HARDWARE = Hardware(64, 64 * KIB, 4 * KIB, 2 * KIB, 1)


@pytest.mark.parametrize(("blocks", "ttl"), [(10, np.inf), (50, np.inf), (50, 6.5), (5000, 20.5)])
def test_one_tier_with_lru_agrees_with_a_plain_model(blocks, ttl):
    prompts, held, hits = branching(400, seed=blocks), OrderedDict(), []
    for seconds, ids in prompts:
        hits.append(len(list(itertools.takewhile(lambda id, now=seconds: id in held and now - held[id] <= ttl, ids))))
        for id in reversed(ids[:blocks]):
            held[id] = seconds
            held.move_to_end(id)
        while len(held) > blocks:
            held.popitem(last=False)
    assert (replay(trace_of(prompts).requests, config_of(blocks, ttl=ttl)).served.sum(1) // 64).tolist() == hits


@pytest.mark.parametrize("seed", range(4))
def test_optimum_is_the_best_of_every_choice(seed):
    prompts = [ids[:4] for _, ids in branching(9, seed)]

    @cache
    def best(i, held):
        if i == len(prompts):
            return 0
        choices = held | set(prompts[i])
        hits = len(list(itertools.takewhile(held.__contains__, prompts[i])))
        return hits + max(
            best(i + 1, frozenset(kept)) for kept in itertools.combinations(choices, min(3, len(choices)))
        )

    trace = trace_of(enumerate(prompts))
    assert Future(trace).hit_rate(3 * KIB) == best(0, frozenset()) * 64 / trace.tokens


def test_each_tier_serves_within_its_ttl_and_the_estimates_add_up():
    prompt = list(range(16))
    trace = trace_of((seconds, prompt) for seconds in (0, 1, 2, 30, 300, 3000))
    config = config_of(99, ttl=100, hbm={"capacity": "1MiB", "ttl": 10}, disk={"capacity": "9MiB", "ttl": 1000})
    result = simulate(trace, config, HARDWARE)
    assert {name: tier["hit_tokens"] // 1024 for name, tier in result["tiers"].items()} == {
        "hbm": 1,
        "dram": 2,
        "disk": 1,
    }
    assert (result["hit_rate"], result["optimum_hit_rate"], result["tiers"]["dram"]["share"]) == (4 / 6, 5 / 6, 0.5)
    assert result["disk_written_bytes"] == 2 * 16 * KIB
    assert result["ttft_seconds"]["mean"] == pytest.approx((2 * 16 + 0.25 + 2 * 4 + 8) / 6)


def test_prompt_larger_than_dram_reaches_the_disk():
    outcome = replay(trace_of([(0, [*range(50)]), (1, [*range(50)])]).requests, config_of(8, disk={"capacity": "9MiB"}))
    assert outcome.served[1].sum() == 50 * 64


def test_profiles_differ_by_their_minimum_step_ttl_and_prices():
    short, long = list(range(8)), list(range(100, 119))
    trace = trace_of([(0, short), (1, short), (2, long), (3, long), (403, long)])
    results = compare_profiles(trace, config_of(999, profile="qwen", prices={"input": 7}), HARDWARE, lambda _: None)
    blocks = {name: round(result["hit_rate"] * trace.tokens / 64) for name, result in results.items()}
    assert blocks == {"anthropic": 19, "openai": 36, "deepseek": 46, "gemini": 19, "qwen": 27}
    assert results["anthropic"]["cost"] == pytest.approx((16 + 2 * 19 * 1.25 + 19 * 0.1) * 64 * 3 / 1e6)
    assert results["qwen"]["cost_without_cache"] == pytest.approx(trace.tokens * 7 / 1e6)


@pytest.mark.parametrize(("policy", "disk"), [("lru", "5MiB"), ("lfu", 0)])
def test_live_daemon_and_the_simulator_count_the_same_hits_on_its_recording(serve, tmp_path, policy, disk):
    daemon = serve(dram={"capacity": 30 * BLOCK, "policy": policy}, disk={"capacity": disk, "policy": policy})
    path, kv, live = tmp_path / "trace.jsonl", noise(LAYOUT, 19 * 64), []
    command = [sys.executable, "-m", "tierstore", "record", path, "--address", daemon.address]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as recorder,
        tierstore.connect(daemon.address, timeout=30) as client,
    ):
        try:
            assert "Recording" in recorder.stderr.readline()
            cache = client.cache("m", LAYOUT)
            for _, ids in branching(150, seed=5):
                tokens = [*np.repeat(ids, 64) + 777_000_000, 1, 2, 3]
                hit = cache.load(tokens)
                live.append([hit.tiers.get(tier, 0) for tier in ("hbm", "dram", "disk")])
                cache.store(tokens, kv[:, :, : len(tokens)])
                client.flush()
        finally:
            recorder.send_signal(signal.SIGINT)
        assert (recorder.communicate()[0], recorder.returncode) == ("150 requests recorded\n", 0)
        assert client.stats()["tiers"]["disk" if disk else "dram"]["evicted_blocks"] > 100
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert set(lines[0]) == {"timestamp", "input_length", "block_size", "block_bytes", "hash_ids"}
    assert not any(0 <= id - 777_000_000 < 1000 for line in lines for id in line["hash_ids"])
    assert replay(Trace(read([path])).requests, load_config(daemon.config)).served.tolist() == live
