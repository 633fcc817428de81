"""Compares RecKV with a model's own code, since no list of classes and settings can be complete."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import reckv
from reckv.errors import Error, InvalidArgumentError
from reckv.torch import _probe
from reckv.torch._library import Library
from reckv.torch._probe import Kind, Probe

# A proof is about the model, so it leaves out the rounding that the user's options ask for.
_EXACT: dict[str, Any] = {"device": "cpu", "cpu_math": "fp32", "restore": "load"}
# A catalogue may be larger than a request can hold.
_CANDIDATES_AT_ONCE = 1 << 20


@contextlib.contextmanager
def refusing_failures() -> Iterator[None]:
    """A model that is not what its class names suggest may raise anything."""
    try:
        yield
    except (Error, MemoryError, OSError, Warning):
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InvalidArgumentError(
            f"the model could not be read and run on a probe ({cause}); use the library's own "
            "classes, with one set of settings, on the device and under the autocast that it needs"
        ) from error


def _require_close(ours: Tensor, own: Tensor, weight: Tensor, what: str) -> None:
    difference, tolerance = _probe.difference(ours, own), _probe.tolerance(weight)
    if not difference <= tolerance:
        raise InvalidArgumentError(
            f"on a probe, RecKV's {what} differ from the model's own by {difference:.2g} of the "
            f"largest, and rounding explains {tolerance:g}; use the library's unchanged code, with "
            "the same settings in every layer"
        )


def _same(ours: object, own: object) -> bool:
    if isinstance(ours, Tensor) and isinstance(own, Tensor):
        return torch.equal(ours, own)
    return type(ours) is type(own) and ours == own


def _compare_layers(
    library: Library, layers: torch.nn.Module, stack: reckv.Stack, kind: Kind, events: int
) -> None:
    weight = next(layers.parameters())
    probe = Probe(weight)
    for lengths in [events], [min(short, events) for short in _probe.SHORT_HISTORIES]:
        keywords = library.probe_call(probe, kind, lengths)
        call = library.read_call(**keywords)
        assert call is not None
        result = library.result(call.run(stack, None, [0] * len(lengths)), **keywords)
        # The model goes second, since RecTools writes to its input.
        (ours, *our_rest), (own, *own_rest) = (
            each if isinstance(each, tuple) else (each,)
            for each in (result, layers.forward(**keywords))
        )
        if len(our_rest) != len(own_rest) or not all(map(_same, our_rest, own_rest)):
            raise InvalidArgumentError(
                f"the layers return {1 + len(own_rest)} values, in another form than the "
                "library's; use the library's unchanged code"
            )
        ours, own = ours.flatten(0, -2), own.flatten(0, -2)
        for row in call.rows:
            _require_close(ours[row.outputs], own[row.outputs], weight, "states")


def prove_layers(library: Library, kind: Kind, events: int) -> None:
    """Refuses layers that RecKV does not reproduce for such calls, of up to so many events."""
    layers = library.layers
    with refusing_failures(), _probe.probing(layers):
        stack = library.stack(kind.timed).open("fp32", _EXACT)
        try:
            with torch.autocast(library.weight().device.type, enabled=False):
                _compare_layers(library, _probe.in_float32(layers), stack, kind, events)
        except Error:
            raise
        except Exception:  # Some attention kernels exist only for 16 bits.
            _compare_layers(library, layers, stack, kind, events)


def prove_export(
    library: Library, folder: Path, use_time: bool, left_padded_to: int | None
) -> None:
    """Refuses a folder whose scores are not the library's."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as exact:
        config = json.loads((folder / "config.json").read_text()) | {"dtype": "fp32"}
        Path(exact, "config.json").write_text(json.dumps(config))
        Path(exact, "model.safetensors").symlink_to(folder / "model.safetensors")
        model = reckv.Model(exact, **_EXACT)
        weight = library.weight()
        with refusing_failures():
            for request, own in library.scored_probes(Probe(weight), use_time, left_padded_to):
                parts = torch.split(torch.as_tensor(request["candidates"]), _CANDIDATES_AT_ONCE)
                answers = model.forward_nokvcache([request | {"candidates": p} for p in parts])
                ours = torch.cat([torch.tensor(answer.logits[:, 0]) for answer in answers])
                _require_close(ours, own, weight, "scores")
