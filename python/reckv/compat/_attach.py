"""Makes NVIDIA's inference model tell the cache what its K and V depend on.

The model becomes an instance of a subclass of its own class. A method that was stored on the
instance would stay bound to the original in a copy, and its reference cycle would keep a dropped
model's SSD folder locked.
"""

import functools
import secrets
from typing import Any, TypeVar

import torch

from reckv.compat import _model_call, _weights
from reckv.compat.kvcache_manager import KVCacheManager
from reckv.errors import InvalidArgumentError

_Model = TypeVar("_Model")


def attach(model: _Model) -> _Model:
    """Keys the blocks of an InferenceRankingGR by its tokens and weights, and returns it.

    From then on, forward_with_kvcache misses whatever a change to a history or to the weights has
    outdated, and never resumes inside the context. A second call does nothing.
    """
    manager = getattr(getattr(model, "dense_module", None), "kvcache", None)
    if not isinstance(manager, KVCacheManager):
        raise InvalidArgumentError(
            f"dense_module.kvcache of this {type(model).__name__} is {manager!r}; attach the "
            "InferenceRankingGR, built with a kvcache_config and reckv.compat's KVCacheManager"
        )
    if not hasattr(type(model), "forward_with_kvcache") or "forward_with_kvcache" in vars(model):
        raise InvalidArgumentError(
            f"forward_with_kvcache is no method of the class {type(model).__name__}; attach the "
            "InferenceRankingGR itself, before anything wraps it"
        )
    if any(getattr(part, "_use_time_encoding", False) for part in _parts(model).modules()):
        raise InvalidArgumentError(
            "use_time_encoding is True, which makes every K and V depend on the time of the "
            "request; turn it off, or call forward_nokvcache"
        )
    if _mix_in(_PassesTokens, model):
        for name, part in _parts(model).named_modules():
            if name.endswith("_hstu_block._preprocessor"):
                part.register_forward_hook(_check_rows)
    return model


class _PassesTokens:
    dense_module: Any

    def forward_with_kvcache(
        self,
        batch: Any,
        user_ids: torch.Tensor,
        total_history_lengths: torch.Tensor,
        *more: Any,
        **keywords: Any,
    ) -> Any:
        parts, features = _parts(self), batch.features
        model_key = _weights.digest(parts), _divisor(self.dense_module, batch)
        call = _model_call.read(batch, user_ids, model_key, _name_unread_tables(parts))
        forward = super().forward_with_kvcache  # type: ignore[misc]
        outer = _model_call.CURRENT.set(call)
        try:
            return forward(batch, user_ids, total_history_lengths, *more, **keywords)
        except BaseException:
            # The model has cut the cached tokens out of the batch, which may be sent again.
            batch.features = features
            if call.index_meta is not None and call.index_meta._batch is not None:
                call.index_meta._batch.step.cancel()  # The traceback would keep its pages.
            raise
        finally:
            _model_call.CURRENT.reset(outer)


def _names_each_call_of(method: str) -> type:
    def load(self: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return getattr(super(mixin, self), method)(*arguments, **keywords)
        finally:
            self._reckv_load = secrets.token_hex(16)

    mixin: Any = type("_NamesItsLoads", (), {method: load})
    return mixin  # type: ignore[no-any-return]


# Their modules load with the first, and the dynamic tables inside them with the second.
_LOADERS = {method: _names_each_call_of(method) for method in ("load_checkpoint", "load")}


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})


def _mix_in(mixin: type, target: object) -> bool:
    """Returns False if `target` had the mixin's methods already."""
    base: Any = type(target)
    if not issubclass(base, mixin):
        target.__class__ = _subclass(mixin, base)
    return type(target) is not base


def _parts(model: object) -> torch.nn.Module:
    """The model as a Module. A model of a plain class holds its Modules as attributes."""
    if isinstance(model, torch.nn.Module):
        return model
    parts = {name: part for name, part in vars(model).items() if isinstance(part, torch.nn.Module)}
    return torch.nn.ModuleDict(parts)


def _name_unread_tables(model: torch.nn.Module) -> str:
    """A name that changes when a part of the model is replaced, or loads a checkpoint."""
    loaders = []
    for part in model.modules():
        for method, mixin in _LOADERS.items():
            if hasattr(type(part), method):
                _mix_in(mixin, part)
                loaders.append(part)
    return "".join(vars(part).setdefault("_reckv_load", secrets.token_hex(16)) for part in loaders)


def _divisor(dense_module: Any, batch: Any) -> tuple[int, int] | None:
    """What decides the divisor of attention, if the model takes that from each batch."""
    if getattr(dense_module, "_scaling_seqlen", 0) != -1 or dense_module.use_cudagraph:
        return None
    longest = sum(int(batch.feature_to_max_seqlen[name]) for name in batch.features.keys())  # noqa: SIM118
    return longest, int(batch.max_num_candidates)


def _check_rows(preprocessor: object, inputs: object, embedded: Any) -> None:
    """Stops a pass whose rows are not its pages' tokens, before it writes any K or V."""
    call = _model_call.CURRENT.get()
    if call is None or call.index_meta is None or (batch := call.index_meta._batch) is None:
        return
    expected = sum(batch.lengths) - sum(batch.resume.starts) + call.candidates
    if len(embedded.values) != expected:
        raise InvalidArgumentError(
            f"the model made {len(embedded.values)} rows of {expected} new tokens and candidates; "
            "at v26.06, give each context feature one id, and the candidates no actions"
        )
