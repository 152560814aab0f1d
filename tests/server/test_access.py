"""Tokens, tenants, TLS and trusted users."""

import os
import stat
import subprocess
import sys
import threading

import grpc
import pytest
import trustme

import tierstore
from tests.data import BLOCK, LAYOUT, load_exact, prompt
from tierstore.config import load_config
from tierstore.keys import block_keys
from tierstore.server import access
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire import tierstore_pb2_grpc as pb_grpc
from tierstore.wire.messages import namespace_message

TOKENS, KV = prompt(0, 256)
TENANTS = {"a.token": "secret-a", "b.token": "secret-b"}


def tcp(daemon):
    return daemon.banner[-1].split()[-1]


@pytest.fixture
def daemon(serve):
    daemon = serve(server={"token": "secret-admin"}, tenants=TENANTS)
    daemon.settings["server"]["listen"] = [daemon.address, "127.0.0.1:0"]
    daemon.restart()
    return daemon


def test_a_tenant_reaches_nothing_of_anothers_even_with_the_right_keys(daemon):
    with tierstore.connect(tcp(daemon), token="secret-b") as owner, grpc.insecure_channel(tcp(daemon)) as channel:
        theirs = owner.cache("m", LAYOUT)
        theirs.store(TOKENS, KV)
        theirs.create_named("kept", TOKENS, "1h")
        namespace, stub = namespace_message(theirs.blocks.namespace), pb_grpc.TierstoreStub(channel)
        keys = block_keys(theirs.blocks.namespace, TOKENS)

        def calls(tenant):
            namespace.tenant = tenant
            prefix = pb.Prefix(namespace=namespace, keys=keys)
            return {
                **dict.fromkeys(("Lookup", "Prefetch", "Announce", "Touch"), prefix),
                "Load": pb.LoadRequest(prefix=prefix),
                "Evict": pb.EvictRequest(prefix=prefix),
                "KeepWarm": pb.KeepWarmRequest(prefix=prefix, seconds=9),
                "Clear": namespace,
                **dict.fromkeys(("ClearSelected", "Namespaces", "ListNamed"), pb.Selection(model="m", tenant=tenant)),
                "CreateNamed": pb.CreateNamedRequest(prefix=prefix, name="kept", ttl_seconds=9),
                **dict.fromkeys(("ExtendNamed", "DeleteNamed"), pb.Name(name="kept", tenant=tenant, ttl_seconds=9)),
                "Store": iter([pb.StoreMessage(header=pb.StoreRequest(prefix=prefix))]),
                "Flush": pb.FlushRequest(),
                "Stats": pb.StatsRequest(),
                "Record": pb.RecordRequest(),
                "Settings": pb.SettingsRequest(),
            }

        def outcome(method, request, token):
            try:
                reply = getattr(stub, method)(request, metadata=[("authorization", f"Bearer {token}")], timeout=20)
                return next(reply).result if method == "Load" else reply
            except grpc.RpcError as error:
                return error.code()

        assert {*calls("b"), "Hello"} == set(pb.DESCRIPTOR.services_by_name["Tierstore"].methods_by_name)
        for token, refusal in (("secret-a", "PERMISSION_DENIED"), ("secret", "UNAUTHENTICATED")):
            assert {outcome(*call, token) for call in calls("b").items()} == {grpc.StatusCode[refusal]}
        for method, request in calls("").items():  # An empty name is the caller's own.
            reply = outcome(method, request, "secret-a")
            assert not any(getattr(reply, field, 0) for field in ("tokens", "namespaces", "caches", "total"))
        assert load_exact(theirs, TOKENS, KV).tokens == owner.list_named()[0].tokens == 256
    assert "secret" not in daemon.log.read_text() + "".join(daemon.banner)


def test_a_tenants_token_gets_no_shared_memory_and_a_wrong_one_nothing_even_on_the_daemons_socket(daemon):
    for address in (daemon.address, tcp(daemon)):
        with tierstore.connect(address, token="secret-a") as client:
            assert (client.transport, client.tenant) == ("stream", "a")
            assert client.cache("m", LAYOUT).store(TOKENS, KV).tokens == 256
            with pytest.raises(ValueError, match="admin"):
                client.stats()
            with pytest.raises(ValueError, match=f"{access.MIN_TENANT_BLOCK_BYTES} bytes"):
                tiny = tierstore.Layout(1, 1, 1, KV.dtype)
                client.cache("m", tiny).store(*prompt(0, 64, tiny))
        with pytest.raises(tierstore.Unavailable, match="shared memory"):
            tierstore.connect(address, token="secret-a", transport="shm")
        with pytest.raises(tierstore.Unavailable, match="token"):
            tierstore.connect(address, token="secret-aa")
    with tierstore.connect(tcp(daemon), token="secret-admin") as admin:
        assert admin.transport == "shm"
        assert load_exact(admin.cache("m", LAYOUT, tenant="a"), TOKENS, KV).tokens == 256
        assert "secret" not in str(admin.settings())


def test_a_stranger_is_refused_before_its_request_arrives(daemon):
    ended = threading.Event()
    with grpc.insecure_channel(tcp(daemon)) as channel:
        call = channel.stream_unary("/tierstore.v1.Tierstore/Lookup").future(iter(ended.wait, True), timeout=20)
        assert call.code() == grpc.StatusCode.UNAUTHENTICATED
        ended.set()


def test_a_clear_by_tenant_or_by_both_is_durable_and_spares_the_rest(embed):
    pairs = [(model, tenant) for model in "mn" for tenant in ("", "a", "b")]
    with embed() as client:
        for model, tenant in pairs:
            client.cache(model, LAYOUT, tenant=tenant).store(TOKENS, KV)
        client.flush()
        assert (client.clear(tenant="a").tokens, client.clear("m", tenant="b").tokens) == (512, 256)
        with pytest.raises(ValueError, match="name a model"):
            client.clear()
    held = [entry["namespace"] for entry in embed().namespaces()["namespaces"]]
    assert sorted((entry["model"], entry["tenant"]) for entry in held) == [("m", ""), ("n", ""), ("n", "b")]


