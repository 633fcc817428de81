"""Decides which user of the cache owns each row of a call, and so what forget must erase."""

import contextlib
import copy
import hashlib
import threading
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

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


def _user_id(user: Any) -> int:
    user = unfloated(user)
    if not isinstance(user, str | uuid.UUID):
        return _arguments.whole("a user that is no string", user) or _ZERO
    digest = hashlib.blake2b(str(user).encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _user_ids(users: Any) -> list[int]:
    """Of one user, or of any iterable of them."""
    many = isinstance(users, Iterable) and not isinstance(users, str | bytes)
    if not many or getattr(users, "ndim", 1) == 0:
        users = [users]
    return [_user_id(user) for user in users]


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
        view._layout = _layout.to_native(stack.kv_layout)
        view._cache, view._views = self._cache.share(view._layout), []
        self._views.append(view)
        return view

    def forget(self, user: Any) -> int:
        """Any unnamed row may have been this user's, so all of those are erased too."""
        users = _user_ids(user)
        return super().forget([UNNAMED, *users] if users else [])

    def close(self) -> None:
        for view in self._views:
            view.close()
        super().close()
