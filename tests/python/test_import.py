import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors import safe_open

import reckv
from reckv.checkpoint.command import main
from torch_hstu import Hstu
from training_run import DYNAMIC, FLAT, LAYER, PREPROCESSOR, TrainingRun


@pytest.fixture
def model(context):
    return Hstu(context.folder)


@pytest.fixture
def run(tmp_path, model):
    return TrainingRun(tmp_path, model, ["region", "action"], world=2)


def imported(run):
    if not run.checkpoint.exists():
        run.save()
    assert main(run.arguments()) == 0
    return json.loads((run.output / "config.json").read_text())


def check_logits(run, requests, expected, tolerance=2e-4):
    answers = reckv.Model(run.output, device="cpu", restore="load").forward_nokvcache(requests)
    for answer, logits in zip(answers, expected, strict=True):
        np.testing.assert_allclose(answer.logits, logits, atol=tolerance)


@pytest.fixture
def refused(capsys):
    def check(run, message):
        if not run.checkpoint.exists():
            run.save()
        before = set(run.output.parent.iterdir())
        assert main(run.arguments()) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert re.search(message, line), line
        assert set(run.output.parent.iterdir()) == before

    return check


@pytest.mark.parametrize(
    ("tensor_parallel", "world", "flat"),
    [
        (0, 1, ["region", "action"]),
        (0, 8, ["action", "item", "region"]),  # Most ranks have no user, and write empty files.
        (1, 1, ["action"]),
        (2, 4, ["region", "action"]),
    ],
)
def test_every_layout_gives_the_goldens(tmp_path, context, model, tensor_parallel, world, flat):
    run = TrainingRun(tmp_path, model, flat, tensor_parallel, world)
    imported(run)
    check_logits(run, context.requests, context.logits)
    with safe_open(run.output / "model.safetensors", "pt") as file:
        assert torch.equal(
            file.get_tensor("layers.1.uvqk.weight"), model.stored["layers.1.uvqk.weight"]
        )


