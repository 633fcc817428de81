"""The entrance, which hands every call to its backend."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike

import reckv
from reckv.compat.default_kvcache_backend import DefaultKVCacheBackend
from reckv.compat.gpu_kvcache_manager import GPUKVCacheManager
from reckv.compat.host_kvstorage_manager import (
    HostKVStorageBase,
    HostKVTaskHandle,
    HostKVWaitResult,
)
from reckv.compat.kvcache_backend import KVCacheBackend
from reckv.compat.kvcache_config import KVCacheConfig
from reckv.compat.kvcache_metadata import KVCacheMetadata
from reckv.compat.kvcache_utils import KVIndexMeta, KVLookupResult


def _of_backend(name: str) -> Any:
    """Makes a manager's property that reads and writes the backend's attribute `name`."""
    return property(
        lambda manager: getattr(manager.backend, name),
        lambda manager, value: setattr(manager.backend, name, value),
    )


class KVCacheManager:
    """DefaultKVCacheBackend says what each method does."""

    cache: reckv.KvCache = _of_backend("cache")
    """The cache offers what NVIDIA's API lacks: stats, metrics, forget and close."""
    gpu_kvcache_mgr: GPUKVCacheManager = _of_backend("gpu_kvcache_mgr")
    host_kvstorage_manager: HostKVStorageBase = _of_backend("host_kvstorage_manager")
    ongoing_onboard_tasks: Sequence[HostKVTaskHandle] = _of_backend("ongoing_onboard_tasks")
    ongoing_offload_tasks: Sequence[HostKVTaskHandle] = _of_backend("ongoing_offload_tasks")

    def __init__(self, backend: KVCacheBackend) -> None:
        if not isinstance(backend, KVCacheBackend):
            raise reckv.InvalidArgumentError(
                f"backend is a {type(backend).__name__}; give a KVCacheBackend, or call from_config"
            )
        self.backend = backend

    @classmethod
    def from_config(cls, config: KVCacheConfig) -> "KVCacheManager":
        return cls(DefaultKVCacheBackend.from_config(config))

    def lookup_kvcache(
        self,
        user_ids: torch.Tensor,
        sequence_lengths: torch.Tensor,
        tokens: Sequence[ArrayLike] | None = None,
    ) -> tuple[KVIndexMeta, KVLookupResult]:
        """Says what is cached of each user's first `sequence_lengths` tokens, and moves nothing.

        `tokens` has, for each user, one id for each token. An attached model passes its own. A
        lookup with neither is refused, unless the configuration says append_only.
        """
        if type(self.backend) is str:  # type: ignore[comparison-overlap]
            raise reckv.InvalidArgumentError(
                "this manager is a copy, and a cache cannot be copied; replace it with the "
                "original, or with a new one from KVCacheManager.from_config"
            )
        keys = {} if tokens is None else {"tokens": tokens}  # A caller's backend may take none.
        return self.backend.lookup_kvcache(user_ids, sequence_lengths, **keys)

    def allocate_kvcache(
        self,
        index_meta: KVIndexMeta,
        lookup_results: KVLookupResult,
        output_kvcache_metadata: KVCacheMetadata | None = None,
    ) -> KVCacheMetadata:
        return self.backend.allocate_kvcache(index_meta, lookup_results, output_kvcache_metadata)

    def onboard_launch(
        self,
        index_meta: KVIndexMeta,
        lookup_result: KVLookupResult,
        kvcache_metadata: KVCacheMetadata,
    ) -> HostKVTaskHandle:
        return self.backend.onboard_launch(index_meta, lookup_result, kvcache_metadata)

    def onboard_wait(
        self, kv_index_meta: KVIndexMeta, task_handle: HostKVTaskHandle | None
    ) -> HostKVWaitResult:
        return self.backend.onboard_wait(kv_index_meta, task_handle)

    def onboard_try_wait(
        self, kv_index_meta: KVIndexMeta, task_handle: HostKVTaskHandle | None
    ) -> HostKVWaitResult:
        return self.backend.onboard_try_wait(kv_index_meta, task_handle)

    def offload_launch(
        self, index_meta: KVIndexMeta, kvcache_metadata: KVCacheMetadata | None = None
    ) -> HostKVTaskHandle | None:
        return self.backend.offload_launch(index_meta, kvcache_metadata)

    def offload_try_wait(self) -> None:
        self.backend.offload_try_wait()

    def offload_reap_completed(self) -> None:
        self.backend.offload_reap_completed()

    def offload_flush(self) -> None:
        self.backend.offload_flush()

    def evict(self, user_ids: torch.Tensor, for_gpu: bool = False, for_host: bool = False) -> None:
        self.backend.evict(user_ids, for_gpu=for_gpu, for_host=for_host)

    def evict_all(self, for_gpu: bool = False, for_host: bool = False) -> None:
        self.backend.evict_all(for_gpu=for_gpu, for_host=for_host)
