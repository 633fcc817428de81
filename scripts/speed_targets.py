#!/usr/bin/env python3
"""Measures every speed target of the CPU device and of the modelled GPU, and marks those missed.

Each row compares things that are measured in turn, several times, on this machine, and is judged
before it is rounded. Run scripts/build.sh first, and run this from a folder on the SSD. The group
`disk` needs fio, `runtime` 42 GB free, and `peers` what torch_peer.py needs for `--engines all`.
`server` needs the Python that scripts/test_packages.sh leaves, and `fleet` a run of deploy/run.sh.
"""

import argparse
import json
import math
import os
import re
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


def output(*command: object, **variables: str) -> str:
    environment = os.environ | variables
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def run(*command: object, **variables: str) -> Any:
    return json.loads(output(*command, **variables))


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


def micro(pattern: str) -> Any:
    flags = [f"--benchmark_filter={pattern}", "--benchmark_format=json"]
    return run(PROGRAMS / "reckv_microbench", *flags)["benchmarks"]


def medians(rounds: int, measure: Callable[[], Figures]) -> Figures:
    taken = [measure() for _ in range(rounds)]
    return {name: statistics.median(one[name] for one in taken) for name in taken[0]}


def row(what: str, target: str | None, ratio: float, detail: str) -> None:
    """`target` is "≤ 1.05" or "≥ 1.5", or None for a figure that is only reported."""
    verdict = ""
    if target:
        limit = float(target[2:])
        met = ratio <= limit if target[0] == "≤" else ratio >= limit
        verdict = "" if met else " (missed)"
    print(f"| {what} | {target or ''} | {ratio:.2f}{verdict} | {detail} |", flush=True)


def times(what: str, target: str | None, over_ms: float, under_ms: float) -> None:
    row(what, target, over_ms / under_ms, f"{over_ms:.4g} / {under_ms:.4g} ms")


def over_baseline(what: str, target: str | None, result: Figures) -> None:
    """Prints the row of a microbenchmark that times a baseline of its own."""
    times(what, target, result["ms"], result["baseline_ms"])


def rates(what: str, target: str | None, over: float, under: float, unit: str) -> None:
    row(what, target, over / under, f"{over / 1e9:.3g} / {under / 1e9:.3g} G{unit}/s")


def peers() -> None:
    def race(flags: str, targets: dict[str, tuple[str | None, str]], what: str) -> None:
        """Each scenario has a target in fp32, and one in bf16 if this processor has that."""
        command = (sys.executable, SCRIPTS / "torch_peer.py", "--engines", "all", *flags.split())
        rows = run(*command, "--scenarios", ",".join(targets))["results"]
        for scenario, (target, bf16_target) in targets.items():
            ms = {
                f"{one['engine']} {one['dtype']}": one["p50_ms"]
                for one in rows
                if one["scenario"] == scenario
            }
            ours, ours_fp32 = ms.pop("reckv auto"), ms.pop("reckv fp32")
            fp32 = min((name for name in ms if "fp32" in name), key=ms.__getitem__)
            times(
                f"{scenario}{what}, over the fastest peer in fp32 ({fp32.split()[0]})",
                target,
                ms[fp32],
                ours,
            )
            if bf16 := min((name for name in ms if "bf16" in name), key=ms.__getitem__, default=""):
                times(f"The same, in bf16 ({bf16.split()[0]})", bf16_target, ms[bf16], ours)
            times("The same, over our own `cpu_math: fp32`", None, ours_fp32, ours)

    race(
        "--timed-iters 9",
        {"no_cache": ("≥ 1.8", "≥ 1.6"), "gpu_hit": ("≥ 1.6", "≥ 1.5")},
        "'s speed",
    )
    race(
        "--timed-iters 30 --num-candidates 16",
        {"gpu_hit": (None, "≥ 1.4")},
        "'s speed with 16 candidates",
    )


