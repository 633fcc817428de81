"""Where a call's time went: TIMINGS, the log of slow calls, the metrics and the statistics."""

import http.client
import re
import shlex
import subprocess
import time

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from served import (
    HOST,
    ITEMS_ONLY,
    PROGRAM,
    SMALL,
    lines_of,
    publish,
    request_of,
    set_policy,
    tensors_of,
)

PARTS = ("queue", "loads", "compute")
TIERS = ("gpu", "cpu", "ssd", "remote", "computed")


def slow_call(server, call_id):
    """The fields of that call's line in the log."""
    line = server.await_log(rf'slow call: (id="{call_id}.*)\n')[1]
    return dict(word.split("=", 1) for word in shlex.split(line))


def parts_of(fields):
    return [float(fields[f"{part}_ms"]) for part in PARTS]


def check_metrics(server):
    text = server.fetch("/metrics")[1]
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert checked.returncode == 0, checked


@pytest.mark.parametrize(("protocol", "flags"), [("http", []), ("grpc", ["--no-cache"])])
def test_the_parts_add_up_even_beyond_a_large_calls_window(start, protocol, flags):
    server = start(*ITEMS_ONLY, "--slow-ms=0", "--max-queued-requests=8", *flags)
    client = server.client(protocol)
    tensors = tensors_of([request_of(user) for user in range(8)])  # Two are submitted at a time.
    began = time.monotonic()
    result = client.infer("hstu_model", tensors, ["TIMINGS", "TOKEN_COUNTS"], request_id="all")
    waited_ms = 1000 * (time.monotonic() - began)
    timings = result.as_numpy("TIMINGS")
    assert (timings.shape, timings.dtype) == ((8, 3), np.float32)
    queue, loads, compute = timings.T
    assert (queue >= 0).all() and (loads == 0).all() and (compute > 0).all()
    assert queue[-1] > timings[:2].sum(axis=1).min()

    line = slow_call(server, "all")
    assert parts_of(line) == pytest.approx(timings[timings.sum(axis=1).argmax()], abs=0.01)
    assert 0 < float(line["other_ms"]) < float(line["total_ms"]) < waited_ms
    assert (line["model"], line["version"], line["users"]) == ("hstu_model", "1", "8")
    tokens = result.as_numpy("TOKEN_COUNTS").sum(axis=0).tolist()
    assert [int(line[f"tokens_{tier}"]) for tier in TIERS] == tokens
    assert [server.metric("serve_tokens_total", tier=tier) for tier in TIERS] == tokens
    for name, ms in zip(("queue", "load", "compute"), parts_of(line), strict=True):
        seconds = server.metric(f"serve_{name}_seconds_sum", model="hstu_model", version="1")
        assert 1000 * seconds == pytest.approx(ms, abs=0.01)
    check_metrics(server)

    assert b'"TIMINGS"' in server.fetch("/v2/models/hstu_model")[1]
    assert client.infer("hstu_model", tensors, parameters={"top_k": 1}).as_numpy("TIMINGS") is None


def test_a_slow_disk_shows_as_loads_even_beyond_a_calls_window(with_slow_users):
    server = with_slow_users(0.15, "--slow-ms=100", "--max-queued-requests=4")
    tensors = tensors_of([request_of(user) for user in range(3)])  # One is submitted at a time.
    result = server.client("http").infer("hstu_model", tensors, ["TIMINGS"], request_id="disk")
    queue, loads, compute = result.as_numpy("TIMINGS")[-1]
    assert loads > queue + compute
    assert slow_call(server, "disk")["tokens_ssd"] == "768"


def test_a_call_that_is_shed_says_what_it_waited_for(with_slow_users):
    server = with_slow_users(30, "--slow-ms=100", "--max-queue-ms=200")
    lines = lines_of(*map(request_of, range(4)))
    with pytest.raises(InferenceServerException, match="max_queue_ms"):
        server.client("http").infer("rank", {"request": lines}, request_id="shed")
    line = slow_call(server, "shed")
    assert (line["called"], line["outcome"], line["status"]) == ("rank", "shed", "429")
    queue, loads, compute = parts_of(line)
    assert loads > queue + compute


def test_a_line_has_the_calls_id_as_text_and_nothing_of_its_users(start):
    server, patient = (start(*ITEMS_ONLY, f"--slow-ms={ms}") for ms in (0, 3_600_000))
    bad = {"user": 7_654_321_987, "items": [1, 9_876_543_219], "candidates": [2]}
    for client in server.client("http"), patient.client("http"):
        with pytest.raises(InferenceServerException, match="9876543219"):
            client.infer("hstu_model", tensors_of([bad]), request_id='a"\nforged=1' + "x" * 9999)
        client.infer("rank", {"request": lines_of(bad, request_of(1))}, request_id="lines")
    line = slow_call(server, "a")
    assert line["id"].startswith(r'a"\nforged=1x') and len(line["id"]) < 100
    assert (line["outcome"], line["status"]) == ("failed", "400")
    line = slow_call(server, "lines")
    assert (line["outcome"], line["status"], line["tokens_computed"]) == ("failed", "200", "256")
    assert not re.search("7654321987|9876543219", server.log())
    assert patient.stop() == 0 and "slow call" not in patient.log()


