"""With vLLM's real scheduler and pages. The engine's model checks every cached byte that it reads."""

import logging
import random
import signal
from contextlib import contextmanager

import pytest

import tierstore
from tests.engines.process import eventually, stats
from tests.engines.vllm.engine import LAYERS

KINDS = [kind for kind in LAYERS if kind != "reference window"]


@contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("block_size", [16, 64])
def test_every_layout_round_trips_into_a_cache_of_another_size(engine, prompt, block_size):
    for layout in ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"):
        tokens = prompt(330)
        assert engine(layout=layout, block_size=block_size).complete(tokens).cached == 0
        assert engine(layout=layout, block_size=block_size, pages=200).complete(tokens).cached == 320


def test_layouts_that_order_a_page_differently_share_nothing(engine, prompt):
    tokens = prompt(330)
    engine(layout="LBHNC").complete(tokens)
    assert engine(layout="LBNHC").complete(tokens).cached == 0
    assert engine(layout="LBHNC", block_size=64).complete(tokens).cached == 0


def test_pages_that_the_kernel_splits_round_trip(engine, prompt):
    vllm, tokens = engine(block_size=64, kernel_block=16), prompt(330)
    assert [vllm.complete(tokens).cached for _ in range(2)] == [0, 320]
    assert engine(block_size=64).complete(tokens).cached == 0


def test_fp8_pages_round_trip_and_stay_apart_from_another_fp8(engine, prompt):
    vllm, tokens = engine(kv_cache_dtype="fp8_e4m3"), prompt(330)
    assert [vllm.complete(tokens).cached for _ in range(2)] == [0, 320]
    assert engine(kv_cache_dtype="fp8_e5m2").complete(tokens).cached == 0


@pytest.mark.ci
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_and_then_its_next_turn_hit(engine, prompt, kind):
    vllm, tokens = engine(kind, max_num_batched_tokens=128), prompt(650)
    first = vllm.complete(tokens, 320)
    again = vllm.complete(tokens, 5)
    assert (first.cached, again.cached, again.tokens) == (0, 640, first.tokens[:5])
    assert vllm.complete(tokens + first.tokens + prompt(40)).cached == 960


@pytest.mark.parametrize("kind", ["full", "window", "full and window", "full and chunked"])
def test_another_question_on_the_same_document_hits(engine, prompt, kind):
    vllm, document = engine(kind, max_num_batched_tokens=256), prompt(500)
    vllm.complete(document + prompt(400))
    assert vllm.complete(document + prompt(100)).cached == 496


def test_a_window_loads_only_its_last_pages(engine, daemon, prompt):
    vllm, tokens = engine("window"), prompt(1000)
    vllm.complete(tokens)
    assert vllm.complete(tokens).cached == 992
    assert stats(daemon)["hit_tokens"] == 96


def test_a_prompt_of_whole_pages_leaves_a_token_to_compute(engine, prompt):
    vllm, tokens = engine(), prompt(320)
    first, again = vllm.complete(tokens, 3), vllm.complete(tokens, 3)
    assert (again.cached, again.tokens) == (304, first.tokens)


def test_a_load_goes_on_from_the_engines_own_hit(engine, daemon, prompt):
    vllm, tokens = engine(), prompt(650)
    vllm.complete(tokens)
    vllm.complete(tokens[:200])
    before, result = stats(daemon)["hit_tokens"], vllm.add(tokens)
    vllm.run()
    assert (result.cached, stats(daemon)["hit_tokens"] - before) == (640, 640 - 192)


def test_a_hit_in_the_engines_own_cache_stores_what_the_store_has_lost(engine, daemon, prompt):
    vllm, tokens = engine(), prompt(330)
    daemon.stop()
    vllm.complete(tokens)
    daemon.start()
    local = vllm.add(tokens)
    vllm.run()
    assert (local.cached, vllm.complete(tokens).cached) == (320, 320)


@pytest.mark.parametrize("kind", ["full", "full and mamba"])
def test_tensor_and_pipeline_ranks_each_get_their_own_bytes(engine, prompt, kind):
    vllm, tokens = engine(kind, tensor_parallel_size=2, pipeline_parallel_size=4), prompt(330)
    assert [vllm.complete(tokens).cached for _ in range(2)] == [0, 320]
    assert engine(kind, tensor_parallel_size=2).complete(tokens).cached == 0


def test_mla_is_stored_once_and_loaded_by_every_rank(engine, daemon, prompt):
    vllm, tokens = engine("mla", tensor_parallel_size=4), prompt(330)
    assert [vllm.complete(tokens).cached for _ in range(2)] == [0, 320]
    assert (stats(daemon)["stored_tokens"], stats(daemon)["hit_tokens"]) == (320, 4 * 320)


def evict(vllm, daemon, result, start, shard=-1):
    """Remove one rank's blocks of a waiting request, from block `start` of its last cache group."""
    ours = vllm.scheduler.connector._scheduler
    track, group = ours._tracks[result.id], ours._groups[-1]
    match = track.lookup.result()
    with tierstore.connect(daemon.address) as client:
        blocks = client.blocks(match.scope.namespace(group.shards[shard]))
        assert blocks.evict(track.keys.up_to(match.end, group.block_tokens), start=start).tokens


