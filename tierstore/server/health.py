"""Whether the daemon is well, and gRPC's standard health and reflection services.

Their usual packages are not used. Each release of those needs the protobuf and grpcio of its day, so installing the
newest would move an engine's, and an old one would clash with an engine that needs them itself.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto as File

from tierstore.server.state import State
from tierstore.wire import tierstore_pb2 as pb
from tierstore.wire.watchdog import Watchdog

_ANSWER_SECONDS = 5
_CALLS_AT_ONCE = 16  # Of each kind. They share the threads of the data calls, and a probe needs no token.
_HEALTH, _STORE = "grpc.health.v1.Health", pb.DESCRIPTOR.services_by_name["Tierstore"].full_name
_REFLECTION = ("grpc.reflection.v1", "grpc.reflection.v1alpha")


def is_healthy(state: State) -> bool:
    """A tier that is off does not count: the others still serve, and a restart would lose them."""
    if not state.lock.acquire(timeout=_ANSWER_SECONDS):
        return False
    state.lock.release()
    return not state.closing


def _file(package: str, name: str, messages: dict[str, dict[int, str]]) -> File:
    """A field is "[repeated|oneof] TYPE NAME", under its number."""
    file = File(name=f"{package.replace('.', '/')}/{name}.proto", package=package, syntax="proto3")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, text in fields.items():
            *label, kind, field_name = text.split()
            field = message.field.add(name=field_name, number=number, label=Field.LABEL_OPTIONAL)
            if kind.islower():
                field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type_name = f".{package}.{kind}"
            if label == ["repeated"]:
                field.label = Field.LABEL_REPEATED
            elif label:
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name=f"message_{message_name.removeprefix('ServerReflection').lower()}")
    return file


def _health_file() -> File:
    messages = {
        "HealthCheckRequest": {1: "string service"},
        "HealthCheckResponse": {1: "HealthCheckResponse.ServingStatus status"},
    }
    file = _file("grpc.health.v1", "health", messages)
    statuses = file.message_type[1].enum_type.add(name="ServingStatus")
    for number, name in enumerate(("UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN")):
        statuses.value.add(name=name, number=number)
    request, response = (f".{file.package}.{name}" for name in messages)
    methods = file.service.add(name="Health").method
    methods.add(name="Check", input_type=request, output_type=response)
    methods.add(name="Watch", input_type=request, output_type=response, server_streaming=True)
    return file


def _reflection_file(package: str) -> File:
    """Without the questions about extensions, of which the daemon has none."""
    messages = {
        "ServerReflectionRequest": {
            1: "string host",
            3: "oneof string file_by_filename",
            4: "oneof string file_containing_symbol",
            7: "oneof string list_services",
        },
        "ServerReflectionResponse": {
            2: "ServerReflectionRequest original_request",
            4: "oneof FileDescriptorResponse file_descriptor_response",
            6: "oneof ListServiceResponse list_services_response",
            7: "oneof ErrorResponse error_response",
        },
        "FileDescriptorResponse": {1: "repeated bytes file_descriptor_proto"},
        "ListServiceResponse": {1: "repeated ServiceResponse service"},
        "ServiceResponse": {1: "string name"},
        "ErrorResponse": {1: "int32 error_code", 2: "string error_message"},
    }
    return _file(package, "reflection", messages)


# A pool of their own, because the usual packages may put the same names in the default one.
_POOL = descriptor_pool.DescriptorPool()
for _each in (File.FromString(pb.DESCRIPTOR.serialized_pb), _health_file(), _reflection_file(_REFLECTION[0])):
    _POOL.Add(_each)


def _messages(stem: str) -> list[Any]:
    return [message_factory.GetMessageClass(_POOL.FindMessageTypeByName(stem + end)) for end in ("Request", "Response")]


_CheckRequest, _CheckResponse = _messages(f"{_HEALTH}Check")
_Question, _Answer = _messages(f"{_REFLECTION[0]}.ServerReflection")


def add_standard_services(server: grpc.Server, state: State) -> None:
    """Each takes its request as a stream. For a unary one, gRPC would give a thread to waiting for it without end."""
    calls = _Calls(state)
    check = grpc.stream_unary_rpc_method_handler(calls.check, _CheckRequest.FromString, _serialize)
    watch = grpc.stream_stream_rpc_method_handler(calls.watch, _CheckRequest.FromString, _serialize)
    reflect = grpc.stream_stream_rpc_method_handler(calls.reflect, _Question.FromString, _serialize)
    services = {f"{package}.ServerReflection": {"ServerReflectionInfo": reflect} for package in _REFLECTION}
    services[_HEALTH] = {"Check": check, "Watch": watch}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*each) for each in services.items()])


def _serialize(message: Any) -> bytes:
    return message.SerializeToString()


class _Calls:
    def __init__(self, state: State) -> None:
        self._state = state
        self._turns = {kind: threading.Semaphore(_CALLS_AT_ONCE) for kind in ("check", "watch", "reflect")}

    @contextmanager
    def _turn(self, kind: str, context: Any) -> Iterator[None]:
        if not self._turns[kind].acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many of these calls are under way")
        try:
            yield
        finally:
            self._turns[kind].release()

    def _status(self, service: str) -> str:
        if service not in ("", _STORE):
            return "SERVICE_UNKNOWN"
        return "SERVING" if is_healthy(self._state) else "NOT_SERVING"

    def check(self, requests: Iterator[Any], context: Any) -> Any:
        with self._turn("check", context):
            status = self._status(_service_asked(requests, context))
        if status == "SERVICE_UNKNOWN":
            context.abort(grpc.StatusCode.NOT_FOUND, f'ask for "" or "{_STORE}"')
        return _CheckResponse(status=status)

    def watch(self, requests: Iterator[Any], context: Any) -> Iterator[Any]:
        with self._turn("watch", context):
            service, last, ended = _service_asked(requests, context), "", threading.Event()
            context.add_callback(ended.set)
            while context.is_active():
                if (status := self._status(service)) != last:
                    yield _CheckResponse(status=(last := status))
                ended.wait(1)

    def reflect(self, questions: Iterator[Any], context: Any) -> Iterator[Any]:
        with self._turn("reflect", context):
            for question in questions:
                yield _Answer(original_request=question, **_answer(question))


def _service_asked(requests: Iterator[Any], context: Any) -> str:
    with Watchdog(_ANSWER_SECONDS) as watchdog:
        watchdog.watch(context)
        return next((request.service for request in requests), "")


def _answer(question: Any) -> dict[str, Any]:
    try:
        if question.HasField("list_services"):
            return {"list_services_response": {"service": [{"name": name} for name in (_HEALTH, _STORE)]}}
        if question.HasField("file_by_filename"):
            file = _POOL.FindFileByName(question.file_by_filename)
        else:
            symbol = question.file_containing_symbol
            service = symbol.rpartition(".")[0]  # The pool does not find a file by a method's name.
            file = _POOL.FindFileContainingSymbol(service if service in (_HEALTH, _STORE) else symbol)
    except KeyError:
        return {"error_response": {"error_code": grpc.StatusCode.NOT_FOUND.value[0], "error_message": "not found"}}
    return {"file_descriptor_response": {"file_descriptor_proto": [file.serialized_pb]}}
