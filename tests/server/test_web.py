"""/metrics, /healthz and the dashboard's figures, over HTTP."""

import socket
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import tierstore
from tests.conftest import settings
from tests.data import BLOCK, LAYOUT, prompt
from tests.web import SERVER, fetch, metric, overview, samples, url
from tierstore.address import Address
from tierstore.cli.scratch import ScratchDaemon
from tierstore.config import load_config
from tierstore.server import health, metrics, web
from tierstore.server.store import Store
from tierstore.wire import tierstore_pb2 as pb

PATHS = ("/", "/page.js", "/metrics", "/healthz", "/overview")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """It has stored 4 blocks, served them from DRAM and then from disk, and missed 2."""
    config = settings(server=SERVER, tenants={"acme.token": "theirs"})
    with ScratchDaemon(config, tmp_path_factory.mktemp("web")) as daemon, tierstore.connect(daemon.address) as client:
        cache, (tokens, kv) = client.cache("llama", LAYOUT, tenant="acme"), prompt(1, 256)
        cache.store(tokens, kv.zero_())
        cache.load(tokens)
        client.flush()
        cache.evict(tokens, "dram")
        cache.load(tokens)
        cache.load(range(128))
        yield daemon


@pytest.fixture
def inside(tmp_path):
    """A server in this process, whose limits and lock a test can reach."""
    with closing(Store(load_config(settings(disk={"capacity": 0, "path": tmp_path})))) as store:
        server = web.WebServer(Address.parse("127.0.0.1:0"), store.service)
        with closing(server):
            yield SimpleNamespace(server=server, banner=[f"dashboard: http://127.0.0.1:{server.server_address[1]}/"])


def dial(daemon):
    return socket.create_connection(("127.0.0.1", urlsplit(url(daemon)).port), timeout=5)


def test_metrics_count_what_happened_by_tier_and_reason(daemon):
    assert [metric(daemon, "tierstore_tier_hit_tokens_total", tier=tier) for tier in ("dram", "disk")] == [256, 256]
    assert metric(daemon, "tierstore_tier_kv_bytes", tier="disk") == 4 * BLOCK
    assert metric(daemon, "tierstore_tier_compression_ratio", tier="disk") > 1.3
    assert metric(daemon, "tierstore_tier_removed_blocks_total", tier="dram", reason="asked") == 4
    assert metric(daemon, "tierstore_miss_tokens_by_reason_total", reason="new") == 128
    assert metric(daemon, "tierstore_call_duration_seconds_bucket", call="load", tier="disk", le="+Inf") == 1
    assert metric(daemon, "tierstore_call_duration_seconds_sum", call="load", tier="disk") > 0
    assert metric(daemon, "tierstore_tier_up", tier="disk") == 1


def test_every_figure_in_the_stats_has_a_metric():
    apart = {"tiers", "advice", "latency_bounds", "latencies", "shared_reachable"}
    assert set(pb.StatsReply.DESCRIPTOR.fields_by_name) - apart == {*metrics.DAEMON, *metrics.SHARED}
    assert set(pb.TierStats.DESCRIPTOR.fields_by_name) == set(metrics.TIER)


def test_users_add_no_series_and_a_disk_that_failed_to_open_is_down_but_healthy(serve, tmp_path):
    (tmp_path / "file").touch()
    daemon = serve(server=SERVER, disk={"path": str(tmp_path / "file" / "disk"), "capacity": "8MiB"})
    before = [sample[:2] for sample in samples(daemon)]
    with tierstore.connect(daemon.address) as client:
        for name in "abc":
            client.cache(name, LAYOUT, tenant=name).store(*prompt(1, 64))
            client.cache(name, LAYOUT, tenant=name).load(range(128))
    assert [sample[:2] for sample in samples(daemon)] == before
    assert metric(daemon, "tierstore_tier_up", tier="disk") == 0
    assert fetch(daemon, "/healthz").text == "ok\n"


def test_overview_has_the_flows_the_misses_and_a_history(daemon):
    view = overview(daemon)
    flows = {(flow["from"], flow["to"]): flow["bytes"] // BLOCK for flow in view["flows"]}
    assert flows == {("engines", "dram"): 4, ("dram", "disk"): 4, ("disk", "dram"): 4, ("dram", "engines"): 8}
    assert view["misses"] == [{"reason": "new", "count": 1, "tokens": 128}]
    assert any(bar["rates"] and bar["rates"]["disk"] for bar in view["history"])
    assert [(each["name"], each["hit_tokens"], each["asked_tokens"]) for each in view["models"]] == [
        ("llama", 512, 640)
    ]


def test_only_the_admin_token_in_a_header_shows_a_tenant(daemon):
    assert [each["name"] for each in overview(daemon, Authorization="Bearer sesame")["tenants"]] == ["acme"]
    for path in (*PATHS, "/overview?token=sesame"):
        for headers in (
            {},
            *({"Authorization": value} for value in ("Bearer theirs", "Bearer é", "Bearer ", "Basic a")),
        ):
            assert "acme" not in fetch(daemon, path, **headers).text
    assert fetch(daemon, "/overview", Authorization="Bearer theirs").status == 403
    assert "sesame" not in daemon.log.read_text()


def test_a_page_under_a_strange_host_name_reads_no_model_but_prometheus_may_use_any(daemon):
    for host in ("rebound.example:7312", "127.0.0.1.example", "[", ""):
        assert all("llama" not in fetch(daemon, path, Host=host).text for path in PATHS)
        assert fetch(daemon, "/metrics", Host=host).status == 200
    assert all(overview(daemon, Host=host)["models"] for host in ("LocalHost:1", "[::1]:7312"))
    assert overview(daemon, Host="proxy.example", Authorization="Bearer sesame")["models"]


def test_bad_requests_are_refused_and_nothing_can_be_changed(daemon):
    assert [fetch(daemon, path).status for path in ("/../web.py", "/page/../web.py", "/nothing")] == [404] * 3
    assert {fetch(daemon, f"/overview?seconds={value}").status for value in ("-1", "nan", "3601", "9" * 5000)} == {400}
    assert {fetch(daemon, "/overview", method).status for method in ("POST", "DELETE", "OPTIONS")} == {501}
    assert (fetch(daemon, "/healthz", "HEAD").status, daemon.log.read_text()) == (200, "")


def test_idle_connections_neither_pile_up_nor_keep_a_probe_out(daemon):
    with ExitStack() as stack:
        idle = [stack.enter_context(dial(daemon)) for _ in range(2 * web.MAX_CONNECTIONS)]
        assert fetch(daemon, "/healthz").status == 200
        assert {peer.recv(1) for peer in idle[: web.MAX_CONNECTIONS]} == {b""}


@pytest.mark.parametrize(("piece", "patience"), [(b"a", 0.2), (b"a" * 60_000, 60)], ids=["slow", "large"])
def test_a_request_that_never_ends_is_cut_off(inside, monkeypatch, piece, patience):
    monkeypatch.setattr(web, "_PATIENCE_SECONDS", patience)
    with dial(inside) as peer, pytest.raises(ConnectionError):
        peer.sendall(b"GET / HTTP/1.1\r\n")
        for _ in range(50):
            peer.sendall(b"X: " + piece + b"\r\n")
            time.sleep(0.05)


def test_a_store_that_is_stuck_is_unhealthy(inside, monkeypatch):
    monkeypatch.setattr(health, "_ANSWER_SECONDS", 0.1)
    with inside.server.service.state.lock:
        assert fetch(inside, "/healthz").status == 503
    assert fetch(inside, "/healthz").status == 200
