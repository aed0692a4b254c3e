"""Fourier transforms of any length, by Stockham's algorithm, which needs no reordering pass.

Before a stage, slot `k * count + m` holds bin k of the transform of `x[m::count]`. A stage of radix r divides
`count` by r.
"""

import math
from typing import Any

from treadle.frontend.composites import compose, repeat
from treadle.frontend.conversions import as_term, zero
from treadle.library.define import intrinsic, wp
from treadle.library.tiles import loops
from treadle.library.tiles.arguments import TileTypeError
from treadle.library.tiles.routines import run_routine
from treadle.library.tiles.term import TileTerm, new_tile
from treadle.types.annotations import type_repr


def _prime_powers(number: int) -> dict[int, int]:
    powers: dict[int, int] = {}
    prime = 2
    while number > 1:
        prime = prime if prime * prime <= number else number
        while number % prime == 0:
            powers[prime], number = powers.get(prime, 0) + 1, number // prime
        prime += 1
    return powers


def _times(x: Any, y: Any) -> Any:
    return compose(x.type, [x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]])


class _Transform:
    def __init__(self, tile: TileTerm, sign: int) -> None:
        self.length, self.dtype = tile.shape[-1], tile.dtype
        self.rows = tile.size // self.length
        self.sides = new_tile(tile.dtype, (2, self.rows, self.length))  # a stage reads one and writes the other
        self.roots = new_tile(tile.dtype, (self.length,)).fill(lambda k: self._root(k, sign))

    def _root(self, k: Any, sign: int) -> Any:
        nearest = k - (2 * k > self.length).cast(wp.int32) * self.length  # a small angle has a small error
        angle = nearest.cast(self.dtype._wp_scalar_type_) * (sign * math.tau / self.length)
        return compose(self.dtype, [wp.cos(angle), wp.sin(angle)])

    def halve(self, side: Any, count: Any) -> Any:
        """`count` is a power of two."""
        count, half = count >> 1, self.length // 2

        def butterfly(row: Any, slot: Any) -> None:
            turn = slot & -count
            even = self.sides.get(side, row, slot + turn)
            odd = _times(self.sides.get(side, row, slot + turn + count), self.roots.get(turn))
            self.sides.at(1 - side, row, slot).write(even + odd)
            self.sides.at(1 - side, row, slot + half).write(even - odd)

        loops.each([self.rows, half], butterfly)
        return count

    def divide(self, side: Any, count: Any, radix: int) -> Any:
        count, length = count / radix, self.length

        def output(row: Any, slot: Any) -> None:
            m = slot % count
            turn = slot - m
            first = turn % (length // radix) * radix + m

            def step(state: Any, q: Any) -> Any:
                total, root = state
                total += _times(self.sides.get(side, row, first + q * count), self.roots.get(root))
                return total, (root + turn) % length

            self.sides.at(1 - side, row, slot).write(repeat(radix, (zero(self.dtype), 0), step)[0])

        loops.each([self.rows, length], output)
        return count


def _transform(tile: TileTerm, sign: int) -> None:
    transform, leading = _Transform(tile, sign), tile.shape[:-1]

    def slot(side: Any, index: tuple[Any, ...]) -> Any:
        return transform.sides.at(side, loops.linear_index(index[:-1], leading) if leading else 0, index[-1])

    loops.each(tile.shape, lambda *index: slot(0, index).write(tile.get(*index)))
    stages, count = 0, transform.length
    for radix, power in sorted(_prime_powers(count).items(), reverse=True):

        def stage(count: Any, number: Any, radix: int = radix, earlier: int = stages) -> Any:
            side = (number + earlier) & 1
            return transform.halve(side, count) if radix == 2 else transform.divide(side, count, radix)

        repeat(power, as_term(count), stage)
        stages, count = stages + power, count // radix**power
    tile.fill(lambda *index: slot(stages & 1, index).read())


def _run(operation: str, inout: TileTerm, sign: int) -> None:
    if inout.dtype not in (wp.vec2f, wp.vec2d):
        raise TileTypeError(f"{operation}() needs a tile of vec2f or vec2d, not of {type_repr(inout.dtype)}")
    loops.converge(operation)
    run_routine(operation, lambda tile: _transform(tile, sign), lambda _, grad: _transform(grad, -sign), inout)


@intrinsic(python=False)
def tile_fft(inout: TileTerm) -> None:
    """Replace a tile of complex numbers (`vec2f` or `vec2d`) by its Fourier transform along the last axis."""
    _run("tile_fft", inout, -1)


@intrinsic(python=False)
def tile_ifft(inout: TileTerm) -> None:
    """The inverse of `tile_fft`, except that it does not divide by the length."""
    _run("tile_ifft", inout, 1)
