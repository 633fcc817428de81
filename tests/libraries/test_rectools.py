"""Tiny models that RecTools trained, against its own recommend."""

import contextlib
import copy

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from rectools.dataset import Dataset
from rectools.dataset.context import get_context
from rectools.models import HSTUModel
from rectools.models.nn.transformers.sasrec import SASRecDataPreparator

import reckv

USERS = [907, 15, 330, 42]
EVENTS = [30, 21, 2, 60]  # The last is over session_max_len.
NOW = 1_800_000_000


def make_log():
    random = np.random.default_rng(1)
    rows = []
    for user, events in zip(USERS, EVENTS, strict=True):
        times = 1_700_000_000 + np.cumsum(
            random.integers(1, 10 ** random.integers(1, 7, events) + 1)
        )
        items = 1000 + 7 * random.permutation(80)[:events]
        rows += [(user, item, 1.0, time) for item, time in zip(items, times, strict=True)]
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "weight", "time"])
    return log.assign(datetime=pd.to_datetime(log.time, unit="s"))


LOG = make_log()
EARLIER = LOG[LOG.groupby("user_id").cumcount(ascending=False) > 0]


def trainer():
    off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    plugins = [LightningEnvironment()]  # Or Lightning starts MPI wherever mpi4py is installed.
    return Trainer(max_epochs=3, accelerator="cpu", plugins=plugins, **dict.fromkeys(off, False))


def train(device="cpu", **settings):
    torch.manual_seed(1)
    sizes = {"n_factors": 24, "n_heads": 2, "session_max_len": 40, "lr": 0.05}
    model = HSTUModel(**sizes, get_trainer_func=trainer, recommend_torch_device=device, **settings)
    return model.fit(Dataset.construct(LOG.drop(columns="time")))


@pytest.fixture(
    scope="module",
    params=[
        {},
        {"use_pos_emb": False},
        {
            "use_pos_emb": False,
            "relative_time_attention": False,
            "relative_pos_attention": False,
            "similarity_module_kwargs": {"distance": "dot"},
        },
    ],
    ids=["defaults", "no_positions", "plain"],
)
def model(request, device):
    model = train(device, **request.param)
    model.torch_model.to(device)
    return model


def recommend(model, log):
    context = None
    if model.require_recommend_context:
        now = pd.DataFrame({"user_id": USERS, "datetime": pd.to_datetime(NOW, unit="s")})
        context = get_context(now)
    dataset = Dataset.construct(log.drop(columns="time"))
    return model.recommend(USERS, dataset, k=5, filter_viewed=True, context=context)


def says_why_there_is_no_reuse(model):
    return (
        pytest.warns(match="use_pos_emb=False") if model.use_pos_emb else contextlib.nullcontext()
    )


@pytest.mark.gpu
def test_accelerate(model, small):
    expected = [recommend(model, log) for log in (EARLIER, LOG)]
    with says_why_there_is_no_reuse(model):
        handle = reckv.torch.accelerate(model, **small)
    try:
        with pytest.warns(match="fill session_max_len"):
            for log, own in zip((EARLIER, LOG), expected, strict=True):
                pd.testing.assert_frame_equal(recommend(model, log), own, atol=2e-4, rtol=2e-4)
                handle.cache.flush()
        assert (handle.cache.stats()["tokens"]["gpu"] > 0) == (not model.use_pos_emb)

        handle.forget(USERS[2])  # Its history fills no block.
        assert handle.cache.stats()["blocks"]["gpu"] > 0
        for user in USERS:
            handle.forget(user)
        assert handle.cache.stats()["blocks"]["gpu"] == 0
    finally:
        handle.remove()
    pd.testing.assert_frame_equal(recommend(model, LOG), expected[1])


@pytest.mark.gpu
def test_export(model, small, tmp_path):
    with says_why_there_is_no_reuse(model):
        reckv.torch.export(model, tmp_path / "model")
    exported = reckv.Model(tmp_path / "model", **small)
    cache = reckv.KvCache(exported)
    unknown = LOG.assign(item_id=LOG.item_id.where(LOG.index % 5 != 4, 99_999))
    for log in (EARLIER, LOG, unknown):
        own = recommend(model, log)
        for user, events in log.groupby("user_id"):
            request = {"user": user, "items": events.item_id, "timestamps": events.time}
            request |= {"time": NOW, "retrieve": 5, "exclude_seen": True}
            [answer] = exported.forward_with_kvcache([request], cache)
            items, scores = zip(*answer.ranked, strict=True)
            assert list(items) == list(own.item_id[own.user_id == user])
            np.testing.assert_allclose(scores, own.score[own.user_id == user], atol=2e-4, rtol=2e-4)
        cache.flush()
    assert (cache.stats()["tokens"]["gpu"] > 0) == (not model.use_pos_emb)


def test_an_unfitted_model_is_refused():
    with pytest.raises(reckv.InvalidArgumentError, match="not fitted"):
        reckv.torch.accelerate(HSTUModel())


@pytest.fixture(scope="module")
def reusable():
    return train(use_pos_emb=False)


