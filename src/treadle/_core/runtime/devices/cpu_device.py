"""The CPU as a device. Its work is finished when a call returns."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle._core.errors import ArgumentValueError
from treadle._core.runtime.devices import gpus, memory, recordings
from treadle._core.runtime.devices import graph_nodes as nodes
from treadle._core.runtime.devices.allocators import Allocator, OwningAllocator
from treadle._core.runtime.devices.device import Body, Device, LaunchSettings, MemoryKind, Program, Span
from treadle._core.settings.registry import is_checked
from treadle._core.settings.scopes import global_values

if TYPE_CHECKING:
    from treadle._core import ir
    from treadle._core.runtime.devices.cpu_graph import CpuGraph

_FILL_RUN_BYTES = 1 << 18


class CpuDevice(Device):
    target = "cpu"
    is_cpu = True

    @property
    def total_memory(self) -> int:
        """The bytes of main memory; zero where the system does not say."""
        return _memory_bytes("SC_PHYS_PAGES")

    @property
    def free_memory(self) -> int:
        """The bytes of main memory that are not in use; zero where the system does not say."""
        return _memory_bytes("SC_AVPHYS_PAGES")

    def allocate(self, size: int) -> tuple[int, Any]:
        try:
            block = np.empty(size + memory.ALIGNMENT, np.uint8)
        except ValueError:  # More than an address can hold.
            raise MemoryError from None
        start = ctypes.addressof(ctypes.c_char.from_buffer(block))  # type: ignore[arg-type]
        return start + -start % memory.ALIGNMENT, block

    @functools.cached_property
    def default_allocator(self) -> Allocator:
        return OwningAllocator(self.allocate, MemoryKind.HOST)

    @functools.cached_property
    def pinned_allocator(self) -> Allocator:
        """Without a GPU, its memory is ordinary."""
        return OwningAllocator(lambda size: next(iter(gpus.devices()), self).allocate_pinned(size), MemoryKind.PINNED)

    def get_allocator(self, pinned: bool = False) -> Allocator:
        return self.pinned_allocator if pinned else self.default_allocator

    def copy(self, dest: Span, src: Span, stream: Any = None, origin: Any = None) -> None:
        if recordings.active and (recording := self.recording):
            recording.add(nodes.CopyNode(self, dest, src, origin))
        elif dest.is_dense and src.is_dense:
            ctypes.memmove(dest.ptr, src.ptr, dest.shape[0] * dest.element_size)
        else:
            target, source = memory.host_view(dest), memory.host_view(src)
            if dest.strides != src.strides and np.may_share_memory(target, source):  # NumPy would copy in place.
                source = source.copy()
            target[...] = source

    def fill(self, dest: Span, element: bytes, origin: Any = None) -> None:
        if recordings.active and (recording := self.recording):
            recording.add(nodes.FillNode(self, dest, element, origin))
        elif not dest.is_dense:
            view = memory.host_view(dest)
            view[...] = np.frombuffer(element, view.dtype)
        elif element.count(element[0]) == len(element):
            ctypes.memset(dest.ptr, element[0], dest.shape[0] * len(element))
        else:
            # NumPy copies elements of odd sizes one by one, so this repeats a run that fits in the cache.
            run = element * min(dest.shape[0], 1 + _FILL_RUN_BYTES // len(element))
            end = dest.ptr + dest.shape[0] * len(element)
            for start in range(dest.ptr, end, len(run)):
                ctypes.memmove(start, run, min(len(run), end - start))

    def call(self, action: Body) -> None:
        """Do some host work now, or during a capture, at this point of each replay."""
        if recording := self.recording:
            recording.add(nodes.HostCallNode(action))
        else:
            action()

    def synchronize(self) -> None:
        """Launches have finished already. Programs call this before they time some, so no draft may be left."""
        if queue := sys.modules.get("treadle._core.cpu.compile_queue"):
            queue.replace_drafts()

    def block_width(self, requested: int | None, module_default: int) -> int:
        return (requested or module_default) if global_values["enable_cpu_blocks"] else 1

    def new_program(self, kernel: ir.Kernel, options: Mapping[str, Any], identity: str | None = None) -> Program:
        """With an `identity`, which must stand for the IR and the options, `recall` finds it in later runs."""
        from treadle._core import cpu  # LLVM is slow to load, and a program that only makes arrays never needs it.
        from treadle._core.ir.grid import uses_grid
        from treadle._core.runtime.cache import kernel_cache

        if is_checked(options):
            from treadle._core.cpu.checking import checked_program

            return checked_program(kernel, options, kernel_cache())
        if uses_grid(kernel.function):
            from treadle._core.cpu.launch.grid import GridProgram

            return GridProgram(kernel, options, kernel_cache())
        return cpu.Program(cpu.Subject(lambda: kernel, options, kernel_cache(), identity), options, kernel_cache())

    def recall(self, identity: str, lower: Callable[[], ir.Kernel], options: Mapping[str, Any]) -> Program | None:
        """The program that an earlier run has left in the cache. It calls `lower` only for what that lacks."""
        from treadle._core import cpu
        from treadle._core.runtime.cache import kernel_cache

        subject = cpu.Subject(lower, options, kernel_cache(), identity)
        return (
            cpu.Program(subject, options, kernel_cache())
            if subject.notes.are_stored and not is_checked(options)
            else None
        )

    def launch(self, program: Program, block: bytes, settings: LaunchSettings, arguments: Any) -> None:
        if settings.stream is not None:
            raise ArgumentValueError("a launch on the CPU cannot have a stream")
        if settings.config is not None and hasattr(program, "configured"):
            program = program.configured(settings.config)
        if recording := self.recording:
            program.start(block)
            recording.add(nodes.launch_node(self, program, block, settings, arguments))
        else:
            program.launch(block)

    def begin_capture(self, stream: Any, external: bool, mode: int) -> None:
        if self.is_capturing:
            raise RuntimeError("a capture is already in progress on the CPU")
        if external or stream is not None:
            raise ArgumentValueError("a capture on the CPU cannot be external or have a stream")
        recordings.active.append(recordings.Recording(self))

    def end_capture(self, stream: Any) -> tuple[CpuGraph, recordings.Recording]:
        from treadle._core.runtime.devices.cpu_graph import CpuGraph

        recording = self.recording
        if recording is None:
            raise RuntimeError("no capture is in progress on the CPU in this thread")
        recordings.active.remove(recording)
        return CpuGraph(self, recording.nodes()), recording

    def capture_if(self, condition: Span, then: Body | None, otherwise: Body | None, stream: Any) -> None:
        for body in filter(None, (then, otherwise)):
            body()

    def capture_while(self, condition: Span, body: Body, stream: Any) -> None:
        body()


def _memory_bytes(pages: str) -> int:
    return os.sysconf(pages) * os.sysconf("SC_PAGE_SIZE") if pages in getattr(os, "sysconf_names", ()) else 0


CPU = CpuDevice("cpu", "CPU")
