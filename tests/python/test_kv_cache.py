import gc
import os
import pathlib
import threading
import time

import numpy as np
import pytest
import torch

import reckv
from torch_hstu import DTYPES, Hstu

LAYOUT = reckv.KvLayout(num_layers=2, num_heads=1, head_dim=8, dtype="fp32", model_version="toy")


def open_cache(model, **options):
    return reckv.KvCache(
        reckv.KvLayout(model.layers, *model.heads, model.config["dtype"], "torch"), **options
    )


def run_layers(model, requests, step):
    """The candidates' hidden states, or None for a replan."""
    pool = torch.from_dlpack(step.pool)
    indices, indptr, last_page_len = map(torch.from_dlpack, step.page_tables)
    size = pool.shape[3]
    pages = indices.long().tensor_split(indptr[1:-1].tolist())
    new = [[p for span in spans for p in span] for spans in step.plan.compute]
    xs = [model.inputs(*pair) for pair in zip(requests, new, strict=True)]
    for layer in range(model.layers):
        projected = [model.project(layer, x) for x in xs]
        for own, positions, (_, v, _, k) in zip(pages, new, projected, strict=True):
            at = torch.tensor(positions, dtype=torch.long, device=pool.device)
            pool[layer, own[at // size], :, at % size] = torch.stack([k, v], 1)[: len(at)]
        if (ready := step.wait_layer(layer)) is None:
            return None
        for h, own in enumerate(pages):
            length = max(len(own) - 1, 0) * size + last_page_len[h]
            k, v = torch.from_dlpack(ready)[own].transpose(0, 1).flatten(1, 2)[:, :length]
            xs[h] = model.attend(layer, xs[h], projected[h], new[h], k, v)
    return [x[len(positions) :] for x, positions in zip(xs, new, strict=True)]


def check_goldens(model, golden, cache, **begin):
    """Scores the golden requests as one batch over the cache's pages, and gives the last plan."""
    batch = [(request["user"], model.ids(request)) for request in golden.requests]
    with cache.begin(batch, **begin) as step:
        while (states := run_layers(model, golden.requests, step)) is None:
            pass
        step.commit()
    for x, logits in zip(states, golden.logits, strict=True):
        np.testing.assert_allclose(model.head(x), logits, atol=golden.tolerance)
    return step.plan


def fill(cache, user, tokens):
    """Commits a history whose K and V are its tokens."""
    with cache.begin([(user, tokens)]) as step:
        values = np.array(tokens, np.float32).reshape(-1, 1, 32, 1, 1)
        np.from_dlpack(step.pool)[:, step.plan.kv_indices] = values
        step.commit()


@pytest.mark.gpu
def test_own_attention_matches_the_goldens_from_every_tier(golden, small, ssd, device, stream):
    model = Hstu(golden.folder, device)
    whole_pages = len(model.ids(golden.longest)) // 32 * 32
    with open_cache(model, **small, **ssd) as cache:
        assert check_goldens(model, golden, cache).tokens[-1]["computed"] > whole_pages
        for source, evicted in ("gpu", []), ("cpu", ["gpu"]), ("ssd", ["gpu", "cpu"]):
            cache.flush()
            for tier in evicted:
                cache.evict(tier)
            plan = check_goldens(model, golden, cache)
            assert plan.tokens[-1][source] == whole_pages
            assert plan.loading == bool(evicted)
            assert plan.sources[-2] == reckv.Source[source.upper()]
        cache.flush()
        assert cache.stats()["leased_blocks"] == 0


@pytest.mark.gpu
def test_a_damaged_disk_means_a_replan_and_the_same_logits(context, small, ssd, damage_ssd, device):
    model = Hstu(context.folder, device)
    with open_cache(model, **small, **ssd) as cache:
        check_goldens(model, context, cache)
        cache.flush()
        cache.evict("gpu")
        cache.evict("cpu")
        damage_ssd()
        assert check_goldens(model, context, cache).tokens[-1]["ssd"] == 0
        stats = cache.stats()
        assert 1 <= stats["replans"] <= 2 and stats["corrupt_blocks"] > 0


@pytest.mark.parametrize("prefix_only", [False, True])
def test_a_hole_is_computed_alone_unless_a_prefix_is_asked_for(context, small, prefix_only):
    model = Hstu(context.folder)
    request = context.longest
    length = len(model.ids(request))
    front = request | {"items": request["items"][:100], "actions": request["actions"][:100]}
    with open_cache(model, **small | {"cpu_cache_gb": 0}, share_prefixes=True) as cache:
        with cache.begin([(99, model.ids(front))]) as step:
            run_layers(model, [front], step)
            step.commit()
        check_goldens(model, context, cache)
        cache.forget(99)
        plan = check_goldens(model, context, cache, prefix_only=prefix_only)
    around_the_hit = [range(192), range(length // 32 * 32, length)]
    assert plan.compute[-1] == ([range(length)] if prefix_only else around_the_hit)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_pool_is_shared_and_not_copied(small, dtype, device):
    cache = reckv.KvCache(reckv.KvLayout(3, 2, 5, dtype, "toy"), **small, page_size=4)
    with cache.begin([(1, range(9)), (2, [])]) as step:
        pool = torch.from_dlpack(step.pool)
        assert (pool.device.type, pool.dtype, pool.is_contiguous()) == (device, DTYPES[dtype], True)
        assert step.device == str(pool.device)
        assert pool.shape == (3, cache.stats()["capacity_blocks"]["gpu"], 2, 4, 2, 5)
        assert torch.from_dlpack(step.wait_layer(2)).data_ptr() == pool[2].data_ptr()
        tables = [torch.from_dlpack(table) for table in step.page_tables]
        assert {(table.dtype, table.device) for table in tables} == {(torch.int32, pool.device)}
        assert [t.tolist() for t in tables] == [step.plan.kv_indices.tolist(), [0, 3, 3], [1, 0]]
        assert torch.from_dlpack(step.page_tables.kv_indptr).data_ptr() == tables[1].data_ptr()


def test_a_tensor_keeps_its_memory_alive(small, ssd):
    cache = reckv.KvCache(LAYOUT, **small, **ssd)
    step = cache.begin([(1, range(64))])
    pool, indptr = torch.from_dlpack(step.pool), np.from_dlpack(step.page_tables.kv_indptr)
    pool.fill_(3)
    step.cancel()
    assert cache.stats()["leased_blocks"] == 0
    cache.close()
    del cache, step
    gc.collect()
    assert pool.eq(3).all() and indptr.tolist() == [0, 2]

    # The folder's lock shows whether the cache is still there.
    with pytest.raises(reckv.Error, match="ssd"):
        reckv.KvCache(LAYOUT, **small, **ssd)
    del pool
    reckv.KvCache(LAYOUT, **small, **ssd)


def test_a_step_that_is_not_committed_publishes_nothing_and_leaks_nothing(small):
    cache = reckv.KvCache(LAYOUT, **small)
    with pytest.raises(ZeroDivisionError), cache.begin([(1, range(256))]) as step:
        assert cache.stats()["leased_blocks"] == 8
        raise ZeroDivisionError
    cache.begin([(1, range(256))])  # Dropped at once.
    stats = cache.stats()
    assert stats["leased_blocks"] == stats["blocks"]["gpu"] == 0
    for late in step.commit, lambda: step.wait_layer(0), lambda: step.pool:
        with pytest.raises(reckv.InvalidArgumentError, match="step has ended"):
            late()


def test_a_commit_is_refused_until_every_layer_was_waited_for(small):
    cache = reckv.KvCache(LAYOUT, **small)
    fill(cache, 1, range(128))
    cache.evict("gpu")
    with cache.begin([(1, range(128))]) as step:
        first = np.from_dlpack(step.wait_layer(0))[step.plan.kv_indices]
        assert first[:, 1, :, 0, 0].ravel().tolist() == list(range(128))
        with pytest.raises(reckv.InvalidArgumentError, match="only 1 of 2 layers"):
            step.commit()


@pytest.fixture
def damaged(small, ssd):
    cache = reckv.KvCache(LAYOUT, **small, **ssd)
    fill(cache, 1, range(128))
    cache.flush()
    cache.evict("gpu")
    cache.evict("cpu")
    os.truncate(pathlib.Path(ssd["ssd_cache_dir"]) / "reckv.data", 4096)
    return cache


@pytest.mark.parametrize("rereads", [False, True])
def test_a_replanned_step_stores_only_if_the_plan_was_read_before_the_restart(damaged, rereads):
    with damaged.begin([(1, range(128))]) as step:
        while step.wait_layer(0) is None:
            assert not rereads or step.plan.compute[0]
        assert step.plan.compute == [[range(128)]]
        step.wait_layer(1)
        step.commit()
    assert damaged.stats()["blocks"]["gpu"] == (4 if rereads else 0)


def test_a_commit_is_refused_if_the_new_plan_was_never_read(damaged):
    with damaged.begin([(1, range(128))]) as step:
        assert step.plan.compute == [[]]
        while any(step.wait_layer(layer) is None for layer in range(2)):
            pass
        with pytest.raises(reckv.InvalidArgumentError, match="plan was not read again"):
            step.commit()


def test_a_request_that_arrived_before_forget_stores_nothing(small):
    cache = reckv.KvCache(LAYOUT, **small)
    arrived = time.monotonic()
    cache.forget(1)
    with cache.begin([(1, range(128)), (2, range(1, 161))], arrived=arrived) as step:
        step.commit()
    assert cache.stats()["blocks"]["gpu"] == 5
    with pytest.raises(reckv.InvalidArgumentError, match="time.monotonic"):
        cache.begin([], arrived=time.time())


def cache_of_users(small, count):
    """User u owns 4 + u blocks."""
    cache = reckv.KvCache(LAYOUT, **small)
    with cache.begin([(user, range(user, 128 + 33 * user)) for user in range(count)]) as step:
        step.commit()
    return cache


@pytest.mark.parametrize("kind", [list, set, iter, np.array, np.uint8, torch.tensor])
def test_forget_takes_many_users(small, kind):
    cache = cache_of_users(small, 3)
    cache.forget(kind([]))
    assert cache.stats()["blocks"]["gpu"] == 4 + 5 + 6
    cache.forget(kind([2, 0, 2, 99]))
    assert cache.stats()["blocks"]["gpu"] == 5


@pytest.mark.parametrize("kind", [int, np.int32, np.array, torch.tensor])
def test_forget_takes_one_user(small, kind):
    cache = cache_of_users(small, 2)
    cache.forget(kind(1))
    assert cache.stats()["blocks"]["gpu"] == 4


@pytest.mark.parametrize(
    "bad", [None, "0", b"\0", [0, 1.0], [0, True], [0, 2**63], [[0]], np.zeros(1), np.ones(1, bool)]
)
def test_one_bad_user_forgets_nobody(small, bad):
    cache = cache_of_users(small, 2)
    with pytest.raises(reckv.InvalidArgumentError, match="user.* is .*; give a whole number"):
        cache.forget(bad)
    assert cache.stats()["blocks"]["gpu"] == 4 + 5


def test_transfer_threads_is_a_keyword(small):
    assert reckv.KvCache(LAYOUT, transfer_threads=2, **small).options["transfer_threads"] == 2
    with pytest.raises(reckv.InvalidArgumentError, match="transfer_threads is .*-1"):
        reckv.KvCache(LAYOUT, transfer_threads=-1, **small)


def test_begin_waits_for_room_without_the_gil(small):
    cache = reckv.KvCache(LAYOUT, **small)
    everything = [(1, np.arange(cache.stats()["capacity_blocks"]["gpu"] * 32))]
    with pytest.raises(reckv.ResourceExhaustedError, match="split it"):
        cache.begin([*everything, (2, [5])])
    holder = cache.begin(everything)
    with pytest.raises(reckv.ResourceExhaustedError, match="other steps"):
        cache.begin([(2, [5])], max_wait_ms=0)
    threading.Timer(0.05, holder.cancel).start()
    assert cache.begin([(2, [5])], max_wait_ms=20_000).plan.compute == [[range(1)]]


def test_a_cost_lets_the_cache_choose_to_recompute(small, ssd):
    cache = reckv.KvCache(LAYOUT, **small | {"restore": "auto"}, **ssd)
    fill(cache, 1, range(256))
    cache.flush()
    cache.evict("gpu")
    cache.evict("cpu")
    free = reckv.ComputeCost(seconds_per_token=1e-15)
    assert cache.begin([(1, range(256))], cost=free).plan.tokens[0]["computed"] == 256
    cache.prefetch(1, range(256))
    cache.flush()
    assert cache.begin([(1, range(256))]).plan.tokens[0]["cpu"] == 256


def test_only_the_bits_of_a_token_count(small):
    cache = reckv.KvCache(LAYOUT, **small)
    fill(cache, 1, [-1] * 128)
    for same in [2**64 - 1, -1] * 64, np.full(128, -1, np.int8), torch.full((128,), -1):
        assert cache.begin([reckv.History(1, same)]).plan.tokens[0]["gpu"] == 128
    assert cache.begin([(1, [2**32 - 1] * 128)]).plan.tokens[0]["gpu"] == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cache: cache.begin([(1, [0.5])]), r"batch\[0\]: tokens\[0\] is 0.5"),
        (lambda cache: cache.begin([(1, [2**64])]), "whole number"),
        (lambda cache: cache.begin([[1, 2, 3]]), r"batch\[0\] is .*\(user, tokens\)"),
        (lambda cache: cache.begin((1, [2, 3])), r"batch\[0\] is 1"),
        (lambda cache: cache.begin([], max_wait_ms=-1), "max_wait_ms is -1"),
        (lambda cache: cache.begin([], cost=reckv.ComputeCost(-1)), "cost is"),
        (lambda cache: cache.begin([], stream="main"), "stream is 'main'"),
        (lambda cache: cache.begin([]).wait_layer(2), "layer is 2.*0 to 1"),
        (lambda cache: cache.evict("disk"), "tier is 'disk'"),
        (lambda _: reckv.KvCache(reckv.KvLayout(2, 1, 8)), "model_version"),
        (lambda _: reckv.KvCache(reckv.KvLayout(2, 0, 8, "fp32", "v")), "num_heads is 0"),
        (lambda _: reckv.KvCache(reckv.KvLayout(2, 1, 8, "int8", "v")), "dtype is 'int8'"),
        (lambda _: reckv.KvCache("models/ranker"), "Model or a KvLayout"),
    ],
)
def test_bad_arguments_are_named(small, call, message):
    with pytest.raises(reckv.InvalidArgumentError, match=message):
        call(reckv.KvCache(LAYOUT, **small))
