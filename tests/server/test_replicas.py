"""Two replicas that share one Redis server."""

import socket

import pytest
from tritonclient.utils import InferenceServerException

from served import HOST, MODELS, eventually, request_of


def test_two_replicas_share_one_remote_tier(start):
    # Bound but not listening: Redis may listen there, and nobody else is given the port.
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port = holder.getsockname()[1]
        settings = ["--bind", HOST, "--port", port, "--save", "", "--requirepass", "s3cret"]
        store = start(command=["redis-server", *settings])
        store.await_log("Ready to accept")
    flags = ["--model-dir", MODELS / "items-only", f"--remote-url=redis://:s3cret@{HOST}:{port}"]
    first, second = start(*flags), start(*flags)
    to_first, to_second = first.client("http"), second.client("grpc")
    one, two, _ = to_first.call("rank", request_of(1), request_of(2, 512), request_of(4))

    # The other replica hits, directly and through a prefetch.
    block_bytes = first.metric("capacity_bytes", tier="cpu") / first.metric(
        "capacity_blocks", tier="cpu"
    )
    eventually("wrote back", lambda: first.metric("remote_bytes_written_total") == 32 * block_bytes)
    hit = to_second.call("rank", request_of(1))
    assert (hit["tokens"]["remote"], hit["logits"]) == (256, one["logits"])
    to_second.call("prefetch", request_of(2, 512))
    eventually("prefetched", lambda: second.metric("serve_prefetches", state="ready") == 1)
    assert second.metric("remote_bytes_read_total") >= 24 * block_bytes
    hit = to_second.call("rank", request_of(2, 512))
    assert (hit["tokens"]["gpu"], hit["logits"]) == (512, two["logits"])

    for client in to_first, to_second:
        assert client.call("forget", {"user": 1})["ok"]
    assert to_second.call("rank", request_of(1))["tokens"]["computed"] == 256
    assert to_second.call("forget", {"users": [1, 2]})["ok"]
    assert to_second.call("rank", request_of(1))["tokens"]["computed"] == 256

    # Without the store, ranking goes on and forgetting fails.
    store.stop()
    assert to_second.call("rank", request_of(4))["tokens"]["computed"] == 256
    with pytest.raises(InferenceServerException, match="may remain in the remote tier"):
        to_second.call("forget", {"user": 4})
    for replica in first, second:
        assert replica.stop() == 0
        assert "s3cret" not in replica.log()
