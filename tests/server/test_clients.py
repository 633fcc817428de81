"""What KServe's client, Kubernetes, grpcurl, perf_analyzer and balancers expect of the server."""

import http.client
import json
import re
import struct
import subprocess
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from served import (
    HOST,
    ITEMS_ONLY,
    PROGRAM,
    SMALL,
    Server,
    connect,
    publish,
    request_of,
    tensors_of,
)

INFERENCE = "inference.GRPCInferenceService"
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"
DATA, HEADERS, SETTINGS, PING, GOAWAY = 0, 1, 4, 6, 7
TENSORS = tensors_of([request_of(1, 4)])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    shared = Server(tmp_path_factory.mktemp("shared") / "log", *ITEMS_ONLY)
    yield shared
    assert shared.stop() == 0, shared.log()


def channel_to(server):
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"{HOST}:{server.ports['grpc']}", own_connection)


def field(number, text):
    """A message with one short string, in protobuf's encoding."""
    return bytes([number << 3 | 2, len(text)]) + text.encode()


def check(channel, name="", **settings):
    return channel.unary_unary("/grpc.health.v1.Health/Check")(field(1, name), 60, **settings)


def watch(channel, name=""):
    return channel.unary_stream("/grpc.health.v1.Health/Watch")(field(1, name), 60)


def probe(server, path):
    status, body = server.fetch(f"/v2/{path}")
    return status, json.loads(body)


def grpc_request(model="hstu_model"):
    inputs = [
        {"name": name, "datatype": "INT64", "shape": [len(v)], "contents": {"int64_contents": v}}
        for name, v in TENSORS.items()
    ]
    return {"model_name": model, "inputs": inputs, "outputs": [{"name": "OUTPUT"}]}


def http_request():
    inputs = [
        {"name": name, "datatype": "INT64", "shape": [len(v)], "data": v}
        for name, v in TENSORS.items()
    ]
    return {"inputs": inputs, "outputs": [{"name": "OUTPUT"}]}


class Http2:
    """Sends what gRPC's library would refuse to, or would wait for."""

    def __init__(self, connection):
        self._socket, self._input = connection, connection.makefile("rb")
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS)

    def send(self, kind, payload=b"", flags=0, stream=0):
        head = len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream)
        self._socket.sendall(head + payload)

    def open_stream(self, *metadata):
        headers = [
            (b":method", b"POST"),
            (b":scheme", b"http"),
            (b":path", f"/{INFERENCE}/ModelStreamInfer".encode()),
            (b":authority", b"test"),
            (b"content-type", b"application/grpc"),
            (b"te", b"trailers"),
            *metadata,
        ]
        block = b"".join(b"\0%c%b%c%b" % (len(k), k, len(v), v) for k, v in headers)
        self.send(HEADERS, block, flags=4, stream=1)

    def frames(self):
        """Acknowledges the server's settings and pings, and gives its other frames."""
        while head := self._input.read(9):
            kind, flags = head[3:5]
            payload = self._input.read(int.from_bytes(head[:3], "big"))
            if kind in (SETTINGS, PING) and not flags:
                self.send(kind, payload if kind == PING else b"", flags=1)
            else:
                yield kind, payload

    def receive(self, wanted):
        before_goaway = takewhile(lambda frame: frame[0] != GOAWAY, self.frames())
        return next((payload for kind, payload in before_goaway if kind == wanted), None)

    def infer(self):
        message = service_pb2.ModelInferRequest(**grpc_request()).SerializeToString()
        self.send(DATA, struct.pack(">BI", 0, len(message)) + message, stream=1)
        return service_pb2.ModelStreamInferResponse.FromString(self.receive(DATA)[5:])


@contextmanager
def http2(server):
    with connect(server, "grpc") as connection:
        yield Http2(connection)


def test_health_has_the_bodies_that_kserve_reads(server):
    assert probe(server, "health/live") == (200, {"live": True})
    assert probe(server, "health/ready") == (200, {"ready": True})
    assert probe(server, "models/rank/ready") == (200, {"name": "rank", "ready": True})
    status, body = probe(server, 'models/a"b/ready')
    assert (status, body["name"], body["ready"]) == (404, 'a"b', False)
    assert "is not served" in body["error"]


