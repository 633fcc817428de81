"""An old version that goes on answering while a new one warms.

An idle server moves a lone user at once, so these calls have two users each.
"""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tritonclient.utils import InferenceServerException

import reckv
from served import (
    await_versions,
    eventually,
    lines_of,
    publish,
    request_of,
    set_policy,
    tensors_of,
    version_of,
)


def pair(number):
    return [request_of(2 * number), request_of(2 * number + 1)]


def ask(server, number, through="ranker"):
    """Gives the version that answered a pair of users, its logits and the tokens it computed."""
    client = server.client("http")
    if through == "ranker":
        result = client.infer("ranker", tensors_of(pair(number)), ["OUTPUT", "TOKEN_COUNTS"])
        logits, computed = result.as_numpy("OUTPUT"), result.as_numpy("TOKEN_COUNTS")[:, 4].sum()
    else:
        result = client.infer("rank", {"request": lines_of(*pair(number))})
        answers = [json.loads(text) for text in result.as_numpy("answer")[:, 0]]
        logits = np.float32([row for answer in answers for row in answer["logits"]])
        computed = sum(answer["tokens"]["computed"] for answer in answers)
    return int(version_of(result)), logits, computed


def logits_of(folder, number):
    answers = reckv.Model(folder, device="cpu").forward_nokvcache(pair(number))
    return np.concatenate([answer.logits for answer in answers])


def unloading(server):
    return [version for (_, version), (state, _) in server.index().items() if state == "UNLOADING"]


@pytest.mark.parametrize("through", ["ranker", "rank"])
def test_users_move_once_they_are_warm(start, ranker, flags, through):
    server = start(*flags)
    ask(server, 0)
    publish(ranker / "2", 2)
    await_versions(server, 2)
    assert "version 2 is taking its users over" in server.index()["ranker", "1"][1]
    with pytest.raises(InferenceServerException, match="version .1. of ranker is not served"):
        server.client("grpc").infer("ranker", tensors_of(pair(0)), model_version="1")

    version, logits, computed = ask(server, 0, through)
    assert (version, computed) == (1, 0)
    np.testing.assert_array_equal(logits, logits_of(ranker / "1", 0))
    assert server.metric("serve_answered_total", version="1") == 2
    assert server.metric("serve_answered_total", version="2") == 0

    eventually("warmed", lambda: server.metric("blocks", tier="gpu") == 32)
    version, logits, computed = ask(server, 0, through)
    assert (version, computed) == (2, 0)
    np.testing.assert_array_equal(logits, logits_of(ranker / "2", 0))
    assert ask(server, 1, through)[0] == 2  # New users start there.


def test_a_new_head_takes_everyone_at_once_with_their_hits(start, ranker, flags):
    server = start(*flags)
    ask(server, 0)
    publish(ranker / "2", 1, scales={"head.0.weight": 2})
    await_versions(server, 2)
    version, logits, computed = ask(server, 0)
    assert (version, computed) == (2, 0)
    np.testing.assert_array_equal(logits, logits_of(ranker / "2", 0))


def test_everyone_moves_when_the_time_is_up(start, ranker, flags, tmp_path):
    (config := tmp_path / "config.yml").write_text("rollout_s: 0.5")
    server = start(*flags, "--config", config)
    ask(server, 0)
    publish(ranker / "2", 2)
    await_versions(server, 2)
    eventually("unloaded", lambda: not unloading(server))
    assert ask(server, 0)[::2] == (2, 512)


def test_two_old_versions_answer_at_most(start, ranker, flags):
    server = start(*flags)
    for version in 1, 2, 3:
        ask(server, version)
        publish(ranker / str(version + 1), version + 1)
        await_versions(server, version + 1)
    assert unloading(server) == ["2", "3"]
    assert [ask(server, number)[0] for number in (1, 2, 3)] == [4, 2, 3]


def test_a_pin_rolls_back_at_once_and_finds_the_old_blocks(start, ranker, flags):
    server = start(*flags)
    ask(server, 0)
    publish(ranker / "2", 2)
    await_versions(server, 2)
    assert ask(server, 1)[0] == 2
    set_policy(ranker, "specific { versions: 1 }")
    await_versions(server, 1)
    assert not unloading(server)
    assert [ask(server, number)[::2] for number in (0, 1)] == [(1, 0), (1, 512)]
    # Its engine has counted since the start, so it was not loaded again.
    assert server.metric("serve_batch_size_sum", version="1") == 6


def test_a_version_that_stays_served_hands_its_users_over_too(start, ranker, flags):
    set_policy(ranker, "all {}")
    server = start(*flags)
    ask(server, 0)
    ask(server, 1)
    publish(ranker / "2", 2)
    await_versions(server, 1, 2)
    assert ask(server, 0)[0] == 1 and not unloading(server)

    # The weights that were version 1 stop answering once others have that name.
    (publish(ranker / ".other", 3) / "model.safetensors").rename(ranker / "1/model.safetensors")
    server.await_log("(?s)(serving version 1 of.*){2}")
    assert ask(server, 1)[0] == 2


@pytest.mark.parametrize("why", ["--rollout-s=0", "--no-cache", "shape", "outputs", "overwritten"])
def test_the_switch_is_at_once(start, ranker, flags, why):
    server = start(*flags, *[why] * why.startswith("--"))
    ask(server, 0)
    new = publish(ranker / ".2", 2)
    config = json.loads((new / "config.json").read_text())
    if why == "shape":
        (new / "config.json").write_text(json.dumps(config | {"num_heads": 2, "head_dim": 32}))
    elif why == "outputs":
        weights = load_file(new / "model.safetensors")
        for name in "head.0.weight", "head.0.bias":
            weights[name] = np.concatenate([weights[name]] * 2)
        save_file(weights, new / "model.safetensors")
        (new / "config.json").write_text(json.dumps(config | {"head_sizes": [2]}))
    new.rename(ranker / "2")
    await_versions(server, 2)
    if why == "overwritten":
        (ranker / "1/model.safetensors").write_bytes(b"spoiled")
    version, logits, _ = ask(server, 0)
    assert version == 2
    np.testing.assert_array_equal(logits, logits_of(ranker / "2", 0))
    eventually("unloaded", lambda: not unloading(server))


@pytest.mark.parametrize("changed", ["layers.0.uvqk.weight", "head.0.weight"])
def test_only_blocks_that_no_version_uses_are_evicted_first(start, ranker, changed):
    """A tier of 80 blocks holds five pairs. The other model's pair is the oldest."""
    publish(ranker.with_name("other") / "1", 5)
    sizes = [f"--gpu-cache-gb={80 / 2**16}", "--cpu-cache-gb=0"]
    server = start("--model-repository", ranker.parent, *sizes, "--rollout-s=0")

    def computed_by_other():
        result = server.client("http").infer("other", tensors_of(pair(9)), ["TOKEN_COUNTS"])
        return result.as_numpy("TOKEN_COUNTS")[:, 4].sum()

    computed_by_other()
    ask(server, 0)
    ask(server, 1)
    publish(ranker / "2", 1, scales={changed: 2})
    await_versions(server, 2)
    shutil.copytree(ranker / "2", ranker / "v2")  # Its report follows the retirement.
    server.await_log("not serving version v2")
    for number in 2, 3, 4:
        ask(server, number)
    assert (computed_by_other() == 0) == (changed != "head.0.weight")
