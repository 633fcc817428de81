#!/usr/bin/env python3
"""The hit rate of three replicas behind HAProxy, over that of one server with all their tiers.

The traffic is skewed, and the tiers hold a sixth of its users. Run deploy/run.sh once before.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from fleet import DEPLOY, REPLICAS, SMALL_MODEL, Fleet

TIERS_GB = {"gpu": 0.01, "cpu": 0.02, "ssd": 0.04}
DATA = "prompt_tokens=512,output_tokens=32,samples=12000,population=3000,zipf=1"


def hit_rate(program: Path, replicas: int, callers: int, seed: int, bound: int | None) -> float:
    tiers = [f"--{tier}-cache-gb={gb * REPLICAS / replicas}" for tier, gb in TIERS_GB.items()]
    # With a planner that may recompute, the hit rate would also depend on the machine's noise.
    flags = [*tiers, "--restore=load", "--threads=1"]
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        Fleet(Path(folder), program, flags=flags) as fleet,
    ):
        shutil.copytree(SMALL_MODEL, fleet.models / "ranker" / "1")
        fleet.start_replicas(*range(replicas))
        if bound is not None:
            config = fleet.folder / "haproxy.cfg"
            config.write_text(re.sub(r"(?<=balance-factor )\d+", str(bound), config.read_text()))
        if replicas > 1:
            fleet.start_proxy()
        command = fleet.bench_command(fleet.proxy if replicas > 1 else fleet.address(0))
        command += [f"--model-dir={SMALL_MODEL}", f"--data={DATA}", "--warmup-requests=3000"]
        command += [f"--concurrency={callers}", f"--seed={seed}", "--json=report.json"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return float(json.loads((fleet.folder / "report.json").read_text())["workload"]["hit_rate"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=DEPLOY.parent / "build/bin/reckv")
    parser.add_argument("--callers", type=int, nargs="+", default=[2, 8, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bound", type=int, help="in place of the file's hash-balance-factor")
    flags = parser.parse_args()
    program = flags.program.resolve()
    print("Callers  One server  Fleet  Ratio (target 0.95)")
    for callers in flags.callers:
        rounds = [
            [hit_rate(program, replicas, callers, seed, flags.bound) for replicas in (1, REPLICAS)]
            for seed in range(flags.rounds)
        ]
        one, fleet = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(fleet / one for one, fleet in rounds)
        print(f"{callers:7}  {one:10.3f}  {fleet:5.3f}  {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
