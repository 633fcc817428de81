#!/usr/bin/env python3
"""Times RecTools' and torch-rechub's models in their own code and on RecKV, in turn, on the CPU.

Each has its library's default size, the settings that allow reuse, 10,000 items, and a history of
about 1,000 events. Run it in the environment that scripts/test_libraries.sh leaves.
"""

import statistics
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Trainer
from rectools.dataset import Dataset
from rectools.models import HSTUModel as RecToolsModel
from torch import Tensor
from torch_rechub.models.generative import HSTUModel as RechubModel

import reckv

ITEMS, EVENTS, ROUNDS = 10_000, 1_000, 15
LENGTH = EVENTS + ROUNDS + 1
OPTIONS: dict[str, Any] = {"device": "cpu", "gpu_cache_gb": 2, "cpu_cache_gb": 0}

Forward = Callable[[Tensor, Tensor], object]


def rectools() -> tuple[Any, Forward]:
    """The pass ends at the last state, before the product with the catalogue."""
    log = pd.DataFrame({"item_id": range(1, ITEMS + 1), "weight": 1.0})
    log = log.assign(user_id=log.item_id // 100, datetime=pd.to_datetime(log.item_id, unit="s"))
    model = RecToolsModel(
        session_max_len=LENGTH,
        use_pos_emb=False,
        get_trainer_func=lambda: Trainer(max_epochs=0, barebones=True),
    ).fit(Dataset.construct(log))
    backbone = model.torch_model.eval()
    vectors = backbone.item_model.get_all_embeddings().detach()

    def forward(items: Tensor, seconds: Tensor) -> object:
        padding = (LENGTH - len(items), 0)
        batch = {"x": items, "unix_ts": torch.cat([seconds, seconds[-1:]])}
        batch = {name: torch.nn.functional.pad(row, padding)[None] for name, row in batch.items()}
        return backbone.encode_sessions(batch, vectors)

    return model, forward


def rechub() -> tuple[Any, Forward]:
    model = RechubModel(ITEMS + 1, max_seq_len=LENGTH, use_time_embedding=False).eval()
    return model, lambda items, seconds: model(items[None], (seconds[-1] - seconds)[None])


@torch.no_grad()
def race(make: Callable[[], tuple[Any, Forward]]) -> None:
    (_, own), (model, accelerated) = make(), make()
    reckv.torch.accelerate(model, **OPTIONS)
    with tempfile.TemporaryDirectory() as folder:
        reckv.torch.export(model, folder, left_padded_to=0)
        served = reckv.Model(folder, **OPTIONS)
    cache = reckv.KvCache(served)

    def exported(items: Tensor, seconds: Tensor) -> object:
        request = {"items": items, "timestamps": seconds, "retrieve": 10}
        return served.forward_with_kvcache([request], cache)

    seconds = torch.randint(40_000, (LENGTH,)).cumsum(0)
    returning = torch.randint(1, ITEMS, (LENGTH,))
    taken = defaultdict(list)
    for events in range(EVENTS, EVENTS + ROUNDS):
        histories = {"returning": returning[:events], "new": torch.randint(1, ITEMS, (events,))}
        for way, forward in (("own", own), ("accelerate", accelerated), ("export", exported)):
            for user, items in histories.items():
                time.sleep(0.05)  # The last engine's threads stop spinning.
                call = partial(forward, items, seconds[:events])
                taken[way, user].append(1e3 * timeit.timeit(call, number=1))

    ms = {key: statistics.median(values) for key, values in taken.items()}
    for way in ("accelerate", "export"):
        cells = [f"{ms[way, u]:.1f} ms, {ms['own', u] / ms[way, u]:.1f}×" for u in histories]
        print(f"| {make.__name__}, `{way}` | {ms['own', 'new']:.1f} ms | {' | '.join(cells)} |")


if __name__ == "__main__":
    print("| Model | The library | A returning user | A new user |\n| --- | --- | --- | --- |")
    race(rectools)
    race(rechub)
