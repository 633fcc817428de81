"""The backend object, the storages under it, and the helpers beside them."""

import copy
import json
import pickle

import pytest
import torch

import reckv
from reckv.compat import DefaultKVCacheBackend, KVCacheBackend, KVCacheManager
from reckv.compat.flex_kvcache_manager import FlexKVStorageManager
from reckv.compat.kvcache_runtime_config import load_runtime_config_from_env
from reckv.compat.kvcache_utils import KVIndexMeta, KVLookupResult
from reckv.compat.native_host_kvcache_manager import NativeHostKVCacheManager
from test_compat import cached, look, make_manager, serve, small_manager


@pytest.mark.parametrize("name", ["nop", "native", "flexkv"])
def test_the_backend_is_also_its_name(name):
    backend = small_manager(host_kvstorage_backend=name).backend
    assert isinstance(backend, DefaultKVCacheBackend)
    assert not backend.ongoing_offload_tasks and not backend.ongoing_onboard_tasks
    assert backend == name
    assert backend != "other"
    assert {name: 1}[backend] == 1
    assert (f"{backend}", json.dumps(backend)) == (name, f'"{name}"')
    for other in copy.deepcopy(backend), pickle.loads(pickle.dumps(backend)):
        assert (type(other), other) == (str, name)


def test_the_backend_and_its_managers_share_one_cache():
    manager = small_manager()
    backend = manager.backend
    serve(backend, [1], [100])
    assert len(backend.ongoing_offload_tasks) == len(manager.ongoing_offload_tasks) == 0
    for other in manager, KVCacheManager(backend), KVCacheManager(backend=backend):
        assert cached(other, 1, 100) == 96
    manager.gpu_kvcache_mgr = replacement = copy.copy(manager.gpu_kvcache_mgr)
    assert backend.gpu_kvcache_mgr is replacement
    with pytest.raises(reckv.InvalidArgumentError, match="backend is a dict; .* from_config"):
        KVCacheManager({"num_layers": 3})


def test_no_ongoing_offload_means_that_the_host_has_the_pages():
    manager = make_manager()
    for user in range(3):
        index, found = look(manager, [user], [3200])
        manager.allocate_kvcache(index, found)
        manager.offload_launch(index)
        while (manager.backend if user else manager).ongoing_offload_tasks:
            manager.offload_try_wait()
        assert manager.cache.stats()["blocks"]["cpu"] == 100 * (user + 1)


def test_waiting_for_offloads_does_not_bring_back_what_the_host_dropped():
    manager = small_manager()
    serve(manager, [1], [100])
    manager.cache.evict("cpu")
    assert not manager.ongoing_offload_tasks
    blocks = manager.cache.stats()["blocks"]
    assert (blocks["gpu"], blocks["cpu"]) == (3, 0)


def test_a_backend_of_the_callers_own_gets_every_call():
    calls = []

    def recorder(name):
        return lambda self, *arguments, **keywords: calls.append((name, arguments, keywords))

    names = KVCacheBackend.__abstractmethods__
    manager = KVCacheManager(type("Own", (KVCacheBackend,), {n: recorder(n) for n in names})())
    counts = {"onboard_launch": 3, "allocate_kvcache": 3, "offload_launch": 2}
    counts |= dict.fromkeys(["lookup_kvcache", "onboard_wait", "onboard_try_wait"], 2)
    for name in names - {"evict", "evict_all"}:
        arguments = tuple(range(counts.get(name, 0)))
        getattr(manager, name)(*arguments)
        assert calls.pop() == (name, arguments, {})


@pytest.mark.parametrize(
    ("name", "kind"), [("native", NativeHostKVCacheManager), ("flexkv", FlexKVStorageManager)]
)
def test_the_tiers_lookups_merge_into_the_managers(name, kind):
    manager = small_manager(host_kvstorage_backend=name)
    storage = manager.host_kvstorage_manager
    assert type(storage) is kind
    serve(manager, [1, 2], [100, 200])
    manager.offload_flush()
    manager.evict(torch.tensor([2]), for_gpu=True)
    index, found = look(manager, [1, 2, 3], [110, 210, 50])
    merged = KVLookupResult.merge(
        storage.lookup_kvcache(index), manager.gpu_kvcache_mgr.lookup(index.user_ids)
    )
    assert merged.cached_lengths.tolist() == found.cached_lengths.tolist() == [96, 192, 0]
    assert merged.gpu_cached_lengths.tolist() == [96, 0, 0]
    with pytest.raises(reckv.InvalidArgumentError, match="lookup_kvcache first"):
        storage.lookup_kvcache(KVIndexMeta(index.user_ids, index.seq_lengths))


def test_merge_by_case():
    # The gpu's start and length and the host's length, then the start and length that they make.
    cases = [
        (0, 0, 0, 0, 0),
        (0, 70, 0, 0, 70),
        (64, 6, 0, 64, 6),
        (0, 0, 64, 0, 64),
        (32, 40, 64, 0, 72),
        (64, 6, 64, 0, 70),
        (0, 32, 96, 0, 96),
        (96, 32, 32, 0, 32),
    ]
    start, on_gpu, on_host, starts, lengths = torch.tensor(cases, dtype=torch.int32).T
    users = torch.arange(len(cases))
    gpu = KVLookupResult(users, gpu_cached_start_indices=start, gpu_cached_lengths=on_gpu)
    host = KVLookupResult(users, host_cached_lengths=on_host, extra={"task_ids": [1]})
    for pair in (gpu, host), (host, gpu):
        merged = KVLookupResult.merge(*pair)
        torch.testing.assert_close(merged.cached_start_indices, starts)
        torch.testing.assert_close(merged.cached_lengths, lengths)
        assert merged.extra == {"task_ids": [1]}
    with pytest.raises(reckv.InvalidArgumentError, match="lengths are missing"):
        KVLookupResult.merge(gpu, gpu)
    host.user_ids = users + 1
    with pytest.raises(reckv.InvalidArgumentError, match="same users"):
        KVLookupResult.merge(gpu, host)


def test_flexkvs_client_gives_the_tiers_sizes_and_closes_the_cache(ssd):
    extra = ssd | {"flexkv_num_cpu_blocks": 20}
    manager = small_manager(host_kvstorage_backend="flexkv", extra_configs=extra)
    client = manager.host_kvstorage_manager._client
    sizes = client.cache_config
    blocks = manager.cache.stats()["capacity_blocks"]
    assert (sizes.num_cpu_blocks, sizes.num_ssd_blocks) == (blocks["cpu"], blocks["ssd"])
    assert sizes.enable_ssd
    client.shutdown()
    assert not manager.ongoing_offload_tasks
    with pytest.raises(reckv.Error, match="closed"):
        serve(manager, [1], [100])


def test_the_runtime_config_is_read_as_text(tmp_path, monkeypatch):
    path = tmp_path / "cache.yml"
    monkeypatch.delenv("KVCACHE_MANAGER_CONFIG_FILE", raising=False)
    with pytest.raises(RuntimeError, match="is not set"):
        load_runtime_config_from_env()
    monkeypatch.setenv("KVCACHE_MANAGER_CONFIG_FILE", str(path))
    with pytest.raises(FileNotFoundError, match="correct the path"):
        load_runtime_config_from_env()
    path.write_text(
        "# a: 1\n---\nlayers: 3  # Deep.\n  url : 'ipc://x#1'\r\nname: \"a b\"\nnone:\n"
    )
    expected = {"layers": "3", "url": "ipc://x#1", "name": "a b", "none": ""}
    assert load_runtime_config_from_env() == expected
