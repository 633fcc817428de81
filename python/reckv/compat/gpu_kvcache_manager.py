"""The page pool, as KVCacheManager.gpu_kvcache_mgr shows it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import from_dlpack

import reckv
from reckv.compat import _batch, _keys, _resume
from reckv.compat.kvcache_config import KVCacheConfig
from reckv.compat.kvcache_metadata import KVCacheMetadata
from reckv.compat.kvcache_utils import KVLookupResult
from reckv.errors import InvalidArgumentError


def _run_length(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


class GPUKVCacheManager:
    def __init__(self, cache: reckv.KvCache, config: KVCacheConfig) -> None:
        self._cache = cache
        self._append_only = config.append_only
        self._reuse_floor = int(cache.options["prefix_cache_min_tokens"])
        self.num_layers = config.num_layers
        self.num_heads = config.num_heads
        self.head_dim = config.head_dim
        self.page_size = config.page_size
        self.num_primary_cache_pages = config.num_primary_cache_pages
        with cache.begin([]) as step:
            self.gpu_kvcache_tensor = from_dlpack(step.pool)
        self.gpu_kvcache_tables = list(self.gpu_kvcache_tensor.unbind())

    def get_cache_tables(self, layer_idx: int = -1) -> torch.Tensor | list[torch.Tensor]:
        return self.gpu_kvcache_tables if layer_idx == -1 else self.gpu_kvcache_tables[layer_idx]

    def put(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        layer_idx: int,
        kvcache_metadata: KVCacheMetadata,
        append_offsets: torch.Tensor | None = None,
    ) -> None:
        """New token i comes from row i + append_offsets[its user] of k and v."""
        count = kvcache_metadata.new_history_nnz
        if min(len(k), len(v)) < count:
            raise InvalidArgumentError(
                f"k and v have {len(k)} and {len(v)} rows, but {count} tokens are new; give a row "
                "for each token from cached_lengths on"
            )
        users = kvcache_metadata.batch_indices[:count].long()
        positions = kvcache_metadata.position[:count].long()
        rows = torch.arange(count, device=users.device)
        if append_offsets is not None:
            rows += append_offsets.to(users.device)[users]
        slots = kvcache_metadata.kv_indptr[users] + positions // self.page_size
        pages = kvcache_metadata.kv_indices[slots].long()
        table = self.gpu_kvcache_tables[layer_idx]
        for part, values in enumerate((k, v)):
            table[pages, part, positions % self.page_size] = values.detach()[rows].to(table.dtype)

    def get(
        self, page_ids: torch.Tensor, last_page_lens: int | torch.Tensor, layer_idx: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of one user's K and V, each [tokens, heads, head_dim]."""
        pages = self.gpu_kvcache_tables[layer_idx][page_ids.long()]
        tokens = max(len(page_ids) - 1, 0) * self.page_size + int(last_page_lens)
        return pages[:, 0].flatten(0, 1)[:tokens], pages[:, 1].flatten(0, 1)[:tokens]

    def lookup(self, uids: torch.Tensor) -> KVLookupResult:
        """Sees only the histories that were cached without tokens, and so needs append_only."""
        if not self._append_only:
            raise InvalidArgumentError(
                "a user id alone names no history unless append_only is set; read "
                "gpu_cached_lengths from the manager's lookup_kvcache, with tokens"
            )
        longest = self.num_primary_cache_pages * self.page_size
        histories = [reckv.History(user, _keys.of_user(user, longest)) for user in uids.tolist()]
        _, starts, lengths, _ = self._survey(histories)
        return KVLookupResult(uids, None, starts, lengths)

    def _look_up(
        self, user_ids: torch.Tensor, histories: list[reckv.History], contexts: list[int]
    ) -> tuple[KVLookupResult, int]:
        """What a batch would find if it began now, and how many spare pages it would need."""
        anywhere, *by_tier = self._survey(histories)
        matched = [match if match >= self._reuse_floor else 0 for match in anywhere.tolist()]
        lengths = [np.size(history.tokens) for history in histories]
        resume = _resume.choose(lengths, contexts, matched, self.page_size)
        cached = torch.tensor(resume.starts, dtype=torch.int32)
        spares = len(resume.rewritten)
        if _batch.crowded(self.gpu_kvcache_tensor, lengths, spares):
            cached.zero_()
        return KVLookupResult(user_ids, cached, *by_tier), spares

    def _survey(self, histories: list[reckv.History]) -> torch.Tensor:
        """Rows of tokens: the prefix in any tier, the gpu's start and length, the prefix below."""
        blocks = []
        for history in histories:
            found = self._cache._cache.peek(history.user, np.asarray(history.tokens))
            on_gpu, below = found.view(np.bool_).T
            start = int(on_gpu.argmax()) if on_gpu.any() else 0
            anywhere = _run_length(on_gpu | below)
            blocks.append([anywhere, start, _run_length(on_gpu[start:]), _run_length(below)])
        lengths = torch.tensor(blocks, dtype=torch.int32).view(-1, 4) * self.page_size
        return lengths.T.contiguous()


DeviceKVCache = GPUKVCacheManager
