"""A batch's step, with page tables in which every page that the model writes is its own.

A model that resumes inside a cached page writes to it, while other batches and write-backs may be
reading it. So the table names a spare page in its place, and the tokens that the model does not
write are copied there as each layer arrives.
"""

from collections.abc import Sequence

import numpy as np
import torch

import reckv
from reckv import _arguments
from reckv.compat import _keys, _resume
from reckv.errors import ResourceExhaustedError, UnavailableError

# A history under the reuse floor: it gets a page of its own, and is never published.
_SPARE = reckv.History(0, np.zeros(1, np.uint64))


def crowded(pool: torch.Tensor, lengths: Sequence[int], spares: int) -> bool:
    """Whether that batch would leave too few of the pool's pages for its spares."""
    _, pages, _, page_size, _, _ = pool.shape
    return spares > 0 and spares + sum(-(-length // page_size) for length in lengths) > pages


def _load_failed() -> UnavailableError:
    return UnavailableError(
        "a cached block was damaged or did not load in time, so this batch's pages are "
        "incomplete; run the batch again from lookup_kvcache"
    )


class Batch:
    """Use it from one thread at a time."""

    def __init__(
        self,
        cache: reckv.KvCache,
        pool: torch.Tensor,
        histories: Sequence[reckv.History],
        contexts: Sequence[int],
        spares: int,
        arrived: float,
    ) -> None:
        """Begins the step. `spares` is the lookup's guess at how many pages will be rewritten."""
        self.lengths = [np.size(history.tokens) for history in histories]
        self.publishable = True
        self._pool = pool
        self._layers_ready = 0
        self._failed = False
        while True:
            if crowded(pool, self.lengths, spares):
                histories = [_keys.unmatched(history) for history in histories]
                self.publishable, spares = False, 0
            self.step = cache.begin(
                [*histories, *[_SPARE] * spares], prefix_only=True, arrived=arrived
            )
            self.plan = self.step.plan
            matched = [
                length - counts["computed"]
                for length, counts in zip(self.lengths, self.plan.tokens, strict=False)
            ]
            self.resume = _resume.choose(self.lengths, contexts, matched, page_size=pool.shape[3])
            if len(self.resume.rewritten) <= spares:
                break
            self.step.cancel()  # The cache has changed since the lookup.
            spares = len(self.resume.rewritten)

        self.kv_indptr = self.plan.kv_indptr[: len(histories) + 1]
        self.kv_last_page_len = self.plan.kv_last_page_len[: len(histories)]
        self.kv_indices, spare_pages = np.split(self.plan.kv_indices.copy(), self.kv_indptr[-1:])
        slots = [self.kv_indptr[history] + page for history, page in self.resume.rewritten]
        shared_and_own = np.stack([self.kv_indices[slots], spare_pages[: len(slots)]])
        self.kv_indices[slots] = spare_pages[: len(slots)]
        try:
            self._shared, self._own = torch.from_numpy(shared_and_own).long().to(pool.device)
            if not self.plan.loading:
                self._copy_kept_tokens(slice(None))
        except BaseException:
            self.step.cancel()
            raise

    def wait_layer(self, layer: int) -> None:
        """Takes layers in any order, and hands them to the step in order."""
        layer = _arguments.whole("layer", layer, range(len(self._pool)))
        # A layer that is ready is waited for again, since the stream may be another one.
        for awaited in range(min(layer, self._layers_ready), layer + 1):
            self._wait_for_loads(awaited)
            if awaited == self._layers_ready:
                self._copy_kept_tokens(slice(awaited, awaited + 1))
                self._layers_ready += 1

    def finish(self) -> None:
        """Publishes the new blocks, if it may, and gives the pages back."""
        if self._failed:
            raise _load_failed()
        with self.step:
            if self.publishable:
                self.step.commit()

    def _wait_for_loads(self, layer: int) -> None:
        try:
            self._failed = self._failed or self.step.wait_layer(layer) is None
        except (ResourceExhaustedError, UnavailableError):  # From the replan that followed.
            self._failed = True
        if self._failed:
            self.step.cancel()
            raise _load_failed()

    def _copy_kept_tokens(self, layers: slice) -> None:
        if self.resume.rewritten:
            # A pool that was opened in inference mode can be written only in that mode.
            with torch.inference_mode():
                kept = self._pool[layers, :, :, : self.resume.kept_tokens]
                kept[:, self._own] = kept[:, self._shared]
