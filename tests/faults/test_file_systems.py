"""A disk that is full or read-only."""

import signal
from contextlib import suppress

import pytest

import tierstore
from tests.data import LAYOUT, eventually, load_exact, prompt


def fill(volume):
    with suppress(OSError), (volume.path / "filler").open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def test_full_disk_is_counted_and_logged_once_and_is_used_again_when_there_is_room(serve, volume):
    daemon, first, second = serve(disk={"path": str(volume.path / "kv")}), prompt(1, 2048), prompt(2, 2048)
    with tierstore.connect(daemon.address) as client:
        cache = client.cache("m", LAYOUT)
        fill(volume)
        for seed in range(3, 8):
            cache.store(*prompt(seed, 128))
            assert client.flush().dropped == 128
        assert cache.store(*first).tokens == client.flush().dropped == load_exact(cache, *first).tokens == 2048
        assert client.stats()["disk_errors"] > 0
        (line,) = daemon.log.read_text().splitlines()
        assert "full" in line
        (volume.path / "filler").unlink()
        eventually(lambda: cache.store(*second) and client.flush().dropped == 0, seconds=10)
        daemon.restart(signal.SIGKILL)
        assert load_exact(cache, *second).tiers["disk"] == 2048


def test_file_system_smaller_than_the_capacity_keeps_the_newest(serve, volume):
    daemon = serve(disk={"path": str(volume.path / "kv")})
    with tierstore.connect(daemon.address) as client:
        cache = client.cache("m", LAYOUT)
        for seed in range(60):
            cache.store(*prompt(seed, 512))
            client.flush()
        assert "file system is full" in daemon.log.read_text()
        fill(volume)
        daemon.restart(signal.SIGKILL)
        assert [load_exact(cache, *prompt(seed, 512)).tokens for seed in (0, 58, 59)] == [0, 512, 512]
        assert cache.clear().tokens > 4096


def test_disk_that_turns_read_only_is_counted_and_never_claimed_to_be_written(serve, volume):
    daemon, kept, later = serve(disk={"path": str(volume.path / "kv")}), prompt(1, 256), prompt(2, 256)
    with tierstore.connect(daemon.address) as client:
        cache = client.cache("m", LAYOUT)
        cache.store(*kept)
        client.flush()
        volume.make_read_only()
        for child in daemon.children():
            child.kill()
        assert cache.store(*later).tokens == client.flush().dropped == load_exact(cache, *later).tokens == 256
        assert client.stats()["disk_errors"] > 0
        assert len(daemon.log.read_text().splitlines()) == 1

        daemon.restart(signal.SIGKILL)
        assert "Read-only file system" in daemon.log.read_text().splitlines()[-1]
        assert cache.store(*later).tokens == load_exact(cache, *later).tiers["dram"] == 256
        for call in (client.flush, cache.clear):
            with pytest.raises(tierstore.Unavailable, match="Read-only file system"):
                call()
