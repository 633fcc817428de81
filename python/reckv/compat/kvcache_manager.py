"""The entrance, which hands every call to its backend."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike

import reckv
from reckv.compat.default_kvcache_backend import DefaultKVCacheBackend
from reckv.compat.gpu_kvcache_manager import GPUKVCacheManager
from reckv.compat.host_kvstorage_manager import (
    HostKVStorageManager,
    HostKVTaskHandle,
    HostKVTaskStatus,  # noqa: F401  Programs import it from here.
    HostKVWaitResult,
)
from reckv.compat.kvcache_backend import KVCacheBackend
from reckv.compat.kvcache_config import KVCacheConfig
from reckv.compat.kvcache_metadata import KVCacheMetadata
from reckv.compat.kvcache_utils import KVIndexMeta, KVLookupResult


class _OfBackend:
    """An attribute that is read from and written to the backend."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, manager: "KVCacheManager | None", owner: type) -> Any:
        return self if manager is None else getattr(manager.backend, self._name)

    def __set__(self, manager: "KVCacheManager", value: object) -> None:
        setattr(manager.backend, self._name, value)


def _of_backend() -> Any:
    return _OfBackend()


class KVCacheManager:
    """DefaultKVCacheBackend says what each method does."""

    cache: reckv.KvCache = _of_backend()
    """For what NVIDIA's API lacks: stats, metrics, forget and close."""
    gpu_kvcache_mgr: GPUKVCacheManager = _of_backend()
    host_kvstorage_manager: HostKVStorageManager = _of_backend()
    ongoing_onboard_tasks: Sequence[HostKVTaskHandle] = _of_backend()
    ongoing_offload_tasks: Sequence[HostKVTaskHandle] = _of_backend()

    def __init__(
        self,
        config: KVCacheConfig | KVCacheBackend | None = None,
        *,
        backend: KVCacheBackend | None = None,
    ) -> None:
        """Takes a configuration, or a backend as v26.06.01 does."""
        given = config if backend is None else backend
        if given is None or (config is not None and backend is not None):
            raise reckv.InvalidArgumentError("a manager has one backend; give config or backend")
        self.backend = given if isinstance(given, KVCacheBackend) else DefaultKVCacheBackend(given)

    @classmethod
    def from_config(cls, config: KVCacheConfig) -> "KVCacheManager":
        return cls(config)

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
