"""Lets the Python tests run on a GPU."""

import pytest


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
