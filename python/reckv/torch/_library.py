"""What accelerate and export need to know of a library's model."""

import abc
import inspect
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from reckv import _dtypes
from reckv.errors import InvalidArgumentError
from reckv.torch._call import Call
from reckv.torch._description import Description
from reckv.torch._probe import Kind, Probe, working_dtype
from reckv.torch._replacement import Method
from reckv.torch._users import Names

Hook = tuple[object, str, Method]
"""An object, the name of one of its methods, and what takes that method's place."""
ScoredProbe = tuple[dict[str, Any], Tensor]
"""A request, and the library's own scores of its candidates."""


def class_names(instance: object) -> list[str]:
    """Its class and those above it, each as "package.Class"."""
    return [f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in type(instance).__mro__]


def require_class(part: object, name: str) -> None:
    """A subclass may compute anything, so it is refused too."""
    if (found := class_names(part)[0]) != name:
        raise InvalidArgumentError(
            f"the model has a {found} in place of {name}, and RecKV cannot tell what it computes; "
            "use the library's own class"
        )


def require_plain(layers: torch.nn.Module, own_classes: Iterable[str]) -> None:
    """Refuses an adapter, a hook or anything else that the weights alone do not describe."""
    common = ["Dropout", "LayerNorm", "Linear", "ModuleList", "SiLU"]
    known = {*own_classes, *(f"torch.{name}" for name in common)}
    for name, module in layers.named_modules(prefix="layers"):
        found = class_names(module)[0]
        if module._forward_hooks or module._forward_pre_hooks:
            found = "hook"
        elif module is not layers and "forward" in vars(module):
            found = "replaced forward"
        if found not in known:
            raise InvalidArgumentError(
                f"the model has a {found} at {name}, and RecKV cannot tell what it computes; "
                "remove it, or merge it into the weights"
            )


def _callers_level() -> int:
    """The stacklevel of the nearest code that is not RecKV's or PyTorch's."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("reckv", "torch"):
        level, frame = level + 1, frame.f_back
    return level


class Library(abc.ABC):
    layers: torch.nn.Module
    """The module whose forward RecKV takes over."""
    longest_history: int
    usual_call: Kind
    needs_time = False

    def __init__(self) -> None:
        self._said: set[str] = set()

    @abc.abstractmethod
    def stack(self, use_time: bool) -> Description: ...

    @abc.abstractmethod
    def retrieval(self, use_time: bool, left_padded_to: int | None) -> Description: ...

    @abc.abstractmethod
    def scored_probes(
        self, probe: Probe, use_time: bool, left_padded_to: int | None
    ) -> Iterable[ScoredProbe]:
        """Calls the whole model as its users do."""

    @abc.abstractmethod
    def probe_call(self, probe: Probe, kind: Kind, lengths: Sequence[int]) -> dict[str, Any]:
        """The arguments of layers.forward, for histories of these lengths."""

    @abc.abstractmethod
    def read_call(self, *arguments: Any, **keywords: Any) -> Call | None:
        """Takes the arguments of layers.forward. None is for a call that they must run."""

    def takes_back(self, refusal: InvalidArgumentError) -> bool:
        """Whether the layers must run a call that RecKV has refused."""
        return False

    def result(self, states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        """What layers.forward returns for those arguments."""
        return states

    @abc.abstractmethod
    def warn_of_settings(self) -> None: ...

    @abc.abstractmethod
    def after_call(self, call: Call, states: Tensor) -> None:
        """Runs after each call that RecKV has served, and never after a probe."""

    def hooks(self, names: Names) -> list[Hook]:
        """Further methods to replace."""
        return []

    def weight(self) -> Tensor:
        """Any one of the layers' weights, for its type and its device."""
        return next(self.layers.parameters()).detach()

    def dtype(self) -> str:
        """The type in which the layers would now compute K and V. Norms may be kept wider."""
        largest = max(self.layers.parameters(), key=Tensor.numel)
        dtype = _dtypes.by_torch_dtype().get(working_dtype(largest))
        return "fp32" if dtype is None else dtype.name

    def is_serving(self) -> bool:
        """A trace would keep RecKV's states as constants, and a part in training has dropout.

        A global hook must see every layer run.
        """
        jit: Any = torch.jit  # PyTorch gives this module no types.
        if torch.is_grad_enabled() or jit.is_tracing():
            return False
        every: Any = torch.nn.modules.module
        if every._global_forward_hooks or every._global_forward_pre_hooks:
            return False
        return not any(module.training for module in self.layers.modules())

    def no_reuse(self, cause: str, remedy: str) -> None:
        """Says each cause once."""
        if cause not in self._said:
            self._said.add(cause)
            warnings.warn(
                f"RecKV: {cause}, so a history is computed again after each new event. The scores "
                f"are still right. For reuse, {remedy}",
                stacklevel=_callers_level(),
            )
