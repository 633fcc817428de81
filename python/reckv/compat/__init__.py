"""A stand-in for NVIDIA's recsys_kvcache_manager: import from reckv.compat in its place.

That API names a history by user id and length alone, which cannot show that it has changed. So a
lookup here needs the tokens too, and attach(model) makes their model pass them. Needs PyTorch.
"""

from reckv.compat._attach import attach
from reckv.compat.default_kvcache_backend import DefaultKVCacheBackend
from reckv.compat.gpu_kvcache_manager import DeviceKVCache, GPUKVCacheManager
from reckv.compat.host_kvstorage_manager import HostKVStorageBase, HostKVStorageManagerBase
from reckv.compat.kvcache_backend import KVCacheBackend
from reckv.compat.kvcache_config import KVCacheConfig, get_kvcache_config
from reckv.compat.kvcache_manager import KVCacheManager
from reckv.compat.kvcache_utils import KVCacheOffloadMode
from reckv.compat.native_host_kvcache_manager import NativeHostKVCacheManager, NativeHostKVStorage

__all__ = [
    "DefaultKVCacheBackend",
    "DeviceKVCache",
    "GPUKVCacheManager",
    "HostKVStorageBase",
    "HostKVStorageManagerBase",
    "KVCacheBackend",
    "KVCacheConfig",
    "KVCacheManager",
    "KVCacheOffloadMode",
    "NativeHostKVCacheManager",
    "NativeHostKVStorage",
    "attach",
    "get_kvcache_config",
]
