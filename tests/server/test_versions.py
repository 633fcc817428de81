"""Which versions are served, and what the server says of the rest."""

import json
import os
import shutil
import subprocess

import grpc
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

import reckv
from served import (
    HOST,
    MODELS,
    PROGRAM,
    await_versions,
    eventually,
    publish,
    request_of,
    set_policy,
    tensors_of,
    version_of,
)

# The spellings that Triton's own configs use.
OTHER_FIELDS = """
name: "ranker" backend: 'python';  # A comment with version_policy { in it.
max_batch_size: 0,
input [
  { name: "version_policy" data_type: TYPE_INT64 dims: [ -1 ] reshape: { shape: [ ] } },
  { name: "b" "c}" data_type: TYPE_STRING, dims: 1, optional: true }
]
output: [ < name: "OUTPUT" dims: [ -1, 2 ] > ]
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] } ]
dynamic_batching { }
parameters: { key: "a" value: { string_value: "\\"é\\"" } }
parameters [ { key: "b" value { string_value: "" } } ]
sequence_batching { control_input [ { control [ { fp32_false_true: [ 0, 1.5e-3f ] } ] } ] }
ensemble_scheduling { step [ { model_name: "a" model_version: -1 } ] }
of_a_later_triton { min_version: 2 } another: true
"""
POLICIES = {
    "": [10],
    OTHER_FIELDS: [10],
    OTHER_FIELDS + "version_policy: { latest: { num_versions: 2 } }": [2, 10],
    "version_policy { specific { versions: [2, 1, 7] } }" + OTHER_FIELDS: [1, 2],
    "version_policy { specific { versions: 1 versions: 10 } };": [1, 10],
    "\ufeffversion_policy: <\r\n all: {} >\r\n": [1, 2, 10],
}
MISTAKES = {
    "name: 'x'\nversion_polcy { all {} }": "line 2: .* did you mean version_policy",
    "policy { specific { versions: 1 } }": '"policy"; did you mean version_policy',
    "Version: 1": "did you mean version_policy",
    "version_policy:\n  all: {}": "did you mean version_policy",
    "\n\nversion_policy { specfic { versions: [1] } }": "line 3: .*specfic",
    "version_policy { specific { version: [1] } }": 'no field named "version"',
    "version_policy { specific { versions: [-1] } }": "Expected integer",
    "version_policy { all {} latest { num_versions: 1 } }": "oneof",
    "version_policy { all {} } version_policy { all {} }": "multiple times",
    "version_policy { latest {} }": "chooses no version",
    "version_policy { specific { versions: [] } }": "chooses no version",
    "version_policy {}": "chooses no version",
    "version_policy { all {}": "ends inside version_policy",
    "dynamic_batching {\nversion_policy { all {} } }": "inside dynamic_batching",
    "name: 'x\nversion_policy { all {} }": "line 1: String literals",
    "name: 'x' // version_policy { all {} }": "start a comment with #",
    "name: 'x' 'version_policy': { }": "a colon follows",
    '{"version_policy": {"all": {}}}': "text format",
}


def test_policies_are_read_as_triton_writes_them(start, tmp_path):
    for i, text in enumerate(POLICIES | MISTAKES):
        (folder := tmp_path / "models" / f"m{i}").mkdir(parents=True)
        for version in "1", "2", "10":
            (folder / version).symlink_to(MODELS / "format-2")
        (folder / "config.pbtxt").write_text(text)
    server = start("--model-repository", tmp_path / "models")
    assert [server.versions(f"m{i}") for i in range(len(POLICIES))] == list(POLICIES.values())
    index = server.index()
    assert "has no folder" in index["m3", "7"][1]
    for i, message in enumerate(MISTAKES.values(), len(POLICIES)):
        assert server.versions(f"m{i}") == [] and index[f"m{i}", ""][0] == "UNAVAILABLE"
        server.await_log(f"m{i}/config.pbtxt: .*{message}")


