#!/usr/bin/env python3
"""Starts three replicas behind HAProxy, with Prometheus, on loopback, and sends them traffic.

Further flags go to flexkv_bench. By default it sends 30 s of synthetic traffic.
"""

import argparse
import contextlib
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

DEPLOY = Path(__file__).resolve().parent
LOOPBACK = "127.0.0"  # As the config files have it.
SMALL_MODEL = DEPLOY.parent / "tests/data/models/items-only"
NETWORKS = [f"127.0.{third}" for third in range(256)]
REPLICAS = 3
HTTP_PORT, PROMETHEUS_PORT = 8000, 9099
BAD_USAGE = 2  # The exit status of flexkv_bench for a bad flag or file.
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
PROXY_LOADED = "Loading success"
DATA = "prompt_tokens=512,output_tokens=32,samples=3000,population=300"


class FleetError(Exception):
    pass


def why_in(log: str) -> str:
    if taken := re.search(r"^.*address already in use.*$", log, re.IGNORECASE | re.MULTILINE):
        address = re.search(r"127[.\d]+(:| port )\d+", taken[0])
        return f"{address[0] if address else 'its port'} is taken; give another --network 127.0.N"
    return log.strip()


class Fleet:
    """Processes whose files are in `folder`, and whose addresses start with `network`."""

    def __init__(
        self, folder: Path, program: Path, network: str = LOOPBACK, flags: Sequence[str] = ()
    ) -> None:
        self.folder, self.program, self.network, self.flags = folder, program, network, flags
        self.proxy = f"{network}.1"
        self.models = folder / "models"
        self.forget_file = self.models / ".forget"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.models.mkdir(parents=True, exist_ok=True)
        self.forget_file.touch()
        for name in "reckv.yaml", "haproxy.cfg", "prometheus.yml", "alerts.yml":
            (folder / name).write_text((DEPLOY / name).read_text().replace(LOOPBACK, network))

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        # No cache is worth a flush now. HAProxy's master must live to end its workers.
        for name, process in self.processes.items():
            process.send_signal(signal.SIGTERM if name == "haproxy" else signal.SIGKILL)
        for process in self.processes.values():
            process.wait()

    def address(self, replica: int) -> str:
        return f"{self.network}.{10 + replica}"

    def log(self, name: str) -> str:
        return (self.folder / name / "log").read_text(errors="replace")

    def start(self, name: str, *command: object) -> None:
        (self.folder / name).mkdir(exist_ok=True)
        # The kernel then ends the process when this thread ends, even by SIGKILL.
        words = ["setpriv", "--pdeathsig=TERM", *map(str, command)]
        with (self.folder / name / "log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                words, cwd=self.folder / name, stdout=log, stderr=log
            )

    def await_log(self, name: str, words: str, times: int = 1) -> None:
        deadline = time.monotonic() + 300
        while self.log(name).count(words) < times:
            if self.processes[name].poll() is not None or time.monotonic() > deadline:
                raise FleetError(f"{name} did not start: {why_in(self.log(name))}")
            time.sleep(0.05)

    def start_replicas(self, *replicas: int) -> None:
        serve = [self.program, "serve", "--config=../reckv.yaml", *self.flags]
        for replica in replicas:
            self.start(f"replica-{replica}", *serve, "--host", self.address(replica))
        for replica in replicas:
            self.await_log(f"replica-{replica}", "serving on")

    def start_proxy(self) -> None:
        # Debian keeps it out of an ordinary user's PATH. With -W, SIGUSR2 reloads the file.
        haproxy = shutil.which("haproxy") or "/usr/sbin/haproxy"
        self.start("haproxy", haproxy, "-W", "-db", "-f", "../haproxy.cfg")
        self.await_log("haproxy", PROXY_LOADED)

    def add_replica(self, replica: int) -> None:
        """Starts the one after the last, gives it a line in each backend, and reloads the proxy."""
        self.start_replicas(replica)
        config = self.folder / "haproxy.cfg"
        last = rf'^ *server replica-{replica - 1} ".*:(\d+)"(.*)$'
        added = rf'\g<0>\n    server replica-{replica} "{self.address(replica)}:\1"\2'
        config.write_text(re.sub(last, added, config.read_text(), flags=re.MULTILINE))
        loads = self.log("haproxy").count(PROXY_LOADED)
        self.processes["haproxy"].send_signal(signal.SIGUSR2)
        self.await_log("haproxy", PROXY_LOADED, loads + 1)

    def start_prometheus(self, *flags: str) -> None:
        files = ["--config.file=../prometheus.yml", "--storage.tsdb.path=data"]
        listen = f"--web.listen-address={self.proxy}:{PROMETHEUS_PORT}"
        self.start("prometheus", "prometheus", *files, listen, *flags)
        self.await_log("prometheus", "Server is ready")

    def bench_command(self, host: str) -> list[str]:
        return [str(self.program.with_name("flexkv_bench")), f"--url=http://{host}:{HTTP_PORT}"]


