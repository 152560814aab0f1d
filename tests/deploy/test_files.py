"""What deploy/ ships, against the daemon and against the tools that read it."""

import json
import re
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from tests.conftest import settings
from tests.web import SERVER, fetch, metric, overview, samples
from tierstore.cli.scratch import ScratchDaemon
from tierstore.config import load_config

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]

# A series' values, a minute apart, while all is well
WELL = {
    'up{job="tierstore"}': "1x240",
    'process_start_time_seconds{job="tierstore"}': "5x240",
    'tierstore_tier_up{tier="disk"}': "1x240",
    "tierstore_corrupt_blocks_total": "3x240",
    "tierstore_disk_errors_total": "0x220 1x20",
    "tierstore_stored_tokens_total": "0+100x240",
    "tierstore_dropped_tokens_total": "0+5x240",
    "tierstore_shared_errors_total": "0x220 1x20",
    "tierstore_shared_dropped_tokens_total": "0+5x240",
    "tierstore_requests_total": "0+1000x240",
    'tierstore_misses_total{reason="unavailable"}': "0+5x240",
    'tierstore_misses_total{reason="evicted"}': "0+50x240",
    'tierstore_call_duration_seconds_bucket{call="lookup",le="0.01"}': "0+100x240",
    'tierstore_call_duration_seconds_bucket{call="lookup",le="1"}': "0+100x240",
    'tierstore_call_duration_seconds_bucket{call="lookup",le="+Inf"}': "0+100x240",
    "tierstore_hit_tokens_total": "0+100x240",
    "tierstore_miss_tokens_total": "0+100x240",
}
TROUBLE = {
    "TierstoreDown": ('up{job="tierstore"}', "1x230 0x10"),
    "TierstoreRestarting": ('process_start_time_seconds{job="tierstore"}', "5x200 6 7 8x40"),
    "TierstoreTierDown": ('tierstore_tier_up{tier="disk"}', "0x240"),
    "TierstoreCorruptBlocks": ("tierstore_corrupt_blocks_total", "3x220 4x20"),
    "TierstoreDiskErrors": ("tierstore_disk_errors_total", "0+1x240"),
    "TierstoreDroppingWrites": ("tierstore_dropped_tokens_total", "0+20x240"),
    "TierstoreSharedErrors": ("tierstore_shared_errors_total", "0+1x240"),
    "TierstoreDroppingSharedWrites": ("tierstore_shared_dropped_tokens_total", "0+20x240"),
    "TierstoreSlowLookups": ('tierstore_call_duration_seconds_bucket{call="lookup",le="0.01"}', "0+90x240"),
    "TierstoreReadsTimingOut": ('tierstore_misses_total{reason="unavailable"}', "0+20x240"),
    "TierstoreTooSmall": ('tierstore_misses_total{reason="evicted"}', "0+200x240"),
    "TierstoreHitRateFell": ("tierstore_hit_tokens_total", "0+100x170 17000+10x70"),
}


def needs(tool):
    return pytest.mark.skipif(not shutil.which(tool), reason=f"{tool} is not on PATH")


def succeeds(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """Its Valkey is a port that is held, and never listened on."""
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        shared = {"url": f"valkey://user:hush@127.0.0.1:{dead.getsockname()[1]}"}
        with ScratchDaemon(settings(server=SERVER, shared=shared), tmp_path_factory.mktemp("deploy")) as daemon:
            yield daemon


def test_a_valkey_that_is_away_is_a_tier_that_is_down_in_a_daemon_that_is_healthy(daemon):
    assert metric(daemon, "tierstore_tier_up", tier="shared") == 0
    assert "the shared tier does not answer" in overview(daemon)["faults"]
    assert fetch(daemon, "/healthz").status == 200


def test_every_series_that_the_alerts_and_grafana_name_is_served(daemon):
    served = samples(daemon)
    for query in (*QUERIES, *(rule["expr"] for rule in RULES)):
        selectors = re.findall(r"\b((?:tierstore|process)_\w+|up)({.*?})?", query)
        assert selectors, query
        for name, matchers in selectors:
            labels = {key: value for key, value in re.findall(r'(\w+)="(.*?)"', matchers) if key != "job"}
            found = any(each.name == name and labels.items() <= each.labels.items() for each in served)
            assert found or name == "up", f"{name}{matchers}"


@needs("promtool")
def test_prometheus_accepts_the_metrics_and_grafanas_queries(daemon, tmp_path):
    succeeds("promtool", "check", "metrics", input=fetch(daemon, "/metrics").text)
    rules = [{"record": f"q{i}", "expr": query.replace("$__rate_interval", "1m")} for i, query in enumerate(QUERIES)]
    (tmp_path / "rules.yml").write_text(yaml.dump({"groups": [{"name": "grafana", "rules": rules}]}))
    succeeds("promtool", "check", "rules", tmp_path / "rules.yml", DEPLOY / "alerts.yml")


@needs("promtool")
def test_each_alert_fires_on_its_own_trouble_and_on_no_other(tmp_path):
    assert list(TROUBLE) == [rule["alert"] for rule in RULES]

    def case(series, alerts):
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "4h", "exp_samples": firing}],
        }

    tests = [case(WELL, []), *(case(WELL | dict([change]), [alert]) for alert, change in TROUBLE.items())]
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": tests}))
    succeeds("promtool", "test", "rules", tmp_path / "test.yml")


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "tierstore.service").read_text()
    (tmp_path / "tierstore.service").write_text(unit.replace("/opt/tierstore/bin/tierstore", sys.executable))
    assert "tierstore" not in succeeds("systemd-analyze", "verify", tmp_path / "tierstore.service")
    deadline = load_config(DEPLOY / "tierstore.toml").server.shutdown_deadline
    assert deadline < int(re.search(r"TimeoutStopSec=(\d+)", unit)[1])


def test_the_daemonset_agrees_with_its_config():
    config_map, daemon_set = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    config = load_config(tomllib.loads(config_map["data"]["tierstore.toml"]))
    pod = daemon_set["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    mounts = {Path(mount["mountPath"]) for mount in container["volumeMounts"]}
    assert {config.disk.path, config.server.listen[0].path.parent} <= mounts
    assert config.server.http.port == container["ports"][0]["containerPort"]
    assert config.server.shutdown_deadline < pod["terminationGracePeriodSeconds"]
    assert config.dram.capacity < int(container["resources"]["limits"]["memory"].removesuffix("Gi")) << 30
