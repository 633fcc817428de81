#!/usr/bin/env python3
"""Times the default model in other engines, as peers for flexkv_bench's no_cache and gpu_hit.

With `--engines all`, RecKV, eager PyTorch, ONNX Runtime and OpenVINO answer the same request in
turn, each in every arithmetic that it has on this processor, and their logits are checked against
RecKV's. It prints one JSON object. It needs torch and safetensors; the other engines need reckv,
onnxscript, onnxruntime and openvino.

With `--device cuda`, the engines are RecKV, eager PyTorch, PyTorch under a CUDA graph, and that
with fused Triton kernels, which need triton and a C compiler. All use `--dtype`, and are timed from
ids on the host to logits on the host. If one fails, the others go on, and the exit status is 1.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import sys
import tempfile
import time
import timeit
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from peer_engines import CPU_ENGINES, ENGINES, GPU_ENGINES, Job, Run, Setup, fused_attention_figures
from torch import Tensor
from torch_model import DEFAULT_TABLE_ROWS, DTYPES, Batch, default_weights

# An engine's logits, which vary by about 1, may be this far from the first engine's.
TOLERANCE = {"bf16": 0.1, "fp16": 0.1}
USUAL_TOLERANCE = 0.03
# The pause lets the last engine's threads stop spinning.
PAUSE_SECONDS = 0.05


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"is {text}; give {least} or more")
        return int(text)

    return whole_number


def batch_sizes(text: str) -> list[int]:
    return [at_least(1)(size) for size in text.split(",")]


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--engines", default="torch", help=f"torch or all; on a GPU, any of {','.join(GPU_ENGINES)}"
    )
    add("--scenarios", default="no_cache,gpu_hit", help="no_cache, gpu_hit or both")
    add("--history-len", type=at_least(0), default=1024, help="events, of two tokens each")
    add("--num-candidates", type=at_least(1), default=256)
    add("--batch-size", type=batch_sizes, default=[1], help="one, or a list such as 1,8,32")
    add("--timed-iters", type=at_least(1), default=10)
    add("--warmup-iters", type=at_least(0), default=1)
    add("--threads", type=at_least(1), default=torch.get_num_threads())
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=DTYPES, help="of the arithmetic; as RecKV's, fp32 (cpu) or bf16 (cuda)")
    add("--query-block", type=at_least(1), help="history rows in a product; 256 (cpu), 2048 (cuda)")
    flags = parser.parse_args()
    if not set(flags.scenarios.split(",")) <= {"no_cache", "gpu_hit"}:
        parser.error(f"--scenarios is {flags.scenarios}; give no_cache, gpu_hit or both")
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU; use cpu")
    offered = GPU_ENGINES if flags.device == "cuda" else ("torch",)
    if flags.engines != "all" and not set(flags.engines.split(",")) <= set(offered):
        parser.error(f"--engines is {flags.engines}; give all, or any of {','.join(offered)}")
    if flags.engines == "all" and flags.device == "cpu" and flags.dtype:
        parser.error("--engines all tries each type on the CPU; leave out --dtype")
    flags.dtype = flags.dtype or ("fp32" if flags.device == "cpu" else "bf16")
    flags.query_block = flags.query_block or (256 if flags.device == "cpu" else 2048)
    return flags


def contestants(flags: argparse.Namespace) -> list[tuple[str, str]]:
    if flags.engines != "all":
        return [(engine, flags.dtype) for engine in flags.engines.split(",")]
    if flags.device == "cuda":
        return [(engine, flags.dtype) for engine in GPU_ENGINES]
    # Emulated bf16 is many times slower than fp32.
    has_bf16 = any(word in Path("/proc/cpuinfo").read_text() for word in ("_bf16", " bf16"))
    return [
        (engine, dtype)
        for engine, dtypes in CPU_ENGINES.items()
        for dtype in dtypes
        if has_bf16 or dtype != "bf16"
    ]


def race(job: Job, flags: argparse.Namespace, failures: list[str]) -> list[dict[str, Any]]:
    """On a GPU an engine's failure is added to `failures`. On the CPU it ends the program."""
    scenario, users = "gpu_hit" if job.cached else "no_cache", len(job.batch.candidates)
    runs: dict[tuple[str, str], Run] = {}
    logits, errors = {}, {}

    def fail(name: tuple[str, str], what: str) -> None:
        failures.append(f"{name[0]} in {name[1]}, {scenario} at batch {users}, {what}")
        if flags.device == "cpu":
            sys.exit(f"torch_peer: {failures[-1]}")

    @contextlib.contextmanager
    def dropped_on_error(name: tuple[str, str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            runs.pop(name, None)
            fail(name, f"raised {error!r:.300}")

    for name in contestants(flags):
        with dropped_on_error(name):
            runs[name] = ENGINES[name[0]](job, name[1])
            logits[name] = torch.as_tensor(runs[name]()).float()
            errors[name] = float((logits[name] - next(iter(logits.values()))).abs().max())
            if not errors[name] <= TOLERANCE.get(name[1], USUAL_TOLERANCE):
                fail(name, f"is off by {errors[name]} from {next(iter(logits))[0]}")

    samples_ms: dict[tuple[str, str], list[float]] = {name: [] for name in runs}
    for turn in range(flags.warmup_iters + flags.timed_iters):
        for name, run in list(runs.items()):
            # An idle GPU would lower its clocks.
            if len(runs) > 1 and flags.device == "cpu":
                time.sleep(PAUSE_SECONDS)
            with dropped_on_error(name):
                seconds = timeit.timeit(run, number=1)
                if turn >= flags.warmup_iters:
                    samples_ms[name].append(1e3 * seconds)
    return [
        {
            "scenario": scenario,
            "engine": engine,
            "dtype": dtype,
            "history_len": flags.history_len,
            "num_candidates": flags.num_candidates,
            "batch_size": users,
            "samples_ms": samples,
            "min_ms": min(samples),
            "p50_ms": statistics.median(samples),
            "max_abs_error": errors[engine, dtype],
        }
        | ({"attention": fused_attention_figures(job, dtype)} if engine == "triton_graph" else {})
        for (engine, dtype), samples in samples_ms.items()
        if (engine, dtype) in runs
    ]


def table_line(row: dict[str, Any]) -> str:
    line = (
        "{scenario:8} {batch_size:5} {engine:12} {dtype:5} {p50_ms:9.3f} {min_ms:9.3f} "
        "{max_abs_error:7.4f}"
    ).format(**row)
    if "attention" in row:
        line += (
            "  attention {attention_us:.1f} us, {tflop_per_s:.0f} TFLOP/s, tile "
            "{tile[queries]}x{tile[keys]}, span {span}; {with_gate_us:.1f} us with the gate"
        ).format(**row["attention"])
    return line


def main() -> None:
    flags = parse_flags()
    device_name = torch.cuda.get_device_name() if flags.device == "cuda" else "cpu"
    torch.set_num_threads(flags.threads)
    torch.manual_seed(1)

    weights = {name: t.to(flags.device) for name, t in default_weights().items()}
    events, candidates, most_users = flags.history_len, flags.num_candidates, max(flags.batch_size)

    def ids(table: str, count: int) -> Tensor:
        return torch.randint(DEFAULT_TABLE_ROWS[table], (most_users, count))

    fields = (ids("item", events), ids("action", events), ids("item", candidates))

    results = []
    failures: list[str] = []
    print("scenario batch engine       dtype    p50 ms    min ms   error", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(
            weights=weights,
            device=flags.device,
            kv_dtype=flags.dtype if flags.device == "cuda" else "bf16",
            threads=flags.threads,
            query_block=flags.query_block,
            history_tokens=2 * events,
            max_batch_tokens=max(8192, most_users * (2 * events + candidates)),
            folder=Path(folder),
        )
        for users, scenario in itertools.product(flags.batch_size, flags.scenarios.split(",")):
            job = Job(setup, Batch(*(field[:users] for field in fields)), scenario == "gpu_hit")
            for row in race(job, flags, failures):
                print(table_line(row), file=sys.stderr)
                results.append(row)
    report = {
        "torch": torch.__version__,
        "device": device_name,
        "dtype": flags.dtype,
        "threads": flags.threads,
        "results": results,
        "failures": failures,
    }
    print(json.dumps(report), flush=True)
    if failures:
        sys.exit("\n".join(f"torch_peer: {failure}" for failure in failures))


if __name__ == "__main__":
    with torch.no_grad():
        main()
