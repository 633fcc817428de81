"""A digest of a model's weights and settings, cheap enough to take for every batch.

NVIDIA builds its model in inference mode, where tensors count no versions, and a write through
`.data` counts none anywhere. So the dense weights are summed on their device each time. A static
table may be too large for that, and is summed again only after something could have written to it.
"""

import contextlib
import hashlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

# The width is a prime, so that no pattern in a matrix lines up with the columns of the sums.
_ROW_BYTES = 4093 * 8
_CHUNK_BYTES = 4096 * _ROW_BYTES
# The rows of these tables lie in a hash table or a parameter server, and not in tensors.
_UNREAD = "_dynamic_embedding_collection"
_NO_SETTINGS = {"_device", "_is_full_backward_hook"}

_table_sums: weakref.WeakKeyDictionary[torch.UntypedStorage, bytes] = weakref.WeakKeyDictionary()
_table_lock = threading.Lock()


def digest(model: torch.nn.Module) -> bytes:
    facts: list[object] = []
    dense: dict[torch.device, list[Tensor]] = defaultdict(list)
    for path, module in model.named_modules():
        if _UNREAD in path:
            continue
        if path.startswith("dense_module"):
            facts += _settings(module)
        for name, weight in _own_weights(module):
            facts.append((path, name, weight.dtype, *weight.shape))
            if path.startswith("sparse_module"):
                facts.append((weight.storage_offset(), weight.stride(), _table_sum(weight)))
            else:
                dense[weight.device].append(weight.detach().contiguous().view(-1).view(torch.uint8))
    facts += map(_sum, dense.values())
    return hashlib.blake2b(repr(facts).encode(), digest_size=16).digest()


def _settings(module: torch.nn.Module) -> list[tuple[str, object]]:
    """Their modules keep settings such as epsilon in private attributes."""
    return [
        (name, value)
        for name, value in vars(module).items()
        if type(value) in (bool, int, float)
        and (name.startswith("_") or name == "use_cudagraph")
        and name not in _NO_SETTINGS
    ]


def _own_weights(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Their layers also keep transposed weights in plain attributes, beside scratch tensors."""
    plain = {name: value for name, value in vars(module).items() if name.endswith("weight")}
    for name, value in (module._parameters | module._buffers | plain).items():
        if isinstance(value, Tensor) and not value.is_meta:
            yield name, value


def _sum(pieces: list[Tensor]) -> bytes:
    """Lays the bytes out as a matrix of words, and hashes the sum of each row and each column."""
    padding = pieces[0].new_zeros(-sum(map(len, pieces)) % _ROW_BYTES)
    words = torch.cat([*pieces, padding]).view(-1, _ROW_BYTES).view(torch.int64)
    sums = torch.cat([words.sum(0), words.sum(1)]).cpu().numpy()
    return hashlib.blake2b(sums.tobytes(), digest_size=16).digest()


def _table_sum(table: Tensor) -> bytes:
    """Marks the storage copy-on-write. PyTorch clears that mark before any write."""
    storage = table.untyped_storage()
    with _table_lock:
        if storage in _table_sums and cast(Any, torch._C)._is_cow_tensor(table):
            return _table_sums[storage]
        whole = torch.empty(0, dtype=torch.uint8, device=table.device).set_(storage)
        total = b"".join(_sum([chunk]) for chunk in torch.split(whole, _CHUNK_BYTES))
        # Memory that NumPy, a file or another process shares can change with the mark in place.
        shared = not storage.resizable() or (table.is_cpu and storage.is_shared())
        if hasattr(torch._C, "_is_cow_tensor") and not shared:
            with contextlib.suppress(RuntimeError):  # Some allocators do not allow the mark.
                torch._lazy_clone(whole)  # The clone dies at once, so a write will copy nothing.
                _table_sums[storage] = total
        return total
