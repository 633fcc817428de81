"""What only a real GPU has: work that is still queued, and captures."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import reckv
from test_format_2 import ITEMS, ROWS, TIMES, write
from test_kv_cache import LAYOUT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("config.getoption('device') == 'cpu'", reason="needs --device=cuda"),
]


def delay():
    """Holds up the current stream for about 50 ms, so that a missing wait shows."""
    torch.cuda._sleep(100_000_000)


def test_a_commit_waits_for_the_kernels_of_every_stream_that_took_the_pool(small, stream):
    cache, history = reckv.KvCache(LAYOUT, **small), [(1, range(128))]
    # The first round loads PyTorch's kernels, which may wait for the whole device.
    for value in 1, 2:
        cache.forget(1)
        with cache.begin(history) as step:
            with torch.cuda.stream(torch.cuda.Stream()):
                pool = torch.from_dlpack(step.pool)
                pages = torch.from_dlpack(step.page_tables.kv_indices).long()
                delay()
                pool.index_fill_(1, pages, value)
            step.commit()
        cache.flush()
        cache.evict("gpu")
        pool.zero_()
        torch.cuda.synchronize()
        with cache.begin(history) as step, torch.cuda.stream(torch.cuda.Stream()):
            assert step.plan.tokens[0]["cpu"] == 128
            pages = torch.from_dlpack(step.page_tables.kv_indices).long()
            for layer in range(LAYOUT.num_layers):
                assert torch.from_dlpack(step.wait_layer(layer))[pages].eq(value).all()


@pytest.mark.parametrize("written_on", ["current", "given"])
def test_a_stack_waits_for_its_vectors(written_on, small, stream, tmp_path):
    stack = reckv.Stack(write(tmp_path, "stack"), **small)
    host, given = torch.from_numpy(ITEMS[ROWS]), torch.cuda.Stream()
    request = {"history": host, "candidates": host[::9], "timestamps": TIMES}
    [expected] = stack.forward([request], None)
    source = host.cuda()
    for _ in range(2):  # The first round loads PyTorch's kernels.
        vectors = torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(given if written_on == "given" else None):
            delay()
            vectors.copy_(source)
        request |= {"history": vectors, "candidates": vectors[::9]}
        [answer] = stack.forward([request], None, stream=given)
        np.testing.assert_allclose(answer.states, expected.states, 2e-4, 2e-4)


def test_a_graph_is_captured_while_another_thread_serves(context, small):
    model = reckv.Model(context.folder, **small)
    cache = reckv.KvCache(model)

    def serve():
        answers = []
        for _ in range(2):
            answers += model.forward_with_kvcache([context.longest], cache)
            cache.flush()
            cache.evict("gpu")
        return answers

    counter, graph = torch.zeros(1, device="cuda").add_(1), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        counter.add_(1)
        answers = thread.submit(serve).result()
        counter.add_(1)
    graph.replay()
    assert counter.item() == 3
    assert answers[1].tokens["cpu"] > 0
    logits = context.logits[context.requests.index(context.longest)]
    for answer in answers:
        np.testing.assert_allclose(answer.logits, logits, atol=context.tolerance)
