"""These tests need RecTools and torch-rechub; scripts/test_libraries.sh installs them."""

import os

import pytest

os.environ["OMP_NUM_THREADS"] = "1"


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