def test_an_export_says_once_that_long_histories_miss(reusable, small, tmp_path, caplog):
    reckv.torch.export(reusable, tmp_path / "model")
    items = np.tile(reusable.data_preparator.get_known_item_ids().astype(int), 2)

    def misses(**options):
        exported = reckv.Model(tmp_path / "model", **small, **options)
        cache = reckv.KvCache(exported)
        for length in range(40, 51):
            request = {
                "items": items[:length],
                "timestamps": NOW + np.arange(length),
                "retrieve": 1,
            }
            exported.forward_with_kvcache([request], cache)
        assert cache.stats()["misses_changed_start"] == 0
        return cache.stats()["misses_history_cap"]

    assert (misses(), misses(history_stride=5)) == (10, 2)
    [said] = (line for line in caplog.messages if "session_max_len" in line)
    assert "set history_stride to 5: the model then sees only the last 36 to 40 events" in said


@pytest.mark.filterwarnings("ignore:RecKV")
def test_an_export_sorts_late_events_as_the_library_does(model, tmp_path):
    reckv.torch.export(model, tmp_path / "model")
    exported = reckv.Model(tmp_path / "model", device="cpu")
    events = LOG[LOG.user_id == USERS[0]]
    own = recommend(model, LOG).query(f"user_id == {USERS[0]}")[["item_id", "score"]]

    def ranked(items, timestamps):
        request = {"items": items, "timestamps": timestamps, "time": NOW}
        request |= {"retrieve": 5, "exclude_seen": True}
        return exported.forward_nokvcache([request])[0].ranked

    late = events.iloc[[*range(28), 29, 28]]
    np.testing.assert_allclose(ranked(late.item_id, late.time), own, atol=2e-4, rtol=0)
    with pytest.raises(reckv.InvalidArgumentError, match="oldest first"):
        ranked(events.item_id.iloc[::-1], events.time.iloc[::-1])
    with pytest.raises(reckv.InvalidArgumentError, match="timestamps has 29 values"):
        ranked(events.item_id, events.time.iloc[1:])
    if not model.relative_time_attention:
        np.testing.assert_allclose(ranked(events.item_id, []), own, atol=2e-4, rtol=0)


def test_a_mask_of_the_backbones_own_runs_the_librarys_layers(reusable, small, monkeypatch):
    backbone = reusable.torch_model

    def encode_in_a_window(batch, item_embs):
        x = batch["x"]
        mask = ~torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril().triu(-3)
        return backbone.transformer_layers(item_embs[x], x[..., None] != 0, mask, None, batch)

    monkeypatch.setattr(backbone, "encode_sessions", encode_in_a_window)
    own = recommend(reusable, LOG)
    handle = reckv.torch.accelerate(reusable, **small)
    try:
        with pytest.warns(match="masks of its own"):
            pd.testing.assert_frame_equal(recommend(reusable, LOG), own)
    finally:
        handle.remove()


@pytest.mark.filterwarnings("ignore:RecKV")
def test_whole_user_ids_may_be_floats(reusable, small):
    log = LOG.astype({"user_id": float})
    own = recommend(reusable, log)
    handle = reckv.torch.accelerate(reusable, **small)
    try:
        pd.testing.assert_frame_equal(recommend(reusable, log), own, atol=2e-4, rtol=2e-4)
        handle.cache.flush()
        assert handle.forget(USERS[0]) > 0 and handle.forget(float(USERS[1])) > 0
    finally:
        handle.remove()


@pytest.mark.filterwarnings("ignore:RecKV")
def test_a_copy_and_a_new_fit_run_their_own_layers(small):
    model = train(use_pos_emb=False)
    own = recommend(model, LOG)
    handle = reckv.torch.accelerate(model, **small)
    pd.testing.assert_frame_equal(recommend(copy.deepcopy(model), LOG), own)
    model.fit(Dataset.construct(EARLIER.drop(columns="time")))
    with pytest.warns(match="fit has made new layers"):
        recommend(model, LOG)
    assert handle.cache.stats()["tokens"]["computed"] == 0


class OnlyHeavyEvents(SASRecDataPreparator):
    def transform_dataset_u2i(self, dataset, *others):
        dataset = dataset.filter_interactions(dataset.interactions.df.query("weight >= 1").index)
        return super().transform_dataset_u2i(dataset, *others)


class OwnTraining(SASRecDataPreparator):
    def _collate_fn_train(self, batch):
        return super()._collate_fn_train(batch[::-1])


def test_an_export_refuses_a_preparator_that_makes_other_histories(tmp_path):
    model = train(use_pos_emb=False, data_preparator_type=OnlyHeavyEvents)
    with pytest.raises(reckv.InvalidArgumentError, match="OnlyHeavyEvents"):
        reckv.torch.export(model, tmp_path / "model")
    model.data_preparator.__class__ = OwnTraining
    reckv.torch.export(model, tmp_path / "model")
    assert (tmp_path / "model/config.json").exists()


def test_an_export_that_disagrees_leaves_no_folder(reusable, tmp_path, monkeypatch):
    towers = reusable.torch_model.similarity_module
    monkeypatch.setattr(towers, "session_tower_forward", torch.relu)
    with pytest.raises(reckv.InvalidArgumentError, match="scores differ"):
        reckv.torch.export(reusable, tmp_path / "model")
    assert not list(tmp_path.iterdir())
