"""The tiers below the gpu, and handles for the transfers to and from them."""

import enum
import time
from dataclasses import dataclass, field
from typing import Any

import torch

import reckv
from reckv.compat._batch import Batch
from reckv.compat.gpu_kvcache_manager import GPUKVCacheManager
from reckv.compat.kvcache_utils import KVIndexMeta, KVLookupResult
from reckv.errors import InvalidArgumentError, UnavailableError


class HostKVTaskStatus(enum.Enum):
    UNINITIALIZED = "uninitialized"
    SKIPPED = "skipped"
    LAUNCHED = "launched"
    READY = "ready"
    EVENT_READY = "event_ready"
    TIMEOUT = "timeout"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(eq=False)
class HostKVWaitResult:
    status: HostKVTaskStatus
    ready: bool
    message: str = ""
    failed_mask: torch.Tensor | None = None
    failed_user_ids: list[int] | None = None


@dataclass(eq=False)
class HostKVTaskHandle:
    backend: str
    user_ids: torch.Tensor | None = None
    handle: reckv.Step | None = None
    status: HostKVTaskStatus = HostKVTaskStatus.UNINITIALIZED
    metadata: dict[str, Any] = field(default_factory=dict)
    time_launched: float = field(default_factory=time.time)
    is_layerwise: bool = False
    _batch: Batch | None = field(default=None, repr=False)

    def stream_wait_layer(self, layer_idx: int) -> None:
        """Orders the current CUDA stream after the loads of that layer and those before it.

        Raises if one failed: the model has already dropped the tokens that it would need to
        recompute them, and never looks at a status. The same request can then be sent again.
        """
        if self._batch is None or self.handle is None or not self.is_layerwise:
            return
        try:
            self._batch.wait_layer(layer_idx)
        except UnavailableError:
            self.status = HostKVTaskStatus.FAILED
            raise


class HostKVStorageBase:
    """Shows what the tiers below the gpu hold. Transfers and evictions go through the manager."""

    def __init__(self, backend_name: str, pages: GPUKVCacheManager) -> None:
        self.backend_name = backend_name
        self._pages = pages

    def lookup_kvcache(self, index_meta: KVIndexMeta) -> KVLookupResult:
        """Says what these tiers hold by now of a batch that the manager has looked up."""
        if len(index_meta._histories) != len(index_meta.user_ids):
            raise InvalidArgumentError(
                "this batch has not been looked up; call KVCacheManager.lookup_kvcache first"
            )
        *_, lengths = self._pages._survey(index_meta._histories)
        return KVLookupResult(index_meta.user_ids, host_cached_lengths=lengths)


HostKVStorageManagerBase = HostKVStorageBase
