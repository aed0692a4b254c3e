"""What the planner finds out about a kernel and its launches. It is plain data, which a warm start reads back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle._core.cpu.launch import privatisation
from treadle._core.cpu.launch.variant import Variant
from treadle._core.ir import ArrayParameter
from treadle._core.passes.analysis.dependences.witnesses import Dependence


class Plan(NamedTuple):
    variant: Variant
    total: int  # of what the pool counts: blocks, or the threads of the axes up to the lane axis
    inner_threads: int  # in each of those
    workers: int | None  # None for as many as there are cores
    copied: tuple[privatisation.Copied, ...] = ()
    allowed_workers: int | None = 1  # `workers`, if its atomics cost nothing
    row: int = 0  # With `Variant.by_rows`, how many of `total` go together, if several do.
    keeps_order: bool = False  # It takes slots from a counter, and gets more than one worker only if it proves long.
    keeps_width: bool = False  # It takes the same slots in every run, unless a trial changes its width.
    dependence: Dependence | None = None  # of its threads on each other's order

    def counts_row_by_row(self, dim: Sequence[int]) -> bool:
        """Whether `total` is equal runs, one for each index along the first axis. Graphs fuse launches by those."""
        layout = self.variant.layout
        return self.variant.axes[0] == 0 if layout is None else math.prod(dim[1:]) % layout.width == 0


class Traits(NamedTuple):
    """What launches need to know of a kernel, apart from plans and code. It is stored, so it holds no IR."""

    name: str
    offsets: tuple[int, ...]
    arrays: tuple[ArrayParameter, ...]
    # Positions in `arrays`.
    accessed: tuple[int, ...]
    written: tuple[int, ...]
    updated: tuple[int, ...]  # by atomics
    block_width: int  # the threads that cooperate
    divisors: tuple[int, ...]  # parameters: the extents that it divides by
    has_atomics: bool
    has_serial_loops: bool  # in a block's own code, which write to arrays; their vectors depend on what overlaps
    prints: bool
    is_predictable: bool
    is_reproducible: bool
    snippets: tuple[Any, ...]
