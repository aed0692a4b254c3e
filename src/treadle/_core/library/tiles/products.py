"""The matrix product."""

from functools import partial
from typing import Any

from treadle._core.frontend.calls import has_shared_arguments
from treadle._core.frontend.composites import repeat
from treadle._core.frontend.constructors import convert
from treadle._core.frontend.context import builder, current, machine
from treadle._core.frontend.conversions import primitive
from treadle._core.ir import Parallel
from treadle._core.ir.blocks import shared_root
from treadle._core.library.define import Scalar, intrinsic
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import TileTypeError, TileValueError, one_of
from treadle._core.library.tiles.routines import run_routine, with_contiguous_rows
from treadle._core.library.tiles.term import TileTerm, new_tile
from treadle._core.types import scalars
from treadle._core.types.annotations import type_repr

_MOST_ROWS = 8  # that one run keeps in registers, so that each element it reads of `b` is used that often
_NARROW = 4  # columns, fewer than which are not worth a vector
_SHORTEST_DOT = 16
_PRECISIONS = ("default", "tf32")


def _vector_length(out: TileTerm) -> tuple[int, bool]:
    """How well the rows of a result suit the CPU's vectors."""
    return min(out.shape[1], _NARROW), out.strides[1] == 1


def _working_type(out: TileTerm) -> Any:
    return scalars.float64 if out.dtype is scalars.float64 else scalars.float32


