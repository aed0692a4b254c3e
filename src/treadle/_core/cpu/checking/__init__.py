"""Programs whose launches look for NaNs and data races. They are loaded only if an option asks for that."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

from treadle._core.cpu.checking.finite import CheckedProgram
from treadle._core.cpu.checking.races import RaceProgram
from treadle._core.cpu.launch.grid import GridProgram
from treadle._core.cpu.launch.program import Program
from treadle._core.cpu.shared_code import Cache
from treadle._core.ir import Kernel
from treadle._core.ir.grid import uses_grid


class _Counting(Program):
    """So that a report can say which launch it is about."""

    def __init__(self, kernel: Kernel, options: Mapping[str, Any], cache: Cache) -> None:
        super().__init__(kernel, options, cache)
        self._ordinals = itertools.count(1)

    def launch(self, block: bytes) -> None:
        self.ordinal = next(self._ordinals)
        super().launch(block)


@functools.cache
def _kind(has_grid: bool, checks_races: bool) -> type[Program]:
    """Each phase between two `grid_sync`s is checked as a launch of its own."""
    bases = _Counting, *[GridProgram] * has_grid, RaceProgram if checks_races else CheckedProgram
    return type("CheckedProgram", bases, {})


def checked_program(kernel: Kernel, options: Mapping[str, Any], cache: Cache) -> Program:
    return _kind(uses_grid(kernel.function), bool(options["check_races"]))(kernel, options, cache)
