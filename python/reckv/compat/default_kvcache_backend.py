"""The backend over a KvCache: allocate_kvcache begins a step, offload_launch commits it."""

import contextlib
import secrets
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

import reckv
from reckv import _arguments
from reckv.compat import _keys, _model_call, _options, kvcache_metadata
from reckv.compat._batch import Batch
from reckv.compat.flex_kvcache_manager import FlexKVStorage
from reckv.compat.gpu_kvcache_manager import GPUKVCacheManager
from reckv.compat.host_kvstorage_manager import (
    HostKVStorageBase,
    HostKVTaskHandle,
    HostKVTaskStatus,
    HostKVWaitResult,
)
from reckv.compat.kvcache_backend import KVCacheBackend
from reckv.compat.kvcache_config import KVCacheConfig
from reckv.compat.kvcache_metadata import KVCacheMetadata
from reckv.compat.kvcache_utils import KVIndexMeta, KVLookupResult
from reckv.compat.native_host_kvcache_manager import NativeHostKVStorage
from reckv.errors import InvalidArgumentError

_LENGTH = range(2**24 + 1)
_NOBODY = secrets.randbits(63)
_STORAGES = {"native": NativeHostKVStorage, "flexkv": FlexKVStorage}


def _batch_of(index_meta: KVIndexMeta) -> Batch:
    if index_meta._batch is None:
        raise InvalidArgumentError("this batch holds no pages; call allocate_kvcache first")
    return index_meta._batch


def _users_of(index_meta: KVIndexMeta) -> set[int]:
    return {history.user for history in index_meta._histories}


def _keys_of_tokens(tokens: Sequence[ArrayLike], lengths: list[int]) -> list[NDArray[np.uint64]]:
    keys = [_keys.of_tokens(_arguments.tokens("tokens", history)) for history in tokens]
    if (counts := [len(history) for history in keys]) != lengths:
        raise InvalidArgumentError(
            f"tokens have lengths {counts}, but sequence_lengths is {lengths}; give every token of "
            "each history, without candidates"
        )
    return keys


def _describe(batch: Batch) -> KVCacheMetadata:
    """Fills both buffers on the host, so that each takes one copy to the device."""
    device = torch.device(batch.step.device)
    totals = np.array(batch.lengths, np.int64)
    new = totals - np.array(batch.resume.starts, np.int64)
    new_offsets = np.append(0, new.cumsum())
    count = int(new_offsets[-1])
    parts: list[NDArray[np.integer]] = [
        batch.kv_indptr,
        batch.kv_last_page_len,
        totals,
        np.append(0, totals.cumsum()),
        np.array([count]),
        new_offsets,
        np.repeat(np.arange(len(new)), new),
        np.arange(count) + np.repeat(totals - new_offsets[1:], new),
    ]
    pages = torch.from_numpy(batch.kv_indices).to(device)
    buffer = torch.from_numpy(np.concatenate(parts).astype(np.int32)).to(device)
    return kvcache_metadata.get_kvcache_metadata_buffer(len(new), count, len(pages), pages, buffer)


