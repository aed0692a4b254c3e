"""Lifts a kernel over a batch, as `vmap` does, and lets it take numbers from arrays. The body stays as it is.

    def scale(x: array[float], s: float, ...)        def scale(x: array2d[float], s: array[float], ...)
        i = tid()                                ->      item, i = tid()
                                                         x, s = x[item], s[0]

A kernel is lifted if its options have a `Lifting` under "lifting". It is then given the types on the right.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from treadle._core import ir
from treadle._core.frontend.context import builder
from treadle._core.frontend.conversions import parts_of
from treadle._core.frontend.structs import StructTerm
from treadle._core.frontend.terms import Place, ScalarTerm
from treadle._core.types.structs import Struct


class Lifting(NamedTuple):
    """The strings are paths, as in "x" and "bodies.mass"."""

    depth: int  # The launch has this many axes of the batch, and then the kernel's own.
    axes: tuple[tuple[str, tuple[int, ...]], ...]  # those that index each array; none for a number that is at 0
    structs: tuple[tuple[str, Struct], ...]  # the declared type of each struct that has a lifted field

    def item(self, path: str, argument: Any) -> Any:
        """What the body sees of an argument. Until `shift_axes`, the batch has the negative axes."""
        if (declared := dict(self.structs).get(path)) is not None:
            fields = tuple(self.item(f"{path}.{name}", field) for name, field in argument.fields.items())
            return StructTerm(declared, parts_of(fields))
        if (axes := dict(self.axes).get(path)) is None:
            return argument
        found = argument.named(path).item(tuple(ScalarTerm(builder().tid(axis - self.depth)) for axis in axes) or (0,))
        return found.read() if isinstance(found, Place) else found

    def shift_axes(self, kernel: ir.Function) -> None:
        for node in kernel.body.walk():
            if node.op == "tid":
                node.attr += self.depth
