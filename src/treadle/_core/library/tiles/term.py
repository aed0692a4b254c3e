"""A tile while its kernel is lowered: a pointer into the block's memory, with a constant shape and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

from treadle._core import ir
from treadle._core.frontend import registry
from treadle._core.frontend.context import builder, current
from treadle._core.frontend.conversions import as_term, index_value, known, zero
from treadle._core.frontend.functions import method
from treadle._core.frontend.memory import Memory
from treadle._core.frontend.terms import Term
from treadle._core.ir.blocks import pointer_root, shared_root
from treadle._core.library.tiles import loops
from treadle._core.library.tiles.annotations import tile
from treadle._core.library.tiles.arguments import NeedsElementError, TileValueError, checked_dtype
from treadle._core.library.tiles.detachments import Detachments, memory_of
from treadle._core.types.layout import size_of

_MOST_BYTES = 1 << 30
# `t.name(...)` is `wp.tile_name(t, ...)`.
_METHODS = frozenset("all any argmax argmin astype max min reshape squeeze sum transpose".split())


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class TileTerm(Term):
    """Strides count elements. Each back end decides where the memory is, so `storage` is only ever printed."""

    __slots__ = ("is_view", "name", "strides")
    is_reference = True
    stays_in_place = True
    intercepts_calls = True
    kind_name = "a tile"

    def __init__(
        self, type: tile, pointer: ir.Value, strides: Sequence[int], name: str = "tile", is_view: bool = False
    ) -> None:
        super().__init__(type, (pointer,))
        self.strides = tuple(strides)
        self.name = name
        self.is_view = is_view

    @property
    def dtype(self) -> Any:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def is_dense(self) -> bool:
        dense = dense_strides(self.shape)
        return all(
            n == 1 or stride == wanted for n, stride, wanted in zip(self.shape, self.strides, dense, strict=True)
        )

    @property
    def repeats_elements(self) -> bool:
        return any(stride == 0 and extent > 1 for extent, stride in zip(self.shape, self.strides, strict=True))

    # What the library uses

    def at(self, *index: Any, checked: bool = False, dtype: Any = None) -> Memory:
        """One element, or a `dtype` that starts there. Unless `checked`, the indices must lie in [0, extent)."""
        b, element = builder(), size_of(self.dtype)
        shape = tuple(b.const(ir.I32, extent) for extent in self.shape)
        strides = tuple(b.const(ir.I64, stride * element) for stride in self.strides)
        view = ir.ArrayView(self.parts[0], b.const(ir.PTR, 0), shape, strides)
        return Memory(view, list(map(index_value, index)), dtype or self.dtype, self.name, checked=checked)

    def get(self, *index: Any) -> Any:
        return self.at(*index).read()

    def fill(self, element: Callable[..., Any], owned: bool = False) -> Self:
        """Set each element to `element(*index)`."""
        loops.each(self.shape, lambda *index: self.at(*index).write(element(*index)), owned)
        return self

    def view(self, shape: Sequence[int], strides: Sequence[int], start: Sequence[Any] = ()) -> TileTerm:
        """The same memory in another form. It begins at the element whose leading indices are `start`."""
        b, pointer = builder(), self.parts[0]
        for index, stride in zip(start, self.strides, strict=False):
            pointer = b.ptr_add(pointer, b.op("mul", b.cast(index_value(index), ir.I64), stride * size_of(self.dtype)))
        return TileTerm(tile(self.dtype, tuple(shape), "shared"), pointer, strides, self.name, is_view=True)

    def transposed(self) -> TileTerm:
        return self.view(self.shape[::-1], self.strides[::-1])

    def broadcast_to(self, shape: tuple[int, ...], what: str = "a tile") -> TileTerm:
        """A view that repeats the elements, by NumPy's rules."""
        added = len(shape) - self.ndim
        if added < 0 or any(n not in (1, wanted) for n, wanted in zip(self.shape, shape[added:], strict=True)):
            raise TileValueError(f"{what} of shape {self.shape} cannot be broadcast to {shape}")
        strides = [stride * (n == m) for n, m, stride in zip(self.shape, shape[added:], self.strides, strict=True)]
        return self.view(shape, [0] * added + strides)

    def reshaped(self, *shape: int) -> TileTerm:
        """The elements in row-major order with another shape: a view if they lie that way, and otherwise a copy."""
        return (self if self.is_dense else self.duplicate()).view(shape, dense_strides(shape))

    def duplicate(self) -> TileTerm:
        """A dense copy of all elements."""
        return self.allocate().fill(self.get)

    def shares_memory_with(self, other: TileTerm) -> bool | None:
        """None if that is only known to the callers of the current function."""
        mine, theirs = self.parts[0], other.parts[0]
        roots = shared_root(mine), shared_root(theirs)
        return True if mine is theirs else None if None in roots else roots[0] is roots[1]

    # What the frontend uses

    @property
    def signature(self) -> Hashable:
        return self.type, self.strides, self.is_view

    def named(self, name: str) -> Any:
        return TileTerm(self.type, self.parts[0], self.strides, name, self.is_view)

    def copied(self) -> Term:
        """As in Warp, `u = t` makes a new tile, unless `t` is a view."""
        return self if self.is_view else self.allocate().fill(self.get, owned=True)

    def converted(self, type: Any) -> Term | None:
        return self if type is tile else None

    def attribute(self, name: str) -> Any:
        if name in _METHODS:
            return method(functools.partial(self._call_method, name))
        if name == "T":
            return self.transposed()
        return getattr(self, name) if name in ("dtype", "shape", "ndim", "size") else super().attribute(name)

    def _call_method(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        args = (args,) if name in ("reshape", "transpose") and len(args) > 1 else args
        return registry.call(registry.find(f"tile_{name}"), self, *args, **keywords)

    def truth(self) -> ir.Value:
        raise NeedsElementError(
            "a tile is neither true nor false; choose with wp.where, combine masks with &, | and ~, "
            "or test one value, such as `t.any()[0]`"
        )

    def intercept_call(self, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        from treadle._core.library.tiles.mapping import call_with_tiles

        return call_with_tiles(callee, args, keywords)

    def length(self) -> int:
        return self.shape[0]

    def item(self, indices: tuple[Any, ...]) -> Any:
        from treadle._core.library.tiles.subscripts import subscript

        return subscript(self, known(indices))

    def with_item(self, indices: tuple[Any, ...], value: Any) -> Term:
        self.item(indices).write(value)
        return self

    def operate(self, name: str, operands: tuple[Any, ...]) -> Any:
        from treadle._core.library.tiles.elementwise import operate

        return operate(name, operands)

    def operate_in_place(self, name: str, value: Any) -> Any:
        from treadle._core.library.tiles.elementwise import operate_in_place

        return operate_in_place(name, self, value)

    def allocate(self) -> Any:
        return new_tile(self.dtype, self.shape, self.type.storage).named(self.name)

    def as_offset(self, held: Iterable[Any]) -> Term | None:
        root, steps = self.parts[0], []
        while root.node is not None and root.node.op == "ptr_add":
            root, step = root.node.args
            steps.append(step)
        is_held = any(isinstance(x, TileTerm) and pointer_root(x.parts[0]) is root for x in held)
        if not (self.is_view and is_held) or min(self.strides) < 0:  # A path that sets no view has the offset zero.
            return None
        b = builder()
        return _Offset(self, root, functools.reduce(functools.partial(b.op, "add"), steps, b.const(ir.I64, 0)))

    def copy_from(self, source: Any) -> None:
        nodes = builder().region.nodes
        start = len(nodes)
        if source is None or source.parts != self.parts or source.strides != self.strides:
            may_overlap = source is not None and not source.is_dense and self.shares_memory_with(source) is not False
            staged = source.allocate().fill(source.get, owned=True) if may_overlap else source
            self.fill(lambda *index: zero(self.dtype) if staged is None else staged.get(*index), owned=True)
        is_named = source is not None and source.is_view and _can_be_reached(source)
        Detachments.of_function().note(nodes[start:], self.parts[0], source.parts[0] if is_named else None, self.name)


def _can_be_reached(view: TileTerm) -> bool:
    """Whether its parent is a variable or a parameter."""
    root, variables = memory_of(view.parts[0]), current().variables
    held = variables.bindings.values() if variables else ()
    return root.node is None or any(isinstance(x, TileTerm) and not x.is_view and x.parts[0] is root for x in held)


class _Offset(Term):
    """A view as the bytes from `root` to its start. Unlike a pointer, they can pass through a branch or a loop."""

    __slots__ = ("model", "root")

    def __init__(self, model: TileTerm, root: ir.Value, offset: ir.Value) -> None:
        super().__init__(model.type, (offset,))
        self.model, self.root = model, root

    @property
    def signature(self) -> Hashable:
        return self.root, self.model.signature

    def placed(self) -> Term:
        return self.model.with_parts([builder().ptr_add(self.root, self.parts[0])])


def _bytes_of(dtype: Any, shape: Sequence[int]) -> int:
    size = size_of(checked_dtype(dtype)) * math.prod(shape)
    if size > _MOST_BYTES:
        raise TileValueError(f"a tile of shape {tuple(shape)} would take {size} bytes; the limit is {_MOST_BYTES}")
    return size


def new_tile(dtype: Any, shape: Sequence[int], storage: str = "register") -> TileTerm:
    """A tile whose elements are not yet defined."""
    (pointer,) = builder().append("shared", (), (ir.PTR,), _bytes_of(dtype, shape))
    return TileTerm(tile(dtype, tuple(shape), storage), pointer, dense_strides(shape))


def tabulate(shape: Sequence[int], element: Callable[..., Any], storage: str = "register", owned: bool = True) -> Any:
    """The tile of `element(*index)`, whose type need not be known beforehand. Tuples give a tuple of tiles."""
    b, made = builder(), list[Any]()
    outside = b.region.nodes

    def kept(value: Any, index: Sequence[Any]) -> Any:
        if value is None or isinstance(value, tuple):
            return value and tuple(kept(member, index) for member in value)
        value = as_term(value)
        outside.append(ir.Node("shared", (), (ir.PTR,), _bytes_of(value.type, shape), location=b.location))
        result = TileTerm(tile(value.type, tuple(shape), storage), outside[-1].results[0], dense_strides(shape))
        result.at(*index).write(value)
        return result

    loops.each(shape, lambda *index: made.append(kept(element(*index), index)), owned)
    return made[0]
