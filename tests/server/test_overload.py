"""Calls that take too much memory, queue or connections, and the calls beside them."""

import gzip
import json
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from served import ITEMS_ONLY, connect, eventually, lines_of, publish, request_of, tensors_of

MIB = 1 << 20
INFER = "/v2/models/hstu_model/infer"
SMALL_CALL = tensors_of([request_of(1)])


def with_candidates(count):
    return {
        "USER_IDS": [1],
        "TOKEN_LENGTHS": [count + 1],
        "TOKENS": np.ones(count + 1, np.int64),
        "NUM_CANDIDATES": [count],
    }


def head_of(body_bytes, path=INFER):
    return f"POST {path} HTTP/1.1\r\nContent-Length: {body_bytes}\r\n\r\n".encode()


def json_call(*requests):
    data = [json.dumps(request) for request in requests]
    tensor = {"name": "request", "datatype": "BYTES", "shape": [len(data), 1], "data": data}
    body = json.dumps({"inputs": [tensor]}).encode()
    return head_of(len(body), "/v2/models/rank/infer") + body


def await_no_memory_held(server):
    eventually("freed its memory", lambda: server.metric("serve_memory_bytes") == 0)


def test_a_call_that_could_never_fit_is_told_to_split(start, protocol):
    server = start(*ITEMS_ONLY, "--call-memory-mb=32")
    client = server.client(protocol)
    for model, tensors in [
        ("hstu_model", with_candidates(650_000)),  # For its answer.
        ("rank", {"request": lines_of(request_of(1, 400_000))}),  # For parsing it.
        ("prefetch", {"request": lines_of(request_of(1, 400_000))}),
        ("forget", {"request": lines_of(*[{"users": [1] * 65_536}] * 4)}),
    ]:
        with pytest.raises(InferenceServerException, match=r"--call-memory-mb.; split") as raised:
            client.infer(model, tensors)
        assert raised.value.status() in ("413", "StatusCode.INVALID_ARGUMENT")
    assert server.metric("requests_total") == 0
    assert len(client.infer("hstu_model", with_candidates(50_000)).as_numpy("OUTPUT")) == 50_000
    await_no_memory_held(server)


def test_users_who_wait_outside_the_engine_reserve_no_room_to_work(start):
    client = start(*ITEMS_ONLY, "--call-memory-mb=32").client("grpc")
    result = client.infer("hstu_model", tensors_of([request_of(1, 512)] * 700))
    assert len(result.as_numpy("OUTPUT")) == 4 * 700


