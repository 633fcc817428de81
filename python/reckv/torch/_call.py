"""A batch on its way into a model's layers, in a form that is the same for every library."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import reckv
from reckv._stack import Packed
from reckv.errors import InvalidArgumentError


class Row(NamedTuple):
    """One history of a call, as rows of Call.vectors."""

    history: slice
    candidates: int = 0
    """So many rows after the history."""
    times: Tensor | None = None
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
        times = None if times is None else times.cpu()
        length = real.shape[1]
        rows = []
        for row, events in enumerate(real.cpu()):
            places = events.nonzero()
            first = int(places[0]) if len(places) else 0
            end = first + len(places)
            if not events[first:end].all():
                raise InvalidArgumentError(
                    f"row {row} has padding between its events; put the padding before or after "
                    "them, and in RecTools give a context that is no earlier than the last event"
                )
            own = None if times is None else times[row, first : end + times.shape[1] - length]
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
                if row.times.is_floating_point() and row.times.frac().any():
                    raise InvalidArgumentError("timestamps have fractions; give whole seconds")
                request.timestamps = row.times[: end - first].long().numpy()
                request.time = int(row.times[-1])
            requests.append(request)
        states = torch.from_numpy(blanks).to(vectors.device).expand_as(vectors).contiguous()
        if requests:
            stack._forward(requests, cache, packed=Packed(vectors, states, places))
        return states.view(self.vectors.shape).to(self.vectors)
