"""KVCacheManager over a KvCache: allocate_kvcache begins a step, offload_launch commits it."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

import reckv
from reckv import _arguments
from reckv.compat import _keys, _options, kvcache_metadata
from reckv.compat.gpu_kvcache_manager import GPUKVCacheManager
from reckv.compat.host_kvstorage_manager import (
    HostKVStorageManager,
    HostKVTaskHandle,
    HostKVTaskStatus,
    HostKVWaitResult,
)
from reckv.compat.kvcache_config import KVCacheConfig
from reckv.compat.kvcache_metadata import KVCacheMetadata
from reckv.compat.kvcache_utils import KVIndexMeta, KVLookupResult
from reckv.errors import InvalidArgumentError

_LENGTH = range(2**24 + 1)


def _step_of(index_meta: KVIndexMeta) -> reckv.Step:
    if index_meta._step is None:
        raise InvalidArgumentError("this batch holds no pages; call allocate_kvcache first")
    return index_meta._step


def _describe(
    plan: reckv.Plan, lengths: list[int], cached: list[int], device: torch.device
) -> KVCacheMetadata:
    """Fills both buffers on the host, so that each takes one copy to the device."""
    totals = np.array(lengths, np.int64)
    new = totals - np.array(cached, np.int64)
    new_offsets = np.append(0, new.cumsum())
    count = int(new_offsets[-1])
    parts: list[NDArray[np.integer]] = [
        plan.kv_indptr,
        plan.kv_last_page_len,
        totals,
        np.append(0, totals.cumsum()),
        np.array([count]),
        new_offsets,
        np.repeat(np.arange(len(new)), new),
        np.arange(count) + np.repeat(totals - new_offsets[1:], new),
    ]
    pages = torch.from_numpy(plan.kv_indices).to(device)
    buffer = torch.from_numpy(np.concatenate(parts).astype(np.int32)).to(device)
    return kvcache_metadata.get_kvcache_metadata_buffer(len(new), count, len(pages), pages, buffer)


class KVCacheManager:
    def __init__(self, config: KVCacheConfig) -> None:
        self.cache = _options.open_cache(config)
        """For what NVIDIA's API lacks: stats, metrics, forget and close."""
        self.backend = config.host_kvstorage_backend
        self.gpu_kvcache_mgr = GPUKVCacheManager(self.cache, config)
        self.host_kvstorage_manager = HostKVStorageManager(self.backend)
        self._num_layers = config.num_layers
        self._publishable: weakref.WeakSet[reckv.Step] = weakref.WeakSet()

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

        Without `tokens`, a history that changed other than by growing gets its old K and V until
        it is evicted for_host. With them (for each user, one id for each token) it simply misses.
        """
        users = _arguments.ids("user_ids", user_ids.cpu()).tolist()
        lengths = [_arguments.whole("a length", n, _LENGTH) for n in sequence_lengths.tolist()]
        for name, given in ("sequence_lengths", lengths), ("tokens", tokens):
            if given is not None and len(given) != len(users):
                raise InvalidArgumentError(
                    f"{name} has {len(given)} entries for {len(users)} users; give one for each"
                )
        if tokens is None:
            keys = [_keys.of_user(user, n) for user, n in zip(users, lengths, strict=True)]
        else:
            keys = [_keys.of_tokens(_arguments.tokens("tokens", history)) for history in tokens]
            if (counts := [len(history) for history in keys]) != lengths:
                raise InvalidArgumentError(
                    f"tokens have lengths {counts}, but sequence_lengths is {lengths}; give every "
                    "token of each history, without candidates"
                )
        histories = [reckv.History(*history) for history in zip(users, keys, strict=True)]
        found = self.gpu_kvcache_mgr._survey(user_ids, keys)
        return KVIndexMeta(user_ids, sequence_lengths, len(users), _histories=histories), found

    def allocate_kvcache(
        self,
        index_meta: KVIndexMeta,
        lookup_results: KVLookupResult,
        output_kvcache_metadata: KVCacheMetadata | None = None,
    ) -> KVCacheMetadata:
        """Leases the batch's pages and starts their loads."""
        step = self.cache.begin(index_meta._histories, prefix_only=True)
        lengths = [np.size(history.tokens) for history in index_meta._histories]
        cached = [
            n - counts["computed"] for n, counts in zip(lengths, step.plan.tokens, strict=True)
        ]
        try:
            lookup_results._settle(cached)
            metadata = _describe(step.plan, lengths, cached, torch.device(step.device))
            if (output := output_kvcache_metadata) is not None:
                kvcache_metadata.copy_kvcache_metadata(output, metadata)
                kvcache_metadata._copy_padded(output, metadata, "total_history_lengths")
                metadata = output
        except BaseException:
            step.cancel()  # The traceback would keep it, and its pages, alive.
            raise
        metadata.max_seqlen = max(lengths, default=0)
        metadata.kv_cache_table = self.gpu_kvcache_mgr.gpu_kvcache_tables
        metadata.kv_onload_handle = None
        index_meta._step = step
        self._publishable.add(step)
        return metadata

    def onboard_launch(
        self,
        index_meta: KVIndexMeta,
        lookup_result: KVLookupResult,
        kvcache_metadata: KVCacheMetadata,
    ) -> HostKVTaskHandle:
        """Gives the handle of the loads that allocate_kvcache started."""
        step = _step_of(index_meta)
        plan = step.plan
        loaded = (plan.sources != reckv.Source.GPU) & (plan.sources != reckv.Source.COMPUTE)
        spans = []
        for begin, end in zip(plan.kv_indptr, plan.kv_indptr[1:], strict=False):
            pages = np.flatnonzero(loaded[begin:end]).tolist()
            spans.append([pages[0], pages[-1] + 1 - pages[0]] if pages else [0, 0])
        tokens = torch.tensor(spans, dtype=torch.int32).view(-1, 2) * self.gpu_kvcache_mgr.page_size
        handle = HostKVTaskHandle(
            self.backend,
            index_meta.user_ids,
            step if plan.loading else None,
            HostKVTaskStatus.LAUNCHED if plan.loading else HostKVTaskStatus.SKIPPED,
            {"onboard_start_indices": tokens[:, 0], "onboard_lengths": tokens[:, 1]},
            is_layerwise=True,
        )
        kvcache_metadata.kv_onload_handle = handle
        return handle

    def onboard_wait(
        self, kv_index_meta: KVIndexMeta, task_handle: HostKVTaskHandle | None
    ) -> HostKVWaitResult:
        """Waits for every layer. A failed load raises."""
        if task_handle is None or task_handle.handle is None:
            return HostKVWaitResult(HostKVTaskStatus.UNINITIALIZED, ready=False)
        if task_handle.status is not HostKVTaskStatus.READY:
            for layer in range(self._num_layers):
                task_handle.stream_wait_layer(layer)
            task_handle.status = HostKVTaskStatus.READY
        return HostKVWaitResult(HostKVTaskStatus.READY, ready=True)

    onboard_try_wait = onboard_wait

    def offload_launch(
        self, index_meta: KVIndexMeta, kvcache_metadata: KVCacheMetadata | None = None
    ) -> HostKVTaskHandle | None:
        """Publishes the batch's whole pages once the current stream has written them.

        Call it after the last layer of every batch: nothing is cached without it.
        """
        step, index_meta._step = index_meta._step, None
        if step is None:
            return None
        with step:
            if step in self._publishable:
                step.commit()
        return HostKVTaskHandle(self.backend, index_meta.user_ids, step, HostKVTaskStatus.LAUNCHED)

    def offload_try_wait(self) -> None:
        """Does nothing: the cache's own thread finishes offloads."""

    offload_reap_completed = offload_try_wait

    def offload_flush(self) -> None:
        self.cache.flush()

    def evict(self, user_ids: torch.Tensor, for_gpu: bool = False, for_host: bool = False) -> None:
        """for_host erases the users from every tier, the gpu and the SSD included, for good."""
        for user in user_ids.tolist():
            if for_host:
                self.cache.forget(user)
            elif for_gpu:
                self.cache.evict("gpu", user)

    def evict_all(self, for_gpu: bool = False, for_host: bool = False) -> None:
        """for_host empties every tier. Batches under way will publish nothing."""
        if for_host:
            self._publishable.clear()
            pool = self.gpu_kvcache_mgr.gpu_kvcache_tensor
            if pool.is_cuda:
                torch.cuda.synchronize(pool.device)  # Or earlier commits could land afterwards.
        if for_gpu or for_host:
            self.cache.evict("gpu")
        if for_host:
            self.cache.evict("cpu")
            self.cache.evict("ssd")
