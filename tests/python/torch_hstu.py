"""An HSTU in PyTorch that owes nothing to RecKV's kernels, in parts for tests to put together."""

import json
import math

import torch
from safetensors.torch import load_file
from torch.nn import functional

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Hstu:
    def __init__(self, folder, device="cpu"):
        """The embeddings stay on the CPU, and so do the logits."""
        self.device = device
        self.config = json.loads((folder / "config.json").read_text())
        self.stored = load_file(folder / "model.safetensors")
        self.weights = {
            name: tensor.float().to(device if name.startswith(("layers", "head")) else "cpu")
            for name, tensor in self.stored.items()
        }
        self.layers = self.config["num_layers"]
        self.heads = (self.config["num_heads"], self.config["head_dim"])
        self.dtype = DTYPES[self.config["dtype"]]

    def history(self, request):
        """(table, id) for each token."""
        tables = self.config.get("context_tables", [])
        tokens = list(zip(tables, request.get("context", []), strict=True))
        for event, item in enumerate(request["items"]):
            tokens.append((self.config["item_table"], item))
            if self.config["action_table"]:
                tokens.append((self.config["action_table"], request["actions"][event]))
        return tokens

    def ids(self, request):
        return [id for _, id in self.history(request)]

    def embed(self, table, id):
        rows = self.weights[f"embeddings.{table}.weight"]
        ids = self.stored.get(f"embeddings.{table}.ids")
        return rows[id] if ids is None else rows[ids == id].sum(0)

    def inputs(self, request, positions):
        """The rows for those positions of the history, then one for each candidate."""
        history = self.history(request)
        tokens = [history[position] for position in positions]
        tokens += [(self.config["item_table"], item) for item in request["candidates"]]
        x = torch.stack([self.embed(*token) for token in tokens])
        if (table := self.weights.get("positions.weight")) is None:
            return x.to(self.device)
        rows = torch.tensor([*positions, *[len(history)] * len(request["candidates"])])
        return (x * math.sqrt(x.shape[1]) + table[rows.clamp(max=len(table) - 1)]).to(self.device)

    def project(self, layer, x):
        """u, v, q and k, each [rows, heads, head_dim]."""
        mixed = functional.silu(
            self._linear(f"layers.{layer}.uvqk", self._norm(f"layers.{layer}.input_norm", x))
        )
        u, v, q, k = mixed.view(len(x), 4, *self.heads).unbind(1)
        return u, v.to(self.dtype), q, k.to(self.dtype)

    def attend(self, layer, x, uvqk, positions, history_k, history_v):
        """The layer's output, given K and V of the whole history."""
        u, v, q, k = uvqk
        new, length = len(positions), len(history_k)
        keys = torch.cat([history_k, k[new:]]).float()
        values = torch.cat([history_v, v[new:]]).float()
        own = torch.tensor([*positions, *range(length, len(keys))], device=x.device)[:, None]
        columns = torch.arange(len(keys), device=x.device)
        mask = (columns == own) | ((columns < own) & (columns < length))
        scores = functional.silu(torch.einsum("ihd,jhd->hij", q, keys) / math.sqrt(self.heads[1]))
        a = torch.einsum("hij,jhd->ihd", scores * mask, values) / self.config["scaling_seqlen"]
        gated = u.flatten(1) * self._norm(f"layers.{layer}.output_norm", a.flatten(1))
        y = self._linear(f"layers.{layer}.proj", gated)
        return x + y if self.config["residual"] else y

    def head(self, x):
        x = functional.normalize(x, eps=1e-6)
        activation = getattr(functional, self.config["head_activation"])
        for index in range(len(self.config["head_sizes"])):
            x = self._linear(f"head.{index}", activation(x) if index else x)
        return x.cpu()

    def forward(self, request):
        """Without a cache."""
        positions = range(len(self.history(request)))
        x = self.inputs(request, positions)
        for layer in range(self.layers):
            _, v, _, k = uvqk = self.project(layer, x)
            x = self.attend(layer, x, uvqk, positions, k[: len(positions)], v[: len(positions)])
        return self.head(x[len(positions) :])

    def _linear(self, name, x):
        return functional.linear(x, *self._pair(name))

    def _norm(self, name, x):
        epsilon = self.config["layernorm_epsilon"]
        return functional.layer_norm(x, x.shape[1:], *self._pair(name), epsilon)

    def _pair(self, name):
        return self.weights.get(name + ".weight"), self.weights.get(name + ".bias")
