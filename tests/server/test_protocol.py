"""What clients send, and what they get."""

import json
import subprocess
from queue import Queue

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import reckv
from served import MODELS, PROGRAM, lines_of, request_of, tensors_of, version_of

GOLDEN = [json.loads(line) for line in (MODELS / "context/golden.jsonl").read_text().splitlines()]
REQUESTS = [line["request"] for line in GOLDEN]
STATUS = {
    400: ("400", "StatusCode.INVALID_ARGUMENT"),
    404: ("404", "StatusCode.NOT_FOUND"),
    429: ("429", "StatusCode.RESOURCE_EXHAUSTED"),
}


@pytest.fixture
def server(start):
    return start("--model-dir", MODELS / "context")


def test_nvidias_tensors_give_the_goldens(server, protocol):
    client = server.client(protocol)
    expected = np.concatenate([line["logits"] for line in GOLDEN])
    compress = "request_compression_algorithm" if protocol == "http" else "compression_algorithm"
    for dummies, settings in (False, {}), (True, {compress: "gzip"}):
        tensors = tensors_of(REQUESTS, dummies)
        result = client.infer("hstu_model", tensors, ["OUTPUT"], request_id="x", **settings)
        np.testing.assert_allclose(result.as_numpy("OUTPUT"), expected, atol=2e-4)
        assert version_of(result) == "1"
    assert server.metric("tokens_total", tier="gpu") > 0
    assert server.metric("serve_answered_total", model="hstu_model", version="1") == 2
    assert server.metric("serve_batch_size_sum") == 2 * len(REQUESTS)


def test_the_top_k_comes_without_the_logits(server, protocol):
    expected = reckv.Model(MODELS / "context", device="cpu").forward_nokvcache(
        [request | {"top_k": 2, "presence_penalty": 0.5} for request in REQUESTS]
    )
    outputs = ["RANKED_ITEMS", "RANKED_SCORES", "RANKED_LENGTHS"]
    parameters = {"top_k": 2, "presence_penalty": 0.5}
    result = server.client(protocol).infer(
        "hstu_model", tensors_of(REQUESTS), outputs, parameters=parameters
    )
    items, scores = zip(*(pair for answer in expected for pair in answer.ranked), strict=True)
    assert result.as_numpy("RANKED_ITEMS").tolist() == list(items)
    np.testing.assert_allclose(result.as_numpy("RANKED_SCORES"), scores, rtol=1e-6)
    assert result.as_numpy("RANKED_LENGTHS").tolist() == [len(one.ranked) for one in expected]
    assert result.as_numpy("OUTPUT") is None


def test_retrieval_with_timestamps(start, protocol):
    lines = list(map(json.loads, (MODELS / "format-2/answers.jsonl").read_text().splitlines()))
    requests = [line["request"] | {"user": 1} for line in lines]
    tensors = tensors_of(requests) | {"TIMESTAMPS": [t for r in requests for t in r["timestamps"]]}
    client = start("--model-dir", MODELS / "format-2", "--model-name=recall").client(protocol)
    result = client.infer(
        "recall", tensors, ["RANKED_ITEMS", "USER_VECTOR"], parameters={"retrieve": 5}
    )
    assert result.as_numpy("RANKED_ITEMS").reshape(-1, 5).tolist() == [
        one["items"] for one in lines
    ]
    vectors = [line["user_vector"] for line in lines]
    np.testing.assert_allclose(result.as_numpy("USER_VECTOR"), vectors, atol=2e-4)


def test_a_server_describes_itself(server, protocol):
    stock = server.client(protocol).stock
    as_json = {"as_json": True} if protocol == "grpc" else {}
    assert stock.is_server_live() and stock.is_server_ready()
    assert stock.is_model_ready("rank") and stock.is_model_ready("hstu_model", "1")
    assert not stock.is_model_ready("hstu_model", "2") and not stock.is_model_ready("other")
    assert "binary_tensor_data" in stock.get_server_metadata(**as_json)["extensions"]
    metadata = stock.get_model_metadata("hstu_model", **as_json)
    assert (metadata["versions"], metadata["inputs"][0]["name"]) == (["1"], "USER_IDS")
    config = stock.get_model_config("rank", **as_json)
    assert config.get("config", config)["input"][0]["data_type"] == "TYPE_STRING"
    assert "forget" in str(stock.get_model_repository_index())


