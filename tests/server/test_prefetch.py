"""Announced requests, and the key `model` of the JSON helpers."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import reckv
from served import (
    ITEMS_ONLY,
    MODELS,
    eventually,
    lines_of,
    publish,
    request_of,
    set_policy,
    tensors_of,
    version_of,
)


def await_ready(server, count, **labels):
    eventually(
        "prefetched", lambda: server.metric("serve_prefetches", state="ready", **labels) == count
    )


def test_tensors_announce_new_users(start, protocol):
    server = start(*ITEMS_ONLY)
    client = server.client(protocol)
    requests = [request_of(user) for user in range(3)]
    bare = tensors_of([requests[2] | {"candidates": []}])
    del bare["NUM_CANDIDATES"]
    unknown_candidates = tensors_of([one | {"candidates": [-1]} for one in requests[:2]])
    for tensors in unknown_candidates, bare:
        result = client.infer("hstu_model", tensors, ["OUTPUT"], parameters={"prefetch": True})
        assert version_of(result) == "1" and result.as_numpy("OUTPUT") is None
    await_ready(server, 3)

    result = client.infer("hstu_model", tensors_of(requests), parameters={"prefetch": False})
    expected = reckv.Model(MODELS / "items-only", device="cpu").forward_nokvcache(requests)
    np.testing.assert_array_equal(
        result.as_numpy("OUTPUT"), np.concatenate([answer.logits for answer in expected])
    )
    assert result.as_numpy("RANKED_ITEMS") is None
    assert server.metric("serve_prefetches_total", outcome="used", version="1") == 3

    for message, tensors, value in [
        ("NUM_CANDIDATES is missing", bare, False),
        ("prefetch is .soon", bare, "soon"),
        ("out of range", bare | {"TOKENS": [-1] * 256}, True),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            client.infer("hstu_model", tensors, parameters={"prefetch": value})


def test_without_a_cache_a_prefetch_is_accepted(start):
    client = start(*ITEMS_ONLY, "--no-cache").client("http")
    assert client.call("prefetch", request_of(1)) == {"ok": True}


@pytest.fixture
def two_models(ranker):
    publish(ranker / "2", 2)
    set_policy(ranker, "all {}")
    publish(ranker.with_name("context") / "7", model="context")
    return {
        "ranker": request_of(1) | {"model": "ranker"},
        "context": request_of(1) | {"model": "context", "context": [1, 2], "actions": [0] * 256},
    }


def test_lines_name_their_models_where_there_is_no_default(start, ranker, flags, two_models):
    server = start(*flags)
    client = server.client("grpc")
    assert client.stock.is_model_ready("rank")
    assert client.call("prefetch", *two_models.values()) == [{"ok": True}] * 2
    await_ready(server, 1, model="ranker", version="2")
    await_ready(server, 1, model="context")

    one, other = two_models.values()
    bad = [request_of(1), one | {"model": "none"}, [one, other]]
    result = client.infer("rank", {"request": lines_of(one, [other, other], one, *bad)})
    first, batch, third, *errors = map(json.loads, result.as_numpy("answer")[:, 0])
    assert version_of(result) == ""
    for answer, name, version in (first, "ranker", "2"), (batch[1], "context", "7"):
        assert (answer["model"], answer["model_version"]) == (name, version)
        request = {key: value for key, value in two_models[name].items() if key != "model"}
        model = reckv.Model(ranker.with_name(name) / version, device="cpu")
        np.testing.assert_array_equal(
            np.float32(answer["logits"]), model.forward_nokvcache([request])[0].logits
        )
        assert server.metric("serve_failed_total", model=name, version=version) == 1
    assert third["logits"] == first["logits"] and first["tokens"]["computed"] == 0
    for error, message in zip(errors, ["no default", "not served", "line of its own"], strict=True):
        assert message in error["error"]

    result = client.infer("rank", {"request": lines_of(one)}, model_version="1")
    assert version_of(result) == json.loads(result.as_numpy("answer")[0, 0])["model_version"] == "1"
    for helper, line, message in [
        ("prefetch", request_of(1), "no default"),
        ("prefetch", one | {"model": "none"}, "not served"),
        ("forget", {"user": 1, "model": "ranker"}, "only a server's rank and prefetch"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            client.call(helper, line)


def test_the_default_model_is_one_model_by_either_name(start, flags, two_models):
    server = start(*flags, "--model-name=ranker")
    client = server.client("http")
    assert "model" not in client.call("rank", request_of(1))
    for lines in [request_of(1), two_models["ranker"]], [two_models["ranker"], request_of(1)]:
        result = client.infer("rank", {"request": lines_of(*lines)})
        assert [json.loads(text)["model"] for text in result.as_numpy("answer")[:, 0]] == [
            "ranker"
        ] * 2
        assert version_of(result) == "2"
    assert server.metric("serve_answered_total") == 3
