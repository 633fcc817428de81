"""Handles for the transfers between the gpu tier and those below."""

import enum
import time
from dataclasses import dataclass, field
from typing import Any

import torch

import reckv
from reckv.errors import ResourceExhaustedError, UnavailableError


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

    def stream_wait_layer(self, layer_idx: int) -> None:
        """Orders the current CUDA stream after that layer's loads.

        Raises if one failed: the model has already dropped the tokens that it would need to
        recompute them, and never looks at a status. The same request can then be sent again.
        """
        if self.handle is None or not self.is_layerwise:
            return
        try:
            failed = self.status is HostKVTaskStatus.FAILED or not self.handle.wait_layer(layer_idx)
        except (ResourceExhaustedError, UnavailableError):  # From the replan that followed.
            failed = True
        if failed:
            self.status = HostKVTaskStatus.FAILED
            self.handle.cancel()
            raise UnavailableError(
                "a cached block was damaged or did not load in time, so this batch's pages are "
                "incomplete; run the batch again from lookup_kvcache"
            )


@dataclass(frozen=True)
class HostKVStorageManager:
    """The tiers below the gpu look after themselves; KVCacheManager.cache reaches them."""

    backend_name: str
