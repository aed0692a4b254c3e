"""The memory of one GPU: allocation, its pool, and access from other GPUs."""

from __future__ import annotations

import functools
import numbers
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle._core.cuda.driver import api, cu
from treadle._core.cuda.errors import CudaError
from treadle._core.errors import ArgumentTypeError
from treadle._core.runtime.cuda import recycling
from treadle._core.runtime.cuda.releases import outside_graphs
from treadle._core.runtime.devices import gpus
from treadle._core.runtime.devices.allocators import Allocator
from treadle._core.runtime.devices.device import Device, MemoryKind

if TYPE_CHECKING:
    from treadle._core.runtime.cuda.device import CudaDevice
    from treadle._core.runtime.cuda.streams import Stream

_ATTACHED_TO_ALL_STREAMS = 1
_PORTABLE_AND_MAPPED = 3  # pinned for, and visible to, every GPU
_THRESHOLD = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
_KEPT_IN_POOL = 1 / 8  # of the device's memory
_OF_KIND = [
    getattr(api.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    for name in ("MEMORY_TYPE", "IS_MANAGED", "MEMPOOL_HANDLE")
]


class Allocation:
    """The memory is freed when this is collected."""

    address: int
    size: int
    release: weakref.finalize
    borrowers: set[int | None] | None = None  # see `Releases.add_borrowers`


class _Recycled(Allocation):
    """It goes to the free lists, and has no `release`, unless it is lent."""

    def __init__(self, address: int, size: int, free_lists: recycling.FreeLists) -> None:
        self.address, self.size, self._free_lists = address, size, free_lists

    def __del__(self) -> None:
        if self.borrowers is None:
            self._free_lists.give(self.address, self.size)


class Memory:
    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self.peers: set[Device] = set()  # whose memory outside their pools this device may use

    def _allocated(self, function: Callable[..., Any], size: int, *arguments: Any) -> int:
        for is_retry in (False, True):
            self.device.releases.make_room(is_out_of_memory=is_retry)
            try:
                with outside_graphs():
                    return int(function(size, *arguments))
            except OverflowError:
                break
            except CudaError as error:
                if error.status != "CUDA_ERROR_OUT_OF_MEMORY":
                    raise
        raise MemoryError from None

    def allocate(self, size: int) -> tuple[int, Allocation]:
        return self.allocate_pooled(size) if self.device.is_mempool_enabled else self.allocate_plain(size)

    def allocate_pooled(self, size: int) -> tuple[int, Allocation]:
        # Pool memory from a capture would belong to the graph, be valid only during replays, and be refused in a
        # branch or loop. Plain memory has none of these limits.
        device = self.device
        if device.captures_by_handle or device.stream.is_capturing:
            return self.allocate_plain(size)
        releases = device.releases
        if size <= recycling.LARGEST and not device.chosen_streams:
            address = releases.free_lists.take(size) or self._from_pool(size)
            return address, _Recycled(address, size, releases.free_lists)
        address = self._from_pool(size)
        return address, self._owner(address, size, releases.add, releases.return_to_pool, address)

    def _from_pool(self, size: int) -> int:
        self.pool  # noqa: B018 (its first use sets it up)
        return self._allocated(self.device.cu.cuMemAllocAsync, size, self.device.stream.cuda_stream)

    def allocate_plain(self, size: int) -> tuple[int, Allocation]:
        return self._allocate_at_once(self.device.cu.cuMemAlloc, size)

    def allocate_managed(self, size: int) -> tuple[int, Allocation]:
        if not self.device.is_managed_memory_supported:
            raise RuntimeError(f"device '{self.device}' has no managed memory")
        return self._allocate_at_once(self.device.cu.cuMemAllocManaged, size, _ATTACHED_TO_ALL_STREAMS)

    def _allocate_at_once(self, function: Callable[..., Any], size: int, *arguments: Any) -> tuple[int, Allocation]:
        address = self._allocated(function, size, *arguments)
        device = self.device
        return address, self._owner(address, size, device.releases.add_when_idle, device.cu.cuMemFree, address)

    def allocate_from(self, allocator: Allocator, size: int) -> tuple[int, Allocation]:
        with self.device.context_guard, outside_graphs():
            address = allocator.allocate(size)
        if not address:
            raise MemoryError
        if not isinstance(address, numbers.Integral) or address < 0:
            raise ArgumentTypeError(
                f"an allocator must give an address as an integer, but {allocator!r} gave {address!r}"
            )
        owner = self._owner(int(address), size, self.device.releases.add, self._return_to, allocator, address, size)
        return owner.address, owner

    def _return_to(self, allocator: Allocator, address: int, size: int) -> None:
        with self.device.context_guard:
            allocator.deallocate(address, size)

    def _owner(self, address: int, size: int, release_with: Callable[..., weakref.finalize], *call: Any) -> Allocation:
        owner = Allocation()
        owner.address, owner.size, owner.release = address, size, release_with(owner, *call)
        self.device.keep_for_graphs(owner)
        return owner

    def lend(self, owner: object, stream: Stream | None) -> None:
        """Another library will use the memory, on that stream if it has said so. It is freed after that work."""
        if not isinstance(owner, Allocation) or (stream is not None and stream.is_blocking):
            return
        if owner.borrowers is None:
            releases, owner.borrowers = self.device.releases, set()
            if isinstance(owner, _Recycled):
                owner.release = releases.add(owner, releases.return_to_pool, owner.address)
            releases.add_borrowers(owner.release, owner.borrowers, owner.size)
        owner.borrowers.add(stream.cuda_stream if stream is not None and self.device.is_lasting(stream) else None)

    def allocate_pinned(self, size: int) -> tuple[int, Allocation]:
        device, owner = self.device, Allocation()
        address = self._allocated(device.cu.cuMemHostAlloc, size, _PORTABLE_AND_MAPPED)
        owner.address, owner.size = address, size
        owner.release = device.releases.add_when_idle(owner, device.cu.cuMemFreeHost, address, users=gpus.devices())
        return address, owner

    def ordinal_at(self, address: int) -> int | None:
        """The number of the GPU that has this memory; None for memory of the host."""
        if self.kind_at(address) in (MemoryKind.PINNED, MemoryKind.UNKNOWN):
            return None
        asked = [api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
        return int(self.device.cu.cuPointerGetAttributes(1, asked, address)[0])

    def kind_at(self, address: int) -> MemoryKind:
        where, is_managed, pool = map(int, self.device.cu.cuPointerGetAttributes(len(_OF_KIND), _OF_KIND, address))
        if is_managed:
            return MemoryKind.CUDA_MANAGED
        if where == api.CUmemorytype.CU_MEMORYTYPE_DEVICE:
            return MemoryKind.CUDA_MEMPOOL if pool else MemoryKind.CUDA_DEVICE
        return MemoryKind.PINNED if where == api.CUmemorytype.CU_MEMORYTYPE_HOST else MemoryKind.UNKNOWN

    # The pool

    @functools.cached_property
    def pool(self) -> int:
        """Left as it is, it would give up its free memory at every wait, and map it again for the next temporary."""
        if not self.device.is_mempool_supported:
            raise RuntimeError(f"device '{self.device}' has no memory pool")
        with outside_graphs():
            pool = int(self.device.cu.cuDeviceGetDefaultMemPool(self.device.handle))
            if not int(cu.cuMemPoolGetAttribute(pool, _THRESHOLD)):  # Otherwise another library has chosen.
                kept = int(_KEPT_IN_POOL * self.device.total_memory)
                cu.cuMemPoolSetAttribute(pool, _THRESHOLD, api.cuuint64_t(kept))
        return pool

    def pool_attribute(self, name: str) -> int:
        return int(cu.cuMemPoolGetAttribute(self.pool, getattr(api.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")))

    def set_release_threshold(self, size: int) -> None:
        cu.cuMemPoolSetAttribute(self.pool, _THRESHOLD, api.cuuint64_t(size))

    # Other devices

    def reaches(self, other: Any) -> bool:
        """Whether this device's kernels can use what the other allocates now."""
        if other is self.device or not other.is_cuda:
            return other is self.device
        return other.memory.pool_is_open_to(self.device) if other.is_mempool_enabled else other in self.peers

    def could_reach(self, other: CudaDevice) -> bool:
        return other is self.device or bool(cu.cuDeviceCanAccessPeer(self.device.handle, other.handle))

    def set_peer(self, other: CudaDevice, enable: bool) -> None:
        if enable:
            self.device.cu.answer("cuCtxEnablePeerAccess", other.context, 0, unless="PEER_ACCESS_ALREADY_ENABLED")
            self.peers.add(other)
        else:
            self.device.cu.answer("cuCtxDisablePeerAccess", other.context, unless="PEER_ACCESS_NOT_ENABLED")
            self.peers.discard(other)

    def pool_is_open_to(self, other: CudaDevice) -> bool:
        access = _access(other, False)  # It owns the memory of its `location`.
        return bool(cu.cuMemPoolGetAccess(self.pool, access.location))

    def open_pool_to(self, other: CudaDevice, enable: bool) -> None:
        cu.cuMemPoolSetAccess(self.pool, [_access(other, enable)], 1)


def _access(device: CudaDevice, enable: bool) -> Any:
    access = api.CUmemAccessDesc()
    access.location.type, access.location.id = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal
    access.flags = getattr(api.CUmemAccess_flags, f"CU_MEM_ACCESS_FLAGS_PROT_{'READWRITE' if enable else 'NONE'}")
    return access
