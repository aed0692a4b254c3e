"""A GPU as a device. It works in its primary context, which it shares with PyTorch, CuPy and the CUDA runtime."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from treadle._core.cuda import driver
from treadle._core.cuda.driver import cu
from treadle._core.cuda.errors import CudaError
from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.cuda import graphs, support
from treadle._core.runtime.cuda.faults import FaultRecord
from treadle._core.runtime.cuda.foreign_graphs import ForeignGraphs
from treadle._core.runtime.cuda.memory import Memory
from treadle._core.runtime.cuda.releases import Releases
from treadle._core.runtime.cuda.streams import Stream
from treadle._core.runtime.cuda.transfers import Transfers
from treadle._core.runtime.devices import graph_nodes as nodes
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.devices.allocators import Allocator, OwningAllocator
from treadle._core.runtime.devices.device import Body, Device, LaunchSettings, MemoryKind, Span
from treadle._core.runtime.devices.lookup import get_device
from treadle._core.settings import scopes

if TYPE_CHECKING:
    from treadle._core import ir
    from treadle._core.cuda.target import Target
    from treadle._core.runtime.cuda.program import CudaProgram

_TEXT_BYTES = 256


def open_devices() -> tuple[list[CudaDevice], str]:
    """Those that Treadle can use, and what is wrong with the others."""
    support.check_driver()
    cu.cuInit(0)
    use_pools = scopes.read_once("enable_mempools_at_init")
    found = [CudaDevice(ordinal, use_pools) for ordinal in range(cu.cuDeviceGetCount())]
    problems = [
        f"{each} {each.name} is sm_{each.arch}, but {x}" for each in found if (x := support.problem_with(each.arch))
    ]
    usable = [each for each in found if not support.problem_with(each.arch)]
    return usable, "; ".join(problems) if found else "the NVIDIA driver reports no devices"


def _text(buffer: bytes) -> str:
    return buffer.partition(b"\0")[0].decode(errors="replace")


class CudaDevice(Device):
    """Finding one is cheap. Its context, which takes time and memory, is made when it is first used."""

    target = "cuda"
    is_cuda = is_primary = is_cubin_supported = True

    def __init__(self, ordinal: int, use_pool: bool) -> None:
        self.ordinal = ordinal
        self.handle = int(cu.cuDeviceGet(ordinal))
        super().__init__(f"cuda:{ordinal}", _text(cu.cuDeviceGetName(_TEXT_BYTES, self.handle)))
        self.arch = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.sm_count = self.attribute("MULTIPROCESSOR_COUNT")
        self.max_shared_memory_per_block = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.is_uva = bool(self.attribute("UNIFIED_ADDRESSING"))
        self.is_mempool_supported = bool(self.attribute("MEMORY_POOLS_SUPPORTED"))
        self.is_mempool_enabled = self.is_mempool_supported and use_pool
        self.is_managed_memory_supported = bool(self.attribute("MANAGED_MEMORY"))
        self.is_concurrent_managed_access_supported = bool(self.attribute("CONCURRENT_MANAGED_ACCESS"))
        self.uuid = f"GPU-{uuid.UUID(bytes=cu.cuDeviceGetUuid(self.handle).bytes)}"
        self.pci_bus_id = _text(cu.cuDeviceGetPCIBusId(_TEXT_BYTES, self.handle))
        self.memory, self.releases, self.foreign_graphs = Memory(self), Releases(self), ForeignGraphs(self)
        self.default_allocator = OwningAllocator(self.memory.allocate_plain, MemoryKind.CUDA_DEVICE)
        pooled = OwningAllocator(self.memory.allocate_pooled, MemoryKind.CUDA_MEMPOOL)
        self.mempool_allocator = pooled if self.is_mempool_supported else None
        self.transfers = Transfers(self)
        self.captures_by_handle: dict[int, graphs.Capture] = {}  # of the stream that began each
        self.chosen_streams: dict[threading.Thread, Stream] = {}
        self._shared: Stream | None = None
        self._reserved: dict[threading.Thread, Stream] = {}  # in its place, for threads that capture

    def __eq__(self, other: object) -> bool:
        return get_device("cuda") is self if isinstance(other, str) and other == "cuda" else super().__eq__(other)

    __hash__ = Device.__hash__

    def attribute(self, name: str) -> int:
        return driver.device_attribute(self.handle, name)

    @functools.cached_property
    def cu(self) -> driver.ContextDriver:
        """The driver, in this device's context."""
        return driver.ContextDriver(int(cu.cuDevicePrimaryCtxRetain(self.handle)))

    @property
    def context(self) -> int:
        return self.cu.context

    @property
    def has_context(self) -> bool:
        return "cu" in vars(self)

    def make_current(self) -> None:
        """Make this device's context the calling thread's, for other code that calls CUDA."""
        cu.cuCtxSetCurrent(self.context)

    @property
    @contextlib.contextmanager
    def context_guard(self) -> Iterator[None]:
        earlier = int(cu.cuCtxGetCurrent())
        self.make_current()
        try:
            yield
        finally:
            if earlier:
                cu.cuCtxSetCurrent(earlier)

    @functools.cached_property
    def faults(self) -> FaultRecord:
        return FaultRecord(self)

    def raise_fault(self) -> None:
        """After a wait: raise what a finished kernel has reported, if anything."""
        if "faults" in vars(self):
            self.faults.raise_first()

    def synchronize(self) -> None:
        if self.is_capturing or (self.chosen_streams and self.stream.is_capturing):
            raise RuntimeError(f"cannot wait for device '{self}' while it captures a graph")
        if self.has_context and self.may_be_capturing:  # Waiting for the context would spoil another thread's capture.
            self.stream.synchronize()
        elif self.has_context:
            self.releases.wait_for_device()
            self.raise_fault()

    def flush_output_at_exit(self) -> None:
        """The driver writes what kernels have printed when the host waits for them, and not when the process ends."""
        atexit.unregister(self._flush_output)
        atexit.register(self._flush_output, os.getpid())

    def _flush_output(self, process: int) -> None:
        if os.getpid() == process:
            with contextlib.suppress(CudaError):
                self.cu.cuCtxSynchronize()

    # Streams

    @property
    def stream(self) -> Stream:
        """The calling thread's. Threads that have chosen none share one."""
        if self.chosen_streams and (chosen := self.chosen_streams.get(threading.current_thread())):
            return chosen
        return self._default_stream()

    @stream.setter
    def stream(self, stream: Stream) -> None:
        self.set_stream(stream)

    def _default_stream(self) -> Stream:
        if self._reserved and (reserved := self._reserved.get(threading.current_thread())):
            return reserved
        self._shared = self._shared or Stream(self)
        return self._shared

    @functools.cached_property
    def null_stream(self) -> Stream:
        """CUDA's default stream. It waits for, and holds up, every stream that is not non-blocking."""
        return Stream(self, cuda_stream=0)

    def stream_at(self, handle: int) -> Stream:
        """The stream with a handle that another library has given."""
        return self.stream if handle == self.stream.cuda_stream else Stream(self, cuda_stream=handle)

    def _stream_of_torch(self) -> Any:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return cuda.current_stream(self.ordinal) if cuda is not None and cuda.is_initialized() else None

    @property
    def torch_stream(self) -> Stream | None:
        """PyTorch's current stream in this thread, if it has started to use CUDA."""
        theirs = self._stream_of_torch()
        return None if theirs is None else self.stream_at(theirs.cuda_stream)

    def is_lasting(self, stream: Stream) -> bool:
        """Whether another library's stream is known never to be destroyed, as those of PyTorch's pool are.

        The id of a stream that PyTorch only wraps is its handle.
        """
        theirs = self._stream_of_torch()
        return theirs is not None and stream.cuda_stream == theirs.cuda_stream != theirs.stream_id

    def set_stream(self, stream: Stream | None, sync: bool = True) -> None:
        """Send this thread's later work to `stream`, or for None to the shared one.

        With `sync`, that work waits for what the current stream has been given.
        """
        old, thread = self.stream, threading.current_thread()
        new = self._default_stream() if stream is None else self.own_stream(stream)
        if sync:
            new.wait_stream(old)
        self.releases.note_use(old)
        if new is self._default_stream():
            self.chosen_streams.pop(thread, None)
        else:
            self.chosen_streams[thread] = new

    @contextlib.contextmanager
    def using(self, stream: Stream, sync_enter: bool = False, sync_exit: bool = False) -> Iterator[None]:
        """As `ScopedStream`, but it leaves alone the default device, which all threads share."""
        if (sync_enter or sync_exit) and stream.is_capturing and not self.stream.is_capturing:
            sync_enter = sync_exit = False  # A graph cannot be ordered with what runs now; trying would spoil it.
        earlier = self.chosen_streams.get(threading.current_thread())
        self.set_stream(stream, sync_enter)
        try:
            yield
        finally:
            self.set_stream(earlier, sync_exit)

    def reserve_stream(self) -> None:
        """Before a capture: leave the shared stream to this thread, and give the others one that follows it."""
        if threading.current_thread() not in self._reserved:
            own, others = self._default_stream(), Stream(self)
            others.wait_stream(own)
            self._reserved[threading.current_thread()], self._shared = own, others

    def share_stream(self) -> None:
        """Undo `reserve_stream`, once this thread's last capture has ended."""
        thread = threading.current_thread()
        if not any(each.thread is thread and not each.external for each in self.captures_by_handle.values()):
            own = self._reserved.pop(thread)
            own.wait_stream(self._default_stream())
            self._shared = own

    def own_stream(self, stream: Any) -> Stream:
        """A stream that was given for work on this device; for None, the current one."""
        if stream is None:
            return self.stream
        if not isinstance(stream, Stream):
            raise ArgumentTypeError(f"expected a wp.Stream, got {type(stream).__name__}")
        if stream.device is not self:
            raise ArgumentValueError(f"the stream is on device '{stream.device}', not on '{self}'")
        return stream

    # Memory

    def allocate(self, size: int) -> tuple[int, Any]:
        return self.memory.allocate(size)

    def allocate_array(self, size: int) -> tuple[int, Any]:
        allocator = self.custom_allocator
        return self.allocate(size) if allocator is None else self.memory.allocate_from(allocator, size)

    @property
    def current_allocator(self) -> Allocator:
        """The device's own allocator that is in use, or would be without the user's."""
        return (self.is_mempool_enabled and self.mempool_allocator) or self.default_allocator

    def get_allocator(self, pinned: bool = False) -> Allocator:
        return self.current_allocator if self.custom_allocator is None else self.custom_allocator

    def allocate_pinned(self, size: int) -> tuple[int, Any]:
        return self.memory.allocate_pinned(size)

    def clear_with(self, owner: object, ptr: int, size: int, then: Body) -> None:
        def clear() -> None:
            # What blocking streams are given next comes after the null stream's work.
            self.cu.cuMemsetD8Async(ptr, 0, size, self.releases.after_all_work().cuda_stream)
            self.stream.follow(self.null_stream)
            then()

        self.releases.add(owner, clear)

    def memory_kind(self, ptr: int) -> MemoryKind:
        return self.memory.kind_at(ptr)

    @property
    def total_memory(self) -> int:
        return self.cu.cuMemGetInfo()[1]

    @property
    def free_memory(self) -> int:
        return self.cu.cuMemGetInfo()[0]

    def can_access(self, other: Device | str) -> bool:
        return self.memory.reaches(get_device(other))

    def copy(self, dest: Span, src: Span, stream: Any = None, origin: Any = None) -> None:
        chosen = recordings.active and (stream or self.stream)
        if isinstance(chosen, Stream) and (capture := self.capture_of(chosen.cuda_stream)):
            with graphs.adding(capture, node := nodes.CopyNode(self, dest, src, origin), chosen):
                self.transfers.copy(dest, src, stream)
            capture.add(node)
        else:
            self.transfers.copy(dest, src, stream)

    def download(self, address: int, ptr: int, size: int) -> bool:
        if self.may_be_capturing:
            return False
        self.releases.wait_for_device()
        self.cu.cuMemcpyAsync(address, ptr, size, (stream := self.stream).cuda_stream)
        stream.synchronize()
        return True

    def fill(self, dest: Span, element: bytes, origin: Any = None) -> None:
        if recordings.active and (capture := self.capture_of(self.stream.cuda_stream)):
            with graphs.adding(capture, node := nodes.FillNode(self, dest, element, origin), self.stream):
                self.transfers.fill(dest, element)
            capture.add(node)
        else:
            self.transfers.fill(dest, element)

    # Kernels

    def get_cuda_compile_arch(self) -> int:
        """The architecture that kernels are compiled for, under the global options."""
        return self.target_for(scopes.global_values).arch

    def target_for(self, options: Mapping[str, Any]) -> Target:
        from treadle._core.cuda.target import choose_target

        return choose_target(options, self.arch, driver.version())

    def block_width(self, requested: int | None, module_default: int) -> int:
        return requested or module_default

    def new_program(self, kernel: ir.Kernel, options: Mapping[str, Any]) -> CudaProgram:
        from treadle._core.runtime.cuda.program import (
            CudaProgram,  # A program that only makes arrays needs no compiler.
        )

        return CudaProgram(self, kernel, options)

    def launch(self, program: Any, block: bytes, settings: LaunchSettings, arguments: Any) -> None:
        if recordings.active and (capture := self.capture_of((stream := program.stream_for(settings)).cuda_stream)):
            with graphs.adding(capture, node := nodes.launch_node(self, program, block, settings, arguments), stream):
                program.launch(block, settings)
            capture.add(node)
        else:
            program.launch(block, settings)

    # Graphs

    @property
    def captures(self) -> dict[Stream, graphs.Capture]:
        """The captures in progress, by the stream that began each."""
        return {capture.stream: capture for capture in self.captures_by_handle.values()}

    def capture_of(self, stream: int) -> recordings.Recording | None:
        """The capture that takes the work of a stream, which may have joined one from another stream or GPU."""
        if stream in self.captures_by_handle:
            return self.captures_by_handle[stream]
        begun = [each for each in (*recordings.of_this_thread(), *recordings.active) if each.device.is_cuda]
        return begun[0] if begun and Stream(self, cuda_stream=stream).is_capturing else None

    @property
    def recording(self) -> recordings.Recording | None:
        if not (recordings.active and self.has_context):
            return None
        return self.capture_of(self.stream.cuda_stream) or super().recording

    @property
    def may_be_capturing(self) -> bool:
        """Whether any thread is known to capture, for Treadle or for another library."""
        if self.captures_by_handle or self.is_null_stream_blocked:
            return True
        if (theirs := self.torch_stream) and theirs.is_capturing:
            return True
        return any(stream.is_capturing for thread, stream in self.chosen_streams.copy().items() if thread.is_alive())

    @property
    def is_null_stream_blocked(self) -> bool:
        """While a blocking stream captures, any use of the null stream spoils that capture."""
        return self.cu.answer("cuStreamIsCapturing", 0, unless="STREAM_CAPTURE_IMPLICIT") is None

    @property
    def has_conditional_graphs(self) -> bool:
        return driver.version() >= graphs.CONDITIONS_SINCE

    def keep_for_graphs(self, *objects: Any, stream: Stream | None = None) -> None:
        """If the stream captures, the objects live as long as the graph."""
        if recording := self.recording:
            recording.kept += objects
        elif stream is not None or self.chosen_streams:
            self.foreign_graphs.keep(stream or self.stream, objects)

    def begin_capture(self, stream: Any, external: bool, mode: int) -> None:
        graphs.begin(self.own_stream(stream), external, mode)

    def end_capture(self, stream: Any) -> tuple[graphs.CudaGraph, recordings.Recording]:
        return graphs.end(self.own_stream(stream))

    def capture_if(self, condition: Span, then: Body | None, otherwise: Body | None, stream: Any) -> None:
        graphs.add_if(self.own_stream(stream), condition, then, otherwise)

    def capture_while(self, condition: Span, body: Body, stream: Any) -> None:
        graphs.add_while(self.own_stream(stream), condition, body)
