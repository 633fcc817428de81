"""flexkv_bench --url."""

import collections
import itertools
import json
import os
import subprocess
import threading
from pathlib import Path

import pytest

from front import certificate, free_port, front, url_of
from served import HOST, ITEMS_ONLY, MODELS, PROGRAM, Server, publish, tensors_of

BENCH = Path(PROGRAM).with_name("flexkv_bench")
LOCAL = [*ITEMS_ONLY, "--device=cpu"]
UNCHECKED = [*ITEMS_ONLY, "--check-requests=0"]


def data(samples, more=""):
    return f"--data=prompt_tokens=128,output_tokens=2,samples={samples}{more}"


def bench(url, *flags, status=0):
    """Gives the report's JSON, or None, and the text."""
    words = [str(word) for word in (BENCH, "--url", url, "--json=-", *flags)]
    proxy = {"http_proxy": f"http://{HOST}:{free_port()}", "no_proxy": ""}
    done = subprocess.run(
        words, capture_output=True, text=True, timeout=120, env=os.environ | proxy
    )
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if done.stdout else None, done.stderr


def refusal(url, *flags, status=2):
    report, text = bench(url, *flags, status=status)
    assert report is None and text.count("\n") == 1, text
    return text


def infers(call):
    return call.path.endswith("/infer")


def write_log(path, histories):
    rows = [f"{u},{i},{t}" for u, items in histories.items() for t, i in enumerate(items, 1)]
    path.write_text("\n".join(["user,item,timestamp", *rows]))
    return f"--trace={path}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server") / "log", *ITEMS_ONLY)
    yield server
    assert server.stop() == 0


def test_reports_what_the_server_did(server, tmp_path):
    before = server.metric("serve_answered_total")
    outputs = ["--html", tmp_path / "page", "--csv", tmp_path / "csv"]
    url = url_of(server)
    report, text = bench(
        url, *LOCAL, data(20, ",population=4,zipf=0,new_events=0"), "--rate=500", *outputs
    )
    run = report["workload"]
    assert server.metric("serve_answered_total") - before == run["answered"] == 20
    assert run["tokens"]["gpu"] + run["tokens"]["computed"] == run["history_tokens"] == 20 * 128
    assert 0 < run["hit_rate"] == run["tokens"]["gpu"] / (20 * 128) <= 0.8
    assert (run["checked_requests"], run["max_abs_error"], run["speedup"]) == (8, 0, None)
    assert 0 < run["compute_ms"] < run["mean_ms"]
    assert (report["url"], report["device"], report["options"]) == (url, None, None)
    assert all(url in form for form in (text, *(path.read_text() for path in outputs[1::2])))


def test_a_log_warms_the_blocks_that_live_traffic_hits(server, tmp_path):
    histories = {u: [(u + i * i) % 17 for i in range(193)] for u in (-5, 2**62 + 1, 900)}
    routed = collections.Counter()

    def note(call):
        routed.update([int(call.headers["X-User-Id"])] if infers(call) else [])
        return call.forward(server, "/behind")

    with front(note, host="::1") as port:
        bench(f"[::1]:{port}/behind/", *UNCHECKED, write_log(tmp_path / "log", histories))
    assert routed == dict.fromkeys(histories, 4)
    live = [{"user": u, "items": items, "candidates": [1]} for u, items in histories.items()]
    answer = server.client("http").infer("hstu_model", tensors_of(live), ["TOKEN_COUNTS"])
    assert answer.as_numpy("TOKEN_COUNTS").tolist() == [[192, 0, 0, 0, 1]] * 3


def test_a_server_that_holds_its_answers_does_not_hold_the_sender(server):
    all_arrived = threading.Barrier(20, timeout=30)

    def hold(call):
        if infers(call):
            all_arrived.wait()
        return call.forward(server)

    with front(hold) as port:
        run = bench(f"{HOST}:{port}", *UNCHECKED, data(20), "--rate=200")[0]["workload"]
    assert run["answered"] == 20 and run["max_ms"] >= 19 * 5


