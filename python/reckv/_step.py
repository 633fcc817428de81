"""One batch's hold on its pages, for callers who bring their own attention."""

import enum
import sys
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

from reckv import _arguments, _native
from reckv.errors import InvalidArgumentError


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


Stream: TypeAlias = int | _TorchStream
"""A torch.cuda.Stream, or the number of a cudaStream_t."""

_DEFAULT_STREAM = 0
# The default stream's other name in CUDA, and its only one in DLPack.
_LEGACY_STREAM = 1
_NO_ORDERING = -1


class TokenCounts(TypedDict):
    """History tokens, by where their K and V came from."""

    gpu: int
    cpu: int
    ssd: int
    remote: int
    computed: int


class Source(enum.IntEnum):
    GPU = 0
    CPU = 1
    SSD = 2
    REMOTE = 3
    COMPUTE = 4


@dataclass(frozen=True, eq=False)
class Plan:
    """Where every token of a batch lives, in host memory. Step.page_tables is for kernels."""

    kv_indices: NDArray[np.int32]
    """History h owns pages kv_indices[kv_indptr[h] : kv_indptr[h + 1]]."""
    kv_indptr: NDArray[np.int32]
    kv_last_page_len: NDArray[np.int32]
    sources: NDArray[np.uint8]
    """A Source for each of kv_indices."""
    compute: list[list[range]]
    """For each history, the positions whose K and V the caller must write."""
    tokens: list[TokenCounts]
    loading: bool
    """False if every cached page was in place from the start; wait_layer is then optional."""


class Tensor:
    """Memory of the cache, for torch.from_dlpack or numpy.from_dlpack, which copy nothing.

    What they return keeps the memory alive, though not the step's pages reserved. On CUDA the
    consumer's stream is ordered after the step's loads, and the commit after the consumer's work.
    """

    def __init__(self, array: "_native.Array", step: _native.Step) -> None:
        self._array = array
        self._step = step

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream != _NO_ORDERING:
            self._step.join(_DEFAULT_STREAM if stream is None else stream_number(stream))
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class PageTables(NamedTuple):
    """The plan's int32 tables, on the device of the pages."""

    kv_indices: Tensor
    kv_indptr: Tensor
    kv_last_page_len: Tensor


def stream_number(stream: Stream) -> int:
    number = _arguments.whole("stream", getattr(stream, "cuda_stream", stream), range(2**64))
    return _DEFAULT_STREAM if number == _LEGACY_STREAM else number


def current_stream(device: int) -> Stream:
    # PyTorch is optional, and one that has not started CUDA is on the default stream.
    torch = sys.modules.get("torch")
    if device < 0 or torch is None or not torch.cuda.is_initialized():
        return _DEFAULT_STREAM
    stream: Stream = torch.cuda.current_stream(device)
    return stream


class Step:
    """Made by KvCache.begin. Leaving its `with` block without commit cancels it.

    Wherever a stream is left out, it is begin's, or PyTorch's current one, or CUDA's default.
    """

    def __init__(self, step: _native.Step, num_layers: int, stream: Stream | None) -> None:
        self._step = step
        self._num_layers = num_layers
        self._lock = threading.Lock()
        self._device = step.device()
        self._given_stream = stream
        step.set_stream(self._resolve(None))
        self._plan: Plan | None = Plan(*step.plan())
        self._tables: PageTables | None = None
        self._plan_was_read = False
        self._holds_old_plan = False

    @property
    def plan(self) -> Plan:
        """A replan replaces it."""
        self._plan_was_read, self._holds_old_plan = True, False
        if (plan := self._plan) is not None:
            return plan
        with self._lock:
            return self._read_plan()

    @property
    def device(self) -> str:
        """Where this step's pages are: "cpu" or "cuda:N"."""
        return "cpu" if self._device < 0 else f"cuda:{self._device}"

    @property
    def pool(self) -> Tensor:
        """[layers, pages, 2, page_size, heads, head_dim], K before V.

        Write the positions of plan.compute at once. Read the others only after wait_layer.
        """
        with self._lock:
            return Tensor(self._step.pool(None), self._step)

    @property
    def page_tables(self) -> PageTables:
        """A replan replaces them."""
        with self._lock:
            self._plan_was_read, self._holds_old_plan = True, False
            if self._tables is None:
                self._tables = PageTables(
                    *(Tensor(t, self._step) for t in self._step.page_tables())
                )
            return self._tables

    def wait_layer(self, layer: int, stream: Stream | None = None) -> Tensor | None:
        """That layer of the pool, once its cached pages are verified and ordered before `stream`.

        None means that a load failed: read the plan again and restart at layer 0. That happens at
        most twice in a step. While the plan is `loading`, skipping a layer or not restarting raises
        InvalidArgumentError, and the step can then only be cancelled.
        """
        layer = _arguments.whole("layer", layer, range(self._num_layers))
        with self._lock:
            self._step.join(self._resolve(stream))
            if self._step.wait_layer(layer):
                self._read_plan()
                return Tensor(self._step.pool(layer), self._step)
            # Not read here: the cache takes the reading as proof that the caller has restarted.
            self._plan = self._tables = None
            self._holds_old_plan = self._plan_was_read
            return None

    def commit(self, stream: Stream | None = None) -> None:
        """Publishes the computed blocks once `stream` has written them, and ends the step."""
        with self._lock:
            if self._holds_old_plan:
                raise InvalidArgumentError(
                    "the plan was not read again after a replan, so its new pages were not "
                    "written; when wait_layer gives None, read step.plan and restart at layer 0"
                )
            self._step.join(self._resolve(stream))
            self._step.commit()

    def cancel(self) -> None:
        """Gives the pages back and publishes nothing. Does nothing once the step has ended."""
        with self._lock:
            try:
                self._read_plan()
            finally:
                self._step.cancel()

    def __enter__(self) -> "Step":
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _read_plan(self) -> Plan:
        if self._plan is None:
            self._plan = Plan(*self._step.plan())
        return self._plan

    def _resolve(self, stream: Stream | None) -> int:
        stream = self._given_stream if stream is None else stream
        return stream_number(current_stream(self._device) if stream is None else stream)
