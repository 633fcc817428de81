"""What a lookup returns."""

import enum
import time
from dataclasses import dataclass, field
from typing import Any

import torch

import reckv
from reckv.compat._batch import Batch
from reckv.errors import InvalidArgumentError, UnavailableError


class KVCacheOffloadMode(enum.Enum):
    """The values of offload_mode, which has no effect."""

    LAZY = "lazy"
    EAGER = "eager"


@dataclass(eq=False)
class KVIndexMeta:
    """Holds the batch's pages from allocate_kvcache until offload_launch, or until dropped."""

    user_ids: torch.Tensor
    seq_lengths: torch.Tensor
    batch_size: int = 0
    # FlexKV's working state. Code that reads or sets it keeps running, and nothing here uses it.
    token_ids: Any = None
    token_mask: Any = None
    namespaces: Any = None
    slot_mappings: Any = None
    _histories: list[reckv.History] = field(default_factory=list, repr=False)
    _contexts: list[int] = field(default_factory=list, repr=False)
    _arrived: float = field(default_factory=time.monotonic, repr=False)
    _spare_pages: int = field(default=0, repr=False)
    _evicted_users: set[int] = field(default_factory=set, repr=False)
    """Those of the batch that were evicted for_host since its lookup."""
    _batch: Batch | None = field(default=None, repr=False)


class KVLookupResult:
    """Counts of tokens for each user, as int32 on the CPU. The tiers count whole pages."""

    def __init__(
        self,
        user_ids: torch.Tensor,
        cached_lengths: torch.Tensor | None = None,
        gpu_cached_start_indices: torch.Tensor | None = None,
        gpu_cached_lengths: torch.Tensor | None = None,
        host_cached_lengths: torch.Tensor | None = None,
        *,
        cached_start_indices: torch.Tensor | None = None,
        host_cached_start_indices: torch.Tensor | None = None,
        token_ids: torch.Tensor | None = None,
        token_mask: torch.Tensor | None = None,
        extra: dict[str, Any] | None = None,
    ) -> None:
        def starts(given: torch.Tensor | None, lengths: torch.Tensor | None) -> torch.Tensor | None:
            return torch.zeros_like(lengths) if given is None and lengths is not None else given

        self.user_ids = user_ids
        self.cached_start_indices = starts(cached_start_indices, cached_lengths)
        self.gpu_cached_start_indices = gpu_cached_start_indices
        self.gpu_cached_lengths = gpu_cached_lengths
        self.host_cached_start_indices = starts(host_cached_start_indices, host_cached_lengths)
        self.host_cached_lengths = host_cached_lengths
        self.token_ids = token_ids
        self.token_mask = token_mask
        self.extra = {} if extra is None else extra
        self._cached_lengths = cached_lengths
        self._relied_on = False

    @classmethod
    def merge(
        cls, lookup_res1: "KVLookupResult", lookup_res2: "KVLookupResult"
    ) -> "KVLookupResult":
        """Joins a lookup of the gpu and one of the host, in either order.

        The result counts what the tiers hold. Only the manager's lookup says where to resume.
        """
        gpu, host = lookup_res1, lookup_res2
        if gpu.gpu_cached_lengths is None or host.host_cached_lengths is None:
            gpu, host = host, gpu
        start, on_gpu = gpu.gpu_cached_start_indices, gpu.gpu_cached_lengths
        on_host = host.host_cached_lengths
        if start is None or on_gpu is None or on_host is None:
            raise InvalidArgumentError(
                "a tier's lengths are missing; merge a lookup of the gpu with one of the host"
            )
        if not torch.equal(gpu.user_ids, host.user_ids):
            raise InvalidArgumentError(
                f"the lookups are of users {gpu.user_ids.tolist()} and {host.user_ids.tolist()}; "
                "look up the same users in both tiers"
            )
        # Pages beyond a gap cannot be used, so there the host's prefix is all that counts.
        touching = (on_gpu > 0) & (start <= on_host)
        prefix = torch.where(touching, torch.maximum(on_host, start + on_gpu), on_host)
        return cls(
            gpu.user_ids,
            torch.where(on_host == 0, on_gpu, prefix).to(on_gpu.dtype),
            start,
            on_gpu,
            on_host,
            cached_start_indices=torch.where(on_host == 0, start, 0),
            extra=host.extra,
        )

    @property
    def cached_lengths(self) -> torch.Tensor | None:
        """Where the model resumes, which may be up to an event short of what the tiers hold.

        Final once allocate_kvcache has returned. Until then nothing holds the blocks.
        """
        self._relied_on = True
        return self._cached_lengths

    def _settle(self, lengths: list[int]) -> None:
        seen = None if self._cached_lengths is None else self._cached_lengths.tolist()
        if seen == lengths:
            return
        if self._relied_on:
            raise UnavailableError(
                f"cached_lengths was read as {seen}, but is {lengths} by now; look the batch up "
                "again, or read it after allocate_kvcache"
            )
        self._cached_lengths = torch.tensor(lengths, dtype=torch.int32)