def test_grpcs_health_service(server):
    with channel_to(server) as channel:
        for name in "", "liveness", "readiness", INFERENCE, "hstu_model", "rank":
            assert check(channel, name) == SERVING
        assert check(channel, "hstu_model", compression=grpc.Compression.Gzip) == SERVING
        with pytest.raises(grpc.RpcError, match="give none, liveness") as raised:
            check(channel, "other")
        assert raised.value.code() == grpc.StatusCode.NOT_FOUND
        for junk in b"\xff", b"\x0a\x80\x08" + b"x" * 1024:
            call = channel.unary_stream("/grpc.health.v1.Health/Watch")(junk, 60)
            assert call.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_watch_sees_a_model_arrive(start, ranker, flags):
    server = start(*flags)
    assert "model_stats" in probe(server, "models/stats")[1]
    with channel_to(server) as channel:
        health = watch(channel, "stats")
        assert next(health) == SERVICE_UNKNOWN
        publish(ranker.with_name("stats") / "1")
        assert next(health) == SERVING
    assert probe(server, "models/stats")[1]["name"] == "stats"


def test_health_is_checked_but_not_watched_beyond_the_connections(start):
    server = start(*ITEMS_ONLY, "--max-connections=1")
    with connect(server, "grpc"), channel_to(server) as channel:
        assert check(channel) == check(channel, "liveness") == SERVING
        assert "too many connections" in watch(channel).details()


@pytest.fixture
def slow_to_leave(tmp_path):
    server = Server(tmp_path / "log", *ITEMS_ONLY, "--drain-s=600")
    yield server
    server.process.kill()
    server.process.wait()


def test_a_server_that_leaves_sends_its_clients_away_and_still_answers(slow_to_leave):
    server = slow_to_leave
    kept = http.client.HTTPConnection(HOST, server.ports["http"], timeout=60)

    def call():
        kept.request("POST", "/v2/models/hstu_model/infer", json.dumps(http_request()))
        response = kept.getresponse()
        assert json.loads(response.read())["outputs"]
        return response.headers["Connection"]

    with channel_to(server) as channel:
        health = watch(channel)
        assert (call(), next(health)) == ("keep-alive", SERVING)
        server.process.terminate()
        assert (next(health), call(), call()) == (NOT_SERVING, "close", "close")
        checks = [check(channel, name) for name in ("", "hstu_model", "liveness")]
        assert checks == [NOT_SERVING, NOT_SERVING, SERVING]
    for path in "health/ready", "models/hstu_model/ready":
        status, body = probe(server, path)
        assert (status, body["ready"]) == (400, False) and "about to stop" in body["error"]
    assert server.client("grpc").call("rank", request_of(1, 4))["user"] == 1


def test_the_stop_ends_watches_and_says_goaway(start):
    server = start(*ITEMS_ONLY)
    with channel_to(server) as channel, http2(server) as client:
        health = watch(channel)
        client.open_stream()
        assert next(health) == SERVING and client.infer().infer_response.outputs
        server.process.terminate()
        goaways = [
            struct.unpack(">II", text[:8]) for kind, text in client.frames() if kind == GOAWAY
        ]
        # The first lets calls that are on their way arrive. Neither has an error code.
        assert goaways == [(2**31 - 1, 0), (1, 0)]
        assert next(health) == NOT_SERVING and "shutting down" in health.details()
    assert server.process.wait(60) == 0


def test_keepalives_cut_neither_an_idle_connection_nor_a_paused_stream(server):
    def ping(client):
        for number in range(10):
            client.send(PING, b"%8d" % number)
            assert client.receive(PING) == b"%8d" % number

    with http2(server) as client:
        ping(client)
        client.open_stream()
        ping(client)
        assert client.infer().infer_response.outputs


def test_a_user_id_header_changes_nothing(server):
    path, body = "/v2/models/hstu_model/infer", json.dumps(http_request())
    plain = server.fetch(path, body)
    with channel_to(server) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        request = service_pb2.ModelInferRequest(**grpc_request())
        expected = infer(request)
        for user in "2", "", "-1, %s {}", "9" * 20_000:
            assert server.fetch(path, body, {"X-User-Id": user}) == plain
            assert infer(request, metadata=[("x-user-id", user)]) == expected
    assert plain[0] == 200 and server.fetch(path, body, {"X-User-Id": b"\xff\xc3"}) == plain
    with http2(server) as client:
        client.open_stream((b"x-user-id", b"\xff\xc3"))
        assert client.infer().infer_response.raw_output_contents == expected.raw_output_contents


