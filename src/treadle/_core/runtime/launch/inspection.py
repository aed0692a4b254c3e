"""Shows what the compiler makes of a kernel, and why."""

from __future__ import annotations

from typing import Any

from treadle._core.errors import ArgumentValueError
from treadle._core.ir.building import build_lock
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.lookup import DeviceLike, get_device
from treadle._core.runtime.launch.kernels import Kernel, require_kernel
from treadle._core.settings import scopes
from treadle._core.settings.option import Status
from treadle._core.settings.registry import OPTIONS

_CPU_STAGES = ("ir", "llvm", "asm")
_CUDA_STAGES = ("cuda", "ptx")


def _concrete(kernel: Kernel) -> Kernel:
    """A generic kernel stands for its overload, if it has only one."""
    require_kernel(kernel)
    return next(iter(kernel.overloads.values())) if len(kernel.overloads) == 1 else kernel


def _cpu_program(kernel: Kernel, block_dim: int | None) -> Any:
    return _concrete(kernel).compiled(CPU, block_dim).program


def inspect(kernel: Kernel, stage: str = "ir", *, arch: int | None = None, block_dim: int | None = None) -> str:
    """A kernel's code as text: "ir", "llvm" or "asm" for the CPU; "cuda" or "ptx" for the CUDA architecture `arch`.

    "passes" gives the IR after each pass, with the pass's time: for the CPU, or with `arch`, for CUDA.
    """
    if stage == "passes":
        return _passes(_concrete(kernel), arch, block_dim)
    if stage in _CPU_STAGES:
        return _cpu_program(kernel, block_dim).inspect(stage)
    if stage not in _CUDA_STAGES:
        stages = ", ".join(map(repr, ("passes", *_CPU_STAGES, *_CUDA_STAGES)))
        raise ArgumentValueError(f"the stage is one of {stages}; got {stage!r}")
    from treadle._core import cuda

    with build_lock:
        return cuda.inspect(*_concrete(kernel).lower("cuda", block_dim), stage, arch)


def _passes(kernel: Kernel, arch: int | None, block_dim: int | None) -> str:
    from treadle._core.passes.pipeline import reporting

    with build_lock:
        if arch is None:
            from treadle._core.cpu.target import host_target

            variant = _cpu_program(kernel, block_dim).shown_variant()
            lowered, options = kernel.lower("cpu", CPU.block_width(block_dim, kernel.option("block_dim")))
            with reporting(lowered.function) as sections:
                fresh: Any = CPU.new_program(lowered, options)  # A program runs some of its passes only once.
                fresh.translate(variant, host_target())
        else:
            from treadle._core import cuda

            lowered, options = kernel.lower("cuda", block_dim)
            with reporting(lowered.function) as sections:
                cuda.inspect(lowered, options, "cuda", arch)
    return "\n".join(sections)


def explain(
    kernel: Kernel, *, block_dim: int | None = None, device: DeviceLike = "cpu", arch: int | None = None
) -> str:
    """Say, line by line, how a kernel runs: what is vectorised or wide, what gathers, how each atomic is done.

    That is on the CPU, on a CUDA `device`, or without a GPU, on the CUDA architecture `arch`.
    """
    if arch is None and get_device(device).is_cpu:
        return _cpu_program(kernel, block_dim).explain()
    from treadle._core import cuda

    with build_lock:
        return cuda.inspect(*_concrete(kernel).lower("cuda", block_dim), "explanation", arch or get_device(device).arch)


def explain_options(kernel: Kernel) -> str:
    """A table of each option's value for this kernel, and the scope that it comes from."""
    require_kernel(kernel)
    rows = [("option", "value", "from")]
    for name, option in sorted(OPTIONS.items()):
        if option.status is Status.HONOURED and name not in ("name", "module", "module_options", "inline", "version"):
            value, scope = scopes.look_up(name, kernel.module.options, kernel.options)
            rows.append((name, getattr(value, "name", None) or repr(value), scope))
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    table = [f"{name:{widths[0]}}  {value:{widths[1]}}  {scope}" for name, value, scope in rows]
    return "\n".join([f"kernel '{kernel.key}' of module '{kernel.module.name}'", *table])
