"""What the runtime asks of a device. Everything that differs between the CPU and CUDA is behind `Device`."""

from __future__ import annotations

import abc
import contextlib
import enum
import struct
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import treadle as wp
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.devices.allocators import Allocator

if TYPE_CHECKING:
    from treadle._core import ir
    from treadle._core.passes.analysis.argument_use import ArgumentUse

HEADER = struct.Struct("=5q")  # Of a launch block: the number of axes, and four extents.

Body = Callable[[], None]  # Issues the work of a branch or loop.


class MemoryKind(enum.IntEnum):
    """What kind of memory holds an array."""

    __module__ = "treadle"

    UNKNOWN = 0
    HOST = 1
    PINNED = 2
    CUDA_DEVICE = 3
    CUDA_MEMPOOL = 4
    CUDA_MANAGED = 5


class Span(NamedTuple):
    """Strided elements on a device: an operand of a copy or a fill. Never empty."""

    device: Device
    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes; may be zero or negative.
    element_size: int
    owner: Any  # The memory stays valid while this lives.

    @property
    def is_dense(self) -> bool:
        """Whether the elements are one run of bytes. Contiguous arrays always come in this form."""
        return self.strides == (self.element_size,)


class Program(Protocol):
    """One kernel, built for one device."""

    @property
    def written_arrays(self) -> Collection[str]:
        """The names of the `ir.ArrayParameter`s that it may write."""

    @property
    def argument_use(self) -> ArgumentUse: ...

    def depends_on_order(self, block: bytes) -> bool:
        """Whether the threads of this launch depend on each other, and so run in order, as on Warp's CPU."""

    def launch(self, block: bytes) -> None:
        """Run on the current stream. `block` is `HEADER`, then the packed arguments."""

    def start(self, block: bytes | None = None) -> None:
        """Begin, in the background if possible, the compiling for this launch or else for `prepare`."""

    def prepare(self) -> None:
        """Do now the compiling that the first launch would do."""


class LaunchSettings(NamedTuple):
    """What a launch may ask of a device besides its size and arguments."""

    stream: Any = None
    max_blocks: int = 0
    config: Any = None  # A LaunchConfig.


def build_identity(kernel: ir.Kernel, options: Mapping[str, Any]) -> str:
    """Equal for builds that behave the same, in any process and wherever their source lies."""
    import hashlib

    from treadle._core.ir import format_function

    code = [line for line in format_function(kernel.function).splitlines() if not line.lstrip().startswith("#")]
    facts = (code, kernel.offsets, kernel.arrays, sorted(options.items()))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


