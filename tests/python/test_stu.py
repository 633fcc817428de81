"""accelerate for an STUStack, against states that Meta's and TorchEasyRec's own code gave."""

import copy
import json
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn import functional

import reckv
from reckv.torch._snapshot import _all_equal
from torch_hstu import DTYPES

GOLDENS = Path(__file__).parent.parent / "data" / "stu"

pytestmark = pytest.mark.filterwarnings("ignore:RecKV")


class STULayer(torch.nn.Module):
    """The attributes of the libraries' layer, and its arithmetic for one row of a batch."""

    def __init__(self, settings, weights):
        super().__init__()
        vars(self).update(settings)
        for name, weight in weights.items():
            setattr(self, name, torch.nn.Parameter(weight.clone()))

    def mask(self, tokens, targets):
        places = torch.arange(tokens).clamp(max=tokens - targets)
        distance = places[:, None] - places
        sees = (distance > 0) | torch.eye(tokens, dtype=torch.bool)
        return sees & (distance <= (self._max_attn_len or tokens))

    def activate(self, u, v, q, k):
        return functional.silu(u), v, q, k

    def forward(self, x, targets, longest):
        heads, fixed = self._num_heads, getattr(self, "_scaling_seqlen", -1)
        normed = functional.layer_norm(
            x, x.shape[1:], self._input_norm_weight, self._input_norm_bias, 1e-6
        )
        widths = [heads * self._hidden_dim] * 2 + [heads * self._attention_dim] * 2
        u, *vqk = self.activate(*(normed @ self._uvqk_weight + self._uvqk_beta).split(widths, 1))
        v, q, k = (each.unflatten(1, (heads, -1)).transpose(0, 1) for each in vqk)
        mask = self.mask(len(x), targets).to(x.device)
        scores = functional.silu(q @ k.mT * self._attn_alpha) * mask
        a = (scores @ v).transpose(0, 1).flatten(1) / (longest if fixed == -1 else fixed)
        affine = self._output_norm_weight, self._output_norm_bias
        if self._use_group_norm:
            normed = functional.group_norm(a.unflatten(1, (heads, -1)), heads, *affine, 1e-6)
        else:
            normed = functional.layer_norm(a, a.shape[1:], *affine, 1e-6)
        return x + torch.cat([u, a, u * normed.flatten(1)], 1) @ self._output_weight


class STUStack(torch.nn.Module):
    def __init__(self, name, device="cpu", **changes):
        super().__init__()
        path = GOLDENS / f"{name}.safetensors"
        self.golden = {key: tensor.to(device) for key, tensor in load_file(path).items()}
        with safe_open(path, "pt") as file:
            facts = json.loads(file.metadata()["facts"])
        vars(self).update(facts["stack"])
        self.calls = facts["calls"]
        self._stu_layers = torch.nn.ModuleList(
            STULayer(
                facts["layer"] | changes,
                {k[2:]: v for k, v in self.golden.items() if k.startswith(f"{index}.")},
            )
            for index in range(facts["layers"])
        )
        self.eval()

    def forward(self, x, x_offsets, max_seq_len, num_targets, kv_caching_lengths=None, gain=1):
        rows = x.split(x_offsets.diff().tolist())
        counts = [0] * len(rows) if num_targets is None else num_targets.tolist()
        for layer in self._stu_layers:
            rows = [layer(*each, max_seq_len) for each in zip(rows, counts, strict=True)]
        states = torch.cat(rows) * gain
        can_truncate = hasattr(self, "_truncate_tail_len")
        return (states, x_offsets, max_seq_len, None) if can_truncate else states

    def arguments(self, index):
        """User u's history is the start of histories[u], and their candidates likewise."""
        call = self.calls[index]
        rows = [
            torch.cat([self.golden["histories"][u, :events], self.golden["candidates"][u, :count]])
            for u, (events, count) in enumerate(zip(call["events"], call["targets"], strict=True))
        ]
        targets = torch.tensor(call["targets"], device=rows[0].device)
        return {
            "x": torch.cat(rows).to(self._stu_layers[0]._uvqk_weight.dtype),
            "x_offsets": targets.new_tensor([0, *map(len, rows)]).cumsum(0),
            "max_seq_len": call["max_seq_len"],
            "num_targets": targets if any(call["targets"]) else None,
        }


