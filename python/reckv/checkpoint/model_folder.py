"""Writes config.json and model.safetensors."""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import reckv
from reckv.checkpoint import safetensors_file
from reckv.checkpoint.safetensors_file import Streamed
from reckv.errors import InvalidArgumentError


def check_is_new(output: Path) -> None:
    target = output.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InvalidArgumentError(f"{output} exists and is not empty; name a new folder")


def write(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Streamed]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    safetensors_file.write(folder / "model.safetensors", tensors)


def publish(
    output: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, Streamed],
    described: str,
    prove: Callable[[Path], None] | None = None,
) -> None:
    """The folder appears only when it is whole, and the runtime and `prove` have accepted it.

    It never replaces a file. In the runtime's errors, `described` stands for the files' path.
    """
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}-", dir=output.parent) as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        write(folder, config, tensors)
        try:
            reckv.Model(folder, device="cpu", threads=1, restore="load")
        except InvalidArgumentError as error:
            raise InvalidArgumentError(str(error).replace(f"{folder}/", described)) from None
        if prove is not None:
            prove(folder)
        check_is_new(output)  # Another run may have filled it meanwhile.
        folder.rename(output)
