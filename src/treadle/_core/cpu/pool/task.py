"""A kernel and a launch shape, ready to run."""

import ctypes
import struct
from collections.abc import Callable
from typing import NamedTuple

from treadle._core.cpu.pool import abi, native
from treadle._core.cpu.pool.cores import usable_cores
from treadle._core.cpu.pool.printing import Printer
from treadle._core.cpu.pool.source import MAX_WORKERS, RECORDS

_PLAN = struct.Struct(f"{len(RECORDS['plan'])}q")
_FAULT = struct.Struct(f"{2 + abi.FAULT_VALUES}q")
_MAX_THREADS = 1 << 62
_OUTPUT_BYTES = 1 << 20  # Workers that have printed more wait until the caller has taken it.

# Times are in nanoseconds. A kernel of unknown cost is taken to be long, until it has been measured.
_GUESSED_COST = 20.0
_LEAST_GUESSED_WORK = 10_000_000
_SLICE_WORK = 2_000_000
WORK_PER_WORKER = 12_000  # less than this does not pay for waking a helper
_RELUCTANT_WORK_PER_WORKER = 100_000
# Below this, a launch stays on one thread however wrong its estimate, so it is not worth timing.
_LEAST_TIMED_WORK = WORK_PER_WORKER // 6


class Fault(NamedTuple):
    """What a kernel passed to the worker's `fault`."""

    site: int
    thread: int
    values: tuple[int, ...]


class Task:
    """Runs the threads [0, total) of the kernel at `entry_address`, whose library the caller keeps alive.

    `task.run(block)` launches on the argument bytes `block` and returns the first fault of the lowest thread, or None.
    Any number of Python threads may call it at once.

    grain: chunks start at multiples of this.
    cost: estimated nanoseconds for each thread, or None if unknown. Measurements refine it.
    max_workers: the most threads to use, the caller included; None for every usable core. With 1, the chunks run in
        order and are the same in every launch.
    is_reluctant: other workers join only once a launch has been measured to be long, whatever `cost` says.
    scratch_bytes, on_print: see `abi`.
    block_stride: if not 0, `block` holds `max_workers` argument blocks this far apart, and worker w uses the w-th.
    """

    __slots__ = ("_plan", "entry", "least_shared_work", "on_print", "run", "scratch_bytes", "slice", "total")
    run: Callable[[bytes], Fault | None]

    def __init__(
        self,
        cache: native.Cache,
        entry_address: int,
        *,
        total: int,
        grain: int,
        cost: float | None,
        max_workers: int | None,
        is_reluctant: bool = False,
        scratch_bytes: int = 0,
        on_print: Printer | None = None,
        block_stride: int = 0,
    ) -> None:
        if not 0 <= total <= _MAX_THREADS:
            raise ValueError(f"A launch can have from 0 to 2^62 threads, but this one has {total}.")
        if grain < 1 or (max_workers is not None and max_workers < 1):
            raise ValueError(f"grain ({grain}) and max_workers ({max_workers}) must be at least 1.")

        grains = -(-total // grain)
        workers = min(max_workers or usable_cores(), MAX_WORKERS, max(grains, 1))
        each = _GUESSED_COST if cost is None else max(cost, 0.01)
        work = min(int(each * total), _MAX_THREADS)
        if cost is None:
            work = max(work, _LEAST_GUESSED_WORK)
        slice_length = max(int(_SLICE_WORK / each) // grain, 1) * grain
        learns = work >= _LEAST_TIMED_WORK or is_reluctant
        share = _RELUCTANT_WORK_PER_WORKER if is_reluctant else WORK_PER_WORKER
        output_limit = 0 if on_print is not None and on_print.is_in_order else _OUTPUT_BYTES

        self.entry, self.total, self.slice, self.scratch_bytes = entry_address, total, slice_length, scratch_bytes
        self.on_print, self.least_shared_work = on_print, 2 * share
        shape = {"total": total, "grain": grain, "slice": slice_length, "max_workers": workers}
        memory = {"scratch_bytes": scratch_bytes, "block_stride": block_stride, "output_limit": output_limit}
        timing = {"work": work, "learns": learns, "work_per_worker": share}
        self._plan = plan = bytearray(pack_plan(entry=entry_address, **shape, **memory, **timing))
        if on_print is not None:
            native.enable_printing(cache)
        # In the order of BOUND_OBJECTS.
        self.run = native.bind(cache, "launch", "run", (plan, on_print, cache, native.start_helpers, _read_fault))

    @property
    def work_address(self) -> int:
        """Of the nanoseconds that all workers together spent on the latest launch; 0 if it is too short to time."""
        fields = (ctypes.c_int64 * len(RECORDS["plan"])).from_buffer(self._plan)
        learns, work = map(RECORDS["plan"].index, ("learns", "work"))
        return ctypes.addressof(fields) + 8 * work if fields[learns] else 0


def pack_plan(**fields: int) -> bytes:
    fields = {"pool": native.POOL_ADDRESS, "output_limit": _OUTPUT_BYTES} | fields
    return _PLAN.pack(*[fields.get(name, 0) for name in RECORDS["plan"]])


def _read_fault(address: int) -> Fault:
    thread, site, *values = _FAULT.unpack(ctypes.string_at(address, _FAULT.size))
    return Fault(site, thread, tuple(values))