class Device(abc.ABC):
    """Where arrays live and kernels run. Compares equal to its alias.

    `wp.get_device` gives one. `alias` is "cpu" or "cuda:0", `name` is the processor's, and `is_cpu` and `is_cuda` tell
    its kind. A GPU also has an `ordinal`, an `arch` such as 90, a `sm_count` and a `max_shared_memory_per_block`.
    """

    target: str  # "cpu" or "cuda": selects the options that its compiler gets.
    is_cpu = is_cuda = False

    # Properties of a GPU, with the values that Warp reports for the CPU.
    ordinal = -1
    arch = sm_count = max_shared_memory_per_block = 0
    uuid: str | None = None
    pci_bus_id: str | None = None
    is_primary = is_cubin_supported = is_uva = is_mempool_supported = is_mempool_enabled = False

    is_managed_memory_supported = is_concurrent_managed_access_supported = False
    custom_allocator: Allocator | None = None

    # Treadle has no handles between processes, and takes no plain memory of one device to be another's too.
    is_ipc_supported = False
    is_cpu_memory_access_from_gpu_supported = is_gpu_memory_access_from_cpu_supported = False
    is_cpu_gpu_atomic_supported = False

    def __init__(self, alias: str, name: str) -> None:
        self.alias = alias
        self.name = name
        # By the module's name and `build_identity`.
        self.prebuilt: dict[tuple[str, str], Callable[[Mapping[str, Any]], Program]] = {}

    @abc.abstractmethod
    def allocate(self, size: int) -> tuple[int, Any]:
        """The address of `size` > 0 uninitialised bytes, and an owner that frees them when it is collected."""

    def allocate_pinned(self, size: int) -> tuple[int, Any]:
        """As `allocate`, but host memory that this device can copy quickly."""
        return self.allocate(size)

    def allocate_array(self, size: int) -> tuple[int, Any]:
        """As `allocate`, but through the user's allocator if there is one."""
        return self.allocate(size)

    @abc.abstractmethod
    def get_allocator(self, pinned: bool = False) -> Allocator:
        """The allocator of new arrays. Only the CPU has one for pinned memory."""

    @property
    def context_guard(self) -> contextlib.AbstractContextManager[Any]:
        """Makes this device's CUDA context, if it has one, the calling thread's inside a `with` block."""
        return contextlib.nullcontext()

    def clear_with(self, owner: object, ptr: int, size: int, then: Body) -> None:
        """When `owner` is collected, zero some bytes of a GPU and call `then`. No capture records this."""
        raise NotImplementedError

    @abc.abstractmethod
    def copy(self, dest: Span, src: Span, stream: Any = None, origin: Any = None) -> None:
        """Copy between spans of one shape and element size. A copy that involves a GPU is given to the GPU.

        `origin`, here and in `fill`, is for the node that a capture makes.
        """

    @abc.abstractmethod
    def fill(self, dest: Span, element: bytes, origin: Any = None) -> None:
        """Set every element."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait for all work."""

    @abc.abstractmethod
    def block_width(self, requested: int | None, module_default: int) -> int:
        """The number of threads in a block of a launch that passed `requested` as its `block_dim`."""

    def build(self, kernel: ir.Kernel, options: Mapping[str, Any], module: str = "") -> Program:
        """A program, with the options that `settings.scopes.resolve` gives for this target."""
        ready = self.prebuilt.get((module, build_identity(kernel, options))) if self.prebuilt else None
        return self.new_program(kernel, options) if ready is None else ready(options)

    @abc.abstractmethod
    def new_program(self, kernel: ir.Kernel, options: Mapping[str, Any]) -> Program:
        """As `build`, but never one that was compiled ahead of time."""

    @abc.abstractmethod
    def launch(self, program: Program, block: bytes, settings: LaunchSettings, arguments: Any) -> None:
        """The general form of `Program.launch`. A graph that records the launch keeps `arguments` alive.

        Those are the `Launch` itself if observers were told of it, and otherwise arrays in any lists, tuples and dicts.
        """

    @property
    def recording(self) -> recordings.Recording | None:
        """The capture that takes this thread's copies, fills and launches, which then do not run."""
        if not recordings.active:
            return None
        return next((each for each in recordings.of_this_thread() if each.device is self), None)

    @property
    def is_capturing(self) -> bool:
        """Whether this thread's work on the device is recorded in a graph."""
        return self.recording is not None

    @abc.abstractmethod
    def begin_capture(self, stream: Any, external: bool, mode: int) -> None:
        """Start recording. `external` and `mode` are those of `capture_begin`."""

    @abc.abstractmethod
    def end_capture(self, stream: Any) -> tuple[Any, recordings.Recording]:
        """Stop recording. The graph has the `nodes`, and its `launch(stream)` replays them, or records them again."""

    @abc.abstractmethod
    def capture_if(self, condition: Span, then: Body | None, otherwise: Body | None, stream: Any) -> None:
        """During a capture, make a branch on an int32, and call each body once."""

    @abc.abstractmethod
    def capture_while(self, condition: Span, body: Body, stream: Any) -> None:
        """During a capture, make a loop that runs while an int32 is not zero, and call the body once."""

    def download(self, address: int, ptr: int, size: int) -> bool:
        """Wait for all work, and copy bytes to the host's `address`. False if it takes the general `copy`."""
        return False

    def memory_kind(self, ptr: int) -> MemoryKind:
        """The kind of the memory at an address on this device."""
        return MemoryKind.HOST if self.is_cpu else MemoryKind.UNKNOWN

    def can_access(self, other: Device | str) -> bool:
        """Whether kernels on this device can use memory of the other."""
        return self == other

    def make_current(self) -> None:  # noqa: B027
        """Make this device's CUDA context, if it has one, the calling thread's."""

    @property
    def stream(self) -> Any:
        """The stream that takes this device's work."""
        raise RuntimeError(f"device '{self}' has no streams")

    @property
    def has_stream(self) -> bool:
        """Whether work goes to a stream, as on a GPU."""
        return self.is_cuda

    @property
    def has_context(self) -> bool:
        """Whether it has a CUDA context, as a GPU does."""
        return self.is_cuda

    @property
    def context(self) -> int | None:
        """The handle of the CUDA context."""
        return None

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == self.alias)

    def __hash__(self) -> int:
        return hash(self.alias)

    def __reduce__(self) -> tuple[Any, ...]:
        return wp.get_device, (self.alias,)

    def __str__(self) -> str:
        return self.alias

    def __repr__(self) -> str:
        return repr(self.alias)