def test_a_block_lost_on_one_rank_after_the_lookup_shortens_the_hit_for_all(engine, daemon, prompt):
    vllm, tokens = engine(tensor_parallel_size=2), prompt(330)
    first = vllm.complete(tokens, 3)
    vllm.forget()
    again = vllm.add(tokens, 3)
    evict(vllm, daemon, again, 7)
    vllm.run()
    assert (again.cached, again.tokens, vllm.events["load_short"]) == (112, first.tokens, 1)
    assert (again.told["usage"]["read"], again.told["miss"]["token"]) == (112, 112)
    assert vllm.complete(tokens).cached == 320


@pytest.mark.parametrize("kind", ["window", "full and window", "full and mamba"])
def test_half_a_window_or_a_missing_state_is_no_hit(engine, daemon, prompt, kind):
    vllm, tokens = engine(kind), prompt(330)
    first = vllm.complete(tokens, 3)
    vllm.forget()
    again = vllm.add(tokens, 3)
    evict(vllm, daemon, again, 18)
    vllm.run()
    assert (again.cached, again.tokens, vllm.events["load_short"]) == (0, first.tokens, 1)


def test_a_load_slower_than_prefill_is_cut_short_and_the_rest_computed(engine, prompt, monkeypatch):
    monkeypatch.setattr("tierstore.engines.vllm.worker._SLICE_BYTES", 1)
    vllm, tokens = engine(options={"prefill_tokens_per_second": 1e6, "transport": "stream"}), prompt(650)
    first = vllm.complete(tokens, 3)
    clock, load = [0], tierstore.Blocks.load

    def slow_load(*arguments, **options):
        clock[0] += 0.1
        return load(*arguments, **options)

    monkeypatch.setattr(tierstore.Blocks, "load", slow_load)
    monkeypatch.setattr("tierstore.engines.vllm.worker.monotonic", lambda: clock[0])
    again = vllm.complete(tokens, 3)
    assert (again.cached, again.tokens, vllm.events["load_short"]) == (48, first.tokens, 1)


def test_a_match_starts_the_disk_read_before_any_step(engine, daemon, prompt):
    vllm, tokens = engine(), prompt(330)
    vllm.complete(tokens)
    vllm.forget()
    daemon.restart()
    assert stats(daemon)["tiers"]["dram"]["tokens"] == 0
    vllm.add(tokens)
    assert eventually(lambda: stats(daemon)["tiers"]["dram"]["tokens"] == 320)


def test_pages_being_saved_survive_an_abort(engine, daemon, prompt):
    vllm, tokens = engine(pages=64, max_model_len=1000, options={"timeout": 60}), prompt(650)
    doomed = vllm.add(tokens, 100)
    vllm.scheduler.connector._scheduler._tracks[doomed.id].lookup.result()
    with stopped(daemon):
        vllm.step()
        vllm.abort(doomed)
        other = vllm.add(prompt(900))
        for _ in range(20):
            vllm.step()
        assert vllm.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 63 - 40
    vllm.run()
    assert other.tokens
    assert vllm.complete(tokens).cached == 640


def test_an_abort_during_a_load_frees_its_pages_and_saves_nothing(engine, daemon, prompt):
    vllm, tokens = engine(options={"timeout": 60}), prompt(650)
    vllm.complete(tokens)
    vllm.forget()
    doomed = vllm.add(tokens)
    evict(vllm, daemon, doomed, 5)
    with stopped(daemon):
        vllm.step()
        vllm.abort(doomed)
        vllm.step()
    assert vllm.complete(tokens).cached == 80


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("lookahead", [0, 1])
def test_rejected_drafts_are_never_saved(engine, prompt, overlap, lookahead):
    vllm, tokens = engine("full and window", drafts=3, overlap=overlap, lookahead=lookahead), prompt(100)
    first = vllm.complete(tokens, 302)
    assert vllm.complete(tokens + first.tokens + prompt(20)).cached == 400


def test_a_dflash_drafter_with_gaps_between_chunks_saves_the_whole_prompt(engine, prompt):
    vllm, tokens = engine("full and dflash", max_num_batched_tokens=512), prompt(1000)
    assert [vllm.complete(tokens).cached for _ in range(2)] == [0, 992]


@pytest.mark.parametrize(("utilization", "share"), [(None, 1), (0.9, 0.9)])
def test_the_daemon_is_told_how_much_of_the_gpu_the_engine_may_use(engine, utilization, share):
    (worker,) = engine(gpu_memory_utilization=utilization)._workers
    assert worker.kv_connector._worker._client._connection.current._gpu_share == share


def test_a_drafters_block_is_keyed_by_the_token_after_it(engine, prompt):
    vllm, document = engine(drafts=3, lookahead=1), prompt(320)
    vllm.complete(document + prompt(10))
    assert vllm.complete(document + prompt(10)).cached == 304


