"""Notices any change to a module's weights, settings, classes or hooks."""

import contextlib
from typing import Any

import torch
from torch import Tensor

# These change without changing what an inference computes.
_NO_SETTINGS = {
    "training",
    "_compiled_call_impl",
    "_is_full_backward_hook",
    "_is_inference",
    "k_cache",
    "v_cache",
    "kv_caching_offsets",
    "max_kv_caching_len",
}


def _place(tensor: Tensor) -> tuple[object, ...]:
    """Unlike data_ptr, this does not count as a write to a copy-on-write tensor."""
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined, unused-ignore]
    return address, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class _Weight:
    """A tensor's values. Its version counter misses a fused optimiser and a write through .data.

    The values are a copy-on-write clone where that is safe. Any write then moves the tensor to new
    memory, so a tensor that is still in place needs no comparison.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._keep(tensor.detach())

    def _keep(self, tensor: Tensor) -> None:
        # NumPy and CUDA graphs hold bare pointers. PyTorch locks the size of what it lends NumPy.
        if tensor.is_cpu and tensor.untyped_storage().resizable():
            with contextlib.suppress(RuntimeError):  # Shared memory has no such clone.
                self._values, self._is_lazy = tensor._lazy_clone(), True
                return
        self._values, self._is_lazy = tensor.clone(), False

    def equals(self, tensor: Tensor) -> bool:
        values = self._values
        if self._is_lazy and _place(tensor) == _place(values):
            return True
        if tensor.dtype != values.dtype or not torch.equal(tensor, values.to(tensor.device)):
            return False
        if self._is_lazy or tensor.device != values.device:
            self._keep(tensor.detach())
        return True


def _read(layers: torch.nn.Module) -> tuple[list[object], list[Tensor]]:
    """Gives the settings, and the tensors."""
    every: Any = torch.nn.modules.module
    settings: list[object] = [*every._global_forward_hooks, *every._global_forward_pre_hooks]
    tensors = []
    for module in layers.modules():
        kind = type(module)
        settings += [kind, kind.forward, *module._forward_hooks, *module._forward_pre_hooks]
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if name in _NO_SETTINGS:
                continue
            if isinstance(value, int | float | str) or callable(value):
                settings += [name, value]
            elif isinstance(value, Tensor):
                settings.append(name)
                tensors.append(value)
    return settings, tensors


class Snapshot:
    def __init__(self, layers: torch.nn.Module) -> None:
        self._layers = layers
        self._settings, tensors = _read(layers)
        self._weights = [_Weight(tensor) for tensor in tensors]

    def is_current(self) -> bool:
        settings, tensors = _read(self._layers)
        return settings == self._settings and all(map(_Weight.equals, self._weights, tensors))
