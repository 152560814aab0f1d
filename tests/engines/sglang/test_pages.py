"""What one engine stores, another gets back byte for byte, in other pages of its own host pool."""

from tests.engines.sglang.rig import WINDOW, prompt

# isort: split

import pytest
import torch

LAYOUTS = [
    *[("mha", layout, {}) for layout in ("layer_first", "page_first", "page_first_direct", "page_head")],
    *[("mha", layout, {"v_head_dim": 24}) for layout in ("page_first", "page_first_direct")],
    *[("mla", layout, {}) for layout in ("layer_first", "page_first", "page_first_direct")],
    *[("split", layout, {}) for layout in ("page_first_kv_split", "layer_first_kv_split")],
]


@pytest.mark.parametrize("page", [1, 16, 64])
@pytest.mark.parametrize(("kind", "layout", "shape"), LAYOUTS)
def test_every_host_layout_returns_the_stored_bytes(engine, kind, layout, shape, page):
    writer, reader = (engine(kind=kind, hicache_mem_layout=layout, shape=shape, page=page) for _ in range(2))
    assert reader.pools["kv"].layout == layout
    tokens, own = prompt(5 * page + 320), prompt(3 * page, seed=1)
    stored, untouched = writer.save(tokens), reader.save(own)
    assert len(stored) == len(tokens) // page
    assert reader.prefetch(tokens) == len(tokens)
    assert reader.host_pages(tokens) == stored
    assert reader.host_pages(own) == untouched


@pytest.mark.parametrize("kind", ["dsa", "swa", "mamba"])
def test_a_hybrid_model_gets_its_side_pool_back(engine, kind):
    writer, reader = engine(kind=kind, page=64), engine(kind=kind, page=64)
    tokens = prompt(640)
    stored = writer.save(tokens)
    assert reader.prefetch(tokens) == 640
    loaded = reader.host_pages(tokens)
    assert len(loaded) == 10 + {"dsa": 10, "swa": WINDOW // 64, "mamba": 1}[kind]
    assert loaded.items() <= stored.items()


@pytest.mark.parametrize(("kind", "hit"), [("dsa", 512), ("swa", 512), ("mamba", 256)])
def test_a_hybrid_hit_ends_where_the_side_pool_can_resume(engine, kind, hit):
    writer, reader = engine(kind=kind, page=64), engine(kind=kind, page=64)
    tokens = prompt(640)
    stored = writer.save(tokens[:256]) | writer.save(tokens)
    branch = tokens[:512] + prompt(128, seed=1)
    assert reader.prefetch(branch) == hit
    assert reader.host_pages(branch).items() <= stored.items()


@pytest.mark.parametrize(("kind", "pool", "hit"), [("dsa", "indexer", 512), ("swa", "swa", 512), ("mamba", "mamba", 0)])
def test_kv_without_its_side_pool_is_a_miss(engine, kind, pool, hit):
    writer, reader = engine(kind=kind, page=64), engine(kind=kind, page=64)
    tokens = prompt(640)
    stored = writer.save(tokens)
    lost = [key for name, key in stored if name == pool][-2:][0]
    assert writer.backend._pools[pool][1].evict(bytes.fromhex(lost)).tokens
    assert reader.prefetch(tokens) == hit
    assert reader.host_pages(tokens).items() <= stored.items()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_pages_come_back_from_disk_after_both_restart(serve, engine, dtype):
    daemon, tokens = serve(), prompt(2000)
    stored = engine(kv=dtype, page=1, options={"address": daemon.address}).save(tokens)
    daemon.restart()
    reader = engine(kv=dtype, page=1, options={"address": daemon.address})
    assert reader.prefetch(tokens) == 2000
    assert reader.host_pages(tokens) == stored


def test_streams_carry_the_same_bytes(engine):
    writer, reader = (engine(hicache_mem_layout="layer_first", options={"transport": "stream"}) for _ in range(2))
    tokens = prompt(512)
    stored = writer.save(tokens)
    assert reader.prefetch(tokens) == 512
    assert reader.host_pages(tokens) == stored


def test_a_miss_is_counted_once_for_all_ranks_with_its_reason(engine, client):
    ranks, tokens = [engine(tp_size=2, rank=rank) for rank in range(2)], prompt(640)
    for rank in ranks:
        rank.insert(tokens)
        rank.flush()
    before = client.stats()["miss_tokens_by_reason"]["diverged"]
    assert [rank.prefetch(tokens[:320] + prompt(320, seed=1)) for rank in ranks] == [320, 320]
    assert client.stats()["miss_tokens_by_reason"]["diverged"] - before == 320


def test_a_hit_is_the_shared_prefix_and_goes_on_from_what_the_engine_has(engine):
    writer, reader = engine(), engine()
    tokens = prompt(640)
    stored = writer.save(tokens)
    assert reader.prefetch(tokens[:200] + prompt(440, seed=1)) == 192
    assert reader.prefetch(tokens) == 640 - 192
    assert reader.host_pages(tokens) == stored


def test_pages_after_a_lost_one_still_serve_an_engine_that_has_it(engine, caplog):
    writer, reader = engine(), engine()
    tokens = prompt(640)
    writer.insert(tokens[:320])
    assert reader.prefetch(tokens) == 320
    writer.backend.clear()
    stored = writer.save(tokens)
    assert "failed" not in caplog.text
    assert engine().prefetch(tokens) == 0
    assert reader.prefetch(tokens) == 320
    assert reader.host_pages(tokens) == stored


@pytest.mark.parametrize("length", [1000, 1024])
def test_a_prompt_of_many_batches_is_evicted_from_its_end(serve, engine, length):
    options = {"address": serve(dram={"capacity": "8MiB"}, disk={"capacity": 0}).address}
    writer, reader = (engine(page=1, shape={"head_dim": 256}, options=options) for _ in range(2))
    tokens = prompt(length)  # 6 MiB, in eight batches
    stored = writer.save(tokens)
    writer.insert(prompt(700, seed=1))
    assert 256 < reader.prefetch(tokens) < length
    assert reader.host_pages(tokens).items() <= stored.items()


@pytest.mark.parametrize("use", ["insert", "prefetch"])
def test_a_prefix_that_hits_in_the_engine_stays_in_the_store(serve, engine, use):
    options = {"address": serve(dram={"capacity": "8MiB"}, disk={"capacity": 0}).address}
    busy, reader = (engine(shape={"head_dim": 256}, options=options) for _ in range(2))
    system, other = prompt(512), prompt(512, seed=1)  # 3 MiB each
    turn = system + prompt(16, seed=4)  # With a lookup, SGLang leaves out the keys of the last node that matched.
    for tokens in (system, turn, other):
        busy.insert(tokens)
    getattr(busy, use)(turn + prompt(64, seed=2))
    busy.insert(prompt(512, seed=3))
    assert reader.prefetch(system) == 512
    assert reader.prefetch(other) < 512


@pytest.mark.parametrize("first", [-16, 8, 1 << 30])
def test_indices_that_are_not_a_page_of_the_pool_are_never_copied(engine, first):
    with pytest.raises(ValueError, match="whole pages"):
        engine().backend.batch_get_v1(["00" * 32], torch.arange(first, first + 16))
