"""`tierstore check`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import tierstore
from tests.conftest import settings
from tests.data import BLOCK, LAYOUT, prompt

TOKENS, KV = prompt(1, 1024)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound")
    with tierstore.embedded(settings(disk={"path": path})) as client:
        client.cache("m", LAYOUT).store(TOKENS, KV)
    return path


@pytest.fixture
def store(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "disk")


def check(*arguments):
    return subprocess.run([sys.executable, "-m", "tierstore", "check", *arguments], capture_output=True, text=True)


def files(directory):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


def test_sound_store_passes_and_is_left_as_it_was(store, tmp_path):
    (tmp_path / "t.toml").write_text('[disk]\npath = "disk"')
    before = files(store)
    done = check("--config", tmp_path / "t.toml", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["sound_records"], result["kv_bytes"]) == (0, True, 16, 16 * BLOCK)
    assert files(store) == before


def test_flipped_byte_fails_and_is_counted(store, monkeypatch):
    monkeypatch.setenv("TIERSTORE_DISK_PATH", str(store))
    data = bytearray((store / "blocks.mdb").read_bytes())
    data[data.index(KV[0, 0, 5 * 64].view(torch.uint8).numpy().tobytes())] ^= 1
    (store / "blocks.mdb").write_bytes(data)
    done = check()
    assert (done.returncode, done.stderr) == (1, "")
    assert "is damaged" in done.stdout and "15 of 16" in done.stdout


def test_file_that_crashes_lmdb_is_reported_and_left_as_it_was(store):
    os.truncate(store / "blocks.mdb", 8192)
    before = files(store)
    done = check(store)
    assert (done.returncode, done.stderr) == (1, "")
    assert "Bus error" in done.stdout
    assert files(store) == before


def test_what_cannot_be_audited_is_refused_in_one_line(store, embed, tmp_path):
    with embed():
        refusals = {"stop it first": check(store)}
    (store / "format-2").touch()
    refusals |= {"needs a newer": check(store), "not the directory of a disk tier": check(tmp_path / "nothing")}
    for reason, done in refusals.items():
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
        assert reason in done.stderr
