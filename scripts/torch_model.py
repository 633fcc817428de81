"""The benchmark model in plain PyTorch, for torch_peer.py and gpu_stages.py.

It saves what RecKV saves: the last layer computes only K and V of the history, masked attention is
skipped a block of queries at a time, and cached K and V wait in the layout and type that the
products want.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DEFAULT_CONFIG: dict[str, Any] = {
    "dtype": "bf16",
    "hidden_size": 1024,
    "num_layers": 8,
    "num_heads": 4,
    "head_dim": 256,
    "layernorm_epsilon": 1e-5,
    "residual": True,
    "scaling_seqlen": 1024,
    "head_sizes": [128, 10, 1],
    "head_activation": "relu",
    "item_table": "item",
    "action_table": "action",
}
DEFAULT_TABLE_ROWS = {"item": 10_000, "action": 128}

# For each layer, K and V as [users, heads, tokens, head_dim].
Cache = list[tuple[Tensor, Tensor]]
Result = TypeVar("Result")


@dataclass
class Batch:
    """Rows of the embedding tables, each as [users, count]."""

    items: Tensor
    actions: Tensor
    candidates: Tensor


@dataclass
class Model:
    config: dict[str, Any]
    weights: dict[str, Tensor]
    query_block: int

    def embed(self, batch: Batch, with_history: bool) -> Tensor:
        items, actions = (self.weights[f"embeddings.{name}.weight"] for name in ("item", "action"))
        if not with_history:
            return items[batch.candidates]
        events = torch.stack([items[batch.items], actions[batch.actions]], dim=2)
        return torch.cat([events.flatten(1, 2), items[batch.candidates]], dim=1)

    def norm(self, name: str, x: Tensor) -> Tensor:
        scale, shift = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return functional.layer_norm(
            x, x.shape[-1:], scale, shift, self.config["layernorm_epsilon"]
        )

    def project(self, layer: str, x: Tensor, first: int, count: int) -> tuple[Tensor, ...]:
        """Gives `count` of u, v, q and k from `first` on, as [users, heads, tokens, head_dim]."""
        heads, head_dim = self.config["num_heads"], self.config["head_dim"]
        rows = slice(first * heads * head_dim, (first + count) * heads * head_dim)
        weight, bias = self.weights[f"{layer}.uvqk.weight"], self.weights[f"{layer}.uvqk.bias"]
        y = functional.silu(functional.linear(x, weight[rows], bias[rows]), inplace=True)
        return y.view(*x.shape[:2], count, heads, head_dim).permute(2, 0, 3, 1, 4).unbind()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if not causal:
            return functional.silu(q @ k.mT, inplace=True) @ v
        sums = []
        for begin in range(0, q.shape[2], self.query_block):
            end = begin + self.query_block
            scores = functional.silu(q[:, :, begin:end] @ k[:, :, :end].mT, inplace=True)
            sums.append(scores.tril_(begin) @ v[:, :, :end])
        return torch.cat(sums, dim=2) if sums else q

    def forward(self, batch: Batch, cache: Cache | None = None) -> tuple[Tensor, Cache]:
        """Gives logits as [users, candidates, outputs], and the history's K and V."""
        config = self.config
        x = self.embed(batch, with_history=cache is None)
        history = x.shape[1] - batch.candidates.shape[1]
        kept: Cache = []
        for index in range(config["num_layers"]):
            layer = f"layers.{index}"
            normed = self.norm(f"{layer}.input_norm", x)
            if history > 0 and index == config["num_layers"] - 1:
                (v,), (k,) = self.project(layer, normed, 1, 1), self.project(layer, normed, 3, 1)
                u, _, q = self.project(layer, normed[:, history:], 0, 3)
                x = x[:, history:]
            else:
                u, v, q, k = self.project(layer, normed, 0, 4)
            k, v = (t.to(DTYPES[config["dtype"]]).to(x.dtype).contiguous() for t in (k, v))
            kept.append((k[:, :, :history], v[:, :, :history]) if cache is None else cache[index])

            q = q / math.sqrt(config["head_dim"])
            # So many history rows reach the next layer.
            live = x.shape[1] - batch.candidates.shape[1]
            own = functional.silu((q[:, :, live:] * k[:, :, history:]).sum(-1, keepdim=True))
            sums = self.attend(q[:, :, live:], *kept[-1], causal=False) + own * v[:, :, history:]
            if live > 0:
                sums = torch.cat([self.attend(q[:, :, :live], *kept[-1], causal=True), sums], dim=2)
            sums = sums.transpose(1, 2).flatten(2) / config["scaling_seqlen"]
            gated = u.transpose(1, 2).flatten(2) * self.norm(f"{layer}.output_norm", sums)
            x = x + functional.linear(gated, self.weights[f"{layer}.proj.weight"])
        return self.head(x), kept

    def head(self, x: Tensor) -> Tensor:
        x = functional.normalize(x, dim=-1, eps=1e-6)
        for index in range(len(self.config["head_sizes"])):
            weight, bias = self.weights[f"head.{index}.weight"], self.weights[f"head.{index}.bias"]
            x = functional.linear(x.relu() if index > 0 else x, weight, bias)
        return x


def capture(work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Gives a CUDA graph of `work`, and the result that each replay overwrites."""
    work()  # Compiling, tuning and setting up cuBLAS cannot happen during a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = work()
    return graph, result


def save_model(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Writes a folder for reckv.Model. `config` must have a max_seq_len."""
    kind = {"format": "reckv-hstu-2", "kind": "ranking"}
    (folder / "config.json").write_text(json.dumps(config | kind))
    save_file(weights, folder / "model.safetensors")


def default_weights(config: dict[str, Any] = DEFAULT_CONFIG) -> dict[str, Tensor]:
    hidden = config["hidden_size"]
    width = config["num_heads"] * config["head_dim"]
    weights = {
        f"embeddings.{table}.weight": torch.randn(rows, hidden)
        for table, rows in DEFAULT_TABLE_ROWS.items()
    }

    def add_linear(name: str, outputs: int, inputs: int) -> None:
        weights[f"{name}.weight"] = torch.randn(outputs, inputs) / math.sqrt(inputs)
        weights[f"{name}.bias"] = torch.randn(outputs) / 20

    for index in range(config["num_layers"]):
        add_linear(f"layers.{index}.uvqk", 4 * width, hidden)
        # V then averages zero. Otherwise the history would hardly move a logit.
        weights[f"layers.{index}.uvqk.bias"][width : 2 * width] -= 0.5
        add_linear(f"layers.{index}.proj", hidden, width)
        del weights[f"layers.{index}.proj.bias"]
        for name, size in (("input_norm", hidden), ("output_norm", width)):
            weights[f"layers.{index}.{name}.weight"] = torch.ones(size)
            weights[f"layers.{index}.{name}.bias"] = torch.zeros(size)
    sizes = config["head_sizes"]
    for index, (outputs, inputs) in enumerate(zip(sizes, [hidden, *sizes], strict=False)):
        add_linear(f"head.{index}", outputs, inputs)
    weights["head.0.weight"] *= math.sqrt(hidden)  # Its input has length 1.
    return {name: t.bfloat16() for name, t in weights.items()}
