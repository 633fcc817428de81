"""Invented inputs on which a model and RecKV are compared. They are the same in every run."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from reckv.torch import _replacement

# Each row of a batch has its own size of values. A norm's epsilon shows only in small ones, and a
# clamp only in large ones.
_SCALES = (1.0, 0.02, 30.0)
SHORT_HISTORIES = (40, 5, 12)


class Kind(NamedTuple):
    """A kind of call, for which the layers may have arithmetic of its own."""

    timed: bool
    candidates: int = 0


class Probe:
    def __init__(self, weight: Tensor) -> None:
        """Vectors get the type and the device of `weight`."""
        self._weight = weight
        self._random = torch.Generator().manual_seed(0)

    def vectors(self, lengths: Sequence[int], width: int) -> list[Tensor]:
        return [
            (torch.randn(length, width, generator=self._random) * scale).to(self._weight)
            for length, scale in zip(lengths, _SCALES, strict=False)
        ]

    def times(self, count: int) -> Tensor:
        """Unix seconds, with gaps of every size from nothing to several days."""
        gaps = 10 ** (6 * torch.rand(count, generator=self._random)) - 1
        return 1_700_000_000 + gaps.long().cumsum(0)

    def choices(self, count: int, among: int) -> Tensor:
        return torch.randint(among, (count,), generator=self._random)

    def padded(
        self, lengths: Sequence[int], width: int, to: int, *, left: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the vectors, which of them are events, and times with a column for the request."""
        vectors = self._weight.new_zeros(len(lengths), to, width)
        real = torch.zeros_like(vectors[..., 0], dtype=torch.bool)
        for row, events in enumerate(self.vectors(lengths, width)):
            place = slice(to - len(events), to) if left else slice(len(events))
            vectors[row, place], real[row, place] = events, True
        return vectors, real, torch.stack([self.times(to + 1) for _ in lengths]).to(real.device)


@contextlib.contextmanager
def probing(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile, the model runs its own inference. It is then left as it was."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), _replacement.own_methods():
            yield
    finally:
        for module in training:
            module.training = True


def in_float32(model: torch.nn.Module) -> torch.nn.Module:
    """In 16 bits, the rounding of a few layers is as large as a fault."""
    if all(weight.dtype == torch.float32 for weight in model.parameters()):
        return model
    return copy.deepcopy(model).float()


def working_dtype(weight: Tensor) -> torch.dtype:
    """The type in which PyTorch would now multiply by `weight`."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def tolerance(weight: Tensor) -> float:
    """How much of the largest output PyTorch's own rounding may account for."""
    device, dtype = weight.device.type, working_dtype(weight)
    if dtype == torch.bfloat16:
        return 5e-2
    # A GPU may multiply float32 with the precision of float16.
    return 2e-4 if dtype == torch.float32 and device == "cpu" else 1e-2


def difference(ours: Tensor, own: Tensor) -> float:
    """As a share of the largest of `own`. It is NaN unless both are finite."""
    ours, own = ours.cpu().float(), own.cpu().float()
    return float((ours - own).abs().max() / own.abs().max().clamp(min=1e-30))