def test_the_command_as_a_user_runs_it(run, context):
    run.save()
    entry_point = "import sys; from reckv.checkpoint.command import main; sys.exit(main())"
    command = [sys.executable, "-c", entry_point, *run.arguments()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (0, "", 1), done.stderr
    check_logits(run, context.requests, context.logits)


def test_kuairand_in_bfloat16_needs_only_its_gin_file(tmp_path, model, context):
    profile = {
        "user_active_degree": 8,
        "follow_user_num_range": 9,
        "fans_user_num_range": 9,
        "friend_user_num_range": 8,
        "register_days_range": 8,
    }
    torch.manual_seed(1)
    model.dtype = torch.bfloat16
    model.stored = {n: t.to(model.dtype) for n, t in model.stored.items() if "embeddings" not in n}
    for name, rows in (profile | {"action_weights": 233, "video_id": 300, "user_id": 5}).items():
        model.stored[f"embeddings.{name}.weight"] = torch.randn(rows, 48) / 7
    model.weights = {name: tensor.float() for name, tensor in model.stored.items()}
    model.config |= {"item_table": "video_id", "action_table": "action_weights"}
    model.config |= {"context_tables": ["user_id", *profile], "scaling_seqlen": 8398}

    run = TrainingRun(tmp_path, model, [*profile, "action_weights"], world=2)
    run.flags = []
    run.gin |= {"DatasetArgs.dataset_name": "kuairand-1k", "DatasetArgs.max_history_seqlen": 4096}
    del run.gin["NetworkArgs.scaling_seqlen"], run.gin["NetworkArgs.dtype_str"]
    config = imported(run)
    assert (config["scaling_seqlen"], config["dtype"]) == (8398, "bf16")
    request = context.requests[3] | {"context": [4, 7, 8, 1, 2, 3], "actions": [232, 0] * 8}
    check_logits(run, [request], [model.forward(request)], 0.03)


def test_movielens_ratings_become_action_values(tmp_path, model):
    for theirs, ours in ("movie_id", "item"), ("user_id", "region"):
        model.stored[f"embeddings.{theirs}.weight"] = model.stored[f"embeddings.{ours}.weight"]
    model.stored["embeddings.action_weights.weight"] = torch.zeros(11, 48)
    model.config |= {"item_table": "movie_id", "action_table": "action_weights"}
    model.config |= {"context_tables": ["user_id"]}
    run = TrainingRun(tmp_path, model, ["action_weights"])
    run.flags = []
    run.gin["DatasetArgs.dataset_name"] = "ml-20m"
    assert imported(run)["action_values"][2 * 4 - 1] == 4


def test_the_preprocessors_mlps_are_folded_in_unknown_ids_included(tmp_path, model, context):
    torch.manual_seed(1)
    nn = torch.nn
    mlps = {
        name: nn.Sequential(nn.Linear(width, 48), nn.ReLU(), nn.Linear(48, 48)).requires_grad_(
            False
        )
        for name, width in [("_item_mlp", 20), ("_contextual_mlp", 12)]
    }
    mlp_of = dict.fromkeys(["item", "action"], mlps["_item_mlp"])
    mlp_of |= dict.fromkeys(["user", "region"], mlps["_contextual_mlp"])
    for table, mlp in mlp_of.items():
        name = f"embeddings.{table}.weight"
        model.stored[name] = model.weights[name] = model.stored[name][:, : mlp[0].in_features]
    model.stored["embeddings.item.ids"] = torch.arange(300) * 2  # So half the items are unknown.
    plain = model.embed
    model.embed = lambda table, id: mlp_of[table](plain(table, id))

    run = TrainingRun(tmp_path, model, ["action"])
    for name, mlp in mlps.items():
        run.ranks[0] |= mlp.state_dict(prefix=f"{PREPROCESSOR}{name}._mlp.")
    imported(run)
    check_logits(run, context.requests, map(model.forward, context.requests))


def test_norms_and_biases_that_were_not_learned(tmp_path, model, context):
    run = TrainingRun(tmp_path, model, ["action"], tensor_parallel=1)
    run.gin["RankingArgs.prediction_head_bias"] = False
    run.ranks[0] = {k: v for k, v in run.ranks[0].items() if not re.search("bias|norm|_ln_", k)}
    model.weights = {k: v for k, v in model.weights.items() if not re.search("bias|norm", k)}
    imported(run)
    check_logits(run, context.requests, map(model.forward, context.requests))


def test_a_large_table_is_streamed(run, context):
    run.save()
    rows = 1 << 20  # 192 MiB.
    with open(run.dump_folder / "item_emb_keys.rank_1.world_size_2", "ab") as keys:
        keys.write(np.arange(1000, 1000 + rows).tobytes())
    values = run.dump_folder / "item_emb_values.rank_1.world_size_2"
    os.truncate(values, values.stat().st_size + rows * 48 * 4)
    tracemalloc.start()  # It sees NumPy's arrays, which is what the dumps are read into.
    try:
        imported(run)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 << 20 < peak < 64 << 20
    check_logits(run, context.requests, context.logits)
    shutil.rmtree(run.output)


@pytest.mark.filterwarnings("ignore:Please use DTensor")
def test_sharded_placeholders_and_the_optimizers_classes_are_skipped(run, context, tmp_path):
    from torch import distributed
    from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        shard = Shard.from_tensor_and_offsets(torch.zeros(1, 48), [0, 0], 0)
        placeholder = init_from_local_shards([shard], 1, 48)
        run.ranks[0][f"{DYNAMIC}.embeddings.item.weight"] = placeholder
        run.optimizer = defaultdict(dict, state=[placeholder, np.float64(1), np.arange(3)])
        run.save()
    finally:
        distributed.destroy_process_group()
    with pytest.raises(pickle.UnpicklingError):
        torch.load(run.weights_path(), weights_only=True)
    imported(run)
    check_logits(run, context.requests, context.logits)


@pytest.mark.parametrize("function", [os.mkdir, os.makedirs, shutil.copytree])
def test_code_in_a_pickle_never_runs(run, tmp_path, refused, function):
    marker = tmp_path / "ran"
    (tmp_path / "empty").mkdir()
    arguments = [tmp_path / "empty"] * (function is shutil.copytree) + [marker]

    class Call:
        def __reduce__(self):
            return function, tuple(map(str, arguments))

    run.ranks[0]["_mlp._mlp.0.bias"] = Call()
    refused(run, "holds code|has no tensor _mlp._mlp.0.bias")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("NetworkArgs.is_causal", False, "is_causal is False"),
        ("NetworkArgs.target_group_size", 4, "target_group_size is 4"),
        ("NetworkArgs.num_layers", 3, "no tensor .*layers.2"),
        ("NetworkArgs.num_layers", 1, "layers.1.* has no place"),
        ("NetworkArgs.kv_channels", 16, r"is \[48, 256\], but the gin file implies \[48, 128\]"),
        ("NetworkArgs.hidden_size", "48", "hidden_size is '48'"),
        ("NetworkArgs.dtype_str", "int8", "dtype_str is 'int8'"),
        ("RankingArgs.prediction_head_arch", [24], "_mlp.2.* has no place"),
        ("RankingArgs.prediction_head_bias", False, "bias has no place"),
    ],
)
def test_a_gin_file_that_cannot_be_served_is_refused_by_name(run, refused, key, value, message):
    run.gin[key] = value
    run.flags.append("--causal-context")  # It excuses nothing else.
    refused(run, message)


def test_time_encoding_is_refused(run, refused):
    run.ranks[0][PREPROCESSOR + "_positional_encoder._timestamp_embeddings_weight"] = torch.ones(1)
    refused(run, "time encoding")


