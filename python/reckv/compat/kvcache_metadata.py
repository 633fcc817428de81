"""The page tables of one batch, as NVIDIA's kernels take them."""

from dataclasses import dataclass
from typing import Any

import torch

from reckv.errors import InvalidArgumentError


@dataclass(eq=False)
class KVCacheMetadata:
    """Tensors are int32, on the cache's device."""

    page_ids_gpu_buffer: torch.Tensor
    metadata_gpu_buffer: torch.Tensor
    kv_indices: torch.Tensor
    kv_indptr: torch.Tensor
    kv_last_page_len: torch.Tensor
    total_history_lengths: torch.Tensor
    total_history_offsets: torch.Tensor
    new_history_nnz_cuda: torch.Tensor
    new_history_offsets: torch.Tensor
    batch_indices: torch.Tensor
    position: torch.Tensor
    new_history_nnz: int
    kv_seqlens: torch.Tensor
    """This and kv_seqlen_offsets are the caller's to fill."""
    kv_seqlen_offsets: torch.Tensor
    max_seqlen: int = 0
    kv_cache_table: list[torch.Tensor] | None = None
    kv_onload_handle: Any = None
    onboard_slot_mappings: Any = None
    onboard_task_ids: Any = None


def get_kvcache_metadata_buffer(
    batch_size: int,
    num_new_tokens: int,
    num_pages: int,
    page_ids_gpu_buffer: torch.Tensor | None = None,
    metadata_gpu_buffer: torch.Tensor | None = None,
    device: int | str | torch.device | None = None,
) -> KVCacheMetadata:
    if metadata_gpu_buffer is not None:
        device = metadata_gpu_buffer.device
    elif device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"

    def zeros(size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=torch.int32, device=device)

    users, bounds = batch_size, batch_size + 1
    sizes = [bounds, users, users, bounds, 1, bounds, num_new_tokens, num_new_tokens]
    pages = zeros(num_pages) if page_ids_gpu_buffer is None else page_ids_gpu_buffer
    buffer = zeros(sum(sizes)) if metadata_gpu_buffer is None else metadata_gpu_buffer
    indptr, last, lengths, offsets, new, new_offsets, rows, positions = torch.split(
        buffer[: sum(sizes)], sizes
    )
    return KVCacheMetadata(
        page_ids_gpu_buffer=pages,
        metadata_gpu_buffer=buffer,
        kv_indices=pages,
        kv_indptr=indptr,
        kv_last_page_len=last,
        total_history_lengths=lengths,
        total_history_offsets=offsets,
        new_history_nnz_cuda=new,
        new_history_offsets=new_offsets,
        batch_indices=rows,
        position=positions,
        new_history_nnz=num_new_tokens,
        kv_seqlens=zeros(users),
        kv_seqlen_offsets=zeros(bounds),
    )


_VALUES = (
    "kv_indices",
    "kv_last_page_len",
    "new_history_nnz_cuda",
    "batch_indices",
    "position",
    "kv_seqlens",
)
_OFFSETS = ("kv_indptr", "total_history_offsets", "new_history_offsets", "kv_seqlen_offsets")


def _copy_padded(dst: KVCacheMetadata, src: KVCacheMetadata, name: str) -> None:
    into, values = getattr(dst, name), getattr(src, name)
    if len(into) < len(values):
        raise InvalidArgumentError(
            f"{name} needs {len(values)} entries, but the buffer has {len(into)}; make a larger one"
        )
    into[: len(values)] = values
    into[len(values) :] = values[-1] if name in _OFFSETS else 0


def copy_kvcache_metadata(dst: KVCacheMetadata, src: KVCacheMetadata) -> None:
    """Into the fixed buffers of a CUDA graph. Pads values with 0, and offsets with their last."""
    for name in *_VALUES, *_OFFSETS:
        _copy_padded(dst, src, name)
    dst.new_history_nnz = src.new_history_nnz
