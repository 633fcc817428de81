"""reckv forget."""

import itertools
import json
import re
import subprocess
import threading

import pytest

from front import certificate, free_port, front, url_of
from served import HOST, ITEMS_ONLY, PROGRAM, Server, request_of

BLOCKS = 256 // 32  # Of one user's request.


def forget(servers, *words, status=0, before=()):
    """Gives the addresses' lines, the summary and stderr."""
    command = [str(word) for word in (*before, PROGRAM, "forget", "--server", servers, *words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    *lines, summary = done.stdout.splitlines() or [""]
    return lines, summary, done.stderr


def cached_tokens(server, user):
    """The call also caches the user."""
    return server.client("http").call("rank", request_of(user))["tokens"]["gpu"]


def answer_of(**line):
    return 200, json.dumps({"outputs": [{"name": "answer", "data": [json.dumps(line)]}]}).encode()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    servers = [Server(folder / name, *ITEMS_ONLY) for name in "ab"]
    yield servers
    assert [server.stop() for server in servers] == [0, 0]


def test_erases_on_each_replica_once(pair):
    users = [-7, 69_999, 2**64 - 2]
    for server, user in itertools.product(pair, [*users, 70_000]):
        cached_tokens(server, user)
    urls = [*map(url_of, pair), url_of(pair[0]) + "/", f"localhost:{pair[0].ports['http']}"]
    lines, summary, _ = forget(",".join(urls), *users, *range(70_000))
    for line, server in zip([line for line in lines if "unused" not in line], pair, strict=True):
        pattern = rf'{url_of(server)}: replica ".+/{server.process.pid}" erased {3 * BLOCKS} blocks'
        assert re.fullmatch(pattern, line)
        assert [cached_tokens(server, user) for user in [*users, 70_000]] == [0, 0, 0, 256]
    assert "70002 users on 2 replicas" in summary and "--forget-file" in summary


def test_a_replica_that_is_down_or_hangs_fails_it_but_not_the_others(pair):
    cached_tokens(pair[0], 1)
    over = threading.Event()
    with front(lambda _: over.wait(60) and None) as port:
        urls = f"localhost:{free_port()},{HOST}:{port},{url_of(pair[0])}"
        lines, _, error = forget(urls, "--timeout-s=1", 1, status=1)
        over.set()
    assert all("FAILED: no connection" in line for line in lines[:-2]) and len(lines) > 2
    assert "FAILED: timed out" in lines[-2] and f"erased {BLOCKS} blocks" in lines[-1]
    assert "incomplete" in error


def test_a_balancer_does_not_pass_for_a_replica(pair):
    turns = itertools.count()
    for choose in (lambda call: int(call.headers["X-User-Id"]), lambda _: next(turns)):
        with front(lambda call, choose=choose: call.forward(pair[choose(call) % 2])) as port:
            [line], _, _ = forget(f"{HOST}:{port}", 1, status=1)
        assert "balancer" in line and "own address" in line


@pytest.mark.parametrize(
    "answer",
    [(200, b"ok"), (200, b"{}"), answer_of(ok=True), answer_of(error="no"), (403, b""), None],
)
def test_anything_but_a_real_answer_fails(answer):
    with front(lambda _: answer) as port:
        assert "FAILED" in forget(f"{HOST}:{port}", 1, status=1)[0][0]


def test_a_server_without_a_name_is_erased():
    def answer(call):
        return (400, b"") if b"[]" in call.body else answer_of(ok=True, erased_blocks=3)

    with front(answer) as port:
        assert "erased 3 blocks; it gives no name" in forget(f"{HOST}:{port}", 1)[0][0]


def test_keeps_the_name_for_tls_and_host(pair, tmp_path):
    files = certificate(tmp_path)
    hosts = set()

    def note(call):
        hosts.add(call.headers["Host"])
        return call.forward(pair[0], "/a")

    with front(note, tls=files) as port:
        forget(f"https://localhost:{port}/a", "--ca-file", files[0], 1)
        forget(f"https://localhost:{port}/a", 1, status=1)
    assert hosts == {f"localhost:{port}"}


def test_calls_every_address_of_a_name(pair, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1 localhost fleet\n::1 localhost\n127.0.0.2 fleet\n")
    own_hosts = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    if subprocess.run([*own_hosts, "true"], check=False).returncode != 0:
        pytest.skip("a process cannot have its own /etc/hosts here")
    port = pair[0].ports["http"]

    def run(servers, status=0):
        return forget(servers, 1, status=status, before=own_hosts)

    with front(lambda call: call.forward(pair[1]), "127.0.0.2", port):
        assert "on 2 replicas" in run(f"fleet:{port}")[1]
    assert f"at 127.0.0.2:{port}: FAILED" in run(f"fleet:{port}", status=1)[0][1]
    assert f"at [::1]:{port}: unused" in run(f"localhost:{port}")[0][1]
    run(f"localhost:{port},[::1]:{port}", status=1)
    run(f"localhost:{free_port()}", status=1)


@pytest.mark.parametrize("bad", [["1", "x"], ["1.0"], ["1,2"], [""], [2**64], [-(2**63) - 1], []])
def test_bad_ids_are_refused_before_any_call(bad):
    calls = []
    with front(calls.append) as port:
        lines, _, error = forget(f"{HOST}:{port}", *bad, status=2)
    assert (calls, lines, error.count("\n")) == ([], [], 1)
