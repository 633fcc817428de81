"""The histories of an HSTUBatch, on their way from an attached model to its lookup."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from reckv import _arguments
from reckv.compat import _keys
from reckv.compat.kvcache_utils import KVIndexMeta
from reckv.errors import InvalidArgumentError


@dataclass(eq=False)
class ModelCall:
    users: list[int]
    tokens: list[NDArray[np.uint64]]
    """Each history's ids in the model's order: the context, then each item and its action."""
    contexts: list[list[int]]
    """For each history, the number of tokens of each context feature."""
    candidates: int
    """The number of candidates in the whole batch."""
    model_key: object
    """Its repr covers the weights, the settings and the names of the features."""
    unread_tables: str
    """Names the state of the tables that model_key does not cover, within this process."""
    index_meta: KVIndexMeta | None = None
    """The lookup sets this."""

    def keys(
        self, users: list[int], lengths: list[int], versioned_tables: str
    ) -> list[NDArray[np.uint64]]:
        """`versioned_tables` is the state of the unread tables that model_version stands for."""
        if users != self.users:
            raise InvalidArgumentError(
                f"the model looked up users {users} in a call for {self.users}; split or reorder "
                "a batch before forward_with_kvcache"
            )
        if lengths != (counts := [len(tokens) for tokens in self.tokens]):
            raise InvalidArgumentError(
                f"total_history_lengths is {lengths}, but the batch holds {counts}; send whole "
                "histories, and count their context, items and actions without the candidates'"
            )
        tables = "" if self.unread_tables == versioned_tables else self.unread_tables
        return [
            _keys.of_tokens(tokens, salt=repr((self.model_key, tables, context)).encode())
            for tokens, context in zip(self.tokens, self.contexts, strict=True)
        ]


CURRENT: ContextVar[ModelCall | None] = ContextVar("reckv_model_call", default=None)
"""The forward_with_kvcache that this thread is in."""


def read(batch: Any, user_ids: torch.Tensor, model_key: object, unread_tables: str) -> ModelCall:
    users = _arguments.ids("user_ids", user_ids.cpu()).tolist()
    context = list(batch.contextual_feature_names)
    event = [name for name in (batch.item_feature_name, batch.action_feature_name) if name]
    ids = _ids_by_feature(batch.features, context, event, len(users))
    candidates = [] if batch.num_candidates is None else batch.num_candidates.tolist()
    candidates += [0] * (len(users) - len(candidates))

    tokens = []
    for row, user in enumerate(users):
        counts = [len(ids[name][row]) for name in event]
        events = counts[0] - candidates[row]
        # Candidates come with dummy actions at v26.06.01, and with none at v26.06.
        if not 0 <= events <= counts[0] or counts[-1] not in (events, counts[0]):
            raise InvalidArgumentError(
                f"user {user} has {counts} ids of {event}, and {candidates[row]} candidates; end "
                "the items with the candidates, and give each item before them one action"
            )
        interleaved = np.stack([ids[name][row][:events] for name in event], axis=1).ravel()
        tokens.append(np.concatenate([*(ids[name][row] for name in context), interleaved]))
    contexts = [[len(ids[name][row]) for name in context] for row in range(len(users))]
    model_key = model_key, context, event
    return ModelCall(users, tokens, contexts, sum(candidates), model_key, unread_tables)


def _ids_by_feature(
    features: Any, context: list[str], event: list[str], rows: int
) -> dict[str, list[NDArray[np.uint64]]]:
    """Splits a KeyedJaggedTensor, with one copy from the device."""
    names = list(features.keys())
    # The model drops cached tokens by a feature's place, and embeds them by its name.
    if sorted(names[: len(context)]) != sorted(context) or names[len(context) :] != event:
        raise InvalidArgumentError(
            f"the batch has the features {names}; give {context + event}, in that order"
        )
    lengths = features.lengths().flatten().cpu().numpy()
    if len(lengths) != len(names) * rows:
        raise InvalidArgumentError(
            f"the batch has {len(lengths) // len(names)} rows for {rows} user_ids; give one user "
            "for each row"
        )
    values = _arguments.tokens("the batch's ids", features.values().cpu())
    pieces = np.split(values, lengths.cumsum())
    return {name: pieces[i * rows : (i + 1) * rows] for i, name in enumerate(names)}
