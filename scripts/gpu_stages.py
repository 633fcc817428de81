#!/usr/bin/env python3
"""Times each kernel of a pass on a GPU, for the benchmark model and for variants of it.

A table has a row for each kind of kernel, with its launches and its time in one pass. The times
come from PyTorch's profiler, which sees RecKV's kernels inside their graphs. A kernel that starts
early is charged only from the end of the one before. It needs torch, safetensors and reckv.
"""

import argparse
import re
import statistics
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile
from torch_model import DEFAULT_CONFIG, DEFAULT_TABLE_ROWS, default_weights, save_model

import reckv

EVENTS, CANDIDATES = 1024, 256
# As in Meta's model and RecTools, a gap's bucket grows with its logarithm.
TIME_BUCKETS = [int(np.ceil(np.exp(0.301 * bucket))) for bucket in range(1, 80)]
VARIANTS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp16": {"dtype": "fp16"},
    "fp32": {"dtype": "fp32"},
    "time_bias": {"time_buckets": TIME_BUCKETS},
    "window": {"attention_window": 1024},
    "heads_of_64": {"num_heads": 16, "head_dim": 64},
    "small": {"dtype": "fp32", "hidden_size": 200, "head_dim": 50, "time_buckets": TIME_BUCKETS},
}
PROFILED_PASSES, TIMED_PASSES = 5, 30


def make_weights(config: dict[str, Any]) -> dict[str, torch.Tensor]:
    biases = {}
    if "time_buckets" in config:
        for layer in range(config["num_layers"]):
            biases[f"layers.{layer}.position_bias"] = torch.randn(1, 2 * EVENTS) / 4
            biases[f"layers.{layer}.time_bias"] = torch.randn(1, len(TIME_BUCKETS) + 1) / 4
    return default_weights(config) | biases


def make_request(user: int, timed: bool) -> dict[str, Any]:
    random = np.random.default_rng(user)
    request = {
        "user": user,
        "items": random.integers(DEFAULT_TABLE_ROWS["item"], size=EVENTS),
        "actions": random.integers(DEFAULT_TABLE_ROWS["action"], size=EVENTS),
        "candidates": random.integers(DEFAULT_TABLE_ROWS["item"], size=CANDIDATES),
    }
    gaps = np.exp(random.uniform(0, 11, EVENTS)).astype(np.int64)
    return request | ({"timestamps": 1_700_000_000 + gaps.cumsum()} if timed else {})


def report(title: str, run: Callable[[], object]) -> float:
    """Prints a table, and gives the median microseconds of a call."""
    samples: list[float] = []
    while len(samples) < TIMED_PASSES and sum(samples) <= 1e6:
        samples.append(1e6 * timeit.timeit(run, number=1))
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(PROFILED_PASSES):
            run()
    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    times: dict[str, list[float]] = defaultdict(list)
    done = 0.0
    for kernel in sorted(kernels, key=lambda event: event.time_range.start):
        ours = re.search(r"(\w+)Kernel\b", kernel.name) if "reckv" in kernel.name else None
        start, end = max(kernel.time_range.start, done), max(kernel.time_range.end, done)
        times[ours[1] if ours else kernel.name[:70]].append(end - start)
        done = end
    busy = sum(map(sum, times.values())) / PROFILED_PASSES
    print(
        f"{title}: {statistics.median(samples):.0f} us a call, {busy:.0f} us of it in "
        f"{len(kernels) / PROFILED_PASSES:.0f} launches"
    )
    for name, spans in sorted(times.items(), key=lambda item: -sum(item[1])):
        launches, total = len(spans) / PROFILED_PASSES, sum(spans) / PROFILED_PASSES
        print(f"  {total:8.1f} us {launches:4.0f} x {name}")
    return statistics.median(samples)


def measure(name: str, folder: Path, batch_sizes: list[int]) -> None:
    config = DEFAULT_CONFIG | VARIANTS[name]
    save_model(folder, config | {"max_seq_len": 2 * EVENTS}, make_weights(config))
    start, free_bytes = time.perf_counter(), torch.cuda.mem_get_info()[0]
    model = reckv.Model(folder, device="cuda")
    gib = (free_bytes - torch.cuda.mem_get_info()[0]) / 2**30
    print(f"{name} loads in {time.perf_counter() - start:.2f} s, and takes {gib:.2f} GiB")

    requests = [make_request(user, "time_buckets" in config) for user in range(max(batch_sizes))]
    report(f"{name}, no_cache", partial(model.forward_nokvcache, requests[:1]))
    with reckv.KvCache(
        model, device="cuda", gpu_cache_gb=len(requests) / 4, cpu_cache_gb=0
    ) as cache:
        hit = partial(model.forward_with_kvcache, cache=cache)
        for request in requests:
            hit([request])
        times = [report(f"{name}, {n} x gpu_hit", partial(hit, requests[:n])) for n in batch_sizes]
    if len(set(batch_sizes)) > 1:
        each, fixed = statistics.linear_regression(batch_sizes, times)
        print(f"{name}: a call with n hits takes about {fixed:.0f} + {each:.0f} n us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=f"of {', '.join(VARIANTS)}; all if none")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 8, 32], help="of hits")
    flags = parser.parse_args()
    if unknown := set(flags.variants) - set(VARIANTS):
        parser.error(f"there is no variant {min(unknown)}; give some of {', '.join(VARIANTS)}")
    if min(flags.batch_size) < 1:
        parser.error(f"--batch-size is {min(flags.batch_size)}; give 1 or more")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    for name in flags.variants or VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), flags.batch_size)


if __name__ == "__main__":
    main()
