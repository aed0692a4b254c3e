"""Fourier transforms of any length.

A GPU's threads take a few points each through their registers, in a few passes. For the CPU's vectors, and for lengths
with a large prime factor, a row is folded into a matrix. Its columns are transformed side by side; it is
transposed, with a phase for each entry; and its columns are transformed again. So all but one of the passes go along
contiguous memory.
"""

import cmath
import math
from collections.abc import Sequence
from typing import Any

from treadle._core.frontend.composites import compose, repeat
from treadle._core.frontend.context import machine
from treadle._core.frontend.conversions import as_term, zero
from treadle._core.library.define import intrinsic, wp
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import TileTypeError
from treadle._core.library.tiles.routines import run_routine
from treadle._core.library.tiles.term import TileTerm, new_tile
from treadle._core.types.annotations import type_repr

_SHORTEST_FOLDED = 64
_LARGEST_PRIME, _LARGEST_RADIX = 7, 16  # in registers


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


def _root(dtype: Any, sign: int, k: Any, order: int) -> Any:
    """The k-th power of a root of unity, for k in [0, order)."""
    nearest = k - (2 * k > order).cast(wp.int32) * order  # a small angle has a small error
    angle = nearest.cast(dtype._wp_scalar_type_) * (sign * math.tau / order)
    return compose(dtype, [wp.cos(angle), wp.sin(angle)])


