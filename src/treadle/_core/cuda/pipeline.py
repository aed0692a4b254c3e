"""CUDA's passes, in order. They run once for each block layout, and leave the emitter nothing to do but print."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle._core.cuda.barriers import insert_barriers
from treadle._core.cuda.calls import outline_calls
from treadle._core.cuda.mathdx import DeviceFunction
from treadle._core.cuda.routines import call_mathdx, is_handed_over
from treadle._core.cuda.snippets import accompany_snippets, reserve_unread_tiles
from treadle._core.cuda.tiles import promote_to_registers
from treadle._core.ir import Function
from treadle._core.passes import simplify
from treadle._core.passes.blocks import BlockLayout, fuse_parallel_loops, lockstep, reuse_shared_memory
from treadle._core.passes.finite import report_non_finite
from treadle._core.passes.outlining import Marks
from treadle._core.passes.pipeline import Pass


@dataclass
class Job:
    options: Mapping[str, Any]
    layout: BlockLayout
    lends_memory: bool = False  # Its snippets use the dynamic shared memory,
    reserved_bytes: int = 0  # and at least this much of it.
    linked: tuple[DeviceFunction, ...] = ()


def _simplify(function: Function, job: Job) -> Function:
    return simplify(function, keep=lambda callee: is_handed_over(callee, job.options), marks=Marks(undecided=True))


def _reserve_unread_tiles(function: Function, job: Job) -> Function:
    function, job.reserved_bytes = reserve_unread_tiles(function)
    return function


def _call_mathdx(function: Function, job: Job) -> Function:
    function, job.linked = call_mathdx(function, job.options["block_dim"])
    return function


KERNEL_PASSES: list[Pass[Job]] = [
    Pass("reserve_unread_tiles", _reserve_unread_tiles, when=lambda job: job.lends_memory),
    Pass("simplify", _simplify),
    Pass("call_mathdx", _call_mathdx, removes="scope exit"),  # The routines that were kept for it may have those.
    Pass("report_non_finite", lambda f, job: report_non_finite(f), when=lambda job: job.options["verify_fp"]),
]

# These follow if threads cooperate.
BLOCK_PASSES: list[Pass[Job]] = [
    Pass("accompany_snippets", lambda f, job: accompany_snippets(f)),
    Pass("lockstep", lambda f, job: lockstep(f, job.layout), removes="tid converge retire active_lanes"),
    Pass("simplify", _simplify, removes="scope exit"),
    Pass("fuse_parallel_loops", lambda f, job: fuse_parallel_loops(f), optional=True),
    Pass("promote_to_registers", lambda f, job: promote_to_registers(f, job.options["block_dim"]), optional=True),
    Pass("reuse_shared_memory", lambda f, job: reuse_shared_memory(f)),
    Pass("insert_barriers", lambda f, job: insert_barriers(f)),
]

# These come last in every kernel.
LAST_PASSES: list[Pass[Job]] = [
    Pass("outline_calls", lambda f, job: outline_calls(f, job.options["mode"] == "debug")),
]


def every_pass() -> list[Pass[Job]]:
    return KERNEL_PASSES + BLOCK_PASSES + LAST_PASSES