@pytest.mark.parametrize(
    ("place", "name", "value", "is_refused"),
    [
        ("outputs", "binary_data", False, False),
        ("outputs", "content_type", "np", False),
        ("outputs", "classification", 0, False),
        ("outputs", "classification", 2, True),
        ("outputs", "shared_memory_region", "a", True),
        ("inputs", "content_type", "np", False),
        ("inputs", "shared_memory_region", "a", True),
    ],
)
def test_both_protocols_treat_a_tensors_parameters_alike(server, place, name, value, is_refused):
    over_http, over_grpc = http_request(), grpc_request()
    over_http[place][0]["parameters"] = {name: value}
    kind = {bool: "bool_param", int: "int64_param", str: "string_param"}[type(value)]
    over_grpc[place][0]["parameters"] = {name: {kind: value}}
    status, body = server.fetch("/v2/models/hstu_model/infer", json.dumps(over_http))
    with channel_to(server) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        call = infer.future(service_pb2.ModelInferRequest(**over_grpc))
        if is_refused:
            assert (status, call.code()) == (400, grpc.StatusCode.INVALID_ARGUMENT)
            assert json.loads(body)["error"] == call.details() and name in call.details()
        else:
            assert (status, call.code()) == (200, grpc.StatusCode.OK)


def reflect(channel, version, *requests):
    method = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    return list(channel.stream_stream(method)(iter(requests), 60))


def reflected_file(channel, version, symbol):
    [response] = reflect(channel, version, field(4, symbol))
    [files] = UnknownFieldSet(Empty.FromString(response))
    assert files.field_number == 4
    [file] = descriptor_pb2.FileDescriptorSet.FromString(files.data).file
    return file


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_is_enough_to_call_every_method(server, version):
    with channel_to(server) as channel:
        listed, unknown = reflect(channel, version, field(7, ""), field(4, "other"))
        assert field(1, INFERENCE) in listed and field(1, "grpc.health.v1.Health") in listed
        assert b"no such file" in unknown
        pool = descriptor_pool.DescriptorPool()
        pool.Add(reflected_file(channel, version, f"{INFERENCE}.ModelInfer"))
        for method in pool.FindServiceByName(INFERENCE).methods:
            request = message_factory.GetMessageClass(method.input_type)()
            values = grpc_request() | {"name": "hstu_model"}
            json_format.ParseDict(values, request, ignore_unknown_fields=True)
            call = channel.stream_stream(f"/{INFERENCE}/{method.name}")
            [answer] = call(iter([request.SerializeToString()]), 60)
            response = message_factory.GetMessageClass(method.output_type).FromString(answer)
            whole_bytes = response.ByteSize()
            response.DiscardUnknownFields()
            assert response.ByteSize() == whole_bytes > 0, method.name


def test_reflection_has_tritons_names_and_numbers(server):
    def parts_of(message):
        yield from (
            (message.full_name, one.name, one.number, one.type, one.is_repeated)
            for one in message.fields
        )
        for nested in message.nested_types:
            yield from parts_of(nested)

    with channel_to(server) as channel:
        pool = descriptor_pool.DescriptorPool()
        pool.Add(reflected_file(channel, "v1", INFERENCE))
    ours, tritons = pool.FindServiceByName(INFERENCE).file, service_pb2.DESCRIPTOR.pool
    assert len(ours.message_types_by_name) > 20
    for message in ours.message_types_by_name.values():
        standard = tritons.FindMessageTypeByName(message.full_name)
        assert set(parts_of(message)) <= set(parts_of(standard))


