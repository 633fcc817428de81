import asyncio
import gc
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import reckv


@pytest.fixture
def model(context, small):
    return reckv.Model(context.folder, **small)


@pytest.mark.gpu
def test_futures_give_each_request_its_own_result(context, model):
    with reckv.Engine(model, reckv.KvCache(model)) as engine:
        futures = [engine.submit(request) for request in context.requests * 2]
        bad = [engine.submit(request) for request in ({"items": [1]}, {"itmes": []})]
        late = engine.submit(context.longest, timeout=0)
        for future, logits in zip(futures, context.logits * 2, strict=True):
            np.testing.assert_allclose(future.result().logits, logits, atol=context.tolerance)
        assert all(isinstance(one.exception(), reckv.InvalidArgumentError) for one in bad)
        assert isinstance(late.exception(), reckv.ResourceExhaustedError)
        assert (engine.stats()["answered"], engine.stats()["shed"]) == (len(futures), 1)
    with pytest.raises(reckv.UnavailableError, match="closed"):
        engine.submit(context.longest)


@pytest.mark.gpu
def test_a_prefetch_makes_a_new_users_request_hit(context, model):
    with reckv.Engine(model, reckv.KvCache(model)) as engine:
        engine.prefetch(context.longest)
        while engine.stats()["prefetches_pending"]:
            time.sleep(0.001)
        assert engine.submit(context.longest).result().tokens["gpu"] > 0
        assert engine.stats()["prefetches_used"] == 1
        with pytest.raises(reckv.InvalidArgumentError, match="context"):
            engine.prefetch({"items": [1]})
    with pytest.raises(reckv.UnavailableError, match="closed"):
        engine.prefetch(context.longest)


def test_only_an_engines_answers_have_timings(context, model):
    with reckv.Engine(model, None) as engine:
        start = time.monotonic()
        timings = engine.submit(context.longest).result().timings
        waited_ms = 1000 * (time.monotonic() - start)
    assert (timings["loads_ms"], timings["batch_size"]) == (0, 1)
    assert 0 < timings["compute_ms"] < waited_ms - timings["queue_ms"]
    assert model.forward_nokvcache([context.longest])[0].timings is None


def test_the_engine_counts_pages_as_its_cache_does(context):
    model = reckv.Model(context.folder, device="cpu", page_size=1)
    cache = reckv.KvCache(model, page_size=32, gpu_cache_gb=0.004, cpu_cache_gb=0.001)
    with reckv.Engine(model, cache) as engine:
        engine.submit(context.longest).result()
        assert engine.submit(context.longest).result().tokens["gpu"] > 0


def test_asyncio_can_wait_for_requests_and_cancel_them(context, model, ssd):
    with reckv.KvCache(model, **ssd) as cache:
        model.forward_with_kvcache([context.longest], cache)
        cache.flush()

    async def main(engine):
        slow = asyncio.create_task(engine.submit_async(context.longest))
        answers = await asyncio.gather(*map(engine.submit_async, context.requests[:2]))
        slow.cancel()
        return answers

    cache = reckv.KvCache(model, **ssd, ssd_read_mb_per_s=0.0001)
    with reckv.Engine(model, cache) as engine:  # Which would otherwise wait for hours.
        answers = asyncio.run(main(engine))
    np.testing.assert_allclose(answers[1].logits, context.logits[1], atol=context.tolerance)


def test_closing_waits_in_every_thread_and_can_be_interrupted(context, model, ssd):
    with reckv.KvCache(model, **ssd) as cache:
        model.forward_with_kvcache([context.longest], cache)
        cache.flush()
    engine = reckv.Engine(model, reckv.KvCache(model, **ssd, ssd_read_mb_per_s=0.0001))
    slow, exits = engine.submit(context.longest), engine.submit(context.longest)
    exits.add_done_callback(sys.exit)
    other = threading.Thread(target=engine.close)
    other.start()
    interrupt = (threading.get_ident(), signal.SIGINT)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, interrupt).start()
        engine.close()
    signal.signal(signal.SIGINT, previous)
    other.join()
    assert isinstance(slow.exception(0), reckv.UnavailableError) and exits.done()
    assert engine.stats()["cancelled"] == 2


def test_an_engine_that_is_dropped_still_answers_and_then_ends(context, model):
    threads = threading.active_count()
    future = reckv.Engine(model, None).submit(context.longest)
    assert future.result().tokens["computed"] > 0
    gc.collect()
    assert threading.active_count() == threads


def test_a_program_may_exit_with_requests_in_flight(context):
    program = f"""
import reckv
model = reckv.Model({str(context.folder)!r}, device="cpu")
engine = reckv.Engine(model, reckv.KvCache(model))
futures = [engine.submit({context.longest!r}) for _ in range(50)]
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
