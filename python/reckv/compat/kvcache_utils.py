"""What a lookup returns."""

from dataclasses import dataclass, field
from typing import Any

import torch

import reckv
from reckv.errors import UnavailableError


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
    _step: reckv.Step | None = field(default=None, repr=False)


class KVLookupResult:
    """Counts of tokens for each user, as int32 on the CPU. Only whole pages count."""

    def __init__(
        self,
        user_ids: torch.Tensor,
        cached_lengths: torch.Tensor | None = None,
        gpu_cached_start_indices: torch.Tensor | None = None,
        gpu_cached_lengths: torch.Tensor | None = None,
        host_cached_lengths: torch.Tensor | None = None,
    ) -> None:
        def from_zero(lengths: torch.Tensor | None) -> torch.Tensor | None:
            return None if lengths is None else torch.zeros_like(lengths)

        self.user_ids = user_ids
        self.cached_start_indices = from_zero(cached_lengths)
        self.gpu_cached_start_indices = gpu_cached_start_indices
        self.gpu_cached_lengths = gpu_cached_lengths
        self.host_cached_start_indices = from_zero(host_cached_lengths)
        self.host_cached_lengths = host_cached_lengths
        self.token_ids = None
        self.token_mask = None
        self.extra: dict[str, Any] = {}
        self._cached_lengths = cached_lengths
        self._relied_on = False

    @property
    def cached_lengths(self) -> torch.Tensor | None:
        """Final once allocate_kvcache has returned. Until then nothing holds the blocks."""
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
