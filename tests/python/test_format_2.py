"""Stacks and retrieval models, from Python."""

import contextlib
import json
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import reckv
from reckv.torch._call import Call, on_host

WIDTH = 8
IDS = np.array([-5, 30, 2**40, 7, 8, 9])
RANDOM = np.random.default_rng(1)
ITEMS, UVQK, PROJ, TIME_BIAS = (
    RANDOM.normal(size=shape).astype(np.float32)
    for shape in [(len(IDS), WIDTH), (4 * WIDTH, WIDTH), (WIDTH, WIDTH), (1, 3)]
)
ROWS = RANDOM.integers(len(IDS), size=70)
TIMES = np.cumsum(RANDOM.integers(30, size=70))


def write(folder, kind, **changes):
    config = {
        "format": "reckv-hstu-2",
        "kind": kind,
        "dtype": "fp32",
        "hidden_size": WIDTH,
        "num_layers": 1,
        "num_heads": 2,
        "head_dim": 4,
        "layernorm_epsilon": 1e-5,
        "residual": True,
        "scaling_seqlen": 10,
        "max_seq_len": 100,
        "time_buckets": [10, 100],
    }
    tensors = {
        "layers.0.uvqk.weight": UVQK,
        "layers.0.proj.weight": PROJ,
        "layers.0.time_bias": TIME_BIAS,
    }
    if kind == "retrieval":
        config["item_table"] = "item"
        tensors |= {"embeddings.item.weight": ITEMS, "embeddings.item.ids": IDS}
        tensors["catalogue.weight"] = ITEMS.copy()
    (folder / kind).mkdir()
    (folder / kind / "config.json").write_text(json.dumps(config | changes))
    save_file(tensors, folder / kind / "model.safetensors")
    return folder / kind


@pytest.fixture
def stack(tmp_path, small):
    return reckv.Stack(write(tmp_path, "stack"), **small, prefix_cache_min_tokens=0)


@pytest.fixture
def model(tmp_path, small):
    return reckv.Model(write(tmp_path, "retrieval"), **small)


def test_a_stack_gives_the_state_that_retrieval_uses(stack, model):
    request = {"items": IDS[ROWS], "timestamps": TIMES, "retrieve": 3, "user_vector": True}
    [answer] = model.forward_nokvcache([request])
    scores = ITEMS @ answer.user_vector
    assert [item for item, _ in answer.ranked] == list(IDS[np.argsort(-scores)[:3]])

    cache = reckv.KvCache(stack)
    for computed in (70, 6):
        [states] = stack.forward([{"history": ITEMS[ROWS], "timestamps": TIMES}], cache)
        np.testing.assert_array_equal(states.states, [answer.user_vector])
        assert states.tokens["computed"] == computed
        cache.flush()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_of_each_type_and_stride_are_read(stack, dtype, device, stream):
    def request(vectors, **more):
        return {"history": vectors, "candidates": vectors[::9], "timestamps": TIMES} | more

    narrow = torch.from_numpy(ITEMS[ROWS]).to(device, dtype)
    [wide] = stack.forward([request(narrow.float().cpu().requires_grad_())], None)
    assert wide.states.shape == (8, WIDTH)
    cache, drift = reckv.KvCache(stack), 0 if device == "cpu" else 2e-4
    for states, computed in (None, 70), (torch.zeros(8, WIDTH, device=device), 6):
        [ours] = stack.forward([request(narrow, states=states)], cache)
        found = ours.states if states is None else states.cpu()
        np.testing.assert_allclose(found, wide.states, drift, drift)
        assert ours.tokens["computed"] == computed
        cache.flush()