def multiply(
    a: TileTerm, b: TileTerm, out: TileTerm, alpha: Any = 1.0, beta: Any = 0.0, precision: str = "default"
) -> None:
    """`out = alpha * a @ b + beta * out`, where `out` is not read if `beta` is zero."""
    working = _working_type(out)
    alpha, beta = convert(alpha, working), convert(beta, working)
    if not machine().serial_blocks:
        _multiply_as_one_operation(a, b, out, alpha, beta, precision)
        return
    if a.shape[1] >= _SHORTEST_DOT:
        if out.shape[1] < _NARROW and a.strides[1] == 1:
            _multiply_by_dots(a, b, out, alpha, beta)
            return
        if out.shape[0] < _NARROW and b.strides[0] == 1:
            _multiply_by_dots(b.transposed(), a.transposed(), out.transposed(), alpha, beta)
            return
    if _vector_length(out.transposed()) > _vector_length(out):
        a, b, out = b.transposed(), a.transposed(), out.transposed()
    rows, columns = out.shape
    height = min(rows, _MOST_ROWS)
    if a.shape[1] == 1:
        height = 1  # An outer product is elementwise, and in that shape it fuses with the loops around it.
    b = with_contiguous_rows(b) if rows > height or min(b.shape) >= _SHORTEST_DOT else b

    def strip(top: Any, count: int, j: Any) -> None:
        def step(sums: tuple[Any, ...], k: Any) -> tuple[Any, ...]:
            factor = b.get(k, j).cast(working)
            return tuple(primitive("fma", a.get(top + r, k).cast(working), factor, sums[r]) for r in range(count))

        for r, total in enumerate(repeat(a.shape[1], (convert(0, working),) * count, step)):
            _blend(out.at(top + r, j), alpha * total, beta)

    loops.each([rows // height, columns], lambda i, j: strip(i * height, height, j))
    if rows % height:
        loops.each([columns], lambda j: strip(rows - rows % height, rows % height, j))


def _multiply_as_one_operation(a: TileTerm, b: TileTerm, out: TileTerm, alpha: Any, beta: Any, precision: str) -> None:
    """The plain definition, which the back end shares out among its lanes. See `ir.Parallel`."""

    def element(i: Any, j: Any) -> None:
        def step(total: Any, k: Any) -> Any:
            return primitive("fma", a.get(i, k).cast(total.type), b.get(k, j).cast(total.type), total)

        _blend(out.at(i, j), alpha * repeat(a.shape[1], convert(0, alpha.type), step), beta)

    loops.each(out.shape, element)
    builder().region.nodes[-1].attr = Parallel(product=precision)


def _multiply_by_dots(a: TileTerm, b: TileTerm, out: TileTerm, alpha: Any, beta: Any) -> None:
    """For a matrix and a few vectors. The CPU's vectors run along the rows of `a`."""
    columns = with_contiguous_rows(b.transposed())

    def entry(i: Any, j: Any) -> None:
        def term(k: Any) -> list[Any]:
            return [a.get(i, k).cast(alpha.type) * columns.get(j, k).cast(alpha.type)]

        (total,) = loops.reduce(a.shape[1:], term, ["add"])
        loops.once(lambda: _blend(out.at(i, j), alpha * total, beta))

    loops.in_turn(out.shape[0], lambda i: loops.in_turn(out.shape[1], lambda j: entry(i, j)))


def _blend(element: Any, product: Any, beta: Any) -> None:
    value = loops.either(beta == 0.0, lambda: product, lambda: product + beta * element.read().cast(product.type))
    element.write(value.cast(element.type))


def _multiply_backward(
    a: Any, b: Any, out: Any, alpha: Any, beta: Any, a_grad: Any, b_grad: Any, out_grad: Any, precision: str
) -> None:
    multiply(out_grad, b.transposed(), a_grad, alpha, 1.0, precision)
    multiply(a.transposed(), out_grad, b_grad, alpha, 1.0, precision)
    out_grad.fill(lambda i, j: out_grad.get(i, j) * beta)


def _check(a: TileTerm, b: TileTerm, out: TileTerm | None, precision: str) -> None:
    tiles = [a, b, a if out is None else out]
    for tile in tiles:
        if tile.dtype not in scalars.FLOAT_TYPES:
            raise TileTypeError(f"tile_matmul() multiplies tiles of floats, not of {type_repr(tile.dtype)}")
    if tiles[2].dtype is scalars.bfloat16:
        raise TileTypeError("tile_matmul() cannot accumulate in bfloat16; give it an `out` tile of another float type")
    if precision == "tf32" and {t.dtype for t in tiles} != {scalars.float32}:
        raise TileTypeError("the precision 'tf32' is for tiles of float32")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise TileValueError(f"tile_matmul() needs the shapes (m, k) and (k, n), got {a.shape} and {b.shape}")
    if out is not None and out.shape != (a.shape[0], b.shape[1]):
        raise TileValueError(f"the product of shapes {a.shape} and {b.shape} does not fit a tile of shape {out.shape}")


def _may_be_overwritten(factor: TileTerm, out: TileTerm) -> bool:
    """The caller of a function may pass one tile for both. Scarce memory is spent only where one is seen to."""
    shares = factor.shares_memory_with(out)
    if shares is not None:
        return shares
    allows_for_it = machine().ample_shared_memory or has_shared_arguments(current().session)
    return allows_for_it and factor.dtype is out.dtype and shared_root(out.parts[0]) is None


def _run(a: TileTerm, b: TileTerm, out: TileTerm, alpha: Any, beta: Any, precision: str) -> None:
    session, forward = current().session, partial(multiply, precision=precision)
    backward = partial(_multiply_backward, precision=precision)
    loops.converge("tile_matmul")
    a, b = (factor.duplicate() if _may_be_overwritten(factor, out) else factor for factor in (a, b))
    alpha, beta = convert(alpha, out.dtype), convert(beta, out.dtype)
    if not session.options.get("enable_backward") or None not in (alpha.value.const, beta.value.const):
        run_routine("tile_matmul", forward, backward, a, b, out, alpha, beta)
        return
    # A routine passes no gradient to a scalar, so factors that may need one are applied outside it.
    product = new_tile(_working_type(out), out.shape, "shared")
    run_routine("tile_matmul", forward, backward, a, b, product, convert(1, product.dtype), convert(0, product.dtype))
    _scale_into(out, product, alpha.cast(product.dtype), beta.cast(product.dtype))


def _scale_into(out: TileTerm, product: TileTerm, alpha: Any, beta: Any) -> None:
    """Where `beta` is zero its gradient still needs the old elements, but a NaN among them must not spread."""

    def element(i: Any, j: Any) -> Any:
        value, old = alpha * product.get(i, j), out.get(i, j).cast(product.dtype)
        is_ignored = primitive("and", beta == 0.0, old - old != 0.0)
        return loops.either(is_ignored, lambda: value, lambda: value + beta * old).cast(out.dtype)

    if beta.value.const == 0:
        out.fill(lambda i, j: (alpha * product.get(i, j)).cast(out.dtype))
    else:
        out.fill(element)


@intrinsic(python=False)
def tile_matmul(a: TileTerm, b: TileTerm, alpha: Scalar = 1.0, precision: Any = "default") -> TileTerm:
    """The tile `alpha * a @ b`, with the element type of `a`.

    `precision="tf32"` lets a GPU round float32 factors to 11 bits for its tensor cores, also in the gradient.
    """
    precision = one_of(precision, _PRECISIONS, "precision")
    _check(a, b, None, precision)
    out = new_tile(a.dtype, (a.shape[0], b.shape[1]), "shared")
    _run(a, b, out, alpha, 0.0, precision)
    return out


@intrinsic(python=False)
def tile_matmul__into(
    a: TileTerm, b: TileTerm, out: TileTerm, alpha: Any = 1.0, beta: Any = 1.0, precision: Any = "default"
) -> None:
    """Do `out = alpha * a @ b + beta * out`. If `beta` is zero, `out` is not read."""
    precision = one_of(precision, _PRECISIONS, "precision")
    _check(a, b, out, precision)
    _run(a, b, out, alpha, beta, precision)