def test_a_tenant_at_its_quota_evicts_only_its_own_blocks_oldest_first(embed):
    quota = {"dram": 8 * BLOCK, "disk": 20 * BLOCK}
    client = embed(dram={"capacity": 16 * BLOCK, "policy": "lru"}, disk={"policy": "lru"}, tenants={"a": quota})
    other, greedy = client.cache("m", LAYOUT, tenant="b"), client.cache("m", LAYOUT, tenant="a")
    other.store(TOKENS, KV)
    for seed in range(1, 20):
        assert greedy.store(*prompt(seed, 256)).tokens == 256
        client.flush()
        held = client.namespaces(tenant="a")["namespaces"][0]["bytes"]
        assert all(held[tier] <= most for tier, most in quota.items())
    assert other.lookup(TOKENS).tiers["dram"] == 256
    assert [load_exact(greedy, *prompt(seed, 256)).tokens for seed in (1, 16, 19)] == [0, 256, 256]
    long = prompt(99, 64 * 40)
    assert 8 * 64 < greedy.store(*long).tokens == load_exact(greedy, *long).tokens
    assert other.lookup(TOKENS).tiers["dram"] == 256


def test_past_its_limit_of_namespaces_a_tenant_loses_its_idlest(embed, monkeypatch):
    monkeypatch.setattr("tierstore.core.ledger.MAX_TENANT_NAMESPACES", 3)
    client = embed(disk={"capacity": 0}, tenants={"a": {}})
    caches = [client.cache(str(number), LAYOUT, tenant="a" if number else "b") for number in range(5)]
    for cache in caches:
        caches[1].touch(TOKENS)
        cache.store(TOKENS, KV)
    assert [cache.lookup(TOKENS).tokens for cache in caches] == [256, 256, 0, 256, 256]


@pytest.fixture
def pem(tmp_path):
    authority, files = trustme.CA(), {}
    for name, certificate in (("server", authority.issue_cert("127.0.0.1")), ("client", authority.issue_cert("c"))):
        files |= {f"{name}_cert": certificate.cert_chain_pems[0], f"{name}_key": certificate.private_key_pem}
    files |= {"ca": authority.cert_pem, "other_ca": trustme.CA().cert_pem}
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in files}


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_serves_only_those_who_trust_it_and_whom_it_trusts(serve, pem, mutual):
    server = {"listen": "127.0.0.1:0", "token": "t", "tls_cert": pem["server_cert"], "tls_key": pem["server_key"]}
    address = tcp(serve(server=server | ({"tls_client_ca": pem["ca"]} if mutual else {})))
    own = {"tls_cert": pem["client_cert"], "tls_key": pem["client_key"]} if mutual else {}
    with tierstore.connect(address, token="t", transport="stream", tls_ca=pem["ca"], **own) as client:
        client.cache("m", LAYOUT).store(TOKENS, KV)
        assert load_exact(client.cache("m", LAYOUT), TOKENS, KV).tokens == 256
    for options in ({}, {"tls_ca": pem["other_ca"], **own}, *([{"tls_ca": pem["ca"]}] if mutual else [])):
        with pytest.raises(tierstore.Unavailable):
            tierstore.connect(address, token="t", **options)


def test_bad_tls_settings_are_refused_by_name(serve, pem):
    for listen in ("0.0.0.0:7311", "[::]:7311", "cache.example:7311"):
        with pytest.raises(ValueError, match="needs tls_cert and tls_key"):
            load_config({"server": {"listen": listen}})
    with pytest.raises(ValueError, match="token of its own"):
        load_config({"server": {"token": "t"}, "tenants": {"a": {"token": "t"}}})
    with pytest.raises(tierstore.Unavailable, match="own key"):
        serve(server={"listen": "127.0.0.1:0", "tls_cert": pem["server_cert"], "tls_key": pem["client_key"]})
    with pytest.raises(ValueError, match="PEM"):
        tierstore.connect("127.0.0.1:1", tls_ca=pem["server_key"])


def test_by_default_sockets_and_files_are_the_owners_alone(serve):
    daemon = serve()
    with tierstore.connect(daemon.address) as client:
        client.cache("m", LAYOUT).store(TOKENS, KV)
        client.cache("m", LAYOUT).create_named("n", TOKENS, 60)
        client.clear("m")
    files = [*daemon.disk.rglob("*"), *daemon.log.parent.glob("sock*")]
    assert len(files) > 8 and not [file for file in files if file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)]


# It imports all that it needs first, because the other user may not be able to read the interpreter's files.
AS_ANOTHER_USER = """
import os, sys, tierstore, tierstore.client.streams, tierstore.client.client
os.setgroups([int(sys.argv[3])]), os.setgid(60000), os.setuid(int(sys.argv[2]))
try:
    print(tierstore.connect(sys.argv[1]).transport)
except tierstore.Unavailable:
    print("refused")
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become other users")
def test_only_trusted_users_and_groups_get_in(serve):
    daemon = serve(server={"trusted_users": [60001], "trusted_groups": 60002})
    daemon.log.parent.chmod(0o711)
    for user, group, outcome in ((60001, 1, "shm"), (60003, 60002, "shm"), (60003, 1, "refused")):
        command = [sys.executable, "-c", AS_ANOTHER_USER, daemon.address, str(user), str(group)]
        assert subprocess.run(command, capture_output=True, text=True).stdout.strip() == outcome
