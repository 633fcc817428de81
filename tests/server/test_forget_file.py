"""--forget-file, with real replicas and a real Redis server."""

import os
import signal
import time

import pytest

from served import HOST, ITEMS_ONLY, PROGRAM, eventually, publish, request_of
from stores import BLOCKS, Store, on_disk, run


@pytest.fixture
def store(start, tmp_path):
    return Store(start, tmp_path)


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "forget.txt").touch()
    return tmp_path / "forget.txt"


@pytest.fixture
def replica(start, listed):
    return lambda *flags: start(*ITEMS_ONLY, f"--forget-file={listed}", *flags)


def ssd(*folders):
    return ["--ssd-cache-gb=0.01", "--ssd-cache-dir=" + ";".join(map(str, folders))]


def hits(server, *users):
    """Serves the users, and gives those of them who had blocks."""
    client = server.client("http")
    answers = {user: client.call("rank", request_of(user)) for user in users}
    return [user for user, answer in answers.items() if answer["tokens"]["computed"] < 256]


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def await_gauges(*servers, listed, pending=0, errors=0):
    def gauges(server):
        names = "listed_users", "pending_users", "file_errors"
        return [server.metric(f"serve_forget_{name}") for name in names]

    wanted = [listed, pending, errors]
    eventually(f"showed {wanted}", lambda: all(gauges(server) == wanted for server in servers))


def kill(server):
    server.process.kill()
    server.stop = lambda: server.process.wait(60) + signal.SIGKILL
    assert server.stop() == 0


def test_a_user_leaves_every_replica_and_the_store_once(replica, store, listed, tmp_path):
    up, down = (replica(*ssd(tmp_path / name), store.flag) for name in ("up", "down"))
    assert hits(up, 1, 2) == []
    store.await_owners(1, 2)
    assert hits(down, 1, 2) == [1, 2]
    assert down.stop() == 0
    eventually("wrote both", lambda: on_disk(tmp_path / "up") == 2 * BLOCKS)

    append(listed, "1\n")
    await_gauges(up, listed=1)
    assert store.owners() == {2: BLOCKS}
    assert (on_disk(tmp_path / "up"), on_disk(tmp_path / "down")) == (BLOCKS, 2 * BLOCKS)

    # The user returns. Neither the replica that was down nor a new one takes that from the store.
    assert hits(up, 1, 2) == [2]
    store.await_owners(1, 2)
    down = replica(*ssd(tmp_path / "down"), store.flag)
    assert on_disk(tmp_path / "down") == BLOCKS
    fresh = replica(store.flag)
    append(listed, "3\n")
    await_gauges(up, down, fresh, listed=2)
    assert store.owners() == {1: BLOCKS, 2: BLOCKS}
    eventually("wrote both", lambda: on_disk(tmp_path / "up") == 2 * BLOCKS)
    kill(up)
    up = replica(*ssd(tmp_path / "up"), store.flag)
    assert up.client("http").call("rank", request_of(1))["tokens"]["ssd"] == 256

    append(listed, "1\n")
    await_gauges(up, down, fresh, listed=3)
    assert (store.owners(), on_disk(tmp_path / "up")) == ({2: BLOCKS}, BLOCKS)


def test_the_file_may_change_in_any_way(replica, listed):
    def replace(text):
        listed.with_name("new").write_text(text)
        listed.with_name("new").rename(listed)

    server = replica()
    hits(server, 12, 123, 4, 5)
    append(listed, "12")
    await_gauges(server, listed=1)
    assert hits(server, 12, 123) == [123]
    append(listed, "3\nann@example.com\n1.23457E+11\n4\n")
    await_gauges(server, listed=2, errors=2)
    assert hits(server, 12, 123, 4, 5) == [12, 5]
    assert "line 2 of" in server.log() and "1.23457E+11" in server.log()
    assert "example.com" not in server.log()

    listed.unlink()
    await_gauges(server, listed=2, errors=3)
    replace("123\n5\n4\n")
    await_gauges(server, listed=3)
    assert hits(server, 123, 4, 5) == [123, 4]
    # Nothing says whether the rest was trimmed away, or the user was listed anew.
    replace("4\n")
    await_gauges(server, listed=1)
    assert hits(server, 123, 4, 5) == [123, 5]


def test_a_file_that_cannot_be_a_list_is_refused(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 257 << 20)
    for name, why in {"typo": "create it empty", "fifo": "regular", "huge": "256 MiB"}.items():
        ports = ["--http-port=0", "--grpc-port=0"]
        result = run(PROGRAM, "serve", *ITEMS_ONLY, *ports, "--forget-file", tmp_path / name)
        assert result.returncode == 2 and why in result.stderr and name in result.stderr


def test_a_store_that_fails_is_retried_and_serves_no_listed_user(replica, store, listed, tmp_path):
    writer = replica(store.flag)
    hits(writer, 1, 2, 3)
    assert writer.stop() == 0
    assert store.program.stop() == 0
    append(listed, "1\n2\n")
    server = replica(*ssd(tmp_path / "ssd"), store.flag)
    await_gauges(server, listed=2, pending=2)
    assert "not yet erased in the remote store" in server.log()
    assert hits(server, 1) == []

    # The store comes back with the old blocks, and can be read but not swept.
    store.start(without="+scan")
    eventually("reconnected", lambda: server.metric("remote_servers_down") == 0)
    assert hits(server, 2, 3) == [3]
    assert store.owners()[2] == BLOCKS and store.ask("KEYS", "reckv:forget:*") == []
    store.ask("ACL", "SETUSER", "reckv", "+scan")
    await_gauges(server, listed=2)
    assert store.owners() == {3: BLOCKS}
    assert hits(server, 1, 2) == [1, 2]


