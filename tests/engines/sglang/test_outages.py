"""Whatever happens to the daemon, requests go on as misses, the log says so once, and hits resume by themselves."""

from tests.engines.sglang.rig import prompt, until

# isort: split

import logging
import signal

import pytest
from prometheus_client import REGISTRY

TOKENS = prompt(256)


@pytest.fixture
def daemon(serve):
    return serve()


def skipped_calls():
    return REGISTRY.get_sample_value("sglang:tierstore_skipped_calls_total", {"reason": "unavailable"}) or 0


def connected():
    return REGISTRY.get_sample_value("sglang:tierstore_connected", {"transport": "shm"})


def warnings(caplog):
    ours = ("tierstore", "sglang.srt.managers", "sglang.srt.mem_cache")
    return [one.getMessage() for one in caplog.records if one.levelno >= logging.WARNING and one.name.startswith(ours)]


@pytest.mark.parametrize("kind", ["mha", "swa"])
@pytest.mark.parametrize("how", ["absent", "killed", "stopped", "restarted"])
def test_requests_miss_while_the_daemon_is_away_and_hit_when_it_is_back(engine, daemon, client, caplog, how, kind):
    writer = engine(kind=kind)
    stored = writer.save(TOKENS)
    writer.close()
    client.flush()
    if how == "absent":
        daemon.stop()
    caplog.clear()
    server, before = engine(kind=kind, options={"timeout": 1}), skipped_calls()
    if how == "stopped":
        daemon.process.send_signal(signal.SIGSTOP)
    elif how != "absent":
        daemon.stop(signal.SIGKILL if how == "killed" else signal.SIGTERM)

    for seed in range(1, 4):
        assert server.prefetch(TOKENS) == 0
        server.insert(prompt(256, seed))
    until(lambda: connected() == 0 and warnings(caplog))
    assert skipped_calls() - before >= 6
    assert ["calls miss until it is back" in line for line in warnings(caplog)] == [True]

    if how == "stopped":
        daemon.process.send_signal(signal.SIGCONT)
    else:
        daemon.start()
    until(lambda: connected() == 1)
    assert server.prefetch(TOKENS) == len(TOKENS)
    assert server.host_pages(TOKENS).items() <= stored.items()
    server.insert(prompt(256, seed=4))
    assert len(warnings(caplog)) == 2
    assert engine(kind=kind).prefetch(prompt(256, seed=4)) == 256


def test_only_the_first_request_waits_for_a_stopped_daemon(engine, daemon):
    server = engine(options={"timeout": 1})
    daemon.process.send_signal(signal.SIGSTOP)
    for _ in range(50):
        assert server.prefetch(TOKENS) == 0
    assert server.backend._client.failures < 25


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_daemon_lost_between_match_and_load_is_a_miss(engine, daemon, monkeypatch, how):
    engine().insert(TOKENS)
    reader = engine(options={"timeout": 1})
    allocate, free = reader.controller.allocate_storage_hit, reader.pools["kv"].available_size()

    def lose_daemon(*args, **kwargs):
        daemon.process.send_signal(how)
        return allocate(*args, **kwargs)

    monkeypatch.setattr(reader.controller, "allocate_storage_hit", lose_daemon)
    assert reader.prefetch(TOKENS) == 0
    assert reader.host_pages(TOKENS) == {}
    until(lambda: reader.tree.check_hicache_events() or reader.pools["kv"].available_size() == free)


def test_an_eviction_between_match_and_load_shortens_the_hit(engine, monkeypatch):
    stored, reader = engine().save(TOKENS), engine()
    allocate = reader.controller.allocate_storage_hit

    def evict(operation, *args, **kwargs):
        reader.backend._pools["kv"][1].evict(bytes.fromhex(operation.hash_value[10]))
        return allocate(operation, *args, **kwargs)

    monkeypatch.setattr(reader.controller, "allocate_storage_hit", evict)
    assert reader.prefetch(TOKENS) == 160
    assert list(reader.host_pages(TOKENS).items()) == list(stored.items())[:10]


def test_a_clear_during_an_outage_is_done_before_anything_is_served(engine, daemon):
    engine().insert(TOKENS)
    server = engine()
    daemon.stop()
    server.tree.clear_storage_backend()
    daemon.start()
    server.wait_for_daemon()
    assert server.prefetch(TOKENS) == 0
    assert engine().prefetch(TOKENS) == 0
