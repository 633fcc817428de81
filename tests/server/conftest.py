import itertools
import os

import pytest

from served import ITEMS_ONLY, Program, Server, publish, request_of

os.environ["no_proxy"] = "*"


@pytest.fixture
def start(tmp_path):
    """Starts a server with those flags, or else any `command`. A server must exit with 0."""
    programs = []
    numbers = itertools.count()

    def run(*flags, command=None):
        log = tmp_path / f"log{next(numbers)}"
        programs.append(Program(log, command) if command else Server(log, *flags))
        return programs[-1]

    yield run
    try:
        for program in reversed(programs):
            assert program.stop() == 0, program.log()
    finally:
        for program in programs:
            program.process.kill()


@pytest.fixture
def with_slow_users(start, tmp_path):
    """A server that takes so many seconds to read each of users 0 to 3 from its SSD."""

    def run(seconds, *flags):
        ssd = [*ITEMS_ONLY, "--ssd-cache-gb=0.01", f"--ssd-cache-dir={tmp_path}/ssd"]
        first = start(*ssd)
        first.client("http").call("rank", *map(request_of, range(4)))
        assert first.stop() == 0  # Which flushes.
        return start(*ssd, f"--ssd-read-mb-per-s={0.15 / seconds}", *flags)

    return run


@pytest.fixture
def ranker(tmp_path):
    """A model's folder in a repository, with version 1."""
    folder = tmp_path / "models" / "ranker"
    publish(folder / "1", 1)
    return folder


@pytest.fixture
def flags(ranker, tmp_path):
    return [
        "--model-repository",
        ranker.parent,
        "--ssd-cache-gb=0.01",
        f"--ssd-cache-dir={tmp_path}/ssd",
    ]


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param
