"""The short form of examples/grocery, which itself fails if a cached score differs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]


def test_hits_outlive_new_items_but_not_retraining(tmp_path):
    network = 200 + os.getpid() % 50
    command = [sys.executable, ROOT / "examples/grocery/month.py", "--short", "--out", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "deploy")}
    subprocess.run([*command, f"--network=127.0.{network}"], env=environment, check=True)

    fleets = dict(list(pd.read_csv(tmp_path / "calls.csv").groupby("fleet")))
    assert fleets["No cache"].reused.sum() == 0
    assert fleets["Cache and prefetch"].reused.sum() > fleets["Cache"].reused.sum()
    # Days 1 and 4 have retrained models. These histories are within a stride of the cap.
    firsts = fleets["Cache"].drop_duplicates(["day", "user"]).query("tokens > 224")
    returning = firsts[firsts.user.duplicated()].groupby("day").reused.sum()
    assert returning[2] > 0 and returning[3] > 0 and returning[4] == 0

    assert "The Complete Journey, by 84.51°" in (tmp_path / "example.svg").read_text("utf-8")
    for third in range(network, network + 3):
        for host in 1, 10, 11, 12:
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((f"127.0.{third}.{host}", 8000))
