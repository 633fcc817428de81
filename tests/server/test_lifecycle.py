"""How a server is configured, waits for its first model, logs and leaves."""

import json
import re
import signal
import subprocess

import pytest

from served import ITEMS_ONLY, PROGRAM, SMALL, Server, eventually, publish, request_of

ANY_PORTS = ["--http-port=0", "--grpc-port=0"]


def refusal(*flags):
    run = subprocess.run([PROGRAM, "serve", *flags], capture_output=True, text=True, timeout=60)
    assert run.returncode == 2
    [line] = run.stderr.splitlines()
    return line


def test_the_config_file_sets_the_servers_flags(start, ranker, tmp_path):
    other = tmp_path / "more" / "other"
    publish(other / "1")
    config = tmp_path / "reckv.yaml"
    config.write_text(
        f"model_repository: [{ranker.parent}, {other.parent}]\n"
        "model_name: other\ndefault_top_k: 2\ndefault_top_p: 0.01\nno_cache: yes\nhttp_port: 1\n"
    )
    server = start("--config", config, "--default-top-p=1")
    assert server.versions("ranker") == [1]
    assert len(server.client("http").call("rank", request_of(1))["ranked"]) == 2
    assert server.metric("serve_answered_total", model="other") == 1
    assert b"reckv_capacity_blocks" not in server.fetch("/metrics")[1]
    assert start("--config", config, *ITEMS_ONLY).versions("ranker") == []

    score = [PROGRAM, "score", "--config", config, *ITEMS_ONLY, *SMALL]
    run = subprocess.run(score, input=json.dumps(request_of(1)), capture_output=True, text=True)
    assert len(json.loads(run.stdout)["ranked"]) == 4
    assert "only in reckv serve: model_repository, model_name" in run.stderr


def test_every_flag_is_a_key(tmp_path):
    own = subprocess.check_output([PROGRAM, "serve", "--help"], text=True).split("Cache options")[0]
    flags = set(re.findall(r"^  --([\w-]+)", own, re.MULTILINE)) - {"version"}
    assert {"host", "forget-file", "default-top-k"} <= flags
    for flag in flags:
        key = flag.replace("-", "_")
        (tmp_path / "c.yaml").write_text(f"{key}: {{a: b}}")
        assert f"line 1: {key} is " in refusal("--config", tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("page_size: 32\nhttp_port: 70000", 'line 2: http_port: the value is "70000"'),
        ("host: [a, b]", "line 1: host is a list"),
        ("forget_file:", "line 1: forget_file is empty"),
        ("htp_port: 1", "http_port"),
    ],
)
def test_a_bad_key_is_named(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    assert message in refusal("--config", tmp_path / "c.yaml", *ITEMS_ONLY)


@pytest.mark.parametrize("flag", ["--model-repository=models", "--model-dir=models/ranker/1"])
def test_it_waits_for_its_first_model(start, tmp_path, flag):
    command = [PROGRAM, "serve", *ANY_PORTS, *SMALL, "--drain-s=0", "--wait-for-model", flag]
    server = start(command=command)
    server.ports = {"http": int(server.await_log(r"waiting for a model.* port (\d+)")[1])}
    assert Server.fetch(server, "/v2/health/live")[0] == 200
    assert Server.fetch(server, "/v2/health/ready")[0] == 400

    impatient = start(command=command)
    impatient.await_log("waiting for a model")
    assert impatient.stop() == 0

    publish(tmp_path / "models" / "ranker" / "1")
    server.await_log("serving on")
    assert Server.fetch(server, "/v2/health/ready")[0] == 200


def test_it_does_not_wait_on_a_device_that_no_model_could_use():
    assert 'device is "CPU"' in refusal(*ANY_PORTS, *ITEMS_ONLY, "--wait-for-model", "--device=CPU")


def test_it_serves_on_after_it_stops_being_ready(start, protocol):
    server = start(*ITEMS_ONLY, "--drain-s=3600")
    server.process.terminate()
    client = server.client(protocol)
    eventually("left", lambda: not client.stock.is_server_ready())
    assert client.stock.is_server_live()
    assert len(client.call("rank", request_of(1))["ranked"]) == 4
    server.process.terminate()
    assert server.process.wait(60) == -signal.SIGTERM
    server.process.returncode = 0


def test_ctrl_c_waits_for_no_proxy_and_every_line_has_a_time_and_a_level(start, ranker):
    (ranker / "v2").mkdir()
    server = start("--model-repository", ranker.parent, "--drain-s=3600")
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0
    pattern = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z reckv: (\w+): "
    assert {re.match(pattern, line)[1] for line in server.log().splitlines()} == {"info", "warning"}
