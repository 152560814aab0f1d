"""Two hosts on real Valkey servers."""

import shutil
import signal
import threading
import time
from contextlib import ExitStack

import pytest
import trustme

import tierstore
from tests.data import BLOCK, LAYOUT, eventually, load_exact, prompt
from tierstore.config import load_config, plain

pytest.importorskip("valkey")
if not shutil.which("valkey-server"):
    pytest.skip("valkey-server is not on PATH: `make valkey` fetches it", allow_module_level=True)

from tests.shards import Shards, free_ports

TOKENS, KV = prompt(0, 640)


@pytest.fixture
def single():
    with Shards(1) as shards:
        yield shards


@pytest.fixture(scope="module")
def cluster():
    with Shards(3) as shards:
        yield shards


@pytest.fixture
def host(single):
    """Stores in this process, with the real clock, which Valkey's expiry also uses."""
    with ExitStack() as stack:

        def start(shared=(), dram="64MiB", **sections):
            config = {"hbm": {"capacity": 0}, "dram": {"capacity": dram}, "disk": {"capacity": 0}} | sections
            return stack.enter_context(tierstore.embedded(config | {"shared": {"url": single.url, **dict(shared)}}))

        yield start


def put(client, tokens=TOKENS, kv=KV, model="m", tenant=None, **control):
    client.cache(model, LAYOUT, tenant=tenant).store(tokens, kv, **control)
    client.flush()


def found(client, tokens=TOKENS, kv=KV, model="m", tenant=None):
    return load_exact(client.cache(model, LAYOUT, tenant=tenant), tokens, kv)


@pytest.mark.parametrize("transport", ["shm", "stream"])
def test_what_one_daemon_stores_hits_through_another(serve, cluster, transport):
    daemons = [serve(shared={"url": cluster.url}) for _ in range(2)]
    with (
        tierstore.connect(daemons[0].address) as one,
        tierstore.connect(daemons[1].address, transport=transport) as two,
    ):
        put(one, model=transport)
        assert all(node.dbsize() for node in cluster.nodes)
        cache = two.cache(transport, LAYOUT)
        assert cache.store(TOKENS[:128], KV[:, :, :128]).tokens == 128
        assert (
            cache.lookup(TOKENS).tiers == found(two, model=transport).tiers == {"dram": 128, "disk": 0, "shared": 512}
        )
        assert found(two, model=transport).tiers["dram"] == 640
        assert found(two, model=transport, tenant="other").tokens == found(two, model="other").tokens == 0
        stats = two.stats()
        assert (stats["tiers"]["shared"]["hit_tokens"], stats["stored_tokens"], stats["shared_errors"]) == (512, 128, 0)


def test_killing_a_shard_under_load_gives_only_misses_and_hits_resume(serve, cluster):
    daemons = [
        serve(shared={"url": cluster.url}, dram={"capacity": 24 * BLOCK}, disk={"capacity": 0}) for _ in range(2)
    ]
    hits, failures, stop = [], [], threading.Event()

    def work(first):
        try:
            for seed in range(first, 1 << 30, 2):
                put(one, *prompt(seed, 256))
                hits.append(found(two, *prompt(seed, 256)).tokens)
                if stop.is_set():
                    break
        except BaseException as error:
            failures.append(error)

    with tierstore.connect(daemons[0].address) as one, tierstore.connect(daemons[1].address) as two:
        threads = [threading.Thread(target=work, args=(first,)) for first in (1, 2)]
        for thread in threads:
            thread.start()
        try:
            for shard in range(3):  # One of them has the list of clears, and one is the URL's.
                eventually(lambda: failures or hits[-8:] == [256] * 8)
                cluster.kill(shard)
                eventually(lambda: failures or hits[-8:] == [0] * 8)
                cluster.start(shard)
            eventually(lambda: failures or hits[-8:] == [256] * 8)
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        assert (failures, one.failures, two.failures) == ([], 0, 0)
        assert two.stats()["shared_errors"] and one.stats()["shared_dropped_tokens"]
    assert "Traceback" not in daemons[0].log.read_text() + daemons[1].log.read_text()


def test_a_stopped_valkey_means_misses_and_a_local_hit_never_asks_it(host, single):
    client = host()
    put(client)
    single.nodes[0].config_resetstat()
    assert client.cache("m", LAYOUT).lookup(TOKENS).tokens == found(client).tokens == 640
    assert "cmdstat_exists" not in single.nodes[0].info("commandstats")
    single.processes[0].send_signal(signal.SIGSTOP)
    assert found(client, *prompt(0, 1280)[:1], KV).tokens == 640
    put(client, *prompt(1, 64))
    assert (client.failures, client.stats()["shared_reachable"]) == (0, False)


def test_a_prompt_larger_than_dram_streams_in(host):
    put(host(), *prompt(1, 64 * 100))
    assert found(host(dram=8 * BLOCK), *prompt(1, 64 * 100)).tokens == 6400


