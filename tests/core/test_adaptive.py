"""The adaptive policy."""

import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.data import BLOCK, LAYOUT, load_exact, noise
from tests.planning.traffic import KIB, branching, chats_among_one_offs, config_of, trace_of
from tierstore.core import claims
from tierstore.core.hazard import SLOTS
from tierstore.core.history import FORK, History
from tierstore.core.index import ABSENT, leading
from tierstore.core.ledger import Ledger
from tierstore.keys import Namespace
from tierstore.planning.optimum import Future
from tierstore.planning.replay import replay

NAMESPACE = Namespace(model="m", dtype="uint8", block_bytes=KIB)


def keys_of(ids):
    keys = np.zeros((len(ids), 4), np.uint64)
    keys[:, 0] = ids
    return keys


def ledger_of(config, clock):
    return Ledger((config.dram.capacity, config.dram), (config.disk.capacity, config.disk), clock)


def store(ledger, ids, offer=False, namespace=NAMESPACE):
    prompt = ledger.prompt(namespace, keys_of(ids), tokens=64 * len(ids), create=True)
    ledger.use(prompt, len(ids), storing=True)
    holds = ledger.hold(ledger.rows(prompt))
    blocks = np.flatnonzero(ledger.rows(prompt, 0, ledger.offer(prompt, 0, len(ids)) if offer else None) == ABSENT)
    places = ledger.reserve(ledger.dram, len(blocks), KIB)
    ledger.commit(prompt, blocks[: len(places)], places)
    for hold in holds:
        hold.release()
    return len(ledger.match(prompt))


def held(ledger, ids, namespace=NAMESPACE):
    return ledger.rows(ledger.prompt(namespace, keys_of(ids))) != ABSENT


def trained(clock, config=None):
    """A full ledger that has seen long prompts never come back."""
    ledger, began = ledger_of(config or config_of(300, "adaptive"), clock), clock.seconds
    for seconds, ids in chats_among_one_offs(500):
        clock.seconds = began + seconds
        store(ledger, ids, offer=True)
    return ledger


@pytest.mark.parametrize("speed", [1, 1e-2, 1e6])
def test_it_learns_which_prompts_come_back_at_any_pace(speed):
    trace = trace_of((seconds / speed, ids) for seconds, ids in chats_among_one_offs(800))
    lru, adaptive = (replay(trace.requests, config_of(400, name)).hit_rate() for name in ("lru", "adaptive"))
    assert adaptive > (lru + Future(trace).hit_rate(400 * KIB)) / 2 > 2 * lru


@pytest.mark.parametrize("blocks", [40, 150])
def test_it_keeps_up_with_lru_where_only_recency_counts(blocks):
    trace = trace_of(branching(1500, seed=1))
    lru, adaptive = (replay(trace.requests, config_of(blocks, name)).hit_rate() for name in ("lru", "adaptive"))
    assert adaptive > lru - 0.005


@pytest.mark.parametrize("offer", [False, True])
def test_no_head_goes_before_its_tail(clock, offer):
    ledger, prompts, draw = ledger_of(config_of(60, "adaptive"), clock), branching(500, seed=2), random.Random(0)
    for i, (_, ids) in enumerate(prompts):
        clock.seconds += draw.expovariate(1)
        store(ledger, ids, offer)
        for _, earlier in prompts[max(0, i - 25) : i + 1]:
            assert leading(blocks := held(ledger, earlier)) == blocks.sum()
    assert ledger.dram.heap.count == 60


@pytest.mark.parametrize("offer", [False, True])
def test_shards_of_a_prompt_leave_together(clock, offer):
    ledger, shards = (
        ledger_of(config_of(900, "adaptive"), clock),
        [replace(NAMESPACE, rank=r, ranks=3) for r in range(3)],
    )
    began, prompts = clock.seconds, chats_among_one_offs(200)
    for seconds, ids in prompts:
        clock.seconds = began + seconds
        for shard in shards:
            store(ledger, ids, offer, shard)
    usable = {id for _, ids in prompts for id in ids[: min(leading(held(ledger, ids, shard)) for shard in shards)]}
    assert len(usable) > 0.95 * 300


def test_full_tier_declines_a_poor_offer_but_never_a_store_that_is_waited_for(clock):
    ledger = trained(clock, config_of(100, "adaptive"))
    for first in range(10**6, 10**6 + 500, 100):
        assert store(ledger, [0, *range(first, first + 24)], offer=True) < 25
    assert store(ledger, [0, *range(2 * 10**6, 2 * 10**6 + 24)]) == 25


def test_offer_is_taken_whole_while_there_is_room(clock):
    assert store(trained(clock, config_of(20_000, "adaptive")), [0, *range(10**6, 10**6 + 24)], offer=True) == 25


def test_block_that_waits_for_the_disk_outlasts_those_that_are_on_it(clock):
    ledger = ledger_of(config_of(300, "adaptive", disk={"capacity": "1GiB"}), clock)
    began = clock.seconds
    for i, (seconds, ids) in enumerate(chats_among_one_offs(400)):
        clock.seconds = began + seconds
        store(ledger, ids, offer=True)
        while i % 4 == 0 and (rows := ledger.backlog.take(1000)) is not None:
            ledger.written(rows, np.full(len(rows), KIB))
    assert ledger.counters.dropped_tokens == 0 < ledger.dram.removed_blocks["room"]


