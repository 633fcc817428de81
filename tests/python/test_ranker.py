import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import reckv


@pytest.mark.gpu
def test_logits_match_the_goldens_from_every_tier(golden, small, ssd, device):
    model = reckv.Model(golden.folder, **small, **ssd)
    assert model.device.startswith(device)
    plain = model.forward_nokvcache(golden.requests)
    for answer, logits in zip(plain, golden.logits, strict=True):
        assert answer.logits.dtype == np.float32
        np.testing.assert_allclose(answer.logits, logits, atol=golden.tolerance)

    with reckv.KvCache(model) as cache:
        for source, evicted in [
            ("computed", []),
            ("gpu", []),
            ("cpu", ["gpu"]),
            ("ssd", ["gpu", "cpu"]),
        ]:
            cache.flush()
            for tier in evicted:
                cache.evict(tier)
            answers = model.forward_with_kvcache(golden.requests, cache)
            assert sum(answer.tokens[source] for answer in answers) >= 128
            for answer, expected in zip(answers, plain, strict=True):
                np.testing.assert_allclose(answer.logits, expected.logits, 0, golden.drift)


def test_arrays_of_any_integer_type_and_stride_equal_lists(context, small):
    model = reckv.Model(context.folder, **small)
    request = context.longest
    arrays = reckv.Request(
        user=np.int64(request["user"]),
        context=tuple(request["context"]),
        items=np.repeat(np.array(request["items"], np.int32), 2)[::2],
        actions=np.array(request["actions"], np.uint8),
        candidates=np.array(request["candidates"], ">i8"),
    )
    first, second, warm = model.forward_nokvcache([request, arrays, {**request, "candidates": []}])
    np.testing.assert_array_equal(first.logits, second.logits)
    assert warm.logits.shape == (0, model.num_outputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"items": [1.5]}, r"items\[0\] is 1.5"),
        ({"items": [1, 2**63]}, r"items\[1\] is 9223372036854775808"),
        ({"items": np.array([2**63], np.uint64)}, r"items\[0\]"),
        ({"items": [[1], [2]]}, "flat list"),
        ({"items": [[1], [2, 3]]}, "flat list"),
        ({"items": "12"}, "flat list"),
        ({"items": [True]}, "whole number"),
        ({"user": "7"}, "user is '7'"),
        ({"item": []}, "did you mean 'items'"),
        ({"actions": []}, "one action for each item"),
        ({"top_k": -1}, "top_k is .*-1"),
        ({"top_k": 1.5}, "top_k is .*1.5"),
        ({"top_p": True}, "top_p is .*True"),
        ({"min_p": "\ud800"}, "min_p is"),
        ({"temperature": float("nan")}, "temperature is .*nan"),
        ({"task": 3}, "task is 3"),
        ({"topk": 1}, "did you mean 'top_k'"),
    ],
)
def test_a_bad_request_is_named(context, small, change, message):
    model = reckv.Model(context.folder, **small)
    with pytest.raises(reckv.InvalidArgumentError, match=r"batch\[1\]: .*" + message):
        model.forward_nokvcache([context.longest, {**context.longest, **change}])


def test_ranking_follows_the_request_then_the_defaults(context, small):
    model = reckv.Model(context.folder, **small, default_top_k=2, default_task=np.int8(1))
    seen = context.longest["items"][0]
    request = {**context.longest, "candidates": [seen, 200, 201, 202, 203]}
    changes = [{}, {"top_k": 0}, {"task": 0, "temperature": 0}, {"top_k": 0, "min_p": 1.0}]
    default, every, best, likeliest = model.forward_nokvcache([request | c for c in changes])

    def by_logit(task):
        pairs = zip(request["candidates"], default.logits[:, task].tolist(), strict=True)
        return sorted(pairs, key=lambda pair: -pair[1])

    assert default.ranked == by_logit(1)[:2]
    assert every.ranked == by_logit(1)
    assert best.ranked == by_logit(0)[:1]
    assert likeliest.ranked == by_logit(1)[:1]

    request["candidates"] = [seen]
    penalized = reckv.Request(**request, repetition_penalty=2, presence_penalty=np.float32(0.5))
    [answer] = model.forward_with_kvcache([penalized], reckv.KvCache(model))
    logit = float(answer.logits[0, 1])
    assert answer.ranked == [(seen, (logit / 2 if logit > 0 else logit * 2) - 0.5)]