class _Columns:
    """Stockham's algorithm, which needs no reordering. Each stage reads one side of the memory and writes the other.

    Before a stage, slot `k * count + m` of a column holds bin k of the transform of `column[m::count]`. A stage of
    radix r divides `count` by r. Real and imaginary parts lie apart.
    """

    def __init__(self, memory: TileTerm, dtype: Any, length: int) -> None:
        _, self.rows, size = memory.shape
        self.dtype, self.length, self.width = dtype, length, size // length
        self.planes = memory.reshaped(4, self.rows, length, self.width)

    def get(self, side: Any, *index: Any) -> Any:
        return compose(self.dtype, [self.planes.get(2 * side + part, *index) for part in (0, 1)])

    def put(self, value: Any, side: Any, *index: Any) -> None:
        for part in (0, 1):
            self.planes.at(2 * side + part, *index).write(value[part])

    def transform(self, side: int, sign: int) -> int:
        """Gives the side that has the result."""
        roots = new_tile(self.dtype, (self.length,)).fill(lambda k: _root(self.dtype, sign, k, self.length))
        count = self.length
        for radix, power in sorted(_prime_powers(count).items(), reverse=True):

            def stage(count: Any, number: Any, radix: int = radix, first: int = side) -> Any:
                count /= radix
                if radix == 2:
                    self._butterflies((first + number) & 1, count, roots)
                else:
                    self._sums((first + number) & 1, count, roots, radix)
                return count

            repeat(power, as_term(count), stage)
            side, count = (side + power) & 1, count // radix**power
        return side

    def _butterflies(self, side: Any, count: Any, roots: TileTerm) -> None:
        """`count` is a power of two."""
        half = self.length // 2

        def butterfly(row: Any, slot: Any, column: Any) -> None:
            turn = slot & -count
            even = self.get(side, row, slot + turn, column)
            odd = _times(self.get(side, row, slot + turn + count, column), roots.get(turn))
            self.put(even + odd, 1 - side, row, slot, column)
            self.put(even - odd, 1 - side, row, slot + half, column)

        loops.each([self.rows, half, self.width], butterfly)

    def _sums(self, side: Any, count: Any, roots: TileTerm, radix: int) -> None:
        def output(row: Any, slot: Any, column: Any) -> None:
            m = slot % count
            turn = slot - m
            first = turn % (self.length // radix) * radix + m

            def step(state: Any, q: Any) -> Any:
                total, root = state
                total += _times(self.get(side, row, first + q * count, column), roots.get(root))
                return total, (root + turn) % self.length

            self.put(repeat(radix, (zero(self.dtype), 0), step)[0], 1 - side, row, slot, column)

        loops.each([self.rows, self.length, self.width], output)


def _turned(x: Any, sign: int, k: int, order: int) -> Any:
    """Times a constant power of a root of unity. Quarter turns are exact."""
    if 4 * k % order:
        root = cmath.rect(1.0, sign * math.tau * math.remainder(k, order) / order)
        return _times(x, (root.real, root.imag))
    for _ in range(sign * 4 * k // order % 4):
        x = compose(x.type, [-x[1], x[0]])
    return x


def _in_registers(points: Sequence[Any], sign: int) -> list[Any]:
    """Cooley and Tukey's decimation in time, as straight-line code."""
    length = len(points)
    if length == 1:
        return list(points)
    prime = min(_prime_powers(length))
    parts, bins = [_in_registers(points[start::prime], sign) for start in range(prime)], dict[int, Any]()
    for k, column in enumerate(zip(*parts, strict=True)):
        first, *others = (_turned(x, sign, n * k, length) for n, x in enumerate(column))
        for q in range(prime):
            bins[k + q * length // prime] = sum(
                (_turned(x, sign, n * q, prime) for n, x in enumerate(others, 1)), first
            )
    return [bins[k] for k in range(length)]


def _radices(length: int) -> list[int]:
    """As few and as even as the prime factors easily allow. The largest come first, where no phases are needed."""
    primes = [prime for prime, power in _prime_powers(length).items() for _ in range(power)]
    radices: list[int] = []
    while math.prod(radices) < length or max(radices, default=1) > _LARGEST_RADIX:
        radices = [1] * (len(radices) + 1)
        for prime in reversed(primes):
            radices[radices.index(min(radices))] *= prime
    return sorted(radices, reverse=True)


def _pass_in_registers(source: TileTerm, target: TileTerm, sign: int, done: int, radix: int) -> None:
    """Stockham's, from transforms of `done` points to those of `done * radix`. The last writes just where it reads."""
    *leading, length = source.shape

    def butterfly(*index: Any) -> None:
        *row, slot = index
        k = slot & (done - 1) if done.bit_count() == 1 else slot % done
        points = [source.get(*row, slot + n * (length // radix)) for n in range(radix)]
        phases: dict[int, Any] = {}
        for n in range(1, radix if done > 1 else 0):
            # Most phases are products of others, but of so few that their errors stay small.
            part = 4 if n > 4 else 1
            if n in (1, 4):
                phases[n] = _root(source.dtype, sign, n * k, done * radix)
            else:
                phases[n] = _times(phases[part], phases[n - part])
            points[n] = _times(points[n], phases[n])
        for n, value in enumerate(_in_registers(points, sign)):
            target.at(*row, (slot - k) * radix + k + n * done).write(value)

    loops.each([*leading, length // radix], butterfly)


def _transform(tile: TileTerm, sign: int) -> None:
    if machine().serial_blocks or max(_prime_powers(tile.shape[-1]), default=1) > _LARGEST_PRIME:
        _transform_folded(tile, sign)
        return
    radices, source = _radices(tile.shape[-1]), tile
    for number, radix in enumerate(radices):
        target = tile.allocate() if source is tile and radices[number + 1 :] else tile
        _pass_in_registers(source, target, sign, math.prod(radices[:number]), radix)
        source = target


def _transform_folded(tile: TileTerm, sign: int) -> None:
    *leading, length = tile.shape
    rows, dtype = math.prod(leading), tile.dtype
    divisors = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    width = divisors[-1] if length >= _SHORTEST_FOLDED else 1
    memory = new_tile(dtype._wp_scalar_type_, (4, rows, length))
    first, second = _Columns(memory, dtype, length // width), _Columns(memory, dtype, width)

    def element(row: Any, position: Any) -> Any:
        return tile.at(*(loops.unravel(row, leading) if leading else ()), position)

    whole = _Columns(memory, dtype, 1)
    loops.each([rows, length], lambda row, k: whole.put(element(row, k).read(), 0, row, 0, k))
    side = first.transform(0, sign)
    if width > 1:

        def transpose(row: Any, j: Any, k: Any) -> None:
            second.put(_times(first.get(side, row, k, j), _root(dtype, sign, j * k, length)), 1 - side, row, j, k)

        loops.each([rows, width, first.length], transpose)
        side = second.transform(1 - side, sign)
    loops.each([rows, length], lambda row, k: element(row, k).write(whole.get(side, row, 0, k)))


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
