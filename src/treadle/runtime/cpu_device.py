"""The CPU as a device. Its work is finished when a call returns."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import ArgumentValueError
from treadle.runtime import memory
from treadle.runtime.device import Device, LaunchSettings, Program, Span
from treadle.settings.scopes import global_values

if TYPE_CHECKING:
    from treadle import ir


class CpuDevice(Device):
    target = "cpu"
    is_cpu = True

    def allocate(self, size: int) -> tuple[int, Any]:
        try:
            block = np.empty(size + memory.ALIGNMENT, np.uint8)
        except ValueError:  # More than an address can hold.
            raise MemoryError from None
        start = ctypes.addressof(ctypes.c_char.from_buffer(block))  # type: ignore[arg-type]
        return start + -start % memory.ALIGNMENT, block

    def copy(self, dest: Span, src: Span, stream: Any = None) -> None:
        if dest.is_dense and src.is_dense:
            ctypes.memmove(dest.ptr, src.ptr, dest.shape[0] * dest.element_size)
        else:
            memory.host_view(dest)[...] = memory.host_view(src)

    def fill(self, dest: Span, element: bytes) -> None:
        if dest.is_dense and element.count(element[0]) == len(element):
            ctypes.memset(dest.ptr, element[0], dest.shape[0] * dest.element_size)
        else:
            view = memory.host_view(dest)
            view[...] = np.frombuffer(element, view.dtype)

    def synchronize(self) -> None:
        """There is never anything to wait for."""

    def block_width(self, requested: int | None, module_default: int) -> int:
        return (requested or module_default) if global_values["enable_cpu_blocks"] else 1

    def build(self, kernel: ir.Kernel, options: Mapping[str, Any]) -> Program:
        from treadle import cpu  # LLVM is slow to load, and a program that only makes arrays never needs it.
        from treadle.runtime.cache import kernel_cache

        return cpu.Program(kernel, options, kernel_cache())

    def launch(self, program: Program, block: bytes, settings: LaunchSettings, arguments: Any) -> None:
        if settings.stream is not None:
            raise ArgumentValueError("a launch on the CPU cannot have a stream")
        program.launch(block)


CPU = CpuDevice("cpu", "CPU")
