"""Serves a model's requests from a queue."""

import asyncio
import itertools
import logging
import numbers
import os
import threading
import weakref
from concurrent.futures import Future, wait
from typing import Any

from reckv import _arguments, _native
from reckv._arguments import OptionValue
from reckv._cache import KvCache
from reckv._model import Answer, Model, Request, RequestLike, to_native
from reckv.errors import InvalidArgumentError, UnavailableError

_Futures = dict[int, Future[Answer]]
_LIMITS = ["max_batch_tokens", "max_queued_requests", "max_queue_ms"]


def _settle(future: Future[Answer], result: Any) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(Answer(*result))


def _deliver(engine: _native.Engine, futures: _Futures) -> None:
    while results := engine.take():
        for number, result in results:
            future = futures.pop(number)
            try:
                _settle(future, result)
            except BaseException:  # A callback's sys.exit(), which futures do not catch.
                logging.getLogger("reckv").exception("a future's callback failed")
        del future, results  # A callback of theirs may be all that keeps the Engine alive.


def _close(
    engine: _native.Engine, futures: _Futures, deliverer: threading.Thread, process: int
) -> None:
    if process != os.getpid():  # Its threads stayed behind in the parent.
        return
    if deliverer is threading.current_thread():
        engine.close()
        return
    try:
        wait(futures.copy().values())  # Unlike the native wait, Ctrl-C ends this one.
    finally:
        for number in futures.copy():
            engine.cancel(number)
        engine.close()
        deliverer.join()


class Engine:
    """Starts a request's loads when it arrives, and batches the requests whose blocks are ready.

    Any number of threads and event loops may share it. Its futures' callbacks run on one thread,
    so they must not wait for another of its futures.
    """

    def __init__(self, model: Model, cache: KvCache | None, **options: OptionValue) -> None:
        """With None for `cache`, it computes every history. It keeps the cache open until close.

        The options are max_batch_tokens, max_queued_requests and max_queue_ms; by default, as they
        were given to the model.
        """
        _arguments.check_keys(options, _LIMITS)
        if not isinstance(model, Model) or not isinstance(cache, KvCache | None):
            raise InvalidArgumentError("an Engine takes a Model, and then a KvCache or None")
        # The engine prices requests by the cache's page size, restore policy and remote tier.
        inherited = _arguments.options(
            (cache or model)._options, None, {name: model.options[name] for name in _LIMITS}
        )
        native = _native.Engine(
            model._model,
            None if cache is None else cache._cache,
            _arguments.options(inherited, None, options),
        )
        self._engine: _native.Engine | None = native
        self._closing = False
        self._last_stats: dict[str, int] = {}
        self._numbers = itertools.count()
        self._futures: _Futures = {}
        self._submitting = threading.Lock()
        deliverer = threading.Thread(
            target=_deliver, args=(native, self._futures), name="reckv-engine", daemon=True
        )
        deliverer.start()
        self._deliverer, self._process = deliverer, os.getpid()
        self._finalizer = weakref.finalize(
            self, _close, native, self._futures, deliverer, self._process
        )

    def submit(self, request: RequestLike, timeout: float | None = None) -> Future[Answer]:
        """Returns at once. Cancelling the future spares the work, or stops it if it is long.

        A request that would not be answered within `timeout` seconds is shed, with
        ResourceExhaustedError. That and a bad request's error come through the future.
        """
        future: Future[Answer] = Future()
        try:
            if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > -1e9):
                raise InvalidArgumentError(f"timeout is {timeout!r}; give seconds, or None")
            converted = to_native(_arguments.request(request, Request))
        except InvalidArgumentError as error:
            future.set_exception(error)
            return future
        with self._submitting:
            engine = self._engine
            if engine is None or self._closing:
                raise UnavailableError("the engine is closed; make a new one")
            number = next(self._numbers)
            self._futures[number] = future
            engine.submit(number, converted, None if timeout is None else float(min(timeout, 1e9)))
        owner = weakref.ref(self)

        def cancel(ended: Future[Answer]) -> None:
            if ended.cancelled() and (open_one := getattr(owner(), "_engine", None)):
                open_one.cancel(number)

        future.add_done_callback(cancel)
        return future

    async def submit_async(self, request: RequestLike, timeout: float | None = None) -> Answer:
        """Awaits the answer to submit. Cancelling the task cancels the request."""
        return await asyncio.wrap_future(self.submit(request, timeout))

    def prefetch(self, request: RequestLike) -> None:
        """Returns at once. Spare time loads what is stored of the history, and computes the rest.

        Candidates are ignored. What there is no room or time for is dropped, and counted in stats.
        """
        converted = to_native(_arguments.request(request, Request))
        if (engine := self._engine) is None or self._closing:
            raise UnavailableError("the engine is closed; make a new one")
        engine.prefetch(converted)

    def stats(self) -> dict[str, int]:
        engine = self._engine
        return dict(self._last_stats) if engine is None else engine.stats()

    def close(self) -> None:
        """Waits until every request that was accepted has ended. Ctrl-C cancels those that wait."""
        with self._submitting:
            self._closing = True
        if (engine := self._engine) is None or self._process != os.getpid():
            return
        try:
            _close(engine, self._futures, self._deliverer, self._process)
        finally:
            self._finalizer.detach()
            self._last_stats = engine.stats()
            self._engine = None

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
