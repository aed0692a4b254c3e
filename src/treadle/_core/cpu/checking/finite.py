"""Reports what the checks of `passes/finite.py` find."""

from __future__ import annotations

from typing import Any

from treadle._core.cpu.binary import Site
from treadle._core.cpu.launch.layouts import launch_extents, thread_index
from treadle._core.cpu.launch.program import Program
from treadle._core.cpu.pool import Fault, abi
from treadle._core.ir.faults import NOT_FINITE, fault_error, has_finite_operands
from treadle._core.settings import findings


class CheckedProgram(Program):
    is_one_pass = False  # A graph has to come through `launch`.
    ordinal = 0  # of the launch that is running

    def describe_launch(self, block: bytes) -> str:
        return findings.describe_launch(self.ordinal, tuple(launch_extents(block)))

    def _raise(self, runner: Any, block: bytes, fault: Fault) -> None:  # type: ignore[override]
        """It returns if the fault is only to be printed."""
        site = runner.sites[fault.site]
        if site.check.kind != NOT_FINITE:
            super()._raise(runner, block, fault)
        layout, key = runner.plan.variant.layout, (self._traits.name, site.location and site.location.file)
        error = self._error(site, block, fault, layout.width if layout else 1)
        findings.not_finite(error, key, has_finite_operands(site.check, fault.values))

    def _error(self, site: Site, block: bytes, fault: Fault, width: int) -> Exception:
        number, lane = fault.thread - abi.MILD_THREADS, fault.values[0]
        if width > 1 and lane < 0:  # The lanes of a block share out a tile operation.
            unit, index = "block", [number]
        else:
            unit, index = "thread", thread_index(number * width + max(lane, 0), launch_extents(block))
        name, launch = self._traits.name, self.describe_launch(block)
        return fault_error(site.check, fault.values, site.location, name, index, unit, launch)
