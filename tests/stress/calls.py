"""Random and malformed calls, on the arena socket and over gRPC. Requests are made from the contract itself."""

import math
import random
import socket
import struct
from contextlib import suppress
from dataclasses import replace

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor

import tierstore
from tests.stress import forking
from tests.stress.mutation import mutated
from tests.stress.prompts import NAMESPACES, Prompt
from tests.stress.resources import expect_all_room_returns, expect_no_disk_fault, usage
from tierstore.cli.scratch import ScratchDaemon
from tierstore.wire import frames
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.messages import namespace_message

_SECONDS = 60  # A call that takes longer has hung.
_SERVICE = pb.DESCRIPTOR.services_by_name["Tierstore"]
_REFUSALS = {"INVALID_ARGUMENT", "DATA_LOSS", "PERMISSION_DENIED"}
_BYSTANDER = Prompt(replace(NAMESPACES[-1], tenant="the bystander"), [0] * 4)
_SECRETS = [_BYSTANDER.namespace.tenant.encode(), _BYSTANDER.block(0)[:32].tobytes()]
_DATA = ("store", "store", "store", "load", "load")
_TOKEN = "the-fuzzing-tenants"

# Most fields get a value that makes sense, so that a request gets past the first check.
_USUAL = {
    "model": ["fuzz", "fuzz too"],
    "name": ["one", "other"],
    "ttl_seconds": [0, 60, 60],
    "seconds": [0, 1],
    "dtype": ["uint8", "bfloat16"],
    "block_bytes": [4, 512, 512, 20_000],
    "block_tokens": [0, 0, 1],
    "start": [0, 0, 0, 1],
    "tier": ["", "dram", "disk"],
    "keys": [Prompt(NAMESPACES[0], [0] * count).keys for count in (1, 2, 5, 200)],
    "data": [bytes(size) for size in (4, 64, 128, 320, 20_000)],
}
_TEXT = ["", " ", "hbm", "float32", "../..", "a/b", "\0", "\n", "é🙂", "%s{0}", "x" * 4096, "é" * 2049, "x" * 100_000]
_NUMBERS = [0, 1, 2, 3, 63, 65, 1 << 20, 1 << 30, (1 << 30) + 1, 1 << 31, (1 << 32) - 1, 1 << 63, (1 << 64) - 1]
_ODD = {
    FieldDescriptor.CPPTYPE_STRING: _TEXT,
    FieldDescriptor.CPPTYPE_UINT32: [number for number in _NUMBERS if number < 1 << 32],
    FieldDescriptor.CPPTYPE_UINT64: _NUMBERS,
    FieldDescriptor.CPPTYPE_DOUBLE: [-1, -0.0, 1e-300, 0.01, 1, 1e13, 1e300, math.inf, -math.inf, math.nan],
    FieldDescriptor.CPPTYPE_BOOL: [True, False],
}


def _filled(message, choose, oddness):
    for field in message.DESCRIPTOR.fields:
        odd = choose.random() < oddness
        if field.message_type and hasattr(values := getattr(message, field.name), "add"):
            for _ in range(choose.choice([1, 2, 5]) * odd):
                _filled(values.add(), choose, 0.9)
        elif field.message_type:
            if not odd or choose.random() < 0.8:
                getattr(message, field.name).SetInParent()
                _filled(getattr(message, field.name), choose, oddness)
        elif odd and hasattr(values := getattr(message, field.name), "extend"):
            values.extend(choose.choices(_ODD[field.cpp_type], k=choose.choice([1, 64, 200])))
            if choose.random() < 0.8 and field.name == "tokens":
                return message  # With no keys beside them
        elif odd and field.type == field.TYPE_BYTES:
            setattr(message, field.name, choose.choice([b"", bytes(64), choose.randbytes(choose.choice([1, 32, 33]))]))
        elif odd:
            setattr(message, field.name, choose.choice(_ODD[field.cpp_type]))
        elif field.name in _USUAL:
            setattr(message, field.name, choose.choice(_USUAL[field.name]))
    return message


def _request(descriptor, choose):
    return _filled(message_factory.GetMessageClass(descriptor)(), choose, choose.choice([0, 0.05, 0.05, 0.3]))


def _on_arena_socket(path, choose):
    """Return the outcome. Only bytes that are no request may cost the connection."""
    field = choose.choice([*pb.ArenaCall.DESCRIPTOR.fields, *map(pb.ArenaCall.DESCRIPTOR.fields_by_name.get, _DATA)])
    call = pb.ArenaCall(**{field.name: _request(field.message_type, choose)})
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(_SECONDS)
        peer.connect(path)
        if choose.random() < 0.2:
            data = call.SerializeToString()
            with suppress(ConnectionError):
                peer.sendall(mutated(struct.pack("<I", len(data)) + data, choose))
                peer.shutdown(socket.SHUT_WR)
                while peer.recv(1 << 16):
                    pass
            return "malformed"
        request = call
        while True:
            frames.send(peer, call)
            try:
                kind = pb.ArenaReply.FromString(frames.receive(peer)).WhichOneof("reply")
            except OSError as error:
                raise AssertionError(f"{error}, for {request!r:.600}") from None
            if kind != "lease":
                return "refused" if kind in ("invalid", "unavailable") else "answered"
            if choose.random() < 0.2:
                return "abandoned"
            call = pb.ArenaCall(next={})


