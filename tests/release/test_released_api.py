"""The Python package, used as a program outside this project would use it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import reckv
from own_kernels import DATA, LAYOUT, SMALL, serve, tokens_of
from reckv.compat import KVCacheConfig, KVCacheManager, get_kvcache_config

MODEL = DATA / "models" / "context"
DEFAULTS = {
    "device": "auto",
    "threads": 0,
    "cuda_graphs": True,
    "gpu_cache_gb": 0.5,
    "cpu_cache_gb": 1.0,
    "ssd_cache_gb": 0.0,
    "ssd_cache_dir": "",
    "page_size": 32,
    "prefix_cache_min_tokens": 128,
    "model_version": "",
    "cache_namespace": "",
    "offload_codec": "none",
    "max_history_len": 0,
    "history_stride": 0,
    "io_engine": "auto",
    "load_timeout_ms": 2000,
    "restore": "auto",
    "eviction": "lru",
    "ssd_read_mb_per_s": 0.0,
    "ssd_write_gb_per_day": 0.0,
    "ssd_admission": "returning",
    "remote_url": "",
    "remote_ttl_s": 0,
}
COUNTERS = """
    requests uncached_requests leased_blocks pinned_blocks misses_short_prefix misses_short_lcp
    skipped_short_on_load bytes_loaded stall_us replans load_timeouts late_loads
    blocks_recomputed_by_choice prefetched_blocks corrupt_blocks io_errors device_errors peer_blocks
    skipped_write_backs ssd_blocks_refused ssd_bytes_read ssd_bytes_written ssd_folders_down
    remote_bytes_read remote_bytes_written remote_errors remote_servers_down
