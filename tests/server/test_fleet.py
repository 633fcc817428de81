"""The files of deploy/, with real replicas behind the real HAProxy, and the real Prometheus."""

import collections
import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tritonclient.utils import InferenceServerException

from fleet import DEPLOY, PROMETHEUS_PORT, Fleet
from served import (
    PROGRAM,
    SMALL,
    Client,
    eventually,
    publish,
    request_of,
    tensors_of,
    version_of,
)
from stores import BLOCKS, Store, on_disk, run

NETWORK = f"127.0.{100 + os.getpid() % 100}"
PROXY = f"{NETWORK}.1"


def get(host, port, path):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def await_proxy(replicas):
    def in_use():
        return re.findall(r"^haproxy_backend_active_servers.* (\d+)", get(PROXY, 8404, "/"), re.M)

    eventually(f"used {replicas} replicas", lambda: in_use() == [str(replicas)] * 2)


def client_of(protocol, host=PROXY):
    return Client(protocol, f"{host}:{8000 if protocol == 'http' else 8001}")


def call(client, user, events=256):
    tensors = tensors_of([request_of(user, events)])
    return client.infer("ranker", tensors, ["TOKEN_COUNTS"], headers={"x-user-id": str(user)})


def misses(client, user, events=256):
    return call(client, user, events).as_numpy("TOKEN_COUNTS")[0, 4] == events


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path, Path(PROGRAM), NETWORK, [*SMALL, "--ssd-cache-gb=0.02"]) as fleet:
        publish(fleet.models / "ranker" / "1")
        yield fleet


def launch(fleet, *flags):
    fleet.flags = [*fleet.flags, *flags]
    fleet.start_replicas(0, 1, 2)
    fleet.start_proxy()
    await_proxy(3)


@contextlib.contextmanager
def traffic():
    """Callers on both protocols, none of whose calls may fail. Gives their answers by version."""
    answered = collections.Counter()
    stopping = False

    def keep_calling(protocol, first_user):
        client = client_of(protocol)
        for user in itertools.takewhile(lambda _: not stopping, itertools.count(first_user)):
            answered[version_of(call(client, user % 50))] += 1

    def await_answers(version="1"):
        enough = answered[version] + 50
        eventually("answered", lambda: answered[version] > enough or any(c.done() for c in callers))

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(keep_calling, p, 13 * i) for i, p in enumerate(["http", "grpc"] * 2)]
        try:
            await_answers()
            yield await_answers
        finally:
            stopping = True
    for caller in callers:
        caller.result()


def test_no_call_fails_through_a_restart_a_kill_an_addition_and_a_release(fleet):
    launch(fleet, "--drain-s=1")
    with traffic() as await_answers:
        for replica, stop in (0, "terminate"), (1, "terminate"), (2, "terminate"), (1, "kill"):
            process = fleet.processes[f"replica-{replica}"]
            getattr(process, stop)()
            assert process.wait(60) == (0 if stop == "terminate" else -9)
            await_answers()
            fleet.start_replicas(replica)
            await_proxy(3)
        fleet.add_replica(3)
        await_proxy(4)
        await_answers()
        publish(fleet.models / "ranker" / "2", 1)
        await_answers("2")
    assert re.search(r"answered_total.* [1-9]", get(fleet.address(3), 8000, "/metrics"))


def test_the_calls_of_a_frozen_replica_go_to_another(fleet):
    config = fleet.folder / "haproxy.cfg"
    config.write_text(config.read_text().replace("server 30s", "server 1s"))
    launch(fleet)
    fleet.processes["replica-1"].send_signal(signal.SIGSTOP)

    def call_each_replica(protocol):
        client = client_of(protocol)
        return [client.call("rank", request_of(7, 4)) for _ in range(3)]

    with ThreadPoolExecutor(2) as pool:
        over_http, over_grpc = pool.map(call_each_replica, ["http", "grpc"])
    assert not any("error" in answer for answer in over_http + over_grpc)


def test_a_user_keeps_to_one_replica_and_few_move_to_a_fourth(fleet):
    launch(fleet, "--prefix-cache-min-tokens=32")
    users = range(600)
    over_http, over_grpc = client_of("http"), client_of("grpc")
    assert all(misses(over_http, user, 32) for user in users)
    assert not any(misses(over_grpc, user, 32) for user in users)
    fleet.add_replica(3)
    await_proxy(4)
    over_http = client_of("http")
    assert 0.2 < sum(misses(over_http, user, 32) for user in users) / len(users) <= 0.3


def test_a_few_calls_at_once_do_not_turn_a_user_away_from_their_replica(fleet):
    launch(fleet)
    assert misses(client_of("http"), 7)

    def count_misses(_):
        client = client_of("http")
        return sum(misses(client, 7) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(count_misses, range(4))) == 0


