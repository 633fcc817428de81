#!/usr/bin/env python3
"""Prints the table of speed targets in docs/benchmarks.md.

Each row is a ratio of things measured in turn, several times, on this machine. Run scripts/build.sh
first, and run this from a folder on the SSD, with PyTorch importable and fio installed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parent
PROGRAMS = SCRIPTS.parent / "build" / "bin"
HISTORY_MIB = 64
# The default model on 2,048 history tokens and 256 candidates, with no arithmetic wasted.
MATRIX_FLOP, PAIR_FLOP = 2 * 1024 * 1024, 4 * 1024
GPU_HIT_FLOP = 256 * 8 * (5 * MATRIX_FLOP + 2048 * PAIR_FLOP)
NO_CACHE_FLOP = GPU_HIT_FLOP + 2048 * (37 * MATRIX_FLOP + 7 * 1024 * PAIR_FLOP)

Figures = dict[str, float]


def run(*command: object) -> Any:
    # OpenBLAS is to choose its own best kernels, and fio's buffers are to be huge pages.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    if command[0] == "fio":
        environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed: {done.stderr.strip()}")
    return json.loads(done.stdout)


def bench_rows(flags: str) -> Any:
    fixed = ["--device", "cpu", "--only-onboard", "--restore", "load", "--json", "-"]
    return run(PROGRAMS / "flexkv_bench", *fixed, *flags.split())["results"]


def bench(flags: str) -> Figures:
    """Median milliseconds by scenario; an ssd_hit under `--restore auto` is named "auto"."""
    names = {("ssd_hit", "auto"): "auto"}
    return {
        names.get((row["scenario"], row["restore"]), row["scenario"]): row["p50_ms"]
        for row in bench_rows(flags)
    }


def torch(flags: str) -> Figures:
    rows = run(sys.executable, SCRIPTS / "torch_peer.py", *flags.split())["results"]
    return {"torch " + row["scenario"]: row["p50_ms"] for row in rows}


def micro(pattern: str) -> Any:
    flags = [f"--benchmark_filter={pattern}", "--benchmark_format=json"]
    return run(PROGRAMS / "reckv_microbench", *flags)["benchmarks"]


def medians(rounds: int, measure: Callable[[], Figures]) -> Figures:
    taken = [measure() for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in taken) for name in taken[0]}


def row(what: str, target: str, ratio: float, detail: str) -> None:
    """`target` is "≤ 1.05" or "≥ 1.5"."""
    limit = float(target[2:])
    met = ratio <= limit if target[0] == "≤" else ratio >= limit
    print(f"| {what} | {target} | {ratio:.2f}{'' if met else ' (missed)'} | {detail} |", flush=True)


def times(what: str, target: str, over_ms: float, under_ms: float) -> None:
    row(what, target, over_ms / under_ms, f"{over_ms:.4g} / {under_ms:.4g} ms")


def rates(what: str, target: str, over: float, under: float, unit: str) -> None:
    row(what, target, over / under, f"{over / 1e9:.3g} / {under / 1e9:.3g} G{unit}/s")


def kernels() -> None:
    def measure() -> Figures:
        both = "--scenarios no_cache,gpu_hit --timed-iters 3"
        few = "--scenarios gpu_hit --num-candidates 16"
        figures = bench(both) | torch(both)
        figures |= {name + " 16": ms for name, ms in (bench(few) | torch(few)).items()}
        figures["peak"] = max(one["FLOP"] for one in micro("ceiling/fma"))
        for rows in (256, 2304):
            figures[f"gemm {rows}"] = micro(f"linear/OpenBLAS/rows:{rows}")[0]["FLOP"]
        return figures

    got = medians(3, measure)
    for name, target in (("no_cache", "≥ 1.5"), ("gpu_hit", "≥ 1.3")):
        times(f"PyTorch's time over {name}'s", target, got["torch " + name], got[name])
    times("The same, 16 candidates", "≥ 1.3", got["torch gpu_hit 16"], got["gpu_hit 16"])
    for name, flop, rows in (("no_cache", NO_CACHE_FLOP, 2304), ("gpu_hit", GPU_HIT_FLOP, 256)):
        rate = flop / got[name] * 1e3
        rates(f"{name}'s rate over an OpenBLAS GEMM's", "≥ 0.95", rate, got[f"gemm {rows}"], "FLOP")
        rates(f"{name}'s share of the FMA peak", "≥ 0.85", rate, got["peak"], "FLOP")


def tiers() -> None:
    got = bench("--scenarios gpu_hit,cpu_hit,ssd_hit --timed-iters 40")
    times("cpu_hit over gpu_hit", "≤ 1.05", got["cpu_hit"], got["gpu_hit"])
    times("ssd_hit over gpu_hit", "≤ 1.08", got["ssd_hit"], got["gpu_hit"])
    limit = HISTORY_MIB / got["gpu_hit"] * 1e3
    got = bench(f"--scenarios gpu_hit,ssd_hit --timed-iters 20 --ssd-read-mb-per-s {limit}")
    times("The same, reads limited to gpu_hit's time", "≤ 1.25", got["ssd_hit"], got["gpu_hit"])


def planner() -> None:
    even = HISTORY_MIB / bench("--scenarios no_cache --timed-iters 3")["no_cache"] * 1e3
    for limit in (5, round(even), 400, 0):
        flags = f"--scenarios no_cache,ssd_hit --ssd-read-mb-per-s {limit}"
        # At 5 MiB/s a load takes 13 s, so it is not the better of the two.
        got = bench(f"{flags} --timed-iters 5 --restore {'auto' if limit == 5 else 'load,auto'}")
        better = min(got["no_cache"], got.get("ssd_hit", got["no_cache"]))
        place = f"at {limit} MiB/s" if limit else "with no limit"
        times(f"auto over the better of no_cache and load, {place}", "≤ 1.05", got["auto"], better)
        if limit == round(even):
            times(f"That better one over auto, {place}", "≥ 1.5", better, got["auto"])


def disk() -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        fio = (
            "fio --name=ceiling --size=1g --rw=randread --bs=1m --direct=1 --ioengine=io_uring "
            "--iodepth=64 --iodepth_batch_submit=16 --iodepth_batch_complete_max=64 --fixedbufs "
            "--time_based --runtime=1 --output-format=json"
        )
        got = medians(
            5,
            lambda: {
                "fio": run(*fio.split(), f"--directory={folder}")["jobs"][0]["read"]["bw_bytes"],
                "verified": micro("ssd/verified_read/layer_kib:128")[0]["bytes_per_second"],
            },
        )
    rates("Verified reads over fio's", "≥ 0.95", got["verified"], got["fio"], "B")
    one = bench("--scenarios gpu_hit,ssd_hit --num-candidates 1 --timed-iters 40")
    floor = max(one["gpu_hit"], HISTORY_MIB * 2**20 / got["fio"] * 1e3)
    times(
        "ssd_hit over the slower of gpu_hit and fio, 1 candidate", "≤ 1.25", one["ssd_hit"], floor
    )


def codecs() -> None:
    for codec, target in (("int8", "≥ 1.85"), ("int4", "≥ 3.5")):
        flags = f"--scenarios ssd_hit --timed-iters 1 --offload-codec {codec}"
        mib = bench_rows(flags)[0]["bytes_loaded"] / 2**20
        row(f"Bytes moved, none over {codec}", target, HISTORY_MIB / mib, f"64 / {mib:.1f} MiB")


def serving() -> None:
    cold, busy, sustained, capped = micro("serving/")
    times("A cold miss and its flush over no_cache", "≤ 1.05", cold["ms"], cold["baseline_ms"])
    times("ssd_hit's p99 under write-backs over quiet", "≤ 1.3", busy["ms"], busy["baseline_ms"])
    what = "Throughput of 4 callers, all tiers over the gpu tier alone"
    times(what, "≥ 0.9", sustained["baseline_ms"], sustained["ms"])
    row("Tokens reused at the history cap", "≥ 0.9", capped["ratio"], "one new event a request")


def main() -> None:
    groups = {group.__name__: group for group in (kernels, tiers, planner, disk, codecs, serving)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups, action="append", help="some groups of rows")
    names = parser.parse_args().only or groups
    print("| Ratio | Target | Measured | From |\n| --- | --- | --- | --- |")
    for name in names:
        groups[name]()


if __name__ == "__main__":
    main()
