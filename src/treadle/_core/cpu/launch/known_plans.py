"""Finds the plan of a launch among those of this run and of earlier ones, and asks the planner only for a new one."""

from __future__ import annotations

from collections.abc import Callable

from treadle._core.cpu.launch.layouts import Arrangements, BlockReader, launch_extents, overlapping_pairs
from treadle._core.cpu.launch.notes import Notes
from treadle._core.cpu.launch.plan import Plan, Traits
from treadle._core.cpu.pool import usable_cores
from treadle._core.passes.analysis.dependences.witnesses import Dependence


class KnownPlans:
    """`plan` is the planner's."""

    def __init__(self, traits: Traits, notes: Notes, plan: Callable[..., Plan]) -> None:
        self._traits, self._notes, self._plan = traits, notes, plan
        with_addresses = traits.has_atomics or traits.has_serial_loops
        self._reader = BlockReader(traits.offsets, traits.arrays, with_addresses, traits.divisors)
        self._arrangements = Arrangements(self._reader, traits.updated, traits.accessed)

    def plan(self, block: bytes, dependence: Dependence | None) -> Plan:
        traits, (shapes, layouts, overlaps, plans) = self._traits, self._arrangements.of(block)
        aliased = overlaps.among(self._reader.addresses(block)) if traits.has_atomics else ()
        if (aliased, dependence) not in plans:
            plans[aliased, dependence] = self._notes.recall(
                ("plan", shapes, aliased, dependence, usable_cores()),
                lambda: self._plan(launch_extents(block), layouts, aliased, dependence),
            )
        plan: Plan = plans[aliased, dependence]
        if not traits.has_serial_loops or plan.variant.layout is None:
            return plan
        pairs = overlapping_pairs(layouts, self._reader.addresses(block), traits.written, traits.accessed)
        return plan._replace(variant=plan.variant._replace(overlaps=pairs))