def test_each_version_answers_and_is_counted_as_itself(start, ranker, flags, protocol):
    publish(ranker / "2", 2)
    publish(ranker / "3", model="context")
    set_policy(ranker, "specific { versions: [1, 2] }")
    server = start(*flags)
    client = server.client(protocol)
    for named, version in ("1", "1"), ("2", "2"), ("", "2"):
        result = client.infer("ranker", tensors_of([request_of(1)]), model_version=named)
        model = reckv.Model(ranker / version, device="cpu")
        assert version_of(result) == version
        np.testing.assert_array_equal(
            result.as_numpy("OUTPUT"), model.forward_nokvcache([request_of(1)])[0].logits
        )
    assert [server.metric("serve_answered_total", version=v) for v in "12"] == [1, 2]
    assert [client.stock.is_model_ready("ranker", v) for v in "123"] == [True, True, False]
    with pytest.raises(InferenceServerException, match="use 1, 2, or name none"):
        client.infer("ranker", tensors_of([request_of(1)]), model_version="3")

    set_policy(ranker, "all {}")
    await_versions(server, 1, 2, 3)
    as_json = {"as_json": True} if protocol == "grpc" else {}
    described = [client.stock.get_model_metadata("ranker", v, **as_json) for v in ("", "1")]
    assert [(one["versions"], int(one["outputs"][0]["shape"][1])) for one in described] == [
        (["1", "2", "3"], 3),
        (["1"], 1),
    ]


def test_a_bad_policy_changes_nothing(start, ranker, flags):
    publish(ranker / "2", 2)
    set_policy(ranker, "specific { versions: 1 }")
    server = start(*flags)
    set_policy(ranker, "specific { versions: 1")
    publish(ranker / "3", 3)
    eventually("held 3 back", lambda: ("ranker", "3") in server.index())
    assert "config.pbtxt" in server.index()["ranker", ""][1]
    assert server.versions("ranker") == [1]

    set_policy(ranker, "specific { versions: 9 }")
    server.await_log("not serving version 9 of ranker")
    assert server.versions("ranker") == [1] and server.fetch("/v2/health/ready")[0] == 200
    (ranker / "config.pbtxt").unlink()
    await_versions(server, 3)
    assert ("ranker", "") not in server.index()
    assert server.log().count("no version comes or goes") == 1


def test_a_lone_version_starts_whatever_its_policy_says(start, ranker, flags):
    set_policy(ranker, "newest")
    server = start(*flags)
    assert server.versions("ranker") == [1] and "config.pbtxt" in server.log()


def test_nothing_is_skipped_without_a_word(start, ranker, flags, tmp_path):
    other = tmp_path / "other"
    for path in ranker / "002", ranker / "v3", ranker / "0", other / "second/1":
        publish(path)
    for root in ranker.parent, other:
        publish(root / "twice/1")
    (other / "onnx/1").mkdir(parents=True)
    (other / "onnx/1/model.onnx").touch()
    (other / "second/config.pbtxt.txt").touch()
    (other / "flat").symlink_to(MODELS / "items-only")
    (other / "link").symlink_to("nowhere")
    (other / "README.md").touch()
    (other / "pipes/1").mkdir(parents=True)
    for name in "config.pbtxt", "1/config.json":
        os.mkfifo(other / "pipes" / name)
    server = start(*flags, "--model-repository", other, "--model-repository", f"{other}/")
    expected = {
        ("ranker", "002"): "leading zero",
        ("ranker", "v3"): "is no version",
        ("ranker", "0"): "version_policy chooses others",
        ("twice", ""): "two repositories",
        ("onnx", "1"): "model.onnx",
        ("second", ""): "config.pbtxt.txt is not read",
        ("flat", ""): "has no version",
        ("link", ""): "cannot list",
        ("pipes", ""): "config.pbtxt is a pipe",
        ("pipes", "1"): "config.json is a pipe",
    }
    publish(other / "second/2")  # So the server has looked again.
    server.await_log("serving version 2 of second")
    for protocol in "http", "grpc":
        index = server.index(protocol)
        assert not any(name == "README.md" for name, _ in index)
        for key, reason in expected.items():
            assert index[key][0] == "UNAVAILABLE" and reason in index[key][1]
            assert server.log().count(index[key][1]) == 1

    ready = {"ranker", "second", "rank", "prefetch", "forget"}
    status, body = server.fetch("/v2/repository/index", '{"ready": true}')
    assert status == 200 and {row["name"] for row in json.loads(body)} == ready
    with grpc.insecure_channel(f"{HOST}:{server.ports['grpc']}") as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        rows = stub.RepositoryIndex(service_pb2.RepositoryIndexRequest(ready=True)).models
    assert {row.name for row in rows} == ready
    assert b"v3" in server.fetch("/v2/repository/index", '{"ready": false}')[1]

    # What is served stays so, if a second repository gets its name or its own goes away.
    publish(other / "ranker/5")
    server.await_log("ranker: .* two repositories")
    assert server.versions("ranker") == [1]
    other.rename(tmp_path / "unmounted")
    server.await_log(f"cannot list {other}:")
    assert server.versions("second") == [2]


