"""The HBM tier's logic, with host memory standing in for a GPU's. tests/gpu runs the real thing."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.data import BLOCK, LAYOUT, eventually, leased, prompt, same
from tierstore.client.shared import SharedMemory
from tierstore.copy import cpu, cuda
from tierstore.keys import block_keys


class HostGpu:
    memory_bytes = 25 * 40 * BLOCK

    def __init__(self, index):
        self.index, self.uuid, self.pools, self.broken = index, f"gpu{index}", [], False

    def allocate(self, size):
        self.pools.append(np.zeros(size, np.uint8))
        return self.pools[-1].ctypes.data, b"handle"

    def copy(self, plan, over_pcie):
        if self.broken:
            raise cuda.CudaError("the card fell off the bus")
        cpu.copy(plan)

    def pin(self, *_):
        pass

    free = unpin = pin


@pytest.fixture
def gpus(monkeypatch):
    cards = [HostGpu(0), HostGpu(1)]
    monkeypatch.setattr(cuda, "why_no_gpu", lambda: None)
    monkeypatch.setattr(cuda, "gpu", cards.__getitem__)
    monkeypatch.setattr(cuda, "find_gpu", {card.uuid: card for card in cards}.get)
    return cards


def load_on(gpu, cache, tokens, kv):
    out = torch.zeros_like(kv)
    segments = replace(cache._segments(out, len(tokens) // 64), gpu=gpu)
    hit = cache.blocks.load(block_keys(cache.blocks.namespace, tokens), segments)
    assert same(out[:, :, : hit.tokens], kv[:, :, : hit.tokens])
    return hit.tiers


def promoted(cache, seed, length, in_hbm):
    tokens, kv = prompt(seed, length)
    cache.store(tokens, kv)
    assert load_on(0, cache, tokens, kv) == {"hbm": 0, "dram": length, "disk": 0}
    eventually(lambda: cache.lookup(tokens).tiers["hbm"] == in_hbm)
    return tokens, kv


def test_use_promotes_whole_spans_to_that_gpu_only(embed, gpus):
    client = embed(hbm={"capacity": None})
    cache = client.cache("m", LAYOUT)
    tokens, kv = promoted(cache, 1, 1024 + 320, 1024)
    assert client.stats()["tiers"]["hbm"]["capacity_bytes"] == 40 * BLOCK
    assert load_on(0, cache, tokens, kv) == {"hbm": 1024, "dram": 320, "disk": 0}
    assert load_on(None, cache, tokens, kv) == load_on(1, cache, tokens, kv) == {"hbm": 0, "dram": 1344, "disk": 0}


def test_pressure_and_age_drop_only_the_upper_copy(embed, gpus, clock):
    client = embed(hbm={"capacity": 40 * BLOCK, "ttl": 10})
    cache = client.cache("m", LAYOUT)
    first = promoted(cache, 1, 4096, 2048)
    second = promoted(cache, 2, 1024, 1024)
    assert cache.lookup(first[0]).tiers == {"hbm": 1024, "dram": 3072, "disk": 0}
    clock.seconds += 11
    assert load_on(0, cache, *second) == {"hbm": 0, "dram": 1024, "disk": 0}
    eventually(lambda: leased(client) == 0)


@pytest.mark.parametrize(("tier", "left"), [("hbm", "dram"), ("dram", "disk"), (None, None)])
def test_evict_reaches_hbm(embed, gpus, tier, left):
    cache = embed(hbm={"capacity": 40 * BLOCK}).cache("m", LAYOUT)
    tokens, kv = promoted(cache, 1, 1024, 1024)
    assert cache.evict(tokens, tier).tokens == 1024
    assert load_on(0, cache, tokens, kv) == {name: 1024 * (name == left) for name in ("hbm", "dram", "disk")}


@pytest.mark.parametrize(("share", "pools"), [(1, 0), (0.95, 0), (0.9, 1), (0, 1)])
def test_pool_is_made_only_in_what_the_engine_leaves(embed, gpus, monkeypatch, share, pools):
    monkeypatch.setattr("tierstore.server.promoter.CONTEXT_BYTES", gpus[0].memory_bytes // 50)
    monkeypatch.setattr("tierstore.inprocess.SharedMemory", partial(SharedMemory, gpu_share=share))
    cache = embed(hbm={"capacity": None}).cache("m", LAYOUT)
    tokens, kv = promoted(cache, 1, 1024, 1024 * pools)
    assert load_on(0, cache, tokens, kv) == {"hbm": 1024 * pools, "dram": 1024 * (1 - pools), "disk": 0}
    assert len(gpus[0].pools) == pools


def test_failed_gpu_copy_is_a_counted_miss_and_is_logged_once(embed, gpus, caplog):
    client = embed(hbm={"capacity": 40 * BLOCK})
    cache = client.cache("m", LAYOUT)
    tokens, kv = promoted(cache, 1, 1024, 1024)
    gpus[0].broken = True
    for _ in range(3):
        assert cache.lookup(tokens).tokens == 1024
        assert sum(load_on(0, cache, tokens, kv).values()) == 0
    assert client.failures == 3 and caplog.text.count("fell off the bus") == 1
    eventually(lambda: leased(client) == 0)
