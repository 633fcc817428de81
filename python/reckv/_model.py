"""The HSTU ranker."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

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
    timestamps: ArrayLike = ()
    """Unix seconds, one for each item. A model that uses time needs them; others ignore them."""
    time: int | None = None
    """The request's own; by default the last timestamp."""

    # These three are for a retrieval model.
    retrieve: int = 0
    """Ranks the whole catalogue in place of `candidates`, and keeps so many."""
    exclude_seen: bool = False
    """With `retrieve`: leaves out the history's items."""
    user_vector: bool = False
    """Fills in Answer.user_vector."""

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


class Timings(TypedDict):
    """Where a request's time went, from its submission to its answer."""

    queue_ms: float
    """Waiting behind other requests, or paused for them."""
    loads_ms: float
    """Waiting for blocks, or for rows of large tables."""
    compute_ms: float
    """Hashing, the whole of its batch's pass, and ranking."""
    batch_size: int
    """The requests in that batch."""


@dataclass(frozen=True, eq=False)
class Answer:
    logits: NDArray[np.float32]
    """[candidates, Model.num_outputs]"""
    tokens: TokenCounts
    ranked: list[tuple[int, float]]
    """(item, score after the penalties), best first; ties in the request's order."""
    user_vector: NDArray[np.float32] | None = None
    """Its product with an item's vector, plus any bias, is that item's logit."""
    timings: Timings | None = None
    """Only an Engine's answers have them."""


RequestLike: TypeAlias = Request | Mapping[str, Any]

_KEYS = [field.name for field in dataclasses.fields(Request)]
_RANKING_KEYS = _KEYS[_KEYS.index("task") :]


def to_native(request: Request) -> "_native.RequestCapsule":
    return _native.Request(
        _arguments.whole("user", request.user),
        _arguments.ids("context", request.context),
        _arguments.ids("items", request.items),
        _arguments.ids("actions", request.actions),
        _arguments.ids("candidates", request.candidates),
        _arguments.ranking({name: getattr(request, name) for name in _RANKING_KEYS}),
        _arguments.ids("timestamps", request.timestamps),
        None if request.time is None else _arguments.whole("time", request.time),
        _arguments.whole("retrieve", request.retrieve),
        _arguments.switch("exclude_seen", request.exclude_seen),
        _arguments.switch("user_vector", request.user_vector),
    )


class Model:
    """Any number of threads may share a model, and each runs without the GIL."""

    def __init__(self, folder: Path, *, config: Path | None = None, **options: OptionValue) -> None:
        """Opens a folder that holds config.json and model.safetensors.

        `config` is a YAML or JSON file of options. A keyword beats it, unless it is None.
        `default_top_k` and its siblings serve the requests that leave a ranking option unset.
        The cache's options are kept for KvCache, which checks whether they fit together.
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
        """Models with one trunk have one layout. The first use reads the tables."""
        return _layout.from_native(self._model.kv_layout())

    @property
    def num_outputs(self) -> int:
        return self._model.num_outputs()

    @property
    def device(self) -> str:
        return self._model.device()

    @property
    def cpu_math(self) -> str:
        """The arithmetic that the option came to: "fp32" or "int16", or "none" on a GPU."""
        return self._model.cpu_math()

    def stats(self) -> dict[str, int]:
        """What this model has counted, with any cache or none."""
        unknown_ids, audits, mismatches = self._model.stats()
        return {"unknown_ids": unknown_ids, "audits": audits, "audit_mismatches": mismatches}

    def forward_with_kvcache(self, batch: Iterable[RequestLike], cache: KvCache) -> list[Answer]:
        """One answer for each request. Whatever goes wrong in the cache costs only time."""
        return self._forward(batch, cache._cache)

    def forward_nokvcache(self, batch: Iterable[RequestLike]) -> list[Answer]:
        return self._forward(batch, None)

    def prefetch(self, request: RequestLike, cache: KvCache) -> None:
        """Starts bringing the history's blocks to host memory, and returns at once."""
        self._model.prefetch(to_native(_arguments.request(request, Request)), cache._cache)

    def _forward(self, batch: Iterable[RequestLike], cache: _native.KvCache | None) -> list[Answer]:
        requests = _arguments.batch(batch, Request, to_native)
        return [Answer(*fields) for fields in self._model.forward(requests, cache)]
