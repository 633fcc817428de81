"""Makes the two kinds of release: a retrained model, and yesterday's model with more items."""

import logging
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment
from rectools.dataset import Dataset
from rectools.models import HSTUModel
from safetensors.numpy import load_file, save_file

import reckv.torch

WEIGHTS = "model.safetensors"
IDS, INPUTS, OUTPUTS = "embeddings.item.ids", "embeddings.item.weight", "catalogue.weight"

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="pydantic|pytorch_lightning|rectools")


def retrain(purchases: pd.DataFrame, session_max_len: int, steps: int, folder: Path) -> None:
    """A few steps give weights that cost as much to serve as good ones would."""

    def trainer() -> Trainer:
        off = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        plugins = [LightningEnvironment()]  # Or Lightning starts MPI wherever mpi4py is installed.
        return Trainer(
            max_steps=steps, accelerator="cpu", plugins=plugins, **dict.fromkeys(off, False)
        )

    torch.manual_seed(len(purchases))
    model = HSTUModel(
        n_factors=128,
        session_max_len=session_max_len,
        use_pos_emb=False,  # These positions count from the end, so each purchase would move all.
        loss="sampled_softmax",
        n_negatives=8,
        batch_size=4,
        lr=0.005,
        get_trainer_func=trainer,
    )
    model.fit(Dataset.construct(purchases[["user_id", "item_id", "datetime"]].assign(weight=1.0)))
    reckv.torch.export(model, folder, dtype="bf16")


def add_items(previous: Path, purchases: pd.DataFrame, folder: Path) -> None:
    """Gives each item that is new in `purchases` the mean vector of what was bought with it.

    Every other weight keeps its bits, so the release keeps its hits.
    """
    tensors = load_file(previous / WEIGHTS)
    known = pd.DataFrame(tensors[INPUTS], index=tensors[IDS])
    baskets = known.reindex(purchases.item_id).groupby(purchases.basket_id.to_numpy()).mean()
    new = purchases[purchases.is_new]
    items = baskets.loc[new.basket_id].groupby(new.item_id.to_numpy()).mean().fillna(known.mean())
    vectors = items.to_numpy(np.float32)
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)  # Scores are cosines.
    for name, rows in (IDS, items.index), (INPUTS, vectors), (OUTPUTS, unit_vectors):
        tensors[name] = np.concatenate([tensors[name], rows])
    folder.mkdir()
    shutil.copy(previous / "config.json", folder)
    save_file(tensors, folder / WEIGHTS)


def known_items(folder: Path) -> pd.Index:
    return pd.Index(load_file(folder / WEIGHTS)[IDS])
