"""Writes a safetensors file piece by piece. The safetensors library needs every tensor at once."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from reckv import _dtypes

_TYPE_NAMES = {key: dtype.safetensors_name for key, dtype in _dtypes.by_torch_dtype().items()}
_TYPE_NAMES[torch.int64] = "I64"


@dataclass(frozen=True)
class Streamed:
    """A tensor, as runs of rows that are made only while they are written."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Iterable[torch.Tensor]

    @staticmethod
    def whole(tensor: torch.Tensor) -> "Streamed":
        return Streamed(tensor.dtype, tuple(tensor.shape), [tensor])


def write(path: Path, tensors: Mapping[str, Streamed]) -> None:
    # Widest first, after a header padded to 8 bytes, leaves every tensor aligned without gaps.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header = {}
    end = 0
    for name in names:
        tensor = tensors[name]
        begin, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {
            "dtype": _TYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [begin, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in tensors[name].pieces:
                file.write(piece.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