@pytest.fixture
def options(small):
    return small | {"page_size": 8}


# The calls: cold, after an append, under another max_seq_len, and without candidates.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "reused"),
    [
        ("meta", [0, 40, 0, 40]),
        ("meta-group-norm-window", [0, 32, 0, 32]),
        ("meta-one-layer-context", [0, 40, 48, 40]),
        ("tzrec", [0, 40, 0, 40]),
        ("tzrec-scaling-seqlen", [0, 40, 48, 40]),
    ],
)
@torch.no_grad()
def test_states_are_the_librarys(name, reused, options, device, stream):
    stack = STUStack(name, device)
    handle = reckv.torch.accelerate(torch.nn.ModuleDict({"stu": stack}), **options)
    for index, tokens in enumerate(reused):
        before = handle.cache.stats()["tokens"]["gpu"]
        arguments = stack.arguments(index)
        states = stack(**arguments)
        if name.startswith("tzrec"):
            states, offsets, longest, plan = states
            assert offsets is arguments["x_offsets"]
            assert (longest, plan) == (arguments["max_seq_len"], None)
        computed = ~states.isnan().all(1)
        torch.testing.assert_close(
            states[computed], stack.golden[f"states.{index}"], atol=2e-4, rtol=2e-4
        )
        assert computed[arguments["x_offsets"][1:] - 1].all()
        handle.cache.flush()
        assert handle.cache.stats()["tokens"]["gpu"] - before == tokens, index


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "autocast", "given", "kept"),
    [
        ("fp32", None, None, "fp32"),
        ("bf16", None, None, "bf16"),
        ("fp16", None, None, "fp16"),
        ("fp32", "bf16", None, "bf16"),
        ("bf16", "fp16", None, "fp16"),
        ("bf16", "bf16", "fp32", "fp32"),
    ],
)
@torch.no_grad()
def test_k_and_v_take_the_models_type(weights, autocast, given, kept, options, device):
    stack = STUStack("meta", device).to(DTYPES[weights])
    with torch.autocast(device, DTYPES.get(autocast), enabled=bool(autocast)):
        handle = reckv.torch.accelerate(stack, dtype=given, **options)
        states = stack(**stack.arguments(0))
    with handle.cache.begin([]) as step:
        assert torch.from_dlpack(step.pool).dtype == DTYPES[kept]
    assert states.dtype == DTYPES[weights]
    found, own = states[~states.isnan().all(1)].float(), stack.golden["states.0"]
    assert (found - own).abs().max() < 0.05 * own.abs().max()


@pytest.mark.gpu
@torch.no_grad()
def test_a_batch_is_exported_once_and_may_have_empty_rows(options, device, monkeypatch):
    stack = STUStack("meta", device)
    x = torch.randn(40, 12, generator=torch.Generator().manual_seed(1)).to(device)
    offsets, targets = torch.tensor([0, 10, 10, 12, 40]), torch.tensor([1, 0, 2, 0])
    own = stack(x, offsets, 64, targets)
    reckv.torch.accelerate(stack, **options)
    stack(x, offsets, 64, targets)  # The first call of this kind is proven.
    exported, export = [], reckv._stack._in_stream_order

    def note(tensor, *arguments, **keywords):
        exported.append(tensor is not None)
        return export(tensor, *arguments, **keywords)

    monkeypatch.setattr(reckv._stack, "_in_stream_order", note)
    states, computed = stack(x, offsets, 64, targets), [9, 10, 11, 39]
    assert sum(exported) == 2  # The vectors and the states.
    assert (~states.isnan().all(1)).nonzero().flatten().tolist() == computed
    torch.testing.assert_close(states[computed], own[computed], atol=2e-4, rtol=2e-4)


