"""What the traversals are written with: helper functions, structs, and memory without index checks.

The tables of a grid or tree are ours and consistent, so their indices need no check. Users' arrays keep theirs.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from treadle._core import ir
from treadle._core.frontend import (
    CompositeTerm,
    Definition,
    Function,
    Memory,
    Overload,
    ScalarTerm,
    builder,
    coerce,
    index_value,
    part_types,
    primitive,
    truth,
)
from treadle._core.frontend.context import machine
from treadle._core.library.define import Constant, wp
from treadle._core.types import layout
from treadle._core.types.annotations import canonical_type
from treadle._core.types.composites import vector

ALIGNED_TABLES: list[Any] = []  # The types of element whose tables start at a multiple of 16 bytes.


def helper(func: Any, derivative: Any = None) -> Any:
    """As `@builtin`, for a function that is not public."""
    overload = Overload(Definition(func, in_library=True))
    overload.derivative = derivative and Definition(derivative, in_library=True)
    return Function(func.__name__, overload)


def rare_helper(func: Any) -> Any:
    """As `@builtin(rare=True)`, for a function that is not public."""
    return Function(func.__name__, Overload(Definition(func, in_library=True), rare=True))


def intrinsic_helper(func: Any) -> Any:
    """As `@intrinsic`, for a function that is not public."""
    return Function(func.__name__, Overload(Definition(func, in_library=True), is_intrinsic=True))


class Fields:
    """The base of the structs here. It tells type checkers that they are made from fields, and stand for terms too."""

    if TYPE_CHECKING:
        cls: ClassVar[Any]

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...


def table_view(address: Any, element: Any, length: ir.Value | None = None) -> ir.ArrayView:
    b = builder()
    extent = b.const(ir.I32, 2**31 - 1) if length is None else length
    stride = b.const(ir.I64, layout.size_of(element))
    return ir.ArrayView(b.bitcast(address.value, ir.PTR), b.const(ir.PTR, 0), (extent,), (stride,))


@intrinsic_helper
def peek(address: wp.uint64, element: Constant, index: Any) -> Any:
    """An element of the table at `address`."""
    if machine().wide_loads and element in ALIGNED_TABLES:
        address = primitive("and", address, 2**64 - 16)  # It changes nothing, but shows the compiler.
    return Memory(
        table_view(address, element), [index_value(index)], canonical_type(element), "geometry", checked=False
    ).read()


class _Slots(CompositeTerm):
    __slots__ = ()

    def with_parts(self, parts: Sequence[ir.Value]) -> Any:
        return _Slots(self.type, parts)

    def item(self, indices: tuple[Any, ...]) -> ScalarTerm:
        return self.at(index_value(indices[0]))

    def with_item(self, indices: tuple[Any, ...], value: Any) -> Any:
        return self.with_parts(self.replaced(index_value(indices[0]), coerce(value, self.dtype)).parts)


@intrinsic_helper
def slots(count: Constant, dtype: Constant) -> Any:
    """A thread's own row of more than 16 numbers. They start out undefined, and indices are not checked."""
    b, t = builder(), vector(count, canonical_type(dtype))
    return _Slots(t, [b.buffer_new(b.undefined(part_types(t)[0].element), count)])


@intrinsic_helper
def require(condition: bool, message: Constant, *values: Any) -> None:
    """Have the launch raise ValueError unless the condition holds. The thread carries on."""
    builder().check(truth(condition), "value", message, *(value.value for value in values))


@intrinsic_helper
def larger(candidate: float, best: float) -> float:
    """One instruction on most processors. A NaN `candidate` loses."""
    return wp.where(candidate > best, candidate, best)


@intrinsic_helper
def smaller(candidate: float, best: float) -> float:
    """One instruction on most processors. A NaN `candidate` loses."""
    return wp.where(candidate < best, candidate, best)


@intrinsic_helper
def lowest_lane(value: ScalarTerm) -> Any:
    """The lowest value among the threads that run as one vector on the CPU. Elsewhere it is the thread's own."""
    return ScalarTerm(*builder().append("lowest_lane", value.parts, [value.value.type]))


@intrinsic_helper
def any_lane(condition: bool) -> Any:
    return primitive("not", lowest_lane(primitive("not", condition)))


def step_query(query: Any, index: Any, step: tuple[Any, Any, Any]) -> Any:
    """Assign the outcome of `advance` to the places of a query and an index, and say whether there was an item."""
    found, item, following = step
    query.write(following)
    index.write(wp.where(found, item, index.read()))
    return found


def assign_fields(outcome: Any, **places: Any) -> Any:
    """Whether a query had a result. If so, each place gets the field of its name."""
    found = outcome.attribute("result")
    for name, place in places.items():
        place.write(wp.where(found, outcome.attribute(name), place.read()))
    return found
