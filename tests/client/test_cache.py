"""The public calls, over each way of reaching a store."""

import itertools

import numpy as np
import pytest
import torch

import tierstore
from tests.conftest import SMALL
from tests.data import LAYOUT, load_exact, noise, prompt, same
from tierstore.cli.scratch import ScratchDaemon

models = (f"model {number}" for number in itertools.count())


@pytest.fixture(scope="module", params=["shm", "stream", "embedded"])
def client(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    if request.param == "embedded":
        (directory / "t.toml").write_text('hbm.capacity = 0\ndram.capacity = "64MiB"\ndisk.path = "disk"')
        with tierstore.embedded(directory / "t.toml") as client:
            yield client
    else:
        with (
            ScratchDaemon(SMALL, directory) as daemon,
            tierstore.connect(daemon.address, transport=request.param) as client,
        ):
            assert client.transport == request.param
            yield client


@pytest.fixture
def cache(client):
    return client.cache(next(models), LAYOUT)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]
)
@pytest.mark.parametrize("shape", [(2, 8, 64), (3, 1, 7), (5, 577)])
def test_every_layout_comes_back_exact_from_each_tier(client, shape, dtype):
    layout = tierstore.Layout(*shape, dtype) if len(shape) == 3 else tierstore.Layout.mla(*shape, dtype)
    cache = client.cache(next(models), layout)
    tokens, kv = prompt(1, 1000, layout)
    assert cache.store(tokens, kv).tokens == 960
    assert load_exact(cache, tokens, kv).tiers == {"dram": 960, "disk": 0}
    cache.evict(tokens, "dram")
    assert load_exact(cache, tokens, kv).tiers == {"dram": 0, "disk": 960}


def test_hit_is_the_longest_shared_prefix_in_whole_blocks(cache):
    tokens, kv = prompt(1, 256)
    cache.store(tokens, kv)
    probes = [tokens, tokens + [5] * 100, tokens[:255], [*tokens[:128], 0, *tokens[129:]], tokens[:63], tokens[64:], []]
    assert [cache.lookup(probe).tokens for probe in probes] == [256, 256, 192, 128, 0, 0, 0]
    assert [load_exact(cache, probe, kv).tokens for probe in probes] == [256, 256, 192, 128, 0, 0, 0]
    assert cache.store([], kv[:, :, :0]).tokens == cache.store([7] * 63, kv[:, :, :63]).tokens == 0


def test_held_block_keeps_its_first_bytes(cache):
    (tokens, first), (_, second) = prompt(1, 256), prompt(2, 256)
    cache.store(tokens[:128], first[:, :, :128])
    assert cache.store(tokens, second).tokens == 256
    assert same(cache.load(tokens).kv, torch.cat([first[:, :, :128], second[:, :, 128:]], 2))


def test_store_can_begin_past_a_held_prefix(cache):
    tokens, kv = prompt(1, 256)
    assert cache.store(tokens, kv[:, :, 128:], start=128).tokens == 0
    assert cache.store(tokens[:128], kv[:, :, :128]).tokens == 128
    assert load_exact(cache, tokens, kv).tokens == 256


def test_caches_that_differ_in_anything_share_nothing(client):
    model, (tokens, kv) = next(models), prompt(1, 64)
    client.cache(model, LAYOUT).store(tokens, kv)
    others = [client.cache(model, LAYOUT, **{name: "é/../x\0"}) for name in ("tenant", "revision", "adapter")]
    others += [client.cache(model + " ", LAYOUT), client.cache(model, tierstore.Layout(2, 2, 64, torch.float16))]
    others += [client.cache(model, tierstore.Layout(2, 4, 32, torch.bfloat16))]
    for other in others:
        assert other.lookup(tokens).tokens == 0
        other.store(tokens, noise(other.layout, 64, 9))
        assert other.clear().tokens == 64
    assert load_exact(client.cache(model, LAYOUT), tokens, kv).tokens == 64