def test_other_calls_run_the_librarys_layers(options):
    stack = STUStack("meta")
    handle = reckv.torch.accelerate(stack, **options)
    call = stack.arguments(0)
    own = stack(**call)
    assert own.isfinite().all()
    with torch.no_grad():
        assert torch.equal(stack(**call, kv_caching_lengths=[1]), own)
        with pytest.warns(match="the argument gain"):
            assert torch.equal(stack(**call, gain=2), 2 * own)
        stack._stu_layers[1].train()
        assert torch.equal(stack(**call), own)
        assert stack.eval()(**call).isnan().any()
        handle.remove()
        assert torch.equal(stack(**call), own)


def edited(stack, **methods):
    """Gives the last layer another class of the same name."""
    stack._stu_layers[-1].__class__ = type("STULayer", (STULayer,), methods)
    return stack


@pytest.mark.parametrize(
    "methods",
    [
        {"activate": lambda self, *uvqk: [functional.silu(each) for each in uvqk]},
        {"mask": lambda self, *sizes: STULayer.mask(self, *sizes).triu(-300)},
        {"forward": lambda self, x, targets, longest: STULayer.forward(self, x, targets, len(x))},
        {"forward": lambda self, x, *others: STULayer.forward(self, x.clamp(-20, 20), *others)},
        {"forward": lambda self, x, *others: x * torch.nan},
        {"forward": lambda self, x: x},
    ],
)
def test_a_class_of_the_same_name_with_other_arithmetic_is_refused(methods, options):
    stack = edited(STUStack("meta"), **methods)
    with pytest.raises(reckv.InvalidArgumentError, match="on a probe"):
        reckv.torch.accelerate(stack, **options)
    assert "forward" not in vars(stack)


