"""Releases, rollbacks, pins, prefetches, disconnects and forgetting, all at once.

RECKV_SOAK_SECONDS=600 is the long run, and RECKV_SOAK_SEED chooses other calls and changes.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import socket
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tritonclient.utils import InferenceServerException

import reckv
from served import (
    HOST,
    await_versions,
    eventually,
    lines_of,
    publish,
    request_of,
    set_policy,
    tensors_of,
    version_of,
)

SEED = os.environ.get("RECKV_SOAK_SEED", "1")
USERS = [request_of(user, 150 + 7 * user) for user in range(60)]
KINDS = 4


def publish_version(folder, version):
    """Every other release changes only the head, and weights come back under new numbers."""
    kind = version % KINDS
    return publish(folder, kind // 2, scales={"head.0.weight": 1 + kind % 2})


class Operator:
    """Changes the repository, and waits until the server has followed."""

    def __init__(self, server, ranker):
        self.server, self.ranker = server, ranker
        self.versions = [1]
        self.numbers = itertools.count(2)
        self.epoch = 0  # It is odd during a rollback.

    @contextlib.contextmanager
    def rollback(self):
        self.epoch += 1
        yield
        await_versions(self.server, self.versions[-2])
        self.epoch += 1

    def release(self):
        self.versions.append(version := next(self.numbers))
        publish_version(self.ranker / str(version), version)
        set_policy(self.ranker, "latest { num_versions: 1 }")
        await_versions(self.server, version)
        while len(self.versions) > 2:
            shutil.rmtree(self.ranker / str(self.versions.pop(0)))

    def pin(self):
        with self.rollback():
            set_policy(self.ranker, f"specific {{ versions: {self.versions[-2]} }}")

    def remove(self):
        with self.rollback():
            shutil.rmtree(self.ranker / str(self.versions[-1]))
        self.versions.pop()

    def canary(self):
        set_policy(self.ranker, "all {}")
        await_versions(self.server, *self.versions)
        self.release()

    def await_one_version(self):
        def loaded():
            states = [
                state for (name, _), (state, _) in self.server.index().items() if name == "ranker"
            ]
            return len(states) - states.count("UNAVAILABLE")

        eventually("unloaded", lambda: loaded() == 1)


def rank(server, protocol, own, operator, expected, stop):
    """No other thread calls for the users in `own` without naming a version."""
    client, choose = server.client(protocol), random.Random(SEED + protocol)
    last, seen = {}, Counter()
    while not stop.wait(0.002):
        chosen = choose.sample(own, choose.randint(1, 3))
        requests = [USERS[user] for user in chosen]
        named = str(choose.choice(operator.versions[:])) if choose.random() < 0.1 else ""
        epoch = operator.epoch
        try:
            if named or choose.random() < 0.5:
                result = client.infer("ranker", tensors_of(requests), model_version=named)
                logits = result.as_numpy("OUTPUT")
            else:
                result = client.infer("rank", {"request": lines_of(requests)})
                answers = json.loads(result.as_numpy("answer")[0, 0])
                logits = np.float32([row for answer in answers for row in answer["logits"]])
        except InferenceServerException as error:
            assert named and "is not served" in str(error)
            continue
        seen[version := int(version_of(result))] += 1
        assert named in ("", str(version))
        np.testing.assert_array_equal(
            logits, np.concatenate([expected[version % KINDS][user] for user in chosen])
        )
        for user in [] if named else chosen:
            earlier_epoch, earlier_version = last.get(user, (0, 0))
            rolled_back = earlier_epoch != operator.epoch or earlier_epoch % 2
            assert version >= earlier_version or rolled_back, f"user {user} moved back"
            last[user] = epoch, version
    return seen


def forget(server, stop):
    """Each pair of users is forgotten while work for them is queued, and never calls again."""
    client, choose = server.client("grpc"), random.Random(SEED)
    known, forgotten = deque(), deque()
    for first in itertools.count(1000, 2):
        if stop.wait(0.02):
            return first
        known.append([request_of(first), request_of(first + 1)])
        client.infer("ranker", tensors_of(known[-1]))
        client.call("forget", {"user": choose.randrange(len(USERS))})
        if len(known) < 10:
            continue
        requests = known.popleft()
        client.infer("ranker", tensors_of(requests))
        client.call("prefetch", requests[0] | {"items": requests[0]["items"] * 3})
        forgotten.append({"users": [request["user"] for request in requests]})
        assert client.call("forget", forgotten[-1])["ok"]
        if len(forgotten) > 10:
            assert client.call("forget", forgotten.popleft())["erased_blocks"] == 0


def disturb(server, stop):
    """Announces requests, and hangs up on others."""
    client, choose = server.client("http"), random.Random(SEED)
    strangers = [request | {"user": -1 - request["user"]} for request in USERS[:20]]
    body, json_bytes = client.stock.generate_request_body(client.inputs(tensors_of(strangers)))
    head = f"POST /v2/models/ranker/infer HTTP/1.1\r\nContent-Length: {len(body)}\r\n"
    whole = f"{head}Inference-Header-Content-Length: {json_bytes}\r\n\r\n".encode() + body
    while not stop.wait(0.05):
        client.infer("ranker", tensors_of(choose.sample(USERS, 4)), parameters={"prefetch": True})
        with socket.create_connection((HOST, server.ports["http"])) as connection:
            connection.sendall(whole[: choose.choice([50, 500, len(whole)])])


def usage(server):
    """Gives MiB, descriptors and threads."""
    process = Path(f"/proc/{server.process.pid}")
    resident_mib = int((process / "statm").read_text().split()[1]) / 256
    return resident_mib, *(len(list((process / part).iterdir())) for part in ("fd", "task"))


def test_soak(start, ranker, flags, tmp_path):
    print(f"RECKV_SOAK_SEED={SEED}")
    expected = []
    for kind in range(KINDS):
        model = reckv.Model(publish_version(tmp_path / f"kind{kind}", kind), device="cpu")
        expected.append([answer.logits for answer in model.forward_nokvcache(USERS)])
    shutil.rmtree(ranker / "1")
    publish_version(ranker / "1", 1)
    sizes = ["--gpu-cache-gb=0.002", "--cpu-cache-gb=0.002", "--ssd-cache-gb=0.02"]
    server = start(*flags, *sizes, "--restore=auto", "--rollout-s=1.5")
    operator, stop, samples = Operator(server, ranker), threading.Event(), []
    changes = [operator.pin, operator.remove, operator.canary]
    choose = random.Random(SEED)
    end = time.monotonic() + float(os.environ.get("RECKV_SOAK_SECONDS", "0"))
    with ThreadPoolExecutor(4) as pool:
        tasks = [
            pool.submit(rank, server, "http", range(30), operator, expected, stop),
            pool.submit(rank, server, "grpc", range(30, 60), operator, expected, stop),
            pool.submit(forget, server, stop),
            pool.submit(disturb, server, stop),
        ]
        try:
            while (not samples or time.monotonic() < end) and not any(t.done() for t in tasks):
                for change in choose.sample(changes, len(changes)):
                    operator.release()
                    change()
                    operator.await_one_version()
                    # A version leaves the index just before its threads end.
                    samples.append(np.min([time.sleep(0.05) or usage(server) for _ in range(4)], 0))
        finally:
            stop.set()
        results = [task.result() for task in tasks]
    early, late = (np.median(part, axis=0) for part in np.array_split(samples, 3)[1:])
    print(
        f"{sum(results[0].values(), sum(results[1].values()))} calls to {len(results[0])} versions"
    )
    print(f"(MiB, files, threads) {early} and then {late}")
    assert all(len(seen) > 3 for seen in results[:2])
    assert (late <= early + [16, 8, 8]).all()
    assert server.metric("serve_failed_total") == server.metric("serve_shed_total") == 0