def test_a_tensor_is_exported_while_its_gpu_is_the_current_one(stack, monkeypatch):
    current = ["cuda:0"]

    @contextlib.contextmanager
    def making_current(device):
        current.append(str(device))
        yield
        current.pop()

    class OnSecondGpu(torch.Tensor):
        device = torch.device("cuda:1")

        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, stream):
            assert current[-1] == "cuda:1"  # PyTorch refuses otherwise.
            return self.numpy().__dlpack__()

    monkeypatch.setattr(torch.cuda, "device", making_current)
    histories = ITEMS[ROWS], torch.from_numpy(ITEMS[ROWS]).as_subclass(OnSecondGpu)
    plain, other = stack.forward([{"history": h, "timestamps": TIMES} for h in histories], None)
    np.testing.assert_array_equal(other.states, plain.states)


class Operations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_a_padded_batch_takes_no_tensor_operation_for_a_row(stack, dtype):
    vectors = torch.from_numpy(ITEMS)
    [alone] = stack.forward([{"history": vectors[1:5], "timestamps": range(1, 5)}], None)
    operations = []
    for rows in 2, 9:
        real = torch.tensor([False, True, True, True, True, False]).repeat(rows, 1)
        times, batch = torch.arange(6, dtype=dtype).repeat(rows, 1), vectors.repeat(rows, 1, 1)
        with Operations() as seen:
            states = Call.of_padded(batch, real, times).run(stack, None, range(rows))
        np.testing.assert_allclose(states[:, 4], alone.states.repeat(rows, 0), 2e-4, 2e-4)
        operations.append(seen.names)
    assert operations[0] == operations[1]


@pytest.mark.parametrize("time", [1.5, np.inf, np.nan, 1e30])
def test_only_padding_may_have_a_time_that_is_no_whole_second(stack, time):
    vectors, times = torch.from_numpy(ITEMS)[None, :3], torch.tensor([[0, 1, time]])
    Call.of_padded(vectors, torch.tensor([[True, True, False]]), times).run(stack, None, [0])
    with pytest.raises(reckv.InvalidArgumentError, match="give whole seconds"):
        Call.of_padded(vectors, torch.ones(1, 3), times).run(stack, None, [0])


def test_tensors_come_to_the_host_with_one_wait_for_their_gpu(monkeypatch):
    events = []

    class OnSecondGpu(torch.Tensor):
        device, is_cuda = torch.device("cuda:1"), True

        def to(self, device, non_blocking):
            events.append("queue a copy" if non_blocking else "copy and wait")
            return self.as_subclass(torch.Tensor)

    def current_stream(device):
        return types.SimpleNamespace(synchronize=lambda: events.append(f"wait for {device}"))

    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    copies = on_host(*(torch.arange(n).as_subclass(OnSecondGpu) for n in (2, 3)), torch.arange(1))
    assert [copy.tolist() for copy in copies] == [[0, 1], [0, 1, 2], [0]]
    assert events == ["queue a copy", "queue a copy", "wait for cuda:1"]