def test_shed_and_failed_calls_are_counted_and_not_repeated(server):
    shed = 429, b'{"error": "busy"}'
    faults = {1: shed, 2: shed, 3: None, 4: (200, b"{}"), 5: (502, b"<b>bad</b>")}
    numbers = itertools.count()

    def spoil(call):
        number = next(numbers) if infers(call) else -1
        return faults[number] if number in faults else call.forward(server)

    with front(spoil) as port:
        report, text = bench(f"{HOST}:{port}", *UNCHECKED, data(8), status=1)
    run = report["workload"]
    assert (next(numbers), run["answered"], run["shed"], run["failed"]) == (8, 3, 2, 3)
    causes = {name: cause["calls"] for name, cause in run["server"]["causes"].items()}
    assert causes == {"HTTP 429": 2, "HTTP 502": 1, "bad answer": 1, "connection failed": 1}
    assert "HTTP 429: busy" in text


def test_impossible_numbers_are_no_answer(server):
    # From its end, a body has 3 timings, 5 counts and the logits. These bytes are NaN, or negative.
    offsets = iter([4, 16, 56])

    def spoil(call):
        status, body, *headers = call.forward(server)
        if infers(call):
            body = bytearray(body)
            start = len(body) - next(offsets)
            body[start : start + 4] = b"\xff" * 4
        return status, body, *headers

    with front(spoil) as port:
        run = bench(f"{HOST}:{port}", *UNCHECKED, data(3), status=1)[0]["workload"]
    assert run["server"]["causes"]["bad answer"]["calls"] == 3


@pytest.mark.parametrize("flags", [[], ["--slo-ms=10"]])
def test_it_gives_up_on_a_server_that_hangs(server, tmp_path, flags):
    over = threading.Event()

    def hang(call):
        return (over.wait(60) and None) if infers(call) else call.forward(server)

    flags = [*UNCHECKED, data(1000), "--timeout-s=0.5", "--html", tmp_path / "page", *flags]
    with front(hang) as port:
        report, text = bench(f"{HOST}:{port}", *flags, status=1)
        over.set()
    run = report["workload"]
    assert run["server"]["stopped_early"] and 0 < run["failed"] < 100
    assert run.get("p99_ms") is None and "timed out" in text


def test_trials_never_hit_what_an_earlier_one_left(server, tmp_path):
    flags = [*UNCHECKED, "--slo-ms=60000", "--html", tmp_path / "page"]
    slo = bench(url_of(server), data(4), *flags)[0]["workload"]["slo"]
    assert [trial["hit_rate"] for trial in slo["cache"]["trials"]] == [0] * 5
    assert slo["no_cache"] is None and slo["cache"]["requests_per_s"] > 0

    before = server.metric("serve_answered_total")
    log = write_log(tmp_path / "log", {user: [1] for user in range(12)})
    assert bench(url_of(server), log, *flags)[0]["workload"]["answered"] == 12
    assert server.metric("serve_answered_total") - before == 12


@pytest.mark.parametrize("pace", ["--rate=500", "--concurrency=3"])
def test_each_request_is_announced_once(server, pace):
    def announced():
        return server.metric("serve_prefetches") + server.metric("serve_prefetches_total")

    before = announced()
    flags = [data(6), f"--seed={len(pace)}", "--prefetch-lead-ms=20", pace]
    run = bench(url_of(server), *UNCHECKED, *flags)[0]["workload"]
    assert announced() - before == run["server"]["prefetches"] == run["answered"] == 6
    assert run["hit_rate"] is None


