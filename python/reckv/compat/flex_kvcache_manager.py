"""KVCacheManager.host_kvstorage_manager under the backend "flexkv"."""

from types import SimpleNamespace

from reckv.compat.gpu_kvcache_manager import GPUKVCacheManager
from reckv.compat.host_kvstorage_manager import HostKVStorageBase
from reckv.compat.kvcache_utils import KVIndexMeta

FlexKVIndexMeta = KVIndexMeta


class FlexKVStorage(HostKVStorageBase):
    """The manager makes this storage, which has no use without one."""

    def __init__(self, backend_name: str, pages: GPUKVCacheManager) -> None:
        super().__init__(backend_name, pages)
        cache = pages._cache
        blocks = cache.stats()["capacity_blocks"]
        tiers = SimpleNamespace(
            num_cpu_blocks=blocks["cpu"],
            num_ssd_blocks=blocks["ssd"],
            enable_ssd=blocks["ssd"] > 0,
            ssd_cache_dir=str(cache.options["ssd_cache_dir"]),
            enable_gds=False,
        )
        # NVIDIA's benchmark and tests reach for this much of FlexKV's client.
        self._client = SimpleNamespace(cache_config=tiers, shutdown=cache.close)


FlexKVStorageManager = FlexKVStorage
