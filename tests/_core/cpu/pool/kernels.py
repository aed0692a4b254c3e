"""Kernels written straight in LLVM text, to test the thread pool apart from the compiler."""

import functools
import struct

import numpy as np

from treadle._core.cpu import jit
from treadle._core.cpu.pool import Task, abi
from treadle._core.cpu.target import host_target
from treadle._core.runtime.cache import kernel_cache

# What each kernel does for thread %i. The block gives an array, of which %cell is the thread's, and a number %n.
_BODIES = {
    "count": "atomicrmw add ptr %cell, i64 1 monotonic",
    "copy_number": "store i64 %n, ptr %cell",
    "note_chunk": "store i64 %begin, ptr %cell",
    "note_scratch": "%where = ptrtoint ptr %scratch to i64\n store i8 1, ptr %scratch\n store i64 %where, ptr %cell",
    "note_shared": "store i64 %shared, ptr %cell",
    "print": "store i64 %i, ptr %values\n call void %print(ptr %worker, i32 3, ptr %values, i64 1, i64 %i)",
    "fault_where_set": """
        %flag = load i64, ptr %cell
        %set = icmp ne i64 %flag, 0
        br i1 %set, label %report, label %next
      report:
        store i64 %flag, ptr %values
        call void %fault(ptr %worker, i32 7, i64 %i, ptr %values)
    """,
    # Announces itself in element 0, then waits until %n threads have.
    "meet": """
        atomicrmw add ptr %data, i64 1 seq_cst
        br label %wait
      wait:
        %arrived = load atomic i64, ptr %data seq_cst, align 8
        %all_here = icmp sge i64 %arrived, %n
        br i1 %all_here, label %next, label %ask
      ask:
        %answer = call i32 %poll(ptr %worker)
        %stop = icmp ne i32 %answer, 0
        br i1 %stop, label %done, label %wait
    """,
    "fault_then_hang": """
        call void %fault(ptr %worker, i32 7, i64 %i, ptr %values)
        br label %ask
      ask:
        %answer = call i32 %poll(ptr %worker)
        %stop = icmp ne i32 %answer, 0
        br i1 %stop, label %done, label %ask
      never:
    """,
    "count_chunk": "%size = sub i64 %end, %begin\n atomicrmw add ptr %data, i64 %size monotonic\n ret void\n never:",
}


def _entry(name, body):
    fields = "\n".join(
        f"%{field}.at = getelementptr i8, ptr %worker, i64 {abi.WORKER_OFFSETS[field]}\n"
        f"%{field} = load {'i64' if field == 'shared' else 'ptr'}, ptr %{field}.at"
        for field in ("fault", "poll", "print", "scratch", "shared")
    )
    return f"""
      define void @{name}(ptr %worker, ptr %block, i64 %begin, i64 %end) {{
      start:
        %values = alloca [{abi.FAULT_VALUES} x i64]
        {fields}
        %data = load ptr, ptr %block
        %n.at = getelementptr i8, ptr %block, i64 8
        %n = load i64, ptr %n.at
        br label %thread
      thread:
        %i = phi i64 [%begin, %start], [%following, %next]
        %cell = getelementptr i64, ptr %data, i64 %i
        {body}
        br label %next
      next:
        %following = add i64 %i, 1
        %more = icmp slt i64 %following, %end
        br i1 %more, label %thread, label %done
      done:
        ret void
      }}
    """


@functools.cache
def _library():
    text = "".join(_entry(name, body) for name, body in _BODIES.items())
    return jit.load_object(jit.compile_object(text, host_target(), level=0))


def task(name, total, *, workers=None, grain=1, cost=None, **others):
    address = _library().address(name)
    return Task(kernel_cache(), address, total=total, grain=grain, cost=cost, max_workers=workers, **others)


def cells(count):
    return np.zeros(count, np.int64)


def block(array, number=0):
    return struct.pack("Pq", array.ctypes.data, number)


def meet(workers, expected=None):
    """Ends only when `workers` threads really run at the same time, and never if more are `expected`."""
    arrived = cells(1)
    task("meet", workers, workers=workers).run(block(arrived, expected or workers))
    return arrived[0]
