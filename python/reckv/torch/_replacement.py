"""Replaces methods of single objects, in a way that their copies and pickles do not inherit."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from reckv.errors import InvalidArgumentError

Method = Callable[..., Any]


class _Thread(threading.local):
    uses_own_methods = False


_thread = _Thread()


class _Replacement:
    def __init__(self, own: Method, method: Method) -> None:
        self._own, self._method = own, method

    def call(self, *arguments: Any, **keywords: Any) -> Any:
        return (self._own if _thread.uses_own_methods else self._method)(*arguments, **keywords)

    def __reduce__(self) -> NoReturn:
        """A class that copies itself without __getstate__ ends up here."""
        raise InvalidArgumentError(
            "a copy of this accelerated model would run the original's weights; call the handle's "
            "remove() before you copy it"
        )


def replace(owner: Any, name: str, method: Method) -> None:
    """copy and pickle ask the object itself for __getstate__, so that is replaced as well."""
    own_state = owner.__getstate__

    def state() -> dict[str, Any]:
        return {
            key: value
            for key, value in own_state().items()
            if not isinstance(getattr(value, "__self__", None), _Replacement)
        }

    setattr(owner, name, _Replacement(getattr(owner, name), method).call)
    owner.__getstate__ = _Replacement(state, state).call


def restore(owner: Any, name: str) -> None:
    delattr(owner, name)
    delattr(owner, "__getstate__")


@contextlib.contextmanager
def own_methods() -> Iterator[None]:
    """Meanwhile, this thread runs every model as if it had not been accelerated."""
    before, _thread.uses_own_methods = _thread.uses_own_methods, True
    try:
        yield
    finally:
        _thread.uses_own_methods = before
