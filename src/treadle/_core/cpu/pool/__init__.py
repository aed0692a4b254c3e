"""Runs kernels on the calling thread and a pool of native helper threads.

`abi` is what a kernel sees and `task` is what Python sees. The work is done in LLVM text: `launch.ll` is all that a
launch on one thread needs, and each other file is compiled when it is first needed. `replay` runs a
recorded graph of launches.
"""

from treadle._core.cpu.pool.cores import usable_cores
from treadle._core.cpu.pool.printing import Printer
from treadle._core.cpu.pool.task import Fault, Task

__all__ = ["Fault", "Printer", "Task", "usable_cores"]
