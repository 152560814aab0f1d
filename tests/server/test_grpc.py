"""The daemon as a client sees it that has only the generated stubs."""

import os
import re
import urllib.request

import grpc
import pytest

import tierstore
from tests.data import LAYOUT, load_exact, prompt
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire import tierstore_pb2_grpc as pb_grpc

NAMESPACE = pb.Namespace(model="raw", dtype="bfloat16", block_bytes=700_000)
PREFIX = pb.Prefix(namespace=NAMESPACE, tokens=range(200))
DATA = os.urandom(3 * 700_000)


def messages(data, prefix=PREFIX, **chunk):
    yield pb.StoreMessage(header=pb.StoreRequest(prefix=prefix))
    for start in range(0, len(data), 300_001):
        yield pb.StoreMessage(chunk=pb.Chunk(data=data[start : start + 300_001], **chunk))


@pytest.fixture
def stub(serve):
    with grpc.insecure_channel(serve().address) as channel:
        yield pb_grpc.TierstoreStub(channel)


def test_every_call_works_from_the_stubs_alone(stub):
    assert stub.Store(messages(DATA[:700_000], pb.Prefix(namespace=NAMESPACE, tokens=range(64)))).tokens == 64
    assert stub.Store(messages(bytes(700_000) + DATA[700_000:])).tokens == 192
    assert stub.Lookup(PREFIX).tokens == stub.Touch(PREFIX).tokens == stub.Prefetch(PREFIX).tokens == 192
    assert stub.Flush(pb.FlushRequest()).done
    assert stub.Evict(pb.EvictRequest(prefix=PREFIX, tier="dram")).tokens == 192
    *chunks, last = stub.Load(pb.LoadRequest(prefix=PREFIX))
    assert b"".join(reply.chunk.data for reply in chunks) == DATA
    assert dict(last.result.tiers) == {"dram": 0, "disk": 192}
    assert stub.Stats(pb.StatsRequest()).hit_tokens == 192
    assert stub.Clear(NAMESPACE).tokens == 192
    assert stub.Lookup(PREFIX).tokens == 0


def test_bad_streams_store_nothing(stub):
    cases = {
        "ended after": messages(DATA[:-1]),
        "more bytes": messages(DATA + b"x"),
        "checksum": messages(DATA, checksum=1),
        "begin with a header": iter([]),
        "model must not be empty": messages(DATA, pb.Prefix(tokens=range(64))),
        "32 for each block": messages(DATA, pb.Prefix(namespace=NAMESPACE, keys=b"abc")),
        "start is block 9": messages(DATA, pb.Prefix(namespace=NAMESPACE, tokens=range(64), start=9)),
    }
    for reason, stream in cases.items():
        with pytest.raises(grpc.RpcError, match=reason):
            stub.Store(stream)
    assert stub.Stats(pb.StatsRequest()).stored_tokens == 0


@pytest.mark.parametrize("configured", [True, False])
def test_tcp_needs_the_token_and_still_shares_memory_on_one_host(serve, monkeypatch, tmp_path_factory, configured):
    runtime = tmp_path_factory.mktemp("run")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(runtime))
    daemon = serve(server={"listen": "127.0.0.1:0"} | ({"token": "sesame"} if configured else {}))
    address = daemon.banner[-1].split()[-1]
    token = "sesame" if configured else (runtime / "tierstore/token").read_text()
    assert token not in "".join(daemon.banner)
    for wrong in (None, "wrong"):
        with pytest.raises(tierstore.Unavailable, match="token"):
            tierstore.connect(address, token=wrong)
    tokens, kv = prompt(1, 128)
    with tierstore.connect(address, token=token) as near:
        near.cache("m", LAYOUT).store(tokens, kv)
        (socket,) = runtime.glob("tierstore/*.arena")
        socket.unlink()  # As from another host
        with tierstore.connect(address, token=token) as far:
            assert (near.transport, far.transport) == ("shm", "stream")
            assert load_exact(far.cache("m", LAYOUT), tokens, kv).tokens == 128
        with pytest.raises(tierstore.Unavailable, match="shared memory"):
            tierstore.connect(address, token=token, transport="shm")


def test_second_daemon_takes_neither_socket_nor_port_nor_disk(serve):
    first = serve(server={"listen": "127.0.0.1:0", "token": "t"})
    local = serve()
    for settings, reason in [
        ({"server": {"listen": local.address}}, "already listening"),
        ({"server": {"listen": first.banner[-1].split()[-1], "token": "t"}}, "already"),
        ({"disk": {"path": str(local.disk)}}, "another tierstore is using"),
    ]:
        with pytest.raises(tierstore.Unavailable, match=reason):
            serve(**settings)
    with tierstore.connect(local.address) as client:
        assert client.transport == "shm"


def test_metrics_are_served_when_asked_for(serve):
    daemon = serve(server={"http": "127.0.0.1:0"})
    with tierstore.connect(daemon.address) as client:
        client.cache("m", LAYOUT).store(*prompt(1, 128))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(re.search(r"http://\S+", " ".join(daemon.banner))[0]).read().decode()
    assert "tierstore_stored_tokens_total 128.0" in page
    assert 'tierstore_tier_tokens{tier="dram"} 128.0' in page
