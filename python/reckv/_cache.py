"""The tiered cache."""

import math
import reprlib
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reckv import _arguments, _layout, _native
from reckv._arguments import OptionValue, Path
from reckv._layout import KvLayout
from reckv._step import Step, Stream
from reckv.errors import InvalidArgumentError

if TYPE_CHECKING:
    from reckv._model import Model
    from reckv._stack import Stack


class History(NamedTuple):
    user: int
    """Owns the blocks that this history adds. They serve no other user, unless share_prefixes."""
    tokens: ArrayLike
    """Opaque 64-bit values, which must determine K and V."""


class ComputeCost(NamedTuple):
    """What your kernels take, through all layers. restore="auto" weighs loads against it."""

    seconds_per_token: float = 0.0
    seconds_per_token_pair: float = 0.0
    """The token at position p takes seconds_per_token + p * seconds_per_token_pair."""
    other_seconds: float = 0.0


def _history(place: str, history: Any) -> tuple[int, NDArray[np.uint64]]:
    try:
        user, tokens = history
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"{place} is {reprlib.repr(history)}; give a pair (user, tokens)"
        ) from None
    return _arguments.whole(f"{place}: user", user), _arguments.tokens(f"{place}: tokens", tokens)


def default_options() -> dict[str, bool | int | float | str]:
    """Every keyword that Model and KvCache take, with its default."""
    return _native.Options().values()


class KvCache:
    """Keeps K and V in GPU memory, host memory and on SSDs. Any number of threads may share it."""

    def __init__(
        self,
        model: "Model | Stack | KvLayout",
        *,
        config: Path | None = None,
        **options: OptionValue,
    ) -> None:
        """Opens a cache for a Model or Stack, from its options on, or for a layout of your own.

        `config` is a YAML or JSON file of options. A keyword beats it, unless it is None.
        """
        layout = getattr(model, "kv_layout", model)
        if not isinstance(layout, KvLayout):
            raise InvalidArgumentError(
                f"model is {reprlib.repr(model)}; give a Model or a KvLayout"
            )
        base = _native.Options() if isinstance(model, KvLayout) else model._options
        self._options = _arguments.options(base, config, options)
        self._num_layers = layout.num_layers
        self._cache = _native.KvCache(self._options, _layout.to_native(layout))

    @property
    def options(self) -> dict[str, bool | int | float | str]:
        return self._options.values()

    def begin(
        self,
        batch: Iterable[History | tuple[int, ArrayLike]],
        *,
        prefix_only: bool = False,
        max_wait_ms: int | None = None,
        cost: ComputeCost | None = None,
        stream: Stream | None = None,
        arrived: float | None = None,
    ) -> Step:
        """Leases all the pages of `batch` and starts their loads, or holds nothing.

        ResourceExhaustedError comes at once if the batch could never fit, else after `max_wait_ms`.
        By default that is what the cached blocks would save at `cost`, and at most load_timeout_ms.
        `prefix_only` uses only an unbroken run of cached blocks from position 0. Without a `cost`,
        every cached block is loaded. `arrived` is the time.monotonic() at which a queued or split
        request came in: nothing is stored of a user who has been forgotten since.
        """
        now = time.monotonic()
        if arrived is not None and not (isinstance(arrived, int | float) and 0 <= arrived <= now):
            raise InvalidArgumentError(
                f"arrived is {reprlib.repr(arrived)}; give an earlier value of time.monotonic()"
            )
        histories = [_history(f"batch[{i}]", history) for i, history in enumerate(batch)]
        if max_wait_ms is not None:
            max_wait_ms = _arguments.whole("max_wait_ms", max_wait_ms, range(2**31))
        if cost is not None and not all(0 <= seconds < math.inf for seconds in cost):
            raise InvalidArgumentError(f"cost is {cost}; give finite times of 0 or more")
        arrived = now if arrived is None else arrived
        step = _native.begin(self._cache, histories, bool(prefix_only), max_wait_ms, cost, arrived)
        return Step(step, self._num_layers, stream)

    def prefetch(self, user: int, tokens: ArrayLike) -> None:
        """Starts bringing a history's blocks to host memory. For a Model, use Model.prefetch."""
        self._cache.prefetch(_arguments.whole("user", user), _arguments.tokens("tokens", tokens))

    def evict(self, tier: Literal["gpu", "cpu", "ssd"], user: int | None = None) -> None:
        """Drops one tier's copies of the blocks that `user` wrote, or everyone's."""
        self._cache.evict(
            _arguments.choice("tier", tier, ("gpu", "cpu", "ssd")),
            None if user is None else _arguments.whole("user", user),
        )

    def forget(self, user: int | Iterable[int]) -> int:
        """Removes the blocks that `user` wrote from every tier, and overwrites them on disk.

        `user` may also be an iterable or an integer array of users. They then share one sync of
        each disk and one walk of the remote store. If any is no user id, nobody is forgotten.
        Returns how many blocks were erased; one with copies in several tiers counts once.
        """
        return self._cache.forget(_arguments.users("user", user))

    def flush(self) -> None:
        """Writes resident blocks to the tiers below, syncs them, and waits for prefetches."""
        self._cache.flush()

    def stats(self) -> dict[str, Any]:
        """The fields of the C++ CacheStats, as plain values that json.dumps takes."""
        return self._cache.stats()

    def metrics(self) -> str:
        """The statistics in Prometheus's text format."""
        return self._cache.metrics()

    def close(self) -> None:
        """Frees the memory and the SSD folders, once the last step and tensor are gone too."""
        self._cache.close()

    def __enter__(self) -> "KvCache":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
