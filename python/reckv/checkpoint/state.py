"""One rank's weights, read without running any code that the file names."""

from pathlib import Path
from typing import Any

import torch

from reckv import _dtypes
from reckv.errors import InvalidArgumentError

FLOATS = frozenset(_dtypes.by_torch_dtype())


class _Inert:
    """Stands in for a class or function that weights_only does not know, and only keeps data."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.pickled_state = state


class _InertTensor(torch.Tensor):
    """Stands in for a ShardedTensor, which PyTorch rebuilds only as a subclass of Tensor."""

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **keywords: Any) -> Any:
        return NotImplemented

    def __setstate__(self, state: object) -> None:
        self.pickled_state = state


def _stand_in(name: str) -> Any:
    if name == "builtins.getattr":  # How a pickle names a nested class, as ShardedTensor has.
        return lambda *arguments: _Inert
    if name == "collections.defaultdict":  # Only a real dict may be given items.
        return lambda *arguments: {}
    return type("Inert", (_InertTensor if name.endswith("Tensor") else _Inert,), {})


def _load(path: Path) -> Any:
    # Sharded tables and the optimizer's state name classes of libraries that need not be
    # installed, and whose code must not run.
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [_Inert, *((_stand_in(name), name) for name in names)]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


class RankState:
    """Hands out tensors by name and shape, and remembers which were asked for."""

    def __init__(self, checkpoint: Path, rank: int) -> None:
        self.path = checkpoint / "torch_module" / f"model.{rank}.pth"
        if not self.path.is_file():
            raise InvalidArgumentError(
                f"{self.path} is missing; give the whole iter<N> folder that training wrote"
            )
        try:
            saved = _load(self.path)
        except Exception as error:  # A damaged pickle can raise anything.
            raise InvalidArgumentError(
                f"{self.path} cannot be loaded as plain weights ({type(error).__name__}); it is "
                "cut short, damaged or holds code, so copy it again from the training run"
            ) from error
        tensors = saved.get("model_state_dict") if isinstance(saved, dict) else None
        if not isinstance(tensors, dict):
            raise InvalidArgumentError(
                f"{self.path} has no model_state_dict; give a checkpoint that training wrote"
            )
        self._tensors = {str(key): value for key, value in tensors.items()}
        self._taken: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._tensors.get(key) is not None

    def names(self) -> list[str]:
        return [key for key in self._tensors if key in self]

    def stand_in(self, key: str) -> Any:
        """What took the place of an object. Its `pickled_state` is data, and is unchecked."""
        return self._tensors.get(key)

    def take(self, key: str, *shape: int | None) -> torch.Tensor:
        """None in `shape` takes any size, and no shape any tensor."""
        tensor = self._tensors.get(key)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise InvalidArgumentError(
                f"{self.path} has no tensor {key}; give the gin file that it was trained with"
            )
        assert isinstance(tensor, torch.Tensor)
        sizes = list(tensor.shape)
        fits = len(sizes) == len(shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, sizes, strict=True)
        )
        if shape and not fits:
            raise InvalidArgumentError(
                f"{self.path}: {key} is {sizes}, but the gin file implies {list(shape)}; give the "
                "gin file that it was trained with"
            )
        if tensor.dtype not in FLOATS:
            raise InvalidArgumentError(f"{self.path}: {key} is {tensor.dtype}; save it as float32")
        self._taken.add(key)
        return tensor.detach()

    def check_all_taken(self) -> None:
        """A weight of the network that is left over would mean silently different scores."""
        for key in self.names():
            in_network = key.startswith(("_hstu_block.", "_mlp."))
            if in_network and key not in self._taken and not key.endswith("_extra_state"):
                raise InvalidArgumentError(
                    f"{self.path}: {key} has no place in the model that the gin file describes; "
                    "give the gin file that it was trained with"
                )
