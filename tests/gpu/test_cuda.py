"""The CUDA paths, on a real GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tierstore
from tests.copy.plans import SHAPES, random_copy
from tests.data import eventually, noise, same
from tierstore.copy import cuda

REASON = cuda.why_no_gpu() or (None if torch.cuda.is_available() else "torch sees no GPU")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(REASON is not None, reason=f"needs a GPU: {REASON}")]

LAYOUT = tierstore.Layout(layers=8, kv_heads=4, head_dim=128, dtype=torch.bfloat16)
SETTINGS = {"hbm": {"capacity": "128MiB"}, "dram": {"capacity": "200MiB"}}


@pytest.mark.parametrize("arena_on", ["host", "device"])
@pytest.mark.parametrize("load", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_kernel_copies_exactly_the_planned_bytes(shape, load, arena_on):
    plan, size, here, there = random_copy(*shape)
    expected = np.random.default_rng(0).integers(256, size=(2, size), dtype=np.uint8)
    own, arena = torch.tensor(expected[0]).cuda(), torch.tensor(expected[1])
    arena = arena.pin_memory() if arena_on == "host" else arena.cuda()
    torch.cuda.synchronize()
    cuda.gpu(0).copy(plan(own.data_ptr(), arena.data_ptr(), load), over_pcie=arena_on == "host")
    if load:
        expected[0, here] = expected[1, there]
    else:
        expected[1, there] = expected[0, here]
    assert np.array_equal(torch.stack([own.cpu(), arena.cpu()]).numpy(), expected)


@pytest.fixture(params=["shm", "stream", "embedded"])
def client(request, serve, embed):
    if request.param == "embedded":
        yield embed(**SETTINGS)
    else:
        with tierstore.connect(serve(**SETTINGS).address, transport=request.param, timeout=30) as client:
            yield client


def test_cuda_tensors_come_back_exact_from_every_tier(client):
    """The prompt spans several of the chunks that the arena is pinned in."""
    cache, tokens, kv = client.cache("m", LAYOUT), list(range(5248)), noise(LAYOUT, 5248, device="cuda")
    assert cache.store(tokens, kv).tokens == 5248
    assert same(cache.load(tokens).kv, kv)
    cache.evict(tokens, "dram")
    expected = [{"hbm": 0, "dram": 0, "disk": 5248}]
    if client.transport == "shm":
        expected.append({"hbm": 5120, "dram": 128, "disk": 0})
    for tiers in expected:
        eventually(lambda tiers=tiers: cache.lookup(tokens).tiers == tiers)
        out = torch.zeros((8, 2, 4, 5248, 128), dtype=torch.bfloat16, device="cuda").transpose(2, 3)
        assert cache.load(tokens, out=out).tiers == tiers
        assert same(out, kv)
    assert client.failures == 0


def test_store_waits_for_the_work_that_makes_its_kv(client):
    cache, kv = client.cache("m", LAYOUT), torch.zeros(LAYOUT.shape(64), dtype=torch.bfloat16, device="cuda")
    cache.store(range(1, 65), kv)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        kv.fill_(1)
        cache.store(range(64), kv)
    assert (cache.load(range(64)).kv == 1).all()


def test_gpu_client_carries_on_after_the_daemon_is_killed(serve):
    daemon, tokens, kv = serve(**SETTINGS), list(range(1024)), noise(LAYOUT, 1024, device="cuda")
    with tierstore.connect(daemon.address, timeout=30) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(tokens, kv)
        client.flush()
        for _ in range(2):
            eventually(lambda: cache.load(tokens, device="cuda").tiers["hbm"] == 1024)
            assert same(cache.load(tokens, device="cuda").kv, kv)
            daemon.restart(9)


def test_model_on_the_gpu_gives_its_cold_logits(serve):
    from tests.engines.test_transformers import PrefixCache, assert_as_cold, tiny

    model, ids = tiny().cuda(), (torch.arange(1100, device="cuda") % 90 + 5)[None]
    with tierstore.connect(serve(**SETTINGS).address, timeout=30) as client:
        cached = PrefixCache(model, client)
        assert_as_cold(cached, model, ids, hit=0)
        assert_as_cold(cached, model, ids, hit=1088)
        eventually(lambda: cached.cache.lookup(ids[0]).tiers["hbm"] == 1024)
        assert_as_cold(cached, model, ids, hit=1088)


def test_only_the_gpu_that_is_used_gets_a_context():
    """In a new process, whose thread starts on GPU 0."""
    program = """
from tierstore.copy import cuda
cards = range(cuda._cupy().cuda.runtime.getDeviceCount())
last = cuda.find_gpu(cuda.gpu(cards[-1]).uuid)
assert not any(map(cuda._has_context, cards))
last.free(last.allocate(1 << 20)[0])
assert list(filter(cuda._has_context, cards)) == [last.index]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
