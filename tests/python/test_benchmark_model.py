"""The PyTorch model that scripts/torch_peer.py times must compute what RecKV computes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import reckv

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize("events", [0, 1, 45])
def test_the_peers_model_gives_reckvs_logits(events, tmp_path, monkeypatch, small):
    monkeypatch.syspath_prepend(SCRIPTS)
    from torch_model import DEFAULT_CONFIG, Batch, Model, default_weights, save_model

    torch.manual_seed(1)
    sizes = {"hidden_size": 48, "num_layers": 3, "num_heads": 2, "head_dim": 16, "max_seq_len": 90}
    config = DEFAULT_CONFIG | sizes | {"dtype": "fp32"}
    weights = {name: tensor.float() for name, tensor in default_weights(config).items()}
    save_model(tmp_path, config, weights)
    batch = Batch(*(torch.randint(100, (2, count)) for count in (events, events, 5)))
    requests = [{name: ids[user] for name, ids in vars(batch).items()} for user in range(2)]
    answers = reckv.Model(tmp_path, **small).forward_nokvcache(requests)

    peer = Model(config, weights, query_block=32)
    uncached, cache = peer.forward(batch)
    for logits in uncached, peer.forward(batch, cache)[0]:
        np.testing.assert_allclose(logits, [answer.logits for answer in answers], atol=2e-4)


def test_pytorch_is_timed_without_the_reckv_package():
    program = "import sys; sys.modules['reckv'] = None; import torch_peer; torch_peer.main()"
    flags = ["--history-len=1", "--num-candidates=1", "--timed-iters=1", "--warmup-iters=0"]
    report = subprocess.check_output([sys.executable, "-c", program, *flags], cwd=SCRIPTS)
    assert [row["scenario"] for row in json.loads(report)["results"]] == ["no_cache", "gpu_hit"]
