"""The disk tier across restarts, crashes and damage, in real daemons."""

import os
import shutil
import signal

import lmdb
import pytest
import torch

import tierstore
from tests.data import BLOCK, LAYOUT, eventually, leased, load_exact, noise, prompt
from tierstore.keys import block_keys


@pytest.fixture
def filled(serve):
    """A stopped daemon with one prompt on disk, and a client of it."""
    daemon = serve()
    tokens, kv = prompt(1, 1024)
    with tierstore.connect(daemon.address) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(tokens, kv)
        assert daemon.stop() == 0
        yield daemon, client, cache, tokens, kv


def stores_durably(daemon, client, cache):
    tokens, kv = prompt(99, 256)
    cache.store(tokens, kv)
    client.flush()
    daemon.restart(signal.SIGKILL)
    return load_exact(cache, tokens, kv).tiers.get("disk") == 256


def test_sigterm_flushes_and_the_files_are_private(filled):
    daemon, _, cache, tokens, kv = filled
    daemon.start()
    assert load_exact(cache, tokens, kv).tiers == {"dram": 0, "disk": 1024}
    sockets = [daemon.address.removeprefix("unix:") + suffix for suffix in ("", ".arena")]
    assert {os.stat(path).st_mode & 0o077 for path in (*daemon.disk.rglob("*"), *sockets)} == {0}


def test_flipped_disk_byte_is_a_miss_and_can_be_stored_again(filled):
    daemon, client, cache, tokens, kv = filled
    data = bytearray((daemon.disk / "blocks.mdb").read_bytes())
    data[data.index(kv[0, 0, 5 * 64].view(torch.uint8).numpy().tobytes())] ^= 1
    (daemon.disk / "blocks.mdb").write_bytes(data)
    daemon.start()
    assert load_exact(cache, tokens, kv).tokens == cache.lookup(tokens).tokens == 5 * 64
    assert client.stats()["corrupt_blocks"] == len(daemon.log.read_text().splitlines()) == 1
    assert cache.store(tokens, kv).tokens == load_exact(cache, tokens, kv).tokens == 1024


