"""Opens the KvCache that a KVCacheConfig describes."""

import logging
import math
import secrets
from typing import Any

import torch

import reckv
from reckv import _arguments, _dtypes, _native
from reckv.compat import _resume
from reckv.compat.kvcache_config import KVCacheConfig
from reckv.errors import InvalidArgumentError

_FLEXKV_KEYS = (
    "flexkv_mode",
    "flexkv_config_path",
    "flexkv_num_cpu_blocks",
    # The remaining keys are accepted and have no effect.
    "flexkv_as_batch",
    "flexkv_enable_mps",
    "flexkv_host_kvstorage_fail_policy",
    "flexkv_num_local_blocks",
    "flexkv_num_tmp_cpu_blocks",
    "flexkv_server_addr",
    "flexkv_server_port",
)
_COUNT = range(1, 2**31)
_GIB = 1 << 30

_log = logging.getLogger("reckv")


def _device(device: int | str | torch.device) -> str:
    if str(device) == "cuda" and torch.cuda.is_available():
        device = torch.cuda.current_device()  # To RecKV, "cuda" is always GPU 0.
    if not isinstance(device, int):
        return str(device)
    if device >= 0 and torch.cuda.is_available():
        return f"cuda:{device}"
    if device >= 0:
        _log.warning("device is %d, but PyTorch sees no GPU; the cache is on the CPU", device)
    return "cpu"


def open_cache(config: KVCacheConfig) -> reckv.KvCache:
    dtype = _dtypes.by_torch_dtype().get(config.dtype)
    if dtype is None:
        offered = " or ".join(each.torch_name for each in _dtypes.DTYPES)
        raise InvalidArgumentError(f"dtype is {config.dtype}; give {offered}")
    backend = config.host_kvstorage_backend
    _arguments.choice("host_kvstorage_backend", backend, ("nop", "native", "flexkv"))
    sizes = ("num_layers", "page_size", "num_heads", "head_dim")
    block_bytes = 2 * config.dtype.itemsize
    block_bytes *= math.prod(
        _arguments.whole(name, getattr(config, name), _COUNT) for name in sizes
    )
    pages = _arguments.whole("num_primary_cache_pages", config.num_primary_cache_pages, _COUNT)

    extra = dict(config.extra_configs or {})
    flexkv = {key: extra.pop(key) for key in list(extra) if key.startswith("flexkv_")}
    _arguments.check_keys(flexkv, _FLEXKV_KEYS)
    if flexkv.get("flexkv_mode", "direct") != "direct":
        raise InvalidArgumentError(
            f"flexkv_mode is {flexkv['flexkv_mode']!r}, but no host tier is shared between "
            "processes; use 'direct'"
        )

    defaults: dict[str, Any] = {"prefix_cache_min_tokens": 0}
    if config.onload_timeout_ms > 0:
        defaults["load_timeout_ms"] = math.ceil(config.onload_timeout_ms)
    if backend == "nop":
        defaults["cpu_cache_gb"] = 0
    elif backend == "native":
        defaults["cpu_cache_gb"] = config.host_capacity_per_layer * config.num_layers / _GIB
    elif "flexkv_num_cpu_blocks" in flexkv:
        defaults["cpu_cache_gb"] = int(flexkv["flexkv_num_cpu_blocks"]) * block_bytes / _GIB
    given = _arguments.options(_native.Options(), None, defaults)
    given = _arguments.options(given, flexkv.get("flexkv_config_path") or None, extra)

    options: dict[str, Any] = given.values()
    if options.get("remote_url"):
        raise InvalidArgumentError(
            "remote_url is set, but eviction here cannot reach other processes; use reckv.KvCache"
        )
    # Their kernels are told these by the configuration, so nothing may override them.
    options["page_size"] = config.page_size
    options["gpu_cache_gb"] = pages * block_bytes / _GIB
    options["device"] = extra.get("device") or _device(config.device)
    if "," in str(options["device"]):
        raise InvalidArgumentError(f"device is {options['device']}; a manager takes one device")
    # A late load would be an error here, so every cached block is waited for.
    options["restore"] = "load"
    options["prefix_cache_min_tokens"] = max(
        options["prefix_cache_min_tokens"], _resume.MIN_REUSE_FLOOR
    )
    # This API does not name the model, and a redeploy must never hit the old weights' blocks.
    version = config.model_version or options["model_version"] or secrets.token_hex(16)
    options["model_version"] = f"compat:{version}"
    layout = reckv.KvLayout(config.num_layers, config.num_heads, config.head_dim, dtype.name)
    return reckv.KvCache(layout, **options)