@pytest.mark.parametrize(
    ("mask", "events", "targets"),
    [
        (lambda self, tokens, targets: STULayer.mask(self, tokens, 0), 20, 2),
        (lambda self, *sizes: STULayer.mask(self, *sizes).triu(-600), 700, 1),
    ],
)
@torch.no_grad()
def test_arithmetic_that_only_a_later_call_shows_is_refused_then(mask, events, targets, options):
    stack = edited(STUStack("meta"), mask=mask)
    reckv.torch.accelerate(stack, **options)
    x = torch.randn(events + targets, 12, generator=torch.Generator().manual_seed(1))
    stack(x[:9], torch.tensor([0, 9]), 800, torch.tensor([1]))
    with pytest.raises(reckv.InvalidArgumentError, match="on a probe"):
        stack(x, torch.tensor([0, len(x)]), 800, torch.tensor([targets]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
@torch.no_grad()
def test_a_copy_is_a_plain_model_with_its_own_weights(duplicate, options):
    stack, plain = STUStack("meta"), STUStack("meta")
    reckv.torch.accelerate(stack, **options)
    twin, call = duplicate(stack), stack.arguments(0)
    for each in twin, plain:
        each._stu_layers[0]._uvqk_weight.mul_(2)
    assert torch.equal(twin(**call), plain(**call))
    reckv.torch.accelerate(twin, **options)
    assert stack(**call).isnan().any() and twin(**call).isnan().any()
    with pytest.raises(reckv.InvalidArgumentError, match="before you copy"):
        duplicate(vars(stack))


@torch.no_grad()
def test_a_divisor_that_moves_is_named_once(options):
    stack = STUStack("meta")
    reckv.torch.accelerate(stack, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for index, count in enumerate([0, 0, 1, 1]):
            stack(**stack.arguments(index))
            assert len(said) == count
    assert "to pass a constant" in str(said[0].message)
    assert said[0].filename == __file__


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_causal": False}, "causal is False"),
        ({"_contextual_seq_len": 2}, "contextual_seq_len is 2"),
        ({"_sla_k1": 4}, "sla_k1"),
        ({"_target_aware": False}, "target_aware is False"),
    ],
)
@torch.no_grad()
def test_what_cannot_be_reproduced_is_refused(change, message, options):
    stack = STUStack("tzrec", **change)
    with pytest.raises(reckv.InvalidArgumentError, match=message):
        reckv.torch.accelerate(stack, **options)
        stack(**stack.arguments(0))


@torch.no_grad()
def test_names_serve_one_call_and_must_fit_it(options):
    stack = STUStack("meta")
    handle = reckv.torch.accelerate(stack, **options)
    handle.name_users(["ann"])
    with pytest.raises(reckv.InvalidArgumentError, match="named 1 users, and the call has 2 rows"):
        stack(**stack.arguments(0))
    handle.name_users(["ann", "bob"])
    stack(**stack.arguments(0))
    handle.forget("ann")
    assert handle.cache.stats()["blocks"]["gpu"] == 2


@torch.no_grad()
def test_forget_erases_every_unnamed_call_and_no_other_named_user(options):
    stack = STUStack("meta")
    handle = reckv.torch.accelerate(stack, **options)

    def reused(*users):
        before = handle.cache.stats()["tokens"]["gpu"]
        if users:
            handle.name_users(users)
        stack(**stack.arguments(0))
        handle.cache.flush()
        return handle.cache.stats()["tokens"]["gpu"] - before

    assert [reused(), reused(), reused(0, 7.0), reused(0, 7)] == [0, 40, 0, 40]
    assert handle.forget([]) == 0
    assert handle.forget("ann") == 5
    assert [reused(0, 7), reused()] == [40, 0]
    assert handle.cache.forget([0, 7]) == 10
    assert handle.cache.stats()["blocks"]["gpu"] == 0


def test_names_do_not_outlive_a_call_that_was_not_served(options):
    stack = STUStack("meta")
    handle = reckv.torch.accelerate(stack, **options)
    handle.name_users(["ann", "bob"])
    stack(**stack.arguments(0))
    with torch.no_grad():
        stack(**stack.arguments(0))
    handle.cache.flush()
    assert handle.forget("cat") == 5


@pytest.mark.parametrize(
    ("user", "dtype"),
    [
        (1_234_567_890_123_456_789, torch.float64),
        (9_100_000_000_000_001, torch.float64),
        (2**63 + 5, torch.float64),
        (20_000_001, torch.float32),
    ],
)
@torch.no_grad()
def test_a_user_whose_id_was_rounded_is_forgotten_by_either_id(user, dtype, options):
    stack = STUStack("meta")
    handle = reckv.torch.accelerate(stack, **options)
    rounded = torch.tensor([float(user), 7], dtype=dtype)
    for name in user, rounded[0]:
        handle.name_users(rounded)
        stack(**stack.arguments(0))
        handle.cache.flush()
        assert handle.forget(name) == 3
        assert handle.cache.stats()["blocks"]["gpu"] == 2


@pytest.mark.parametrize(
    "user", [7.5, float("nan"), float("inf"), torch.tensor(2049.0).half(), bytearray(b"ann")]
)
def test_a_value_that_names_no_user_is_refused(user, options):
    handle = reckv.torch.accelerate(STUStack("meta"), **options)
    with pytest.raises(reckv.InvalidArgumentError, match="give a whole number"):
        handle.forget(user)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "_max_attn_len", 5),
        lambda layer: layer.register_forward_hook(print),
        lambda layer: setattr(layer, "activate", lambda *uvqk: uvqk),
        lambda layer: setattr(layer, "__class__", type("STULayer", (STULayer,), {})),
        lambda layer: layer._output_weight.data[-1, -1].add_(1),
        lambda layer: layer._input_norm_bias.data[-1].add_(1),
        lambda layer: layer._output_weight.detach().numpy()[-1].fill(0),
        lambda layer: layer._output_weight.share_memory_().data[-1, -1].add_(1),
        lambda layer: setattr(layer._output_weight, "data", 2 * layer._output_weight),
        lambda layer: layer.half(),
    ],
)
@torch.no_grad()
def test_a_later_change_of_the_layers_is_noticed(change, options):
    stack = STUStack("meta")
    reckv.torch.accelerate(stack, **options)
    change(stack._stu_layers[1])
    with pytest.raises(reckv.InvalidArgumentError, match="changed after accelerate"):
        stack(**stack.arguments(0))


