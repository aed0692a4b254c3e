"""Operators and functions that work on a tile element by element."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.frontend.calls import call
from treadle._core.frontend.composites import CompositeTerm
from treadle._core.frontend.constructors import convert
from treadle._core.frontend.context import builder
from treadle._core.frontend.conversions import as_term, describe, select
from treadle._core.frontend.terms import Term
from treadle._core.ir.blocks import COOPERATIVE, reachable_nodes
from treadle._core.library.define import Constant, intrinsic, wp
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.arguments import (
    NeedsElementError,
    TileTypeError,
    TileValueError,
    broadcast_shape,
    checked_dtype,
    require_same_dtype,
)
from treadle._core.library.tiles.elements import accumulate, combine
from treadle._core.library.tiles.term import TileTerm, tabulate
from treadle._core.types import scalars
from treadle._core.types.annotations import is_composite_type, type_repr


def call_for_element(name: str, make_call: Callable[[], Any]) -> Any:
    """Call a user's function inside a loop over elements."""
    region, start = ir.Region(), len(builder().region.nodes)
    result = make_call()
    region.nodes = builder().region.nodes[start:]
    if any(node.op in COOPERATIVE for node in reachable_nodes(ir.Function(name, region))):
        raise TileValueError(f"'{name}' is applied to each element on its own, so it cannot use tiles itself")
    return result


def apply(function: Any, *arguments: Any) -> Term:
    """As `call_for_element`, for a function that gives one value."""
    name = getattr(function, "__name__", function)
    result = call_for_element(name, lambda: call(function, *arguments))
    if result is None or isinstance(result, tuple):
        raise TileTypeError(f"'{name}' must return one value, but returns {describe(result)}")
    return as_term(result)


def map_elements(operation: str, function: Callable[..., Any], operands: Sequence[Any]) -> TileTerm:
    """The tiles among the operands are broadcast together, and the others serve all elements."""
    shape = broadcast_shape(operation, *(x for x in operands if isinstance(x, TileTerm)))
    loops.converge(operation)
    views = [x.broadcast_to(shape) if isinstance(x, TileTerm) else x for x in operands]
    return tabulate(shape, lambda *index: function(*(x.get(*index) if isinstance(x, TileTerm) else x for x in views)))


def _rank_of_elements(operand: Any) -> int:
    """2 for matrices, 1 for vectors and their kin, and otherwise 0."""
    element: Any = operand.dtype if isinstance(operand, TileTerm) else getattr(operand, "type", None)
    return len(element._shape_) if is_composite_type(element) else 0


def operate(name: str, operands: Sequence[Any]) -> TileTerm:
    if name == "matmul":
        return wp.tile_matmul(*operands)
    if name in ("mul", "div") and set(map(_rank_of_elements, operands)) in ({1}, {2}):
        raise NeedsElementError(
            f"'{name}' of {' and '.join(map(describe, operands))} needs scalars on one side; "
            "wp.tile_map applies any other function to the elements"
        )
    if name in ("add", "sub", "bit_and", "bit_or", "bit_xor") and all(isinstance(x, TileTerm) for x in operands):
        require_same_dtype(f"'{name}'", *operands)
    return map_elements(f"'{name}' on tiles", lambda *elements: combine(name, *elements), operands)


def _accumulate(target: TileTerm, amounts: TileTerm, operator: str = "add") -> TileTerm:
    """An element of a broadcast tile gets the amounts of all positions that stand for it."""
    loops.each_owned(target.shape, lambda *index: accumulate(target.at(*index), amounts.get(*index), operator))
    return target


def operate_in_place(name: str, target: TileTerm, value: Any) -> TileTerm:
    """By way of a new tile, as `value` may overlap the target. Where it does not, the two loops become one."""
    if isinstance(value, TileTerm) and name != "matmul":
        value = value.broadcast_to(target.shape, f"for '{name}' in place, a tile")
    if name in ("add", "sub") and target.repeats_elements and isinstance(value, TileTerm):
        return _accumulate(target, map_elements(f"'{name}' in place", lambda x: x, (value,)), name)
    result = operate(name, (target, value))
    if result.shape != target.shape:
        raise TileValueError(f"'{name}' in place cannot put the shape {result.shape} into {target.shape}")
    require_same_dtype(f"'{name}' in place", target, result)
    return target.fill(result.get, owned=True)


@intrinsic(python=False)
def tile_map(op: Constant, a: TileTerm, *args: Any) -> TileTerm:
    """The tile of `op(a[i], ...)`. Tiles are broadcast together, and any other argument serves all elements."""
    return map_elements("tile_map", lambda *elements: apply(op, *elements), (a, *args))


@intrinsic(python=False)
def tile_map__pair(op: Constant, a: Any, b: Any) -> TileTerm:
    """The tile of `op(a[i], b[i])`. One of the two may be a single value."""
    if not isinstance(a, TileTerm) and not isinstance(b, TileTerm):
        raise TileTypeError(f"tile_map() needs a tile, got {describe(a)} and {describe(b)}")
    return map_elements("tile_map", lambda *elements: apply(op, *elements), (a, b))


@intrinsic(python=False)
def tile_astype(t: TileTerm, dtype: Constant) -> TileTerm:
    """A copy of a tile of scalars, converted to another scalar type."""
    dtype = checked_dtype(dtype)
    if not {t.dtype, dtype} <= set(scalars.SCALAR_TYPES):
        raise TileTypeError(f"tile_astype() converts scalars, not {type_repr(t.dtype)} to {type_repr(dtype)}")
    return map_elements("tile_astype", lambda element: convert(element, dtype), (t,))


@intrinsic(python=False)
def tile_axpy(alpha: Any, src: TileTerm, dest: TileTerm) -> None:
    """Do `dest += alpha * src`."""
    require_same_dtype("tile_axpy", src, dest)
    if isinstance(alpha, TileTerm | CompositeTerm):
        raise TileTypeError(f"tile_axpy() scales by a scalar, not by {describe(alpha)}")
    operate_in_place("add", dest, map_elements("tile_axpy", lambda x: x * alpha, (src,)))


@intrinsic(python=False)
def tile_diag_add(a: TileTerm, d: TileTerm) -> TileTerm:
    """A copy of the square tile `a` with the elements of `d` added to its diagonal."""
    require_same_dtype("tile_diag_add", a, d)
    if d.ndim != 1 or a.shape != d.shape * 2:
        raise TileValueError(f"tile_diag_add() needs the shapes (n, n) and (n,), got {a.shape} and {d.shape}")
    loops.converge("tile_diag_add")

    def element(i: Any, j: Any) -> Any:
        value = a.get(i, j)
        return select(i == j, combine("add", value, d.get(i)), value)

    return tabulate(a.shape, element, "shared")