@pytest.mark.parametrize("damage", ["cut in half", "cut to one page", "garbage", "zeroed tree"])
def test_damaged_file_is_set_aside(filled, damage):
    daemon, client, cache, tokens, kv = filled
    file = daemon.disk / "blocks.mdb"
    data = file.read_bytes()
    damaged = {"cut in half": data[: len(data) // 2], "cut to one page": data[:4096], "garbage": b"x" * len(data)}
    file.write_bytes(damaged.get(damage, data[:8192] + bytes(len(data) - 8192)))
    daemon.start()
    assert load_exact(cache, tokens, kv).tokens == 0
    assert (daemon.disk / "damaged.mdb").exists()
    assert ["starts empty" in line for line in daemon.log.read_text().splitlines()] == [True]
    assert client.stats()["disk_errors"] == 1
    assert stores_durably(daemon, client, cache)


def test_file_cut_under_a_running_daemon_gives_misses_and_then_heals(filled):
    daemon, client, cache, tokens, kv = filled
    daemon.start()
    os.truncate(daemon.disk / "blocks.mdb", 8192)
    assert load_exact(cache, tokens, kv).tokens == 0
    eventually((daemon.disk / "damaged.mdb").exists)
    assert stores_durably(daemon, client, cache)


def test_deleted_directory_is_made_again(filled):
    daemon, client, cache, *_ = filled
    daemon.start()
    shutil.rmtree(daemon.disk)
    assert stores_durably(daemon, client, cache)


def test_flush_after_the_directory_is_deleted_writes_again_what_dram_holds(filled):
    daemon, client, cache, tokens, kv = filled
    daemon.start()
    assert load_exact(cache, tokens, kv).tokens == 1024
    client.flush()
    shutil.rmtree(daemon.disk)
    assert client.flush().dropped == 0
    assert ["deleted" in line for line in daemon.log.read_text().splitlines()] == [True]
    daemon.restart(signal.SIGKILL)
    assert load_exact(cache, tokens, kv).tiers["disk"] == 1024


@pytest.mark.parametrize("place", ["catalog", "namespace"])
def test_flipped_byte_in_the_books_is_counted_and_logged(filled, place):
    daemon, client, cache, tokens, kv = filled
    text = block_keys(cache.blocks.namespace, tokens)[:32] if place == "catalog" else b'"block_bytes"'
    file = daemon.disk / "blocks.mdb"
    file.write_bytes(file.read_bytes().replace(text, text[:-1] + bytes([text[-1] ^ 1])))
    daemon.start()
    assert load_exact(cache, tokens, kv).tokens == 0
    assert client.stats()["disk_errors"] == len(daemon.log.read_text().splitlines()) == 1
    assert stores_durably(daemon, client, cache)


def test_newer_format_is_left_untouched_while_memory_serves(filled):
    daemon, _, cache, tokens, kv = filled
    (daemon.disk / "format-1").rename(daemon.disk / "format-2")
    before = {path: path.read_bytes() for path in daemon.disk.rglob("*") if path.is_file()}
    daemon.start()
    cache.store(tokens, kv)
    assert load_exact(cache, tokens, kv).tiers == {"dram": 1024}
    cache.clear()
    daemon.stop()
    assert "needs a newer tierstore" in daemon.log.read_text()
    assert before == {path: path.read_bytes() for path in daemon.disk.rglob("*") if path.is_file()}


@pytest.mark.parametrize("by_model", [False, True])
@pytest.mark.parametrize("disk_is_on", [True, False])
def test_clear_outlives_a_crash(filled, by_model, disk_is_on):
    daemon, client, cache, tokens, kv = filled
    daemon.start()
    tenant, other = client.cache("m", LAYOUT, tenant="t"), client.cache("other", LAYOUT)
    tenant.store(tokens, kv)
    other.store(tokens, kv)
    daemon.settings["disk"]["capacity"] = "256MiB" if disk_is_on else 0
    daemon.restart()
    for child in daemon.children():
        child.suspend()  # So that no record is deleted
    client.clear("m") if by_model else cache.clear()
    for child in daemon.children():
        child.kill()
    daemon.settings["disk"]["capacity"] = "256MiB"
    daemon.restart(signal.SIGKILL)
    assert [load_exact(each, tokens, kv).tokens for each in (cache, tenant, other)] == [0, 1024 * (not by_model), 1024]
    assert stores_durably(daemon, client, cache)


def test_killed_disk_processes_are_restarted_and_none_outlives_the_daemon(filled):
    daemon, _, cache, tokens, kv = filled
    daemon.start()
    for child in daemon.children():
        child.kill()
    eventually(lambda: load_exact(cache, tokens, kv).tokens == 1024)
    children = daemon.children()
    daemon.stop(signal.SIGKILL)
    assert children
    eventually(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))


def test_stalled_disk_slows_no_store_and_what_it_loses_is_counted(serve):
    daemon = serve(dram={"capacity": 32 * BLOCK})
    prompts = [prompt(seed, 1024) for seed in range(8)]
    with tierstore.connect(daemon.address, timeout=2) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(*prompts[0])
        cache.evict(prompts[0][0][:1024], "dram")
        client.flush()
        for child in daemon.children():
            child.suspend()
        assert [cache.store(*each).tokens for each in prompts[1:]] == [1024] * 7
        assert load_exact(cache, *prompts[0]).tokens == 0
        assert client.failures == 0
        for child in daemon.children():
            child.resume()
        dropped = client.flush().dropped
        eventually(lambda: leased(client) == 0)
        assert 0 < dropped == 8 * 1024 - client.stats()["tiers"]["disk"]["tokens"]


def test_file_stays_within_capacity_through_churn_and_restarts(serve):
    daemon = serve(dram={"capacity": "4MiB"})
    layouts = [LAYOUT, tierstore.Layout(3, 3, 128, torch.bfloat16), tierstore.Layout.mla(1, 4, torch.float16)]
    with tierstore.connect(daemon.address) as client:
        for run, capacity in enumerate((16 << 20, 16 << 20, 8 << 20)):
            daemon.settings["disk"]["capacity"] = capacity
            daemon.restart()
            if run:
                assert load_exact(cache, tokens, kv).tokens == 512  # noqa: F821 - the hottest survive the shrinking
            for seed in range(120):
                cache = client.cache("m", layouts[seed % 3])
                tokens, kv = [seed, daemon.process.pid, *range(510)], noise(cache.layout, 512, seed)
                cache.store(tokens, kv)
                assert client.flush().dropped == 0
                assert sum(path.stat().st_size for path in daemon.disk.iterdir() if path.is_file()) <= capacity
            assert client.stats()["tiers"]["disk"]["used_bytes"] > 0.6 * capacity


def test_write_that_fails_just_after_a_clear_does_not_leave_the_tier_small(embed, tmp_path):
    client = embed(disk={"capacity": "16MiB"})
    cache, prompts = client.cache("m", LAYOUT), [prompt(seed, 1024) for seed in range(20)]
    for each in prompts:
        cache.store(*each)
        client.flush()
    with lmdb.open(str(tmp_path / "disk/blocks.mdb"), subdir=False, readonly=True, lib_version=0) as file, file.begin():
        cache.clear()  # As under a slow read, the pages that this frees cannot be used yet.
        for each in prompts[:4]:
            cache.store(*each)
        assert client.flush().dropped
    for each in prompts[4:13]:
        cache.store(*each)
        client.flush()
    assert client.stats()["tiers"]["disk"]["tokens"] >= 8 * 1024
