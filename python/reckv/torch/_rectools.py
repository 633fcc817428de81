"""The HSTUModel of RecTools."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reckv import _arguments
from reckv.errors import InvalidArgumentError
from reckv.torch import _probe
from reckv.torch._call import Call
from reckv.torch._description import Description, bucket_bounds
from reckv.torch._library import (
    Hook,
    Library,
    ScoredProbe,
    class_names,
    require_class,
    require_plain,
)
from reckv.torch._probe import Kind, Probe
from reckv.torch._users import Names, unfloated


def _require_plain_histories(preparator: Any) -> None:
    """No probe can show every event that a preparator filters, so only training may differ."""
    names = class_names(preparator)
    if "rectools.SASRecDataPreparator" in names:
        *own, library = type(preparator).__mro__[: names.index("rectools.SASRecDataPreparator") + 1]
        replaced = [
            name
            for owner in (preparator, *own)
            for name in vars(owner)
            if callable(getattr(library, name, None))
            and not name.endswith(("__", "_train", "_val", "_train_interactions"))
        ]
        if not replaced:
            return
    raise InvalidArgumentError(
        f"the data preparator, a {names[0]}, makes histories in its own way, which no model folder "
        "can hold; use SASRecDataPreparator's methods for recommending, or use accelerate"
    )


class RecTools(Library):
    def __init__(self, model: Any) -> None:
        super().__init__()
        if not model.is_fitted:
            raise InvalidArgumentError("the model is not fitted; call its fit first")
        self._model = model
        self._backbone = model.torch_model
        self.layers = self._backbone.transformer_layers
        require_class(self._backbone, "rectools.TransformerTorchBackbone")
        parts = ["STULayers", "STULayer", "RelativeAttentionBias"]
        require_plain(self.layers, [f"rectools.{part}" for part in parts])
        if not self._backbone.use_causal_attn:
            raise InvalidArgumentError(
                "use_causal_attn is False, so later events change earlier K and V; train with True"
            )
        self._blocks: Any = self.layers.stu_blocks
        self.needs_time = self._blocks[0].rel_attn.relative_time_attention
        self.usual_call = Kind(timed=self.needs_time)
        self.longest_history = length = self._blocks[0].session_max_len
        self._causal_mask = torch.ones(length, length, dtype=torch.bool).triu(1)

    def stack(self, use_time: bool) -> Description:
        first = self._blocks[0]
        length = first.session_max_len
        stack = Description.of_stack(
            hidden=first.uvqk_proj.shape[0],
            heads=first.n_heads,
            key_dim=first.attention_dim,
            value_dim=first.linear_hidden_dim,
            length=length,
            epsilon=first.norm_input.eps,
        )
        stack.config["attention_scale"] = 1
        if self.needs_time:
            pairs, device = first.rel_attn, self.weight().device
            bounds = bucket_bounds(pairs._quantization_func, pairs.num_buckets + 1, device)
            stack.config |= {"time_buckets": bounds, "query_time": "next"}
        values, keys = first.n_heads * first.linear_hidden_dim, first.n_heads * first.attention_dim
        for block in self._blocks:
            pairs = block.rel_attn
            stack.add_layer(
                input_norm=block.norm_input,
                uvqk=block.uvqk_proj.T.split([values, values, keys, keys]),
                uvqk_bias=None,
                output_norm=block.norm_attn_output,
                proj=block.output_mlp,
                position_bias=(
                    pairs.pos_weights[None, :length].flip(1)
                    if pairs.relative_pos_attention
                    else None
                ),
                time_bias=pairs.time_weights[None] if self.needs_time else None,
            )
        return stack

    def retrieval(self, use_time: bool, left_padded_to: int | None) -> Description:
        """Padding makes no difference to this library."""
        encoding, similarity = self._backbone.pos_encoding_layer, self._backbone.similarity_module
        require_class(encoding, "rectools.LearnableInversePositionalEncoding")
        require_class(similarity, "rectools.DistanceSimilarityModule")
        preparator = self._model.data_preparator
        _require_plain_histories(preparator)
        try:
            ids = self._item_ids()
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{error}, or use accelerate, which takes any ids") from None
        with _probe.probing(self._backbone.item_model):
            items = self._backbone.item_model.get_all_embeddings()[preparator.n_item_extra_tokens :]
        cosine = similarity.distance == "cosine"

        model = self.stack(use_time)
        outputs = torch.nn.functional.normalize(items, eps=1e-8) if cosine else items
        model.add_items(torch.from_numpy(ids), items, outputs, None)
        model.config |= {
            "embedding_scale": items.shape[1] ** 0.5 if encoding.use_scale_factor else 1,
            "normalize_state": cosine,
            "truncate_history": True,
            "unknown_items": "drop",
            "sort_by_time": True,
        }
        if encoding.pos_emb is not None:
            model.add_positions(encoding.pos_emb.weight, "end")
        return model

    def scored_probes(
        self, probe: Probe, use_time: bool, left_padded_to: int | None
    ) -> list[ScoredProbe]:
        """Each history has an unknown item, a late event and repeats. The first is too long."""
        known = self._item_ids()
        unknown = np.setdiff1d(np.arange(len(known) + 1), known)[0]
        candidates = np.sort(known)
        requests: list[dict[str, Any]] = []
        for events in self.longest_history + 3, *_probe.SHORT_HISTORIES:
            items = known[probe.choices(events, len(known)).numpy()]
            items[-2] = unknown
            times = probe.times(events + 1).numpy()
            times[-2] = times[-4] - 1
            requests.append({"items": items, "timestamps": times[:-1], "time": int(times[-1])})
        scores = self._recommend(requests, candidates)
        return [(one | {"candidates": candidates}, scores[i]) for i, one in enumerate(requests)]

    def probe_call(self, probe: Probe, kind: Kind, lengths: Sequence[int]) -> dict[str, Any]:
        length, width = self.longest_history, len(self._blocks[0].uvqk_proj)
        seqs, real, times = probe.padded(lengths, width, length, left=True)
        return {
            "seqs": seqs,
            "timeline_mask": real[..., None],
            "attn_mask": ~real.new_ones(length, length).tril(),
            "key_padding_mask": None,
            "batch": {"x": real.long(), "unix_ts": times},
        }

    def read_call(
        self,
        seqs: Tensor,
        timeline_mask: Tensor,
        attn_mask: Tensor,
        key_padding_mask: Tensor | None,
        batch: dict[str, Tensor],
    ) -> Call | None:
        if timeline_mask.dtype != torch.bool or not self._is_causal(attn_mask):
            self.no_reuse(
                "the backbone passes masks of its own, and the model's own layers must run",
                "train with the library's causal mask",
            )
            return None
        times = batch["unix_ts"] if self.needs_time else None
        return Call.of_padded(seqs, timeline_mask[..., 0], times)

    def after_call(self, call: Call, states: Tensor) -> None:
        if any(row.history.stop - row.history.start == self.longest_history for row in call.rows):
            self.no_reuse(
                "histories that fill session_max_len lose their oldest event to each new one",
                "train with a larger session_max_len, or drop old events many at a time",
            )

    def warn_of_settings(self) -> None:
        if getattr(self._backbone.pos_encoding_layer, "pos_emb", None) is not None:
            self.no_reuse(
                "this model counts positions from the end", "train with use_pos_emb=False"
            )

    def hooks(self, names: Names) -> list[Hook]:
        model = self._model
        own_recommend = model._recommend_u2i

        def recommend(user_ids: Any, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
            if model.torch_model.transformer_layers is not self.layers:
                self.no_reuse(
                    "fit has made new layers, which are not accelerated",
                    "call the handle's remove(), and accelerate again",
                )
            with names.naming(dataset.user_id_map.get_external_sorted_by_internal()):
                return own_recommend(user_ids, dataset, *arguments, **keywords)

        return [(model, "_recommend_u2i", recommend)]

    def _is_causal(self, mask: Tensor) -> bool:
        causal = self._causal_mask = self._causal_mask.to(mask.device)
        if mask.is_cpu and mask.dtype == torch.bool:  # NumPy compares many times as fast.
            return np.array_equal(mask.numpy(), causal.numpy())
        return torch.equal(mask, causal)

    def _item_ids(self) -> Any:
        known = self._model.data_preparator.get_known_item_ids()
        return _arguments.ids("item ids", [unfloated(item) for item in known])

    def _recommend(self, requests: Sequence[dict[str, Any]], candidates: Any) -> Tensor:
        """Gives the library's scores, as [requests, candidates]."""
        import pandas as pd
        from rectools.dataset import Dataset

        def frame(user: int, seconds: Any, **columns: Any) -> Any:
            extra = dict.fromkeys(self._model.data_preparator.extra_cols or (), 0)
            when = pd.to_datetime(seconds, unit="s").astype("datetime64[ns]")
            return pd.DataFrame(
                extra | {"user_id": user, "weight": 1.0, "datetime": when} | columns
            )

        model, users = self._model, range(len(requests))
        log = pd.concat(
            frame(u, requests[u]["timestamps"], item_id=requests[u]["items"]) for u in users
        )
        context = pd.concat(frame(user, [requests[user]["time"]]) for user in users)
        # recommend would move the model to a GPU, and its loader draws a random number.
        device, model.recommend_torch_device = (
            model.recommend_torch_device,
            str(self.weight().device),
        )
        try:
            with (
                _probe.probing(self._backbone),
                torch.random.fork_rng([]),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                table = model.recommend(
                    list(users),
                    Dataset.construct(log, keep_extra_cols=True),
                    k=len(candidates),
                    filter_viewed=False,
                    items_to_recommend=candidates,
                    context=context if model.require_recommend_context else None,
                )
        finally:
            model.recommend_torch_device = device
        scores = table.pivot(index="user_id", columns="item_id", values="score")
        return torch.tensor(scores.loc[users, candidates].to_numpy(np.float32))
