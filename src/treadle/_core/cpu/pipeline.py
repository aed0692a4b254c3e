"""The CPU's passes, in order. They run at three rates: once for a kernel, a block layout, and a variant.

A pass that many programs do without is imported inside a function, which keeps it out of their start.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle._core.cpu.launch.variant import Variant
from treadle._core.cpu.nodes import Proof
from treadle._core.cpu.target import Target
from treadle._core.cpu.transforms.atomic_strategy import Updates
from treadle._core.cpu.transforms.loop_nest import Schedule, schedule
from treadle._core.cpu.transforms.loop_reconvergence import reconverge_loops
from treadle._core.cpu.transforms.lower_math import lower_math
from treadle._core.cpu.transforms.specialise import specialise
from treadle._core.ir import Function, Node
from treadle._core.ir.grid import syncs_grid
from treadle._core.passes import simplify
from treadle._core.passes.finite import report_non_finite
from treadle._core.passes.inlining import shared_functions
from treadle._core.passes.pipeline import Pass

if TYPE_CHECKING:
    from treadle._core.passes.blocks import BlockLayout


class Job:
    state_bytes = 0  # that a thread keeps between phases

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options


class VariantJob(Job):
    schedule: Schedule

    def __init__(self, options: Mapping[str, Any], updates: Updates, variant: Variant, target: Target) -> None:
        super().__init__(options)
        self.updates = updates  # of the function that the first pass takes
        self.variant, self.target, self.checks_bounds = variant, target, options["check_bounds"] is not False
        self.proofs: dict[Node, Proof] = {}  # about nodes, so no pass may follow the one that sets it


_SIMPLIFY = Pass[Job]("simplify", lambda f, job: simplify(f, shared=shared_functions(f)), removes="scope exit")

# Once for a kernel


def grid_passes() -> list[Pass[Job]]:
    """Ahead of the others, for a kernel that asks about its grid or waits for it."""
    from treadle._core.cpu.transforms.lower_places import EXTRA_TYPES, lower_places
    from treadle._core.passes.phases import split_into_phases

    def phases(f: Function, job: Job) -> Function:
        if syncs_grid(f):
            f, job.state_bytes = split_into_phases(f, job.options["block_dim"], *f.body.params[-len(EXTRA_TYPES) :][:2])
        return f

    return [
        _SIMPLIFY,
        Pass("lower_places", lambda f, job: lower_places(f), removes="place"),
        Pass("split_into_phases", phases),
    ]


def _call_snippets_by_block(function: Function, job: Job) -> Function:
    from treadle._core.cpu.blocks.snippets import call_snippets_by_block

    return call_snippets_by_block(function, job.options["block_dim"])


KERNEL_PASSES: list[Pass[Job]] = [
    _SIMPLIFY,
    Pass("report_non_finite", lambda f, job: report_non_finite(f), when=lambda job: job.options["verify_fp"]),
    Pass("call_snippets_by_block", _call_snippets_by_block, when=lambda job: job.options["block_dim"] > 1),
]

# Once for a block layout, if threads cooperate


def block_passes(layout: BlockLayout) -> list[Pass[Job]]:
    """They give a kernel whose `tid(0)` is the block, and whose `parallel` loops go over its lanes."""
    from treadle._core.cpu.blocks.row_sums import sum_rows_in_registers
    from treadle._core.cpu.blocks.splitting import split_lanes
    from treadle._core.passes.blocks import (
        coalesce_tiles,
        forward_tiles,
        fuse_parallel_loops,
        lockstep,
        reuse_shared_memory,
    )

    return [
        _SIMPLIFY,
        Pass("lockstep", lambda f, job: lockstep(f, layout), removes="converge retire active_lanes"),
        Pass("split_lanes", lambda f, job: split_lanes(f, layout.width), removes="barrier lane block"),
        _SIMPLIFY,
        Pass("coalesce_tiles", lambda f, job: coalesce_tiles(f), optional=True),
        Pass("fuse_parallel_loops", lambda f, job: fuse_parallel_loops(f), optional=True),
        Pass("forward_tiles", lambda f, job: forward_tiles(f), optional=True),
        Pass("sum_rows_in_registers", lambda f, job: sum_rows_in_registers(f), optional=True),
        Pass("reuse_shared_memory", lambda f, job: reuse_shared_memory(f)),
    ]


def one_lane_passes() -> list[Pass[Job]]:
    """With `dissolving_passes`, the other way for blocks of one lane. `blocks/choice.py` weighs the two results."""
    from treadle._core.passes.blocks import fuse_parallel_loops, with_one_lane

    return [
        Pass("with_one_lane", lambda f, job: with_one_lane(f), removes="converge retire active_lanes lane"),
        _SIMPLIFY,
        Pass("fuse_parallel_loops", lambda f, job: fuse_parallel_loops(f), optional=True),
    ]


def dissolving_passes() -> list[Pass[Job]]:
    from treadle._core.cpu.blocks.dissolving import dissolve_blocks

    return [Pass("dissolve_blocks", lambda f, job: dissolve_blocks(f) or f)]


# Once for a variant


def _may_have_vectors(job: VariantJob) -> bool:
    return job.options["cpu_vectorize"] and job.variant.width != 1


def _has_scalar_loops(job: VariantJob) -> bool:
    return job.options["cpu_vectorize"] and job.variant.layout is not None and job.variant.layout.width == 1


def _specialise(function: Function, job: VariantJob) -> Function:
    return specialise(job.updates, job.variant, job.options)


def _vectorise_loops(function: Function, job: VariantJob) -> Function:
    from treadle._core.cpu.transforms.loop_vectorisation import vectorise_loops

    return vectorise_loops(function, job.updates.arrays, job.variant, job.target)


def _loop_nest(function: Function, job: VariantJob) -> Function:
    job.schedule = schedule(function, job.variant, job.target, job.options["cpu_vectorize"])
    return job.schedule.function


def _partition_loops(function: Function, job: VariantJob) -> Function:
    from treadle._core.cpu.transforms.loop_partitioning import gains_from_a_trial, partition_loops

    if gains_from_a_trial(function):
        job.schedule = job.schedule._replace(rivals=(*job.schedule.rivals, job.schedule.width))
    function, job.proofs = partition_loops(function, job.variant.width is not None, job.target, job.checks_bounds)
    return function


def _large_launch_passes() -> list[Pass[VariantJob]]:
    from treadle._core.cpu.transforms.gather_coalescing import coalesce_gathers
    from treadle._core.cpu.transforms.licm import hoist_loads
    from treadle._core.cpu.transforms.unroll_and_coalesce import unroll_and_coalesce

    return [
        Pass("licm", lambda f, job: hoist_loads(f), optional=True),
        Pass("unroll_and_coalesce", lambda f, job: unroll_and_coalesce(f), optional=True),
        Pass("coalesce_gathers", lambda f, job: coalesce_gathers(f, job.target), optional=True),
    ]


def variant_passes(is_large: bool) -> list[Pass[VariantJob]]:
    """A launch of a few threads gets only the passes that repay their time."""
    return [
        Pass("specialise", _specialise, removes="extent scope exit"),
        Pass("reconverge_loops", lambda f, job: reconverge_loops(f), when=_may_have_vectors, optional=True),
        Pass("vectorise_loops", _vectorise_loops, when=_has_scalar_loops, optional=True),
        Pass("loop_nest", _loop_nest, removes="tid launch_dim parallel"),
        *(_large_launch_passes() if is_large else ()),
        Pass("lower_math", lambda f, job: lower_math(f)),
        Pass("partition_loops", _partition_loops, when=lambda job: is_large, optional=True),
    ]


def every_pass() -> list[Pass[Any]]:
    from treadle._core.passes.blocks import BlockLayout

    for_blocks = *block_passes(BlockLayout(1)), *one_lane_passes(), *dissolving_passes()
    return [*grid_passes(), *KERNEL_PASSES, *for_blocks, *variant_passes(is_large=True)]
