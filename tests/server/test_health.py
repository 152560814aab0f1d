"""gRPC health and reflection, as their standard clients see them."""

import threading

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import tierstore
from tests.conftest import settings
from tests.data import eventually
from tierstore.cli.scratch import ScratchDaemon

TOKEN = [("authorization", "Bearer sesame")]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    config = settings(server={"listen": "127.0.0.1:0", "token": "sesame"})
    with ScratchDaemon(config, tmp_path_factory.mktemp("health")) as daemon:
        yield daemon.banner[-1].split()[-1]


@pytest.fixture
def channel(address):
    with grpc.insecure_channel(address) as channel:
        yield channel


def test_health_needs_no_token(channel):
    health = HealthStub(channel)
    for service in ("", "tierstore.v1.Tierstore"):
        assert health.Check(HealthCheckRequest(service=service), timeout=20).status == HealthCheckResponse.SERVING
    assert next(health.Watch(HealthCheckRequest(), timeout=20)).status == HealthCheckResponse.SERVING
    other = HealthCheckRequest(service="other")
    assert health.Check.future(other, timeout=20).code() == grpc.StatusCode.NOT_FOUND
    assert next(health.Watch(other, timeout=20)).status == HealthCheckResponse.SERVICE_UNKNOWN


def test_reflection_is_enough_to_make_a_call(serve):
    with grpc.insecure_channel(serve().address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(database)
        services = {name: pool.FindServiceByName(name) for name in database.get_services()}
        assert list(services) == ["grpc.health.v1.Health", "tierstore.v1.Tierstore"]
        reply = message_factory.GetMessageClass(services["tierstore.v1.Tierstore"].methods_by_name["Hello"].output_type)
        assert "dram" in reply.FromString(channel.unary_unary("/tierstore.v1.Tierstore/Hello")(b"", timeout=20)).tiers
        with pytest.raises(KeyError):
            pool.FindMessageTypeByName("tierstore.v1.Nothing")


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_over_tcp_needs_a_token_and_finds_a_method(channel, version):
    ask = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
    question = reflection_pb2.ServerReflectionRequest(file_containing_symbol="tierstore.v1.Tierstore.Load")
    assert ask(iter([question.SerializeToString()]), timeout=20).code() == grpc.StatusCode.UNAUTHENTICATED
    (answer,) = ask(iter([question.SerializeToString()]), timeout=20, metadata=TOKEN)
    answer = reflection_pb2.ServerReflectionResponse.FromString(answer)
    assert b"LoadRequest" in answer.file_descriptor_response.file_descriptor_proto[0]


@pytest.mark.parametrize("method", ["Check", "Watch"])
def test_probes_that_say_nothing_cannot_take_the_data_calls_threads(address, channel, method):
    ended, calls = threading.Event(), []
    try:
        for _ in range(6):  # More than the daemon has threads, a batch at a time
            silent = channel.stream_stream(f"/grpc.health.v1.Health/{method}")
            calls.extend(silent(iter(ended.wait, True), timeout=60) for _ in range(50))
            eventually(lambda: sum(not call.done() for call in calls) <= 16, 4)
        with tierstore.connect(address, token="sesame", transport="stream") as client:
            assert "dram" in client.stats()["tiers"]
    finally:
        ended.set()