@pytest.mark.gpu
@pytest.mark.parametrize("runs_on_cpu", [False, True])
@torch.no_grad()
def test_a_model_may_move_but_not_change(runs_on_cpu, options, device):
    """RecTools' recommend moves its model to a GPU by itself."""
    stack = STUStack("meta")
    reckv.torch.accelerate(stack, **options | ({"device": "cpu"} if runs_on_cpu else {}))
    call = STUStack("meta", device).arguments(0)
    states = stack.to(device)(**call)
    assert states.device.type == device
    found = states[~states.isnan().all(1)].cpu()
    torch.testing.assert_close(found, stack.golden["states.0"], atol=2e-4, rtol=2e-4)
    stack._stu_layers[1]._output_weight.data[-1, -1].add_(1)
    with pytest.raises(reckv.InvalidArgumentError, match="changed after accelerate"):
        stack(**call)


@pytest.mark.gpu
def test_weights_of_any_form_are_compared_at_once(device):
    grid = torch.arange(12.0, device=device).view(3, 4)
    large = torch.tensor(2**60, device=device)
    tensors = [grid.T, grid[:, 0], grid[:1, 1], grid[:0], grid.bfloat16(), grid > 2, large]
    kept = [tensor.clone() for tensor in tensors]
    assert _all_equal(kept, tensors)
    assert not _all_equal(kept, [*tensors[:-1], large + 1])
    assert not _all_equal(kept, [grid.T.reshape(3, 4), *tensors[1:]])


@torch.no_grad()
def test_a_later_change_of_a_helper_on_the_class_is_noticed(options, monkeypatch):
    stack = STUStack("meta")
    reckv.torch.accelerate(stack, **options)
    monkeypatch.setattr(STULayer, "activate", staticmethod(lambda *uvqk: uvqk))
    with pytest.raises(reckv.InvalidArgumentError, match="changed after accelerate"):
        stack(**stack.arguments(0))


@torch.no_grad()
def test_the_own_layers_run_while_a_global_hook_exists(options):
    stack = STUStack("meta")
    own = stack(**stack.arguments(0))
    reckv.torch.accelerate(stack, **options)
    with torch.nn.modules.module.register_module_forward_hook(lambda *call: None):
        assert torch.equal(stack(**stack.arguments(0)), own)
    assert stack(**stack.arguments(0)).isnan().any()


@pytest.mark.parametrize(
    "lend",
    [
        lambda weight: weight.detach().numpy(),
        lambda weight: torch.from_dlpack(weight.data),
        lambda weight: torch.from_dlpack(weight.requires_grad_(False)),
    ],
)
@pytest.mark.parametrize("lent_before", [True, False])
@torch.no_grad()
def test_memory_that_is_lent_is_served_until_it_is_written(lend, lent_before, options):
    stack = STUStack("meta")
    weight = stack._stu_layers[0]._uvqk_weight
    view = lend(weight) if lent_before else None
    reckv.torch.accelerate(stack, **options)
    view = view if lent_before else lend(weight)
    assert stack(**stack.arguments(0)).isnan().any()
    view[-1, -1] += 1
    with pytest.raises(reckv.InvalidArgumentError, match="changed after accelerate"):
        stack(**stack.arguments(0))


def test_a_warning_that_is_raised_leaves_the_model_as_it_was(options):
    stack = STUStack("meta")
    encoder = type("HSTUPositionalEncoder", (torch.nn.Module,), {})()
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="HSTUPositionalEncoder"):
        warnings.simplefilter("error")
        reckv.torch.accelerate(torch.nn.ModuleList([encoder, stack]), **options)
    assert "forward" not in vars(stack)


def test_several_stacks_and_an_export_are_refused(options, tmp_path):
    model = torch.nn.ModuleList([STUStack("meta"), STUStack("meta")])
    with pytest.raises(reckv.InvalidArgumentError, match=r"model\.0, model\.1"):
        reckv.torch.accelerate(model, **options)
    with pytest.raises(reckv.InvalidArgumentError, match="use accelerate"):
        reckv.torch.export(model[0], tmp_path / "model")
