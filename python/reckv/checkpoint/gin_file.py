"""Reads the bindings of a gin file without importing or calling anything that it names."""

import json
import reprlib
import tokenize
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gin import config_parser

from reckv.errors import InvalidArgumentError

_MAX_BYTES = 1 << 20
_MAX_FILES = 64
_MAX_MACRO_DEPTH = 16
_MAX_MACRO_USES = 10_000
_REQUIRED: Any = object()


@dataclass(frozen=True)
class _Macro:
    name: str


class _Delegate:
    def configurable_reference(self, name: str, evaluate: bool) -> str:
        return f"@{name}"

    def macro(self, name: str) -> _Macro:
        return _Macro(name)


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise InvalidArgumentError(f"{path} is over {_MAX_BYTES} bytes; give the gin file")
    # Only comments and paths hold anything but ASCII, and neither is used.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return "".join(line + "\n" for line in text.replace("\xa0", " ").splitlines())


def _is_list_of(kind: type, value: Any) -> bool:
    return type(value) is list and all(type(entry) is kind for entry in value)


class GinFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._bindings: dict[str, Any] = {}
        self._files = 0
        self._macro_uses = 0
        self._read(path)

    def _read(self, path: Path) -> None:
        self._files += 1
        if self._files > _MAX_FILES:
            raise InvalidArgumentError(f"{path}: over {_MAX_FILES} includes; break the cycle")
        try:
            statements = list(config_parser.ConfigParser(_read_text(path), _Delegate()))
        except (SyntaxError, tokenize.TokenError, RecursionError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InvalidArgumentError(f"{path}: {cause}; correct the gin syntax") from None
        for statement in statements:
            if isinstance(statement, config_parser.IncludeStatement):
                beside = path.parent / statement.filename
                self._read(beside if beside.exists() else Path(statement.filename))
            elif isinstance(statement, config_parser.BindingStatement):
                # A class may be named with any number of its modules. A macro has no argument.
                name = statement.selector.rpartition(".")[2]
                key = f"{name}.{statement.arg_name}" if statement.arg_name else f"%{name}"
                scope = f"{statement.scope}/" if statement.scope else ""
                self._bindings[scope + key] = statement.value

    def __contains__(self, key: str) -> bool:
        return key in self._bindings

    def configures(self, name: str) -> bool:
        """Whether any argument of that class is bound outside a scope."""
        return any(key.startswith(f"{name}.") for key in self._bindings)

    def _inherited(self, key: str) -> str:
        """A key such as a/b/Class.argument falls back on scope a, and then on no scope."""
        *scopes, name = key.split("/")
        keys = ("/".join([*scopes[:depth], name]) for depth in range(len(scopes), -1, -1))
        return next((found for found in keys if found in self._bindings), key)

    def _expand(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, list | tuple):
            return [self._expand(entry, depth) for entry in value]
        if not isinstance(value, _Macro):
            return value
        self._macro_uses += 1
        endless = depth > _MAX_MACRO_DEPTH or self._macro_uses > _MAX_MACRO_USES
        if endless or f"%{value.name}" not in self._bindings:
            raise InvalidArgumentError(f"{self.path}: %{value.name} has no value; give it one")
        return self._expand(self._bindings[f"%{value.name}"], depth + 1)

    def _get(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        key = self._inherited(key)
        if key not in self._bindings:
            if default is _REQUIRED:
                raise InvalidArgumentError(f"{self.path}: {key} is missing; add it, as {wanted}")
            return default
        value = self._expand(self._bindings[key])
        if not valid(value):
            raise InvalidArgumentError(
                f"{self.path}: {key} is {reprlib.repr(value)}; give {wanted}"
            )
        return value

    def whole(self, key: str, default: int = _REQUIRED, least: int = 1) -> int:
        wanted = f"a whole number of at least {least}"
        return int(self._get(key, default, lambda v: type(v) is int and v >= least, wanted))

    def positive(self, key: str, default: float) -> float:
        wanted = "a number above 0"
        return float(self._get(key, default, lambda v: type(v) in (int, float) and v > 0, wanted))

    def switch(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, lambda v: v in (True, False), "True or False"))

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return str(self._get(key, default, lambda v: isinstance(v, str), "a quoted name"))

    def optional_text(self, key: str) -> str | None:
        value = self._get(key, None, lambda v: isinstance(v, str | None), "a quoted name or None")
        return None if value is None else str(value)

    def word(self, key: str, default: str, words: Sequence[str]) -> str:
        return str(self._get(key, default, lambda v: v in words, " or ".join(words)))

    def names(self, key: str) -> list[str]:
        wanted = "a list of quoted names"
        return list(self._get(key, _REQUIRED, lambda v: _is_list_of(str, v), wanted))

    def widths(self, key: str) -> list[int]:
        wanted = "a list of widths, such as [512, 8]"
        return list(self._get(key, _REQUIRED, lambda v: v != [] and _is_list_of(int, v), wanted))

    def references(self, key: str) -> list[str]:
        """For each @scope/module.Class() of a list, the scope/Class that its keys start with."""

        def valid(value: Any) -> bool:
            return _is_list_of(str, value) and all(v.startswith("@") for v in value)

        listed = self._get(key, _REQUIRED, valid, "a list such as [@scope/Class()]")
        parts = (reference[1:].rpartition("/") for reference in listed)
        return [scope + slash + name.rpartition(".")[2] for scope, slash, name in parts]
