#!/usr/bin/env python3
"""Prints a log's real hit rates beside those that flexkv_bench --simulate gives.

The real ones are of three replicas behind HAProxy, and of a replay. Run deploy/run.sh once before.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from fleet import DEPLOY, LOOPBACK, NETWORKS, REPLICAS, SMALL_MODEL, Fleet

# With a planner that may recompute, the hit rate would also depend on the machine's noise.
CACHE = "--gpu-cache-gb=0.004 --cpu-cache-gb=0.008 --ssd-cache-gb=0.02 --restore=load --threads=1"
SIMULATE = "--simulate --costs=tflops=0.05,fixed_ms=0.1"
FLEET_CASES = ("--concurrency=1", "--concurrency=4", "--concurrency=64", "--rate=600")
REPLAY_CASE = "--release-hours=168 --calls-per-visit=3 --prefetch-lead-ms=2 --max-requests=12000"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--program", type=Path, default=DEPLOY.parent / "build/bin/reckv")
    parser.add_argument("--network", choices=NETWORKS, default=LOOPBACK, metavar="127.0.N")
    flags = parser.parse_args()
    command = [flags.program.with_name("flexkv_bench"), "--json=-", f"--trace={flags.log}"]
    command += [f"--model-dir={SMALL_MODEL}", "--fold-ids", "--num-candidates=8", "--device=cpu"]

    def hit_rate(words: str) -> str:
        run = subprocess.run([*command, *words.split()], capture_output=True, text=True)
        if run.returncode != 0:
            raise SystemExit(run.stderr.strip())
        return f"{json.loads(run.stdout)['workload']['hit_rate']:.1%}"

    print(" Real  Simulated")
    simulated = hit_rate(f"{SIMULATE} {CACHE} --replicas={REPLICAS} --release-hours=0")
    for case in FLEET_CASES:
        with (
            tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
            Fleet(Path(folder), flags.program.resolve(), flags.network, CACHE.split()) as fleet,
        ):
            shutil.copytree(SMALL_MODEL, fleet.models / "ranker" / "1")
            fleet.start_replicas(*range(REPLICAS))
            fleet.start_proxy()
            real = hit_rate(f"{fleet.bench_command(fleet.proxy)[1]} {case}")
        print(f"{real:>5}  {simulated:>9}  the fleet, with {case}", flush=True)
    real = hit_rate(f"{CACHE} {REPLAY_CASE} --concurrency=4")
    simulated = hit_rate(f"{SIMULATE} {CACHE} {REPLAY_CASE}")
    print(f"{real:>5}  {simulated:>9}  a replay, with {REPLAY_CASE}")


if __name__ == "__main__":
    main()
