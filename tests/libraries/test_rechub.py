"""Tiny models that were trained with torch-rechub, against its own forward."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.jit._trace import trace
from torch_rechub.models.generative import HSTUModel

import reckv

GENERATOR = torch.Generator().manual_seed(1)
ITEMS = torch.randint(1, 50, (3, 30), generator=GENERATOR)
TIMES = torch.randint(0, 40_000, (3, 30), generator=GENERATOR).cumsum(1)
SETTINGS = {
    "defaults": {},
    "narrow_values": {"use_time_embedding": False, "dv": 5, "time_bucket_fn": "log"},
    "wide_values": {
        "use_time_embedding": False,
        "dv": 12,
        "tie_embeddings": False,
        "score_norm": "l2",
        "temperature": 0.3,
        "scale_input_embedding": True,
    },
}

pytestmark = pytest.mark.filterwarnings("ignore:RecKV")


def train(**settings):
    torch.manual_seed(1)
    sizes = {"d_model": 24, "n_heads": 2, "n_layers": 2, "dqk": 8, "dv": 8, "max_seq_len": 32}
    model = HSTUModel(50, **sizes | settings)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(5):
        logits = model(ITEMS, TIMES[:, -1:] - TIMES)[:, :-1]
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ITEMS[:, 1:].flatten()).backward()
        optimiser.step()
    return model.eval()


@pytest.fixture(params=SETTINGS)
def model(request, device):
    return train(**SETTINGS[request.param]).to(device)


@torch.no_grad()
def logits(model, events, use_time):
    device = model.token_embedding.weight.device
    ages = TIMES[:, events - 1 : events] - TIMES[:, :events]
    return model(ITEMS[:, :events].to(device), ages.to(device) if use_time else None).cpu()


@pytest.mark.gpu
def test_accelerate(model, small):
    calls = [(25, True), (30, True), (25, False), (30, False)]
    expected = [logits(model, *call) for call in calls]
    handle = reckv.torch.accelerate(model, **small)
    reused = []
    for call, own in zip(calls, expected, strict=True):
        before = handle.cache.stats()["tokens"]["gpu"]
        ours = logits(model, *call)
        torch.testing.assert_close(ours[:, -1], own[:, -1], atol=2e-4, rtol=2e-4)
        assert ours[:, :-1].isnan().all()
        handle.cache.flush()
        reused.append(handle.cache.stats()["tokens"]["gpu"] - before)
    assert reused == [0, 0 if model.use_time_embedding else 3 * 24, 0, 3 * 24]


@pytest.mark.gpu
@pytest.mark.parametrize("use_time", [True, False])
def test_export(model, use_time, small, tmp_path):
    reckv.torch.export(model, tmp_path / "model", use_time=use_time, left_padded_to=0)
    exported = reckv.Model(tmp_path / "model", **small)
    cache = reckv.KvCache(exported)
    for events in (25, 30):
        batch = [
            {"user": user, "items": ITEMS[user, :events], "timestamps": TIMES[user, :events]}
            | {"retrieve": 5}
            for user in range(3)
        ]
        answers = exported.forward_with_kvcache(batch, cache)
        for answer, own in zip(answers, logits(model, events, use_time)[:, -1, 1:], strict=True):
            best = own.topk(5)
            expected = np.column_stack([best.indices + 1, best.values.double()])
            np.testing.assert_allclose(answer.ranked, expected, atol=2e-4, rtol=2e-4)
        cache.flush()


@torch.no_grad()
def test_export_for_padding_on_the_left(tmp_path):
    with torch.enable_grad():
        model = train()
    with pytest.raises(reckv.InvalidArgumentError, match="left_padded_to is missing"):
        reckv.torch.export(model, tmp_path / "model")
    reckv.torch.export(model, tmp_path / "model", use_time=False, left_padded_to=28)
    request = {"items": ITEMS[0, :10], "candidates": range(1, 50)}
    [answer] = reckv.Model(tmp_path / "model", device="cpu").forward_nokvcache([request])
    own = model(torch.nn.functional.pad(ITEMS[:1, :10], (18, 0)))[0, -1, 1:]
    np.testing.assert_allclose(answer.logits[:, 0], own, atol=2e-4, rtol=2e-4)


def test_reckv_score_retrieves(tmp_path):
    model = train()
    reckv.torch.export(model, tmp_path / "model", left_padded_to=0)
    request = {"user": 1, "items": ITEMS[0].tolist(), "timestamps": TIMES[0].tolist()}
    request |= {"retrieve": 3, "exclude_seen": True, "user_vector": True}
    program = Path(sys.executable).with_name("reckv")
    command = [program, "score", "--model-dir", tmp_path / "model", "--device", "cpu", "--no-cache"]
    answer = json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))
    own = logits(model, 30, True)[0, -1]
    unseen = [item for item in own.argsort(descending=True) if item > 0 and item not in ITEMS[0]]
    assert [ranked["item"] for ranked in answer["ranked"]] == unseen[:3]
    assert len(answer["user_vector"]) == 24


@torch.no_grad()
def test_padding(small):
    with torch.enable_grad():
        model = train(use_time_embedding=False)
    padded = ITEMS.clone()
    padded[0, :7] = padded[1, 20:] = padded[2] = 0
    own = model(padded)
    reckv.torch.accelerate(model, **small)
    with pytest.warns(match="padding on the left"):
        ours = model(padded)
    computed = padded == 0
    computed[0, -1] = computed[1, 19] = True
    torch.testing.assert_close(ours[computed], own[computed], atol=2e-4, rtol=2e-4)
    assert ours[~computed].isnan().all()

    padded[0, 12] = 0
    with pytest.raises(reckv.InvalidArgumentError, match="row 0 has padding between"):
        model(padded)


def test_named_users_can_be_forgotten(small):
    model = train(use_time_embedding=False)
    handle = reckv.torch.accelerate(model, **small)
    handle.name_users(["ann", 7, "ann"])
    logits(model, 30, True)
    handle.cache.flush()
    handle.forget("ann")
    assert handle.cache.stats()["blocks"]["gpu"] == 7
    handle.forget(list(torch.tensor([3, 7])))
    assert handle.cache.stats()["blocks"]["gpu"] == 0
    with pytest.raises(reckv.InvalidArgumentError, match="give a whole number"):
        handle.forget(7.5)


@pytest.mark.parametrize("fused", [False, True])
def test_training_goes_on_and_stale_weights_are_refused(small, fused):
    model = train()
    with pytest.warns(match="use_time_embedding=False"):
        handle = reckv.torch.accelerate(model, **small)
    model(ITEMS).sum().backward()
    torch.optim.AdamW(model.parameters(), fused=fused).step()
    with pytest.raises(reckv.InvalidArgumentError, match="changed after"):
        logits(model, 30, True)
    handle.remove()
    assert logits(model, 30, True).isfinite().all()


def test_what_cannot_be_reproduced_is_refused_by_name(small):
    class Adapted(torch.nn.Linear):
        pass

    adapted, hooked = train(), train()
    adapted.hstu_block.layers[1].proj2 = Adapted(16, 24)
    hooked.hstu_block.layers[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    for model, name in [
        (torch.nn.Linear(2, 2), "torch.Linear"),
        (adapted, "Adapted at layers.layers.1.proj2"),
        (hooked, "hook at layers.layers.0"),
    ]:
        with pytest.raises(reckv.InvalidArgumentError, match=name):
            reckv.torch.accelerate(model)


@pytest.mark.parametrize(
    ("part", "setting", "value"),
    [
        ("", "attn_alpha", 0.3),
        ("", "max_seq_len", 64),
        ("norm_attn", "eps", 1e-4),
        ("rab", "time_bucket_divisor", 2.0),
        ("rab", "time_bucket_unit", "seconds"),
    ],
)
def test_layers_whose_settings_differ_are_refused(part, setting, value, small, tmp_path):
    model = train()
    setattr(model.hstu_block.layers[1].get_submodule(part), setting, value)
    with pytest.raises(reckv.InvalidArgumentError, match="states differ from the model's own"):
        reckv.torch.accelerate(model, **small)
    with pytest.raises(reckv.InvalidArgumentError, match="scores differ from the model's own"):
        reckv.torch.export(model, tmp_path / "model", dtype="bf16", left_padded_to=0)
    assert not list(tmp_path.iterdir())


def test_a_model_in_16_bits_is_proven_in_32(small, tmp_path):
    model = train(n_layers=8).bfloat16()
    reckv.torch.export(model, tmp_path / "model", left_padded_to=0)
    handle = reckv.torch.accelerate(model, **small)
    assert logits(model, 30, False)[:, -1].isfinite().all()
    handle.remove()
    model.hstu_block.layers[7].attn_alpha *= 1.1
    with pytest.raises(reckv.InvalidArgumentError, match="rounding explains 0.0002"):
        reckv.torch.accelerate(model, **small)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "autocast", "given", "kept"),
    [
        (torch.float32, False, None, "fp32"),
        (torch.float16, False, None, "fp16"),
        (torch.float32, True, None, "bf16"),
        (torch.bfloat16, False, "fp32", "fp32"),
    ],
)
def test_an_export_takes_the_models_type(weights, autocast, given, kept, device, tmp_path):
    model = train().to(device, weights)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        reckv.torch.export(model, tmp_path / "model", dtype=given, left_padded_to=0)
    assert reckv.Model(tmp_path / "model", device="cpu").kv_layout.dtype == kept


def test_a_probe_leaves_the_model_and_the_random_numbers_alone(small, tmp_path):
    model = train().train()
    state = torch.get_rng_state()
    handle = reckv.torch.accelerate(model, **small)
    reckv.torch.export(model, tmp_path / "model", left_padded_to=0)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)
    assert handle.cache.stats()["tokens"]["computed"] == 0


def test_copies_and_traces_run_their_own_code(small):
    model, other = train(), train(dropout=0.5)
    own = logits(model, 30, False)
    reckv.torch.accelerate(model, **small)
    deep, shallow = copy.deepcopy(model), copy.copy(model)
    deep.load_state_dict(other.state_dict())
    assert torch.equal(logits(deep, 30, False), logits(other, 30, False))
    shallow.temperature = 0.5
    torch.testing.assert_close(logits(shallow, 30, False)[:, -1], 2 * own[:, -1], atol=4e-4, rtol=0)
    with torch.no_grad():
        traced = trace(model, ITEMS.flip(1), check_trace=False)
        torch.testing.assert_close(traced(ITEMS), own)


@pytest.mark.parametrize("edited_before", [True, False])
def test_an_edited_head_is_still_the_models_own(edited_before, small, monkeypatch):
    model, forward = train(), HSTUModel.forward
    own = logits(model, 30, True)
    if not edited_before:
        reckv.torch.accelerate(model, **small)
    monkeypatch.setattr(HSTUModel, "forward", lambda *arguments: forward(*arguments) + 1)
    if edited_before:
        reckv.torch.accelerate(model, **small)
    torch.testing.assert_close(logits(model, 30, True)[:, -1], own[:, -1] + 1, atol=2e-4, rtol=0)


AGES = TIMES[:, -1:] - TIMES


@pytest.mark.parametrize("time_diffs", [TIMES, AGES.roll(12, 1), AGES * 10**6, AGES / 86_400])
@torch.no_grad()
def test_time_diffs_that_are_no_ages_run_the_librarys_layers(time_diffs, small):
    with torch.enable_grad():
        model = train()
    own = model(ITEMS, time_diffs)
    reckv.torch.accelerate(model, **small)
    with pytest.warns(match="time_diffs do not fall"):
        assert torch.equal(model(ITEMS, time_diffs), own)


def test_an_export_misses_no_change_to_one_item_of_many(tmp_path):
    torch.manual_seed(1)
    model = HSTUModel(20_000, d_model=8, n_heads=1, n_layers=1, dqk=8, dv=8, max_seq_len=8).eval()
    model.token_embedding.register_forward_hook(lambda _, x, rows: rows * (x[0] != 7)[..., None])
    reckv.torch.export(model, tmp_path / "model", use_time=False, left_padded_to=0)
    request = {"items": [5, 7], "candidates": range(1, 50)}
    [answer] = reckv.Model(tmp_path / "model", device="cpu").forward_nokvcache([request])
    own = model(torch.tensor([[5, 7]]))[0, -1, 1:50].detach()
    np.testing.assert_allclose(answer.logits[:, 0], own, atol=1e-5, rtol=2e-4)

    model.register_forward_hook(lambda _, x, scores: scores.index_fill(2, torch.tensor(7), -1e4))
    with pytest.raises(reckv.InvalidArgumentError, match="scores differ"):
        reckv.torch.export(model, tmp_path / "banned", left_padded_to=0)


@pytest.mark.parametrize("field", ["items", "candidates"])
@pytest.mark.parametrize("item", [0, 50])
def test_an_export_refuses_padding_and_unknown_items(field, item, tmp_path):
    reckv.torch.export(train(), tmp_path / "model", use_time=False, left_padded_to=0)
    request = {"items": [1, 2], "candidates": [3, 4]} | {field: [5, item]}
    with pytest.raises(reckv.InvalidArgumentError, match=rf"{field}\[1\] is {item}, which is no"):
        reckv.Model(tmp_path / "model", device="cpu").forward_nokvcache([request])


@pytest.mark.parametrize("name", ["model", "model/config.json", "model/absent/..", "link"])
def test_an_export_replaces_no_file(name, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("mine")
    (tmp_path / "link").symlink_to("model")
    with pytest.raises(reckv.InvalidArgumentError, match="name a new folder"):
        reckv.torch.export(train(), tmp_path / name, left_padded_to=0)
    assert [file.read_text() for file in (tmp_path / "model").iterdir()] == ["mine"]


def test_calls_with_and_without_times_share_one_folder_and_no_block(small, tmp_path):
    model = train(use_time_embedding=False)
    options = small | {"ssd_cache_gb": 0.01, "ssd_cache_dir": tmp_path, "ssd_admission": "all"}
    for loaded in 0, 2 * 3 * 28:
        handle = reckv.torch.accelerate(model, **options, model_version="one")
        logits(model, 30, True), logits(model, 30, False)
        handle.cache.flush()
        tokens = handle.cache.stats()["tokens"]
        assert (tokens["gpu"], tokens["ssd"]) == (0, loaded)
        handle.remove()