def test_the_index_is_readable_whatever_a_folder_is_called(start, ranker, flags, protocol):
    (ranker / b'"\xff'.decode(errors="surrogateescape")).mkdir()
    reasons = [reason for _, reason in start(*flags).index(protocol).values()]
    assert sum("is no version" in reason for reason in reasons) == 1


# Every weight is finite, but their products are not.
OVERFLOW = {"head.0.weight": 1e30, "head.1.weight": 1e30}


def test_a_version_whose_scores_are_not_finite_gets_no_traffic(start, tmp_path):
    ranker = tmp_path / "models" / "ranker"
    publish(ranker / "1", model="context")
    server = start("--model-repository", ranker.parent)
    publish(ranker / "2", model="context", scales=OVERFLOW)
    server.await_log("not serving version 2 of ranker: it failed the probe: a score is")
    assert server.versions("ranker") == [1] and "probe" in server.index()["ranker", "2"][1]
    assert server.metric("serve_load_failures_total") == 1
    for name in "blocks", "tokens_total", "requests_total", "serve_batch_size_count":
        assert server.metric(name) == 0

    command = [PROGRAM, "serve", "--http-port=0", "--grpc-port=0", "--model-dir", ranker / "2"]
    done = subprocess.run([*command, "--no-cache"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "failed the probe" in done.stderr


@pytest.mark.parametrize(
    "options",
    [
        ["--offload-codec=inputs", "--cpu-math=int16"],
        ["--offload-codec=inputs_int4", "--audit-share=1"],
        ["--offload-codec=int8", "--page-size=1", "--max-history-len=2"],
        ["--page-size=256", "--default-top-k=1"],
    ],
)
def test_sound_models_pass_the_probe(start, tmp_path, options):
    for model in MODELS.iterdir():
        shutil.copytree(model, tmp_path / "models" / model.name / "1")
    short = shutil.copytree(MODELS / "items-only", tmp_path / "models/short/1") / "config.json"
    short.write_text(json.dumps(json.loads(short.read_text()) | {"max_seq_len": 1}))
    server = start("--model-repository", tmp_path / "models", *options)
    assert {state for state, _ in server.index().values()} == {"READY"}


def with_huge_rows(folder, table, rows, size=None):
    """Publishes a model in which those rows overflow. `size` first gives the table so many."""
    weights = load_file(publish(folder, model="context") / "model.safetensors")
    if size:
        weights.pop(f"{table}.ids", None)
        weights[f"{table}.weight"] = np.resize(weights[f"{table}.weight"], (size, 48))
    weights[f"{table}.weight"][rows] = 3e38
    save_file(weights, folder / "model.safetensors")
    return folder


def test_the_probe_finds_what_only_long_histories_or_some_users_meet(start, ranker, tmp_path):
    with_huge_rows(ranker / "2", "positions", -1)
    for version in range(3, 7):
        with_huge_rows(ranker / str(version), "embeddings.region", slice(version, None, 4), 1000)
    index = start("--model-repository", ranker.parent).index()
    assert all("failed the probe" in index["ranker", str(version)][1] for version in range(2, 7))


def test_scores_that_are_not_finite_are_counted_in_service(start, tmp_path):
    folder = with_huge_rows(tmp_path / "model", "embeddings.region", 0, 1000)
    server = start("--model-dir", folder)
    request = request_of(1) | {"context": [1, 0], "actions": [0] * 256}
    assert server.client("http").call("rank", request)["logits"][0][0] is None
    assert server.metric("serve_non_finite_total", model="hstu_model", version="1") == 1
