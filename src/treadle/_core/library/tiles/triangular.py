"""Solves with triangular tiles."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle._core.frontend.composites import repeat
from treadle._core.frontend.context import machine
from treadle._core.frontend.conversions import select
from treadle._core.library.define import intrinsic
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import TileTypeError, TileValueError, one_of, require_same_dtype
from treadle._core.library.tiles.products import multiply
from treadle._core.library.tiles.routines import run_routine, working_on
from treadle._core.library.tiles.term import TileTerm, new_tile, tabulate
from treadle._core.types import scalars
from treadle._core.types.annotations import type_repr

_PANEL = 4  # rows


def require_square(operation: str, a: TileTerm) -> None:
    if a.dtype not in (scalars.float32, scalars.float64):
        raise TileTypeError(f"{operation}() needs a tile of float32 or float64, not of {type_repr(a.dtype)}")
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise TileValueError(f"{operation}() needs a square tile, got the shape {a.shape}")


def as_lower(a: TileTerm, fill_mode: Any) -> TileTerm:
    """The view in which the triangle that `fill_mode` names is the lower one."""
    return a if one_of(fill_mode, ("lower", "upper"), "fill_mode") == "lower" else a.transposed()


def product(a: TileTerm, b: TileTerm) -> TileTerm:
    out = new_tile(a.dtype, (a.shape[0], b.shape[1]))
    multiply(a, b, out)
    return out


def by_panels(n: int, panel: Callable[[Any, int], None]) -> None:
    """`panel(top, height)` for a few rows at a time.

    Each row depends on the one before. Within a panel that chain runs through registers, which are several times as
    quick to answer as a tile that was just written. The arithmetic is the same as for one row at a time.
    """
    first = n if n <= _PANEL else n % _PANEL
    if first:
        panel(0, first)
    if first < n:
        loops.in_turn(n // _PANEL, lambda i: panel(first + i * _PANEL, _PANEL))


def less_products(top: Any, starts: Sequence[Any], left: Callable[[Any, int], Any], right: Callable[[Any], Any]) -> Any:
    """For each row r of a panel, its start less `left(p, r) * right(p)` for all rows p above the panel."""

    def step(rests: Sequence[Any], p: Any) -> tuple[Any, ...]:
        factor = right(p)
        return tuple(rest - left(p, r) * factor for r, rest in enumerate(rests))

    return starts if type(top) is int else repeat(top, tuple(starts), step)


def _substitute_by_panels(triangle: TileTerm, x: TileTerm, j: Any, is_lower: bool, has_unit_diagonal: bool) -> None:
    n = x.shape[0]

    def row(step: Any) -> Any:
        return step if is_lower else n - 1 - step

    def panel(top: Any, height: int) -> None:
        rows, solved = [row(top + r) for r in range(height)], list[Any]()
        starts = [x.get(i, j) for i in rows]
        rests = less_products(top, starts, lambda p, r: triangle.get(rows[r], row(p)), lambda p: x.get(row(p), j))
        for i, rest in zip(rows, rests, strict=True):
            for k, known in zip(rows, solved, strict=False):
                rest = rest - triangle.get(i, k) * known
            solved.append(rest if has_unit_diagonal else rest / triangle.get(i, i))
            x.at(i, j).write(solved[-1])

    by_panels(n, panel)


def substitute(triangle: TileTerm, x: TileTerm, is_lower: bool, has_unit_diagonal: bool = False) -> None:
    """Replace the columns of `x` by the solutions for them. Only the named triangle is read."""
    n, columns = x.shape
    with working_on(x) as x:
        if machine().serial_blocks:
            loops.each([columns], lambda j: _substitute_by_panels(triangle, x, j, is_lower, has_unit_diagonal))
            return

        def eliminate(step: Any) -> None:
            k, first = (step, step + 1) if is_lower else (n - 1 - step, 0)
            if not has_unit_diagonal:
                loops.each([columns], lambda j: x.at(k, j).write(x.get(k, j) / triangle.get(k, k)))

            def subtract(i: Any, j: Any = 0) -> None:
                x.at(first + i, j).write(x.get(first + i, j) - triangle.get(first + i, k) * x.get(k, j))

            loops.each([n - 1 - step, columns] if columns > 1 else [n - 1 - step], subtract)

        loops.in_turn(n, eliminate)


def _solve(triangle: TileTerm, x: TileTerm, is_lower: bool) -> None:
    def backward(triangle: TileTerm, x: TileTerm, triangle_grad: TileTerm, x_grad: TileTerm) -> None:
        substitute(triangle.transposed(), x_grad, not is_lower)
        outer = product(x_grad, x.transposed())
        triangle_grad.fill(
            lambda i, j: triangle_grad.get(i, j) - select(i >= j if is_lower else i <= j, outer.get(i, j), 0.0)
        )

    name = "lower_solve" if is_lower else "upper_solve"
    run_routine(name, lambda triangle, x: substitute(triangle, x, is_lower), backward, triangle, x)


def _right_side(operation: str, triangle: TileTerm, y: TileTerm, in_place: bool) -> tuple[TileTerm, TileTerm]:
    """The tile that will hold the solution, and its view as columns."""
    require_square(operation, triangle)
    require_same_dtype(f"{operation}()", triangle, y)
    if y.ndim > 2 or y.shape[0] != triangle.shape[0]:
        raise TileValueError(f"a system of shape {triangle.shape} cannot have a right side of shape {y.shape}")
    loops.converge(operation)
    x = y if in_place else tabulate(y.shape, y.get, "shared", owned=False)
    return x, x if x.ndim == 2 else x.view((*x.shape, 1), (*x.strides, 1))


def _solve_once(operation: str, triangle: TileTerm, y: TileTerm, is_lower: bool, in_place: bool) -> TileTerm:
    x, columns = _right_side(operation, triangle, y, in_place)
    _solve(triangle, columns, is_lower)
    return x


@intrinsic(python=False)
def tile_lower_solve(L: TileTerm, y: TileTerm) -> TileTerm:
    """The `z` with `L @ z == y`, where only the lower triangle of `L` counts. `y` has one or two axes."""
    return _solve_once("tile_lower_solve", L, y, is_lower=True, in_place=False)


@intrinsic(python=False)
def tile_lower_solve_inplace(L: TileTerm, y: TileTerm) -> None:
    """Replace `y` by `tile_lower_solve(L, y)`."""
    _solve_once("tile_lower_solve_inplace", L, y, is_lower=True, in_place=True)


@intrinsic(python=False)
def tile_upper_solve(U: TileTerm, z: TileTerm) -> TileTerm:
    """The `x` with `U @ x == z`, where only the upper triangle of `U` counts. `z` has one or two axes."""
    return _solve_once("tile_upper_solve", U, z, is_lower=False, in_place=False)


@intrinsic(python=False)
def tile_upper_solve_inplace(U: TileTerm, z: TileTerm) -> None:
    """Replace `z` by `tile_upper_solve(U, z)`."""
    _solve_once("tile_upper_solve_inplace", U, z, is_lower=False, in_place=True)


def _solve_twice(operation: str, factor: TileTerm, y: TileTerm, fill_mode: Any, in_place: bool) -> TileTerm:
    x, columns = _right_side(operation, factor, y, in_place)
    lower = as_lower(factor, fill_mode)
    _solve(lower, columns, is_lower=True)
    _solve(lower.transposed(), columns, is_lower=False)
    return x


@intrinsic(python=False)
def tile_cholesky_solve(L: TileTerm, y: TileTerm, fill_mode: Any = "lower") -> TileTerm:
    """The `x` with `A @ x == y`, where `L` is `tile_cholesky(A, fill_mode)`."""
    return _solve_twice("tile_cholesky_solve", L, y, fill_mode, in_place=False)


@intrinsic(python=False)
def tile_cholesky_solve_inplace(L: TileTerm, y: TileTerm, fill_mode: Any = "lower") -> None:
    """Replace `y` by `tile_cholesky_solve(L, y, fill_mode)`."""
    _solve_twice("tile_cholesky_solve_inplace", L, y, fill_mode, in_place=True)


def pull_back_symmetric(lower: TileTerm, inner: TileTerm, has_unit_diagonal: bool = False) -> None:
    """Replace `inner` by `L^-T @ inner @ L^-1`."""
    substitute(lower.transposed(), inner, False, has_unit_diagonal)
    substitute(lower.transposed(), inner.transposed(), False, has_unit_diagonal)


def folded(whole: TileTerm, i: Any, j: Any) -> Any:
    """The gradient of an entry that stands for both (i, j) and (j, i)."""
    return whole.get(i, j) + select(i == j, 0.0, whole.get(j, i))


def lower_part(tile: TileTerm) -> TileTerm:
    return tabulate(tile.shape, lambda i, j: select(i >= j, tile.get(i, j), 0.0), owned=False)