VIEWS = {
    "part of a longer prompt": ((2, 2, 300, 2, 64), lambda t: t[:, :, 30:230]),
    "heads first": ((2, 2, 2, 200, 64), lambda t: t.transpose(2, 3)),
    "tokens first": ((200, 2, 2, 2, 64), lambda t: t.permute(1, 2, 0, 3, 4)),
    "some heads": ((2, 2, 200, 4, 64), lambda t: t[:, :, :, 1:3]),
    "every other value": ((2, 2, 200, 2, 128), lambda t: t[..., ::2]),
    "tokens last": ((2, 2, 2, 64, 200), lambda t: t.permute(0, 1, 4, 2, 3)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_strided_tensors_are_read_and_filled_in_place(cache, name):
    shape, view = VIEWS[name]
    tokens, whole = list(range(200)), torch.randn(shape).bfloat16()
    cache.store(tokens, view(whole))
    assert load_exact(cache, tokens, view(whole)).tokens == 192
    target, expected = torch.zeros_like(whole), torch.zeros_like(whole)
    view(expected)[:, :, :192] = view(whole)[:, :, :192]
    out = view(target)
    assert cache.load(tokens, out=out).kv is out
    assert same(target, expected)


def test_loaded_tensor_is_the_callers_own(cache):
    tokens, kv = prompt(1, 64)
    cache.store(tokens, kv)
    cache.load(tokens).kv.zero_()
    assert load_exact(cache, tokens, kv).tokens == 64


def test_bad_arguments_name_their_cause_and_lose_nothing(client, cache):
    tokens, kv = prompt(1, 128)
    cache.store(tokens, kv)
    cases = {
        "has dtype torch.float32": lambda: cache.store(tokens, kv.float()),
        r"needs \[2, 2, tokens, 2, 64\]": lambda: cache.store(tokens, kv[0]),
        "100 tokens need": lambda: cache.store(tokens[:100], kv),
        "not ndarray": lambda: cache.store(tokens, np.zeros(3)),
        "on meta": lambda: cache.store(tokens, kv.to("meta")),
        "token 0 is -1": lambda: cache.store([-1, *tokens[1:]], kv),
        "multiple of 64": lambda: cache.store(tokens, kv, start=3),
        "room for 64 tokens": lambda: cache.load(tokens, out=kv[:, :, :64]),
        "expanded": lambda: cache.load(tokens, out=kv[:1].expand_as(kv)),
        "'ssd' is not one of": lambda: cache.evict(tokens, "ssd"),
        "model must not be empty": lambda: client.cache("", LAYOUT),
        "tenant must be a string": lambda: client.cache("m", LAYOUT, tenant=7),
        "must be a tierstore.Layout": lambda: client.cache("m", (2, 2, 64)),
        "layers must be a positive": lambda: tierstore.Layout(0, 2, 64, torch.bfloat16),
        "dtype must be one of": lambda: tierstore.Layout(2, 2, 64, torch.int64),
        "at most 1 GiB": lambda: client.cache("m", tierstore.Layout(1000, 100, 64, torch.bfloat16)),
        "is neither": lambda: tierstore.connect("nonsense"),
        "timeout": lambda: tierstore.connect(timeout=0),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message) as error:
            call()
        assert "\n" not in str(error.value)
    assert load_exact(cache, tokens, kv).tokens == 128


def test_own_keys_move_blocks_between_scattered_pages(client):
    blocks = client.blocks(
        tierstore.Namespace(model=next(models), dtype="uint8", block_bytes=3 * 2 * 100, block_tokens=16)
    )
    pool = np.random.default_rng(0).integers(256, size=(3, 20, 100), dtype=np.uint8)  # Layers of pages

    def pages(*numbers):
        return tierstore.Segments.of(np.reshape(numbers, (-1, 2)) * 100, [layer.ctypes.data for layer in pool], 100)

    keys = b"".join(bytes([number]) * 32 for number in range(3))
    assert blocks.store(keys, pages(5, 0, 3, 1, 9, 2), wait=False).tokens == 48
    assert blocks.load(keys, pages(19, 11, 15, 12), start=1).tokens == 32
    assert np.array_equal(pool[:, [19, 11, 15, 12]], pool[:, [3, 1, 9, 2]])
