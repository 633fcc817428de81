"""A small model with the parts, the batch and the order of calls of NVIDIA's inference model."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import nn

from reckv.compat import KVCacheManager, get_kvcache_config

LAYERS, WIDTH, IDS, CANDIDATES = 2, 8, 64, [3, 1]


@dataclass
class Features:
    """Stands for a KeyedJaggedTensor."""

    rows: dict[str, list[list[int]]]
    device: str = "cpu"

    def keys(self):
        return list(self.rows)

    def lengths(self):
        lengths = [len(row) for rows in self.rows.values() for row in rows]
        return torch.tensor(lengths, device=self.device)

    def values(self):
        ids = [i for rows in self.rows.values() for row in rows for i in row]
        return torch.tensor(ids, device=self.device)


@dataclass
class History:
    context: dict[str, list[int]]
    items: list[int]
    actions: list[int]

    def __len__(self):
        return sum(map(len, self.context.values())) + len(self.items) + len(self.actions)


def make_batch(histories, dummy_actions=False, longest=100, device="cpu"):
    rows = {name: [h.context[name] for h in histories] for name in histories[0].context}
    rows["item"] = [h.items + CANDIDATES for h in histories]
    rows["action"] = [h.actions + [0] * len(CANDIDATES) * dummy_actions for h in histories]
    return SimpleNamespace(
        features=Features(rows, device),
        feature_to_max_seqlen=dict.fromkeys(rows, longest),
        contextual_feature_names=list(histories[0].context),
        item_feature_name="item",
        action_feature_name="action",
        max_num_candidates=len(CANDIDATES),
        num_candidates=torch.full([len(histories)], len(CANDIDATES), device=device),
    )


class Tables(nn.Module):
    """Like a dynamic table, the items' rows are in no parameter."""

    def __init__(self):
        super().__init__()
        self.static = nn.ModuleDict({n: nn.Embedding(IDS, WIDTH) for n in ("a", "b", "action")})
        self.load_checkpoint(0)

    def load_checkpoint(self, seed):
        Tables.load(self, seed)

    def load(self, seed):
        self.item_rows = [torch.randn(IDS, WIDTH, generator=torch.Generator().manual_seed(seed))]

    def forward(self, features):
        tables = {name: table.weight for name, table in self.static.items()}
        tables["item"] = self.item_rows[0].to(tables["action"].device)
        return {name: [tables[name][ids] for ids in rows] for name, rows in features.rows.items()}


class Preprocessor(nn.Module):
    takes_dummy_actions = False

    def forward(self, embeddings, batch):
        sequences = []
        for *context, items, actions in zip(*embeddings.values(), strict=True):
            events = len(actions) - len(CANDIDATES) * self.takes_dummy_actions
            pairs = torch.stack([items[:events], actions[:events]], 1).flatten(0, 1)
            sequences.append(torch.cat([*context, pairs, items[events:]]))
        return SimpleNamespace(values=torch.cat(sequences), seqlen=list(map(len, sequences)))


class Dense(nn.Module):
    def __init__(self, device, **settings):
        super().__init__()
        self._hstu_block = nn.Module()
        self._hstu_block._preprocessor = Preprocessor()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(LAYERS))
        self._transposed_weight = torch.eye(WIDTH, device=device)
        self._eps, self._scaling_seqlen, self.use_cudagraph = 1e-5, 200, False
        sizes = LAYERS, 1, WIDTH, 32, 32, 64, 0, 1 << 20, 4, 512
        config = get_kvcache_config(*sizes, torch.float32, device, "native", **settings)
        self.kvcache = KVCacheManager.from_config(config)

    def forward(self, batch, embeddings, metadata=None):
        """Every token attends causally, the candidates too."""
        self._hidden_states = torch.rand(1)  # Scratch, which must not reach any key.
        jagged = self._hstu_block._preprocessor(embeddings, batch)
        x, scale, count = jagged.values, self._scaling_seqlen, len(CANDIDATES)
        scale = batch.feature_to_max_seqlen["item"] if scale == -1 else scale
        pool = self.kvcache.gpu_kvcache_mgr if metadata else None
        for index, layer in enumerate(self.layers):
            qkv = layer(x @ self._transposed_weight).view(-1, 3, 1, WIDTH)
            if pool:
                skipped = torch.arange(len(jagged.seqlen)) * count
                pool.put(qkv[:, 1], qkv[:, 2], index, metadata, skipped)
                metadata.kv_onload_handle.stream_wait_layer(index)
            sums = []
            for row, (q, k, v) in enumerate(part.unbind(1) for part in qkv.split(jagged.seqlen)):
                if pool:
                    pages = metadata.kv_indices[slice(*metadata.kv_indptr[row : row + 2])]
                    held = pool.get(pages, metadata.kv_last_page_len[row], index)
                    k, v = torch.cat([held[0], k[-count:]]), torch.cat([held[1], v[-count:]])
                scores = nn.functional.silu(q[:, 0] @ k[:, 0].T).tril(len(k) - len(q))
                sums.append(scores @ v[:, 0] / scale)
            x = x + nn.functional.layer_norm(torch.cat(sums), [WIDTH], eps=self._eps)
        return torch.cat([part[-count:] for part in x.split(jagged.seqlen)])


class RankingGR(nn.Module):
    def __init__(self, seed=0, device="cpu", **settings):
        super().__init__()
        torch.manual_seed(seed)
        self.sparse_module, self.dense_module = Tables(), Dense(device, **settings)
        self.device = device
        self.to(device)

    @torch.inference_mode()
    def forward_nokvcache(self, batch):
        return self.dense_module(batch, self.sparse_module(batch.features))

    @torch.inference_mode()
    def forward_with_kvcache(self, batch, user_ids, total_history_lengths):
        manager = self.dense_module.kvcache
        index, found = manager.lookup_kvcache(user_ids, total_history_lengths)
        metadata = manager.allocate_kvcache(index, found)
        manager.onboard_launch(index, found, metadata)
        self.resumed_at = found.cached_lengths.tolist()
        self.strip_cached_tokens(batch, found.cached_lengths.tolist())
        logits = self.dense_module(batch, self.sparse_module(batch.features), metadata)
        manager.offload_launch(index, metadata)
        return logits

    def strip_cached_tokens(self, batch, cached):
        """Drops the context whole or not at all, and then whole events."""
        rows = {name: list(rows) for name, rows in batch.features.rows.items()}
        context = batch.contextual_feature_names
        for row, count in enumerate(cached):
            events = max(count - sum(len(rows[name][row]) for name in context), 0) // 2
            for name in rows if count else ():
                rows[name][row] = [] if name in context else rows[name][row][events:]
        batch.features = Features(rows, self.device)
