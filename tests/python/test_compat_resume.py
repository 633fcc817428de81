"""A model that can resume only between events, over reckv.compat."""

import numpy as np
import pytest
import torch

import reckv
from reckv.compat import KVCacheManager, get_kvcache_config
from reckv.compat.host_kvstorage_manager import HostKVTaskStatus

LAYERS, WIDTH = 3, 8


def make_manager(page_size=32, pages=None, backend="native", **extra):
    config = get_kvcache_config(
        num_layers=LAYERS,
        num_heads=1,
        head_dim=WIDTH,
        page_size=page_size,
        offload_chunksize=page_size,
        num_primary_cache_pages=pages or 1024 // page_size,
        num_buffer_pages=0,
        host_capacity_per_layer=4 << 20,
        max_batch_size=8,
        max_seq_len=512,
        dtype=torch.float32,
        device="cpu",
        host_kvstorage_backend=backend,
        extra_configs=extra,
        append_only=True,
    )
    return KVCacheManager.from_config(config)


def look(manager, lengths):
    """`lengths` maps each user to a count of tokens."""
    return manager.lookup_kvcache(torch.tensor(list(lengths)), torch.tensor(list(lengths.values())))


def begin(manager, index, found):
    metadata = manager.allocate_kvcache(index, found)
    return metadata, manager.onboard_launch(index, found, metadata)


def demote(manager, tier):
    """Leaves `tier` as the highest that holds anything."""
    manager.offload_flush()
    for above in {"gpu": [], "cpu": ["gpu"], "ssd": ["gpu", "cpu"]}[tier]:
        manager.cache.evict(above)


