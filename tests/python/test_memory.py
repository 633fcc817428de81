"""Memory that runs out, memory that goes back, and weights that are cut short.

Each case runs in a process of its own, where a crash is an exit status.
"""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from conftest import MODELS

PRELUDE = """
import os, resource, sys, time
import numpy as np
import reckv

MIB = 1 << 20
model = reckv.Model(sys.argv[1], device="cpu", threads=2, gpu_cache_gb=0.01, cpu_cache_gb=0.01)
small = [{"items": np.arange(64), "candidates": np.arange(200)}]

def memory(field):
    with open("/proc/self/statm") as file:
        return int(file.read().split()[field]) * resource.getpagesize()

def runs_out(call, room):
    errors = (MemoryError, reckv.ResourceExhaustedError)
    spare = bytearray(MIB)  # Lifting the limit takes memory too.
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory(0) + room, limits[1]))
    try:
        call()
    except errors:
        return True
    finally:
        del spare
        resource.setrlimit(resource.RLIMIT_AS, limits)
    return False

def sweep(call, step):
    '''Gives `call` more and more room, until it succeeds.'''
    room = 0
    while runs_out(call, room):
        room += step
    assert room > 0
"""


def run(script, folder=MODELS / "items-only"):
    code = PRELUDE + textwrap.dedent(script)
    child = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", code, folder],
        capture_output=True,
        text=True,
        timeout=120,
        # malloc would otherwise find room in the address space that other threads have reserved.
        env={**os.environ, "MALLOC_ARENA_MAX": "1"},
    )
    assert child.returncode == 0, child.stderr


CALLS = {
    "a long request": """
        batch = [{"items": np.zeros(2 * MIB, np.int64), "candidates": [1]}]
        model = reckv.Model(sys.argv[1], device="cpu", max_history_len=64)
        sweep(lambda: model.forward_nokvcache(batch), 4 * MIB)
    """,
    "many requests": "sweep(lambda: model.forward_nokvcache([{}] * 5000), MIB // 2)",
    "many answers": """
        kept = []
        model.forward_nokvcache(small)
        def hoard():
            while True:
                kept.append(model.forward_nokvcache(small))
        for room in range(0, MIB, MIB // 8):
            assert runs_out(hoard, room)
    """,
    "many tensors": """
        kept = [None] * MIB
        cache = reckv.KvCache(model)
        step = cache.begin([(1, np.arange(64))])
        cache.flush()
        def hoard():
            for index in range(MIB):
                kept[index] = step._step.page_tables(), step._step.plan()
        for room in range(0, MIB, MIB // 8):
            assert runs_out(hoard, room)
    """,
    "a long model version": """
        cache = reckv.KvCache(reckv.KvLayout(1, 1, 16, model_version="v"), **model.options)
        layout = (1, 1, 16, 0, "v" * (16 * MIB), 0, 0, 0)
        sweep(lambda: cache._cache.share(layout), 4 * MIB)
    """,
}


@pytest.mark.parametrize("case", CALLS)
def test_running_out_of_memory_is_an_exception(case):
    run(textwrap.dedent(CALLS[case]) + "\nassert model.forward_nokvcache(small)[0].ranked")


def test_an_idle_model_gives_back_a_large_workspace():
    run("""
        before = memory(1)
        model.forward_nokvcache([{"items": [1], "candidates": np.zeros(4000, np.int64)}] * 32)
        assert memory(1) - before > 128 * MIB
        deadline = time.monotonic() + 60
        while memory(1) - before > 64 * MIB:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    """)


def test_truncated_weights_are_an_exception(tmp_path):
    run(
        """
        os.truncate(sys.argv[1] + "/model.safetensors", 0)
        for call in (lambda: model.kv_layout, lambda: model.forward_nokvcache(small)):
            try:
                call()
            except reckv.UnavailableError as error:
                assert "model.safetensors: was overwritten" in str(error)
            else:
                sys.exit("no error")
        """,
        shutil.copytree(MODELS / "items-only", tmp_path / "model"),
    )
