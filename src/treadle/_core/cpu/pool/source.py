"""The pool's records and tuning, and the expansion of its .ll files into plain LLVM text.

The files use two shorthands. `$NAME` is one of CONSTANTS, or `$sizeof_record`. The operand `%launch->stop` is the
address of the field `stop` in the record `launch` that `%launch` points at. Every field is one 8-byte word.
"""

import itertools
import os
import re
import sys

from treadle._core.cpu.pool import abi
from treadle._core.cpu.target import Target
from treadle._core.ir.faults import MILD

MAX_WORKERS = 512
PRINTING_ROUTINES = ("print", "make_room_if_full", "hand_over_output", "finish_output")

RECORDS: dict[str, tuple[str, ...]] = {
    # What a Task knows. `work` is the nanoseconds that one worker would take: an estimate, replaced by a measurement
    # after each launch if `learns` is set. `slice` is how many threads run between polls when no helpers join in.
    "plan": (
        *("pool", "entry", "total", "grain", "slice", "max_workers"),
        *("scratch_bytes", "block_stride", "work", "learns", "work_per_worker", "output_limit"),
    ),
    # One launch, on its caller's stack. `thread_state` is null while the caller holds the GIL, and `raised` says that
    # a Python exception is set. The second row is for parallel launches only, and the next two are printing.ll's.
    # The last row is what `Fault` reports.
    "launch": (
        *("plan", "block", "caller", "on_print", "stop", "raised", "thread_state", "next_signal_check"),
        *("workers", "part_length", "chunk_length", "cursors", "short_handed", "busy_time", "float_mode"),
        *("has_printed", "lost_output", "may_take_gil", "printer_state"),
        *("output_lock", "output", "output_bytes", "output_capacity"),
        *("fault_lock", "first_fault_time"),
        *("fault_thread", "fault_site", "fault_values", *[""] * (abi.FAULT_VALUES - 1)),
    ),
    # One thread's share in one launch, on its stack. The caller's index is 0. In a schedule, the threads of all its
    # kernels are numbered in one sequence, and `first_thread` is where those of the present one start.
    "worker": (
        *(*abi.WORKER_FIELDS, "launch", "index", "allocation"),
        *("chunk_begin", "chunk_end", "chunk_start_time", "first_thread"),
    ),
    # One print, in a launch's output. It has `count` values.
    "record": ("thread", "site", "count", "values"),
    # One for the process. `nap_lock` is always held, so a timed wait for it is a portable sleep. Idle helpers
    # do not sleep before the time `awake_until`, and schedules do without them before `crowded_until`. `credit`
    # is the time that they have saved schedules lately. The last row is printing.ll's.
    "pool": (
        *("main_thread", "helpers", "run_parallel", "slots", "nap_lock", "awake_until", "crowded_until", "credit"),
        *("exiting", "writers", *PRINTING_ROUTINES),
    ),
    # A helper thread's mailbox; slot w belongs to worker w. `job` is 0, an offered launch's address, or that
    # address + 1 once the helper has begun on it.
    "slot": ("job", "asleep", "wake_lock", "spin_time", "index", "pool"),
    # One step of a replay. Jumps have their target's position first and the address of their condition second.
    "instruction": ("operation", "first", "second", "third", "work"),
    "timing": ("nanoseconds", "runs"),
    # See stages.py. A stage of one piece has no plan.
    "stage": ("plan", "pieces", "work", "lull"),
    "piece": ("calls", "count", "part", "parts"),
    "call": ("entry", "block", "block_stride", "total", "slice", "first_thread", "grain", "grains"),
    # The block of a kernel of transfers.ll. `size` is that of an element. The last row is for `merge`.
    "transfer": (
        *("dest", "source", "size", "shape", "", "", "", "dest_strides", "", "", "", "source_strides", "", "", ""),
        *("copies", "copy_stride", "scalar", "nothing"),
    ),
}

OPERATIONS = ("RETURN", "CALL", "JUMP", "JUMP_UNLESS")
SUMMED = ("INT32", "INT64", "FLOAT32", "FLOAT64")

# The Python objects that the native `run` needs, in the order of the tuple that it is bound to.
BOUND_OBJECTS = ("PLAN", "ON_PRINT", "CACHE", "START_HELPERS", "MAKE_FAULT")

