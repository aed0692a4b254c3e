"""Copies and fills that involve a GPU. The driver moves runs of bytes; a kernel gathers and scatters the rest."""

from __future__ import annotations

import math
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle._core.runtime.cuda.helpers import run_helper
from treadle._core.runtime.cuda.streams import Stream, require
from treadle._core.runtime.devices import memory
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Device, MemoryKind, Span

if TYPE_CHECKING:
    from treadle._core.runtime.cuda.device import CudaDevice

_PATTERN_BYTES = 256
_COPY = struct.Struct(f"QQq5q5q5q{_PATTERN_BYTES}s")  # `Copy` in copy_strided.cu
_FILLS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}


def _size(span: Span) -> int:
    return math.prod(span.shape) * span.element_size


def _row_major(span: Span) -> tuple[int, ...]:
    return tuple(span.element_size * math.prod(span.shape[axis + 1 :]) for axis in range(len(span.shape)))


def _is_packed(span: Span) -> bool:
    return span.strides == (span.element_size,) or all(
        n == 1 or step == dense for n, step, dense in zip(span.shape, span.strides, _row_major(span), strict=True)
    )


def _packed_like(span: Span, device: Device) -> Span:
    address, owner = device.allocate(_size(span))
    return span._replace(device=device, ptr=address, strides=_row_major(span), owner=owner)


def _overlap(one: Span, other: Span) -> bool:
    (low, high), (other_low, other_high) = (memory.byte_range(s.shape, s.strides, s.element_size) for s in (one, other))
    return one.ptr + low < other.ptr + other_high and other.ptr + other_low < one.ptr + high


class Transfers:
    def __init__(self, device: CudaDevice) -> None:
        self.device = device

    def copy(self, dest: Span, src: Span, stream: Any) -> None:
        """A given stream may be on either side's GPU; the caller then sees to the order of the work."""
        if stream is not None:
            require(Stream, stream)
            with stream.device.using(stream):
                stream.device.transfers._copy(dest, src)
        elif src.device.is_cuda and src.device is not self.device:
            self.device.stream.wait_stream(src.device.stream)
            self._copy(dest, src)
            src.device.stream.wait_stream(self.device.stream)
        else:
            if self.is_pageable(dest) and not self.device.may_be_capturing:
                # As in Warp, `numpy()` shows the work of every blocking stream. The null stream waits for them.
                self.device.stream.wait_stream(self.device.null_stream)
            self._copy(dest, src)

    def is_pageable(self, span: Span) -> bool:
        return span.device is CPU and self.device.memory_kind(span.ptr) is not MemoryKind.PINNED

    def _copy(self, dest: Span, src: Span) -> None:
        device = self.device
        device.keep_for_graphs(dest, src)
        is_local = dest.device is src.device is device
        if is_local and _overlap(dest, src):
            between = _packed_like(src, device)
            self._copy(between, src)
            self._copy(dest, between)
        elif _is_packed(dest) and _is_packed(src):
            self._copy_bytes(dest, src)
        elif is_local:
            self._copy_strided(dest, src)
        elif any(span.device is CPU and not _is_packed(span) for span in (dest, src)) and device.stream.is_capturing:
            self._copy_through_device(dest, src)
        elif not _is_packed(src):
            between = _packed_like(src, src.device)
            self._rearrange(between, src)
            self._copy(dest, between)
            self._hold(between)
        else:
            between = _packed_like(dest, dest.device)
            self._hold(between, before_use=True)
            self._copy_bytes(between, src)
            self._rearrange(dest, between)

    def _copy_through_device(self, dest: Span, src: Span) -> None:
        """The host cannot gather or scatter for a graph. So all the bytes between its elements travel too."""
        host = dest if dest.device is CPU else src
        low, high = memory.byte_range(host.shape, host.strides, host.element_size)
        whole = host._replace(ptr=host.ptr + low, shape=(high - low,), strides=(1,), element_size=1)
        between = _packed_like(whole, self.device)
        elements = host._replace(device=self.device, ptr=between.ptr - low, owner=between.owner)
        self._copy_bytes(between, whole)
        if host is src:
            self._copy(dest, elements)
        else:
            self._copy(elements, src)
            self._copy_bytes(whole, between)

    def _hold(self, between: Span, before_use: bool = False) -> None:
        """Memory from another GPU's pool is ready, and freed, in the order of that GPU's stream."""
        if between.device.is_cuda and between.device is not self.device:
            streams = (self.device.stream, between.device.stream)
            Stream.wait_stream(*(streams if before_use else streams[::-1]))

    def _rearrange(self, dest: Span, src: Span) -> None:
        """A strided copy within one device, in the order of this device's stream."""
        stream, where = self.device.stream, dest.device
        if where.is_cuda:
            where.stream.wait_stream(stream)
            where.transfers.copy(dest, src, None)  # type: ignore[attr-defined]
            stream.wait_stream(where.stream)
        else:
            stream.synchronize()
            np.copyto(memory.host_view(dest), memory.host_view(src))

    def _copy_bytes(self, dest: Span, src: Span) -> None:
        device, stream, size = self.device, self.device.stream, _size(dest)
        mirrors = getattr(device.recording, "mirrors", None)
        target, source = (
            mirrors.address_for(span.ptr, size, span is dest) if mirrors and self.is_pageable(span) else span.ptr
            for span in (dest, src)
        )
        device.cu.cuMemcpyAsync(target, source, size, stream.cuda_stream)
        # Only pinned memory is for the user to wait on. The driver has taken other host memory when the call returns.
        if self.is_pageable(dest) and not stream.is_capturing:
            stream.synchronize()

    def _copy_strided(self, dest: Span, src: Span, pattern: bytes = b"") -> None:
        size, padding = dest.element_size, 4 - len(dest.shape)
        word = math.gcd(8, size, dest.ptr, src.ptr, *dest.strides, *src.strides)
        shape = (*(1,) * padding, *dest.shape, size // word)
        strides = (number for span in (dest, src) for number in (*(0,) * padding, *span.strides, word))
        arguments = _COPY.pack(dest.ptr, src.ptr, word, *shape, *strides, pattern)
        run_helper("copy_strided", self.device.stream, math.prod(shape), arguments)

    def fill(self, dest: Span, element: bytes) -> None:
        device = self.device
        device.keep_for_graphs(dest)
        for size, function in _FILLS.items() if _is_packed(dest) else ():
            if element == element[:size] * (len(element) // size) and dest.ptr % size == 0:
                word = int.from_bytes(element[:size], "little")
                getattr(device.cu, function)(dest.ptr, word, _size(dest) // size, device.stream.cuda_stream)
                return
        for start in range(0, len(element), _PATTERN_BYTES):
            pattern = element[start : start + _PATTERN_BYTES]
            part = dest._replace(ptr=dest.ptr + start, element_size=len(pattern))
            self._copy_strided(part, part._replace(ptr=0, strides=(0,) * len(dest.shape)), pattern)
