"""Runs `reckv serve` on loopback, and calls it with Triton's stock clients."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

HOST = "127.0.0.1"
MODELS = Path(__file__).parent.parent / "data" / "models"
ITEMS_ONLY = ["--model-dir", MODELS / "items-only"]
PROGRAM = os.environ.get("RECKV_PROGRAM", Path(sys.executable).with_name("reckv"))
SMALL = ["--device=cpu", "--gpu-cache-gb=0.01", "--cpu-cache-gb=0.02", "--restore=load"]


def eventually(what, holds):
    deadline = time.monotonic() + 60
    while not (found := holds()):
        assert time.monotonic() < deadline, f"never {what}"
        time.sleep(0.02)
    return found


def connect(server, protocol="http"):
    return socket.create_connection((HOST, server.ports[protocol]), timeout=30)


class Program:
    def __init__(self, log_path, command):
        self._log = log_path
        with log_path.open("w") as log:
            words = [str(word) for word in command]
            self.process = subprocess.Popen(words, cwd=log_path.parent, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text(errors="replace")

    def await_log(self, pattern):
        def said_or_ended():
            return re.search(pattern, self.log()) or self.process.poll() is not None

        eventually(f"logged {pattern}", said_or_ended)
        assert (found := re.search(pattern, self.log())), self.log()
        return found

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


class Server(Program):
    def __init__(self, log_path, *flags):
        ports = ["--http-port=0", "--grpc-port=0", "--drain-s=0"]
        super().__init__(log_path, [PROGRAM, "serve", *ports, *SMALL, *flags])
        found = self.await_log(rf"serving on {HOST}:(\d+), and gRPC on port (\d+)")
        self.ports = dict(zip(("http", "grpc"), map(int, found.groups()), strict=True))

    def client(self, protocol, **settings):
        return Client(protocol, f"{HOST}:{self.ports[protocol]}", **settings)

    def fetch(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection(HOST, self.ports["http"], timeout=60)
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()

    def versions(self, model):
        return list(map(int, json.loads(self.fetch(f"/v2/models/{model}")[1]).get("versions", [])))

    def index(self, protocol="http"):
        """Gives the state and the reason of each name and version."""
        stock = self.client(protocol).stock
        if protocol == "http":
            rows = stock.get_model_repository_index()
        else:
            rows = stock.get_model_repository_index(as_json=True)["models"]
        return {(r["name"], r.get("version", "")): (r["state"], r.get("reason", "")) for r in rows}

    def metric(self, name, **labels):
        """The sum of the samples that have those labels."""
        families = text_string_to_metric_families(self.fetch("/metrics")[1].decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"reckv_{name}" and labels.items() <= sample.labels.items()
        )


class Client:
    def __init__(self, protocol, address, **settings):
        self.module = getattr(tritonclient, protocol)
        self.stock = self.module.InferenceServerClient(address, **settings)

    def inputs(self, tensors):
        inputs = []
        for name, values in tensors.items():
            array = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
            datatype = tritonclient.utils.np_to_triton_dtype(array.dtype)
            inputs.append(self.module.InferInput(name, array.shape, datatype))
            inputs[-1].set_data_from_numpy(array)
        return inputs

    def infer(self, model, tensors, outputs=(), **settings):
        wanted = [self.module.InferRequestedOutput(name) for name in outputs]
        return self.stock.infer(model, self.inputs(tensors), outputs=wanted or None, **settings)

    def call(self, model, *lines):
        """For rank, prefetch and forget. Gives a list only for several lines."""
        result = self.infer(model, {"request": lines_of(*lines)})
        answers = [json.loads(text) for text in result.as_numpy("answer")[:, 0]]
        return answers if len(lines) > 1 else answers[0]


def lines_of(*requests):
    return np.array([[json.dumps(request).encode()] for request in requests], object)


def version_of(result):
    response = result.get_response()
    return response["model_version"] if isinstance(response, dict) else response.model_version


def tensors_of(requests, dummy_actions=False):
    """As NVIDIA's client lays them out."""
    features = [
        [[id] for id in ids] for ids in zip(*(r.get("context", []) for r in requests), strict=True)
    ]
    features.append([r["items"] + r.get("candidates", []) for r in requests])
    if "actions" in requests[0]:
        features.append(
            [r["actions"] + [0] * len(r.get("candidates", [])) * dummy_actions for r in requests]
        )
    return {
        "USER_IDS": [r["user"] for r in requests],
        "TOKEN_LENGTHS": [len(ids) for feature in features for ids in feature],
        "TOKENS": [id for feature in features for ids in feature for id in ids],
        "NUM_CANDIDATES": [len(r.get("candidates", [])) for r in requests],
    }


def request_of(user, events=256):
    """For the model items-only."""
    items = [user % 17, user // 17 % 17, *((user + i) % 17 for i in range(events - 2))]
    return {"user": user, "items": items, "candidates": [1, 2, 3, 4]}


def publish(folder, variant=0, model="items-only", scales=None):
    """Puts a model in place by renaming. Each variant has other K and V. `scales` has factors for
    further tensors."""
    hidden = shutil.copytree(MODELS / model, folder.with_name(".new"))
    weights = load_file(hidden / "model.safetensors")
    weights["layers.0.uvqk.weight"] *= 1 + variant / 4
    for name, factor in (scales or {}).items():
        weights[name] *= factor
    save_file(weights, hidden / "model.safetensors")
    return hidden.rename(folder)


def set_policy(model, policy):
    (model / "config.pbtxt").write_text(f"version_policy {{ {policy} }}")


def await_version(server, version):
    path = f"/v2/models/ranker/versions/{version}/ready"
    eventually(f"served {version}", lambda: server.fetch(path)[0] == 200)


def await_versions(server, *versions):
    eventually(f"served {versions}", lambda: server.versions("ranker") == list(versions))
