"""The public functions for memory pools, and for access from one GPU to another."""

from __future__ import annotations

import numbers
from typing import Any

from treadle._core.errors import ArgumentValueError
from treadle._core.runtime.cuda.lookup import cuda_device
from treadle._core.runtime.devices.lookup import DeviceLike, get_device

_POOLS = "memory pools"
_PEERS = "access to each other"


def is_mempool_supported(device: DeviceLike) -> bool:
    """Whether a device has a memory pool, which makes allocation quick."""
    return get_device(device).is_mempool_supported


def is_mempool_enabled(device: DeviceLike) -> bool:
    """Whether new arrays come from the device's pool."""
    return get_device(device).is_mempool_enabled


def set_mempool_enabled(device: DeviceLike, enable: bool) -> None:
    """Choose whether new arrays come from the device's pool."""
    if enable and not cuda_device(device, _POOLS).is_mempool_supported:
        raise RuntimeError(f"device '{get_device(device)}' has no memory pool")
    get_device(device).is_mempool_enabled = bool(enable)


def set_mempool_release_threshold(device: DeviceLike, threshold: float) -> None:
    """Set how much freed memory the pool keeps: bytes, or up to 1, a share of the device's memory."""
    gpu = cuda_device(device, _POOLS)
    if not isinstance(threshold, numbers.Real) or not threshold >= 0:
        raise ArgumentValueError(f"the threshold is a number of bytes or a share from 0 to 1, got {threshold!r}")
    gpu.memory.set_release_threshold(int(min(threshold * (gpu.total_memory if threshold <= 1 else 1), 2**64 - 1)))


def get_mempool_release_threshold(device: DeviceLike = None) -> int:
    """The bytes of freed memory that the pool keeps."""
    return cuda_device(device, _POOLS).memory.pool_attribute("RELEASE_THRESHOLD")


def get_mempool_used_mem_current(device: DeviceLike = None) -> int:
    """The bytes of the pool that are in use."""
    gpu = cuda_device(device, _POOLS)
    return gpu.memory.pool_attribute("USED_MEM_CURRENT") - gpu.releases.free_lists.kept_bytes


def get_mempool_used_mem_high(device: DeviceLike = None) -> int:
    """The most bytes of the pool that have been in use at once."""
    return cuda_device(device, _POOLS).memory.pool_attribute("USED_MEM_HIGH")


def is_peer_access_supported(target_device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Whether the hardware lets `peer_device` use the memory of `target_device`."""
    target, peer = _pair(target_device, peer_device)
    return target.is_cuda and peer.is_cuda and peer.memory.could_reach(target)


def is_peer_access_enabled(target_device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Whether `peer_device` may use the memory that `target_device` allocates outside its pool."""
    target, peer = _pair(target_device, peer_device)
    return peer.is_cuda and (target is peer or target in peer.memory.peers)


def set_peer_access_enabled(target_device: DeviceLike, peer_device: DeviceLike, enable: bool) -> None:
    """Choose whether `peer_device` may use the memory that `target_device` allocates outside its pool."""
    target, peer = _pair(target_device, peer_device)
    if _can_change(target, peer, enable, is_peer_access_supported(target, peer)):
        peer.memory.set_peer(target, enable)


def is_mempool_access_supported(target_device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Whether the hardware lets `peer_device` use the pool of `target_device`."""
    return is_mempool_supported(target_device) and is_peer_access_supported(target_device, peer_device)


def is_mempool_access_enabled(target_device: DeviceLike, peer_device: DeviceLike) -> bool:
    """Whether `peer_device` may use the pool of `target_device`."""
    target, peer = _pair(target_device, peer_device)
    return is_mempool_access_supported(target, peer) and (target is peer or target.memory.pool_is_open_to(peer))


def set_mempool_access_enabled(target_device: DeviceLike, peer_device: DeviceLike, enable: bool) -> None:
    """Choose whether `peer_device` may use the pool of `target_device`."""
    target, peer = _pair(target_device, peer_device)
    if _can_change(target, peer, enable, is_mempool_access_supported(target, peer)):
        target.memory.open_pool_to(peer, enable)


def _pair(target: DeviceLike, peer: DeviceLike) -> tuple[Any, Any]:
    return get_device(target), get_device(peer)


def _can_change(target: Any, peer: Any, enable: bool, is_supported: bool) -> bool:
    if enable and not is_supported:
        raise RuntimeError(f"device '{cuda_device(peer, _PEERS)}' cannot reach '{cuda_device(target, _PEERS)}'")
    return is_supported and target is not peer


class ScopedMempool:
    """Turn a device's memory pool on or off inside a `with` block."""

    def __init__(self, device: DeviceLike, enable: bool) -> None:
        self.device, self.enable = get_device(device), enable

    def __enter__(self) -> None:
        self.saved_setting = is_mempool_enabled(self.device)
        set_mempool_enabled(self.device, self.enable)

    def __exit__(self, *exception: object) -> None:
        set_mempool_enabled(self.device, self.saved_setting)


class _ScopedAccess:
    _get: Any
    _set: Any

    def __init__(self, target_device: DeviceLike, peer_device: DeviceLike, enable: bool) -> None:
        self.target_device, self.peer_device = _pair(target_device, peer_device)
        self.enable = enable

    def __enter__(self) -> None:
        self.saved_setting = self._get(self.target_device, self.peer_device)
        self._set(self.target_device, self.peer_device, self.enable)

    def __exit__(self, *exception: object) -> None:
        self._set(self.target_device, self.peer_device, self.saved_setting)


class ScopedPeerAccess(_ScopedAccess):
    """Apply `set_peer_access_enabled` inside a `with` block."""

    _get, _set = staticmethod(is_peer_access_enabled), staticmethod(set_peer_access_enabled)


class ScopedMempoolAccess(_ScopedAccess):
    """Apply `set_mempool_access_enabled` inside a `with` block."""

    _get, _set = staticmethod(is_mempool_access_enabled), staticmethod(set_mempool_access_enabled)
