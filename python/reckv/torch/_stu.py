"""The STUStack of Meta's generative-recommenders, and TorchEasyRec's copy of it."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from reckv.errors import InvalidArgumentError
from reckv.torch._call import Call, Row, on_host
from reckv.torch._description import Affine, Description
from reckv.torch._library import Library, class_names, require_plain
from reckv.torch._probe import Kind, Probe

_MAX_SEQ_LEN = 1 << 28
# The arguments of forward whose meaning RecKV knows.
_ARGUMENTS = {"x", "x_lengths", "x_offsets", "max_seq_len", "num_targets", "max_kv_caching_len"}
# What all layers must agree on. Only TorchEasyRec's have the last three.
_SETTINGS = {
    "num_heads": None,
    "hidden_dim": None,
    "attention_dim": None,
    "attn_alpha": None,
    "use_group_norm": None,
    "causal": None,
    "target_aware": None,
    "max_attn_len": 0,
    "contextual_seq_len": 0,
    "scaling_seqlen": -1,
    "sla_k1": 0,
    "sla_k2": 0,
}


def find_stacks(model: object) -> dict[str, torch.nn.Module]:
    """By name alone, since people copy these classes into their own packages."""
    modules = model.named_modules(prefix="model") if isinstance(model, torch.nn.Module) else ()
    return {
        name: module
        for name, module in modules
        if any(kind.__name__ == "STUStack" for kind in type(module).__mro__)
    }


class Stu(Library):
    longest_history = _MAX_SEQ_LEN
    usual_call = Kind(timed=False, candidates=1)

    def __init__(self, model: Any, stack: Any) -> None:
        super().__init__()
        self._model = model
        self.layers = stack
        package = class_names(stack)[0].partition(".")[0]
        require_plain(stack, [f"{package}.STUStack", f"{package}.STULayer"])
        self._blocks = stack._stu_layers
        if len(self._blocks) == 0:
            raise InvalidArgumentError("the STUStack has no layer; there is nothing to accelerate")
        self._settings = {name: self._shared(name) for name in _SETTINGS}
        self._refuse_inexact()
        self._signature = inspect.signature(stack.forward)
        self._last_divisor: int | None = None

    def stack(self, use_time: bool) -> Description:
        settings = self._settings
        heads, group_norm = settings["num_heads"], settings["use_group_norm"]
        stack = Description.of_stack(
            hidden=self._blocks[0]._uvqk_weight.shape[0],
            heads=heads,
            key_dim=settings["attention_dim"],
            value_dim=settings["hidden_dim"],
            length=_MAX_SEQ_LEN,  # Each call brings its own divisor.
            epsilon=1e-6,
        )
        stack.config |= {
            "silu": "u",
            "concat_output": True,
            "attention_scale": settings["attn_alpha"],
            "attention_window": min(settings["max_attn_len"], _MAX_SEQ_LEN),
            "output_norm": "group" if group_norm else "layer",
        }
        widths = [heads * settings["hidden_dim"]] * 2 + [heads * settings["attention_dim"]] * 2
        repeats = settings["hidden_dim"] if group_norm else 1
        for block in self._blocks:
            stack.add_layer(
                input_norm=Affine(block._input_norm_weight, block._input_norm_bias),
                uvqk=block._uvqk_weight.T.split(widths),
                uvqk_bias=block._uvqk_beta.split(widths),
                output_norm=Affine(
                    block._output_norm_weight.repeat_interleave(repeats),
                    block._output_norm_bias.repeat_interleave(repeats),
                ),
                proj=Affine(block._output_weight.T),
            )
        return stack

    def retrieval(self, use_time: bool, left_padded_to: int | None) -> NoReturn:
        raise InvalidArgumentError(
            "an STUStack gets its vectors from PyTorch code, which no model folder can hold; use "
            "accelerate"
        )

    def scored_probes(self, probe: Probe, use_time: bool, left_padded_to: int | None) -> NoReturn:
        self.retrieval(use_time, left_padded_to)

    def probe_call(self, probe: Probe, kind: Kind, lengths: Sequence[int]) -> dict[str, Any]:
        more = self._settings["contextual_seq_len"] + kind.candidates
        tokens = [events + more for events in lengths]
        x = torch.cat(probe.vectors(tokens, len(self._blocks[0]._uvqk_weight)))
        counts = torch.tensor(tokens, device=x.device)
        keywords = {
            "x": x,
            "x_offsets": torch.nn.functional.pad(counts.cumsum(0), (1, 0)),
            "max_seq_len": max(tokens) + 9,  # The divisor must not pass for a row's own length.
            "num_targets": torch.full_like(counts, kind.candidates) if kind.candidates else None,
        }
        if "x_lengths" in self._signature.parameters:
            keywords["x_lengths"] = counts
        return keywords

    def read_call(self, *arguments: Any, **keywords: Any) -> Call | None:
        given = self._signature.bind(*arguments, **keywords).arguments
        if given.get("kv_caching_lengths") is not None:
            return None  # It fills the library's own cache, for cached_forward.
        for name in given.keys() - _ARGUMENTS:
            if given[name] is not self._signature.parameters[name].default:
                self.no_reuse(
                    f"only the model's own layers can tell what the argument {name} means",
                    "call the stack without it",
                )
                return None
        offsets, targets = given["x_offsets"], given.get("num_targets")
        if targets is not None:
            offsets, targets = on_host(offsets, targets)
        ranges = list(itertools.pairwise(offsets.tolist()))
        counts = [0] * len(ranges) if targets is None else targets.tolist()
        tokens, longest = len(given["x"]), int(given["max_seq_len"])
        if len(counts) != len(ranges):
            raise InvalidArgumentError(
                f"num_targets has {len(counts)} values for {len(ranges)} rows; give one for each"
            )
        rows = []
        for row, ((first, end), count) in enumerate(zip(ranges, counts, strict=True)):
            history = end - first - count
            if not (0 <= first <= end <= tokens and end - first <= longest) or not (
                count >= 0 and history >= self._settings["contextual_seq_len"]
            ):
                raise InvalidArgumentError(
                    f"row {row} has the offsets {first} and {end} and {count} targets, which do "
                    f"not fit x, its context or the max_seq_len of {longest}; correct them"
                )
            if count > 1 and not self._settings["target_aware"]:
                raise InvalidArgumentError(
                    "target_aware is False, so candidates see one another; train with True"
                )
            rows.append(Row(slice(first, first + history), count))
        fixed = self._settings["scaling_seqlen"]
        return Call(given["x"], rows, longest if fixed == -1 else int(fixed))

    def result(self, states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not hasattr(self.layers, "_truncate_tail_len"):
            return states
        # A stack that can truncate also returns the lengths that are left, and its plan.
        given = self._signature.bind(*arguments, **keywords).arguments
        return states, given["x_offsets"], given["max_seq_len"], None

    def warn_of_settings(self) -> None:
        encoders = [
            module
            for module in self._model.modules()
            if type(module).__name__ == "HSTUPositionalEncoder"
            and getattr(module, "_use_time_encoding", True)
        ]
        if encoders:
            self.no_reuse(
                "this model's HSTUPositionalEncoder counts places and time back from the request",
                "train without it, or in TorchEasyRec with use_time_encoding: false",
            )

    def after_call(self, call: Call, states: Tensor) -> None:
        if self._last_divisor not in (None, call.scaling_seqlen) and len(self._blocks) > 1:
            self.no_reuse(
                "attention is divided by each call's max_seq_len, and that has changed",
                "change the code that calls the stack to pass a constant, also in training, or in "
                "TorchEasyRec set scaling_seqlen",
            )
        self._last_divisor = call.scaling_seqlen

    def _shared(self, name: str) -> Any:
        values = {getattr(block, f"_{name}", _SETTINGS[name]) for block in self._blocks}
        if len(values) > 1 or None in values:
            raise InvalidArgumentError(
                f"the STUStack's layers have {name} {sorted(map(str, values))}; RecKV needs one "
                "value for all of them"
            )
        return values.pop()

    def _refuse_inexact(self) -> None:
        settings = self._settings
        context = settings["contextual_seq_len"]
        if not settings["causal"]:
            cause = "causal is False, so later events change earlier K and V; train with True"
        elif settings["sla_k1"] > 0 or settings["sla_k2"] > 0:
            cause = "sla_k1 or sla_k2 is set, and RecKV lacks that mask; train without them"
        elif getattr(self.layers, "_truncate_tail_len", 0) > 0:
            cause = "truncate_tail_len is set, and RecKV cannot drop rows midway; train without it"
        elif context > 0 and len(self._blocks) > 1:
            cause = (
                f"contextual_seq_len is {context}, so context tokens attend to the history, which "
                "no cache can reproduce; train with 0"
            )
        elif context > 1 and settings["max_attn_len"] > 0:
            cause = (
                "max_attn_len counts all of contextual_seq_len as one token, and RecKV's window "
                "does not; train without one of them"
            )
        else:
            return
        raise InvalidArgumentError(cause)
