"""Expands a chain of derivatives of a call, by the product rule, into a sum of terms.

A term is the multilinear form w · Dᵏf(x)[v₁, ..., vₖ], with operands in all its *slots* but one. That one is *open*,
and gives results. With `w` open the term is a tangent, and with a `v` open it is a gradient. A double backward is:

    vjp of (w · Df[open]) along v   ->   w · D²f[v, open] for x   +   open · Df[v] for w
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple


class Derivative(NamedTuple):
    mode: Literal["jvp", "vjp"]
    inputs: tuple[int, ...]  # among the parent's operands
    outputs: tuple[int, ...]  # among its results


class Term(NamedTuple):
    """The keys of the first slot, `w`, are results of the call, and those of the others are its operands.

    The values are positions among the operands of the whole chain, or in the open slot, among its results.
    """

    slots: tuple[Mapping[int, int], ...]
    open: int

    @property
    def order(self) -> int:
        return len(self.slots) - 1

    @property
    def is_gradient(self) -> bool:
        """Whether it is what a backward pass gives."""
        return self.order == self.open == 1

    @property
    def varied(self) -> set[int]:
        """The operands of the call by which it is a derivative."""
        return set().union(*self.slots[1:])


@functools.lru_cache(1024)
def expand(inputs: int, residuals: int, outputs: int, chain: tuple[Derivative, ...]) -> tuple[Term, ...]:
    """For a call with so many inputs, residuals and outputs. The residuals only save work, so they never vary."""
    terms, start = [Term(({at: at for at in range(outputs)},), 0)], inputs + residuals
    for derivative in chain:
        terms = [new for term in terms for new in _product_rule(term, derivative, inputs, start) if all(new.slots)]
        start += len(derivative.inputs if derivative.mode == "jvp" else derivative.outputs)
    return tuple(terms)


def _product_rule(term: Term, derivative: Derivative, inputs: int, start: int) -> Iterator[Term]:
    """The tangents or seeds are the operands from `start` on."""
    is_forward = derivative.mode == "jvp"
    varied = {at: k for k, at in enumerate(derivative.inputs, start if is_forward else 0)}
    kept = {at: k for k, at in enumerate(derivative.outputs, 0 if is_forward else start)}
    slots = list(term.slots)
    slots[term.open] = _renumbered(slots[term.open], kept)
    # The point `x` varies like one more slot, which holds the inputs themselves.
    for position, slot in enumerate([*slots, {at: at for at in range(inputs)}]):
        if position != term.open:
            changed = (*slots[:position], _renumbered(slot, varied), *slots[position + 1 :])
            yield Term(changed, term.open if is_forward else position)


def _renumbered(slot: Mapping[int, int], positions: Mapping[int, int]) -> dict[int, int]:
    return {key: positions[old] for key, old in slot.items() if old in positions}
