"""An attached model's cached scores equal its uncached ones, whatever has changed."""

import copy
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import reckv
from ranking_gr import IDS, History, RankingGR, make_batch
from reckv.compat import attach


def history(events=50, context=2, seed=0):
    draw = random.Random(seed)
    items, actions = (draw.choices(range(IDS), k=100)[:events] for _ in range(2))
    return History({"a": [i % IDS for i in range(context)]} if context else {}, items, actions)


def call(model, histories, users=None, batch=None, **shape):
    users = torch.tensor(users or [7] * len(histories), device=model.device)
    lengths = torch.tensor([len(h) for h in histories], device=model.device)
    batch = batch or make_batch(histories, **shape, device=model.device)
    return model.forward_with_kvcache(batch, users, lengths)


def check(model, *histories, users=None, **shape):
    """Compares with the uncached scores, and returns where each history resumed."""
    cached = call(model, histories, users, **shape)
    uncached = model.forward_nokvcache(make_batch(histories, **shape))
    torch.testing.assert_close(cached, uncached, atol=1e-4, rtol=0)
    if model.device != "cpu":  # A GPU's blocks are published a moment after the call.
        model.dense_module.kvcache.offload_flush()
    return model.resumed_at


def edited(ids, place):
    return [*ids[:place], (ids[place] + 1) % IDS, *ids[place + 1 :]]


def test_a_model_that_is_not_attached_is_refused():
    with pytest.raises(reckv.InvalidArgumentError, match=r"attach\(model\).*append_only=True"):
        check(RankingGR(), history())


@pytest.mark.parametrize("append_only", [False, True])
@pytest.mark.parametrize("dummy_actions", [False, True])
@pytest.mark.parametrize(
    ("change", "resumed"),
    [
        pytest.param(lambda h: history(60), 96, id="grown"),
        pytest.param(lambda h: history(40), 64, id="shortened"),
        pytest.param(lambda h: History(h.context, h.items[1:], h.actions[1:]), 0, id="slid"),
        pytest.param(lambda h: history(seed=1), 0, id="another day"),
        pytest.param(lambda h: replace(h, items=edited(h.items, 20)), 32, id="item"),
        pytest.param(lambda h: replace(h, actions=edited(h.actions, 46)), 64, id="action"),
        pytest.param(lambda h: replace(h, context={"a": [0, 2]}), 0, id="context"),
        pytest.param(lambda h: replace(h, context={"b": [0, 1]}), 0, id="other feature"),
        pytest.param(lambda h: History({}, [0, *h.items], [1, *h.actions]), 0, id="same ids"),
    ],
)
def test_a_changed_history_keeps_only_its_unchanged_pages(
    change, resumed, dummy_actions, append_only
):
    model = attach(RankingGR(append_only=append_only))
    model.dense_module._hstu_block._preprocessor.takes_dummy_actions = dummy_actions
    check(model, history(), dummy_actions=dummy_actions)
    assert check(model, change(history()), dummy_actions=dummy_actions) == [resumed]


def test_an_id_that_moves_to_another_context_feature_misses():
    model = attach(RankingGR())
    check(model, replace(history(), context={"a": [1, 2], "b": [3]}))
    assert check(model, replace(history(), context={"a": [1], "b": [2, 3]})) == [0]


