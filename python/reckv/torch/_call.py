"""A batch on its way into a model's layers, in a form that is the same for every library."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import reckv
from reckv._stack import Packed
from reckv.errors import InvalidArgumentError


def on_host(*tensors: Tensor) -> list[Tensor]:
    """Waits for a GPU once, and not for each tensor."""
    copies = [tensor.contiguous().to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies


def _whole_seconds(times: NDArray[Any]) -> NDArray[Any]:
    if times.dtype.kind != "f":
        return times
    if not ((times == np.floor(times)) & (np.abs(times) < 2.0**63)).all():
        raise InvalidArgumentError("timestamps have fractions; give whole seconds")
    return times.astype(np.int64)


class Row(NamedTuple):
    """One history of a call, as rows of Call.vectors."""

    history: slice
    candidates: int = 0
    """So many rows after the history."""
    times: NDArray[Any] | None = None
    """One for each event, or with one more for the request's own time."""

    @property
    def outputs(self) -> slice:
        """The rows whose states are computed: the candidates, or else the last event."""
        end = self.history.stop
        return slice(end, end + self.candidates) if self.candidates else slice(end - 1, end)


class Call(NamedTuple):
    """Rows of vectors that no Row names are padding."""

    vectors: Tensor
    """[..., hidden]"""
    rows: list[Row]
    scaling_seqlen: int = 0

    @staticmethod
    def of_padded(vectors: Tensor, real: Tensor, times: Tensor | None) -> "Call":
        """`real` is [batch, length], and false for padding. `times` may have one more column."""
        # The rows are read in NumPy, where an operation takes a fraction of PyTorch's time.
        if times is None:
            real, seconds = real.cpu(), None
        else:
            real, times = on_host(real, times.detach())
            seconds = (times.double() if times.is_floating_point() else times.long()).numpy()
        length = real.shape[1]
        rows = []
        for row, events in enumerate(real.bool().numpy()):
            [places] = events.nonzero()
            first = int(places[0]) if len(places) else 0
            end = first + len(places)
            if len(places) and places[-1] != end - 1:
                raise InvalidArgumentError(
                    f"row {row} has padding between its events; put the padding before or after "
                    "them, and in RecTools give a context that is no earlier than the last event"
                )
            own = None if seconds is None else seconds[row, first : end + seconds.shape[1] - length]
            rows.append(Row(slice(row * length + first, row * length + end), times=own))
        return Call(vectors, rows)

    @property
    def timed(self) -> bool:
        return any(row.times is not None for row in self.rows)

    def run(self, stack: reckv.Stack, cache: reckv.KvCache | None, users: Sequence[int]) -> Tensor:
        """Gives states in the shape of the vectors."""
        vectors = self.vectors.flatten(0, -2)
        vectors = (vectors if str(vectors.device) == stack.device else vectors.cpu()).contiguous()
        blanks = np.zeros((len(vectors), 1), np.float32)
        requests, places = [], []
        for row, user in zip(self.rows, users, strict=True):
            first, end = row.history.start, row.history.stop
            if first == end and not row.candidates:
                continue
            blanks[row.history] = np.nan  # Never computed, so never to be taken for states.
            places.append((first, end, row.candidates))
            request = reckv.StackRequest(user=user, scaling_seqlen=self.scaling_seqlen)
            if row.times is not None:
                times = _whole_seconds(row.times)
                request.timestamps, request.time = times[: end - first], int(times[-1])
            requests.append(request)
        column = torch.from_numpy(blanks).to(vectors.device, non_blocking=True)
        states = column.expand_as(vectors).contiguous()
        if requests:
            stack._forward(requests, cache, packed=Packed(vectors, states, places))
        return states.view(self.vectors.shape).to(self.vectors)