# Times are in nanoseconds.
CONSTANTS = {
    **{f"BOUND_{name}": index for index, name in enumerate(BOUND_OBJECTS)},
    **{f"OPERATION_{name}": index for index, name in enumerate(OPERATIONS)},
    **{f"SUMMED_{name}": index for index, name in enumerate(SUMMED)},
    "POLL_BUDGET": abi.POLL_BUDGET,
    "SCRATCH_ALIGNMENT": abi.SCRATCH_ALIGNMENT,
    "FAULT_VALUE_BYTES": 8 * abi.FAULT_VALUES,
    "SERVICE_BYTES": abi.WORKER_OFFSETS["scratch"],  # fault, poll and print, which all workers have in common
    "MILD": MILD,
    "MILD_THREADS": abi.MILD_THREADS,
    "LAST_FAULT_VALUE": abi.FAULT_VALUES - 1,
    "NO_FAULT": 2**63 - 1,
    "CACHE_LINE": 64,
    "SLOT_STRIDE": 128,  # processors fetch cache lines in pairs
    "WORK_UNDER_GIL": 20_000,  # less than this is not worth the risk of waiting to get the GIL back
    "LONGEST_CHUNK": 50_000,
    "SHORTEST_CHUNK": 3_000,
    "CHUNKS_PER_WORKER": 16,
    "SPIN_TIME": 300_000,  # covers the Python code between the launches of a simulation step
    "LONGEST_LULL": 4_000_000,  # in a schedule, through which they spin too
    "MOST_CREDIT": 20_000_000,
    "BACK_OFF": 16,  # A schedule's caller works alone for this many times as long as helpers have cost it.
    "LONGEST_BACK_OFF": 50_000_000,
    "LONGEST_FILL_RUN": 16 << 10,  # bytes
    "LONGEST_NAP": 5_000_000,
    "SIGNAL_INTERVAL": 40_000_000,
    "GIL_TURN": 10_000_000,  # longer than Python's switch interval, so that a waiting thread has asked for its turn
    "OUTPUT_NAP_MICROSECONDS": 500,
    "FAULT_GRACE": 1_000_000_000,
}

_SPIN_HINTS = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    **dict.fromkeys(("aarch64", "arm64"), "call void @llvm.aarch64.hint(i32 1)"),
}

# Rounding and the flushing of denormals are settings of each thread. These save them to, and set them from, %mode.
_FLOAT_MODES = {
    "x86_64": ("call void @llvm.x86.sse.stmxcsr(ptr %mode)", "call void @llvm.x86.sse.ldmxcsr(ptr %mode)"),
    **dict.fromkeys(
        ("aarch64", "arm64"),
        (
            "%bits = call i64 @llvm.aarch64.get.fpcr()\n  store i64 %bits, ptr %mode",
            "%bits = load i64, ptr %mode\n  call void @llvm.aarch64.set.fpcr(i64 %bits)",
        ),
    ),
}

# On Windows a timed wait ends only at a tick of the system's clock.
_ON_WINDOWS = {"C_ULONG": "i32", "YIELD": "SwitchToThread", "TIMER_TICK": 15_625_000}
_ON_POSIX = {"C_ULONG": "i64", "YIELD": "sched_yield", "TIMER_TICK": 0}

if sys.version_info >= (3, 13):
    _CLOCK_DECLARATION = "declare i32 @PyTime_PerfCounterRaw(ptr)"
    _READ_CLOCK = "%out = alloca i64\n call i32 @PyTime_PerfCounterRaw(ptr %out)\n %time = load i64, ptr %out"
else:
    _CLOCK_DECLARATION = "declare i64 @_PyTime_GetPerfCounter()"
    _READ_CLOCK = "%time = call i64 @_PyTime_GetPerfCounter()"


def llvm_text(name: str, target: Target) -> str:
    """The module in `name`.ll, with common.ll before it."""
    values: dict[str, object] = {
        **CONSTANTS,
        **{f"sizeof_{record}": 8 * len(fields) for record, fields in RECORDS.items()},
        "CLOCK_DECLARATION": _CLOCK_DECLARATION,
        "READ_CLOCK": _READ_CLOCK,
        "SPIN_HINT": _SPIN_HINTS.get(target.architecture, ""),
        **dict(
            zip(("SAVE_FLOAT_MODE", "SET_FLOAT_MODE"), _FLOAT_MODES.get(target.architecture, ("", "")), strict=True)
        ),
        **(_ON_WINDOWS if target.is_windows else _ON_POSIX),
    }
    text = re.sub(r"\$(\w+)", lambda match: str(values[match[1]]), _read("common") + _read(name))
    numbers = itertools.count()

    def expand_field(match: re.Match[str]) -> str:
        before, record, field = match.groups()
        address = f"%{record}.{field}.{next(numbers)}"
        offset = 8 * RECORDS[record].index(field)
        return f"  {address} = getelementptr i8, ptr %{record}, i64 {offset}\n{before}{address}"

    return re.sub(r"^([^;\n]*)%(\w+)->(\w+)", expand_field, text, flags=re.MULTILINE)


def imported_symbols(name: str) -> set[str]:
    """The parts of CPython's C API that a module uses."""
    return set(re.findall(r"@(_?Py\w+)", _CLOCK_DECLARATION + _read("common") + _read(name)))


def _read(name: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), f"{name}.ll"), encoding="utf-8") as file:
        return file.read()
