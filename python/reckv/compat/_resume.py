"""Where a model resumes a cached history.

NVIDIA's model takes context tokens and then events, each an item and its action. It can resume only
after the context and between two events, but whole pages may end anywhere. Every history ends with
an event, so events begin at an even distance from its end. A model that can resume anywhere loses a
token to this, and stays right.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_EVENT_TOKENS = 2
_MAX_CONTEXT_TOKENS = 30
MIN_REUSE_FLOOR = _MAX_CONTEXT_TOKENS + _EVENT_TOKENS
"""Keeps a short context whole even for a caller that does not say how long its context is."""


@dataclass(frozen=True)
class Resume:
    starts: list[int]
    """For each history, the first position that the model computes."""
    rewritten: list[tuple[int, int]]
    """The cached pages that it then writes to, as (history, page of that history)."""
    kept_tokens: int
    """The most tokens at the front of one of those pages that it does not write."""


def choose(
    lengths: Sequence[int], contexts: Sequence[int], matched: Sequence[int], page_size: int
) -> Resume:
    """`matched` counts each history's tokens in cached pages: 0, or MIN_REUSE_FLOOR and more.

    `contexts` counts each history's context tokens, and is 0 where that is not known.
    """
    starts = [
        match and match - (match - length) % _EVENT_TOKENS
        for length, match in zip(lengths, matched, strict=True)
    ]
    stepped_back = 1
    if starts == list(lengths) and any(starts):
        # With no new token in the batch, v26.06 launches a kernel on an empty grid, which is an
        # error in CUDA. So one history repeats its last event.
        stepped_back = _EVENT_TOKENS
        starts[starts.index(max(starts))] -= stepped_back
    starts = [0 if start < n else start for start, n in zip(starts, contexts, strict=True)]
    rewritten = [
        (history, page)
        for history, (start, match) in enumerate(zip(starts, matched, strict=True))
        for page in range(start // page_size, match // page_size)
    ]
    return Resume(starts, rewritten, max(page_size - stepped_back, 0))
