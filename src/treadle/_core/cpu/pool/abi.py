"""The contract between the pool and a kernel.

A kernel's entry is `void entry(ptr %worker, ptr %block, i64 %begin, i64 %end)`. It runs the linear threads
[begin, end) on the arguments at `%block`. `%worker` points at a record that is private to the calling worker:

fault    `void (ptr worker, i32 site, i64 thread, ptr values)` records a fault with FAULT_VALUES int64 values. The
         kernel carries on. The launch reports the first fault of the lowest thread.
poll     `i32 (ptr worker)` refills `budget`, and returns nonzero if the kernel must return at once: after Ctrl-C, or
         about a second after a fault that is not mild, because a skipped access can make a loop endless.
print    `void (ptr worker, i32 site, ptr values, i64 count, i64 thread)` records a print with `count` values of 8
         bytes. The task's `on_print` writes the records in the order of their threads.
scratch  The task's `scratch_bytes` of uninitialised memory, aligned to SCRATCH_ALIGNMENT.
shared   0 if the launch runs on one thread only, else 1. It does not change during a launch.
budget   Kernels count loop iterations down from this, and call `poll` when it goes negative.
"""

WORKER_FIELDS = ("fault", "poll", "print", "scratch", "shared", "budget")
WORKER_OFFSETS = {name: 8 * index for index, name in enumerate(WORKER_FIELDS)}

FAULT_VALUES = 8
MILD_THREADS = 1 << 62  # Added to the thread of a fault that `faults.MILD` marks, so that any other comes before it.
SCRATCH_ALIGNMENT = 64

# A poll costs tens of nanoseconds: nothing beside this many iterations, which are still brief when each is heavy.
POLL_BUDGET = 1 << 17
