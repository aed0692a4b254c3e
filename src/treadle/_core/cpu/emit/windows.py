"""Gathers by a quotient, such as `counts[wp.tid() // 4]`, whose lanes read a few neighbouring elements between them.

One or two registers are loaded from lane 0's element onward, and each lane picks its own with a permutation.
"""

from __future__ import annotations

from collections.abc import Callable

from treadle._core.cpu.emit.addresses import Addressing
from treadle._core.cpu.emit.spelling import shaped, vector_literal
from treadle._core.cpu.emit.transposes import permuted
from treadle._core.ir import BOOL, I32, U32


def through_window(addressing: Addressing, registers: int, gather: Callable[[], list[str]]) -> list[str]:
    """For an access with `cost.window_registers`. Lanes that turn out to be further apart, or out of range, gather."""
    f, access, (index, extent, _) = addressing.f, addressing.access, addressing.axes[-1]
    code, words = f.code, shaped("i32", f.width)
    first = code.pure(f"extractelement {words} {f.vector(index)}, i32 0")
    left = f.scalar.op("sub", I32, f.get(extent), f.scalar.op("min", U32, first, f.get(extent)))
    length = f.scalar.op("min", U32, left, str(registers * f.width // access.count))
    places = f.wide.op("sub", I32, f.vector(index), f.spread(I32, first, 0))

    def pick() -> list[str]:
        pointer = addressing.pointer_at([*map(f.get, addressing.operands.indices[:-1]), first])
        scalars = f.spread(I32, f.scalar.op("mul", I32, length, str(access.count)), 0)

        def register(start: int) -> str:
            mask = f.wide.op("lt", I32, vector_literal("i32", range(start, start + f.width)), scalars)
            return code.masked_load("i32", f.width, code.offset(pointer, start * I32.size), mask)

        window = [register(k * f.width) for k in range(registers)]
        starts = f.wide.op("mul", I32, places, f.wide.const(I32, access.count))
        orders = [f.wide.op("add", I32, starts, f.wide.const(I32, k)) for k in range(access.count)]
        return [f.wide.bitcast(permuted(f, window, order), I32, access.type) for order in orders]

    is_inside = f.everywhere(f.wide.op("lt", U32, places, f.spread(I32, length, 0)))
    if access.ndim > 1:  # The window has checked only the last axis.
        is_inside = f.scalar.op("and", BOOL, is_inside, addressing.valid())
    return code.choose(is_inside, [f.type_of(result) for result in addressing.node.results], pick, gather, likely=True)