@pytest.mark.gpu
@pytest.mark.parametrize("tier", ["gpu", "cpu"])
@pytest.mark.parametrize("context", [0, 1, 5, 31, 32, 33, 40, 64, 65, 131])
def test_no_context_is_cut_however_long(context, tier, device):
    model = attach(RankingGR(device=device))
    manager = model.dense_module.kvcache
    for events in [0, 0, 1, 4, 4, 50] if context else [4, 50]:
        [resumed] = check(model, history(events, context))
        assert resumed == 0 or resumed >= context
        manager.offload_flush()
        manager.evict_all(for_gpu=tier == "cpu")
    assert check(model, history(51, context)) == [(context + 100) // 32 * 32 - context % 2]
    assert manager.cache.stats()["leased_blocks"] == 0


def test_one_user_twice_in_a_batch_beside_a_longer_context():
    model = attach(RankingGR())
    batch = history(context=1), history(context=1, seed=1), history(4, context=40)
    assert check(model, *batch, users=[7, 7, 8]) == [0, 0, 0]
    assert check(model, *batch, users=[7, 7, 8]) == [95, 95, 0]


def test_a_divisor_from_the_batch_is_part_of_the_key():
    model = attach(RankingGR())
    assert [check(model, history(), longest=n) for n in (100, 9000)] == [[0], [96]]
    model.dense_module._scaling_seqlen = -1
    assert [check(model, history(), longest=n) for n in (100, 9000, 100)] == [[0], [0], [96]]


def action_table(model):
    return model.sparse_module.static["action"].weight


WRITES = {
    "state dict": lambda m: m.load_state_dict(RankingGR(seed=1).state_dict()),
    "dense data": lambda m: m.dense_module.layers[0].weight.data[-1, -1].add_(1),
    "plain tensor": lambda m: m.dense_module._transposed_weight.neg_(),
    "setting": lambda m: setattr(m.dense_module, "_eps", 0.1),
    "table data": lambda m: action_table(m).data[-1].add_(1),
    "table rows swapped": lambda m: action_table(m).copy_(action_table(m).flip(0)),
    "table replaced": lambda m: setattr(action_table(m), "data", action_table(m) * 2),
    "unread table": lambda m: m.sparse_module.load_checkpoint(1),
    "unread table by itself": lambda m: m.sparse_module.load(1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_weights_that_change_after_attach_miss(write, mode, device):
    with mode():
        model = attach(RankingGR(model_version="v1", device=device))
        assert [check(model, history()) for _ in range(2)] == [[0], [96]]
        WRITES[write](model)
        assert [check(model, history()) for _ in range(2)] == [[0], [96]]


def test_a_table_written_through_an_earlier_numpy_view_misses():
    model = attach(RankingGR())
    view = action_table(model).detach().numpy()
    assert [check(model, history()) for _ in range(2)] == [[0], [96]]
    view += 1
    assert check(model, history()) == [0]


@pytest.mark.parametrize("in_file", [False, True])
def test_model_version_does_not_hide_retrained_weights(ssd, tmp_path, in_file):
    (tmp_path / "left.yml").write_text("model_version: v1\n")
    extra = ssd | ({"flexkv_config_path": tmp_path / "left.yml"} if in_file else {})

    def deploy(seed):
        model = attach(
            RankingGR(seed, extra_configs=extra, model_version=None if in_file else "v1")
        )
        model.sparse_module.load_checkpoint(0)
        resumed = check(model, history())
        model.dense_module.kvcache.offload_flush()
        return resumed

    gc.disable()  # A dropped model must give up its folder at once.
    try:
        assert [deploy(seed) for seed in (0, 1, 0)] == [[0], [0], [96]]
    finally:
        gc.enable()


def test_a_deep_copy_runs_its_own_weights():
    model = attach(RankingGR())
    check(model, history())
    other = copy.deepcopy(model)
    with pytest.raises(reckv.InvalidArgumentError, match="a cache cannot be copied"):
        check(other, history())
    other.dense_module.kvcache = model.dense_module.kvcache
    assert check(other, history()) == [96]
    other.sparse_module.load_checkpoint(1)
    assert [check(m, history()) for m in (other, model)] == [[0], [96]]


def test_attaching_twice_changes_nothing():
    model = attach(RankingGR())
    check(model, history())
    kind = type(model)
    assert type(attach(model)) is kind
    assert check(model, history()) == [96]


def test_a_call_that_goes_around_attach_is_refused():
    model = RankingGR()
    bound_before = model.forward_with_kvcache
    check(attach(model), history())
    with pytest.raises(reckv.InvalidArgumentError, match="got no tokens"):
        bound_before(make_batch([history()]), torch.tensor([7]), torch.tensor([102]))


def test_each_thread_looks_up_its_own_tokens():
    class Meeting(RankingGR):
        barrier = threading.Barrier(2, timeout=60)

        def forward_with_kvcache(self, *arguments):
            self.barrier.wait()
            return super().forward_with_kvcache(*arguments)

    model = attach(Meeting())
    with ThreadPoolExecutor(2) as threads:
        for resumed in [0], [96]:
            results = threads.map(lambda seed: check(model, history(seed=seed)), range(2))
            assert list(results) == [resumed] * 2


def test_a_batch_whose_load_failed_can_be_sent_again(ssd, damage_ssd):
    model = attach(RankingGR(extra_configs=ssd))
    expected, cache = call(model, [history()]), model.dense_module.kvcache.cache
    cache.flush()
    cache.evict("gpu")
    cache.evict("cpu")
    damage_ssd()
    batch = make_batch([history()])
    with pytest.raises(reckv.UnavailableError, match="run the batch again"):
        call(model, [history()], batch=batch)
    torch.testing.assert_close(call(model, [history()], batch=batch), expected)


def test_host_eviction_erases_a_user_under_every_weights(ssd):
    model = attach(RankingGR(extra_configs=ssd))
    manager = model.dense_module.kvcache
    for seed in range(2):
        model.load_state_dict(RankingGR(seed).state_dict())
        check(model, history(), history(seed=1), users=[7, 8])
    manager.offload_flush()
    manager.evict(torch.tensor([7]), for_host=True)
    blocks = manager.cache.stats()["blocks"]
    assert (blocks["gpu"], blocks["cpu"], blocks["ssd"]) == (6, 6, 6)
    assert check(model, history(), history(seed=1), users=[7, 8]) == [0, 96]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.update(time=[[1]]), r"features \['a', 'item', 'action', 'time'\]"),
        (lambda rows: rows.update(a=rows.pop("a")), "in that order"),
        (lambda rows: [feature.append([]) for feature in rows.values()], "2 rows for 1 user_ids"),
        (lambda rows: rows["action"][0].pop(), r"has \[52, 49\] ids"),
        (lambda rows: rows.update(a=[[]]), r"is \[102\], but the batch holds \[100\]"),
        (lambda rows: rows["action"][0].extend([0, 0]), "made 106 rows of 104"),
    ],
)
def test_a_batch_that_cannot_be_keyed_is_refused_and_stores_nothing(spoil, message):
    model, batch = attach(RankingGR()), make_batch([history()])
    spoil(batch.features.rows)
    with pytest.raises(reckv.InvalidArgumentError, match=message) as caught:
        call(model, [history()], batch=batch)
    stats = model.dense_module.kvcache.cache.stats()
    assert (stats["leased_blocks"], stats["blocks"]["gpu"]) == (0, 0), caught


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: delattr(m.dense_module, "kvcache"), "built with a kvcache_config"),
        (lambda m: setattr(m, "forward_with_kvcache", print), "before anything wraps it"),
        (lambda m: setattr(m.dense_module, "_use_time_encoding", True), "time of the request"),
    ],
)
def test_a_model_that_cannot_be_attached_is_refused(spoil, message):
    model = RankingGR()
    spoil(model)
    with pytest.raises(reckv.InvalidArgumentError, match=message):
        attach(model)