def test_a_request_for_prompt_logprobs_loads_nothing(engine, prompt):
    vllm, tokens = engine(), prompt(330)
    vllm.complete(tokens)
    assert vllm.complete(tokens, prompt_logprobs=0).cached == 0


def test_it_serves_an_engine_whose_own_prefix_cache_is_off(engine, prompt):
    vllm, tokens = engine(enable_prefix_caching=False), prompt(330)
    assert [vllm.complete(tokens).cached for _ in range(2)] == [0, 320]


def test_a_producer_only_saves_and_a_consumer_only_loads(engine, prompt):
    producer = engine(transfer=lambda ours: ours | {"kv_role": "kv_producer"})
    consumer = engine(transfer=lambda ours: ours | {"kv_role": "kv_consumer"})
    tokens = prompt(330)
    assert [vllm.complete(tokens).cached for vllm in (consumer, consumer, producer, producer, consumer)] == [
        *(0, 0, 0, 0, 320)
    ]


def beside_another(ours):
    other = {"kv_connector": "Faulty", "kv_connector_module_path": "tests.engines.vllm.faulty", "kv_role": "kv_both"}
    extra = {"connectors": [other, ours]}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def test_a_short_load_under_multiconnector_fails_no_request(engine, daemon, prompt):
    vllm, tokens = engine(transfer=beside_another, disable_hybrid_kv_cache_manager=True), prompt(330)
    first = vllm.complete(tokens, 3)
    vllm.forget()
    assert vllm.config.kv_transfer_config.kv_load_failure_policy == "fail"
    again = vllm.add(tokens, 3)
    daemon.stop(signal.SIGKILL)
    vllm.run()
    daemon.start()
    assert again.tokens == first.tokens
    vllm.complete(tokens)
    assert vllm.complete(tokens).cached == 320


@pytest.mark.parametrize("overlap", [False, True])
def test_what_follows_another_connectors_failed_load_is_not_saved(engine, daemon, prompt, overlap):
    vllm = engine(transfer=beside_another, disable_hybrid_kv_cache_manager=True, overlap=overlap)
    vllm.faulty_step = True
    failed = vllm.complete(prompt(330), 3, extra_args={"kv_transfer_params": {"faulty_tokens": 64}})
    assert (str(failed.finish), stats(daemon)["stored_tokens"]) == ("error", 0)


@pytest.mark.ci
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_an_outage_is_logged_once_and_hits_resume(engine, daemon, prompt, caplog, fault):
    vllm, tokens = engine(tensor_parallel_size=2, options={"timeout": 1}), prompt(330)
    first = vllm.complete(tokens, 3)
    vllm.forget()
    with tierstore.connect(daemon.address) as client:
        client.flush()
    caught = vllm.add(tokens, 3)
    vllm.scheduler.connector._scheduler._tracks[caught.id].lookup.result()
    with caplog.at_level(logging.WARNING, "tierstore"):
        daemon.process.send_signal(fault)
        vllm.run()
        for result in (caught, *(vllm.complete(tokens, 3) for _ in range(3))):
            assert (result.cached, result.tokens) == (0, first.tokens)
        eventually(lambda: "calls miss" in caplog.text)
        vllm.run()
        assert vllm.transport == ""
        assert vllm.events["call_failed"]
        daemon.restart(signal.SIGKILL)
        eventually(lambda: vllm.complete(tokens, 3).cached == 320)
    assert (caplog.text.count("calls miss"), vllm.transport) == (1, "shm")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("full", {"pages": 70}),
        ("full", {"pages": 70, "overlap": True, "drafts": 2, "lookahead": 1, "pipeline_parallel_size": 2}),
        ("window", {"pages": 24, "overlap": True, "scheduler_reserve_full_isl": False}),
        ("full and window", {"pages": 100, "overlap": True, "drafts": 2}),
        ("full and chunked", {"pages": 100}),
        ("full and small-page window", {"pages": 70}),
        ("full and mamba", {"pages": 70, "overlap": True}),
    ],
)
def test_chats_under_preemption_aborts_and_a_tiny_store_read_only_right_bytes(engine, serve, prompt, kind, settings):
    daemon = serve(dram={"capacity": "1MiB"}, disk={"capacity": 0})
    options = {"address": daemon.address}
    vllm = engine(kind, options=options, max_model_len=640, max_num_batched_tokens=96, **settings)
    rng, shared = random.Random(0), prompt(100)
    for turn_number in range(30):
        if turn_number % 3 == 0:
            if vllm.preemptions:  # Whether there are any depends on how soon the copies end.
                break
            chats = [shared + prompt(rng.randrange(1, 100)) for _ in range(8)]
        turns = [vllm.add(chat, rng.randrange(40, 120)) for chat in chats]
        for _ in range(rng.randrange(5, 80)):
            vllm.step()
        vllm.abort(turns[doomed := rng.randrange(len(turns))])
        vllm.run()
        assert all(str(turn.finish) == "length" for i, turn in enumerate(turns) if i != doomed)
        chats = [chat + turn.tokens + prompt(10) for chat, turn in zip(chats, turns, strict=True)]
    vllm.forget()
    assert vllm.preemptions
    assert stats(daemon)["hit_tokens"]