class DefaultKVCacheBackend(str, KVCacheBackend):
    """The backend is also the string host_kvstorage_backend, as docs/migrating.md promises."""

    ongoing_onboard_tasks: Sequence[HostKVTaskHandle] = ()

    def __new__(cls, config: KVCacheConfig) -> "DefaultKVCacheBackend":
        return super().__new__(cls, config.host_kvstorage_backend)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A cache cannot be copied or pickled, so a copy is only the name."""
        return str, (str(self),)

    def __init__(self, config: KVCacheConfig) -> None:
        self._append_only = _arguments.switch("append_only", config.append_only)
        self._versioned_tables: str | None = None
        """model_version stands for the unread tables that an attached model first came with."""
        self.cache = _options.open_cache(config)
        self.gpu_kvcache_mgr = GPUKVCacheManager(self.cache, config)
        storage = _STORAGES.get(str(self), HostKVStorageBase)
        self.host_kvstorage_manager = storage(str(self), self.gpu_kvcache_mgr)
        self._num_layers = config.num_layers
        self._lock = threading.Lock()
        """Orders host evictions against lookups, allocations and commits."""
        self._looked_up: weakref.WeakSet[KVIndexMeta] = weakref.WeakSet()

    @classmethod
    def from_config(cls, config: KVCacheConfig) -> "DefaultKVCacheBackend":
        return cls(config)

    @property
    def ongoing_offload_tasks(self) -> Sequence[HostKVTaskHandle]:
        """Waits for the offloads under way, and so is always empty.

        Callers poll this until it is empty, and then count on the host holding their pages. The
        cache's own thread finishes offloads, and can be waited for but not polled.
        """
        with contextlib.suppress(InvalidArgumentError):  # The cache is closed, and has none.
            # An eviction lets the queued write-backs finish first. A flush would also write down
            # again what the host has evicted, and so change which tier serves the next request.
            self.cache.evict("cpu", _NOBODY)
        return ()

    def lookup_kvcache(
        self,
        user_ids: torch.Tensor,
        sequence_lengths: torch.Tensor,
        tokens: Sequence[ArrayLike] | None = None,
    ) -> tuple[KVIndexMeta, KVLookupResult]:
        """As KVCacheManager.lookup_kvcache."""
        users = _arguments.ids("user_ids", user_ids.cpu()).tolist()
        lengths = [_arguments.whole("a length", n, _LENGTH) for n in sequence_lengths.tolist()]
        for name, given in ("sequence_lengths", lengths), ("tokens", tokens):
            if given is not None and len(given) != len(users):
                raise InvalidArgumentError(
                    f"{name} has {len(given)} entries for {len(users)} users; give one for each"
                )
        call = _model_call.CURRENT.get()
        contexts = [0] * len(users)
        if tokens is not None:
            keys = _keys_of_tokens(tokens, lengths)
        elif call is not None:
            with self._lock:
                if self._versioned_tables is None:
                    self._versioned_tables = call.unread_tables
            keys = call.keys(users, lengths, self._versioned_tables)
            contexts = [sum(context) for context in call.contexts]
        elif self._append_only:
            keys = [_keys.of_user(user, n) for user, n in zip(users, lengths, strict=True)]
        else:
            raise InvalidArgumentError(
                "lookup_kvcache got no tokens, and so cannot tell whether a history has changed; "
                "call reckv.compat.attach(model) once, or pass tokens, or set append_only=True in "
                "get_kvcache_config if histories only ever grow"
            )
        histories = [reckv.History(*history) for history in zip(users, keys, strict=True)]
        index_meta = KVIndexMeta(
            user_ids, sequence_lengths, len(users), _histories=histories, _contexts=contexts
        )
        if call is not None:
            call.index_meta = index_meta
        with self._lock:
            self._looked_up.add(index_meta)
        found, index_meta._spare_pages = self.gpu_kvcache_mgr._look_up(
            user_ids, histories, contexts
        )
        return index_meta, found

    def allocate_kvcache(
        self,
        index_meta: KVIndexMeta,
        lookup_results: KVLookupResult,
        output_kvcache_metadata: KVCacheMetadata | None = None,
    ) -> KVCacheMetadata:
        """Leases the batch's pages and starts their loads."""
        # What an evicted user has cached by now may be of another history than this one.
        histories = [
            _keys.unmatched(history) if history.user in index_meta._evicted_users else history
            for history in index_meta._histories
        ]
        pool = self.gpu_kvcache_mgr.gpu_kvcache_tensor
        batch = Batch(
            self.cache,
            pool,
            histories,
            index_meta._contexts,
            index_meta._spare_pages,
            index_meta._arrived,
        )
        try:
            lookup_results._settle(batch.resume.starts)
            metadata = _describe(batch)
            if (output := output_kvcache_metadata) is not None:
                kvcache_metadata.copy_kvcache_metadata(output, metadata)
                kvcache_metadata._copy_padded(output, metadata, "total_history_lengths")
                metadata = output
        except BaseException:
            batch.step.cancel()  # The traceback would keep it, and its pages, alive.
            raise
        metadata.max_seqlen = max(batch.lengths, default=0)
        metadata.kv_cache_table = self.gpu_kvcache_mgr.gpu_kvcache_tables
        metadata.kv_onload_handle = None
        with self._lock:
            batch.publishable &= not index_meta._evicted_users
            index_meta._batch = batch
        return metadata

    def onboard_launch(
        self,
        index_meta: KVIndexMeta,
        lookup_result: KVLookupResult,
        kvcache_metadata: KVCacheMetadata,
    ) -> HostKVTaskHandle:
        """Gives the handle of the loads that allocate_kvcache started."""
        batch = _batch_of(index_meta)
        plan = batch.plan
        loaded = (plan.sources != reckv.Source.GPU) & (plan.sources != reckv.Source.COMPUTE)
        spans = []
        for begin, end in zip(batch.kv_indptr, batch.kv_indptr[1:], strict=False):
            pages = np.flatnonzero(loaded[begin:end]).tolist()
            spans.append([pages[0], pages[-1] + 1 - pages[0]] if pages else [0, 0])
        tokens = torch.tensor(spans, dtype=torch.int32).view(-1, 2) * self.gpu_kvcache_mgr.page_size
        handle = HostKVTaskHandle(
            str(self),
            index_meta.user_ids,
            batch.step if plan.loading else None,
            HostKVTaskStatus.LAUNCHED if plan.loading else HostKVTaskStatus.SKIPPED,
            {"onboard_start_indices": tokens[:, 0], "onboard_lengths": tokens[:, 1]},
            is_layerwise=True,
            _batch=batch,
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
            task_handle.stream_wait_layer(self._num_layers - 1)
            task_handle.status = HostKVTaskStatus.READY
        return HostKVWaitResult(HostKVTaskStatus.READY, ready=True)

    onboard_try_wait = onboard_wait

    def offload_launch(
        self, index_meta: KVIndexMeta, kvcache_metadata: KVCacheMetadata | None = None
    ) -> HostKVTaskHandle | None:
        """Publishes the batch's whole pages once the current stream has written them.

        Call it after the last layer of every batch: nothing is cached without it. If a load has
        failed, it raises as the wait did.
        """
        with self._lock:
            batch, index_meta._batch = index_meta._batch, None
            if batch is None:
                return None
            batch.finish()
        return HostKVTaskHandle(
            str(self), index_meta.user_ids, batch.step, HostKVTaskStatus.LAUNCHED
        )

    def offload_try_wait(self) -> None:
        """Does nothing: the cache's own thread finishes offloads."""

    offload_reap_completed = offload_try_wait

    def offload_flush(self) -> None:
        self.cache.flush()

    def evict(self, user_ids: torch.Tensor, for_gpu: bool = False, for_host: bool = False) -> None:
        """for_host erases the users from every tier, the gpu and the SSD included, for good.

        No batch that was looked up before this call can bring them back.
        """
        users = user_ids.tolist()
        if for_host:
            # Forget voids the steps that have begun; this is for those that have not.
            evicted = set(users)
            with self._lock:
                for index_meta in self._looked_up:
                    index_meta._evicted_users |= evicted & _users_of(index_meta)
            self.cache.forget(users)
        elif for_gpu:
            for user in users:
                self.cache.evict("gpu", user)

    def evict_all(self, for_gpu: bool = False, for_host: bool = False) -> None:
        """for_host empties every tier. Batches that were looked up before will publish nothing."""
        if for_host:
            with self._lock:
                for index_meta in self._looked_up:
                    index_meta._evicted_users = _users_of(index_meta)
                    if index_meta._batch is not None:
                        index_meta._batch.publishable = False
            pool = self.gpu_kvcache_mgr.gpu_kvcache_tensor
            if pool.is_cuda:
                torch.cuda.synchronize(pool.device)  # Or earlier commits could land afterwards.
        if for_gpu or for_host:
            self.cache.evict("gpu")
        if for_host:
            self.cache.evict("cpu")
            self.cache.evict("ssd")
