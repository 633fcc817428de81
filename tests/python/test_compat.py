import itertools
import multiprocessing
import signal
from unittest import mock

import numpy as np
import pytest
import torch

import reckv
from reckv.compat.host_kvstorage_manager import HostKVTaskStatus
from reckv.compat.kvcache_config import get_kvcache_config
from reckv.compat.kvcache_manager import KVCacheManager
from reckv.compat.kvcache_metadata import copy_kvcache_metadata, get_kvcache_metadata_buffer
from torch_hstu import Hstu

LAYERS, HEADS, HEAD_DIM, PAGE, PAGES = 3, 4, 128, 32, 512


def make_manager(**changes):
    settings = {
        "num_layers": LAYERS,
        "num_heads": HEADS,
        "head_dim": HEAD_DIM,
        "page_size": PAGE,
        "offload_chunksize": 128,
        "num_primary_cache_pages": PAGES,
        "num_buffer_pages": 0,
        "host_capacity_per_layer": 80 << 20,
        "max_batch_size": 8,
        "max_seq_len": 2048,
        "dtype": torch.bfloat16,
        "device": "cpu",
        "host_kvstorage_backend": "native",
        "append_only": True,
    }
    return KVCacheManager.from_config(get_kvcache_config(**settings | changes))


def small_manager(**changes):
    return make_manager(num_primary_cache_pages=32, host_capacity_per_layer=4 << 20, **changes)


def true_kv(user, layer, length):
    """Differs for every user, layer, part and position, and is exact in bfloat16."""
    position = torch.arange(length)
    kv = torch.zeros(2, length, HEADS, HEAD_DIM, dtype=torch.bfloat16)
    kv[:, :, 0, 0], kv[:, :, 1, 1] = position // 64, position % 64
    kv[:, :, 2], kv[0, :, 3], kv[1, :, 3] = user, layer, -1 - layer
    return kv


def offsets(lengths):
    return [0, *itertools.accumulate(lengths)]


