"""What other calls can do between a lease and the end of its copy. These tests speak the arena socket by hand."""

import socket
from contextlib import ExitStack

import pytest

import tierstore
from tests.data import BLOCK, LAYOUT, eventually, leased, load_exact, prompt
from tierstore.keys import block_keys
from tierstore.wire import frames
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import namespace_message


def ask(peer, **call):
    frames.send(peer, pb.ArenaCall(**call))
    return pb.ArenaReply.FromString(frames.receive(peer))


@pytest.fixture
def rig(serve):
    daemon = serve(dram={"capacity": 8 * BLOCK}, disk={"capacity": 0})
    with tierstore.connect(daemon.address) as client, ExitStack() as stack:
        cache = client.cache("m", LAYOUT)

        def begin(call, tokens):
            peer = stack.enter_context(socket.socket(socket.AF_UNIX))
            peer.connect(daemon.address.removeprefix("unix:") + ".arena")
            namespace = cache.blocks.namespace
            prefix = pb.Prefix(namespace=namespace_message(namespace), keys=block_keys(namespace, tokens))
            assert ask(peer, **{call: {"prefix": prefix}}).lease.count == len(tokens) // 64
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