def test_context_that_saw_the_history_needs_a_flag(run, refused, context):
    del run.gin["NetworkArgs.disable_contextual_mask"]
    refused(run, "disable_contextual_mask.*--causal-context")
    run.flags.append("--causal-context")
    imported(run)
    check_logits(run, context.requests, context.logits)


def test_a_model_without_context_or_actions_needs_no_flag(tmp_path, model, context):
    model.config |= {"context_tables": [], "action_table": None}
    run = TrainingRun(tmp_path, model, ["item"])
    del run.gin["NetworkArgs.disable_contextual_mask"]
    imported(run)
    request = context.longest | {"context": [], "actions": []}
    check_logits(run, [request], [model.forward(request)])


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("user_*", None, "table user is neither"),
        ("item_emb_*.rank_1.*", None, "rank_1.world_size_2 is missing"),
        ("item_emb_values.rank_0.*", lambda data: data[:-4], "bytes, but 150 keys"),
        ("item_emb_keys.rank_0.*", lambda data: bytes(len(data)), "lists id 0 twice"),
        ("item_emb_*", lambda data: b"", "empty on every rank"),
        ("item_opt_args.json", lambda data: b'{"dist_type": "continuous"}', "not the raw ids"),
        ("item_opt_args.json", lambda data: data[:-1], "not a JSON object"),
        ("model.0.pth", None, "model.0.pth is missing"),
        ("model.0.pth", lambda data: data[: len(data) // 2], "cut short"),
        ("model.0.pth", lambda data: b"", "cut short"),
    ],
)
def test_missing_and_damaged_files_are_errors(run, refused, pattern, change, message):
    run.save()
    for path in list(run.checkpoint.rglob(pattern)):
        if change:
            path.write_bytes(change(path.read_bytes()))
        else:
            path.unlink()
    refused(run, message)


def test_missing_tensors_and_ranks_are_errors(tmp_path, model, refused):
    runs = [TrainingRun(tmp_path / name, model, ["action"], 2, 2) for name in "abc"]
    del runs[0].ranks[1]
    refused(runs[0], "model.1.pth is missing")
    del runs[1].ranks[1][LAYER.format(1) + "_linear_proj.weight"]
    refused(runs[1], "model.1.pth has no tensor .*1._linear_proj.weight")
    del runs[2].ranks[0][FLAT + "action_weights"]
    refused(runs[2], "table action is neither")


def test_flags_that_are_missing_or_wrong_are_named(run, refused):
    names, rows = run.flags[:6], run.flags[6:]
    for run.flags, message in [
        (rows, "give --item-table"),
        (names, "give --table-rows region=ROWS"),
        ([*names, *rows, "--table-rows=region=5"], "do not divide"),
        ([*names, *rows, "--table-rows=region=16"], "24 wide, not 48"),
        ([*names, "--table-rows=4"], "NAME=ROWS"),
        ([*names, *rows, "--gin=absent.gin"], "absent.gin: No such file"),
    ]:
        refused(run, message)


def test_a_folder_that_has_something_is_left_alone(run, refused):
    run.output.mkdir()
    (run.output / "config.json").write_text("mine")
    refused(run, "not empty")
    assert (run.output / "config.json").read_text() == "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_gin_as_people_write_it(run, context, encoding):
    del run.gin["NetworkArgs.hidden_size"], run.gin["NetworkArgs.kv_channels"]
    run.gin["NetworkArgs.num_layers"] = 9
    run.save()
    run.gin_path.rename(run.gin_path.with_name("base.gin"))
    text = """# Modèle de classement
import utils.gin_config_args
include 'base.gin'

WIDTH = 48
utils.NetworkArgs.hidden_size = %WIDTH  # A macro.
NetworkArgs.num_layers=2
eval/NetworkArgs.num_layers = 5
NetworkArgs:
    kv_channels = 32
RankingArgs.prediction_head_arch = (
    24, 3,
)
OptimizerArgs.schedule = @cosine()"""
    run.gin_path.write_text(text, encoding, newline="\r\n")
    imported(run)
    check_logits(run, context.requests, context.logits)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("NetworkArgs.num_layers = [2", "gin syntax"),
        ("NetworkArgs.num_layers = " + "[" * 100_000, "gin syntax"),
        ("NetworkArgs.num_layers = %DEPTH", "%DEPTH has no value"),
        ("A = [%A, %A]\nNetworkArgs.num_layers = %A", "%A has no value"),
        ("include 'ranking.gin'", "cycle"),
        ("#" * (1 << 20), "over 1048576 bytes"),
    ],
    ids=lambda text: text[:30],
)
def test_a_broken_gin_file_is_refused(run, refused, line, message):
    run.save()
    run.gin_path.write_text(run.gin_path.read_text() + line)
    refused(run, message)
