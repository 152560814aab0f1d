"""What other calls can do between a lease and the end of its copy. These tests speak the arena socket by hand."""

import queue
import socket
from contextlib import ExitStack, closing

import grpc
import pytest

import tierstore
from tests.conftest import settings
from tests.data import BLOCK, LAYOUT, eventually, leased, load_exact, prompt
from tierstore.config import load_config
from tierstore.keys import block_keys
from tierstore.server import arena_socket, loading, rpc
from tierstore.server.daemon import Daemon
from tierstore.wire import frames
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire import tierstore_pb2_grpc as pb_grpc
from tierstore.wire.messages import namespace_message


def dial(address):
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(address.removeprefix("unix:") + ".arena")
    return peer


def prefix_of(cache, tokens):
    namespace = cache.blocks.namespace
    return pb.Prefix(namespace=namespace_message(namespace), keys=block_keys(namespace, tokens))


def ask(peer, **call):
    frames.send(peer, pb.ArenaCall(**call))
    return pb.ArenaReply.FromString(frames.receive(peer))


@pytest.fixture
def rig(serve):
    daemon = serve(dram={"capacity": 8 * BLOCK}, disk={"capacity": 0})
    with tierstore.connect(daemon.address) as client, ExitStack() as stack:
        cache = client.cache("m", LAYOUT)

        def begin(call, tokens):
            peer = stack.enter_context(dial(daemon.address))
            assert ask(peer, **{call: {"prefix": prefix_of(cache, tokens)}}).lease.count == len(tokens) // 64
            return peer

        yield client, cache, begin


def test_blocks_being_read_are_not_evicted_for_room(rig):
    _, cache, begin = rig
    tokens, kv = prompt(1, 384)
    cache.store(tokens, kv)
    reader = begin("load", tokens)
    assert cache.store(*prompt(2, 512)).tokens == 128
    assert ask(reader, next={}).result.tokens == 384


@pytest.mark.parametrize("remove", ["evict", "clear"])
def test_read_whose_blocks_were_removed_and_stored_again_is_a_miss(rig, remove):
    client, cache, begin = rig
    tokens, kv = prompt(1, 512)
    cache.store(tokens, kv)
    reader = begin("load", tokens)
    cache.evict(tokens) if remove == "evict" else cache.clear()
    cache.store(tokens, prompt(2, 512)[1])
    assert ask(reader, next={}).result.tokens == 0
    assert leased(client) == 0


def test_store_under_way_is_unseen_and_a_clear_discards_it(rig):
    _, cache, begin = rig
    tokens, _ = prompt(1, 512)
    writer = begin("store", tokens)
    assert cache.lookup(tokens).tokens == 0
    cache.clear()
    assert ask(writer, next={}).result.tokens == cache.lookup(tokens).tokens == 0
    assert cache.store(*prompt(2, 512)).tokens == 512


def test_first_of_two_racing_stores_wins(rig):
    _, cache, begin = rig
    tokens, kv = prompt(1, 256)
    slow = begin("store", tokens)
    cache.store(tokens, kv)
    assert ask(slow, next={}).result.tokens == load_exact(cache, tokens, kv).tokens == 256


@pytest.mark.parametrize("call", ["load", "store"])
def test_room_returns_when_a_client_dies_in_mid_copy(rig, call):
    client, cache, begin = rig
    tokens, kv = prompt(1, 512)
    if call == "load":
        cache.store(tokens, kv)
    peer = begin(call, tokens)
    assert cache.store(*prompt(2, 512)).tokens == 0
    peer.close()
    eventually(lambda: cache.store(*prompt(2, 512)).tokens == 512)
    assert leased(client) == 0


@pytest.fixture
def impatient(monkeypatch, tmp_path_factory):
    """A daemon in this process that waits half a second for a stalled peer, with DRAM full of one prompt."""
    for module in (arena_socket, rpc):
        monkeypatch.setattr(module, "STALL_SECONDS", 0.5)
    address = f"unix:{tmp_path_factory.mktemp('run')}/sock"
    config = load_config(settings(server={"listen": address}, dram={"capacity": "32MiB"}, disk={"capacity": 0}))
    with closing(Daemon(config)), tierstore.connect(address) as client, grpc.insecure_channel(address) as channel:
        cache, (tokens, kv) = client.cache("m", LAYOUT), prompt(1, 512 * 64)
        cache.store(tokens, kv)
        yield address, client, cache, tokens, pb_grpc.TierstoreStub(channel)


def test_reader_that_stalls_on_shared_memory_loses_its_lease_and_is_not_confirmed(impatient):
    address, client, cache, tokens, _ = impatient
    with dial(address) as peer:
        assert ask(peer, load={"prefix": prefix_of(cache, tokens)}).lease.count
        eventually(lambda: leased(client) == 0)
        with pytest.raises(ConnectionError):
            ask(peer, next={})


def test_streams_that_stall_give_back_their_leases_and_room(impatient):
    _, client, cache, tokens, stub = impatient
    replies = stub.Load(pb.LoadRequest(prefix=prefix_of(cache, tokens)))
    assert next(replies).chunk.data
    eventually(lambda: leased(client) == 0)
    messages = queue.SimpleQueue()
    messages.put(pb.StoreMessage(header={"prefix": prefix_of(cache, [2, *tokens[1:]])}))
    try:
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            stub.Store(iter(messages.get, None), timeout=30)
    finally:
        messages.put(None)
    eventually(lambda: cache.store(*prompt(3, len(tokens))).tokens == len(tokens))


def test_load_is_never_sent_to_a_place_that_its_block_has_left(impatient, monkeypatch):
    """The place may by then be another block's, of another size, and the client would copy from past its end."""
    address, client, cache, tokens, _ = impatient
    fetch = loading.fetch

    def fetch_and_lose(*arguments):
        fetched = fetch(*arguments)
        cache.blocks.evict(block_keys(cache.blocks.namespace, tokens[:192]), start=2)
        return fetched

    monkeypatch.setattr(loading, "fetch", fetch_and_lose)
    with dial(address) as peer:
        assert ask(peer, load={"prefix": prefix_of(cache, tokens[:256])}).lease.count == 2
        assert ask(peer, next={}).result.tokens == 128
    assert leased(client) == 0
