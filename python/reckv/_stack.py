"""An HSTU's layers alone: vectors in, hidden states out."""

import numbers
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from reckv import _arguments, _layout, _native
from reckv._arguments import OptionValue, Path
from reckv._cache import KvCache
from reckv._layout import KvLayout
from reckv._step import Stream, TokenCounts, current_stream, stream_number
from reckv.errors import InvalidArgumentError

_DLPACK_CUDA = 2


@dataclass(kw_only=True, eq=False)
class StackRequest:
    """Vectors are [tokens, hidden_size] arrays or tensors, and are read in place.

    They may be float32, float16 or bfloat16, in host memory or on the stack's GPU.
    A dict with these keys will do as well.
    """

    user: int = 0
    history: Any = None
    candidates: Any = None
    """Each sees the history and itself. Without any, the answer is the last token's state."""
    timestamps: ArrayLike = ()
    """One for each history token, if the model uses time."""
    time: int | None = None
    """The request's own; by default the last timestamp."""
    keys: ArrayLike = ()
    """One for each history token, in place of a hash of its vector. Equal keys must mean equal
    vectors, or a hit is wrong; the option audit_share checks that."""
    scaling_seqlen: float = 0
    """In place of the model's divisor of attention. It is part of the key."""
    states: Any = None
    """A float32 tensor, on the device of the vectors, to write the answer's states to."""


@dataclass(frozen=True, eq=False)
class StackAnswer:
    states: Any
    """[candidates, or 1; hidden_size]: the request's own `states`, or else a NumPy array."""
    tokens: TokenCounts


class Packed(NamedTuple):
    """A batch's vectors and states in two matrices of one shape, which are each exported once."""

    vectors: Any
    states: Any
    """The state of a vector is written to the row of the same number."""
    places: list[tuple[int, int, int]]
    """For each request: where its history starts and ends, and how many candidates follow it."""


def _in_stream_order(tensor: Any, stream: int, *, written: bool = False) -> Any:
    """A tensor's library makes the stream that DLPack names wait for its own."""
    if tensor is None:
        return None
    tensor = tensor.detach() if hasattr(tensor, "detach") else tensor
    if not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] != _DLPACK_CUDA:
        return tensor
    named = stream or 1  # DLPack's number for the default stream.
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return tensor.__dlpack__(stream=named)
    with torch.cuda.device(tensor.device):  # PyTorch exports only from the current GPU.
        if not written and not tensor.is_contiguous():
            # The extension can have an array copied, but not a capsule.
            given = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
            torch.cuda.current_stream().wait_stream(given)
            tensor = tensor.contiguous()
        return tensor.__dlpack__(stream=named)


def _fields(request: StackRequest, stream: int) -> tuple[Any, ...]:
    divisor: object = request.scaling_seqlen
    if not isinstance(divisor, numbers.Real) or not 0 <= float(divisor) < 1e38:
        raise InvalidArgumentError(f"scaling_seqlen is {divisor!r}; give a number above 0")
    return (
        _arguments.whole("user", request.user),
        _in_stream_order(request.history, stream),
        _in_stream_order(request.candidates, stream),
        _arguments.ids("timestamps", request.timestamps),
        None if request.time is None else _arguments.whole("time", request.time),
        _arguments.tokens("keys", request.keys),
        float(divisor),
        _in_stream_order(request.states, stream, written=True),
    )


class Stack:
    """Any number of threads may share a stack, and each runs without the GIL."""

    def __init__(self, folder: Path, *, config: Path | None = None, **options: OptionValue) -> None:
        """Opens a model folder of the kind "stack". The options are those of Model."""
        self._options = _arguments.options(_native.Options(), config, options)
        self._stack = _native.Stack(_arguments.path("folder", folder), self._options)

    @property
    def kv_layout(self) -> KvLayout:
        return _layout.from_native(self._stack.kv_layout())

    @property
    def hidden_size(self) -> int:
        return self._stack.hidden_size()

    @property
    def device(self) -> str:
        """Where it runs: "cpu", or "cuda:" and the ordinals."""
        return self._stack.device()

    def forward(
        self,
        batch: Iterable[StackRequest | Mapping[str, Any]],
        cache: KvCache | None,
        *,
        stream: Stream | None = None,
    ) -> list[StackAnswer]:
        """One answer for each request. With None for `cache`, it computes everything.

        Tensors on the GPU are used after the work on `stream`, by default PyTorch's current one,
        and are done with on return.
        """
        return self._forward(batch, cache, stream)

    def _forward(
        self,
        batch: Iterable[StackRequest | Mapping[str, Any]],
        cache: KvCache | None,
        stream: Stream | None = None,
        packed: Packed | None = None,
    ) -> list[StackAnswer]:
        ordinal = self.device.removeprefix("cuda:")
        if stream is None:
            stream = current_stream(int(ordinal) if ordinal.isdecimal() else -1)
        number = stream_number(stream)
        requests = _arguments.batch(batch, StackRequest, lambda one: (one, _fields(one, number)))
        if packed is not None:
            packed = packed._replace(
                vectors=_in_stream_order(packed.vectors, number),
                states=_in_stream_order(packed.states, number, written=True),
            )
        native_cache = None if cache is None else cache._cache
        answers = self._stack.forward([each for _, each in requests], native_cache, number, packed)
        return [
            StackAnswer(states if request.states is None else request.states, tokens)
            for (request, _), (states, tokens) in zip(requests, answers, strict=True)
        ]