def test_errors_have_their_status_and_are_counted(server, protocol):
    client = server.client(protocol)
    good = tensors_of(REQUESTS[:2])
    cases = [
        (404, "is not served", "other", good, {}),
        (404, "version", "hstu_model", good, {"model_version": "2"}),
        (400, "TOKENS is missing", "hstu_model", {k: good[k] for k in good if k != "TOKENS"}, {}),
        (400, "TOKENS is .FP32", "hstu_model", good | {"TOKENS": np.ones(3, np.float32)}, {}),
        (400, "TOKEN_LENGTHS has", "hstu_model", good | {"TOKEN_LENGTHS": [1]}, {}),
        (400, "NUM_CANDIDATES.1. is -1", "hstu_model", good | {"NUM_CANDIDATES": [0, -1]}, {}),
        (400, "out of range", "hstu_model", good | {"TOKENS": [-9] * len(good["TOKENS"])}, {}),
        (400, "top_k", "hstu_model", good, {"parameters": {"topk": 1}}),
        (429, "deadline", "hstu_model", good, {"timeout": 1}),
        (400, "forget needs", "forget", {"request": lines_of({})}, {}),
    ]
    for status, message, model, tensors, settings in cases:
        with pytest.raises(InferenceServerException, match=message) as raised:
            client.infer(model, tensors, **settings)
        assert raised.value.status() in STATUS[status]
    assert server.metric("serve_errors_total", protocol=protocol) == len(cases)
    assert [server.metric(f"serve_{how}_total") for how in ("answered", "shed", "failed")] == [
        0,
        1,
        7,
    ]


def test_the_released_routes(start, protocol):
    server = start("--model-dir", MODELS / "items-only", "--default-top-k=2")
    client = server.client(protocol)
    lines = [
        request_of(1),
        {"user": 3, "item": []},
        request_of(2) | {"top_k": None},
        {"user": 4, "items": [-1]},
    ]
    one, unread, two, refused = client.call("rank", *lines)
    [expected] = reckv.Model(MODELS / "items-only", device="cpu").forward_nokvcache(lines[:1])
    np.testing.assert_array_equal(np.float32(one["logits"]), expected.logits)
    assert (one["user"], len(two["ranked"])) == (1, 2)
    assert "item" in unread["error"] and "items[0]" in refused["error"]
    assert server.metric("serve_failed_total") == 1
    assert client.call("prefetch", request_of(1)) == {"ok": True}
    assert client.call("forget", {"users": [1]})["ok"]
    assert [one["tokens"]["computed"] for one in client.call("rank", lines[0], lines[2])] == [
        256,
        0,
    ]


def test_plain_json_and_what_is_not(server):
    inputs = [
        {"name": name, "datatype": "INT64", "shape": [len(ids)], "data": ids}
        for name, ids in tensors_of(REQUESTS[3:4]).items()
    ]
    path = "/v2/models/hstu_model/infer"
    status, body = server.fetch(path, json.dumps({"inputs": inputs}))
    [output] = json.loads(body)["outputs"]
    np.testing.assert_allclose(
        np.reshape(output["data"], output["shape"]), GOLDEN[3]["logits"], atol=2e-4
    )
    floats = json.dumps({"inputs": inputs}).replace("INT64", "FP32")
    for body in b"", b"[" * 100_000, b'{"inputs": [1]}', b'{"inputs": {}}', b"\xff", floats:
        status, answer = server.fetch(path, body)
        assert status == 400 and json.loads(answer)["error"]
    # Data may be nested, and of a parameter that is given twice the last counts.
    nested = json.dumps([{**tensor, "data": [[x] for x in tensor["data"]]} for tensor in inputs])
    body = f'{{"parameters": {{"top_k": "x", "top_k": null}}, "inputs": {nested}}}'
    assert json.loads(server.fetch(path, body)[1])["outputs"] == [output]
    assert [server.fetch(place)[0] for place in (path, "/nothing")] == [405, 404]


def test_a_grpc_stream(server):
    client = server.client("grpc")
    results = Queue()
    client.stock.start_stream(lambda result, error: results.put(error or result))
    for model in "hstu_model", "other", "hstu_model":
        client.stock.async_stream_infer(model, client.inputs(tensors_of(REQUESTS[3:4])))
    first, error, last = (results.get(timeout=60) for _ in range(3))
    np.testing.assert_array_equal(first.as_numpy("OUTPUT"), last.as_numpy("OUTPUT"))
    assert "not served" in str(error)
    assert server.stop() == 0  # With the stream still open.


def test_a_bad_start_is_one_line(server, tmp_path):
    model = f"--model-dir={MODELS / 'context'}"
    (tmp_path / "junk.pem").write_text("junk")
    for message, *flags in [
        ("either --model-dir",),
        ("config.json", f"--model-dir={tmp_path}"),
        ("has no model", f"--model-repository={tmp_path}"),
        ("model_version is set", f"--model-repository={tmp_path}", "--model-version=a"),
        ("rollout_s", model, "--rollout-s=-1"),
        ("cannot list", f"--model-repository={MODELS}", f"--model-repository={tmp_path}/none"),
        ("cannot be named", model, "--model-name=rank"),
        ("already in use", model, f"--grpc-port={server.ports['grpc']}"),
        ("--tls-cert", model, *(f"--tls-{part}={tmp_path}/junk.pem" for part in ("cert", "key"))),
    ]:
        command = [PROGRAM, "serve", "--http-port=0", "--grpc-port=0", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        [line] = done.stderr.splitlines()
        assert done.returncode == 2 and message in line