def kernels() -> None:
    def measure() -> Figures:
        figures = bench("--scenarios no_cache,gpu_hit --timed-iters 3")
        return figures | {"peak": max(one["FLOP"] for one in micro("ceiling/fma"))}

    got = medians(5, measure)
    for name, flop in (("no_cache", NO_CACHE_FLOP), ("gpu_hit", GPU_HIT_FLOP)):
        rate = flop / got[name] * 1e3
        rates(f"{name}'s rate over the fp32 FMA peak", "≥ 1.2", rate, got["peak"], "OP")
    flags = "--device cpu --scenarios no_cache --only-onboard --history-len 1 --json -"
    math = run(PROGRAMS / "flexkv_bench", *flags.split())["cpu_math"]
    what = "gpu_hit with 1 candidate, over reading its weights and pages"
    over_baseline(what, "≤ 1.3", micro(f"one_candidate/.*/{math}")[0])


def tiers() -> None:
    got = bench("--scenarios gpu_hit,cpu_hit,ssd_hit --timed-iters 40")
    times("Time of `cpu_hit` over `gpu_hit`", "≤ 1.05", got["cpu_hit"], got["gpu_hit"])
    times("Time of `ssd_hit` over `gpu_hit`", "≤ 1.08", got["ssd_hit"], got["gpu_hit"])
    limit = HISTORY_MIB / got["gpu_hit"] * 1e3
    got = bench(f"--scenarios gpu_hit,ssd_hit --timed-iters 20 --ssd-read-mb-per-s {limit}")
    what = "The same, when reading takes as long as `gpu_hit`"
    times(what, "≤ 1.25", got["ssd_hit"], got["gpu_hit"])


def limited_reads(flags: str, mib_per_s: int, skip_load: bool) -> Figures:
    """Times no_cache, and an ssd_hit under `auto` and `load`. A limit of 0 is none."""
    flags += f" --scenarios no_cache,ssd_hit --ssd-read-mb-per-s {mib_per_s}"
    got = bench(f"{flags} --restore {'auto' if skip_load else 'load,auto'}")
    return got | {"faster": min(got["no_cache"], got.get("ssd_hit", got["no_cache"]))}


def auto_over_faster(got: Figures, mib_per_s: int) -> None:
    place = f"at {mib_per_s} MiB/s" if mib_per_s else "with no limit"
    what = f"Time of `auto` over the faster of `no_cache` and `load`, {place}"
    times(what, "≤ 1.05", got["auto"], got["faster"])


def planner() -> None:
    even = round(HISTORY_MIB / bench("--scenarios no_cache --timed-iters 3")["no_cache"] * 1e3)
    for limit in (5, even, 400, 0):
        # At 5 MiB/s a load takes 13 s, so it is not the faster of the two.
        got = limited_reads("--timed-iters 5", limit, skip_load=limit == 5)
        auto_over_faster(got, limit)
        if limit == even:
            what = f"Speed-up of `auto` over the faster of the two, at {limit} MiB/s"
            times(what, "≥ 1.5", got["faster"], got["auto"])


def fio(file: Path, flags: str) -> float:
    """Bytes a second, with direct I/O through io_uring."""
    fixed = "--name=ceiling --direct=1 --ioengine=io_uring --fixedbufs --group_reporting"
    command = ["fio", f"--filename={file}", *f"{fixed} {flags} --output-format=json".split()]
    # The buffers of fio are to be huge pages, as ours are.
    job = run(*command, GLIBC_TUNABLES="glibc.malloc.hugetlb=1")["jobs"][0]
    return job["read"]["bw_bytes"] + job["write"]["bw_bytes"]


