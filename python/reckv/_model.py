"""The HSTU ranker."""

import dataclasses
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reckv import _arguments, _layout, _native
from reckv._arguments import OptionValue, Path
from reckv._cache import KvCache
from reckv._layout import KvLayout
from reckv._step import TokenCounts
from reckv.errors import InvalidArgumentError


@dataclass(kw_only=True, eq=False)
class Request:
    """Ids are lists, or arrays in host memory. A dict with these keys will do as well."""

    user: int = 0
    context: ArrayLike = ()
    """One id for each context table of the model."""
    items: ArrayLike = ()
    """Oldest first."""
    actions: ArrayLike = ()
    """One for each item; empty if the model has no action table."""
    candidates: ArrayLike = ()
    """May be empty, to warm the cache."""

    # How logits become Answer.ranked, in this order. None takes the model's default, and failing
    # that the neutral value, which is in brackets.
    task: int | None = None
    """The output whose logit is the score [0]."""
    repetition_penalty: float | None = None
    """For an item in the history: divides a positive score, and multiplies any other [1]."""
    presence_penalty: float | None = None
    """For such an item, this is then subtracted [0]."""
    temperature: float | None = None
    """p = softmax(score / temperature) over all candidates; 0 keeps only the best [1]."""
    top_k: int | None = None
    """Keeps the best k; 0 keeps all [0]."""
    top_p: float | None = None
    """Keeps the shortest head, of at least one item, whose p sums to at least this [1]."""
    min_p: float | None = None
    """Drops items whose p is under this share of the best one's [0]."""


@dataclass(frozen=True, eq=False)
class Answer:
    logits: NDArray[np.float32]
    """[candidates, Model.num_outputs]"""
    tokens: TokenCounts
    ranked: list[tuple[int, float]]
    """(item, score after the penalties), best first; ties in the request's order."""


RequestLike: TypeAlias = Request | Mapping[str, Any]

_KEYS = [field.name for field in dataclasses.fields(Request)]
_RANKING_KEYS = _KEYS[_KEYS.index("task") :]


def _from_mapping(request: object) -> Request:
    if not isinstance(request, Mapping):
        raise InvalidArgumentError(
            f"a request is {reprlib.repr(request)}; give a Request or a dict"
        )
    _arguments.check_keys(request, _KEYS)
    return Request(**request)


def _to_native(request: RequestLike) -> _native.Request:
    if not isinstance(request, Request):
        request = _from_mapping(request)
    return _native.Request(
        _arguments.whole("user", request.user),
        _arguments.ids("context", request.context),
        _arguments.ids("items", request.items),
        _arguments.ids("actions", request.actions),
        _arguments.ids("candidates", request.candidates),
        _arguments.ranking({name: getattr(request, name) for name in _RANKING_KEYS}),
    )


class Model:
    """Any number of threads may share a model, and each runs without the GIL."""

    def __init__(self, folder: Path, *, config: Path | None = None, **options: OptionValue) -> None:
        """Opens a folder that holds config.json and model.safetensors.

        `config` is a YAML or JSON file of options. A keyword beats it, unless it is None.
        `default_top_k` and its siblings serve the requests that leave a ranking option unset.
        """
        named = [name for name in options if name.startswith("default_")]
        try:
            defaults = _arguments.ranking(
                {name.removeprefix("default_"): options.pop(name) for name in named}
            )
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"the ranking defaults: {error}") from None
        self._options = _arguments.options(_native.Options(), config, options)
        self._model = _native.Model(_arguments.path("folder", folder), self._options, defaults)

    @property
    def options(self) -> dict[str, bool | int | float | str]:
        return self._options.values()

    @property
    def kv_layout(self) -> KvLayout:
        """Without the option model_version, the first use hashes the weights."""
        return _layout.from_native(self._model.kv_layout())

    @property
    def num_outputs(self) -> int:
        return self._model.num_outputs()

    @property
    def device(self) -> str:
        return self._model.device()

    def forward_with_kvcache(self, batch: Iterable[RequestLike], cache: KvCache) -> list[Answer]:
        """One answer for each request. Whatever goes wrong in the cache costs only time."""
        return self._forward(batch, cache._cache)

    def forward_nokvcache(self, batch: Iterable[RequestLike]) -> list[Answer]:
        return self._forward(batch, None)

    def prefetch(self, request: RequestLike, cache: KvCache) -> None:
        """Starts bringing the history's blocks to host memory, and returns at once."""
        self._model.prefetch(_to_native(request), cache._cache)

    def _forward(self, batch: Iterable[RequestLike], cache: _native.KvCache | None) -> list[Answer]:
        if isinstance(batch, Request | Mapping):
            raise InvalidArgumentError("the batch is a single request; put it in a list")
        given = list(batch)
        requests = []
        for index, request in enumerate(given):
            try:
                requests.append(_to_native(request))
            except InvalidArgumentError as error:
                place = f"batch[{index}]: " if len(given) > 1 else ""
                raise InvalidArgumentError(f"{place}{error}") from None
        return [Answer(*fields) for fields in self._model.forward(requests, cache)]
