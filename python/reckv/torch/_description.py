"""Puts PyTorch's tensors in the form of a model folder; docs/model.md has the format."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import reckv
from reckv import _arguments, _dtypes
from reckv.checkpoint import model_folder
from reckv.checkpoint.safetensors_file import Streamed
from reckv.errors import InvalidArgumentError


def bucket_bounds(
    bucket_of: Callable[[Tensor], Tensor], buckets: int, device: torch.device
) -> list[int]:
    """The fewest seconds that reach each bucket after the first.

    They come from bisecting the library's own function, and so share its rounding, which
    differs between a CPU and a GPU.
    """
    wanted = torch.arange(1, buckets, device=device)
    low, high = torch.zeros_like(wanted), torch.full_like(wanted, 2**62)
    while bool((low < high).any()):
        middle = low + (high - low) // 2
        reached = bucket_of(middle) >= wanted
        low, high = torch.where(reached, low, middle + 1), torch.where(reached, middle, high)
    return high.tolist()


class Affine(NamedTuple):
    """Holds a weight and a bias that a model keeps outside any LayerNorm or Linear."""

    weight: Tensor
    bias: Any = None


WeightAndBias = Affine | torch.nn.LayerNorm | torch.nn.Linear


@dataclass
class Description:
    config: dict[str, Any]
    tensors: dict[str, Tensor | None] = field(default_factory=dict)

    @staticmethod
    def of_stack(
        *, hidden: int, heads: int, key_dim: int, value_dim: int, length: int, epsilon: float
    ) -> "Description":
        """Attention is divided by the longest history, `length`."""
        return Description(
            {
                "format": "reckv-hstu-2",
                "kind": "stack",
                "hidden_size": hidden,
                "num_layers": 0,
                "num_heads": heads,
                "head_dim": max(key_dim, value_dim),
                "value_dim": value_dim,
                "layernorm_epsilon": epsilon,
                "residual": True,
                "scaling_seqlen": length,
                "max_seq_len": length,
            }
        )

    def add_layer(
        self,
        *,
        input_norm: WeightAndBias,
        uvqk: Sequence[Tensor],
        uvqk_bias: Sequence[Tensor] | None,
        output_norm: WeightAndBias,
        proj: WeightAndBias,
        position_bias: Tensor | None = None,
        time_bias: Tensor | None = None,
    ) -> None:
        """`uvqk` is the four matrices, each [outputs, inputs]."""
        proj_parts = proj.weight.T.chunk(3 if self.config.get("concat_output") else 1)
        layer: Mapping[str, Tensor | None] = {
            "input_norm.weight": input_norm.weight,
            "input_norm.bias": input_norm.bias,
            "uvqk.weight": self._padded(*uvqk),
            "uvqk.bias": None if uvqk_bias is None else self._padded(*uvqk_bias),
            "output_norm.weight": self._padded(output_norm.weight),
            "output_norm.bias": self._padded(output_norm.bias),
            "proj.weight": self._padded(*proj_parts).T,
            "proj.bias": proj.bias,
            "position_bias": position_bias,
            "time_bias": time_bias,
        }
        index = self.config["num_layers"]
        self.tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
        self.config["num_layers"] += 1

    def add_items(self, ids: Tensor, inputs: Tensor, outputs: Tensor, bias: Tensor | None) -> None:
        self.config |= {"kind": "retrieval", "item_table": "item"}
        self.tensors |= {
            "embeddings.item.ids": ids,
            "embeddings.item.weight": inputs,
            "catalogue.weight": outputs,
            "catalogue.bias": bias,
        }

    def add_positions(self, positions: Tensor, counted_from: str) -> None:
        self.config |= {"position_buckets": len(positions), "positions_from": counted_from}
        self.tensors["positions.weight"] = positions

    def files(self, dtype: str) -> tuple[dict[str, Any], dict[str, Streamed]]:
        _arguments.choice("dtype", dtype, _dtypes.NAMES)
        tensors = {
            name: Streamed.whole(tensor.detach().cpu())
            for name, tensor in self.tensors.items()
            if tensor is not None
        }
        if any(tensor.dtype == torch.float64 for tensor in tensors.values()):
            raise InvalidArgumentError("the model is in float64; call its float() first")
        return self.config | {"dtype": dtype}, tensors

    def open(self, dtype: str, options: Mapping[str, Any]) -> reckv.Stack:
        with tempfile.TemporaryDirectory(prefix="reckv-") as folder:
            model_folder.write(Path(folder), *self.files(dtype))
            return reckv.Stack(folder, **options)

    def _padded(self, *parts: Tensor) -> Tensor:
        """Joins tensors along their first axis, with each head of each made head_dim long."""
        heads, width = self.config["num_heads"], self.config["head_dim"]
        whole = parts[0].new_zeros(len(parts), heads, width, *parts[0].shape[1:])
        for padded, part in zip(whole, parts, strict=True):
            padded[:, : len(part) // heads] = part.detach().reshape(heads, -1, *part.shape[1:])
        return whole.flatten(0, 2)