def reads(file: Path) -> None:
    def fio_read(shape: str) -> float:
        # As much data as ssd/verified_read has.
        return fio(file, f"--size=768m --rw=randread --time_based --runtime=500ms {shape}")

    shapes = [
        f"--bs={size} --iodepth={depth} --numjobs={jobs} --iodepth_batch_submit={depth // 4} "
        f"--iodepth_batch_complete_max={depth}"
        for size, depths in (("128k", (32, 128)), ("1m", (16, 64)), ("4m", (4, 16)))
        for depth in depths
        for jobs in (1, 2)
    ]
    # One trial may be lucky, so the best few are measured again, in turn with the cache.
    finalists = sorted(shapes, key=fio_read)[-3:]

    def measure() -> Figures:
        figures = {shape: fio_read(shape) for shape in finalists}
        grown, at_once = micro("ssd/verified_read/.*layer_kib:128")
        figures |= {"verified": grown["bytes_per_second"], "at_once": at_once["bytes_per_second"]}
        return figures | bench("--scenarios gpu_hit,ssd_hit --num-candidates 1 --timed-iters 10")

    got = medians(5, measure)
    best = max(finalists, key=got.__getitem__)
    what = f"Verified reads over the best fio (`{' '.join(best.split()[:3])}`)"
    rates(what, "≥ 0.92", got["verified"], got[best], "B")
    rates("The same for histories written at once", None, got["at_once"], got[best], "B")
    floor = max(got["gpu_hit"], HISTORY_MIB * 2**20 / got[best] * 1e3)
    times("ssd_hit over the slower of gpu_hit and fio, 1 candidate", "≤ 1.3", got["ssd_hit"], floor)


def writes(file: Path) -> None:
    """Like the cache, fio fills a reserved file a block at a time, and syncs once at the end."""
    passes = {"first": "first writes", "overwrite": "overwrites"}
    depths = (4, 16, 64)
    header_bytes = 4096

    def measure() -> Figures:
        ours = micro("ssd/write_and_flush/layer_kib:128")[0]
        figures = {name: ours[f"{name}_bytes_per_second"] for name in passes}
        block = int(ours["write_bytes"])
        size = block * int(ours["writes"])
        flags = f"--rw=write --offset={header_bytes} --bs={block} --size={size} --end_fsync=1"
        for depth in depths:
            with file.open("xb") as fresh:
                os.posix_fallocate(fresh.fileno(), 0, header_bytes + size)
                os.fsync(fresh.fileno())
            for name in passes:
                figures[f"{name} {depth}"] = fio(file, f"{flags} --iodepth={depth}")
            file.unlink()
        return figures

    got = medians(5, measure)
    for name, words in passes.items():
        best = max(got[f"{name} {depth}"] for depth in depths)
        rates(f"Write-back and Flush over the best fio, {words}", "≥ 0.8", got[name], best, "B")


def disk() -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        reads(Path(folder) / "read")
        writes(Path(folder) / "written")


def runtime() -> None:
    """It reserves the disk space of ten million slots, and mostly leaves that unwritten."""

    def compared(what: str, target: str | None, suite: str) -> None:
        over_baseline(what, target, micro(f"runtime/{suite}")[0])

    def hits(beside: str, got: Figures, name: str) -> None:
        detail = f"maximum {got[name + '_max_ms']:.3g} ms; p99 alone {got['alone_p99_ms']:.3g} ms"
        row(f"A gpu hit's p99 beside {beside}, in ms", "≤ 2", got[name + "_p99_ms"], detail)

    for tier in ("ssd", "host"):
        got = micro(f"runtime/control_cpu/{tier}")[0]
        what = f"The control thread's CPU time for a GiB from the {tier} tier, in ms"
        detail = f"all threads {got['process_ms_per_gib']:.3g} ms"
        row(what, "≤ 20", got["control_ms_per_gib"], detail)
    compared("Speed-up of two workers over one, on an instant disk", "≥ 1.7", "two_workers/none")
    compared("The same for two bare threads, with no cache", None, "two_workers/bare_threads")
    compared("The same for two workers that decode int4", "≥ 1.7", "two_workers/int4")
    compared("A load of 65,536 blocks over one of 8,192", "≤ 10", "many_blocks")
    hits("a load of 65,536 blocks", micro("runtime/hit_beside_load")[0], "load")
    got = micro("runtime/hit_beside_removal")[0]
    for call in ("Forget", "Evict"):
        hits(f"{call} at 10 million slots", got, call.lower())
    compared("ForgetUsers of 1,000 users over Forget of one", None, "forget_users")
    for restore in ("load", "auto"):
        what = f"ssd_hit over no_cache at page_size 4, restore {restore}"
        compared(what, None, f"small_pages/{restore}")
    got = medians(
        3, lambda: {name: micro(f"cache/{name}")[0]["real_time"] for name in ("hash", "begin_hit")}
    )
    what = "Hashing, looking up and leasing 2,048 tokens, in µs"
    row(what, "≤ 10", got["begin_hit"], f"hashing {got['hash']:.3g} µs")


