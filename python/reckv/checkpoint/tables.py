"""Embedding tables: slices of the flat data-parallel tensor, joined shards, or dynamic dumps."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from reckv.checkpoint import shards
from reckv.checkpoint.safetensors_file import Streamed
from reckv.checkpoint.state import RankState
from reckv.errors import InvalidArgumentError

_FLAT_PREFIX = "_embedding_collection._data_parallel_embedding_collection.embeddings."
_DUMP_FOLDER = "dynamicemb_module/model._embedding_collection._model_parallel_embedding_collection"
_PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class Table:
    rows: Streamed
    ids: Streamed | None = None
    """Only a dynamic table lists them."""


def _static_table(runs: list[torch.Tensor]) -> Table:
    first = runs[0]
    count = max(_PIECE_BYTES // first[0].nbytes, 1)
    pieces = [piece for run in runs for piece in torch.split(run, count)]
    return Table(Streamed(first.dtype, (sum(map(len, runs)), first.shape[1]), pieces))


def flat_tables(state: RankState, rows: Mapping[str, int]) -> dict[str, Table]:
    tables: dict[str, Table] = {}
    for key in state.names():
        if not key.startswith(_FLAT_PREFIX):
            continue
        names = key.removeprefix(_FLAT_PREFIX).removesuffix("_weights").split("/")
        for name in names:
            if name not in rows:
                raise InvalidArgumentError(
                    f"{state.path} does not record how many rows table {name} has; give "
                    f"--table-rows {name}=ROWS"
                )
        counts = [rows[name] for name in names]
        flat = state.take(key)
        if flat.numel() == 0 or flat.numel() % sum(counts) != 0:
            listed = ", ".join(f"{name}={rows[name]}" for name in names)
            raise InvalidArgumentError(
                f"{state.path}: {flat.numel()} numbers do not divide into the rows of {listed}; "
                "correct them with --table-rows"
            )
        parts = torch.split(flat.reshape(sum(counts), -1), counts)
        tables |= {name: _static_table([part]) for name, part in zip(names, parts, strict=True)}
    return tables


@dataclass(frozen=True)
class _DumpedRows:
    """Each iteration reads the files again."""

    files: list[Path]
    dtype: type[np.generic]
    width: int

    def __iter__(self) -> Iterator[torch.Tensor]:
        count = max(_PIECE_BYTES // (np.dtype(self.dtype).itemsize * self.width), 1) * self.width
        for path in self.files:
            with path.open("rb") as file:
                while (piece := np.fromfile(file, self.dtype, count)).size:
                    yield torch.from_numpy(piece).view(-1, self.width)


def _dumped_world_size(folder: Path, name: str) -> int | None:
    """Says how many ranks dumped the table, if any did."""
    pattern = re.compile(re.escape(name) + r"_emb_(?:keys|values)\.rank_\d+\.world_size_(\d+)")
    files = list(folder.iterdir()) if folder.is_dir() else []
    sizes = sorted({int(found[1]) for file in files if (found := pattern.fullmatch(file.name))})
    if len(sizes) > 1:
        raise InvalidArgumentError(
            f"{folder} has dumps of table {name} for world sizes {sizes}; remove the stale ones"
        )
    return sizes[0] if sizes else None


def _check_keys_are_ids(settings: Path) -> None:
    try:
        rewritten = json.loads(settings.read_bytes()).get("dist_type") == "continuous"
    except FileNotFoundError:
        return
    except (ValueError, AttributeError, RecursionError):
        raise InvalidArgumentError(f"{settings} is not a JSON object; copy it again") from None
    if rewritten:
        raise InvalidArgumentError(
            f"{settings}: dist_type is continuous, so each rank's keys are not the raw ids; dump "
            "the table with roundrobin"
        )


def model_parallel_table(checkpoint: Path, state: RankState, name: str, width: int) -> Table:
    folder = checkpoint / _DUMP_FOLDER
    if (world := _dumped_world_size(folder, name)) is not None:
        return _dynamic_table(folder, name, width, world)
    if not shards.is_static(state, name):
        raise InvalidArgumentError(
            f"table {name} is neither among the static tables nor in {folder}; copy the "
            "whole checkpoint, or name the tables with --item-table and its siblings"
        )
    runs = shards.join(checkpoint, state, name)
    if runs[0].shape[1] != width:
        raise InvalidArgumentError(
            f"{state.path}: table {name} is {runs[0].shape[1]} wide, not {width}; name the tables "
            "as training did, with --item-table and its siblings"
        )
    return _static_table(runs)


def _dynamic_table(folder: Path, name: str, width: int, world: int) -> Table:
    """Joins the dumps of all `world` ranks."""
    if world > 1:
        _check_keys_are_ids(folder / f"{name}_opt_args.json")
    keys, values, rows = [], [], 0
    for rank in range(world):
        keys.append(folder / f"{name}_emb_keys.rank_{rank}.world_size_{world}")
        values.append(folder / f"{name}_emb_values.rank_{rank}.world_size_{world}")
        for path in keys[-1], values[-1]:
            if not path.is_file():
                raise InvalidArgumentError(
                    f"{path} is missing; copy the files of all {world} ranks"
                )
        count, spare = divmod(keys[-1].stat().st_size, 8)
        if spare or values[-1].stat().st_size != count * width * 4:
            raise InvalidArgumentError(
                f"{values[-1]} has {values[-1].stat().st_size} bytes, but {count} keys of width "
                f"{width} take {count * width * 4}; copy it and its keys again"
            )
        rows += count
    if rows == 0:
        raise InvalidArgumentError(f"table {name} is empty on every rank; give a later checkpoint")
    return Table(
        Streamed(torch.float32, (rows, width), _DumpedRows(values, np.float32, width)),
        Streamed(torch.int64, (rows,), _DumpedRows(keys, np.int64, 1)),
    )
