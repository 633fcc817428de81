"""The settings of recsys_kvcache_manager. docs/migrating.md says what each becomes."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class KVCacheConfig:
    num_layers: int
    num_heads: int
    head_dim: int
    page_size: int
    offload_chunksize: int
    num_primary_cache_pages: int
    num_buffer_pages: int
    host_capacity_per_layer: int
    max_batch_size: int
    max_seq_len: int
    dtype: torch.dtype
    device: int | str | torch.device
    host_kvstorage_backend: str = "nop"
    onload_timeout_ms: float = 0
    offload_timeout_ms: float = 0
    offload_mode: str = "lazy"
    host_kvstorage_fail_policy: str = "fail_open"
    extra_configs: dict[str, Any] | None = None
    """The flexkv_* keys, and any option of RecKV."""
    model_version: str | None = None
    """Names the weights that attach does not read. Without it no block outlives its manager."""
    append_only: bool = False
    """Vouches that a user's history only grows, so that a lookup needs no tokens."""


get_kvcache_config = KVCacheConfig
