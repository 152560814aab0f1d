"""The limits in docs/reliability.md: what is at one works, and what is past one is refused before it costs anything."""

import queue
import struct

import grpc
import numpy as np
import pytest

import tierstore
from tests.conftest import settings
from tests.data import LAYOUT, eventually, load_exact, prompt
from tests.server.test_leases import ask, dial
from tests.stress.resources import usage
from tierstore.cli.scratch import ScratchDaemon
from tierstore.core import ledger
from tierstore.keys import MAX_BLOCK_BYTES, MAX_BLOCKS, MAX_NAME_BYTES
from tierstore.server import arena_socket, rpc
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import MAX_MESSAGE_BYTES

TINY = {"model": "m", "dtype": "uint8", "block_bytes": 8}
KEY = bytes(32)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    sections = settings(disk={"capacity": 0}, tenants={"t.token": "tenants-token"})
    with ScratchDaemon(sections, tmp_path_factory.mktemp("disk")) as daemon:
        yield daemon
        assert not daemon.log.read_text()


@pytest.mark.parametrize("transport", ["shm", "stream"])
def test_longest_prompt_comes_back_exact(daemon, transport):
    data = np.random.default_rng(0).integers(1 << 62, size=(MAX_BLOCKS, 4))
    stored, loaded = data[:, 0].copy(), np.zeros(MAX_BLOCKS, np.int64)
    source, target = (
        tierstore.Segments.of(each.ctypes.data + 8 * np.arange(MAX_BLOCKS)[:, None], [0], 8)
        for each in (stored, loaded)
    )
    with tierstore.connect(daemon.address, timeout=60, transport=transport) as client:
        blocks = client.blocks(tierstore.Namespace(**TINY))
        assert blocks.store(data.tobytes(), source).tokens == blocks.load(data.tobytes(), target).tokens == 1 << 26
        blocks.clear()
    assert np.array_equal(stored, loaded)


PAST_A_LIMIT = {
    "keys": ({"keys": KEY * (MAX_BLOCKS + 1)}, "past the limit of 1,048,576"),
    "tokens": ({"tokens": [0] * (MAX_BLOCKS + 1), "namespace": TINY | {"block_tokens": 1}}, "past the limit"),
    "block": ({"namespace": TINY | {"block_bytes": MAX_BLOCK_BYTES + 1}}, "at most 1 GiB"),
    "tokens in a block": ({"namespace": TINY | {"block_tokens": (1 << 20) + 1}}, "block_tokens"),
    "name": ({"namespace": TINY | {"tenant": "x" * (MAX_NAME_BYTES + 1)}}, "tenant is longer than the limit"),
    "breakpoints": ({"control": {"breakpoints": [{"tokens": n, "ttl_seconds": 1} for n in range(1, 6)]}}, "limit of 4"),
}


@pytest.mark.parametrize("what", PAST_A_LIMIT)
def test_request_past_a_limit_is_refused_by_name(daemon, what):
    fields, reason = PAST_A_LIMIT[what]
    with dial(daemon.address) as peer:
        assert reason in ask(peer, store={"prefix": {"namespace": TINY} | fields}).invalid
        assert ask(peer, stats={}).stats.namespaces == 0


def test_block_larger_than_dram_is_a_miss(daemon):
    prefix = {"namespace": TINY | {"block_bytes": MAX_BLOCK_BYTES}, "keys": KEY}
    with dial(daemon.address) as peer:
        assert ask(peer, store={"prefix": prefix}) == pb.ArenaReply(result={})


def test_message_past_the_limit_is_refused_unread(daemon):
    with dial(daemon.address) as peer:
        peer.sendall(struct.pack("<I", MAX_MESSAGE_BYTES + 1))
        assert peer.recv(1) == b""
    with grpc.insecure_channel(daemon.address) as channel, pytest.raises(grpc.RpcError, match="larger than max"):
        channel.unary_unary("/tierstore.v1.Tierstore/Lookup")(bytes(MAX_MESSAGE_BYTES + 1))


def test_padding_in_a_request_is_not_kept(daemon):
    before, padding = usage(daemon.processes())["MiB"], b"\xfa\x7f\x80\x80\x80\x02" + bytes(4 << 20)  # Field 2047
    with dial(daemon.address) as peer:
        for rank in range(100):
            namespace = pb.Namespace.FromString(
                pb.Namespace(**TINY, rank=rank, ranks=100).SerializeToString() + padding
            )
            assert ask(peer, lookup={"namespace": namespace, "keys": KEY}).HasField("result")
    assert usage(daemon.processes())["MiB"] < before + 100


def test_tenant_whose_requests_never_arrive_cannot_take_every_thread(daemon):
    nothing, token = queue.SimpleQueue(), [("authorization", "Bearer tenants-token")]
    with grpc.insecure_channel(daemon.address) as channel:
        lookup, calls = channel.stream_unary("/tierstore.v1.Tierstore/Lookup"), []
        try:
            for _ in range(rpc._CALLS_AT_ONCE):
                calls.append(lookup.future(iter(nothing.get, None), metadata=token))
            eventually(lambda: sum(not call.done() for call in calls) <= rpc._TENANT_CALLS_AT_ONCE, seconds=10)
            with tierstore.connect(daemon.address, transport="stream") as admin:
                assert admin.stats()["tiers"]
        finally:
            for _ in calls:
                nothing.put(None)


def test_call_past_the_limit_of_connections_is_a_miss_until_one_ends(embed, monkeypatch):
    client, (tokens, kv) = embed(disk={"capacity": 0}), prompt(1, 64)
    cache = client.cache("m", LAYOUT)
    with monkeypatch.context() as patch:
        patch.setattr(arena_socket, "MAX_CONNECTIONS", 1)  # The one that the client keeps to watch the daemon
        assert (cache.store(tokens, kv).tokens, client.failures) == (0, 1)
    assert cache.store(tokens, kv).tokens == 64


def test_past_the_limit_of_namespaces_the_idlest_goes(embed, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_NAMESPACES", 3)
    client, (tokens, kv) = embed(disk={"capacity": 0}), prompt(1, 64)
    caches = [client.cache(model, LAYOUT) for model in "abcd"]
    for cache in (*caches[:3], caches[0], caches[3]):
        assert cache.store(tokens, kv).tokens == 64
    assert [load_exact(cache, tokens, kv).tokens for cache in caches] == [64, 0, 64, 64]
