"""Every field of a launch configuration, declared once.

Validation, the bytes that the driver gets, the C struct and encoder of exported kernels, and docs/launch-config.md all
come from these declarations.
"""

# ruff: noqa: RUF009 (`declare` gives a dataclass field)

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from treadle._core.settings.launch_kinds import (
    Boolean,
    Choice,
    Dimensions,
    Fraction,
    Handle,
    Integer,
    Nested,
    Record,
    declare,
)

MOST_BLOCK_THREADS = 1024
GRID_LIMITS = (2**31 - 1, 65535, 65535)
_INT_MAX = 2**31 - 1

STREAM = Handle(
    "a stream", "cuda_stream", "__cuda_stream__", "ptr", classes=("CUstream", "cudaStream_t"), may_be_null=True
)
_EVENT = Handle("an event", "cuda_event", "handle", "ptr", classes=("CUevent", "cudaEvent_t"))
_MEMORY = Handle("a device array", "ptr", "data_ptr", classes=("CUdeviceptr",), is_memory=True)
_EVENT_FLAGS = Integer("i", 0, 0, "CUDA has one flag, for external events, and forbids it here")
_DOMAIN = Integer("B", 0, 255)
_CLUSTER = Dimensions(*GRID_LIMITS)
_PORTABILITY = ("default", "require_portable", "allow_non_portable")
_OVERSIZED = dict.fromkeys(("allow_oversized", "prefer_oversized"), (13, 4))


@dataclass(frozen=True)
class MemSyncDomainMap(Record):
    """Which physical memory synchronization domain stands for each logical one."""

    __module__ = "treadle"

    default: int = declare(_DOMAIN, "Physical domain of the default domain.", 0)
    remote: int = declare(_DOMAIN, "Physical domain of the remote domain.", 1)


@dataclass(frozen=True)
class AccessPolicyWindow(Record):
    """A range of device memory that the L2 cache treats specially."""

    base_ptr: Any = declare(_MEMORY, "Where the window starts.")
    num_bytes: int = declare(Integer("Q", 0, 2**63 - 1), "Its size.")
    hit_ratio: float = declare(Fraction(), "The share of accesses that get `hit_prop`.", 1.0)
    hit_prop: str = declare(Choice("normal", "streaming", "persisting"), "Cache policy of hits.", "persisting")
    miss_prop: str = declare(
        Choice("normal", "streaming", forbidden="persisting"),
        "Cache policy of misses. CUDA forbids `persisting` here.",
        "normal",
    )

    def problems(self) -> Iterator[str]:
        if str(getattr(self.base_ptr, "device", "")) == "cpu":
            yield "base_ptr must be in the memory of a GPU; got an array on the CPU"


@dataclass(frozen=True)
class _RecordedEvent(Record):
    event: Any = declare(_EVENT, "An event without timing, which the caller keeps alive.")
    flags: int = declare(_EVENT_FLAGS, "Flags of the recording. External events are not supported.", 0)

    def problems(self) -> Iterator[str]:
        for feature in ("enable_timing", "interprocess"):
            if getattr(self.event, feature, False) is True:
                yield f"event must be made with {feature}=False, as CUDA demands"


@dataclass(frozen=True)
class ProgrammaticEvent(_RecordedEvent):
    """An event that fires once all blocks have called `wp.launch_dependents()` or finished."""

    trigger_at_block_start: bool = declare(Boolean(), "Count each block as soon as it starts.", False)


@dataclass(frozen=True)
class LaunchCompletionEvent(_RecordedEvent):
    """An event that fires once all blocks have begun."""