"""


def counts(**given: int) -> dict[str, int]:
    return {"gpu": 0, "cpu": 0, "ssd": 0, "remote": 0, "computed": 0} | given


def open_with_ssd(folder: Path) -> reckv.KvCache:
    return reckv.KvCache(LAYOUT, ssd_cache_gb=0.001, ssd_cache_dir=folder, **SMALL)


def test_options(tmp_path: Path) -> None:
    assert reckv.__version__[0].isdigit()
    assert reckv.default_options().items() >= DEFAULTS.items()
    config = tmp_path / "config.yaml"
    config.write_text("page_size: 16\neviction: weighted\n")
    with reckv.KvCache(LAYOUT, config=config, page_size=None, eviction="lru", **SMALL) as cache:
        assert (cache.options["page_size"], cache.options["eviction"]) == (16, "lru")
    with reckv.KvCache(LAYOUT, **DEFAULTS | SMALL) as cache:
        assert cache.options.items() >= (DEFAULTS | SMALL).items()


def test_every_tier_serves_and_the_statistics_say_so(tmp_path: Path) -> None:
    with open_with_ssd(tmp_path) as cache:
        assert serve(cache, 1, 130) == (counts(computed=130), 0)
        assert serve(cache, 1, 130) == (counts(gpu=128, computed=2), 0)
        cache.flush()
        cache.evict("gpu")
        assert serve(cache, 1, 130) == (counts(cpu=128, computed=2), 0)
        cache.evict("gpu", 1)
        cache.evict(tier="cpu", user=1)
        assert serve(cache, 1, 130) == (counts(ssd=128, computed=2), 0)

        stats = json.loads(json.dumps(cache.stats()))
        assert all(isinstance(stats[name], int) for name in COUNTERS.split())
        assert (stats["device"], stats["requests"], stats["blocks"]["ssd"]) == ("cpu", 4, 4)
        assert stats["io_engine"] in ("io_uring", "threads")
        assert {type(stats["direct_io"]), type(stats["registered_buffers"])} == {bool}
        assert stats["tokens"] == counts(gpu=128, cpu=128, ssd=128, computed=136)
        for name in "blocks", "capacity_blocks", "evicted_blocks":
            assert stats[name].keys() >= {"gpu", "cpu", "ssd"}
        for name in "block_bytes", "bytes_loaded_from":
            assert stats[name].keys() >= {"gpu", "cpu", "ssd", "remote"}
        for histogram in stats["request_latency"], stats["stall"]:
            assert len(histogram["counts"]) == len(histogram["bounds_us"]) + 1
            assert sum(histogram["counts"]) == 4 and histogram["sum_us"] >= 0
        assert "reckv_requests_total 4\n" in cache.metrics()

        cache.evict("gpu")
        cache.evict("cpu")
        cache.prefetch(user=1, tokens=tokens_of(1, 130))
        cache.flush()
        assert serve(cache, 1, 130) == (counts(cpu=128, computed=2), 0)
        cache.forget(user=1)
        assert serve(cache, 1, 130) == (counts(computed=130), 0)


def test_plan_tables_and_cancel() -> None:
    cost = reckv.ComputeCost(seconds_per_token=1, seconds_per_token_pair=2, other_seconds=3)
    cache = reckv.KvCache(LAYOUT, **SMALL)
    serve(cache, 1, 128)
    batch = [reckv.History(user=1, tokens=tokens_of(1, 140)), (2, list(range(2000, 2128)))]
    step = cache.begin(batch, prefix_only=True, max_wait_ms=20000, cost=cost, stream=0)
    assert isinstance(step, reckv.Step) and step.device == "cpu"

    plan = step.plan
    assert isinstance(plan, reckv.Plan) and not plan.loading
    assert (plan.kv_indptr.tolist(), plan.kv_last_page_len.tolist()) == ([0, 5, 9], [12, 32])
    assert plan.sources.tolist() == [reckv.Source.GPU] * 4 + [reckv.Source.COMPUTE] * 5
    assert reckv.Source.__members__.keys() >= {"GPU", "CPU", "SSD", "REMOTE"}
    assert plan.compute == [[range(128, 140)], [range(128)]]
    assert plan.tokens == [counts(gpu=128, computed=12), counts(computed=128)]

    assert isinstance(step.page_tables, reckv.PageTables) and isinstance(step.pool, reckv.Tensor)
    indices, indptr, last_page_len = (torch.from_dlpack(t).tolist() for t in step.page_tables)
    assert (indices, indptr, last_page_len) == (plan.kv_indices.tolist(), [0, 5, 9], [12, 32])
    assert torch.from_dlpack(step.pool).shape == (2, 262, 2, 32, 1, 8)
    assert torch.from_dlpack(step.wait_layer(layer=0, stream=0)).shape == (262, 2, 32, 1, 8)
    step.cancel()
    assert serve(cache, 2, 128) == (counts(computed=128), 0)
    cache.close()


def test_a_damaged_folder_gives_a_replan(tmp_path: Path) -> None:
    with open_with_ssd(tmp_path) as cache:
        serve(cache, 1, 128)
        cache.flush()
    data = tmp_path / "reckv.data"
    data.write_bytes(data.read_bytes()[:4096].ljust(data.stat().st_size, b"x"))
    with open_with_ssd(tmp_path) as cache:
        tokens, replans = serve(cache, 1, 128)
        assert tokens == counts(computed=128) and replans in (1, 2)


def test_exceptions(tmp_path: Path) -> None:
    for kind in reckv.InvalidArgumentError, reckv.ResourceExhaustedError, reckv.UnavailableError:
        assert issubclass(kind, reckv.Error)
    with pytest.raises(ValueError, match="no_such_option"):
        reckv.KvCache(LAYOUT, no_such_option=1)
    with pytest.raises(reckv.InvalidArgumentError, match="absent"):
        reckv.Model(tmp_path / "absent")
    with open_with_ssd(tmp_path) as cache:
        with pytest.raises(reckv.ResourceExhaustedError):
            cache.begin([(1, tokens_of(1, 20000))])
        with pytest.raises(reckv.InvalidArgumentError, match="in use"):
            open_with_ssd(tmp_path)
    with pytest.raises(reckv.InvalidArgumentError, match="closed"):
        cache.flush()


def test_ranker() -> None:
    model = reckv.Model(MODEL, default_top_k=2, **SMALL)
    assert (model.device, model.num_outputs, model.options["threads"]) == ("cpu", 3, 1)
    shape = {"num_layers": 2, "num_heads": 2, "head_dim": 32, "dtype": "fp32"}
    assert model.kv_layout == reckv.KvLayout(**shape, model_version=model.kv_layout.model_version)

    short: dict[str, Any] = {"user": 1, "context": [11, 2], "candidates": [97, 45, 195]}
    long = reckv.Request(
        user=2,
        context=[11, 1],
        items=np.arange(70),
        actions=[4] * 70,
        candidates=[17, 18, 250],
        task=1,
        repetition_penalty=1.0,
        presence_penalty=100.0,
        temperature=1.0,
        top_k=1,
        top_p=1.0,
        min_p=0.0,
    )
    first, second = model.forward_nokvcache([short, long])
    assert isinstance(first, reckv.Answer) and first.logits.dtype == np.float32
    assert first.logits[0] == pytest.approx([-1.794901, 0.280362, 0.168622], abs=2e-4)
    assert first.ranked == [(195, first.logits[2, 0]), (45, first.logits[1, 0])]
    assert second.ranked == [(250, second.logits[2, 1])]

    with reckv.KvCache(model) as cache:
        model.forward_with_kvcache([long], cache)
        model.prefetch(long, cache)
        [cached] = model.forward_with_kvcache(batch=[long], cache=cache)
        assert cached.tokens == counts(gpu=128, computed=14)
        assert np.array_equal(cached.logits, second.logits)
        with pytest.raises(reckv.InvalidArgumentError, match="actions"):
            model.forward_with_kvcache([short | {"items": [1]}], cache)


def test_compat_manager() -> None:
    config = get_kvcache_config(1, 1, 8, 32, 128, 16, 0, 1 << 20, 2, 512, torch.bfloat16, "cpu")
    assert isinstance(config, KVCacheConfig)
    config.append_only = True  # The upgrade step that CHANGELOG.md gives.
    manager = KVCacheManager.from_config(config)
    users, lengths = torch.tensor([7]), torch.tensor([256])
    kv = torch.arange(256, dtype=torch.bfloat16)[:, None, None].expand(256, 1, 8)
    for cached in 0, 256:
        index, found = manager.lookup_kvcache(users, lengths + cached // 8)
        assert found.cached_lengths.tolist() == [cached]
        metadata = manager.allocate_kvcache(index, found)
        handle = manager.onboard_launch(index, found, metadata)
        new = kv[: metadata.new_history_nnz]
        manager.gpu_kvcache_mgr.put(new, -new, 0, metadata)
        handle.stream_wait_layer(0)
        k, v = manager.gpu_kvcache_mgr.get(metadata.kv_indices, metadata.kv_last_page_len[0], 0)
        assert torch.equal(k[:256], kv) and torch.equal(v[:256], -kv)
        manager.offload_launch(index, metadata)
        manager.offload_flush()