def codecs() -> None:
    targets = {"int8": 1.85, "int4": 3.5, "inputs": 2.2, "inputs_int8": 4.3, "inputs_int4": 8}
    for codec, target in targets.items():
        flags = f"--scenarios ssd_hit --timed-iters 1 --cpu-math int16 --offload-codec {codec}"
        mib = bench_rows(flags)[0]["bytes_loaded"] / 2**20
        what = f"Bytes moved, `none` over `{codec}`"
        row(what, f"≥ {target}", HISTORY_MIB / mib, f"64 / {mib:.1f} MiB")
    flags = "--cpu-math int16 --offload-codec inputs --timed-iters 7"
    for limit in (0, 20, 80, 200):
        # At 20 MiB/s a load takes 1.4 s, so it is not the faster of the two.
        got = limited_reads(flags, limit, skip_load=limit == 20)
        if not limit:
            times("ssd_hit under `inputs`, over no_cache", "≤ 0.5", got["ssd_hit"], got["no_cache"])
        auto_over_faster(got, limit)
    cold = micro("inputs/cold_miss")[0]
    over_baseline("Time of a miss and its flush, over `no_cache`", "≤ 1.05", cold)


def serving() -> None:
    cold, busy, sustained, full_miss, full_hit, capped = micro("serving/")
    over_baseline("Time of a miss and its flush, over `no_cache`", "≤ 1.05", cold)
    over_baseline("p99 of `ssd_hit` during write-backs, over that without", "≤ 1.3", busy)
    what = "Throughput of 4 callers, all tiers over the gpu tier alone"
    times(what, "≥ 0.9", sustained["baseline_ms"], sustained["ms"])
    for name, target, got in (("miss", "≤ 1.05", full_miss), ("hit", "≤ 2", full_hit)):
        what = f"A {name} while others hold the whole gpu tier, over `no_cache`"
        over_baseline(what, target, got)
    row("Tokens reused at `max_history_len`", "≥ 0.9", capped["ratio"], "one new event a request")


def suites(*targets: tuple[str, str | None, str]) -> None:
    """Prints the `ratio` of each microbenchmark that a pattern matches, beside its name."""
    for pattern, target, what in targets:
        for got in micro(pattern):
            row(what, target, got["ratio"], got["name"].partition("/iterations")[0])


def spare_work(device: str) -> None:
    suites(
        (f"{device}/release", "≤ 1.5", "p99 through a release, over an uncached pass"),
        (f"{device}/announced", "≤ 0.25", "p99 of new users, prefetched over unannounced"),
        (f"{device}/prefetch_flood", "≤ 1.3", "p99 of hits, with a flood of prefetches or not"),
    )