def test_it_names_the_model_and_checks_its_logits(start, tmp_path):
    models = tmp_path / "models"
    publish(models / "other" / "3", scales={"head.0.weight": 50})
    for name in ("context", "format-2"):
        publish(models / name / "1", model=name)
    url = url_of(start("--model-repository", models))
    assert '"context", "format-2", "other"; choose one with --model-name' in refusal(url, data(1))
    assert "404" in refusal(url, data(1), "--model-name=other", "--model-version=2", status=1)
    for name in ("context", "format-2"):
        flags = [f"--model-name={name}", "--model-dir", MODELS / name, "--device=cpu"]
        assert bench(url, data(2), *flags)[0]["workload"]["max_abs_error"] == 0
    report, text = bench(url, *LOCAL, data(2), "--model-name=other", "--model-version=3", status=1)
    assert report["workload"]["server"]["versions"] == {"3": 2} and "logits differ" in text


def test_the_config_can_stand_in_for_the_folder(server, tmp_path):
    told = {}

    def tell(call):
        if not call.path.endswith("/config"):
            return call.forward(server)
        parameters = {name: {"string_value": text} for name, text in told.items()}
        config = json.loads(call.forward(server)[1]) | {"parameters": parameters}
        return 200, json.dumps(config).encode()

    with front(tell) as port:
        url = f"{HOST}:{port}"
        assert "add --model-dir" in refusal(url, data(3))
        told |= {"item_rows": "300", "max_seq_len": "4096"}
        bench(url, data(3), "--seed=77", *UNCHECKED)
        assert bench(url, data(3), "--seed=77")[0]["workload"]["hit_rate"] == 1
        log = write_log(tmp_path / "log", {1: [3, 300]})
        assert "from 0 to 299" in refusal(url, log)
        told["item_rows"] = "listed"
        assert "add --model-dir" in refusal(url, data(3))
        assert "is 300, out of range" in " ".join(bench(url, log, status=1)[1].split())


def test_without_the_folder_it_sends_the_same_requests(start, tmp_path):
    models = tmp_path / "models"
    for name in ("items-only", "context", "format-2"):
        publish(models / name / "1", model=name)
    server = start("--model-repository", models, "--max-history-len=50")
    config = server.client("grpc").stock.get_model_config("context").config
    assert config.parameters["context_rows"].string_value == "listed,4"
    assert "add --model-dir" in refusal(url_of(server), data(2), "--model-name=context")
    _, text = bench(url_of(server), data(1), "--model-name=items-only")
    assert "tokens that the server needed, out of 128" in " ".join(text.split())
    bodies = []

    def note(call):
        bodies.extend([call.body] if infers(call) else [])
        return call.forward(server)

    with front(note) as port:
        for name in ("items-only", "format-2"):
            bench(f"{HOST}:{port}", data(1), "--model-name", name, "--model-dir", MODELS / name)
            bench(f"{HOST}:{port}", data(1), "--model-name", name)
    assert bodies[0] == bodies[1] != bodies[2] == bodies[3]


def test_https_is_verified(server, tmp_path):
    files = certificate(tmp_path)
    flags = [*UNCHECKED, data(1), "--ca-file", files[0]]
    with front(lambda call: call.forward(server), tls=files) as port:
        report, text = bench(f"https://me:secret@localhost:{port}", *flags)
        assert report["url"] == f"https://localhost:{port}" and "secret" not in text
        assert "--ca-file" in refusal(f"https://localhost:{port}", *flags[:-2], status=1)
        assert "certificate" in refusal(f"https://{HOST}:{port}", *flags, status=1)


def test_refusals():
    url = f"{HOST}:{free_port()}"
    assert f"{url}: no connection" in refusal(url, data(1), status=1)
    assert "needs a workload" in refusal(url)
    assert "secret" not in refusal(f"me:secret@{url}", data(1))
    assert "ftp://" in refusal(f"ftp://{url}", data(1))
    for flag in ["--cpu-cache-gb=1", "--scenarios=gpu_hit", "--release-hours=1", "--simulate"]:
        assert flag.split("=")[0] + " is for a run in this process" in refusal(url, data(1), flag)
