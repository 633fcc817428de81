"""A stack and a cache that stand in for a PyTorch module's forward."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

import reckv
from reckv._arguments import OptionValue
from reckv.errors import InvalidArgumentError
from reckv.torch import _proof, _replacement, _users
from reckv.torch._call import Call
from reckv.torch._library import Library
from reckv.torch._probe import Kind
from reckv.torch._snapshot import Snapshot

_FIRST_PROBE_EVENTS = 512
# Calls with more than one candidate are proven with so many.
_SEVERAL_CANDIDATES = 8


class Handle:
    """What accelerate gives."""

    cache: reckv.KvCache

    def __init__(self, library: Library, dtype: str, options: Mapping[str, OptionValue]) -> None:
        if "forward" in vars(library.layers):
            raise InvalidArgumentError(
                "the model's forward is already replaced; call the earlier handle's remove() first"
            )
        self._library = library
        self._own_forward = library.layers.forward
        self._names = _users.Names()
        library.warn_of_settings()  # First, since a warning may be raised.

        self._proven_events: dict[Kind, int] = {}
        usual = library.usual_call
        self._prove(usual, _FIRST_PROBE_EVENTS)
        never_compiled: Any = torch.compiler.disable  # Some releases leave it untyped.
        with _proof.refusing_failures():
            self._hooks = library.hooks(self._names)
        self._hooks.append((library.layers, "forward", never_compiled(self._forward)))

        # Calls with times and calls without each have a stack, and the two share the tiers.
        first = library.stack(usual.timed).open(dtype, options)
        second = None
        if usual.timed and not library.needs_time:
            second = library.stack(False).open(dtype, options)
        self.cache = cache = _users.Cache(first)
        self._stacks = {usual.timed: (first, cache)}
        if second is not None:
            self._stacks[False] = second, cache.view_for(second)

        for hook in self._hooks:
            _replacement.replace(*hook)
        self._snapshot = Snapshot(library.layers)

    def name_users(self, users: Iterable[Any]) -> None:
        """Names the rows of this thread's next call. RecTools' recommend does so itself.

        A user is a whole number or a string.
        """
        self._names.name_next_call(users)

    def forget(self, users: Any) -> int:
        """KvCache.forget, for one user or many, named as for name_users.

        It also erases the blocks of every unnamed call, since any of them may be these users'.
        """
        return self.cache.forget(users)

    def remove(self) -> None:
        """Gives the model its own layers back, and closes the cache."""
        while self._hooks:
            owner, name, _ = self._hooks.pop()
            _replacement.restore(owner, name)
        self.cache.close()

    def _prove(self, kind: Kind, events: int) -> None:
        events = min(events, self._library.longest_history)
        _proof.prove_layers(self._library, kind, events)
        self._proven_events[kind] = events

    def _prove_if_new(self, call: Call) -> None:
        """A window or a mask may show only in another kind of call, or in a longer history."""
        candidates = max(row.candidates for row in call.rows)
        kind = Kind(call.timed, _SEVERAL_CANDIDATES if candidates > 1 else candidates)
        events = max(row.history.stop - row.history.start for row in call.rows)
        if self._proven_events.get(kind, -1) < min(events, self._library.longest_history):
            self._prove(kind, max(events + events // 4, _FIRST_PROBE_EVENTS))
            self._snapshot = Snapshot(self._library.layers)  # A forward may leave traces.

    def _forward(self, *arguments: Any, **keywords: Any) -> Any:
        library = self._library
        named = self._names.take_next()
        call = library.read_call(*arguments, **keywords) if library.is_serving() else None
        if call is None or not call.rows:
            self._names.skip_the_rest()
            return self._own_forward(*arguments, **keywords)
        users = self._names.of_rows(named, len(call.rows))
        if not self._snapshot.is_current():
            raise InvalidArgumentError(
                "the model's weights, settings or hooks changed after accelerate; call the "
                "handle's remove(), and accelerate again"
            )
        self._prove_if_new(call)
        try:
            states = call.run(*self._stacks[call.timed], users)
        except InvalidArgumentError as refusal:
            if not library.takes_back(refusal):
                raise
            return self._own_forward(*arguments, **keywords)
        library.after_call(call, states)
        return library.result(states, *arguments, **keywords)