def engine() -> None:
    suites(
        ("engine/ssd_pace/load/hidden:1024", "≥ 0.9", "Throughput of SSD hits over gpu hits"),
        ("engine/hits_beside_loads", "≤ 1.3", "p99 of gpu hits, beside slow loads or not"),
        ("engine/batching/hidden:1024", "≥ 1.25", "Throughput of 16 requests at once over one"),
        ("engine/overload", "≥ 0.9", "Answers in time at twice the capacity, over it"),
        ("keys/hit", "≤ 1.05", "A hit over the same without its rows' digests"),
    )
    spare_work("engine")
    data = "population=200,zipf=0.9,samples=3000,prompt_tokens=3000,output_tokens=64"
    flags = f"--data {data} --slo-ms 50 --warmup-requests 2500 --device cpu --restore auto --json -"
    flags += " --gpu-cache-gb 0.012 --cpu-cache-gb 0.016 --ssd-cache-gb 0.5"
    model = SCRIPTS.parent / "tests/data/models/items-only"
    slo = run(PROGRAMS / "flexkv_bench", "--model-dir", model, *flags.split())["workload"]["slo"]
    cached, uncached = (slo[side]["requests_per_s"] for side in ("cache", "no_cache"))
    detail = f"{cached:.0f} / {uncached:.0f} a second"
    # The speed-up is null if no uncached rate met the limit, and NaN then counts as a miss.
    speedup = math.nan if slo["speedup"] is None else slo["speedup"]
    row("The rate within a p99 of 50 ms, over that with no cache", "≥ 4", speedup, detail)


def paced() -> None:
    """Every figure of this group is modelled."""
    suites(
        ("paced/lone_hit", "≤ 1", "A lone hit over an uncached request"),
        ("paced/hits_beside_host_hits", "≤ 1.3", "p99 of gpu hits, beside host hits or not"),
        ("paced/busy_share", "≥ 0.95", "The busy share of a saturated device"),
        ("paced/host_hits", "≥ 0.9", "Throughput of host hits, over the slower of bus and device"),
        ("paced/eight_buses", None, "The rate of loads over that of eight buses"),
        ("paced/queue_depth", "≤ 1.15", "CPU time a request with 4,000 queued, over that with 64"),
        ("paced/engine_overhead/clients:1/", "≤ 1.3", "CPU time of a lone hit over a direct call"),
        ("paced/keys", "≤ 1.05", "A hit over the same without its rows' digests"),
    )
    spare_work("paced")
    eight, copies = "paced/eight_gpus/simulated", "paced/descriptors"
    got = micro(eight)[0]
    row("Throughput of 8 GPUs over one", "≥ 7.2", got["ratio"], eight)
    row("Hits that leave their GPU at 80% load, in %", "≤ 2", 100 * got["moved_share"], eight)
    got = micro(copies)[0]
    for way in ("upload", "download"):
        row(f"Copies to {way} a history of 64 blocks", "≤ 64", got[way], copies)


def printed(script: str, pattern: str) -> list[float]:
    """Runs another script of the tree, and gives the number in each match of `pattern`."""
    text = output(sys.executable, SCRIPTS.parent / script)
    if not (found := re.findall(pattern, text, re.MULTILINE)):
        raise SystemExit(f"{script} printed no line like {pattern}; update this pattern")
    return list(map(float, found))


def server() -> None:
    script = "scripts/server_latency.py"
    [added] = printed(script, r"^HTTP: .* adds (\S+)")
    row("What HTTP adds to a hit, in ms", "≤ 0.3", added, script)
    script = "scripts/server_release.py"
    [p99] = printed(script, r"^through the release: .* p99 ([\d.]+)")
    row("p99 through a release over HTTP, over an uncached pass", "≤ 1.5", p99, script)


def fleet() -> None:
    script = "deploy/hit_rate.py"
    least = min(printed(script, r"^ +\d.* ([\d.]+)$"))
    row("The hit rate of three replicas over one server's, at worst", "≥ 0.95", least, script)


def main() -> None:
    of_cache = (peers, kernels, tiers, planner, disk, runtime, codecs, serving)
    groups = {group.__name__: group for group in (*of_cache, engine, paced, server, fleet)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups, action="append", help="some groups of rows")
    names = parser.parse_args().only or groups
    print("| Ratio | Target | Measured | From |\n| --- | --- | --- | --- |")
    for name in names:
        groups[name]()


if __name__ == "__main__":
    main()
