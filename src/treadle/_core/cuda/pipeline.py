"""CUDA's passes, in order. They run once for each block layout, and leave the emitter nothing to do but print."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle._core.cuda import tiles
from treadle._core.cuda.atomic_strategy import last_axis, mark_atomics
from treadle._core.cuda.barriers import insert_barriers
from treadle._core.cuda.calls import outline_calls
from treadle._core.cuda.coarsening import coarsen_threads
from treadle._core.cuda.facts import NO_FACTS, LaunchFacts
from treadle._core.cuda.mathdx import DeviceFunction
from treadle._core.cuda.privatisation import privatise
from treadle._core.cuda.routines import call_mathdx, is_handed_over
from treadle._core.cuda.snippets import accompany_snippets, reserve_unread_tiles
from treadle._core.cuda.specialise import specialise
from treadle._core.cuda.target import Target, shared_bytes_to_count_on
from treadle._core.cuda.wide import widen_accesses, widen_tile_accesses
from treadle._core.ir import Function, Location
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.warps import WARP
from treadle._core.passes import simplify
from treadle._core.passes.blocks import BlockLayout, forward_tiles, fuse_parallel_loops
from treadle._core.passes.finite import report_non_finite
from treadle._core.passes.outlining import Marks
from treadle._core.passes.pipeline import Pass


@dataclass
class Job:
    options: Mapping[str, Any]
    target: Target
    layout: BlockLayout
    lends_memory: bool = False  # Its snippets use the dynamic shared memory,
    reserved_bytes: int = 0  # and at least this much of it.
    linked: tuple[DeviceFunction, ...] = ()
    facts: LaunchFacts = NO_FACTS
    group: int = 1  # These two go into the `ThreadMapping`.
    resident: int = 0
    notes: list[tuple[Location | None, str]] = field(default_factory=list)  # for `wp.explain`

    @property
    def may_rearrange(self) -> bool:
        """Whether accesses may merge and move. A check or a record belongs to one access of one thread."""
        return bool(self.facts.arrays) and not (self.options["check_bounds"] or self.options["deterministic"])

    @property
    def block(self) -> tiles.BlockTarget:
        options, is_ordered = self.options, bool(self.options["deterministic"])
        room = 0 if self.lends_memory else shared_bytes_to_count_on(self.target, options["entry_point_abi"] != "warp")
        checks = bool(options["check_bounds"]) or is_ordered  # The pass that counts slots checks its indices.
        return tiles.BlockTarget(
            options["block_dim"], self.target.arch, room, not is_ordered, checks, self.facts, self.notes
        )


def _simplify(function: Function, job: Job) -> Function:
    def keep(callee: Function) -> bool:
        return is_handed_over(callee, job.options, job.target.arch) or tiles.fits_a_warp(callee, job.options)

    return simplify(function, keep=keep, marks=Marks(undecided=True))


def _solve_in_warps(function: Function, job: Job) -> Function:
    """Those that libmathdx does not take."""
    calls = (node for node in function.body.walk() if node.op == "call" and tiles.fits_a_warp(node.attr, job.options))
    return tiles.solve_in_warps(
        function, {x for x in calls if not is_handed_over(x.attr, job.options, job.target.arch)}
    )


def _reserve_unread_tiles(function: Function, job: Job) -> Function:
    function, job.reserved_bytes = reserve_unread_tiles(function)
    return function


def _call_mathdx(function: Function, job: Job) -> Function:
    function, job.linked = call_mathdx(function, job.options["block_dim"])
    return function


def _mark_atomics(function: Function, job: Job) -> Function:
    facts, options = job.facts, job.options
    axis = facts.ndim - 1 if facts.ndim else job.layout.ndim - 1 if job.layout.tiled else last_axis(function)
    # Spilling to shared memory needs all of it, and a snippet may count on the grid.
    has_rivals = options["enable_cuda_smem_spilling"] or any(node.op == "native" for node in reachable_nodes(function))
    owns_block = facts.ndim > 0 and options["block_dim"] % WARP == 0 and not (has_rivals or job.lends_memory)
    return mark_atomics(function, facts, axis, owns_block, job.notes)


def _coarsen_threads(function: Function, job: Job) -> Function:
    function, job.group = coarsen_threads(function, job.facts)
    return function


def _privatise(function: Function, job: Job) -> Function:
    function, resident = privatise(function, job.facts, job.options["block_dim"])
    job.resident = resident * job.options["grid_stride"]
    return function


def _lockstep(function: Function, job: Job) -> Function:
    return tiles.lockstep_with_tiled_version(function, job.layout)


def _insert_barriers(function: Function, job: Job) -> Function:
    return insert_barriers(function, job.block, job.options["grid_stride"], job.lends_memory)


KERNEL_PASSES: list[Pass[Job]] = [
    Pass("reserve_unread_tiles", _reserve_unread_tiles, when=lambda job: job.lends_memory),
    Pass("simplify", _simplify),
    Pass("solve_in_warps", _solve_in_warps),
    Pass("call_mathdx", _call_mathdx, removes="scope exit"),  # The routines that were kept for it may have those.
    Pass("report_non_finite", lambda f, job: report_non_finite(f), when=lambda job: job.options["verify_fp"]),
    Pass("mark_atomics", _mark_atomics, when=lambda job: job.may_rearrange, optional=True),
    Pass("specialise", lambda f, job: specialise(f, job.facts), when=lambda job: job.facts != NO_FACTS, optional=True),
    Pass("coarsen_threads", _coarsen_threads, when=lambda job: job.may_rearrange and job.facts.ndim, optional=True),
    Pass(
        "widen_accesses",
        lambda f, job: widen_accesses(f, job.facts, job.notes),
        when=lambda job: job.may_rearrange,
        optional=True,
    ),
    Pass("privatise", _privatise, when=lambda job: job.may_rearrange and job.facts.ndim),
]

# These follow if threads cooperate.
BLOCK_PASSES: list[Pass[Job]] = [
    Pass("accompany_snippets", lambda f, job: accompany_snippets(f)),
    Pass("lockstep", _lockstep, removes="tid converge retire active_lanes"),
    Pass("simplify", _simplify, removes="scope exit"),
    Pass("fuse_parallel_loops", lambda f, job: fuse_parallel_loops(f), optional=True),
    Pass("forward_tiles", lambda f, job: forward_tiles(f, job.layout.width), optional=True),
    Pass("promote_to_registers", lambda f, job: tiles.promote_to_registers(f, job.block), optional=True),
    Pass("lower_products", lambda f, job: tiles.lower_products(f, job.block), optional=True),
    Pass("lower_reductions", lambda f, job: tiles.lower_reductions(f, job.layout.width)),
    Pass("pipeline_loads", lambda f, job: tiles.pipeline_loads(f, job.block), optional=True),
    Pass("distribute_runs", lambda f, job: tiles.distribute_runs(f, job.block)),
    Pass("allocate_shared_memory", lambda f, job: tiles.allocate_shared_memory(f, job.block)),
    Pass("insert_barriers", _insert_barriers),
    Pass("widen_tile_accesses", lambda f, job: widen_tile_accesses(f, job.facts), optional=True),
    Pass("swizzle_tiles", lambda f, job: tiles.swizzle_tiles(f, job.block), optional=True),
    Pass("copy_asynchronously", lambda f, job: tiles.copy_asynchronously(f), optional=True),
]

# These come last in every kernel.
LAST_PASSES: list[Pass[Job]] = [
    Pass("outline_calls", lambda f, job: outline_calls(f, job.options["mode"] == "debug")),
]


def every_pass() -> list[Pass[Job]]:
    return KERNEL_PASSES + BLOCK_PASSES + LAST_PASSES