def _as_tenant(channel, choose):
    return _over_grpc(channel, choose, [("authorization", f"Bearer {_TOKEN}")])


def _aim_at_bystander(message, choose):
    """Give every namespace and selection in a request the bystander's model, and often its tenant."""
    for field, value in message.ListFields():
        if field.message_type and hasattr(value, "ListFields"):
            _aim_at_bystander(value, choose)
    if isinstance(message, pb.Namespace):
        message.CopyFrom(namespace_message(_BYSTANDER.namespace))
    if isinstance(message, pb.Selection):
        message.model = _BYSTANDER.namespace.model
    if isinstance(message, pb.Namespace | pb.Selection | pb.Name):
        message.tenant = choose.choice(["", _BYSTANDER.namespace.tenant])
    if isinstance(message, pb.Prefix):
        message.keys = _BYSTANDER.keys


def _over_grpc(channel, choose, metadata=None):
    method, malformed = choose.choice([*_SERVICE.methods, _SERVICE.methods_by_name["Store"]]), choose.random() < 0.2
    requests = [_request(method.input_type, choose)]
    if method.name == "Store":
        header = pb.StoreMessage(header=_request(pb.StoreRequest.DESCRIPTOR, choose))
        prefix = header.header.prefix
        size = min(len(prefix.keys) // 32 * prefix.namespace.block_bytes, 1 << 20)
        requests = [header, pb.StoreMessage(chunk={"data": bytes(size)}), *requests]
        requests = choose.choice(
            [requests[:2], requests[:2], requests, choose.choices(requests, k=choose.randrange(4))]
        )
    for request in requests if metadata and choose.random() < 0.5 else ():
        _aim_at_bystander(request, choose)
    data = [request.SerializeToString() for request in requests]
    data = [mutated(each, choose) for each in data] if malformed else data
    call = channel.stream_stream(f"/{_SERVICE.full_name}/{method.name}")(iter(data), _SECONDS, metadata)
    if choose.random() < 0.05:
        call.cancel()
        return "abandoned"
    try:
        replies = b"".join(call)
        assert not (metadata and any(secret in replies for secret in _SECRETS)), f"{method.name} told of another tenant"
    except grpc.RpcError as error:
        allowed = _REFUSALS | {"INTERNAL"} if malformed else _REFUSALS  # gRPC's own word for what it cannot parse
        assert error.code().name in allowed, (
            f"{error.code()} {error.details():.200}, for {method.name} {requests!r:.600}"
        )
        return "malformed" if malformed else "refused"
    return "malformed" if malformed else "answered"


def run(report, seed, rounds):
    settings = {"hbm": {"capacity": 0}, "dram": {"capacity": "8MiB"}, "disk": {"capacity": "256MiB"}}
    settings["tenants"] = {"t.token": _TOKEN, "t.dram": "1MiB", "t.disk": "4MiB"}
    with (
        forking.cold(),
        ScratchDaemon(settings) as daemon,
        grpc.insecure_channel(daemon.address) as channel,
        tierstore.connect(daemon.address, timeout=_SECONDS) as client,
    ):
        blocks, arena_socket = client.blocks(_BYSTANDER.namespace), f"{daemon.address.removeprefix('unix:')}.arena"
        _BYSTANDER.store(blocks)
        blocks.create_named("one", _BYSTANDER.keys, "1h")
        before = usage(daemon.processes()[:1])
        ways = [("on the arena socket", _on_arena_socket, arena_socket), ("over gRPC", _over_grpc, channel)]
        ways.append(("as a tenant", _as_tenant, channel))
        for number in report.rounds(rounds):
            way, call, target = ways[number % len(ways)]
            try:
                report.tried[f"calls {way}, {call(target, random.Random(f'{seed} {number}'))}"] += 1
            except AssertionError as error:
                report.found.append(f"call {number} {way}: {' '.join(str(error).split())}")
            if number % 20 == 19:
                report.expect(_BYSTANDER.load(blocks).tokens == _BYSTANDER.tokens, "another tenant's blocks were lost")
        after = usage(daemon.processes()[:1])
        report.measured["the daemon's MiB, before and after"] = f"{before['MiB']:.0f}, {after['MiB']:.0f}"
        report.expect(after["MiB"] < before["MiB"] + 128, "the daemon's memory grew")
        report.expect(after["descriptors"] < before["descriptors"] + 32, "the daemon's descriptors grew")
        report.expect(client.list_named(tenant=_BYSTANDER.namespace.tenant), "another tenant's name was lost")
        for tenant in {each["namespace"]["tenant"] for each in client.namespaces(limit=1 << 16)["namespaces"]}:
            client.clear(tenant=tenant)
        expect_all_room_returns(daemon, report)
        expect_no_disk_fault(daemon, report)
        report.expect_no_traceback(daemon)
    report.expect_tried(*(f"calls {way[0]}, {outcome}" for way in ways for outcome in ("answered", "refused")))
