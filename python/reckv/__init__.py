"""A tiered KV cache and runtime for HSTU recommendation models.

model = reckv.Model("models/ranker", cpu_cache_gb=8)
cache = reckv.KvCache(model)
[answer] = model.forward_with_kvcache([{"user": 7, "items": [1, 2], "candidates": [3]}], cache)
"""

import importlib
from types import ModuleType

from reckv import _native
from reckv._cache import ComputeCost, History, KvCache, default_options
from reckv._engine import Engine
from reckv._layout import KvLayout
from reckv._model import Answer, Model, Request, Timings
from reckv._stack import Stack, StackAnswer, StackRequest
from reckv._step import PageTables, Plan, Source, Step, Tensor, TokenCounts
from reckv.errors import Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError

__version__ = _native.version

__all__ = [
    "Answer",
    "ComputeCost",
    "Engine",
    "Error",
    "History",
    "InvalidArgumentError",
    "KvCache",
    "KvLayout",
    "Model",
    "PageTables",
    "Plan",
    "Request",
    "ResourceExhaustedError",
    "Source",
    "Stack",
    "StackAnswer",
    "StackRequest",
    "Step",
    "Tensor",
    "Timings",
    "TokenCounts",
    "UnavailableError",
    "default_options",
]


def __getattr__(name: str) -> ModuleType:
    """reckv.torch needs PyTorch, so it is imported at its first use."""
    if name == "torch":
        return importlib.import_module("reckv.torch")
    raise AttributeError(f"module 'reckv' has no attribute {name!r}")
