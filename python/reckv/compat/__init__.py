"""A stand-in for NVIDIA's recsys_kvcache_manager: import from reckv.compat in its place.

That API names a history by user id and length alone, so it trusts histories to be append-only.
Pass `tokens` to KVCacheManager.lookup_kvcache and a hit is never wrong. Needs PyTorch.
"""

from reckv.compat.kvcache_config import KVCacheConfig, get_kvcache_config
from reckv.compat.kvcache_manager import KVCacheManager

__all__ = ["KVCacheConfig", "KVCacheManager", "get_kvcache_config"]