def test_an_erased_user_is_on_no_replica_and_not_in_redis(start, fleet):
    store = Store(start, fleet.folder)
    launch(fleet, store.flag, "--drain-s=0")
    clients = [client_of("http", fleet.address(replica)) for replica in range(3)]
    disks = [fleet.folder / f"replica-{replica}" / "ssd" for replica in range(3)]
    for client, user in itertools.product(clients, (1, 2, 3)):
        call(client, user)
    store.await_owners(1, 2, 3)
    eventually("wrote all", lambda: list(map(on_disk, disks)) == [3 * BLOCKS] * 3)

    for protocol in "http", "grpc":
        with pytest.raises(InferenceServerException, match="only one replica"):
            client_of(protocol).call("forget", {"user": 1})
    assert run(PROGRAM, "forget", "--server", f"{PROXY}:8000", 1).returncode == 1
    forget = [PROGRAM, "forget", *(f"--server={fleet.address(i)}:8000" for i in range(3))]
    assert "on 3 replicas" in run(*forget, 1).stdout
    assert (list(map(on_disk, disks)), list(store.owners().values())) == (
        [2 * BLOCKS] * 3,
        [BLOCKS] * 2,
    )

    fleet.processes["replica-2"].kill()
    fleet.processes["replica-2"].wait(60)
    fleet.forget_file.write_text("2\n")
    store.await_owners(3)
    eventually("erased", lambda: list(map(on_disk, disks)) == [BLOCKS, BLOCKS, 2 * BLOCKS])
    fleet.start_replicas(2)
    assert (on_disk(disks[2]), store.owners()) == (BLOCKS, {3: BLOCKS})
    assert misses(client_of("grpc", fleet.address(2)), 2)


def query(expression):
    path = "/api/v1/query?" + urllib.parse.urlencode({"query": expression})
    return [
        one["value"][1] for one in json.loads(get(PROXY, PROMETHEUS_PORT, path))["data"]["result"]
    ]


def test_prometheus_has_what_the_dashboard_and_the_alerts_ask_for(fleet):
    config = fleet.folder / "prometheus.yml"
    config.write_text(config.read_text().replace("5s", "200ms"))
    fleet.start_prometheus("--scrape.discovery-reload-interval=100ms")
    launch(fleet)
    dashboard = (DEPLOY / "dashboard.json").read_text().replace("$__rate_interval", "1m")
    panels = json.loads(dashboard)["panels"]
    with traffic():
        for expression in (target["expr"] for panel in panels for target in panel["targets"]):
            eventually(f"gave {expression}", lambda e=expression: set(query(e)) - {"NaN"})

    with pytest.raises(InferenceServerException):
        client_of("http").infer("ranker", {"TOKENS": [1]})
    names = set(re.findall(r"reckv_\w+|haproxy_\w+{.*?}", (DEPLOY / "alerts.yml").read_text()))
    assert len(names) > 5
    for name in names:
        eventually(f"had {name}", lambda name=name: query(name))
    assert query('up{job="reckv"}') == ["1"] * 3


def test_the_alerts_fire_when_they_should():
    subprocess.run(
        ["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml")], check=True
    )


def test_the_one_command(tmp_path):
    command = [sys.executable, DEPLOY / "fleet.py", "--program", PROGRAM, "--network", NETWORK]
    data = "--data=prompt_tokens=256,samples=60,population=5"
    subprocess.run([*command, data, "--json", tmp_path / "report.json"], check=True)
    assert json.loads((tmp_path / "report.json").read_text())["workload"]["hit_rate"] > 0.5
    with pytest.raises(ConnectionRefusedError):
        get(PROXY, 8000, "/")


def test_a_killed_command_leaves_no_process(tmp_path):
    script = f"""
import os, pathlib, fleet
own = fleet.Fleet(pathlib.Path("{tmp_path}"), pathlib.Path("{PROGRAM}"), "{NETWORK}")
own.start_proxy()
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-Bc", script], cwd=DEPLOY).returncode == -signal.SIGKILL

    def is_gone():
        with socket.socket() as client:
            return client.connect_ex((PROXY, 8404)) != 0

    eventually("ended the proxy", is_gone)


def test_the_one_command_says_why_it_cannot_start(tmp_path):
    command = [sys.executable, DEPLOY / "fleet.py", "--program", PROGRAM, "--network", NETWORK]
    assert "has no config.json" in run(*command, "--model-dir", tmp_path).stderr
    with socket.create_server((f"{NETWORK}.10", 8001)):
        (line,) = run(*command).stderr.splitlines()
    assert f"{NETWORK}.10 port 8001 is taken; give another --network" in line