@dataclass(frozen=True)
class LaunchConfig(Record):
    """The shape and the attributes of one launch. A field that is left at None sends nothing to the driver."""

    __module__ = "treadle"

    grid: Any = declare(Dimensions(*GRID_LIMITS), "Blocks in the grid.")
    block: Any = declare(Dimensions(1024, 1024, 64), f"Threads in a block, at most {MOST_BLOCK_THREADS} in all.")
    cluster: Any = declare(
        _CLUSTER, "Blocks in a cluster; divides `grid`. 1 is not the same as None.", None, 4, (12, 0)
    )
    preferred_cluster: Any = declare(
        _CLUSTER, "A larger cluster to use where possible: a multiple of `cluster`, with its z.", None, 11, (12, 8)
    )
    dynamic_smem_bytes: int | None = declare(
        Integer("I", 0, _INT_MAX), "Dynamic shared memory. None: what the kernel's tiles need.", None
    )
    stream: Any = declare(STREAM, "None: the current tvm-ffi stream if one is set, or else Treadle's.", None)
    cooperative: bool | None = declare(
        Boolean(), "Run all blocks at once, as `wp.grid_sync()` needs.", None, 2, (12, 0)
    )
    programmatic_stream_serialization: bool | None = declare(
        Boolean(), "May start before the previous launch ends; see `wp.wait_for_dependencies()`.", None, 6, (12, 0)
    )
    cluster_scheduling_policy: str | None = declare(
        Choice("default", "spread", "load_balancing"), "How a cluster's blocks are placed.", None, 5, (12, 0)
    )
    priority: int | None = declare(
        Integer("i", -_INT_MAX - 1, _INT_MAX), "Lower is more urgent. CUDA clamps it to its range.", None, 8, (12, 0)
    )
    mem_sync_domain: str | None = declare(
        Choice("default", "remote"), "The logical memory synchronization domain.", None, 10, (12, 0)
    )
    mem_sync_domain_map: MemSyncDomainMap | None = declare(
        Nested(MemSyncDomainMap), "From logical to physical domains.", None, 9, (12, 0)
    )
    access_policy_window: AccessPolicyWindow | None = declare(
        Nested(AccessPolicyWindow), "An L2 access policy for this launch.", None, 1, (12, 0)
    )
    preferred_shared_memory_carveout: int | None = declare(
        Integer("I", 0, 100), "The percentage of L1 to use as shared memory. A hint.", None, 14, (12, 8)
    )
    nvlink_util_centric_scheduling: bool | None = declare(
        Boolean(), "Schedule blocks to keep NVLink busy. A hint.", None, 16, (13, 2)
    )
    portable_cluster_size_mode: str | None = declare(
        Choice(*_PORTABILITY), "Whether clusters may have more than 8 blocks.", None, 17, (13, 2)
    )
    shared_memory_mode: str | None = declare(
        Choice(*_PORTABILITY, *_OVERSIZED, newer=_OVERSIZED), "How much shared memory is allowed.", None, 18, (13, 2)
    )
    programmatic_event: ProgrammaticEvent | None = declare(
        Nested(ProgrammaticEvent), "An event for launches that depend on this one.", None, 7, (12, 0)
    )
    launch_completion_event: LaunchCompletionEvent | None = declare(
        Nested(LaunchCompletionEvent), "An event for when all blocks have begun.", None, 12, (12, 4)
    )

    @property
    def block_threads(self) -> int:
        """The threads in one block."""
        return math.prod(self.block)

    @property
    def threads(self) -> int:
        """The threads in the whole grid."""
        return math.prod(self.grid) * self.block_threads

    def compiler_options(self) -> dict[str, Any]:
        """The part of this configuration that a kernel is compiled for, to go with its other options."""
        return {"block_shape": self.block, "cluster": self.cluster}

    def for_backward_pass(self) -> LaunchConfig:
        """The same shape. Events, overlap with other launches and the size of the tiles belong to the forward pass."""
        return self.replace(
            dynamic_smem_bytes=None,
            stream=None,
            programmatic_stream_serialization=None,
            programmatic_event=None,
            launch_completion_event=None,
        )

    def problems(self) -> Iterator[str]:
        cluster, preferred = self.cluster, self.preferred_cluster
        if self.block_threads > MOST_BLOCK_THREADS:
            yield f"block must have at most {MOST_BLOCK_THREADS} threads; got {self.block}"
        if cluster and not divides(cluster, self.grid):
            yield f"cluster must divide the grid {self.grid} on each axis; got {cluster}"
        if preferred and not cluster:
            yield "preferred_cluster needs a cluster to stand in for"
        if preferred and not (
            divides(cluster, preferred) and divides(preferred, self.grid) and preferred[2] == cluster[2]
        ):
            yield (
                f"preferred_cluster must be a multiple of the cluster {cluster}, have its z, and divide the grid "
                f"{self.grid}; got {preferred}"
            )