@pytest.mark.parametrize("place", [(-1, 2, 0), (3, 2, 0), (0, 7, 0), (0, 5, 2), (0, 0, 0)])
def test_packed_rows_must_lie_in_their_matrix(stack, place):
    packed = reckv._stack.Packed(ITEMS, np.zeros_like(ITEMS), [place])
    with pytest.raises(reckv.InvalidArgumentError, match="at least one of the 6 rows"):
        stack._forward([{}], None, packed=packed)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"history": ITEMS[ROWS].astype(np.float64)}, "history is not a matrix of 8 columns"),
        ({"candidates": ITEMS[:, :3]}, "candidates is not a matrix of 8 columns"),
        ({"history": None}, "neither history nor candidates"),
        ({"timestamps": []}, "timestamps has 0 values for 70 events"),
        ({"timestamps": (1_700_000_000 + TIMES) * 1000}, "looks like milliseconds"),
        ({"timestamps": TIMES[::-1]}, "oldest first"),
        ({"keys": [1]}, "keys has 1 values for 70"),
        ({"scaling_seqlen": -1}, "scaling_seqlen is -1"),
        ({"states": np.zeros((2, WIDTH), np.float32)}, "float32 matrix of 1 by 8"),
        ({"states": np.zeros((1, 2 * WIDTH), np.float32)[:, ::2]}, "states cannot be written"),
    ],
)
def test_a_bad_stack_request_is_named(stack, change, message):
    with pytest.raises(reckv.InvalidArgumentError, match=message):
        stack.forward([{"history": ITEMS[ROWS], "timestamps": TIMES} | change], None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"retrieve": -1}, "retrieve is -1"),
        ({"candidates": [7]}, "both retrieve and candidates"),
        ({"items": [], "timestamps": []}, "items is empty"),
        ({"exclude_seen": "no"}, "give True or False"),
        ({"time": 2**62}, "give Unix seconds"),
    ],
)
def test_a_bad_retrieval_request_is_named(model, change, message):
    with pytest.raises(reckv.InvalidArgumentError, match=message):
        model.forward_nokvcache([{"items": [7], "timestamps": [1], "retrieve": 2} | change])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"time_buckets": [100, 10]}, "ascending"),
        ({"time_buckets": [10]}, "layers.0.time_bias is"),
        ({"time_buckets": None}, "layers.0.time_bias has no place"),
        ({"value_dim": 5}, "value_dim is 5"),
        ({"concat_output": True}, "layers.0.proj.weight is"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, change, message):
    with pytest.raises(reckv.InvalidArgumentError, match=message):
        reckv.Stack(write(tmp_path, "stack", **change), device="cpu")


def test_each_kind_has_its_class(tmp_path):
    with pytest.raises(reckv.InvalidArgumentError, match="open it as a Stack"):
        reckv.Model(write(tmp_path, "stack"), device="cpu")
    with pytest.raises(reckv.InvalidArgumentError, match="open it as a Model"):
        reckv.Stack(write(tmp_path, "retrieval"), device="cpu")


@pytest.mark.gpu
def test_the_stored_folder_gives_its_first_answers(small):
    folder = Path(__file__).parent.parent / "data" / "models" / "format-2"
    model = reckv.Model(folder, **small)
    for line in map(json.loads, (folder / "answers.jsonl").read_text().splitlines()):
        [answer] = model.forward_nokvcache([line["request"]])
        assert [item for item, _ in answer.ranked] == line["items"]
        np.testing.assert_allclose(answer.user_vector, line["user_vector"], atol=2e-4)


def test_ids_that_no_table_lists_are_counted(model):
    cache = reckv.KvCache(model)
    request = {"items": [7, 1000, 8, 1001], "timestamps": [1, 2, 3, 4], "retrieve": 1}
    before = model.stats()["unknown_ids"]
    model.forward_with_kvcache([request], cache)
    assert cache.stats()["unknown_ids"] == 2
    model.forward_nokvcache([request])
    assert model.stats()["unknown_ids"] - before == 4


def test_unknown_events_are_dropped_before_the_history_is_cut(tmp_path, small):
    rules = {"unknown_items": "drop", "truncate_history": True, "max_seq_len": 3}
    model = reckv.Model(write(tmp_path, "retrieval", **rules), **small)
    cache = reckv.KvCache(model)
    requests = [
        {"items": items, "timestamps": times, "retrieve": 6}
        for items, times in [
            ([30, 7, 1000, 8, 9, 1001], [1, 20, 30, 40, 200, 900]),
            ([7, 8, 9], [20, 40, 200]),
        ]
    ]
    [given], [clean] = (model.forward_with_kvcache([request], cache) for request in requests)
    assert (given.ranked, given.tokens) == (clean.ranked, clean.tokens)
    assert cache.stats()["unknown_ids"] == 2
    for change, message in [
        ({"items": [1000, 1001, 1002]}, "knows none of the history's 3 items"),
        ({"retrieve": 0, "candidates": [7, 1000]}, r"candidates\[1\] is 1000"),
    ]:
        with pytest.raises(reckv.InvalidArgumentError, match=message):
            model.forward_nokvcache([requests[1] | change])
