"""The Cholesky factorisation."""

import itertools
from typing import Any

from treadle._core.frontend.composites import repeat
from treadle._core.frontend.context import builder, current, machine
from treadle._core.frontend.conversions import coerce, select, truth
from treadle._core.library.define import Constant, intrinsic, wp
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import require_same_dtype
from treadle._core.library.tiles.routines import run_routine, working_on
from treadle._core.library.tiles.term import TileTerm, tabulate
from treadle._core.library.tiles.triangular import (
    as_lower,
    by_panels,
    folded,
    less_products,
    lower_part,
    product,
    pull_back_symmetric,
    require_square,
)

_NOT_POSITIVE_DEFINITE = (
    "the matrix is not positive definite: the pivot of row {0} is zero, negative or NaN. "
    "Give a positive pivot_floor, or set the option check_pivots=False to get NaNs"
)


def _root_of_pivot(pivot: Any, floors: TileTerm | None, row: Any) -> Any:
    """A NaN stays one."""
    return wp.sqrt(pivot if floors is None else select(pivot < floors.get(row), floors.get(row), pivot))


def _factor_panel(upper: TileTerm, floors: TileTerm | None, top: Any, height: int) -> None:
    rows, columns = range(height), [upper.shape[0] - top]

    def column(j: Any) -> list[Any]:
        return [upper.get(top + r, top + j) for r in rows]

    def reduce(j: Any) -> None:
        old = column(j)
        new = less_products(top, old, lambda p, r: upper.get(p, top + r), lambda p: upper.get(p, top + j))
        for r in rows:
            upper.at(top + r, top + j).write(select(j >= r, new[r], old[r]))

    if type(top) is not int:
        loops.each(columns, reduce)
    corner: dict[tuple[int, int], Any] = {}  # the factor of the square on the diagonal
    for r, c in itertools.combinations_with_replacement(rows, 2):
        rest = upper.get(top + r, top + c)
        for q in range(r):
            rest = rest - corner[q, r] * corner[q, c]
        corner[r, c] = _root_of_pivot(rest, floors, top + r) if r == c else rest / corner[r, r]

    def finish(j: Any) -> None:
        solved = list[Any]()
        for r, old in enumerate(column(j)):
            rest = old
            for q, known in enumerate(solved):
                rest = rest - corner[q, r] * known
            solved.append(rest / corner[r, r])
            upper.at(top + r, top + j).write(select(j > r, solved[-1], select(j == r, corner[r, r], old)))

    loops.each(columns, finish)


def _factor(lower: TileTerm, floors: TileTerm | None = None) -> None:
    """Cholesky in place, a column at a time. The other triangle is left alone."""
    n = lower.shape[0]
    with working_on(lower.transposed()) as upper:
        if machine().serial_blocks:
            by_panels(n, lambda top, height: _factor_panel(upper, floors, top, height))
            return

        def row(k: Any) -> None:
            def reduced(j: Any) -> Any:
                return repeat(k, upper.get(k, j), lambda rest, p: rest - upper.get(p, k) * upper.get(p, j))

            loops.each([n - k], lambda j: upper.at(k, k + j).write(reduced(k + j)))
            pivot = _root_of_pivot(upper.get(k, k), floors, k)
            loops.each([n - k], lambda j: upper.at(k, k + j).write(select(j == 0, pivot, upper.get(k, k + j) / pivot)))

        loops.in_turn(n, row)


def _factor_backward(lower: TileTerm, grad: TileTerm) -> None:
    """From Murray, "Differentiation of the Cholesky decomposition" (2016)."""
    inner = product(lower_part(lower).transposed(), lower_part(grad))
    inner.fill(lambda i, j: select(i > j, inner.get(i, j), select(i == j, 0.5 * inner.get(i, j), 0.0)))
    pull_back_symmetric(lower, inner)
    grad.fill(lambda i, j: select(i >= j, folded(inner, i, j), grad.get(i, j)))