class EventModel:
    """Scores one candidate after a user's context tokens and events."""

    def __init__(self, context, event_tokens=2):
        self.context, self.event_tokens = context, event_tokens
        generator = torch.Generator().manual_seed(0)
        self.embeddings = torch.randn(8, 256, WIDTH, generator=generator)
        self.weights = torch.randn(LAYERS, 3, WIDTH, WIDTH, generator=generator) / WIDTH**0.5

    def length(self, events):
        return self.context + events * self.event_tokens

    def uncached(self, user, length):
        x = self._inputs(user, 0, length)
        for weights in self.weights:
            q, k, v = x @ weights
            x = self._attend(x, q, k[:length], v[:length])
        return x[-1]

    def check(self, manager, events):
        """Serves a batch, given each user's count of events, and returns its cached lengths."""
        lengths = {user: self.length(count) for user, count in events.items()}
        return self.finish(manager, *look(manager, lengths))

    def finish(self, manager, index, found):
        metadata, loads = begin(manager, index, found)
        if loads.backend == "flexkv":
            manager.onboard_wait(index, loads)
        assert metadata.new_history_nnz > 0, "a kernel cannot be launched on an empty grid"
        users, lengths = index.user_ids.tolist(), index.seq_lengths.tolist()
        starts = found.cached_lengths.tolist()
        xs = [self._inputs(*history) for history in zip(users, starts, lengths, strict=True)]
        pages = metadata.kv_indices.tensor_split(metadata.kv_indptr[1:-1].long())
        pool = manager.gpu_kvcache_mgr
        for layer, weights in enumerate(self.weights):
            _, k, v = (torch.cat(xs) @ weights).unsqueeze(2)
            pool.put(k, v, layer, metadata, append_offsets=torch.arange(len(users)))
            loads.stream_wait_layer(layer)
            for h, x in enumerate(xs):
                k, v = pool.get(pages[h], metadata.kv_last_page_len[h], layer)
                xs[h] = self._attend(x, x @ weights[0], k[:, 0], v[:, 0])
        manager.offload_launch(index, metadata)
        for x, user, length in zip(xs, users, lengths, strict=True):
            np.testing.assert_allclose(x[-1], self.uncached(user, length), atol=1e-4)
        return starts

    def _inputs(self, user, start, length):
        """Drops the context whole or not at all, and then whole events."""
        first = start and self.length(max(start - self.context, 0) // self.event_tokens)
        assert first == start, f"cannot resume at {start} after {self.context} context tokens"
        return self.embeddings[user, [*range(start, length), -1]]

    def _attend(self, x, q, k, v):
        """The rows of x are the history's last tokens, and then the candidate."""
        own = torch.arange(len(k) + 1 - len(x), len(k) + 1)[:, None]
        scores = (q @ k.T).masked_fill(torch.arange(len(k)) > own, -torch.inf)
        return torch.tanh(x + scores.softmax(1) @ v)


@pytest.mark.parametrize("tier", ["gpu", "cpu", "ssd"])
@pytest.mark.parametrize("page_size", [32, 7, 1])
@pytest.mark.parametrize(("context", "event_tokens"), [(0, 2), (1, 2), (5, 2), (6, 2), (1, 1)])
def test_a_history_resumes_between_events(context, event_tokens, page_size, tier, ssd):
    manager = make_manager(page_size, **ssd if tier == "ssd" else {})
    model = EventModel(context, event_tokens)
    on_boundary = next((n for n in range(50, 82) if model.length(n) % page_size == 0), 64)
    held = 0
    for events in 40, 41, 41, on_boundary, on_boundary, 100:
        [cached] = model.check(manager, {1: events})
        assert held - 2 <= cached <= held
        held = model.length(events) // page_size * page_size
        demote(manager, tier)
    stats = manager.cache.stats()
    assert stats["tokens"][tier] >= 5 * 32
    assert stats["leased_blocks"] == 0


@pytest.mark.parametrize("backend", ["native", "flexkv"])
def test_each_member_of_a_mixed_batch_resumes_at_its_own_event(backend, ssd):
    manager, model = make_manager(backend=backend, **ssd), EventModel(context=5)
    for user, tier in (1, "ssd"), (2, "cpu"), (3, "gpu"):
        model.check(manager, {user: 20 * user})
        demote(manager, tier)
    assert model.check(manager, {4: 30, 3: 60, 5: 0, 2: 70, 1: 21}) == [0, 95, 0, 63, 31]
    tokens = manager.cache.stats()["tokens"]
    assert (tokens["ssd"], tokens["cpu"], tokens["gpu"]) == (32, 64, 96)


@pytest.mark.parametrize("extra", [{}, {"prefix_cache_min_tokens": 0}])
@pytest.mark.parametrize("context", [5, 6, 29, 30])
def test_a_history_never_resumes_inside_its_context(context, extra):
    manager, model = make_manager(page_size=4, **extra), EventModel(context)
    for events in 0, 1, 1, 2, 2, 20:
        model.check(manager, {1: events})
    assert model.check(manager, {1: 21})[0] >= 40


def test_a_batch_with_nothing_new_repeats_one_event():
    manager, model = make_manager(), EventModel(context=0)
    model.check(manager, {1: 16, 2: 32})
    assert model.check(manager, {1: 16, 2: 32}) == [32, 62]
    assert model.check(manager, {1: 17, 2: 32}) == [32, 64]


@pytest.mark.parametrize("tier", ["gpu", "cpu"])
def test_a_recomputed_token_is_never_written_to_a_cached_page(tier):
    manager, model = make_manager(), EventModel(context=1)
    model.check(manager, {1: 40})
    demote(manager, tier)
    index, found = look(manager, {1: 83})
    metadata, loads = begin(manager, index, found)
    assert metadata.position.tolist() == list(range(63, 83))
    rubbish = torch.full((20, 1, WIDTH), torch.nan)
    for layer in range(LAYERS):
        loads.stream_wait_layer(layer)
        manager.gpu_kvcache_mgr.put(rubbish, rubbish, layer, metadata)
    # An even length resumes at 64, and so reads the token that the open batch has recomputed.
    assert EventModel(context=0).check(manager, {1: 41}) == [64]


@pytest.mark.parametrize(("floor", "cached"), [(0, 63), (64, 63), (65, 0)])
def test_a_lookup_gives_the_length_that_allocation_will(floor, cached):
    manager, model = make_manager(prefix_cache_min_tokens=floor), EventModel(context=1)
    model.check(manager, {1: 40})
    index, found = look(manager, {1: 101})
    assert (found.cached_lengths.item(), found.gpu_cached_lengths.item()) == (cached, 64)
    assert model.finish(manager, index, found) == [cached]


def test_a_hit_that_came_after_the_lookup_resumes_between_events():
    manager, model = make_manager(), EventModel(context=1)
    early = look(manager, {1: 101})
    model.check(manager, {1: 40})
    assert model.finish(manager, *early) == [63]
    assert manager.cache.stats()["leased_blocks"] == 0


def test_a_manager_opened_in_inference_mode_allocates_outside_it():
    with torch.inference_mode():
        manager = make_manager()
        EventModel(context=1).check(manager, {1: 40})
    assert manager.allocate_kvcache(*look(manager, {1: 83})).new_history_nnz == 20


def test_a_batch_that_leaves_no_spare_page_runs_uncached():
    manager, model = make_manager(pages=4), EventModel(context=1)
    model.check(manager, {1: 40})
    assert model.check(manager, {1: 41}) == [63]
    index, found = look(manager, {1: 101})
    assert found.cached_lengths.item() == 0
    assert model.finish(manager, index, found) == [0]


@pytest.mark.parametrize("order", [[2], [2, 1, 0], [0, 2, 2, 1], [1, "all", 0], ["all", "all", 2]])
def test_layers_may_be_waited_for_in_any_order(order, monkeypatch):
    manager, model = make_manager(), EventModel(context=1)
    model.check(manager, {1: 40})
    pool = manager.gpu_kvcache_mgr
    pages = manager.allocate_kvcache(*look(manager, {1: 66})).kv_indices
    truth = pool.gpu_kvcache_tensor[:, pages[:2].long(), :, :31]
    demote(manager, "cpu")
    pool.gpu_kvcache_tensor.zero_()

    waited = []
    wait_layer = reckv.Step.wait_layer
    monkeypatch.setattr(
        reckv.Step, "wait_layer", lambda step, n: waited.append(n) or wait_layer(step, n)
    )
    index, found = look(manager, {1: 83})
    metadata, loads = begin(manager, index, found)
    with pytest.raises(reckv.InvalidArgumentError, match="layer is 3"):
        loads.stream_wait_layer(LAYERS)
    for layer in order:
        if layer == "all":
            assert manager.onboard_wait(index, loads).ready
        else:
            loads.stream_wait_layer(layer)
    assert list(dict.fromkeys(waited)) == [0, 1, 2]
    assert torch.equal(pool.gpu_kvcache_tensor[:, metadata.kv_indices[:2].long(), :, :31], truth)
    assert manager.offload_launch(index, metadata) is not None


def test_a_batch_whose_load_failed_cannot_be_published(ssd, damage_ssd):
    manager, model = make_manager(**ssd), EventModel(context=1)
    model.check(manager, {1: 40})
    demote(manager, "ssd")
    damage_ssd()
    index, found = look(manager, {1: 201})
    metadata, loads = begin(manager, index, found)
    second = manager.onboard_launch(index, found, metadata)
    for handle in loads, second:
        for layer in range(LAYERS):
            with pytest.raises(reckv.UnavailableError, match="run the batch again"):
                handle.stream_wait_layer(layer)
        assert handle.status is HostKVTaskStatus.FAILED
    with pytest.raises(reckv.UnavailableError, match="run the batch again"):
        manager.offload_launch(index, metadata)
    assert manager.cache.stats()["leased_blocks"] == 0
    assert model.check(manager, {1: 100}) == [0]


@pytest.mark.parametrize("everyone", [False, True])
def test_a_batch_looked_up_before_host_eviction_cannot_undo_it(everyone):
    manager, model = make_manager(), EventModel(context=0)
    early, unrelated = look(manager, {1: 100}), look(manager, {2: 100})
    if everyone:
        manager.evict_all(for_host=True)
    else:
        manager.evict(torch.tensor([1]), for_host=True)
    model.finish(manager, *early)
    model.finish(manager, *unrelated)
    assert model.check(manager, {1: 50, 2: 50}) == [0, 0 if everyone else 96]
    assert model.check(manager, {1: 50, 2: 50}) == [96, 96]


def test_a_batch_looked_up_before_forget_cannot_undo_it():
    manager, model = make_manager(), EventModel(context=0)
    early = look(manager, {1: 100})
    manager.cache.forget(1)
    model.finish(manager, *early)
    assert manager.cache.stats()["blocks"]["gpu"] == 0


def test_a_batch_looked_up_before_host_eviction_misses_the_edited_history():
    manager, before, edited = make_manager(), EventModel(context=0), EventModel(context=0)
    edited.embeddings[1, 3] = 0
    early = look(manager, {1: 100})
    manager.evict(torch.tensor([1]), for_host=True)
    edited.check(manager, {1: 40})
    assert before.finish(manager, *early) == [0]
    assert edited.check(manager, {1: 50}) == [64]
