"""Allocators: objects that hand out raw memory, and take it back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from treadle._core.errors import ArgumentValueError


@runtime_checkable
class Allocator(Protocol):
    """What `set_device_allocator` takes. Both methods are called with the device's CUDA context current."""

    def allocate(self, size_in_bytes: int) -> int:
        """The address of that many new bytes."""

    def deallocate(self, ptr: int, size_in_bytes: int) -> None:
        """Take back what `allocate` gave. Work that uses it may still be waiting on a stream."""


class OwningAllocator:
    """An `Allocator` over a function that gives an address, and an owner that frees it when it is collected."""

    def __init__(self, allocate: Callable[[int], tuple[int, Any]], memory_kind: Any) -> None:
        self._allocate, self.memory_kind = allocate, memory_kind
        self._owners: dict[int, Any] = {}

    def allocate(self, size_in_bytes: int) -> int:
        """The address of this many new bytes, or 0 for none."""
        if size_in_bytes < 0:
            raise ArgumentValueError(f"cannot allocate {size_in_bytes} bytes")
        if size_in_bytes == 0:
            return 0
        ptr, owner = self._allocate(size_in_bytes)
        self._owners[ptr] = owner
        return ptr

    def deallocate(self, ptr: int, size_in_bytes: int) -> None:
        """Free what `allocate` gave."""
        if ptr and self._owners.pop(ptr, None) is None:
            raise ArgumentValueError(f"this allocator did not give the address {ptr:#x}, or has taken it back already")
