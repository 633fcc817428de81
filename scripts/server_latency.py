#!/usr/bin/env python3
"""What `reckv serve` adds to a gpu hit of 1,000 events on loopback, over calling the library.

It takes turns between the three ways, with messages that are built beforehand. Run it in the
environment that scripts/test_packages.sh leaves. Usage: server_latency.py [RECKV_PROGRAM]
"""

import re
import socket
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import grpc
import numpy as np
from tritonclient import http
from tritonclient.grpc import service_pb2

import reckv

MODEL = Path(__file__).resolve().parent.parent / "tests/data/models/items-only"
HOST, EVENTS, CANDIDATES, ROUNDS = "127.0.0.1", 1000, 16, 3000
IDS = np.arange(EVENTS + CANDIDATES) % 17
TENSORS = {
    "USER_IDS": np.array([7]),
    "TOKEN_LENGTHS": np.array([len(IDS)]),
    "TOKENS": IDS,
    "NUM_CANDIDATES": np.array([CANDIDATES]),
}


def over_http(port: int) -> Callable[[], object]:
    inputs = [http.InferInput(name, ids.shape, "INT64") for name, ids in TENSORS.items()]
    for tensor, ids in zip(inputs, TENSORS.values(), strict=True):
        tensor.set_data_from_numpy(ids)
    body, json_bytes = http.InferenceServerClient.generate_request_body(inputs)
    head = f"POST /v2/models/hstu_model/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
    message = f"{head}Inference-Header-Content-Length: {json_bytes}\r\n\r\n".encode() + body
    connection = socket.create_connection((HOST, port))

    def call() -> None:
        connection.sendall(message)
        response = connection.recv(1 << 16)  # It is written at once, and is small.
        if not response.startswith(b"HTTP/1.1 200"):
            sys.exit(response.decode(errors="replace"))

    return call


def over_grpc(port: int) -> Callable[[], object]:
    request = service_pb2.ModelInferRequest(model_name="hstu_model")
    for name, ids in TENSORS.items():
        request.inputs.add(name=name, datatype="INT64", shape=ids.shape)
        request.raw_input_contents.append(ids.tobytes())
    message = request.SerializeToString()
    channel = grpc.insecure_channel(f"{HOST}:{port}", [("grpc.enable_http_proxy", 0)])
    infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    return lambda: infer(message)


def main() -> None:
    program = sys.argv[1] if len(sys.argv) > 1 else Path(sys.executable).with_name("reckv")
    flags = [
        f"--model-dir={MODEL}",
        "--device=cpu",
        "--threads=1",
        "--http-port=0",
        "--grpc-port=0",
        "--config=",  # The environment's config file may be a service's.
    ]
    with subprocess.Popen([program, "serve", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (
                re.search(r":(\d+), and gRPC on port (\d+)", line) for line in server.stderr or ()
            )
            http_port, grpc_port = map(int, next(filter(None, lines)).groups())
            model = reckv.Model(MODEL, device="cpu", threads=1)
            cache = reckv.KvCache(model)
            batch = [reckv.Request(user=7, items=IDS[:EVENTS], candidates=IDS[EVENTS:])]
            ways = {
                "the library": lambda: model.forward_with_kvcache(batch, cache),
                "HTTP": over_http(http_port),
                "gRPC": over_grpc(grpc_port),
            }
            taken: dict[str, list[float]] = {way: [] for way in ways}
            for _ in range(ROUNDS // 100):
                for way, call in ways.items():
                    taken[way] += timeit.repeat(call, number=1, repeat=100)
        finally:
            server.terminate()
    ms = {way: 1e3 * statistics.median(values) for way, values in taken.items()}
    for way, median in ms.items():
        print(f"{way}: {median:.3f} ms, which adds {median - ms['the library']:.3f}")


if __name__ == "__main__":
    main()
