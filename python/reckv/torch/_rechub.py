"""The HSTUModel of torch-rechub."""

import threading
from collections.abc import Iterator, Sequence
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
from reckv.torch._users import Names

# An export is proven on histories of up to so many events.
_PROBE_EVENTS = 1100


def _empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """NumPy asks for huge pages, and so its large arrays are several times as quick to fill."""
    if like.device.type != "cpu" or like.dtype != torch.float32:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, np.float32))


class _LayersDone(Exception):  # noqa: N818
    """Leaves the model's forward with the states, before it scores every row of them."""


class Rechub(Library):
    usual_call = Kind(timed=True)

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self.layers = model.hstu_block
        parts = ["HSTUBlock", "HSTULayer", "RelativeBucketedTimeAndPositionBias"]
        require_plain(self.layers, [f"torch_rechub.{part}" for part in parts])
        self._blocks = model.hstu_block.layers
        self.longest_history = min(block.max_seq_len for block in self._blocks)
        self._thread = threading.local()

    def stack(self, use_time: bool) -> Description:
        first = self._blocks[0]
        length = first.max_seq_len
        stack = Description.of_stack(
            hidden=first.d_model,
            heads=first.n_heads,
            key_dim=first.dqk,
            value_dim=first.dv,
            length=length,
            epsilon=first.norm_in.eps,
        )
        stack.config["attention_scale"] = first.attn_alpha
        if use_time:
            pairs = first.rab
            bounds = bucket_bounds(pairs._bucketize_time, len(pairs.ts_w), pairs.ts_w.device)
            stack.config["time_buckets"] = bounds

        def as_uvqk(qkuv: Tensor) -> list[Tensor]:
            keys, values = first.n_heads * first.dqk, first.n_heads * first.dv
            q, k, u, v = torch.split(qkuv, [keys, keys, values, values])
            return [u, v, q, k]

        for block in self._blocks:
            by_distance = block.rab.pos_w[:length].flip(0)
            if not use_time and self._model.use_time_embedding:
                by_distance = by_distance + block.rab.ts_w[0]  # It then passes time_diffs of 0.
            stack.add_layer(
                input_norm=block.norm_in,
                uvqk=as_uvqk(block.proj1.weight),
                uvqk_bias=as_uvqk(block.proj1.bias),
                output_norm=block.norm_attn,
                proj=block.proj2,
                position_bias=by_distance.T,
                time_bias=block.rab.ts_w.T if use_time else None,
            )
        return stack

    def retrieval(self, use_time: bool, left_padded_to: int | None) -> Description:
        source = self._model
        require_class(source, "torch_rechub.HSTUModel")
        with _probe.probing(source):  # No probe has every item, so the lookup itself must run.
            every_item = torch.arange(len(source.token_embedding.weight))
            inputs = source.token_embedding(every_item[None].to(self.weight().device))[0]
        outputs, bias = self._catalogue()

        model = self.stack(use_time)
        # Row 0 is padding, and no item.
        model.add_items(
            torch.arange(1, len(inputs)),
            inputs[1:],
            outputs[1:] / source.temperature,
            None if bias is None else bias[1:] / source.temperature,
        )
        model.config |= {
            "embedding_scale": source.d_model**0.5 if source.scale_input_embedding else 1,
            "normalize_state": source.score_norm == "l2",
            "unknown_items": "refuse",
        }
        positions = source.position_embedding.weight
        if source.use_time_embedding:
            ages = source.time_embedding.weight
            if use_time and len(ages) > 1:
                bounds = bucket_bounds(source._time_diff_to_bucket, len(ages), ages.device)
                model.config["age_buckets"] = bounds
                model.tensors["ages.weight"] = ages
            else:
                positions = positions + ages[0]
        if left_padded_to is None:
            raise InvalidArgumentError(
                "left_padded_to is missing, and torch-rechub's scores depend on the padding; give "
                "the length to which you pad on the left, as pad_sequences does, or 0 if you do not"
            )
        if _arguments.whole("left_padded_to", left_padded_to, range(len(positions) + 1)):
            self._left_padding_prevents_reuse()
            model.config |= {"max_seq_len": left_padded_to, "truncate_history": True}
            model.add_positions(positions[:left_padded_to].flip(0), "end")
            return model
        model.add_positions(positions, "start")
        return model

    def scored_probes(
        self, probe: Probe, use_time: bool, left_padded_to: int | None
    ) -> Iterator[ScoredProbe]:
        known, device = len(self._model.token_embedding.weight) - 1, self.weight().device
        longest = left_padded_to or min(self.longest_history, _PROBE_EVENTS)
        candidates = torch.arange(1, known + 1)
        model = _probe.in_float32(self._model)
        for events in (min(each, longest) for each in (longest, *_probe.SHORT_HISTORIES)):
            items, times = 1 + probe.choices(events, known), probe.times(events + 1)
            padding = ((left_padded_to or events) - events, 0)
            x, ages = (
                torch.nn.functional.pad(row, padding)[None].to(device)
                for row in (items, times[-1] - times[:-1])
            )
            with _probe.probing(model):
                scores = model(x, ages if use_time else None)[0, -1].cpu()
            request = {"items": items, "timestamps": times[:-1], "time": int(times[-1])}
            yield request | {"candidates": candidates}, scores[candidates]

    def probe_call(self, probe: Probe, kind: Kind, lengths: Sequence[int]) -> dict[str, Any]:
        x, real, times = probe.padded(lengths, self._blocks[0].d_model, max(lengths), left=False)
        ages = times[:, -1:] - times[:, :-1]
        return {"x": x, "padding_mask": real, "time_diffs": ages if kind.timed else None}

    def read_call(
        self, x: Tensor, padding_mask: Tensor | None = None, time_diffs: Tensor | None = None
    ) -> Call:
        real = x.new_ones(x.shape[:2], dtype=torch.bool) if padding_mask is None else padding_mask
        if time_diffs is None:
            return Call.of_padded(x, real, None)
        # The layers read only differences. Counted from the first event, they survive an append.
        first = real.int().argmax(1, keepdim=True)
        return Call.of_padded(x, real, time_diffs.gather(1, first) - time_diffs)

    def takes_back(self, refusal: InvalidArgumentError) -> bool:
        """The library takes any numbers, and a stack only whole seconds that are oldest first."""
        if "timestamps" not in str(refusal):
            return False
        self.no_reuse(
            "time_diffs do not fall in whole seconds towards the last event, and the model's own "
            "layers must run",
            "train and call the model with each event's age in seconds, oldest first",
        )
        return True

    def after_call(self, call: Call, states: Tensor) -> None:
        if any(row.history.start % call.vectors.shape[1] for row in call.rows):
            self._left_padding_prevents_reuse()
        if getattr(self._thread, "in_forward", False):
            raise _LayersDone(states)

    def hooks(self, names: Names) -> list[Hook]:
        model = self._model
        if class_names(model)[0] != "torch_rechub.HSTUModel" or "forward" in vars(model):
            return []  # Its forward may do anything with the states.
        if not self._logits_are_the_models():
            return []
        proven_forward = type(model).forward

        def forward(x: Tensor, time_diffs: Tensor | None = None) -> Any:
            self._thread.in_forward = type(model).forward is proven_forward
            try:
                return type(model).forward(model, x, time_diffs)
            except _LayersDone as done:
                return self._logits(done.args[0], x != 0)
            finally:
                self._thread.in_forward = False
                names.take_next()  # The call may have failed before it reached the layers.

        return [(model, "forward", forward)]

    def _logits_are_the_models(self) -> bool:
        weight, states = self.weight(), []
        x = weight.new_ones(1, min(self.longest_history, 3), dtype=torch.long)
        with _probe.probing(self._model):
            with self.layers.register_forward_hook(lambda *call: states.append(call[2])):
                own = self._model.forward(x)[:, -1]
            ours = self._logits(states[0], x != 0)[:, -1]
        return ours.shape == own.shape and _probe.difference(ours, own) <= _probe.tolerance(weight)

    def _catalogue(self) -> tuple[Tensor, Tensor | None]:
        source = self._model
        items, bias = source.token_embedding.weight, source.output_bias
        if not source.tie_embeddings:
            items, bias = source.output_projection.weight, source.output_projection.bias
        if source.score_norm == "l2":
            items = torch.nn.functional.normalize(items, eps=source.l2_norm_eps)
        return items, bias

    def _logits(self, states: Tensor, real: Tensor) -> Tensor:
        """Scores each history's last event, and one state of zeros for all the padding.

        It never indexes by a mask, which would wait for the GPU.
        """
        batch = len(real)
        rows = torch.arange(batch, device=real.device)
        last = real & (real.cumsum(1) == real.sum(1, keepdim=True))
        scored = torch.nn.functional.pad(states[rows, last.int().argmax(1)], (0, 0, 0, 1))
        if self._model.score_norm == "l2":
            scored = torch.nn.functional.normalize(scored, eps=self._model.l2_norm_eps)
        scores = torch.nn.functional.linear(scored, *self._catalogue()) / self._model.temperature
        # Row `batch` is for the padding, and the next is for the events that were not computed.
        choices = torch.nn.functional.pad(scores, (0, 0, 0, 1), value=torch.nan)
        chosen = torch.where(last, rows[:, None], batch + real.long())
        logits = _empty((*real.shape, scores.shape[1]), scores)
        torch.index_select(choices, 0, chosen.flatten(), out=logits.flatten(0, 1))
        return logits

    def warn_of_settings(self) -> None:
        if self._model.use_time_embedding:
            self.no_reuse(
                "with time_diffs, this model adds each event's age to its input",
                "train with use_time_embedding=False",
            )

    def _left_padding_prevents_reuse(self) -> None:
        self.no_reuse(
            "padding on the left moves every event's position as the history grows",
            "train and call the model with padding on the right",
        )
