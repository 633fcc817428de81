"""Versions and shapes that come and go, and the default model."""

import fcntl
import json
import os
import shutil
import socket

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import reckv
from served import (
    MODELS,
    PROGRAM,
    Program,
    await_version,
    eventually,
    publish,
    request_of,
    tensors_of,
    version_of,
)


def test_a_broken_version_leaves_the_old_one_and_removal_rolls_back(start, ranker, flags):
    server = start(*flags)
    client = server.client("http")
    client.call("rank", request_of(1))
    publish(ranker / "10", 2).joinpath("config.json").write_text("{")
    server.await_log("not serving version 10 of ranker")
    assert version_of(client.infer("ranker", tensors_of([request_of(1)]))) == "1"
    assert server.metric("serve_load_failures_total") == 1

    publish(ranker / "2", 2)
    await_version(server, 2)
    assert client.call("rank", request_of(1))["tokens"]["computed"] == 256
    shutil.rmtree(ranker / "2")
    await_version(server, 1)
    assert client.call("rank", request_of(1))["tokens"]["gpu"] == 256
    assert server.metric("serve_answered_total", version="2") == 1


def test_weights_that_are_overwritten_are_not_ready_until_they_load(start, ranker, flags):
    server = start(*flags)
    weights = ranker / "1" / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:100])
    assert [server.fetch(f"/v2/health/{what}")[0] for what in ("live", "ready")] == [200, 400]
    weights.write_bytes(whole)
    eventually("was ready", lambda: server.fetch("/v2/health/ready")[0] == 200)


def assert_within_the_stated_sizes(server, ssd):
    for tier, gib in ("gpu", 0.01), ("cpu", 0.02), ("ssd", 0.01):
        assert 0.95 * gib < server.metric("capacity_bytes", tier=tier) / 2**30 <= gib
    assert sum(file.stat().st_size for file in ssd.rglob("reckv.*")) / 2**30 < 0.0102


def await_caches(server, count):
    def counted():
        return server.fetch("/metrics")[1].count(b"\nreckv_info{")

    eventually(f"had {count} caches", lambda: counted() == count)


def test_sizes_are_totals_whatever_shapes_come_and_go(start, ranker, flags, tmp_path):
    ssd = tmp_path / "ssd"
    server = start(*flags, "--model-name=ranker")
    client = server.client("http")

    def await_hit_from_the_ssd():
        eventually("hit", lambda: client.call("rank", request_of(1))["tokens"]["ssd"] == 256)
        assert_within_the_stated_sizes(server, ssd)

    client.call("rank", request_of(1))
    (second := ranker.parent / "second").mkdir()
    publish(second / "1", model="format-2")
    await_caches(server, 2)
    await_hit_from_the_ssd()
    assert len(subfolders := list(ssd.glob("shape-*"))) == 2
    assert {server.metric("blocks", tier="ssd", cache=one.name) for one in subfolders} == {0, 8}

    publish(second / "2")
    await_caches(server, 1)
    await_hit_from_the_ssd()
    assert not list(ssd.glob("shape-*"))


def test_a_restart_with_another_page_size_takes_no_second_budget(start, flags, tmp_path):
    for page_size in 32, 64, 16:
        server = start(*flags, f"--page-size={page_size}")
        assert server.client("http").call("rank", request_of(1))["tokens"]["computed"] == 256
        assert_within_the_stated_sizes(server, tmp_path / "ssd")
        assert server.stop() == 0


@pytest.mark.parametrize("size", ["--cpu-cache-gb=500000", "--ssd-cache-gb=1000000"])
def test_a_start_that_is_refused_removes_no_block(start, flags, tmp_path, size):
    server = start(*flags)
    server.client("http").call("rank", request_of(1))
    assert server.stop() == 0
    sizes = [size] if "ssd" in size else [size, "--ssd-cache-gb=0.01"]
    others = [flag for flag in flags if "cache-gb" not in str(flag)]
    command = [PROGRAM, "serve", "--http-port=0", "--grpc-port=0", "--page-size=64"]
    assert Program(tmp_path / "refused.log", [*command, *others, *sizes]).process.wait(60) == 2
    assert start(*flags).client("http").call("rank", request_of(1))["tokens"]["ssd"] == 256


def test_the_caches_come_back_after_a_folder_was_held(start, ranker, flags, tmp_path):
    server = start(*flags)
    (held := tmp_path / "ssd" / "shape-old").mkdir()
    (held / "reckv.index").touch()
    fcntl.flock(descriptor := os.open(held, os.O_RDONLY), fcntl.LOCK_EX)
    publish(ranker / "2", model="context")
    server.await_log("serving without a cache")
    os.close(descriptor)
    await_version(server, 2)
    await_caches(server, 1)


def test_forget_counts_each_line_and_needs_no_cache(start, flags):
    server = start(*flags)
    client = server.client("http")
    for user in 1, 2, 3, 4:
        client.call("rank", request_of(user))
    answers = client.call("forget", {"user": 1}, {"users": [2, 3, 9]})
    scope = {"scope": "replica", "replica": f"{socket.gethostname()}/{server.process.pid}"}
    assert answers == [{"ok": True, "erased_blocks": blocks, **scope} for blocks in (8, 16)]
    assert client.call("forget", {"users": []}) == {"ok": True, "erased_blocks": 0, **scope}
    assert server.metric("erased_blocks_total") == 24
    assert server.stop() == 0
    client = start(*flags, "--no-cache").client("http")
    assert client.call("forget", {"users": [1, 4]})["erased_blocks"] == 8