def test_reload_switches_the_policy_of_a_full_tier_both_ways(clock):
    ledger, one_off = trained(clock), [0, *range(10**6, 10**6 + 24)]
    store(ledger, one_off)
    for policy in ("lru", "adaptive"):
        config = config_of(300, policy)
        ledger.follow({"dram": config.dram, "disk": config.disk}, config.terms)
        first = 10**7 * len(policy)
        assert store(ledger, list(range(first, first + 100)), offer=True) == 100
        assert held(ledger, one_off).all()


def test_claims_that_outlive_their_blocks_leave_no_count_behind(clock, monkeypatch):
    monkeypatch.setattr(claims, "_MOST_ROWS", 200)
    ledger, draw = ledger_of(config_of(80, "adaptive", ttl=12), clock), random.Random(3)
    for _, ids in branching(600, seed=3):
        clock.seconds += draw.expovariate(1)
        store(ledger, ids, offer=True)
        ledger.sweep(20)
        if draw.random() < 0.1:
            rows = ledger.rows(ledger.prompt(NAMESPACE, keys_of(ids)))[draw.randrange(len(ids)) :][:2]
            ledger.evict(rows[rows != ABSENT], None)
    while ledger.dram.release(1000, []):
        pass
    rows = ledger.dram.heap.members()
    assert len(rows) and not ledger.dram.claims.counts[rows].any()


def test_an_engines_many_calls_for_a_prompt_are_one_turn():
    history, turns = History(), []
    for turn, loaded in enumerate([0, 40, 0, 0, 100]):  # Some turns find nothing to load.
        keys, time = keys_of(range(40 + 20 * turn)), 100.0 * turn
        for end in range(16, loaded + 16, 16):
            history.observe(1, keys[: min(end, loaded)], time, loaded, storing=False, whole=False)
        for start in range(loaded, len(keys), 16):
            (thread,) = history.observe(1, keys[: start + 16], time + start / 20, start, storing=True, whole=False)
        turns.append((thread.slot, thread.turns, thread.length))
    assert turns == [(0, turn, 40 + 20 * turn) for turn in range(5)]


def test_history_forgets_the_idlest_threads_and_keeps_a_busy_fork():
    history = History()

    def ask(number):
        return history.observe(
            1, keys_of([0, 3 * number + 1, 3 * number + 2, 3 * number + 3]), number, 0, storing=False, whole=True
        )

    for number in range(SLOTS + 500):
        ask(number)
    fork, first = ask(5)
    assert (fork.kind, fork.length, first.turns) == (FORK, 1, 0) and fork.turns > SLOTS and first.slot < SLOTS
    assert ask(SLOTS)[-1].turns == 1


def test_every_hit_is_exact_and_every_store_is_held_in_a_real_store(embed, clock):
    client = embed(dram={"capacity": 120 * BLOCK, "policy": "adaptive"}, disk={"capacity": 0})
    cache, began, kv = client.cache("m", LAYOUT), clock.seconds, noise(LAYOUT, 25 * 64)
    for seconds, ids in chats_among_one_offs(120, gap=10):
        clock.seconds, tokens = began + seconds, np.repeat(ids, 64)
        load_exact(cache, tokens, kv)
        assert cache.store(tokens, kv[:, :, : len(tokens)]).tokens == len(tokens)
    assert client.stats()["hit_tokens"] > 120 * 64 * 3  # LRU would hit only the system prompt.


def test_warming_leaves_nothing_to_compile_during_a_call():
    program = """
import gc, numba
from tests.planning.traffic import *
from tierstore.core.warm import warm
from tierstore.planning.replay import replay
def compiled():
    return sum(len(each.overloads) for each in gc.get_objects() if type(each) is numba.core.registry.CPUDispatcher)
warm()
before = compiled()
disk = {"capacity": "1MiB", "policy": "adaptive", "write_budget": "1GiB"}
for sections in ({}, {"disk": disk}):
    replay(trace_of(branching(300, 0)).requests, config_of(30, "adaptive", **sections))
assert compiled() == before > 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("pause", [0, 0.1, 5, 600])
@pytest.mark.parametrize("use", ["load", "touch", "store"])
def test_until_it_has_learned_it_spares_what_was_just_used(embed, clock, use, pause):
    cache = embed(dram={"capacity": 8 * BLOCK, "ttl": "never"}, disk={"capacity": 0}).cache("m", LAYOUT)
    prompts = [[seed] * 256 for seed in range(3)]
    for tokens in prompts:
        if tokens is prompts[-1]:
            getattr(cache, use)(prompts[0], *[noise(LAYOUT, 256)] * (use == "store"))
        cache.store(tokens, noise(LAYOUT, 256))
        clock.seconds += pause
    assert [cache.lookup(tokens).tokens for tokens in prompts] == [256, 0, 256]
