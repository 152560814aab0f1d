"""`simulate` and `tune`, as a user runs them."""

import json
import re
import subprocess
import sys

import pytest

from tests.planning.traffic import branching
from tierstore.cli.main import main
from tierstore.config import load_config


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ({"timestamp": 1000 * t, "input_length": 512 * len(ids), "hash_ids": ids} for t, ids in branching(60, 0))
    (tmp_path / "<b>.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = [sys.executable, "-m", "tierstore"]
    return lambda *arguments: (
        subprocess.run([*command, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def test_sample_needs_no_file_and_a_config_may_be_past_this_host(run, tmp_path):
    (tmp_path / "big.toml").write_text(
        '[hbm]\ncapacity = "1TiB"\n[dram]\ncapacity = "99TiB"\n[disk]\ncapacity = "9PiB"'
    )
    result = json.loads(run("simulate", "sample", "--config", "big.toml", "--model", "deepseek-v3", "--json"))
    assert 0.5 < result["hit_rate"] == result["optimum_hit_rate"]
    assert result["tiers"]["hbm"]["share"] > 0.1 and result["disk_written_bytes"] == result["distinct_bytes"]


def test_tune_writes_a_valid_config_and_a_report_that_stands_alone(run, tmp_path):
    text = run("tune", "<b>.jsonl", "--bytes-per-token", "1KiB", "--memory", "16MiB", "--disk", "64MiB")
    assert "too short to judge the disk ttl" in text
    config, page = load_config(tmp_path / "tuned.toml"), (tmp_path / "tuned.html").read_text()
    assert (config.dram.capacity, config.disk.capacity) == (16 << 20, 64 << 20)
    plots = re.findall(r'<svg role="img" aria-label="(\w+): hit rate against (\w+)"', page)
    assert plots == [(tier, key) for tier in ("hbm", "dram", "disk") for key in ("capacity", "ttl")]
    assert "&lt;b&gt;.jsonl" in page and not re.search(r'<b>|<script|<link|src=|href="[^#]', page)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("simulate <b>.jsonl", "give --model or --bytes-per-token"),
        ("simulate nothing.jsonl", "cannot read nothing.jsonl"),
        ("simulate sample --model lama-8b", 'did you mean "llama-8b"'),
        ("simulate sample --bytes-per-token 0", "above zero"),
        ("simulate sample --bytes-per-token 1GiB", "limit of 1 GiB"),
        ("simulate sample --prefill nan", "above zero"),
        ("tune sample --memory lots", "--memory: 'lots' is not a size"),
        ("tune sample --cost 0.0001", "does not buy"),
        ("tune sample -o nowhere/tuned.toml", "cannot write"),
        ("tune <b>.jsonl --model llama-8b -o <b>.jsonl", "different files"),
    ],
)
def test_mistake_is_one_line(run, monkeypatch, capsys, arguments, reason):
    monkeypatch.setattr(sys, "argv", ["tierstore", *arguments.split()])
    with pytest.raises(SystemExit) as stop:
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code and reason in line