def test_forget_needs_no_default_model(start, ranker, flags):
    (ranker.parent / "broken" / "1").mkdir(parents=True)
    server = start(*flags)
    client = server.client("http")
    client.infer("ranker", tensors_of([request_of(1)]))
    assert client.call("forget", {"user": 1})["ok"]
    assert server.metric("blocks", tier="gpu") == 0


def test_a_version_that_is_being_written_waits_for_its_writer(start, ranker, flags):
    server = start(*flags)
    download = publish(ranker / ".download", 2)
    # Closing the file moves none of its times, so only another attempt finds that it is done.
    with (download / "model.safetensors").open("r+b"):
        download.rename(ranker / "2")
        server.await_log("not serving version 2 of ranker: .* is still being written")
        assert version_of(server.client("http").infer("ranker", tensors_of([request_of(1)]))) == "1"
        assert server.fetch("/v2/health/ready")[0] == 200
    await_version(server, 2)
    assert server.metric("serve_load_failures_total") == 1


def test_a_download_that_died_is_served_once_it_is_resumed(start, ranker, flags):
    weights = publish(ranker / "2", 2) / "model.safetensors"
    whole = weights.read_bytes()
    os.truncate(weights, len(whole) // 2)
    os.truncate(weights, len(whole))
    server = start(*flags)
    assert "is only partly written" in server.log()
    await_version(server, 1)
    with weights.open("r+b") as file:
        file.write(whole)
    await_version(server, 2)


def call_rank(server):
    line = {
        "name": "request",
        "shape": [1, 1],
        "datatype": "BYTES",
        "data": [json.dumps(request_of(1))],
    }
    return server.fetch("/v2/models/rank/infer", json.dumps({"inputs": [line]}))


@pytest.mark.parametrize("canary", ["loads", "is broken"])
def test_several_models_have_no_default_before_or_after_a_restart(start, ranker, flags, canary):
    def check_has_no_default(server):
        server.await_log("there is no default model")
        status, body = call_rank(server)
        assert status == 400 and b"(canary, ranker)" in body and b"--model-name" in body
        assert server.fetch("/v2/health/ready")[0] == 200
        client = server.client("grpc")
        assert version_of(client.infer("ranker", tensors_of([request_of(1)]))) == "1"
        assert client.call("forget", {"user": 1})["ok"]

    first = start(*flags)
    assert call_rank(first)[0] == 200
    folder = ranker.with_name("canary")
    folder.mkdir()
    if canary == "loads":
        publish(folder / "1", 2)
    else:
        (folder / "1").mkdir()
    check_has_no_default(first)
    assert first.stop() == 0

    second = start(*flags)
    check_has_no_default(second)
    shutil.rmtree(folder / "1")
    assert second.stop() == 0
    assert call_rank(start(*flags))[0] == 200


def test_no_model_becomes_the_default_while_another_is_replaced(start, ranker, flags):
    (canary := ranker.with_name("canary")).mkdir()
    publish(canary / "1", 2)
    server = start(*flags)
    shutil.rmtree(ranker)
    publish(canary / "2")
    server.await_log("serving version 2 of canary")
    assert call_rank(server)[0] == 400


def test_a_named_default_has_no_stand_in(start, ranker, flags):
    ranker.with_name("canary").mkdir()
    publish(ranker.with_name("canary") / "1", 2)
    (ranker / "1" / "config.json").write_text("{")
    server = start(*flags, "--model-name=ranker")
    assert (call_rank(server)[0], server.fetch("/v2/health/ready")[0]) == (503, 400)
    publish(ranker / "2")
    eventually("had a default", lambda: call_rank(server)[0] == 200)
    assert server.metric("serve_answered_total", model="ranker") == 1


@pytest.mark.parametrize("changed", ["layers.0.uvqk.weight", "embeddings.user.weight"])
def test_model_version_does_not_hide_replaced_weights(start, tmp_path, changed):
    folder = shutil.copytree(MODELS / "context", tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["embeddings.user.ids"]
    # A context table of over 1 MiB is a large one, for which model_version stands.
    weights["embeddings.user.weight"] = np.resize(weights["embeddings.user.weight"], (6000, 48))
    save_file(weights, folder / "model.safetensors")
    server = start("--model-dir", folder, "--model-version=v1")
    request = request_of(1) | {"context": [1, 2], "actions": [0] * 256}
    client = server.client("http")
    client.call("rank", request)
    assert client.call("rank", request)["tokens"]["gpu"] > 0

    for loads in (2, 3):
        weights[changed] *= -2
        save_file(weights, folder / "new")
        (folder / "new").rename(folder / "model.safetensors")
        server.await_log(rf"(?s)(serving version 1 of.*){{{loads}}}")
        answer = client.call("rank", request)
        assert answer["tokens"]["gpu"] == 0
        [expected] = reckv.Model(folder, device="cpu").forward_nokvcache([request])
        np.testing.assert_array_equal(np.float32(answer["logits"]), expected.logits)