def test_a_replica_that_dies_before_it_sees_a_line_leaves_nothing_in_the_store(
    replica, start, store, listed
):
    unreadable = listed.with_name("unreadable.txt")
    unreadable.touch()
    blind = start(*ITEMS_ONLY, store.flag, f"--forget-file={unreadable}")
    current = replica(store.flag)
    hits(current, 1)
    store.await_owners(1)
    key = store.ask("KEYS", "*")[0]
    store.ask("COPY", key, "spare")
    unreadable.unlink()
    blind.await_log("no blocks are written")

    # A write lands after the first sweep, as one may for a second after the line.
    listed_at = time.monotonic()
    append(listed, "1\n")
    store.await_owners()
    store.ask("RENAME", "spare", key)
    in_time = time.monotonic() < listed_at + 1
    await_gauges(current, listed=1)
    assert time.monotonic() > listed_at + 1
    assert store.owners() == {} or not in_time
    store.ask("DEL", key)

    hits(blind, 1)
    eventually("skipped the writes", lambda: blind.metric("skipped_write_backs_total") >= BLOCKS)
    kill(blind)
    assert store.owners() == {}

    listed.write_text("")
    eventually("removed the mark", lambda: store.ask("DBSIZE") == ["0"])


@pytest.mark.parametrize("flags", [["--forget-file=stale.txt"], []], ids=["lags", "has no list"])
def test_a_replica_that_missed_a_line_leaves_nothing_in_the_store(
    replica, start, store, listed, flags
):
    listed.with_name("stale.txt").touch()
    lagging = start(*ITEMS_ONLY, store.flag, *flags)
    append(listed, "1\n")
    current = replica(store.flag)
    await_gauges(current, listed=1)
    hits(lagging, 1, 2)
    store.await_owners(1, 2)
    assert lagging.stop() == 0
    store.await_owners(2)


@pytest.mark.parametrize("doubt", ["ran without the flag", "damaged mark"])
def test_a_folder_in_doubt_has_the_whole_list_applied(replica, start, listed, tmp_path, doubt):
    folder = tmp_path / "ssd"
    append(listed, "1\n")
    server = replica(*ssd(folder))
    hits(server, 1, 2)
    assert server.stop() == 0
    if doubt == "damaged mark":
        (folder / "reckv.forget").write_text("v1 1 0\nsettled\n")
    else:
        assert start(*ITEMS_ONLY, *ssd(folder)).stop() == 0
    assert on_disk(folder) == 2 * BLOCKS
    assert replica(*ssd(folder), "--no-cache").stop() == 0
    assert on_disk(folder) == BLOCKS
    assert run(PROGRAM, "clear", folder).returncode == 0 and os.listdir(folder) == []


def test_a_user_listed_anew_during_an_outage_is_swept_after_a_restart(
    replica, store, listed, tmp_path
):
    append(listed, "1\n")
    server = replica(*ssd(tmp_path / "ssd"), store.flag)
    hits(server, 1)
    store.await_owners(1)
    assert store.program.stop() == 0
    listed.write_text("2\n")
    await_gauges(server, listed=1, pending=1)
    marks = tmp_path / "ssd" / "reckv.forget"
    eventually("took the mark back", lambda: "\nv1 0 " in marks.read_text())
    kill(server)
    listed.write_text("1\n")
    store.start()
    assert store.owners() == {1: BLOCKS}
    replica(*ssd(tmp_path / "ssd"), store.flag)
    assert store.owners() == {}


def test_a_folder_out_of_reach_stays_pending_through_new_shapes(start, ranker, listed, tmp_path):
    flags = ["--model-repository", ranker.parent, "--model-name=ranker", "--forget-file", listed]
    folder = tmp_path / "ssd"
    idle = folder / "shape-idle"
    server = start(*flags, *ssd(folder))
    hits(server, 1, 2)
    eventually("wrote both", lambda: on_disk(folder) == 2 * BLOCKS)
    idle.mkdir()
    (idle / "reckv.data").write_bytes(b"x" * 8192)
    append(listed, "1\n")
    server.await_log("not yet erased on disk")
    await_gauges(server, listed=1, pending=1)
    assert "v1 0 " in (folder / "reckv.forget").read_text()
    assert hits(server, 1, 2) == [2]
    failures = server.metric("failed_erasures_total")
    eventually("retried", lambda: server.metric("failed_erasures_total") > failures)
    assert hits(server, 1) == [1]

    # Dividing the caches empties the subfolder that no model can use.
    publish(ranker.with_name("second") / "1", model="context")
    server.await_log("serving version 1 of second")
    await_gauges(server, listed=1)
    assert hits(server, 1) == []
    assert server.stop() == 0
    assert hits(start(*flags, *ssd(folder)), 1, 2) == [1, 2]


def test_a_replica_that_waits_for_a_model_erases_too(replica, start, listed, tmp_path):
    server = replica(*ssd(tmp_path / "ssd"))
    hits(server, 1, 2)
    assert server.stop() == 0
    (tmp_path / "none").mkdir()
    flags = ["--model-repository", tmp_path / "none", "--wait-for-model", "--forget-file", listed]
    ports = ["--http-port=0", "--grpc-port=0"]
    waiting = start(command=[PROGRAM, "serve", *flags, *ports, *ssd(tmp_path / "ssd")])
    port = waiting.await_log(r"waiting for a model, with HTTP on port (\d+)")[1]
    refused = run(PROGRAM, "forget", f"--server={HOST}:{port}", 1)
    assert refused.returncode == 1 and "loading" in refused.stdout
    append(listed, "2\n")
    waiting.await_log("erased 1 users")
    assert on_disk(tmp_path / "ssd") == BLOCKS
