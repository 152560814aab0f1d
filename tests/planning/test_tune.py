"""The tuner's choices."""

import itertools

import pytest

from tests.planning.traffic import chats_among_one_offs, config_of
from tierstore.config import GIB, load_config, parse_size
from tierstore.planning.cost import Hardware, Rent
from tierstore.planning.settings import write_config
from tierstore.planning.traces import Request, Trace
from tierstore.planning.tune import Budget, Tuner

MIB = 1 << 20
RENT = Rent(dram=3, disk=0.1)


def tune(prompts, config, memory=None, disk=None, cost=None):
    """A block is 1 MiB."""
    trace = Trace(Request.of(seconds, 64 * len(ids), ids, 64, MIB) for seconds, ids in prompts)
    budget, stages = Budget(memory, disk, cost, RENT), []
    result = Tuner(trace, config, budget, Hardware(1000, 1000 * GIB, 24 * GIB, 2 * GIB, 1), stages.append).run()
    assert len(stages) == budget.replays(config)
    return result


def pairs(count, apart, gap, first=0):
    """Each prompt comes back once."""
    return [(i * apart + again * gap, [2 * i, 2 * i + 1]) for i in range(first, first + count) for again in (0, 1)]


def test_scarce_memory_gets_the_better_policy_and_a_short_trace_leaves_the_ttl():
    result = tune(chats_among_one_offs(300, gap=20), config_of(1, ttl="1h"), memory=200 * MIB)
    assert result["settings"]["dram"] == {"capacity": "200MiB", "ttl": "1h", "policy": "adaptive"}
    assert result["check"]["tuned"]["hit_rate"] > 2 * result["check"]["given"]["hit_rate"]
    assert "too short to judge the dram ttl of 1h" in result["notes"][0]


@pytest.mark.parametrize(("given", "chosen"), [("1m", "5m"), ("1h", "10m")])
def test_long_trace_fits_the_ttl_to_the_pauses_and_gives_back_idle_memory(given, chosen):
    result = tune(pairs(120, apart=150, gap=200), config_of(1, ttl=given), memory=8 * GIB)
    assert result["settings"]["dram"]["ttl"] == chosen
    assert parse_size(result["settings"]["dram"]["capacity"]) < 64 * MIB
    assert result["check"]["tuned"]["hit_rate"] >= 0.5
    assert not any("too short" in note for note in result["notes"])


def test_choice_that_fails_on_the_rest_of_the_trace_is_not_made():
    result = tune(pairs(110, 150, gap=20) + pairs(40, 150, gap=900, first=110), config_of(1, ttl="1h"), memory=GIB)
    assert result["settings"]["dram"] == {"capacity": "1GiB", "ttl": "1h", "policy": "lru"}
    assert "given settings are kept" in result["notes"][-1]


def test_money_goes_to_the_disk_when_only_that_can_hold_the_traffic():
    config = config_of(1, disk={"capacity": "1MiB"})
    result = tune(pairs(200, apart=1, gap=60.5), config, cost=0.06)
    assert 0.05 < result["monthly_cost"] <= 0.06
    assert result["check"]["tuned"]["hit_rate"] > 0.5 > result["check"]["tuned"]["memory_hit_rate"]


@pytest.mark.parametrize(("memory", "disk", "cost"), [*itertools.product([None, GIB], [None, 0, 10 * GIB], [0.5, 900])])
def test_no_split_is_past_any_limit(memory, disk, cost):
    for split in Budget(memory, disk, cost, RENT).splits(config_of(1, disk={"capacity": "1MiB"})):
        assert RENT.of(split) <= cost and 0 < split["dram"] <= (memory or 1e18)
        assert disk is None or split["disk"] <= disk


def test_written_config_keeps_comments_secrets_and_the_meaning_of_paths(tmp_path):
    base, output = tmp_path / "etc" / "base.toml", tmp_path / "tuned.toml"
    base.parent.mkdir()
    base.write_text('\ufeffdram.ttl = 5 # Mine\r\n[server]\r\ntoken = "sesame"\r\n[disk]\r\npath = "kv"', "utf-8")
    base.chmod(0o600)
    output.write_text("old")
    write_config({"hbm": {"ttl": "1m"}, "dram": {"ttl": "2m", "capacity": "1GiB"}, "disk": {"ttl": "3m"}}, base, output)
    config = load_config(output)
    assert (config.hbm.ttl, config.dram.ttl, config.dram.capacity, config.disk.ttl) == (60, 120, GIB, 180)
    assert (config.server.token, config.disk.path) == ("sesame", base.parent / "kv")
    assert "# Mine" in output.read_text() and output.stat().st_mode & 0o777 == 0o600
