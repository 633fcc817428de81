"""A caller with kernels of its own. caller.h is its twin."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import reckv

DATA = Path(__file__).parent.parent / "data"
LAYOUT = reckv.KvLayout(num_layers=2, num_heads=1, head_dim=8, dtype="fp32", model_version="own-1")
SMALL: dict[str, Any] = {
    "device": "cpu",
    "threads": 1,
    "gpu_cache_gb": 0.001,
    "cpu_cache_gb": 0.001,
    "load_timeout_ms": 20000,
    "restore": "load",
}


def tokens_of(user: int, count: int) -> NDArray[np.int64]:
    return np.arange(count) + user * 1000


def values_of(tokens: NDArray[np.int64], layer: int) -> NDArray[np.float64]:
    """[tokens, K and V, head_dim], all in [-1, 1]."""
    mixed = tokens[:, None, None] * 7 + layer * 31 + np.arange(2)[:, None] * 17 + np.arange(8) * 13
    return mixed % 65 / 32 - 1


def serve(cache: reckv.KvCache, user: int, length: int) -> tuple[reckv.TokenCounts, int]:
    """One whole step, with every K and V checked. Gives its token counts and its replans."""
    tokens = tokens_of(user, length)
    layer = replans = 0
    with cache.begin([reckv.History(user, tokens)]) as step:
        while layer < LAYOUT.num_layers:
            pool = np.from_dlpack(step.pool)
            block, row = np.divmod(np.arange(length), pool.shape[3])
            page = step.plan.kv_indices[block]
            new = [position for span in step.plan.compute[0] for position in span]
            pool[layer][page[new], :, row[new], 0] = values_of(tokens[new], layer)
            ready = step.wait_layer(layer)
            if ready is None:
                layer, replans = 0, replans + 1
                continue
            assert np.array_equal(np.from_dlpack(ready)[page, :, row, 0], values_of(tokens, layer))
            layer += 1
        step.commit()
        return step.plan.tokens[0], replans