def test_the_k_and_v_of_a_huge_uncached_history_are_counted(start, tmp_path):
    model = publish(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_seq_len": 1 << 21}))
    call = with_candidates(1_100_000) | {"NUM_CANDIDATES": [1]}  # At 512 bytes a token.
    flags = ["--model-dir", model, "--call-memory-mb=512"]
    with pytest.raises(InferenceServerException, match=r"--call-memory-mb.; split"):
        start(*flags).client("http").infer("hstu_model", call, timeout=1_000_000)
    capped = start(*flags, "--max-history-len=64").client("http")
    assert len(capped.infer("hstu_model", call).as_numpy("OUTPUT")) == 1


def test_a_compressed_body_is_unpacked_only_up_to_the_limit(start, protocol):
    client = start(*ITEMS_ONLY, "--max-body-mb=1").client(protocol)
    key = "request_compression_algorithm" if protocol == "http" else "compression_algorithm"
    for algorithm in "gzip", "deflate":
        result = client.infer("hstu_model", with_candidates(70_000), **{key: algorithm})
        assert len(result.as_numpy("OUTPUT")) == 70_000
        with pytest.raises(InferenceServerException, match="unpacks to over"):
            client.infer("hstu_model", with_candidates(200_000), **{key: algorithm})


def test_only_the_excess_of_uploads_is_refused(start, protocol):
    server = start(*ITEMS_ONLY, "--call-memory-mb=64")  # Of which bodies may have 24 MiB.
    with ExitStack() as stack:
        for _ in range(50):  # These only declare a body.
            stack.enter_context(connect(server)).sendall(head_of(20 * MIB) + b" ")
        uploads = [stack.enter_context(connect(server)) for _ in range(8)]
        for upload in uploads:
            upload.sendall(head_of(4 * MIB, "/v2/repository/index"))
        for piece in [bytes(MIB)] * 3 + [bytes(MIB - 1)]:
            for upload in uploads:
                upload.sendall(piece)
        eventually("refused some", lambda: server.metric("serve_errors_total", status="429") == 3)

        client = server.client(protocol)
        with pytest.raises(InferenceServerException, match="try again") as raised:
            client.infer("hstu_model", with_candidates(600_000))
        assert raised.value.status() in ("429", "StatusCode.RESOURCE_EXHAUSTED")
        client.infer("hstu_model", SMALL_CALL)

        for upload in uploads:
            upload.sendall(b" ")
        assert sorted(upload.recv(12)[-3:] for upload in uploads) == [b"200"] * 5 + [b"429"] * 3
    await_no_memory_held(server)


def test_a_reply_is_counted_until_the_client_has_taken_it(start):
    server = start(*ITEMS_ONLY)
    with connect(server) as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.sendall(json_call({"user": 1, "items": [1], "candidates": [1] * 200_000}))
        reader.recv(1)
        assert server.metric("serve_memory_bytes") > 6 * MIB
    await_no_memory_held(server)


def test_a_call_that_finds_no_memory_ends(start):
    server = start(*ITEMS_ONLY)
    client = server.client("http")
    client.infer("hstu_model", SMALL_CALL)
    pid = server.process.pid
    mapped = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (mapped + 30 * MIB, resource.RLIM_INFINITY))
    status, body = server.fetch(
        INFER, gzip.compress(b"[" + b"1," * (15 * MIB) + b"1]", 1), {"Content-Encoding": "gzip"}
    )
    assert status == 429 and json.loads(body)["error"]
    client.infer("hstu_model", SMALL_CALL)
    await_no_memory_held(server)


@pytest.mark.parametrize("files", [None, 128])
def test_health_is_answered_beyond_any_number_of_connections(start, protocol, files):
    server = start(*ITEMS_ONLY, *([] if files else ["--max-connections=2"]))
    if files:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (files, files))
    with ExitStack() as stack:
        for i in range(400):
            stack.enter_context(connect(server, protocol)).sendall(b"P" * (i % 2))
        stock = server.client(protocol).stock
        assert stock.is_server_live() and stock.is_server_ready()
        assert server.fetch("/metrics")[0] == 200
        with pytest.raises(InferenceServerException, match="too many connections"):
            server.client(protocol).infer("hstu_model", SMALL_CALL)


def test_a_call_of_many_users_leaves_room_in_the_queue(with_slow_users, protocol):
    server = with_slow_users(1000, "--max-queue-ms=0", "--max-queued-requests=16")
    with connect(server) as many:
        many.sendall(json_call(*(request_of(user % 4) for user in range(16))))
        eventually("began", lambda: server.metric("leased_blocks"))
        assert server.client(protocol).call("rank", request_of(9, 4))["user"] == 9
        many.sendall(b"GET ")  # A hang-up is noticed behind other input too.
        assert server.metric("serve_cancelled_total") == 0
    eventually("cancelled", lambda: server.metric("serve_cancelled_total"))
    assert server.metric("serve_queue_depth") == server.metric("leased_blocks") == 0
    await_no_memory_held(server)


def test_a_call_of_many_users_is_answered_in_order(start, protocol):
    requests = [
        request_of(user, 4) if user % 7 else {"user": user, "items": [-1]} for user in range(500)
    ]
    answers = start(*ITEMS_ONLY).client(protocol).call("rank", *requests)
    assert [one.get("user") for one in answers] == [
        user if user % 7 else None for user in range(500)
    ]


def test_forget_covers_a_user_whom_an_earlier_call_has_yet_to_submit(with_slow_users):
    server = with_slow_users(0.5, "--max-queued-requests=4")  # So a call submits one at a time.
    with ThreadPoolExecutor() as pool:
        earlier = pool.submit(
            lambda: server.client("grpc").call("rank", request_of(0), request_of(9))
        )
        eventually("began", lambda: server.metric("leased_blocks") or earlier.done())
        client = server.client("http")
        assert client.call("forget", {"user": 9})["ok"]
        earlier.result()
    assert client.call("rank", request_of(9))["tokens"]["computed"] == 256