def test_a_keyword_beats_the_file_and_zero_is_a_value(context, small, tmp_path):
    file = tmp_path / "flexkv.yml"
    file.write_text("cpu_cache_gb: 2\npage_size: 16\nthreads: 1\nenable_gds: false\n")
    model = reckv.Model(
        context.folder, config=file, cpu_cache_gb=0, threads=None, cuda_graphs=False
    )
    changed = {"cpu_cache_gb": 0, "page_size": 16, "threads": 1, "cuda_graphs": False}
    assert model.options == {**reckv.default_options(), **changed}
    assert reckv.KvCache(model, gpu_cache_gb=0.01).stats()["capacity_blocks"]["cpu"] == 0
    # Every default can be given back as a keyword.
    assert reckv.Model(context.folder, **reckv.default_options()).options == reckv.default_options()


def test_a_model_loads_with_options_that_open_no_cache(context, small, ssd):
    model = reckv.Model(context.folder, ssd_cache_gb=ssd["ssd_cache_gb"], **small)
    with pytest.raises(reckv.InvalidArgumentError, match="ssd_cache_dir names no folder"):
        reckv.KvCache(model)
    with reckv.KvCache(model, ssd_cache_dir=ssd["ssd_cache_dir"]) as cache:
        assert cache.stats()["capacity_blocks"]["ssd"] > 0


def test_weights_overwritten_before_they_are_hashed_give_no_layout(context, tmp_path):
    folder = shutil.copytree(context.folder, tmp_path / "model")
    model = reckv.Model(folder, device="cpu")
    (folder / "model.safetensors").write_bytes(b"other")
    with pytest.raises(reckv.UnavailableError, match="model.safetensors"):
        _ = model.kv_layout


def test_errors_are_those_of_the_library(context, tmp_path):
    with pytest.raises(ValueError, match="unknown option.*cpu_cache_gb"):
        reckv.Model(context.folder, cpu_cache_bg=1)
    with pytest.raises(reckv.InvalidArgumentError, match="page_size is .*0"):
        reckv.Model(context.folder, page_size=0)
    with pytest.raises(reckv.InvalidArgumentError, match="defaults: top_p is .*2"):
        reckv.Model(context.folder, default_top_p=2)
    with pytest.raises(reckv.Error, match="config.json"):
        reckv.Model(tmp_path)
    with pytest.raises(reckv.Error, match="caf"):
        reckv.Model(os.fsdecode(b"caf\xe9"))


@pytest.mark.gpu
def test_prefetch_and_forget(context, small, ssd):
    model = reckv.Model(context.folder, **small, **ssd)
    request = context.longest
    with reckv.KvCache(model) as cache:
        model.forward_with_kvcache([request], cache)
        cache.flush()
    with pytest.raises(reckv.InvalidArgumentError, match="closed"):
        cache.stats()

    with reckv.KvCache(model) as cache:
        model.prefetch(request, cache)
        cache.flush()
        [answer] = model.forward_with_kvcache([request], cache)
        assert answer.tokens["cpu"] > 0 == answer.tokens["ssd"]
        cache.forget(request["user"])
        assert cache.stats()["blocks"] == {"gpu": 0, "cpu": 0, "ssd": 0}


@pytest.mark.gpu
def test_threads_share_a_model_and_a_cache(context, small):
    model = reckv.Model(context.folder, **small)
    cache = reckv.KvCache(model)
    expected = model.forward_nokvcache(context.requests)
    with ThreadPoolExecutor(4) as pool:
        for answers in pool.map(
            lambda _: model.forward_with_kvcache(context.requests, cache), range(8)
        ):
            for answer, plain in zip(answers, expected, strict=True):
                np.testing.assert_allclose(answer.logits, plain.logits, 0, context.drift)