@contextlib.contextmanager
def temporary_fleet(program: Path, network: str, flags: Sequence[str] = ()) -> Iterator[Fleet]:
    """For a program that ends with its fleet. Any of STOP_SIGNALS raises KeyboardInterrupt."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    # /tmp may be in memory, which is no place for an SSD tier.
    with (
        tempfile.TemporaryDirectory(prefix="reckv-fleet-", dir="/var/tmp") as folder,
        Fleet(Path(folder), program.resolve(), network, flags) as fleet,
    ):
        try:
            yield fleet
        finally:
            # A second Ctrl-C must not cut the cleaning up short. Unlike a mask, this also covers
            # the threads that libraries have started.
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)


def run(fleet: Fleet, model: Path, traffic: list[str], keep: bool) -> int:
    (fleet.models / "ranker").mkdir()
    (fleet.models / "ranker" / "1").symlink_to(model.resolve())
    fleet.start_replicas(*range(REPLICAS))
    fleet.start_proxy()
    fleet.start_prometheus()
    replicas = ",".join(f"{fleet.address(replica)}:{HTTP_PORT}" for replica in range(REPLICAS))
    print(
        f"Proxy        http://{fleet.proxy}:{HTTP_PORT}, and gRPC on port {HTTP_PORT + 1}",
        f"Replicas     {replicas}",
        f"Prometheus   http://{fleet.proxy}:{PROMETHEUS_PORT}",
        f"Models       {fleet.models}",
        f"Forget file  {fleet.forget_file}",
        f"Logs         {fleet.folder}/*/log\n",
        sep="\n",
        flush=True,
    )
    status = subprocess.call([*fleet.bench_command(fleet.proxy), f"--model-dir={model}", *traffic])
    if keep and status != BAD_USAGE:
        print("\nThe fleet runs until Ctrl-C, which also removes its files.", flush=True)
        signal.pause()
    return status


def main() -> int:
    parser = argparse.ArgumentParser("deploy/run.sh", description=__doc__, allow_abbrev=False)
    parser.add_argument("--keep", action="store_true", help="go on running until Ctrl-C")
    parser.add_argument(
        "--model-dir",
        type=Path,
        default=SMALL_MODEL,
        help="the model to serve [a small one with random weights]",
    )
    parser.add_argument(
        "--network",
        choices=NETWORKS,
        default=LOOPBACK,
        metavar="127.0.N",
        help=f"how the addresses start, in case ports are taken [{LOOPBACK}]",
    )
    parser.add_argument(
        "--program", type=Path, default=DEPLOY.parent / "build/bin/reckv", help="which reckv to run"
    )
    flags, traffic = parser.parse_known_args()
    if not (flags.model_dir / "config.json").is_file():
        sys.exit(f"fleet: --model-dir {flags.model_dir} has no config.json; name a model's folder")
    given = {word.partition("=")[0] for word in traffic}
    if not given & {"--data", "--trace"}:
        traffic.append(f"--data={DATA}")
    if not given & {"--rate", "--concurrency", "--slo-ms"}:
        traffic.append("--rate=100")
    try:
        with temporary_fleet(flags.program, flags.network) as fleet:
            return run(fleet, flags.model_dir, traffic, flags.keep)
    except KeyboardInterrupt:
        return 0 if flags.keep else 130
    except (FleetError, OSError) as error:
        sys.exit(f"fleet: {error}")


if __name__ == "__main__":
    sys.exit(main())
