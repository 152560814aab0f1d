"""The commands, as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

import tierstore
from tests.data import LAYOUT, prompt
from tierstore import host

COMMAND = [sys.executable, "-m", "tierstore"]


@pytest.fixture
def run(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("run")))
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=280)


@pytest.fixture
def on_a_disk(tmp_path):
    if host.file_system(tmp_path) == "tmpfs":
        pytest.skip("cold reads need pytest's --basetemp on a disk")


def test_serve_needs_no_config_and_the_other_commands_find_it(run, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "serve"], stdout=subprocess.PIPE, text=True, env=environment) as daemon:
        try:
            banner = [daemon.stdout.readline() for _ in range(4)]
            assert [line.split()[0] for line in banner] == ["hbm:", "dram:", "disk:", "ready,"]
            assert str(tmp_path / "tierstore") in banner[2]
            with tierstore.connect() as client:
                client.cache("m", LAYOUT).store(*prompt(1, 1024))
            assert json.loads(run("stats", "--json").stdout)["tiers"]["dram"]["tokens"] == 1024
            assert "1,024 new tokens" in run("stats").stdout
            checks = {check["name"]: check for check in json.loads(run("doctor", "--json").stdout)["checks"]}
            assert checks["daemon"]["status"] == "ok"
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


def test_config_check_shows_what_was_understood_but_not_the_token(run, tmp_path):
    (tmp_path / "t.toml").write_text('[server]\ntoken = "sesame"\n[dram]\ncapacity = "1.5GiB"\nttl = 5400')
    text, data = run("config", "check", "t.toml").stdout, run("config", "check", "t.toml", "--json").stdout
    assert "ttl 90m" in text
    assert json.loads(data)["dram"]["capacity"] == 3 << 29
    assert "sesame" not in text + data


def test_doctor_fails_on_a_config_that_cannot_work(run, tmp_path):
    (tmp_path / "t.toml").write_text('dram.capacity = "1PiB"')
    result = run("doctor", "--config", "t.toml")
    assert result.returncode == 1
    assert "fix: lower dram.capacity" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve --config typo.toml", 'did you mean "ttl"'),
        ("serve --config huge.toml", "this machine has"),
        ("serve --config file.toml", "is not a socket"),
        ("config check missing.toml", "No such file"),
        ("stats", "no daemon is there"),
        ("stats --address nowhere", "is neither"),
        ("bench --model gpt-9", "is not one of"),
        ("bench --tokens 10", "64 or more"),
        ("bench --samples many", "--samples"),
        ("frobnicate", "No such command"),
    ],
)
def test_mistake_is_one_line_and_a_failure(run, tmp_path, arguments, cause):
    (tmp_path / "typo.toml").write_text('dram.tll = "1h"')
    (tmp_path / "huge.toml").write_text('dram.capacity = "1PiB"')
    (tmp_path / "file.toml").write_text('server.listen = "unix:file.toml"')
    result = run(*arguments.split())
    assert result.returncode != 0
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1


def test_daemon_and_light_commands_do_not_import_torch():
    modules = ", ".join(f"tierstore.cli.{name}" for name in ("main", "serve", "stats", "settings"))
    code = f"import sys, {modules}, tierstore.tiers.disk.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_bench_reports_each_tier_and_operation_and_plots_them(run, tmp_path, on_a_disk):
    options = "--shape 2,576 --tokens 256,100000k --samples 3 --device cpu --dir . --plot p.png --json"
    result = json.loads(run("bench", *options.split()).stdout)
    rows = {(row["tier"], row["op"]): row for row in result["rows"]}
    assert list(rows) == [(tier, op) for tier in ("dram", "disk") for op in ("store", "lookup", "load")]
    assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in rows.values())
    assert [rows[tier, "load"]["limit"] for tier in ("dram", "disk")] == ["memcpy", "cold file read"]
    assert [reason.split(":")[0] for reason in result["skipped"]] == ["hbm", "2,576, 102,400,000 tokens"]
    assert [path.name for path in tmp_path.iterdir()] == ["p.png"]


def test_demo_gives_the_cold_output_from_each_tier(run, on_a_disk):
    result = json.loads(run("demo", "--tokens", "200", "--device", "cpu", "--dir", ".", "--json").stdout)
    assert [max(each["tiers"], key=each["tiers"].get) for each in result["runs"][1:]] == ["dram", "disk", "disk"]
    assert all(each["same_output"] for each in result["runs"])
