#!/usr/bin/env python3
"""Measures what the offload codecs do to a trained model's scores.

Every history is cached, evicted from the gpu tier and scored again, so all its whole pages have
been through the codec. The golden requests give the error of the logits. With a MovieLens
ratings.csv, the last tenth of each user's ratings also gives the AUC of output 0 for "rating >= 4".
"""

import argparse
import bisect
import csv
import json
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Request = dict[str, Any]
RECKV = Path(__file__).resolve().parents[1] / "build" / "bin" / "reckv"


def score(model: Path, math: str, codec: str, requests: list[Request]) -> list[list[list[float]]]:
    lines = []
    for request in requests:
        lines += [{**request, "candidates": []}, {"op": "evict", "tier": "gpu"}, request]
    flags = ["--offload-codec", codec, "--restore", "load", "--prefix-cache-min-tokens", "0"]
    flags += ["--cpu-math", math]
    flags += ["--config", ""]  # The environment's config file may be a service's.
    output = subprocess.run(
        [RECKV, "score", "--model-dir", model, "--gpu-cache-gb", "0.02", *flags],
        input="".join(json.dumps(line) + "\n" for line in lines),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    answers = [json.loads(line) for line in output.splitlines()[2::3]]
    if any(answer["tokens"]["gpu"] for answer in answers):
        raise SystemExit("a history was served from the gpu tier, past the codec")
    return [answer["logits"] for answer in answers]


def held_out(model: Path, ratings: Path) -> Iterator[tuple[Request, bool]]:
    action_of = json.loads((model / "config.json").read_text())["action_values"].index
    events = defaultdict(list)
    with ratings.open(newline="") as file:
        for row in csv.DictReader(file):
            events[int(row["userId"])].append(row)
    for user, rows in events.items():
        rows.sort(key=lambda row: int(row["timestamp"]))
        items = [int(row["movieId"]) for row in rows]
        actions = [action_of(float(row["rating"])) for row in rows]
        for i in range(len(rows) * 9 // 10, len(rows)):
            history = {"user": user, "items": items[:i], "actions": actions[:i]}
            yield {**history, "candidates": [items[i]]}, float(rows[i]["rating"]) >= 4


def auc(scores: list[float], labels: list[bool]) -> float:
    negatives = sorted(s for s, label in zip(scores, labels, strict=True) if not label)
    return statistics.fmean(
        (bisect.bisect_left(negatives, s) + bisect.bisect_right(negatives, s)) / 2 / len(negatives)
        for s, label in zip(scores, labels, strict=True)
        if label
    )


def flatten(logits: list[list[list[float]]]) -> list[float]:
    return [logit for request in logits for candidate in request for logit in candidate]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model folder with golden.jsonl")
    parser.add_argument("ratings", type=Path, nargs="?", help="the ratings.csv that it learnt from")
    parser.add_argument("--cpu-math", default="auto", help="as for reckv score")
    parser.add_argument(
        "--codecs", default="none,int8,int4,inputs,inputs_int8,inputs_int4", help="a list"
    )
    flags = parser.parse_args()

    lines = (flags.model / "golden.jsonl").read_text().splitlines()
    goldens = [json.loads(line)["request"] for line in lines]
    tests = list(held_out(flags.model, flags.ratings)) if flags.ratings else []
    exact = flatten(score(flags.model, flags.cpu_math, "none", goldens))
    for codec in flags.codecs.split(","):
        lossy = flatten(score(flags.model, flags.cpu_math, codec, goldens))
        errors = [abs(a - b) for a, b in zip(lossy, exact, strict=True)]
        report = f"{codec}: mean error {statistics.fmean(errors):.5f}, largest {max(errors):.5f}"
        if tests:
            logits = score(flags.model, flags.cpu_math, codec, [request for request, _ in tests])
            area = auc([one[0][0] for one in logits], [label for _, label in tests])
            report += f", AUC {area:.5f} over {len(tests)} ratings"
        print(report)


if __name__ == "__main__":
    main()