def _floored_backward(lower: TileTerm, floors: TileTerm, grad: TileTerm, floors_grad: TileTerm) -> None:
    """A column at a time, from the last. A pivot that was raised passes its gradient to its floor."""
    n = lower.shape[0]

    def column(step: Any) -> None:
        k = n - 1 - step
        root = lower.get(k, k)

        def below_diagonal(i: Any) -> Any:
            def less_later(rest: Any, m: Any) -> Any:
                j = k + 1 + m
                entry = grad.get(wp.max(i, j), wp.min(i, j))
                return rest - select(i == j, 2.0 * entry, entry) * lower.get(j, k)

            return repeat(step, grad.get(i, k), less_later) / root

        loops.each([step], lambda i: grad.at(k + 1 + i, k).write(below_diagonal(k + 1 + i)))
        (taken,) = loops.reduce([step], lambda i: [grad.get(k + 1 + i, k) * lower.get(k + 1 + i, k)], ["add"])

        def diagonal() -> None:
            share, was_raised = (grad.get(k, k) - taken) / (2.0 * root), root <= wp.sqrt(floors.get(k))
            floors_grad.at(k).write(floors_grad.get(k) + select(was_raised, share, 0.0))
            grad.at(k, k).write(select(was_raised, 0.0, share))

        loops.once(diagonal)

    loops.in_turn(n, column)


def _require_positive_pivots(lower: TileTerm) -> None:
    """A bad pivot spoils all that follow it, so a good matrix costs one test."""
    n = lower.shape[0]

    def report() -> None:
        first = repeat(n, n - 1, lambda first, k: select(lower.get(k, k) > 0.0, first, wp.min(first, k)))
        builder().check(truth(False), "value", _NOT_POSITIVE_DEFINITE, first.value)

    loops.when(lower.get(n - 1, n - 1) > 0.0, tuple, report)


def _floors(a: TileTerm, pivot_floor: Any) -> TileTerm | None:
    """A copy, since they may be a view of the matrix."""
    if isinstance(pivot_floor, TileTerm):
        require_same_dtype("pivot_floor", a, pivot_floor)
        return pivot_floor.broadcast_to(a.shape[:1], "a pivot_floor").duplicate()
    if pivot_floor is None:
        return None
    floor = coerce(pivot_floor, a.dtype, "pivot_floor")
    return tabulate(a.shape[:1], lambda _: floor, owned=floor.value.const is None)


def _factor_in_place(lower: TileTerm, floors: TileTerm | None) -> None:
    if floors is None:
        run_routine("tile_cholesky", _factor, _factor_backward, lower)
    else:
        run_routine("floored_cholesky", _factor, _floored_backward, lower, floors)
    if current().options.get("check_pivots"):
        _require_positive_pivots(lower)


def _triangle_of(a: TileTerm, fill_mode: Any) -> TileTerm:
    is_lower = as_lower(a, fill_mode) is a
    return tabulate(a.shape, lambda i, j: select(i >= j if is_lower else i <= j, a.get(i, j), 0.0), "shared", False)


@intrinsic(python=False)
def tile_cholesky(A: TileTerm, fill_mode: Any = "lower", *, pivot_floor: Any = None) -> TileTerm:
    """The lower triangular `L` with `L @ L.T == A`, or for "upper" its transpose. Only that triangle of `A` is read.

    A pivot, which is `L[k, k] ** 2`, is raised to `pivot_floor`: a number, or a tile with one for each row. One that is
    not positive is a ValueError; see the option `check_pivots`.
    """
    require_square("tile_cholesky", A)
    loops.converge("tile_cholesky")
    factor = _triangle_of(A, fill_mode)
    _factor_in_place(as_lower(factor, fill_mode), _floors(A, pivot_floor))
    return factor


@intrinsic(python=False)
def tile_cholesky_inplace(
    A: TileTerm, fill_mode: Any = "lower", zero_opposite: Constant = True, *, pivot_floor: Any = None
) -> None:
    """Replace `A` by its `tile_cholesky`. Without `zero_opposite`, the other triangle keeps its values."""
    require_square("tile_cholesky_inplace", A)
    loops.converge("tile_cholesky_inplace")
    lower, floors = as_lower(A, fill_mode), _floors(A, pivot_floor)
    if zero_opposite:
        loops.each(A.shape, lambda i, j: loops.when(i < j, lambda: lower.at(i, j).write(0.0)))
    _factor_in_place(lower, floors)
