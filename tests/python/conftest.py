import contextlib
import json
import os
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"  # PyTorch's threads only hinder one another on these sizes.

MODELS = Path(__file__).parent.parent / "data" / "models"
TOLERANCE = {"fp32": 2e-4, "fp16": 0.005, "bf16": 0.03}
GPU_TOLERANCE = {"fp32": 2e-4, "fp16": 0.01, "bf16": 0.1}


def pytest_generate_tests(metafunc):
    if "stream" in metafunc.fixturenames and metafunc.config.getoption("device") == "cuda":
        metafunc.parametrize("stream", ["default", "side"], indirect=True)


@pytest.fixture
def stream(request):
    """On a GPU, runs the test on PyTorch's default stream and again on a side stream."""
    import torch

    side = getattr(request, "param", None) == "side"
    with torch.cuda.stream(torch.cuda.Stream()) if side else contextlib.nullcontext():
        yield


class Fixture:
    """A model folder of tests/data, with requests whose logits are known."""

    def __init__(self, name, device):
        self.folder = MODELS / name
        self.config = json.loads((self.folder / "config.json").read_text())
        self.tolerance = (TOLERANCE if device == "cpu" else GPU_TOLERANCE)[self.config["dtype"]]
        # Only the CPU gives the same bits from every tier and in every batch.
        self.drift = 0 if device == "cpu" else self.tolerance
        lines = (self.folder / "golden.jsonl").read_text().splitlines()
        self.requests = [json.loads(line)["request"] for line in lines]
        self.logits = [json.loads(line)["logits"] for line in lines]
        self.longest = max(self.requests, key=lambda request: len(request["items"]))


@pytest.fixture(params=["context", "items-only"])
def golden(request, device):
    return Fixture(request.param, device)


@pytest.fixture
def context(device):
    return Fixture("context", device)


@pytest.fixture
def small(device):
    """Options for tiers that open quickly."""
    options = {"device": device, "gpu_cache_gb": 0.01, "cpu_cache_gb": 0.01, "restore": "load"}
    return options if device == "cpu" else options | {"max_batch_tokens": 256}


@pytest.fixture
def ssd(tmp_path):
    return {"ssd_cache_gb": 0.02, "ssd_cache_dir": tmp_path / "ssd"}


@pytest.fixture
def damage_ssd(ssd):
    """Inverts every block in the SSD folder, and leaves its header."""

    def damage():
        with open(ssd["ssd_cache_dir"] / "reckv.data", "r+b") as file:
            file.seek(4096)
            blocks = file.read()
            file.seek(4096)
            file.write(blocks.translate(bytes(range(255, -1, -1))))

    return damage