def test_the_gil_is_released_during_a_forward_pass(context, small):
    model = reckv.Model(context.folder, **small, threads=1)
    stages = []

    def forward():
        stages.append("began")
        # Lists only: NumPy lets go of the GIL when it copies large arrays.
        model.forward_nokvcache([context.longest] * 50)
        stages.append("ended")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # Now a thread keeps the GIL until it gives it up.
    try:
        thread = threading.Thread(target=forward)
        thread.start()
        while not stages:
            time.sleep(0)
        seen = list(stages)
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == ["began"]


def test_logs_go_to_logging(context, tmp_path, caplog):
    file = tmp_path / "flexkv.yml"
    file.write_text("kv_cache_dtype: bf16\n")
    with caplog.at_level(logging.INFO, "reckv"):
        reckv.Model(context.folder, config=file)
    assert "kv_cache_dtype" in caplog.text


def samples(families):
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_parse_and_agree_with_the_statistics(context, small, ssd):
    model = reckv.Model(context.folder, **small, **ssd)
    cache = reckv.KvCache(model)
    for evicted in [], ["gpu"], ["gpu", "cpu"]:
        cache.flush()
        for tier in evicted:
            cache.evict(tier)
        model.forward_with_kvcache(context.requests, cache)
    cache.flush()
    stats = json.loads(json.dumps(cache.stats()))
    families = list(text_string_to_metric_families(cache.metrics()))
    assert len({family.name for family in families}) == len(families)
    assert {family.type for family in families} == {"counter", "gauge", "histogram"}
    value = samples(families)

    assert value["reckv_stalled_seconds_total",] == stats.pop("stall_us") / 1e6
    for name, count in stats.items():
        if type(count) is int:
            assert value.get((f"reckv_{name}_total",), value.get((f"reckv_{name}",))) == count
    for tier, count in stats["tokens"].items():
        assert value["reckv_tokens_total", tier] == count
    loaded = [value["reckv_tier_loaded_bytes_total", tier] for tier in ("cpu", "ssd")]
    assert min(loaded) > 0 and sum(loaded) == stats["bytes_loaded"]
    block_bytes = 2 * 2 * 32 * 64 * 4  # Layers, K and V, tokens, channels, fp32.
    assert value["reckv_held_bytes", "gpu"] == stats["blocks"]["gpu"] * block_bytes > 0

    for name in "reckv_request_duration_seconds", "reckv_stall_seconds":
        buckets = [count for key, count in value.items() if key[0] == f"{name}_bucket"]
        assert buckets == sorted(buckets)
        assert value[f"{name}_bucket", "+Inf"] == value[f"{name}_count",] == stats["requests"] > 0
    assert value["reckv_request_duration_seconds_sum",] > value["reckv_stall_seconds_sum",]


