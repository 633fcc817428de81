"""Saves a model as training in NVIDIA recsys-examples does: a checkpoint and a gin file."""

import io
import itertools
import json

import torch

LAYER = "_hstu_block._attention_layers.{}."
PREPROCESSOR = "_hstu_block._preprocessor."
FLAT = "_embedding_collection._data_parallel_embedding_collection.embeddings."
DYNAMIC = "_embedding_collection._model_parallel_embedding_collection"


class TrainingRun:
    """Change `gin`, `ranks` or `dumps`, then call save."""

    def __init__(self, folder, model, flat, tensor_parallel=0, world=1):
        """Tables that are not in `flat` are dynamic. A tensor_parallel of 0 is the fused layer."""
        self.checkpoint = folder / "iter1000"
        self.gin_path = folder / "ranking.gin"
        self.dump_folder = self.checkpoint / "dynamicemb_module" / f"model.{DYNAMIC}"
        self.output = folder / "imported"
        config, weights = model.config, model.stored
        self.gin = {
            "DatasetArgs.dataset_name": "shop",
            "DatasetArgs.max_history_seqlen": 1000,
            "DatasetArgs.max_num_candidates": 100,
            "NetworkArgs.dtype_str": str(model.dtype).removeprefix("torch."),
            "NetworkArgs.num_layers": model.layers,
            "NetworkArgs.hidden_size": config["hidden_size"],
            "NetworkArgs.num_attention_heads": config["num_heads"],
            "NetworkArgs.kv_channels": config["head_dim"],
            "NetworkArgs.scaling_seqlen": config["scaling_seqlen"],
            "NetworkArgs.disable_contextual_mask": True,
            "RankingArgs.prediction_head_arch": config["head_sizes"],
            "RankingArgs.prediction_head_act_type": config["head_activation"],
            "TensorModelParallelArgs.tensor_model_parallel_size": max(tensor_parallel, 1),
        }
        tables = [config["item_table"], config["action_table"], *config["context_tables"]]
        self.flags = ["--item-table", tables[0], "--action-table", tables[1] or ""]
        self.flags += ["--context-tables", ",".join(tables[2:])]

        shared = {
            PREPROCESSOR + "_positional_encoder._position_embeddings_weight": weights[
                "positions.weight"
            ]
        }
        for index, part in itertools.product(range(len(config["head_sizes"])), ("weight", "bias")):
            shared[f"_mlp._mlp.{2 * index}.{part}"] = weights[f"head.{index}.{part}"]
        rows = {name: weights[f"embeddings.{name}.weight"] for name in tables if name}
        shared[FLAT + "/".join(flat) + "_weights"] = torch.cat([rows[n] for n in flat]).flatten()
        self.flags += [f"--table-rows={name}={len(rows[name])}" for name in flat]

        self.ranks = [dict(shared) for _ in range(world)]
        for (rank, state), layer in itertools.product(enumerate(self.ranks), range(model.layers)):
            prefix = f"layers.{layer}."
            own = {n.removeprefix(prefix): t for n, t in weights.items() if n.startswith(prefix)}
            if tensor_parallel:
                saved = _native(own, *model.heads, rank % tensor_parallel, tensor_parallel)
            else:
                saved = _fused(own)
            for part in "weight", "bias":
                saved[f"_input_layernorm_{part}"] = own[f"input_norm.{part}"]
            state |= {LAYER.format(layer) + key: value for key, value in saved.items()}

        self.dumps = {}
        for name in rows.keys() - set(flat):
            ids = weights.get(f"embeddings.{name}.ids", torch.arange(len(rows[name])))
            shuffled = torch.randperm(len(ids), generator=torch.Generator().manual_seed(1))
            self.dumps[f"{name}_opt_args.json"] = json.dumps({"dist_type": "roundrobin"}).encode()
            for rank in range(world):
                own = shuffled[ids[shuffled] % world == rank]
                for kind, array in ("keys", ids), ("values", rows[name].float()), ("scores", ids):
                    file = f"{name}_emb_{kind}.rank_{rank}.world_size_{world}"
                    self.dumps[file] = array[own].numpy().tobytes()
        self.optimizer = None

    def weights_path(self, rank=0):
        return self.checkpoint / "torch_module" / f"model.{rank}.pth"

    def save(self):
        self.dump_folder.mkdir(parents=True)
        self.weights_path().parent.mkdir()
        for rank, state in enumerate(self.ranks):
            saved = {"model_state_dict": state, "optimizer_state_dict": self.optimizer}
            torch.save(saved, self.weights_path(rank))
        for name, data in self.dumps.items():
            (self.dump_folder / name).write_bytes(data)
        self.gin_path.write_text("".join(f"{key} = {self.gin[key]!r}\n" for key in self.gin))

    def arguments(self):
        paths = [self.checkpoint, "--gin", self.gin_path, "--output", self.output]
        return [*map(str, paths), *self.flags]


def _fused(layer):
    return {
        "_linear_uvqk_weight": layer["uvqk.weight"].T.contiguous(),
        "_linear_uvqk_bias": layer["uvqk.bias"],
        "_output_layernorm_weight": layer["output_norm.weight"],
        "_output_layernorm_bias": layer["output_norm.bias"],
        "_linear_proj_weight": layer["proj.weight"].T.contiguous(),
    }


def _native(layer, heads, d, rank, ranks):
    own_heads = range(rank * heads // ranks, (rank + 1) * heads // ranks)
    # Channel c of part j of head h is output h*4d + j*d + c here, and j*W + h*d + c when fused.
    outputs = [j * heads * d + h * d + c for h in own_heads for j in range(4) for c in range(d)]
    inputs = [h * d + c for h in own_heads for c in range(d)]
    return {
        "_linear_uvqk.weight": layer["uvqk.weight"][outputs],
        "_linear_uvqk.bias": layer["uvqk.bias"][outputs],
        "_linear_uvqk._extra_state": io.BytesIO(b"scales"),
        "_output_ln_dropout_mul.weight": layer["output_norm.weight"],
        "_output_ln_dropout_mul.bias": layer["output_norm.bias"],
        "_linear_proj.weight": layer["proj.weight"][:, inputs],
        "_linear_proj._extra_state": None,
    }
