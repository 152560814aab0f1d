"""A client whose daemon is absent, killed, stopped or restarted."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

import tierstore
from tests.data import LAYOUT, eventually, load_exact, prompt
from tests.stress import resources


def arenas(pid=None):
    return resources.arenas([psutil.Process(pid)])


def freeze(daemon):
    """Return when every thread has stopped. Until then, one may still answer."""
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)


def test_no_daemon_is_unavailable_unless_optional(serve):
    daemon = serve()
    daemon.stop()
    with pytest.raises(tierstore.Unavailable, match="tierstore serve"):
        tierstore.connect(daemon.address)
    with tierstore.connect(daemon.address, required=False) as client:
        cache = client.cache("m", LAYOUT)
        assert cache.store(*prompt(1, 64)).tokens == 0
        daemon.start()
        assert cache.store(*prompt(1, 64)).tokens == 64


@pytest.mark.parametrize("transport", ["shm", "stream"])
@pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP])
def test_outage_gives_counted_misses_and_one_log_line_and_then_hits_resume(serve, caplog, transport, outage):
    daemon, (tokens, kv) = serve(), prompt(1, 256)
    with tierstore.connect(daemon.address, timeout=1, transport=transport) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(tokens, kv)
        client.flush()
        daemon.stop(outage) if outage == signal.SIGKILL else freeze(daemon)
        results = [
            cache.lookup(tokens),
            cache.load(tokens, out=kv.clone()),
            cache.store(tokens, kv),
            cache.evict([1] * 64),
        ]
        assert [result.tokens for result in results] == [0] * 4
        assert results[1].tiers == {"dram": 0, "disk": 0}
        assert (client.failures, client.transport, len(caplog.records)) == (4, None, 1)
        for call in (client.flush, cache.clear):
            with pytest.raises(tierstore.Unavailable):
                call()
        daemon.start() if outage == signal.SIGKILL else daemon.process.send_signal(signal.SIGCONT)
        eventually(lambda: load_exact(cache, tokens, kv).tokens == 256)
        assert client.transport == transport


@pytest.mark.parametrize("transport", ["shm", "stream"])
def test_every_call_to_a_stopped_daemon_ends_after_one_timeout(serve, transport):
    daemon, (tokens, kv), timeout = serve(), prompt(1, 256), 2
    with tierstore.connect(daemon.address, timeout=timeout, transport=transport) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(tokens, kv)
        misses = [
            *(partial(call, tokens) for call in (cache.lookup, cache.prefetch, cache.load, cache.touch, cache.evict)),
            partial(cache.load, tokens, out=kv.clone()),
            partial(cache.store, tokens, kv),
            partial(cache.keep_warm, tokens, 60),
        ]
        errors = [
            *(client.flush, client.stats, client.namespaces, client.list_named, client.settings, cache.clear),
            partial(cache.create_named, "name", tokens, 60),
            partial(tierstore.connect, daemon.address, timeout=timeout, transport=transport),
        ]
        freeze(daemon)
        with ThreadPoolExecutor(len(misses) + len(errors)) as threads:
            began = time.monotonic()
            missed, failed = ([threads.submit(call) for call in calls] for calls in (misses, errors))
        assert time.monotonic() - began < 2 * timeout
        assert [call.result().tokens for call in missed] == [0] * len(misses)
        assert [type(call.exception()) for call in failed] == [tierstore.Unavailable] * len(errors)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_keeps_no_arena_of_its_parents(serve):
    """Engines fork workers that may never use the client, and outlive many daemons."""
    daemon, before = serve(), arenas()
    with tierstore.connect(daemon.address) as client:
        client.cache("m", LAYOUT).store(*prompt(1, 64))
        eventually(lambda: "tierstore-warm" not in [thread.name for thread in threading.enumerate()])
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        try:
            eventually(lambda: not arenas(child.pid) - before, seconds=10)
        finally:
            child.kill()
            child.join()


def test_idle_client_unmaps_a_dead_daemons_arena(serve):
    daemon, before = serve(), arenas()
    with tierstore.connect(daemon.address) as client:
        client.cache("m", LAYOUT).store(*prompt(1, 64))
        assert arenas() - before
        daemon.stop(signal.SIGKILL)
        eventually(lambda: not arenas() - before)


def test_closed_embedded_store_gives_back_its_memory_and_its_directory(embed):
    before, (tokens, kv) = arenas(), prompt(1, 64)
    with embed() as client:
        cache = client.cache("m", LAYOUT)
        cache.store(tokens, kv)
    eventually(lambda: gc.collect() >= 0 and not arenas() - before)
    with pytest.raises(ValueError, match="closed"):
        cache.lookup(tokens)
    assert load_exact(embed().cache("m", LAYOUT), tokens, kv).tiers["disk"] == 64


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("embedded", [False, True])
def test_forked_child_has_its_own_connection_and_cannot_harm_an_embedded_store(serve, embed, embedded):
    first, second = prompt(1, 8192), prompt(2, 8192)
    with embed() if embedded else tierstore.connect(serve().address) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(*first)
        child = multiprocessing.get_context("fork").Process(target=cache.store, args=second)
        child.start()
        child.join()
        assert child.exitcode == 0
        assert [load_exact(cache, *each).tokens for each in (first, second)] == [8192, 0 if embedded else 8192]