def whole_pages(lengths):
    return [length // PAGE * PAGE for length in lengths]


def look(manager, users, lengths, **tokens):
    return manager.lookup_kvcache(torch.tensor(users), torch.tensor(lengths), **tokens)


def cached(manager, user, length, **tokens):
    return look(manager, [user], [length], **tokens)[1].cached_lengths.item()


def serve(manager, users, lengths, **tokens):
    """One batch, in their order of calls. Checks the metadata and every K and V on the way."""
    index, found = look(manager, users, lengths, **tokens)
    metadata = manager.allocate_kvcache(index, found)
    handle = manager.onboard_launch(index, found, metadata)
    assert metadata.kv_onload_handle is handle
    if handle.backend == "flexkv" and handle.status is not HostKVTaskStatus.SKIPPED:
        assert manager.onboard_wait(index, handle).ready

    starts = found.cached_lengths.tolist()
    new = [range(start, length) for start, length in zip(starts, lengths, strict=True)]
    assert metadata.kv_indptr.tolist() == offsets(-(-length // PAGE) for length in lengths)
    assert metadata.kv_last_page_len.tolist() == [(n - 1) % PAGE + 1 for n in lengths]
    assert metadata.total_history_lengths.tolist() == lengths
    assert metadata.total_history_offsets.tolist() == offsets(lengths)
    assert metadata.new_history_offsets.tolist() == offsets(map(len, new))
    assert metadata.new_history_nnz == metadata.new_history_nnz_cuda.item() == sum(map(len, new))
    assert metadata.position.tolist() == [position for span in new for position in span]
    assert metadata.batch_indices.tolist() == [row for row, span in enumerate(new) for _ in span]
    assert metadata.max_seqlen == max(lengths)
    assert len(metadata.metadata_gpu_buffer) == 5 * len(users) + 4 + 2 * metadata.new_history_nnz

    pool, device = manager.gpu_kvcache_mgr, metadata.kv_indices.device
    pages = metadata.kv_indices.tensor_split(metadata.kv_indptr[1:-1].tolist())
    for layer in range(LAYERS):
        truth = [true_kv(user, layer, n).to(device) for user, n in zip(users, lengths, strict=True)]
        k, v = torch.cat([kv[:, start:] for kv, start in zip(truth, starts, strict=True)], 1)
        pool.put(k, v, layer, metadata)
        handle.stream_wait_layer(layer)
        for kv, own, last in zip(truth, pages, metadata.kv_last_page_len, strict=True):
            assert torch.equal(torch.stack(pool.get(own, last, layer)), kv)
    manager.offload_try_wait()
    assert manager.offload_launch(index, metadata).handle is not None
    manager.offload_flush()
    assert len(manager.ongoing_offload_tasks) == 0
    return found, metadata, handle


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "flexkv"])
def test_the_five_phases(backend, device):
    manager = make_manager(host_kvstorage_backend=backend, device=device)
    assert manager.gpu_kvcache_mgr.gpu_kvcache_tensor.shape == (3, PAGES, 2, PAGE, HEADS, HEAD_DIM)
    users, others = list(range(8)), list(range(8, 16))

    def phase(users, lengths, before):
        found, metadata, handle = serve(manager, users, lengths)
        assert found.cached_lengths.dtype == torch.int32
        held = zip(whole_pages(before), lengths, strict=True)
        assert found.cached_lengths.tolist() == [n and n - length % 2 for n, length in held]
        assert found.host_cached_lengths.tolist() == whole_pages(before)
        assert look(manager, users, lengths)[1].host_cached_lengths.tolist() == whole_pages(lengths)
        return found, metadata, handle

    # 1. Cold users.
    first = [700, 128, 336, 624, 486, 358, 716, 537]
    _, metadata, _ = phase(users, first, [0] * 8)
    assert sorted(metadata.kv_indices.tolist()) == list(range(125))
    assert metadata.kv_indptr.tolist() == [0, 22, 26, 37, 57, 73, 85, 108, 125]

    # 2. They grow on the gpu.
    second = [length + 480 for length in first]
    found, metadata, handle = phase(users, second, first)
    assert len(metadata.kv_indices) == 245
    assert found.gpu_cached_lengths.tolist() == whole_pages(first)
    assert (handle.status, handle.handle) == (HostKVTaskStatus.SKIPPED, None)
    assert manager.onboard_wait(None, handle).status is HostKVTaskStatus.UNINITIALIZED

    # 3. They come back from the host.
    manager.evict(torch.tensor(users), for_gpu=True)
    third = [length + 435 for length in second]
    found, _, handle = phase(users, third, second)
    assert found.gpu_cached_lengths.tolist() == [0] * 8
    assert handle.status is HostKVTaskStatus["READY" if backend == "flexkv" else "LAUNCHED"]
    assert handle.metadata["onboard_start_indices"].tolist() == [0] * 8
    assert handle.metadata["onboard_lengths"].tolist() == whole_pages(second)

    # 4. Other users push some of them out.
    phase(others, [1150] * 8, [0] * 8)
    assert manager.cache.stats()["evicted_blocks"]["gpu"] > 0

    # 5. They return from both tiers at once, one of them longer than max_seq_len.
    fifth = [2729, *[length + 400 for length in third[1:]]]
    found, _, handle = phase(users, fifth, third)
    on_gpu = found.gpu_cached_lengths.sum()
    assert 0 < on_gpu < sum(whole_pages(third))
    assert handle.metadata["onboard_lengths"].sum() == sum(whole_pages(third)) - on_gpu

    manager.evict(torch.tensor([0]))  # The defaults do nothing.
    manager.evict(torch.tensor([1]), for_gpu=True)
    manager.evict(torch.tensor([2]), for_host=True)
    _, found = look(manager, users[:3], fifth[:3])
    on_gpu = manager.gpu_kvcache_mgr.lookup(torch.tensor(users[:3])).gpu_cached_lengths
    assert found.host_cached_lengths.tolist() == [*whole_pages(fifth[:2]), 0]
    assert found.gpu_cached_lengths.tolist() == on_gpu.tolist() == [2720, 0, 0]
    assert manager.cache.stats()["leased_blocks"] == 0


def their_forward(model, manager, requests):
    """The candidates follow each user's new tokens, and K and V go in through append_offsets."""
    lengths = [len(model.ids(request)) for request in requests]
    index, found = look(manager, [request["user"] for request in requests], lengths)
    metadata = manager.allocate_kvcache(index, found)
    manager.onboard_launch(index, found, metadata)
    new = [range(*span) for span in zip(found.cached_lengths.tolist(), lengths, strict=True)]
    xs = [model.inputs(*pair) for pair in zip(requests, new, strict=True)]
    skipped = torch.tensor(offsets(len(request["candidates"]) for request in requests))
    pages = metadata.kv_indices.tensor_split(metadata.kv_indptr[1:-1].tolist())
    for layer in range(model.layers):
        projected = [model.project(layer, x) for x in xs]
        _, v, _, k = map(torch.cat, zip(*projected, strict=True))
        manager.gpu_kvcache_mgr.put(k, v, layer, metadata, skipped)
        metadata.kv_onload_handle.stream_wait_layer(layer)
        for h, own in enumerate(pages):
            k, v = metadata.kv_cache_table[layer][own.long()].transpose(0, 1).flatten(1, 2)
            history = k[: lengths[h]], v[: lengths[h]]
            xs[h] = model.attend(layer, xs[h], projected[h], new[h], *history)
    manager.offload_launch(index, metadata)
    return [model.head(x[len(span) :]) for x, span in zip(xs, new, strict=True)]


@pytest.mark.gpu
def test_a_model_written_to_their_api_matches_the_goldens(golden, device, stream):
    model = Hstu(golden.folder, device)
    heads, head_dim = model.heads
    manager = make_manager(
        num_layers=model.layers,
        num_heads=heads,
        head_dim=head_dim,
        dtype=model.dtype,
        device=device,
    )
    for evict in False, True, False:
        answers = their_forward(model, manager, golden.requests)
        for answer, logits in zip(answers, golden.logits, strict=True):
            np.testing.assert_allclose(answer, logits, atol=golden.tolerance)
        manager.offload_flush()
        manager.evict_all(for_gpu=evict)
    tokens = manager.cache.stats()["tokens"]
    assert tokens["gpu"] == tokens["cpu"] > 600


def test_a_lookup_by_user_and_length_needs_append_only():
    manager = small_manager(append_only=False)
    for entrance in manager, manager.backend:
        with pytest.raises(reckv.InvalidArgumentError, match="got no tokens"):
            look(entrance, [7], [100])
    with pytest.raises(reckv.InvalidArgumentError, match="unless append_only is set"):
        manager.gpu_kvcache_mgr.lookup(torch.tensor([7]))


@pytest.mark.parametrize("append_only", [False, True])
def test_with_tokens_an_edited_history_misses(append_only):
    manager = small_manager(append_only=append_only)
    tokens = list(range(100))
    serve(manager, [7], [100], tokens=[tokens])
    assert cached(manager, 7, 100, tokens=[tokens]) == 96
    assert cached(manager, 7, 100, tokens=[[*tokens[:40], -1, *tokens[41:]]]) == 32
    assert cached(manager, 7, 99, tokens=[tokens[1:]]) == 0
    with pytest.raises(reckv.InvalidArgumentError, match=r"lengths \[100\].*\[101\]"):
        cached(manager, 7, 101, tokens=[tokens])


def test_keys_without_tokens_have_a_domain_of_their_own():
    manager = small_manager()
    serve(manager, [7], [100])
    assert [cached(manager, 7, n) for n in (200, 100, 70, 0)] == [96, 96, 64, 0]
    assert cached(manager, 8, 100) == cached(manager, 7 + 2**32, 100) == 0
    own_key = look(manager, [7], [100])[0]._histories[0].tokens
    for tokens in own_key, [7] * 100, range(100):
        assert cached(manager, 7, 100, tokens=[tokens]) == 0


@pytest.mark.parametrize(
    ("before", "after", "hit"),
    [(None, None, 0), ("v1", "v2", 0), ("v1", None, 0), ("v1", "v1", 96)],
)
def test_a_redeploy_hits_only_under_the_same_model_version(ssd, before, after, hit):
    serve(small_manager(extra_configs=ssd, model_version=before), [7], [100])
    found, _, _ = serve(small_manager(extra_configs=ssd, model_version=after), [7], [100])
    assert found.cached_lengths.item() == hit


@pytest.mark.parametrize("everyone", [False, True])
def test_host_eviction_survives_a_kill(ssd, everyone):
    settings = {"extra_configs": ssd, "model_version": "v1"}

    def evict_and_die():
        manager = small_manager(**settings)
        serve(manager, [7, 8], [100, 100])
        manager.evict_all(for_host=everyone)
        manager.evict(torch.tensor([7]), for_host=not everyone)
        signal.raise_signal(signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(target=evict_and_die)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    manager = small_manager(**settings)
    assert [cached(manager, user, 100) for user in (7, 8)] == [0, 0 if everyone else 96]


def test_host_eviction_of_many_users_is_one_forget():
    manager = small_manager()
    serve(manager, [7, 8, 9], [100, 100, 100])
    with mock.patch.object(manager.cache, "forget", wraps=manager.cache.forget) as forget:
        manager.evict(torch.tensor([7, 9]), for_gpu=True, for_host=True)
    forget.assert_called_once()
    assert [cached(manager, user, 100) for user in (7, 8, 9)] == [0, 96, 0]


@pytest.mark.parametrize("everyone", [False, True])
def test_host_eviction_voids_a_batch_under_way(everyone):
    manager = small_manager()
    index, found = look(manager, [7], [100])
    metadata = manager.allocate_kvcache(index, found)
    if everyone:
        manager.evict_all(for_host=True)
    else:
        manager.evict(torch.tensor([7]), for_host=True)
    manager.offload_launch(index, metadata)
    assert cached(manager, 7, 100) == manager.cache.stats()["leased_blocks"] == 0


@pytest.mark.parametrize("backend", ["native", "flexkv"])
def test_a_failed_load_raises_and_the_batch_then_succeeds(backend, ssd, damage_ssd):
    manager = small_manager(extra_configs=ssd, host_kvstorage_backend=backend)
    serve(manager, [7], [300])
    manager.cache.evict("gpu")
    manager.cache.evict("cpu")
    damage_ssd()
    with pytest.raises(reckv.UnavailableError, match="run the batch again"):
        serve(manager, [7], [400])
    assert manager.cache.stats()["leased_blocks"] == 0
    found, _, _ = serve(manager, [7], [400])
    assert found.cached_lengths.item() == 0


def test_a_batch_that_skipped_its_waits_is_not_published():
    manager = small_manager()
    serve(manager, [7], [100])
    manager.evict_all(for_gpu=True)
    index, found = look(manager, [7], [200])
    metadata = manager.allocate_kvcache(index, found)
    with pytest.raises(reckv.InvalidArgumentError, match="0 of 3 layers"):
        manager.offload_launch(index, metadata)
    assert cached(manager, 7, 200) == 96
    assert manager.cache.stats()["leased_blocks"] == 0


def test_a_lookup_that_went_stale_is_corrected_unless_it_was_read():
    manager = small_manager()
    serve(manager, [7], [100])
    unread, read = look(manager, [7], [100]), look(manager, [7], [100])
    assert read[1].cached_lengths.item() == 96
    manager.evict_all(for_host=True)
    with pytest.raises(reckv.UnavailableError, match=r"read as \[96\]"):
        manager.allocate_kvcache(*read)
    assert manager.cache.stats()["leased_blocks"] == 0
    assert manager.allocate_kvcache(*unread).new_history_nnz == 100
    assert unread[1].cached_lengths.item() == 0


def test_members_of_a_batch_never_take_each_others_pages():
    manager = small_manager()
    serve(manager, [1, 2], [500, 500])
    # The pool is full, and the newcomer is first in the batch. One user appears twice.
    found, _, _ = serve(manager, [3, 1, 1], [400, 300, 200])
    assert found.cached_lengths.tolist() == [0, 288, 192]
    with pytest.raises(reckv.ResourceExhaustedError, match="needs 33 pages"):
        serve(manager, [1, 2], [512, 513])


def test_fixed_buffers_for_cuda_graphs_are_padded():
    manager = small_manager()
    fixed = get_kvcache_metadata_buffer(3, 60, 5, device="cpu")
    fixed.metadata_gpu_buffer.fill_(-1)
    _, metadata, _ = serve(manager, [1, 2], [40, 3])
    copy_kvcache_metadata(fixed, metadata)
    assert fixed.kv_indptr.tolist() == [0, 2, 3, 3]
    assert fixed.kv_last_page_len.tolist() == [8, 3, 0]
    assert fixed.position.tolist() == [*range(40), *range(3), *[0] * 17]
    assert fixed.total_history_lengths.tolist() == [-1] * 3

    assert manager.allocate_kvcache(*look(manager, [1], [50]), fixed) is fixed
    assert fixed.new_history_offsets.tolist() == [0, 18, 18, 18]
    assert fixed.total_history_lengths.tolist() == [50, 0, 0]
    with pytest.raises(reckv.InvalidArgumentError, match="needs 61 entries"):
        manager.allocate_kvcache(*look(manager, [5], [61]), fixed)


def test_their_settings_become_options(tmp_path):
    options = small_manager(onload_timeout_ms=250).cache.options
    assert (options["cpu_cache_gb"], options["load_timeout_ms"]) == (12 / 1024, 250)

    file = tmp_path / "flexkv.yml"
    file.write_text("cpu_cache_gb: 0.02\nenable_gds: false\n")
    for extra, host_blocks in [
        ({"flexkv_num_cpu_blocks": 64, "flexkv_as_batch": True}, 64),
        ({"flexkv_num_cpu_blocks": 64, "flexkv_config_path": str(file)}, 106),
    ]:
        manager = small_manager(host_kvstorage_backend="flexkv", extra_configs=extra)
        # A block takes a little more on the host, for its checksums.
        assert 0 <= host_blocks - manager.cache.stats()["capacity_blocks"]["cpu"] <= 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"host_kvstorage_backend": "redis"}, "host_kvstorage_backend is 'redis'"),
        ({"append_only": "false"}, "append_only is 'false'"),
        ({"page_size": 0}, "page_size is 0"),
        ({"extra_configs": {"flexkv_mode": "server_client"}}, "shared between processes"),
        ({"extra_configs": {"flexkv_config_pth": "a.yml"}}, "flexkv_config_path"),
        ({"extra_configs": {"ssd_cache_bg": 1}}, "ssd_cache_gb"),
    ],
)
def test_a_bad_setting_is_named(change, message):
    with pytest.raises(reckv.InvalidArgumentError, match=message):
        small_manager(**change)