def test_needs_no_pytorch_refuses_a_forked_child_and_exits_cleanly(context):
    script = """if True:
        import os, sys
        import reckv
        model = reckv.Model(sys.argv[1], device="cpu", gpu_cache_gb=0.01, cpu_cache_gb=0.01)
        cache = reckv.KvCache(model)
        step = cache.begin([(1, range(200))])
        assert "torch" not in sys.modules
        if os.fork() == 0:
            try:
                cache.flush()
            except reckv.InvalidArgumentError as error:
                print(error)
        else:
            assert os.wait()[1] == 0
    """
    command = [sys.executable, "-W", "ignore", "-c", script, context.folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert "before a fork" in done.stdout


def test_ctrl_c_ends_a_server_whose_threads_are_in_the_library(context, ssd):
    script = """if True:
        import signal, sys, threading, time
        import reckv
        model = reckv.Model(sys.argv[1], device="cpu", gpu_cache_gb=0.01, cpu_cache_gb=0.01)
        cache = reckv.KvCache(model, ssd_cache_gb=0.02, ssd_cache_dir=sys.argv[2])
        request = {"context": [1, 1], "items": [1] * 99, "actions": [1] * 99, "candidates": [1]}
        serving = threading.Barrier(4)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

        def serve(call):
            serving.wait()
            while True:
                call()

        class SlowExit:  # So that the threads come back to an interpreter that is shutting down.
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        sys.slow_exit = SlowExit()
        forward = lambda: model.forward_with_kvcache([request], cache)
        for call in forward, cache.flush, lambda: cache.begin([(1, range(200))]).commit():
            threading.Thread(target=serve, args=[call], daemon=True).start()
        serving.wait()
        time.sleep(0.1)
        signal.raise_signal(signal.SIGINT)
    """
    command = [sys.executable, "-c", script, context.folder, ssd["ssd_cache_dir"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGINT, done.stderr
    assert done.stderr.endswith("KeyboardInterrupt\n")


@pytest.fixture
def redis_url(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", "secret", "--save", ""]
    with subprocess.Popen(["redis-server", *flags], cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            assert any(b"Ready to accept" in line for line in server.stdout)
            yield f"redis://:secret@127.0.0.1:{port}"
        finally:
            server.kill()


def test_the_remote_tier_shows_in_answers_statistics_and_metrics(context, small, redis_url):
    model = reckv.Model(context.folder, **small, remote_url=redis_url)
    writer, reader = reckv.KvCache(model), reckv.KvCache(model)
    [computed] = model.forward_with_kvcache([context.longest], writer)
    writer.flush()
    [loaded] = model.forward_with_kvcache([context.longest], reader)
    np.testing.assert_array_equal(loaded.logits, computed.logits)

    stats, value = reader.stats(), samples(text_string_to_metric_families(reader.metrics()))
    assert loaded.tokens["remote"] == value["reckv_tokens_total", "remote"] == 1376
    assert value["reckv_tier_loaded_bytes_total", "remote"] == stats["bytes_loaded"] > 0
    assert value["reckv_remote_bytes_read_total",] == stats["remote_bytes_read"] > 0
    assert value["reckv_remote_servers_down",] == 0
    assert "secret" not in f"{model.options} {reader.options} {stats} {reader.metrics()}"


def test_cpu_math_is_a_keyword_and_the_model_names_what_runs():
    folder = Path(__file__).parent.parent / "data/models/items-only"
    request = {"user": 1, "items": list(range(40)), "candidates": [5, 6]}
    models = [reckv.Model(folder, device="cpu", cpu_math=math) for math in ("auto", "int16")]
    assert [model.cpu_math for model in models] == ["fp32", "int16"]  # The model is fp16.
    exact, rounded = (model.forward_nokvcache([request])[0].logits for model in models)
    assert 0 < abs(exact - rounded).max() < 0.005


def test_the_inputs_codec_serves_the_model_and_refuses_other_kernels():
    model = reckv.Model(Path(__file__).parent.parent / "data/models/items-only", device="cpu")
    request = {"user": 1, "items": list(range(40)) * 4, "candidates": [5, 6]}
    options = {"offload_codec": "inputs", "restore": "load", "cpu_cache_gb": 0.01, "device": "cpu"}
    cache = reckv.KvCache(model.kv_layout, **options)
    [cold] = model.forward_with_kvcache([request], cache)
    cache.evict("gpu")
    [warm] = model.forward_with_kvcache([request], cache)
    assert warm.tokens["cpu"] == 160
    assert (warm.logits == cold.logits).all()
    assert cache.stats()["offload_codec"] == "inputs"
    with pytest.raises(reckv.InvalidArgumentError, match="none, int8 or int4"):
        cache.begin([(1, [1, 2, 3])])
    with pytest.raises(reckv.InvalidArgumentError, match="none, int8 or int4"):
        reckv.KvCache(reckv.KvLayout(2, 1, 8, model_version="mine"), **options)
