"""What one compiled form of a kernel may assume about its launches. `fact_finder.py` reads that from the arguments.

The defaults assume nothing. Such code fits any launch, so it is what exported wrappers get.
"""

from __future__ import annotations

from typing import NamedTuple

from treadle._core.ir import ArrayParameter

WIDEST = 16  # bytes of one access


class ArrayFacts(NamedTuple):
    dense: bool = False  # Its last stride is the size of an element.
    alignment: int = 1  # This divides its address, and every stride but a dense one.
    apart: bool = False  # It shares no byte with anything else that the kernel reaches, unless both are only read.
    constant: bool = False  # Nothing writes it while the kernel runs.
    bins: int = 0  # So many of its first bytes are worth a copy in shared memory, for atomics. Code is right for any.

    def implies(self, other: ArrayFacts) -> bool:
        pairs = zip(self[:-1], other[:-1], strict=True)
        return all(own >= assumed for own, assumed in pairs)


class LaunchFacts(NamedTuple):
    own_grid: bool = False  # One axis of blocks of `block_dim` threads, as many as the code asks for, and under 2^31.
    ndim: int = 0  # Of the launch, on such a grid. Zero also where threads cooperate: a `BlockLayout` has it then.
    small: bool = False  # Within each array that is accessed, strides and offsets in bytes fit 32 bits.
    arrays: tuple[tuple[ArrayParameter, ArrayFacts], ...] = ()  # those that are accessed

    def of(self, array: ArrayParameter) -> ArrayFacts:
        return next((facts for known, facts in self.arrays if known == array), ArrayFacts())

    def implies(self, other: LaunchFacts) -> bool:
        """Whether code for `other` is right for these launches."""
        return (
            self.own_grid >= other.own_grid
            and other.ndim in (0, self.ndim)
            and self.small >= other.small
            and all(self.of(array).implies(assumed) for array, assumed in other.arrays)
        )

    def coarse(self) -> LaunchFacts:
        """Without what sets one array apart from another. A kernel has few of these, whatever it is given."""
        is_apart = all(facts.apart for _, facts in self.arrays)
        kept = ((array, ArrayFacts(apart=True, constant=facts.constant)) for array, facts in self.arrays)
        return self._replace(arrays=tuple(kept) if is_apart else ())


NO_FACTS = LaunchFacts()