def test_a_damaged_or_swapped_record_is_a_counted_miss_and_is_written_again(host, single):
    put(host())
    (node, first), (_, second), *_ = single.records()
    value = node.get(first)
    for bad in (
        node.get(second),
        value[:-1],
        b"",
        bytes([value[0] ^ 1]) + value[1:],
        value[:999] + b"?" + value[1000:],
    ):
        node.set(first, bad)
        client = host()
        assert found(client).tokens < 640 and client.stats()["corrupt_blocks"] == 1
        put(client)
        assert found(host()).tokens == 640


def test_a_clear_reaches_every_host_and_one_that_was_down(host, tmp_path):
    disk = {"path": tmp_path, "capacity": "64MiB"}
    one, two = host(), host()
    with host(disk=disk) as away:
        for client in (one, two, away):
            put(client)
            put(client, model="kept")
    one.clear("m")
    with host(disk=disk) as away:
        assert [found(client).tokens for client in (one, two, away, host())] == [0] * 4
        assert found(away, model="kept").tiers["disk"] == 640
        put(away, TOKENS, new := prompt(7, 640)[1])
        assert found(two, TOKENS, new).tiers["shared"] == 640
    assert found(host(disk=disk), TOKENS, new).tiers["disk"] == 640


def test_a_clear_made_during_an_outage_says_so_and_is_delivered_later(host, single):
    one, two = host(), host()
    put(one)
    assert found(two).tokens == 640
    single.processes[0].send_signal(signal.SIGSTOP)
    with pytest.raises(tierstore.Unavailable, match="cleared on this host"):
        one.clear("m")
    single.processes[0].send_signal(signal.SIGCONT)
    eventually(lambda: found(one).tokens or two.cache("m", LAYOUT).lookup(TOKENS).tokens == 0)
    assert found(one).tokens == found(host()).tokens == 0


def test_a_full_list_of_clears_takes_only_whole_models_and_tenants(host, monkeypatch):
    monkeypatch.setattr("tierstore.server.shared.clears.MAX_IDS", 0)
    client = host()
    put(client)
    with pytest.raises(ValueError, match="whole model or tenant"):
        client.cache("m", LAYOUT).clear()
    assert client.clear("m").tokens == 640


def test_losing_the_list_of_clears_revives_nothing(host, single):
    with host() as client:
        put(client)
        client.clear("m")
    single.nodes[0].delete("tierstore:1:clears")
    assert single.records() and found(host()).tokens == 0


def test_records_have_the_tiers_ttl_or_the_requests_and_keep_their_age(host, single):
    def seconds_left():
        return sorted({round(node.ttl(name), -2) for node, name in single.records()})

    put(host({"ttl": "1h"}), breakpoints={64: "2h"}, ttl=1000)
    assert seconds_left() == [1000, 7200]
    put(host({"ttl": "1h", "max_age": 500}), *prompt(1, 64))
    put(host({"ttl": "1h"}), *prompt(2, 64))
    assert seconds_left() == [500, 1000, 3600, 7200]
    for node, name in single.records():
        node.expire(name, 100)
    reader = host({"ttl": "1h"})
    found(reader), reader.flush()
    assert seconds_left() == [100, 1000, 7200]
    time.sleep(0.2)
    assert found(host(control={"max_age": 0.1})).tokens == 0


def test_evict_removes_from_the_shared_tier_and_no_store_adds_nothing(host, single):
    client = host()
    put(client, no_store=True)
    assert single.records() == []
    put(client)
    assert client.cache("m", LAYOUT).evict(TOKENS, "shared").tokens == 640
    assert (single.records(), client.cache("m", LAYOUT).lookup(TOKENS).tokens) == ([], 640)
    put(client)
    assert host().cache("m", LAYOUT).evict(TOKENS).tokens == 640 and single.records() == []


def test_a_full_valkey_that_evicts_nothing_still_serves_reads(host, single):
    client = host()
    put(client)
    single.nodes[0].config_set("maxmemory-policy", "noeviction")
    reader = host()
    single.nodes[0].config_set("maxmemory", 1)
    put(client, *prompt(1, 64))
    assert client.stats()["shared_dropped_tokens"] == 64
    assert found(reader).tokens == found(host()).tokens == 640


def test_the_password_is_used_and_never_shown(host, single, caplog):
    single.nodes[0].config_set("requirepass", "s3cret")
    shared = {"url": single.url.replace("//", "//:s3cret@")}
    put(host(shared))
    assert (found(host(shared)).tokens, found(host()).tokens) == (640, 0)
    config = load_config({"shared": shared})
    assert "s3cret" not in f"{plain(config)} {config!r} {caplog.text}"
    with pytest.raises(ValueError, match="valkey://HOST:PORT") as refusal:
        load_config({"shared": {"url": "redis://:s3cret@localhost"}})
    assert "s3cret" not in str(refusal.value)


def test_tls_checks_the_servers_name(host, tmp_path):
    authority, (port,), pem = trustme.CA(), free_ports(1), tmp_path / "server.pem"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with Shards(1, "--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no"):
        right, wrong = (
            {"url": f"valkeys://{name}:{port}?ssl_ca_certs={tmp_path}/ca.pem"} for name in ("127.0.0.1", "localhost")
        )
        put(host(right))
        assert (found(host(right)).tokens, found(host(wrong)).tokens) == (640, 0)