def test_the_server_parses_and_writes_the_fields_that_reflection_shows(server, tmp_path):
    folder = Path(__file__).parents[2] / "serving" / "server" / "grpc"
    subprocess.run(["protoc", "-o", tmp_path / "wire", "wire.proto"], cwd=folder, check=True)
    [wire] = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "wire").read_bytes()).file
    pool = descriptor_pool.DescriptorPool()
    pool.Add(wire)
    health, reflection = "grpc.health.v1", "grpc.reflection.v1"
    with channel_to(server) as channel:
        for service in INFERENCE, f"{health}.Health", f"{reflection}.ServerReflection":
            pool.Add(reflected_file(channel, "v1", service))
    queries = "Ready", "Metadata", "Config", "Statistics"
    twins = {f"inference.Model{query}Request": "ModelName" for query in queries} | {
        "inference.ModelInferRequest": "InferRequest",
        "inference.ModelStreamInferResponse": "StreamResponse",
        "inference.RepositoryIndexRequest": "IndexRequest",
        f"{health}.HealthCheckRequest": "ModelName",
        f"{reflection}.ServerReflectionRequest": "ReflectionRequest",
    }
    coded, shown = set(), set()

    def encoding(one):
        return one.is_repeated, one.TYPE_BYTES if one.type == one.TYPE_STRING else one.type

    def compare(described, generated):
        coded.update(one.full_name for one in generated.fields)
        for one in described.fields:
            twin = generated.fields_by_number.get(one.number)
            assert twin and encoding(twin) == encoding(one), one.full_name
            shown.add(twin.full_name)
            if one.message_type:
                compare(one.message_type, twin.message_type)

    find = pool.FindMessageTypeByName
    for described, generated in twins.items():
        compare(find(described), find(f"reckv.wire.{generated}"))
    assert coded == shown
    assert {name.split(".")[2] for name in shown} == {one.name for one in wire.message_type}


def test_grpcs_own_log_lines_are_stamped_and_cannot_be_forged(server):
    with http2(server) as client:
        client.open_stream((b"grpc-timeout", b"1\nforged"))
        server.await_log(r"Z reckv: warning: gRPC: .*1\\nforged")
    assert "\nforged" not in server.log()


def test_a_stalled_stderr_loses_lines_and_holds_up_neither_clients_nor_the_stop():
    flags = ["--http-port=0", "--grpc-port=0", "--drain-s=0", *SMALL, *ITEMS_ONLY]
    process = subprocess.Popen([PROGRAM, "serve", *flags], stderr=subprocess.PIPE, text=True)

    def await_line(pattern):
        return next(filter(None, (re.search(pattern, line) for line in process.stderr)))

    def cause_lines(hundreds):
        for _ in range(hundreds):
            with http2(server) as client:
                client.open_stream(*[(b"grpc-timeout", b"\xff" * 120)] * 100)
                client.send(PING, b"12345678")
                assert client.receive(PING)

    try:
        server = SimpleNamespace(ports={"grpc": int(await_line(r"gRPC on port (\d+)")[1])})
        cause_lines(25)  # They have 1.4 MiB.
        for _ in range(1000):
            await_line("gRPC: ")
        cause_lines(1)
        assert 0 < int(await_line(r"lost (\d+) lines")[1]) < 1500
        cause_lines(2)
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.communicate()


def test_statistics_are_the_same_over_both_protocols(server):
    over_http, over_grpc = (server.client(protocol).stock for protocol in ("http", "grpc"))
    assert "statistics" in over_grpc.get_server_metadata().extensions
    [before] = over_grpc.get_inference_statistics("hstu_model").model_stats
    server.client("http").infer("hstu_model", tensors_of([request_of(5, 4), request_of(6, 4)]))
    [after] = over_grpc.get_inference_statistics("hstu_model", "1").model_stats
    assert after.inference_count == before.inference_count + 2
    assert after.inference_stats.success.count == before.inference_stats.success.count + 1
    assert after.inference_stats.compute_infer.ns > before.inference_stats.compute_infer.ns
    assert after.batch_stats and after.last_inference > 2**32

    for name, version, entries in ("", "", 4), ("hstu_model", "1", 1), ("rank", "", 1):
        as_json = over_http.get_inference_statistics(name, version)
        message = json_format.ParseDict(as_json, service_pb2.ModelStatisticsResponse())
        assert message == over_grpc.get_inference_statistics(name, version)
        assert len(message.model_stats) == entries
    for stock in over_http, over_grpc:
        with pytest.raises(InferenceServerException, match="version .2. of hstu_model is not"):
            stock.get_inference_statistics("hstu_model", "2")
