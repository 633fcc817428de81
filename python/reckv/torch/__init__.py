"""Runs the HSTU models of other libraries on RecKV; docs/own-model.md explains how."""

from pathlib import Path
from typing import Any

from reckv import _arguments
from reckv.checkpoint import model_folder
from reckv.errors import InvalidArgumentError
from reckv.torch import _proof
from reckv.torch._handle import Handle
from reckv.torch._library import Library, class_names
from reckv.torch._rechub import Rechub
from reckv.torch._rectools import RecTools
from reckv.torch._stu import Stu, find_stacks

__all__ = ["Handle", "accelerate", "export"]


def _library_of(model: object) -> Library:
    names = class_names(model)
    if "rectools.HSTUModel" in names:
        return RecTools(model)
    if "torch_rechub.HSTUModel" in names:
        return Rechub(model)
    stacks = find_stacks(model)
    if len(stacks) == 1:
        return Stu(model, *stacks.values())
    if stacks:
        raise InvalidArgumentError(
            f"the model has several STUStacks ({', '.join(stacks)}); accelerate, one by one, the "
            "modules that hold them"
        )
    raise InvalidArgumentError(
        f"the model is a {names[0]}; give an HSTUModel of RecTools or torch-rechub, or a module "
        "that holds an STUStack, or put its layers in a folder for reckv.Stack"
    )


def accelerate(
    model: Any, *, dtype: str | None = None, **options: _arguments.OptionValue
) -> Handle:
    """Puts RecKV's layers and a cache under `model`, in place. The options are those of Model.

    It serves calls in eval mode that need no gradient. They compute the states of the candidates,
    or else of each history's last event, and give NaN for the other events.
    `dtype` is that of K and V: by default that of the autocast around this call, or else that of
    the layers' weights. A model whose own forward disagrees on a probe is refused.
    """
    if options.get("config") is None:  # These models' histories are often under the usual floor.
        options.setdefault("prefix_cache_min_tokens", 0)
    library = _library_of(model)
    return Handle(library, library.dtype() if dtype is None else dtype, options)


def export(
    model: Any,
    folder: _arguments.Path,
    *,
    dtype: str | None = None,
    use_time: bool = True,
    left_padded_to: int | None = None,
) -> None:
    """Writes a retrieval model that runs without PyTorch. `dtype` is as for accelerate.

    The last two say how a torch-rechub model is called: whether with time_diffs, and to which
    length its histories are padded on the left, or 0. It needs left_padded_to.
    The folder appears only after it has given the library's own scores on a probe.
    """
    _arguments.path("folder", folder)
    model_folder.check_is_new(Path(folder))
    library = _library_of(model)
    if not use_time and library.needs_time:
        raise InvalidArgumentError(
            "use_time is False, but the model cannot run without timestamps; leave it out"
        )
    dtype = library.dtype() if dtype is None else dtype
    with _proof.refusing_failures():
        config, tensors = library.retrieval(use_time, left_padded_to).files(dtype)
    library.warn_of_settings()
    model_folder.publish(
        Path(folder),
        config,
        tensors,
        "the exported ",
        lambda written: _proof.prove_export(library, written, use_time, left_padded_to),
    )
