"""Looks for users' blocks in Redis and on disk, without asking a server."""

import re
import subprocess
from collections import Counter

from served import PROGRAM, eventually

BLOCKS = 8  # Of one request_of.
OWNERS = """
local owners = {}
for i, key in ipairs(redis.call('KEYS', 'reckv:1:*')) do
  owners[i] = struct.unpack('<i8', redis.call('GETRANGE', key, 32, 39))
end
return owners"""


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=60)


class Store:
    """It has the ACL that the docs give, and keeps its values through a restart."""

    def __init__(self, start, folder):
        self._start, self._socket = start, folder / "redis"
        self.flag = f"--remote-url=unix://reckv:secret@{self._socket}"
        self.start()

    def start(self, without=""):
        allowed = "+ping +info +set +getrange +unlink +scan".replace(without, "").split()
        settings = ["--port", 0, "--unixsocket", self._socket, "--save", "3600 1"]
        acl = ["--user", "reckv", "on", ">secret", "~reckv:*", *allowed]
        self.program = self._start(command=["redis-server", *settings, *acl])
        self.program.await_log("[Rr]eady to accept")

    def ask(self, *words):
        return run("redis-cli", "-s", self._socket, *words).stdout.split()

    def owners(self):
        return Counter(map(int, self.ask("EVAL", OWNERS, 0)))

    def await_owners(self, *users):
        eventually(f"held {users}", lambda: self.owners() == dict.fromkeys(users, BLOCKS))


def on_disk(folder):
    """The slots that hold anyone's bytes, served or not."""
    report = run(PROGRAM, "inspect", folder, "--verify")
    assert report.returncode == 0, report.stderr
    return sum(map(int, re.findall(r"^(?:blocks|stale_slots) +(\d+)", report.stdout, re.M)))