@dataclass(frozen=True)
class KernelAttributes(Record):
    """What the CUDA compiler is told about a kernel: `@wp.kernel(attributes=...)`."""

    __module__ = "treadle"

    min_blocks_per_sm: int | None = declare(
        Integer("i", 1, _INT_MAX), "The second launch bound: fewest blocks on a multiprocessor.", None
    )
    max_blocks_per_cluster: int | None = declare(
        Integer("i", 1, _INT_MAX), "The third launch bound. Needs `min_blocks_per_sm`.", None
    )
    max_registers_per_thread: int | None = declare(
        Integer("i", 1, 255), "`__maxnreg__`. Not with launch bounds or `required_block_size`.", None
    )
    required_block_size: bool = declare(
        Boolean(), "Compile for each launch's block and cluster, with `__block_size__`.", False
    )

    def problems(self) -> Iterator[str]:
        if self.max_blocks_per_cluster and not self.min_blocks_per_sm:
            yield "max_blocks_per_cluster needs min_blocks_per_sm, the launch bound before it"
        if self.max_registers_per_thread and (self.min_blocks_per_sm or self.required_block_size):
            yield "max_registers_per_thread cannot be combined with min_blocks_per_sm or required_block_size"

    def merged(self, launch_bounds: Any, cuda_max_registers: int | None, cluster_dim: int | None) -> KernelAttributes:
        """These attributes together with the decorator's other options. Raises ValueError where they conflict."""
        bounds = launch_bounds_of(launch_bounds)
        fewest_blocks = _agreed("min_blocks_per_sm", self.min_blocks_per_sm, "launch_bounds", (*bounds, None, None)[1])
        registers = _agreed(
            "max_registers_per_thread", self.max_registers_per_thread, "cuda_max_registers", cuda_max_registers
        )
        if registers and (bounds or fewest_blocks or self.required_block_size):
            raise ValueError(
                "a limit on registers cannot be combined with launch_bounds, min_blocks_per_sm or required_block_size"
            )
        if bounds and bounds[0] > MOST_BLOCK_THREADS:
            raise ValueError(f"launch_bounds allows at most {MOST_BLOCK_THREADS} threads in a block; got {bounds[0]}")
        if (cluster_dim or 1) > (self.max_blocks_per_cluster or math.inf):
            raise ValueError(f"cluster_dim={cluster_dim} exceeds max_blocks_per_cluster={self.max_blocks_per_cluster}")
        most_registers = registers and min(registers, 255)  # no GPU has more
        return KernelAttributes(fewest_blocks, self.max_blocks_per_cluster, most_registers, self.required_block_size)


def grid_sync_problem(config: LaunchConfig | None, threads: int) -> str | None:
    """Why a kernel that calls `wp.grid_sync()` cannot be launched like this, on any device."""
    if config is None or not config.cooperative:
        return "it calls wp.grid_sync(), which needs config=wp.LaunchConfig(..., cooperative=True)"
    if threads > config.threads:
        return f"it calls wp.grid_sync(), so a grid of {config.threads} threads cannot run {threads}"
    return None


def launch_bounds_of(option: Any) -> tuple[int, ...]:
    return () if option is None else tuple(map(int, option)) if isinstance(option, tuple | list) else (int(option),)


def divides(part: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return all(extent % step == 0 for step, extent in zip(part, whole, strict=True))


def _agreed(name: str, value: int | None, other_name: str, other: int | None) -> int | None:
    if None not in (value, other) and value != other:
        raise ValueError(f"KernelAttributes.{name}={value} conflicts with the {other} of {other_name}")
    return value or other
