"""The commands that look into a running daemon, and change it."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import tomllib
from functools import partial

import pytest
import trustme

import tierstore
from tests.data import LAYOUT, eventually, load_exact, prompt
from tierstore.config import load_config, plain

TOKENS, KV = prompt(1, 256)
ODD = "[red]\x1b[2J\nmodel"


@pytest.fixture
def daemon(call, serve, monkeypatch):
    daemon = serve(prices={"model": "M", "input": 10_000, "read": 0.5})
    monkeypatch.setenv("TIERSTORE_CONFIG", str(daemon.config))
    return daemon


@pytest.fixture
def client(daemon):
    with tierstore.connect(daemon.address) as client:
        yield client


def test_stats_gives_the_prefill_saved_the_reasons_and_the_advice(call, client):
    cache = client.cache(ODD, LAYOUT, tenant="acme")
    for seed in range(32):
        cache.load(prompt(seed, 256)[0])
        cache.store(*prompt(seed, 256))
    cache.load(TOKENS)
    text = call("stats").out
    assert "prefill saved: 256 of 8,448 tokens (3.0%), worth 1.28 at the prices for M" in text
    assert re.search(r"^new +32 +8,192$", text, re.MULTILINE)
    assert re.search(r"^acme +8,... +3% +[0-9.]+ MiB", text, re.MULTILINE)
    assert "advice: writes far exceed reads" in text
    for shown in (text, call("namespaces").out):
        assert r"[red]\x1b[2J\nmodel" in shown


def test_watch_follows_the_daemon_through_a_restart_and_ends_on_ctrl_c(daemon, client):
    screen, terminal = pty.openpty()

    def wait_for(text, then=lambda: None):
        seen = b""
        while text.encode() not in seen:
            then()
            seen = seen[-100:] + os.read(screen, 1 << 16)

    command = [sys.executable, "-m", "tierstore", "stats", "--watch", "--interval", "0.1"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "50", "PYTHONUTF8": "1"}
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    with subprocess.Popen(command, stdout=terminal, env=environment, preexec_fn=heed_ctrl_c) as watch:
        os.close(terminal)
        try:
            cache = client.cache("m", LAYOUT)
            cache.store(TOKENS, KV)
            wait_for("█", lambda: cache.load(TOKENS))
            daemon.stop()
            wait_for("still trying")
            daemon.start()
            wait_for("prefill saved: 0 of 0")
            watch.send_signal(signal.SIGINT)
            wait_for("\x1b[?1049l")  # The terminal has its own screen back.
            assert watch.wait(20) == 0
        finally:
            watch.kill()
            os.close(screen)


def test_namespaces_lists_each_field_and_clear_takes_only_what_is_named(call, client):
    for model, tenant in ("ma", "mb", "na", "nb", ("n", "")):
        client.cache(model, LAYOUT, tenant=tenant, revision="v2").store(TOKENS, KV)
    text = call("namespaces", "--model", "m", "--tenant", "b").out
    assert all(
        re.search(line, text) for line in ("revision +v2", "layout +kv:2:2:64", "256 tokens .* in dram", "1 of 1")
    )
    for nothing in ([], ["--tenant", ""], ["--model", ""], ["--model", "", "--tenant", "a"]):
        assert call("clear", *nothing).status == 1
    assert call("clear", "--model", "m").out == "cleared 512 tokens\n"
    assert json.loads(call("clear", "--tenant", "a", "--json").out) == {"tokens": 256}
    assert "cleared 0 tokens: " in call("clear", "--model", "typo").out
    left = [each["namespace"] for each in json.loads(call("namespaces", "--json").out)["namespaces"]]
    assert sorted((each["model"], each["tenant"]) for each in left) == [("n", ""), ("n", "b")]


def test_named_caches_are_listed_extended_and_deleted(call, client):
    cache = client.cache("m", LAYOUT, tenant="a")
    cache.store(TOKENS, KV)
    cache.create_named("manual", TOKENS, "1h")
    assert re.search(r"manual +a +m +256 +256.0 KiB +[01]:", call("named", "list").out)
    assert call("named", "extend", "manual", "2d", "--tenant", "a").status == 0
    assert json.loads(call("named", "list", "--json").out)[0]["expires_in_seconds"] > 47 * 3600
    assert "is not a time" in call("named", "extend", "manual", "soon", "--tenant", "a").err
    assert call("named", "delete", "manual").status == 1  # It is a tenant's.
    assert call("named", "delete", "manual", "--tenant", "a").status == 0
    assert call("named", "list").out == "no named caches\n"


def test_reload_and_sighup_keep_the_cache_and_refuse_a_bad_file(call, daemon, client):
    cache = client.cache("m", LAYOUT)
    cache.store(TOKENS, KV)
    daemon.settings["dram"] |= {"ttl": "2h", "capacity": "32MiB"}
    daemon.settings["server"]["token"] = "new"
    daemon.write_config()
    assert call("reload").out == "changed: dram.ttl, server.token\nnot until a restart: dram.capacity\n"

    daemon.settings["dram"]["ttl"] = "soon"
    daemon.write_config()
    for result in (call("reload"), call("reload", "--address", daemon.address)):
        assert (result.status, result.err.count("\n")) == (1, 1)
        assert "dram.ttl" in result.err
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: daemon.log.read_text().count("stay as they were") == 2)
    assert client.settings()["dram"]["ttl"] == 7200

    daemon.settings["dram"]["ttl"] = "3h"
    daemon.write_config()
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: client.settings()["dram"]["ttl"] == 10800)
    assert load_exact(cache, TOKENS, KV).tiers["dram"] == 256
    assert daemon.stop() == 0


def test_config_show_is_the_daemons_own_settings_as_a_file_without_secrets(call, serve):
    tenants = {'"a.\\"b\\"\\n]".token': "secret-1", '"a.\\"b\\"\\n]".dram': 1_000_001, "é".join('""') + ".disk": "3GB"}
    daemon = serve(server={"token": "secret-2"}, dram={"ttl": 0.1 + 0.2}, control={"ttl": "90m"}, tenants=tenants)
    daemon.settings["control"]["ttl"] = "1s"  # The file now differs from what is in force.
    daemon.write_config()
    text = call("config", "show", "--config", daemon.config).out
    with tierstore.connect(daemon.address) as client:
        assert plain(load_config(tomllib.loads(text))) == client.settings()
    assert '# The daemon takes all of it soon after it starts.\ncapacity = "64MiB"' in text
    assert 'ttl = "90m"' in text
    assert "secret-" not in text + call("config", "show", "--config", daemon.config, "--json").out


def test_without_a_daemon_config_show_says_so_and_every_command_takes_the_variables(call, monkeypatch, tmp_path):
    monkeypatch.setenv("TIERSTORE_DRAM_CAPACITY", "1024TiB")
    result = call("config", "show")
    assert (result.status, tomllib.loads(result.out)["dram"]["capacity"]) == (0, "1024TiB")
    assert "No daemon answered" in result.err and result.out.startswith("# No daemon answered")
    assert call("config", "show", "--address", "unix:nothing").status == 1
    (tmp_path / "t.toml").write_text('dram.capacity = "1GiB"')
    assert "1.0 PiB" in call("config", "check", "t.toml").out
    assert "fix: lower dram.capacity" in call("doctor").out
    monkeypatch.setenv("TIERSTORE_DRAM_TLL", "1h")
    assert "TIERSTORE_DRAM_TLL" in call("config", "check", "t.toml").err


def test_commands_reach_a_daemon_over_mutual_tls_and_a_configs_token_goes_nowhere_else(call, serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    own, ca = str(tmp_path / "own.pem"), str(tmp_path / "ca.pem")
    daemon = serve(server={"listen": address, "tls_cert": own, "tls_key": own, "tls_client_ca": ca})
    options = ["--config", daemon.config, "--tls-ca", ca, "--tls-cert", own, "--tls-key", own]
    assert "dram" in call("stats", *options).out  # With the token that the daemon made
    assert re.search("^ok +daemon", call("doctor", *options).out, re.MULTILINE)
    assert "token" in call("stats", *options, "--address", address).err
    assert call("stats", *options[:4]).status == 1


def test_a_valkey_that_is_away_is_reported_without_its_password(call, serve):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        daemon = serve(shared={"url": f"valkey://user:hush@127.0.0.1:{dead.getsockname()[1]}"})
        stats, doctor, show = (
            call(*words.split(), "--config", daemon.config) for words in ("stats", "doctor", "config show")
        )
    assert "the shared tier does not answer" in stats.out
    assert doctor.status == 1 and re.search("^problem +shared", doctor.out, re.MULTILINE)
    assert 'url = "valkey://127.0.0.1:' in show.out
    assert "hush" not in stats.out + doctor.out + show.out


def test_shell_completion_offers_commands_and_options(call, monkeypatch):
    monkeypatch.setenv("_TIERSTORE_COMPLETE", "complete_bash")
    for words, offered in (("tierstore nam", ["named", "namespaces"]), ("tierstore clear --te", ["--tenant"])):
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
        assert sorted(call().out.split()) == offered
