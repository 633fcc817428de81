"""KVCacheManager.host_kvstorage_manager under the backend "native"."""

from reckv.compat.host_kvstorage_manager import HostKVStorageBase


class NativeHostKVStorage(HostKVStorageBase):
    """The manager makes this storage, which has no use without one."""


NativeHostKVCacheManager = NativeHostKVStorage
