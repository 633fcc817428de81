"""Decides which user of the cache owns each row of a call, and so what forget must erase."""

import contextlib
import copy
import hashlib
import threading
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

import reckv
from reckv import _arguments, _layout
from reckv.errors import InvalidArgumentError

# This user owns the rows that nobody named. SSD folders hold such blocks, so it cannot change.
UNNAMED = 0
# The user who is named 0 has this id, and so shares nothing with the unnamed rows.
_ZERO = -0x5EED_0000_0000_0001

# A float of so many bytes holds every whole number that has so many bits.
_EXACT_BITS = {2: 8, 4: 24, 8: 53}


def unfloated(value: Any) -> Any:
    """pandas makes floats of a column of ids that ever had a gap. A large one may be rounded."""
    bits = _EXACT_BITS.get(getattr(value, "itemsize", 8), 0)
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**bits
    return int(value) if exact else value


def _name(user: Any) -> int | str:
    """A large float may be a rounded id, which is then all that the model knows of its user."""
    if isinstance(user, str | uuid.UUID):
        return str(user)
    if getattr(user, "itemsize", 8) > 2:  # forget does not look for roundings to 16 bits.
        user = user.item() if getattr(user, "ndim", None) == 0 else user
        if type(user) is int or (isinstance(user, float) and user.is_integer()):
            return int(user)
    return _arguments.whole("a user that is no string", unfloated(user))


def _names(users: Any) -> list[int | str]:
    """Of one user, or of any iterable of them."""
    if isinstance(users, torch.Tensor):
        users = users.cpu()  # Reading each from a GPU would wait for it each time.
    many = isinstance(users, Iterable) and not isinstance(users, str | bytes | bytearray)
    if not many or getattr(users, "ndim", 1) == 0:
        users = [users]
    return [_name(user) for user in users]


def _roundings(name: int | str) -> set[int | str]:
    """The name, and what a column of float64 or float32 makes of it."""
    if isinstance(name, str) or abs(name) >= 2**127:
        return {name}
    return {name, int(float(name)), int(np.float32(float(name)))}


def _user_id(name: int | str) -> int:
    if isinstance(name, int) and -(2**63) <= name < 2**63:
        return name or _ZERO
    digest = hashlib.blake2b(str(name).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _user_ids(users: Any) -> list[int]:
    return [_user_id(name) for name in _names(users)]


class Names(threading.local):
    """The users of one thread's coming calls."""

    _next: list[int] | None = None
    _many: Iterator[int] | None = None

    def name_next_call(self, users: Iterable[Any]) -> None:
        self._next = _user_ids(users)

    @contextlib.contextmanager
    def naming(self, users: Iterable[Any]) -> Iterator[None]:
        """Meanwhile, the rows of one call after another belong to `users`, in their order."""
        self._next, self._many = None, iter(_user_ids(users))
        try:
            yield
        finally:
            self._many = None

    def take_next(self) -> list[int] | None:
        """Every call takes its names, even one that fails, so that no later call gets them."""
        named, self._next = self._next, None
        return named

    def skip_the_rest(self) -> None:
        """After a call whose rows were not counted, nobody can tell whose the next rows are."""
        self._many = None

    def of_rows(self, named: list[int] | None, rows: int) -> list[int]:
        if named is None:
            return [next(self._many or iter(()), UNNAMED) for _ in range(rows)]
        if len(named) != rows:
            raise InvalidArgumentError(
                f"name_users named {len(named)} users, and the call has {rows} rows; name one for "
                "each, so that forget can find their blocks"
            )
        return named


class Cache(reckv.KvCache):
    """The cache of a handle, whose stacks each have a view of it."""

    def __init__(self, stack: reckv.Stack) -> None:
        super().__init__(stack)
        self._views: list[Cache] = []

    def view_for(self, stack: reckv.Stack) -> "Cache":
        view = copy.copy(self)
        view._cache = self._cache.share(_layout.to_native(stack.kv_layout))
        view._views = []
        self._views.append(view)
        return view

    def forget(self, user: Any) -> int:
        """Any unnamed row, or one under a rounded id, may have been this user's, and goes too."""
        users = [_user_id(each) for name in _names(user) for each in _roundings(name)]
        return super().forget([UNNAMED, *users] if users else [])

    def close(self) -> None:
        for view in self._views:
            view.close()
        super().close()
