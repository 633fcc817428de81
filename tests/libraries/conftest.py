"""These tests need RecTools and torch-rechub; scripts/test_libraries.sh installs them."""

import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where RecKV runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: is among the tests that --device=cuda runs")


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") == "cuda":
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


@pytest.fixture(scope="session")
def device(request):
    """Where RecKV runs and the tensors are. Without a usable GPU, "cuda" fails each test."""
    return request.config.getoption("device")


@pytest.fixture
def small(device):
    """Options for tiers that open quickly, and that keep short histories."""
    return {
        "device": device,
        "gpu_cache_gb": 0.01,
        "cpu_cache_gb": 0.01,
        "page_size": 4,
        "prefix_cache_min_tokens": 0,
        "restore": "load",
        "max_batch_tokens": None if device == "cpu" else 256,
    }
