"""Releases to a fleet and calls it, as docs/release.md and docs/serve.md describe."""

import json
import time
from collections.abc import Mapping
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleet import HTTP_PORT, REPLICAS, Fleet, FleetError

Ids = NDArray[np.int64]
MODEL = "ranker"


class Visit(NamedTuple):
    user: int
    time: int
    items: Ids
    timestamps: Ids
    candidates: Ids


class Answer(NamedTuple):
    version: int
    scores: list[float]
    tokens: int
    reused: int
    ms: float


def release(fleet: Fleet, folder: Path) -> None:
    """The folder's name is its version. The first release starts the fleet."""
    (fleet.models / MODEL).mkdir(exist_ok=True)
    (fleet.models / MODEL / folder.name).symlink_to(folder)
    if not fleet.processes:
        fleet.start_replicas(*range(REPLICAS))
        fleet.start_proxy()


def await_version(fleet: Fleet, version: int) -> None:
    def is_ready(replica: int) -> bool:
        with closing(HTTPConnection(fleet.address(replica), HTTP_PORT, timeout=60)) as connection:
            connection.request("GET", f"/v2/models/{MODEL}/versions/{version}/ready")
            return connection.getresponse().status == 200

    deadline = time.monotonic() + 120
    for replica in range(REPLICAS):
        while not is_ready(replica):
            if time.monotonic() > deadline:
                last_line = fleet.log(f"replica-{replica}").splitlines()[-1]
                raise FleetError(f"replica {replica} did not load version {version}: {last_line}")
            time.sleep(0.05)


def _infer(proxy: HTTPConnection, visit: Visit, extra: Mapping[str, object]) -> tuple[Any, float]:
    tensors = {
        "USER_IDS": np.array([visit.user]),
        "NUM_CANDIDATES": np.array([len(visit.candidates)]),
        "TOKEN_LENGTHS": np.array([len(visit.items) + len(visit.candidates)]),
        "TOKENS": np.concatenate([visit.items, visit.candidates]),
        "TIMESTAMPS": visit.timestamps,
        "TIME": np.array([visit.time]),
    }
    inputs = [
        {"name": name, "datatype": "INT64", "shape": ids.shape}
        | {"parameters": {"binary_data_size": ids.nbytes}}
        for name, ids in tensors.items()
    ]
    head = json.dumps({"inputs": inputs, **extra}).encode()
    body = head + b"".join(ids.tobytes() for ids in tensors.values())
    headers = {"Inference-Header-Content-Length": str(len(head)), "X-User-Id": str(visit.user)}

    start = time.perf_counter()
    proxy.request("POST", f"/v2/models/{MODEL}/infer", body, headers)
    response = proxy.getresponse()
    reply = response.read()
    ms = 1000 * (time.perf_counter() - start)
    if response.status != 200:
        raise FleetError(f"a call for user {visit.user} got {response.status}: {reply.decode()}")
    return json.loads(reply), ms


def prefetch(proxy: HTTPConnection, visit: Visit) -> None:
    _infer(proxy, visit, {"parameters": {"prefetch": True}})


def rank(proxy: HTTPConnection, visit: Visit) -> Answer:
    reply, ms = _infer(proxy, visit, {"outputs": [{"name": "OUTPUT"}, {"name": "TOKEN_COUNTS"}]})
    outputs = {output["name"]: output["data"] for output in reply["outputs"]}
    *by_tier, computed = outputs["TOKEN_COUNTS"]
    reused = sum(by_tier)
    return Answer(int(reply["model_version"]), outputs["OUTPUT"], reused + computed, reused, ms)
