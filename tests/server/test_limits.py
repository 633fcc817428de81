"""Clients that are too large, too many, too slow or gone; TLS; and stopping."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from queue import Queue

import grpc
import pytest
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException

from served import HOST, ITEMS_ONLY, connect, eventually, request_of, tensors_of


def test_a_body_over_the_limit(start, protocol):
    client = start(*ITEMS_ONLY, "--max-body-mb=1").client(protocol)
    with pytest.raises(InferenceServerException) as raised:
        client.infer("hstu_model", tensors_of([request_of(1, 200_000)]))
    assert raised.value.status() in ("413", "StatusCode.RESOURCE_EXHAUSTED")
    assert client.stock.is_server_ready()


def test_slow_clients_are_dropped(start):
    server = start(*ITEMS_ONLY, "--client-timeout-ms=200")
    with connect(server) as silent, connect(server) as dripping, pytest.raises(OSError):
        assert silent.recv(1) == b""
        dripping.sendall(b"POST /v2/models/rank/infer HTTP/1.1\r\nContent-Length: 9999\r\n\r\n")
        eventually("dropped", lambda: not dripping.send(b" "))

    def never():
        eventually("timed out", lambda: server.metric("serve_errors_total", protocol="grpc"))
        yield b""

    with grpc.insecure_channel(f"{HOST}:{server.ports['grpc']}") as channel:
        error = (
            channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
            .future(never())
            .exception()
        )
    assert error.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_connections_over_the_limit(start):
    server = start(*ITEMS_ONLY, "--max-connections=2")
    with connect(server), connect(server):
        assert [server.fetch(path)[0] for path in ("/v2", "/v2/health/live")] == [503, 200]
    eventually("made room", lambda: server.fetch("/v2")[0] == 200)
    with connect(server, "grpc"), connect(server, "grpc"):
        client = server.client("grpc")
        with pytest.raises(InferenceServerException, match="too many connections"):
            client.stock.get_server_metadata()

    def is_served():
        with suppress(InferenceServerException):
            return client.stock.get_server_metadata()

    eventually("made room", is_served)


def test_expect_continue_and_pipelining(start):
    with connect(start(*ITEMS_ONLY)) as connection:
        connection.sendall(
            b"POST /v2/repository/index HTTP/1.1\r\n"
            b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n"
        )
        assert connection.recv(99).startswith(b"HTTP/1.1 100")
        connection.sendall(b"{}GET /v2 HTTP/1.1\r\n\r\nnonsense\r\n\r\n")
        responses = connection.makefile("rb").read().split(b"HTTP/1.1 ")
    assert [response[:3] for response in responses[1:4]] == [b"200", b"200", b"400"]


def test_a_client_that_leaves_cancels_its_request(with_slow_users, protocol):
    server = with_slow_users(1000, "--max-queue-ms=0")
    client = server.client(protocol, **({"network_timeout": 0.3} if protocol == "http" else {}))
    inputs = client.inputs(tensors_of([request_of(0)]))
    if protocol == "http":
        with pytest.raises(TimeoutError):
            client.stock.infer("hstu_model", inputs)
    else:
        call = client.stock.async_infer("hstu_model", inputs, lambda result, error: None)
        eventually("began", lambda: server.metric("leased_blocks"))
        call.cancel()
    eventually("cancelled", lambda: server.metric("serve_cancelled_total"))
    assert server.metric("leased_blocks") == server.metric("serve_errors_total", status="503") == 0


def test_a_stream_is_read_ahead_and_answered_in_order(with_slow_users):
    server = with_slow_users(1)
    client, results = server.client("grpc"), Queue()
    client.stock.start_stream(lambda result, error: results.put(error or result.get_response()))
    users = [0, *range(4, 304)]
    for user in users:
        inputs = client.inputs(tensors_of([request_of(user, 256 if user == 0 else 4)]))
        client.stock.async_stream_infer("hstu_model", inputs, request_id=str(user))
    responses = [results.get(timeout=60) for _ in users]
    assert [int(response.id) for response in responses] == users
    assert responses[0].parameters["triton_final_response"].bool_param


def test_a_slow_message_holds_up_no_other_and_ends_with_its_stream(with_slow_users):
    server = with_slow_users(1000, "--max-queue-ms=0")
    client = server.client("grpc")
    client.stock.start_stream(lambda result, error: None)
    for user in 1, 9:
        client.stock.async_stream_infer("hstu_model", client.inputs(tensors_of([request_of(user)])))
    eventually("answered the second", lambda: server.metric("serve_answered_total"))
    client.stock.stop_stream(cancel_requests=True)
    eventually("cancelled the first", lambda: server.metric("serve_cancelled_total"))


@contextmanager
def forty_large_responses(server):
    request = service_pb2.ModelInferRequest(model_name="other", id="x" * 1_000_000)
    with grpc.insecure_channel(f"{HOST}:{server.ports['grpc']}") as channel:
        stream = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        yield stream(iter([request.SerializeToString()] * 40))


def test_a_grpc_client_that_takes_no_response_is_dropped(start):
    server = start(*ITEMS_ONLY, "--client-timeout-ms=200")
    with forty_large_responses(server) as unread:
        eventually("timed out", lambda: server.metric("serve_errors_total", status="408"))
        unread.cancel()


def test_a_request_that_waits_too_long_is_shed(with_slow_users, protocol):
    server = with_slow_users(1000, "--max-queue-ms=100")
    with pytest.raises(InferenceServerException, match="max_queue_ms") as raised:
        server.client(protocol).call("rank", request_of(0), request_of(1))
    assert raised.value.status() in ("429", "StatusCode.RESOURCE_EXHAUSTED")
    assert server.metric("serve_shed_total") == 1


def test_sigterm_finishes_what_was_accepted_and_admits_no_more(with_slow_users, protocol):
    server = with_slow_users(0.7)
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(lambda user: server.client(protocol).call("rank", request_of(user)), user)
            for user in range(3)
        ]
        eventually(
            "accepted all",
            lambda: server.metric("leased_blocks") + 8 * server.metric("requests_total") == 24,
        )
        server.process.terminate()
        server.await_log("stopping")
        eventually("was not ready", lambda: server.fetch("/v2/health/ready")[0] == 400)
        assert server.fetch("/v2/health/live")[0] == 200
        with pytest.raises(InferenceServerException, match="shutting down") as raised:
            server.client(protocol).call("rank", request_of(9))
        assert raised.value.status() in ("503", "StatusCode.UNAVAILABLE")
        assert [call.result()["tokens"]["ssd"] for call in calls] == [256] * 3
    assert server.process.wait(60) == 0


def test_sigterm_lets_a_slow_grpc_client_take_its_responses(start):
    server = start(*ITEMS_ONLY, "--client-timeout-ms=60000")
    with forty_large_responses(server) as responses:
        eventually("read all", lambda: server.metric("serve_errors_total", status="404") == 40)
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(1.5)
        assert len([next(responses) for _ in range(40)]) == 40
    assert server.process.wait(60) == 0
