"""Notices any change to a module's weights, settings, classes or hooks."""

import contextlib
from typing import Any, cast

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


def _is_unshared(tensor: Tensor) -> bool:
    """Whether every write goes through PyTorch. NumPy, DLPack and CUDA graphs hold bare pointers.

    Whoever holds one also holds the tensor or its storage, whose other owner is `storage` here.
    """
    storage, internals = tensor.untyped_storage(), cast(Any, torch._C)
    if not tensor.is_cpu or not storage.resizable() or storage.is_shared():
        return False
    with contextlib.suppress(AttributeError):  # Older releases keep no such counts.
        owners = cast(Any, tensor)._use_count(), internals._storage_Use_Count(storage._cdata)
        return owners == (1, 2)
    return False


class _Weight:
    """A tensor's values. Its version counter misses a fused optimiser and a write through .data.

    The values are a copy-on-write clone where that is safe. Any write then moves the tensor to new
    memory, so a tensor that is still in place needs no comparison.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._keep(tensor)

    def _keep(self, tensor: Tensor) -> None:
        if _is_unshared(tensor):
            with contextlib.suppress(RuntimeError):  # Not every allocator has such a clone.
                self.values, self._is_lazy = tensor.detach()._lazy_clone(), True
                return
        self.values, self._is_lazy = tensor.detach().clone(), False

    def equals(self, tensor: Tensor) -> bool:
        values = self.values
        if self._is_lazy and _place(tensor) == _place(values):
            return True
        if tensor.dtype != values.dtype or not torch.equal(tensor, values.to(tensor.device)):
            return False
        if self._is_lazy or tensor.device != values.device or _is_unshared(tensor):
            self._keep(tensor)
        return True


def _all_equal(kept: list[Tensor], tensors: list[Tensor]) -> bool:
    """Compares all of a type at once, since each comparison on a GPU waits for it."""
    forms = [[(t.device, t.dtype, t.shape) for t in side] for side in (kept, tensors)]
    if forms[0] != forms[1] or len({t.device for t in kept}) != 1:
        return False

    def joined(side: list[Tensor], dtype: torch.dtype) -> Tensor:
        return torch.cat([t.detach().ravel() for t in side if t.dtype == dtype])

    dtypes = {t.dtype for t in kept}
    return all(torch.equal(joined(kept, dtype), joined(tensors, dtype)) for dtype in dtypes)


def _read(layers: torch.nn.Module) -> tuple[list[object], list[Tensor]]:
    """Gives the settings, and the tensors."""
    modules = list(layers.modules())
    settings: list[object] = []
    # torch.compile patches Module itself, and pickle adds plain data to a class.
    for kind in dict.fromkeys(base for module in modules for base in type(module).__mro__):
        if kind not in (torch.nn.Module, object):
            settings += [v for v in vars(kind).values() if callable(v) or hasattr(v, "__get__")]
    tensors = []
    for module in modules:
        settings += [type(module), *module._forward_hooks, *module._forward_pre_hooks]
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
        if settings != self._settings:
            return False
        if tensors[0].is_cuda and _all_equal([weight.values for weight in self._weights], tensors):
            return True
        return all(map(_Weight.equals, self._weights, tensors))
