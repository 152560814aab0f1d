"""The sums behind the dashboard and `tierstore stats`."""

from types import SimpleNamespace

import pytest

from tierstore.server.dashboard import KEPT_SECONDS, READING_SECONDS, Dashboard
from tierstore.server.overview import overview
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import as_dict


def test_a_period_counts_only_what_happened_in_it():
    """For an hour and a half all hits come from DRAM, and then for ten minutes half of the tokens come from disk."""
    now = pb.StatsReply(tiers={"dram": {}, "disk": {}})

    def five_seconds_pass(_):
        late = now.uptime_seconds >= 5400
        now.uptime_seconds += READING_SECONDS
        now.hit_tokens += 64
        now.miss_tokens += 64 * late
        now.tiers["disk" if late else "dram"].hit_tokens += 64
        return now.uptime_seconds >= 6000

    service = SimpleNamespace(
        stats=lambda _: pb.StatsReply.FromString(now.SerializeToString()), namespaces=lambda _: pb.NamespacesReply()
    )
    dashboard = Dashboard(service)
    dashboard.record(SimpleNamespace(wait=five_seconds_pass))
    minutes, hour, ever = (dashboard.view(seconds, models=False, tenants=False) for seconds in (300, KEPT_SECONDS, 0))
    assert [view["seconds"] for view in (minutes, hour, ever)] == [300, 3600, 6000]
    assert [tier["hit_tokens"] for tier in minutes["tiers"]] == [0, 60 * 64]
    assert [bar["rates"] for bar in minutes["history"]] == [{"dram": 0, "disk": 0.5}] * 60
    assert [bar["rates"]["dram"] for bar in hour["history"]] == [1] * 50 + [0] * 10
    assert ever["hit_tokens"] == 1200 * 64


@pytest.mark.parametrize(("counts", "p50", "p99"), [([50, 49, 1], 1, 2), ([49, 49, 2], 2, None), ([1, 0, 0], 1, 1)])
def test_a_percentile_is_the_bound_of_its_bucket(counts, p50, p99):
    stats = pb.StatsReply(tiers={"dram": {}}, latency_bounds=[1, 2], latencies=[{"call": "store", "counts": counts}])
    (latency,) = overview(as_dict(stats))["latencies"]
    assert (latency["p50"], latency["p99"]) == (p50, p99)


def test_flows_with_every_tier():
    tiers = {
        "hbm": {"admitted_bytes": 1, "hit_bytes": 2},
        "dram": {"admitted_bytes": 110, "hit_bytes": 4},
        "disk": {"admitted_bytes": 8, "hit_bytes": 16},
        "shared": {"admitted_bytes": 32, "hit_bytes": 64},
    }
    flows = overview(as_dict(pb.StatsReply(tiers=tiers, stored_bytes=10)))["flows"]
    assert {f"{flow['from']} > {flow['to']}": flow["bytes"] for flow in flows} == {
        "engines > dram": 10,
        "dram > hbm": 1,
        "dram > disk": 8,
        "dram > shared": 32,
        "disk + shared > dram": 100,
        "dram > engines": 84,
        "hbm > engines": 2,
    }