def test_a_call_that_submits_no_user_still_shows_its_wait_for_a_worker(start):
    server = start(*ITEMS_ONLY, "--slow-ms=0")
    with pytest.raises(InferenceServerException):
        server.client("http").infer("hstu_model", {"TOKENS": [1] * 10_000}, request_id="large")
    line = slow_call(server, "large")
    assert line["users"] == "0" and 0 < float(line["queue_ms"]) < float(line["total_ms"])


def test_a_flood_of_slow_calls_waits_for_no_log_and_is_counted():
    command = [PROGRAM, "serve", "--http-port=0", "--grpc-port=0", "--slow-ms=0"]
    server = subprocess.Popen([*command, *SMALL, *ITEMS_ONLY], stderr=subprocess.PIPE, text=True)
    try:
        ports = (re.search(r"serving on \S+:(\d+)", line) for line in server.stderr)
        connection = http.client.HTTPConnection(HOST, int(next(filter(None, ports))[1]), timeout=30)
        for _ in range(1600):  # Nobody reads the pipe meanwhile, and it holds about 200 lines.
            connection.request("POST", "/v2/models/unknown/infer")
            assert b"not served" in connection.getresponse().read()
        connection.close()
        server.terminate()
        log = server.communicate(timeout=60)[1]
    finally:
        server.kill()
    logged = log.count("slow call: ")
    left_out = sum(map(int, re.findall(r"left out the lines of (\d+) slow calls", log)))
    assert logged >= 1000 and left_out > 0 and logged + left_out == 1600


def test_each_model_and_version_has_its_own_counts(start, ranker):
    publish(ranker / "2", 2)
    set_policy(ranker, "all {}")
    (ranker.parent / "other").mkdir()
    publish(ranker.parent / "other" / "5", model="context")
    server = start("--model-repository", ranker.parent, "--model-name=ranker", "--slow-ms=0")
    client = server.client("http")
    began_ms = 1000 * time.time()
    for _ in range(2):
        client.infer("ranker", tensors_of([request_of(1)]), model_version="1")
    other = request_of(3, 2) | {"model": "other", "context": [1, 2], "actions": [0, 0]}
    lines = lines_of(request_of(1, 100), other, request_of(2, 100))
    client.infer("rank", {"request": lines}, request_id="mixed")
    with pytest.raises(InferenceServerException):
        client.infer("ranker", {"TOKENS": [1]}, model_version="1")

    def tokens(model, version):
        labels = {"model": model, "version": version}
        return [server.metric("serve_tokens_total", tier=tier, **labels) for tier in TIERS]

    assert tokens("ranker", "1") == [256, 0, 0, 0, 256]
    assert tokens("ranker", "2") == [0, 0, 0, 0, 200]
    assert tokens("other", "5") == [0, 0, 0, 0, 6]
    line = slow_call(server, "mixed")
    answered_by = zip(line["model"].split(","), line["version"].split(","), strict=True)
    assert sorted(answered_by) == [("other", "5"), ("ranker", "2")]
    assert b'cache="' in server.fetch("/metrics")[1]
    check_metrics(server)

    def statistics(*names):
        found = client.stock.get_inference_statistics(*names)["model_stats"]
        return {(one["name"], one["version"]): one for one in found}

    assert list(statistics("ranker")) == [("ranker", "2"), ("ranker", "1")]
    users = {key: one["inference_count"] for key, one in statistics().items()}
    assert {key: count for key, count in users.items() if count} == {
        ("ranker", "1"): 2,
        ("ranker", "2"): 2,
        ("other", "5"): 1,
        ("rank", "1"): 3,
    }
    [first] = statistics("ranker", "1").values()
    calls = first["inference_stats"]
    parts = [calls[name] for name in ("queue", "compute_input", "compute_infer", "compute_output")]
    assert [one["count"] for one in (calls["fail"], calls["success"], *parts)] == [1, 2, 2, 2, 2, 2]
    assert 0 < sum(part["ns"] for part in parts) < calls["success"]["ns"]
    assert int(began_ms) <= first["last_inference"] <= 1000 * time.time()
    [batches] = first["batch_stats"]
    assert (batches["batch_size"], first["execution_count"]) == (1, 2)
    assert batches["compute_infer"] == calls["compute_infer"]
