#!/usr/bin/env python3
"""The latency of `reckv serve` through a release in which every weight has changed.

Regular users call over HTTP at random times, at 1.5 times the rate of uncached passes. A new
version is then renamed into the repository, and the calls go on. Run it in the environment that
scripts/test_packages.sh leaves. Further flags go to the server.
"""

import argparse
import contextlib
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file
from tritonclient import http

HOST, ITEMS, EVENTS, CANDIDATES, HEAD_DIM = "127.0.0.1", 10_000, 2048, 64, 64
LOAD = 1.5
CALLS_PER_USER = 6


class Call(NamedTuple):
    due: float
    seconds: float
    version: int  # 0 if the call failed or was shed.


def write_model(folder: Path, width: int, layers: int, seed: int) -> None:
    noise = np.random.default_rng(seed)

    def matrix(rows: int, deviation: float = width**-0.5) -> np.ndarray:
        return (deviation * noise.standard_normal((rows, width), np.float32)).astype(np.float16)

    weights = {"embeddings.item.weight": matrix(ITEMS, 1), "head.0.weight": matrix(1)}
    for layer in range(layers):
        weights[f"layers.{layer}.uvqk.weight"] = matrix(4 * width)
        weights[f"layers.{layer}.uvqk.bias"] = np.full(4 * width, 0.1, np.float16)
        weights[f"layers.{layer}.output_norm.weight"] = np.ones(width, np.float16)
        weights[f"layers.{layer}.output_norm.bias"] = np.zeros(width, np.float16)
        weights[f"layers.{layer}.proj.weight"] = matrix(width)
    config = {
        "format": "reckv-hstu-1",
        "dtype": "bf16",
        "hidden_size": width,
        "num_layers": layers,
        "num_heads": width // HEAD_DIM,
        "head_dim": HEAD_DIM,
        "layernorm_epsilon": 1e-5,
        "residual": True,
        "scaling_seqlen": EVENTS,
        "max_seq_len": EVENTS,
        "head_sizes": [1],
        "head_activation": "relu",
        "item_table": "item",
        "action_table": None,
    }
    folder.mkdir(parents=True)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def message_of(user: int) -> bytes:
    tensors = {
        "USER_IDS": np.array([user]),
        "TOKEN_LENGTHS": np.array([EVENTS + CANDIDATES]),
        "TOKENS": np.random.default_rng(user).integers(ITEMS, size=EVENTS + CANDIDATES),
        "NUM_CANDIDATES": np.array([CANDIDATES]),
    }
    inputs = [
        http.InferInput(name, ids.shape, "INT64").set_data_from_numpy(ids)
        for name, ids in tensors.items()
    ]
    body, json_bytes = http.InferenceServerClient.generate_request_body(inputs)
    head = f"POST /v2/models/ranker/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Inference-Header-Content-Length: {json_bytes}\r\n\r\n".encode() + body


@contextlib.contextmanager
def serving(program: Path, *flags: str) -> Iterator[int]:
    """Gives the HTTP port."""
    # The environment's config file may be a service's.
    command = [program, "serve", "--device=cpu", "--http-port=0", "--grpc-port=0", "--config="]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            line = ""
            for line in server.stderr or ():
                if found := re.search(r":(\d+), and gRPC on port", line):
                    yield int(found[1])
                    return
            sys.exit(line)
        finally:
            server.terminate()


class Caller(threading.local):
    """Each thread has its own connection."""

    def __init__(self, port: int) -> None:
        self.connection = socket.create_connection((HOST, port))

    def call(self, message: bytes, due: float) -> Call:
        self.connection.sendall(message)
        response = self.connection.recv(1 << 16)  # It is written at once, and is small.
        version = re.search(rb'"model_version":"(\d+)"', response)
        return Call(due, time.monotonic() - due, int(version[1]) if version else 0)


def send_load(caller: Caller, messages: list[bytes], rate: float, count: int) -> list[Call]:
    """A call's latency counts from when it was due."""
    due, calls = time.monotonic(), []
    with ThreadPoolExecutor(256) as pool:
        for _ in range(count):
            due += random.expovariate(rate)
            time.sleep(max(0, due - time.monotonic()))
            calls.append(pool.submit(caller.call, random.choice(messages), due))
    return [call.result() for call in calls]


def measure(given: argparse.Namespace, flags: list[str], root: Path) -> None:
    write_model(root / "ranker/1", given.width, given.layers, 1)
    write_model(root / "ranker/.2", given.width, given.layers, 2)
    messages = [message_of(user) for user in range(given.users)]
    flags = [f"--model-repository={root}", *flags]
    with serving(given.program, *flags, "--no-cache") as port:
        caller = Caller(port)
        one_pass = statistics.median(
            caller.call(messages[0], time.monotonic()).seconds for _ in range(9)
        )
    print(f"an uncached pass takes {1e3 * one_pass:.1f} ms")

    def report(phase: str, calls: list[Call]) -> None:
        p50, p99, most = np.percentile([call.seconds / one_pass for call in calls], [50, 99, 100])
        lost = sum(call.version == 0 for call in calls)
        print(f"{phase}: {len(calls)} calls, {lost} shed or failed; in uncached passes, ", end="")
        print(f"p50 {p50:.2f}, p99 {p99:.2f}, most {most:.2f}")

    user_gib = EVENTS * given.layers * 2 * given.width * 2 / 2**30
    sizes = [f"--gpu-cache-gb={2.2 * given.users * user_gib}", "--cpu-cache-gb=0"]
    with serving(given.program, *sizes, *flags) as port:
        caller = Caller(port)
        for message in messages:
            caller.call(message, 0)
        report("before", send_load(caller, messages, LOAD / one_pass, 2 * given.users))
        (root / "ranker/.2").rename(root / "ranker/2")
        count = CALLS_PER_USER * given.users + round(2 * LOAD / one_pass)  # It is found in 1 s.
        calls = send_load(caller, messages, LOAD / one_pass, count)
    first = next((i for i, call in enumerate(calls) if call.version == 2), len(calls))
    report("until the new version's first answer", calls[:first])
    report("through the release", calls)
    moved = statistics.mean(call.version == 2 for call in calls[-given.users :])
    print(f"the new version answered {moved:.0%} of the last {given.users} calls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", type=Path, default=Path(sys.executable).with_name("reckv"))
    parser.add_argument("--width", type=int, default=256, help="the model's hidden size")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--users", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1, help="of the calls' times and users")
    given, flags = parser.parse_known_args()
    random.seed(given.seed)
    with tempfile.TemporaryDirectory() as root:
        measure(given, flags, Path(root))


if __name__ == "__main__":
    main()
