"""The kernel of a program. Its IR is made and analysed only for a question that no earlier run has answered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle._core.cpu.binary import CODE_OPTIONS
from treadle._core.cpu.launch.notes import Notes
from treadle._core.cpu.launch.plan import Traits
from treadle._core.cpu.launch.variant import Variant
from treadle._core.cpu.shared_code import Cache
from treadle._core.cpu.target import Target
from treadle._core.digests import digest
from treadle._core.ir import Kernel, format_function
from treadle._core.ir.building import build_lock
from treadle._core.settings import progress

if TYPE_CHECKING:
    from treadle._core.cpu.compiler import Translation
    from treadle._core.cpu.launch.planning import Planner


class Subject:
    """`identity` stands for the IR and the options, if the caller can tell them without lowering."""

    def __init__(
        self, lower: Callable[[], Kernel], options: Mapping[str, Any], cache: Cache, identity: str | None = None
    ) -> None:
        self._lower, self.options, self.cache = lower, options, cache
        self._planner: Planner | None = None
        self.notes = Notes(identity or f"{self._ir_hash} {sorted(options.items())!a}", cache)

    @functools.cached_property
    def _ir_hash(self) -> str:
        with build_lock:
            kernel = self._lower()
            text = f"{kernel.offsets}\n{kernel.arrays}\n{format_function(kernel.function)}"
        return digest(text).hex()

    @property
    def planner(self) -> Planner:
        if self._planner is None:
            with build_lock:
                from treadle._core.cpu.launch.planning import Planner  # A warm start does without the passes.

                kernel = self._lower()
                with progress.compiling(kernel.function.name):
                    self._planner = self._planner or Planner(kernel, self.options)
        return self._planner

    @functools.cached_property
    def _summary(self) -> tuple[Traits, str]:
        return self.notes.recall("summary", lambda: (self.planner.traits(), self._ir_hash))

    @property
    def traits(self) -> Traits:
        return self._summary[0]

    def code_key(self) -> str:
        """The same only for kernels whose variants have the same code."""
        return f"{[self.options[name] for name in CODE_OPTIONS]}\n{self._summary[1]}"

    def translate(self, variant: Variant, target: Target) -> Translation:
        with build_lock:
            from treadle._core.cpu import compiler

            updates = self.planner.updates_for(variant.layout)
            return compiler.translate(updates, self.traits.offsets, variant, self.options, target)

    def linked_snippets(self) -> Mapping[str, int]:
        return self.link(self.traits.snippets)

    def link(self, snippets: Sequence[Any]) -> Mapping[str, int]:
        if not snippets:
            return {}
        from treadle._core.snippets.host import link

        with build_lock:
            return link(list(snippets), self.options, self.cache)
