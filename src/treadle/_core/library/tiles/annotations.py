"""The types of tiles and tile stacks. In a kernel, the same names are the built-ins that make such values."""

from __future__ import annotations

import math
import typing
from typing import Any

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.frontend import registry
from treadle._core.frontend.functions import method
from treadle._core.frontend.terms import Term
from treadle._core.library.tiles.arguments import NeedsElementError
from treadle._core.types.annotations import AnnotationType, TileBase, canonical_type, matches, type_repr


def _refuse_construction(*args: Any, **keywords: Any) -> None:
    raise NeedsElementError("the type of a tile cannot be called; `t.dtype(...)` makes one of its elements")


class _Builtin:
    """What a call of the class that has this attribute means in a kernel."""

    def __get__(self, instance: Any, owner: type) -> Any:
        if isinstance(instance, tile):
            return method(_refuse_construction)
        if instance is not None:
            raise AttributeError("_builtin_")
        return registry.find(owner.__name__)


def _extent(value: Any) -> Any:
    if typing.get_origin(value) is typing.Literal:
        (value,) = typing.get_args(value)
    if value is Any:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__") or value <= 0:
        raise ArgumentTypeError(f"each extent of a tile must be a positive integer, got {value!r}")
    return int(value)


class tile(TileBase):
    """The type of a tile parameter: `wp.tile[float, 4, 8]`, `wp.tile[float]` or `wp.tile(dtype=float, shape=(4, 8))`.

    A function takes a tile by reference, whatever its storage.
    """

    _builtin_ = _Builtin()

    def __init__(self, dtype: Any, shape: Any, storage: str = "register") -> None:
        self.dtype = canonical_type(dtype)
        self.shape: Any = (
            shape if shape is Any else tuple(map(_extent, shape if isinstance(shape, tuple | list) else [shape]))
        )
        self.storage = storage
        if not self.shape:
            raise ArgumentValueError("a tile has at least one dimension")

    def __class_getitem__(cls, parameters: Any) -> tile:
        if parameters == ():
            raise ArgumentTypeError("wp.tile[...] needs the type of the elements")
        dtype, *shape = parameters if isinstance(parameters, tuple) else (parameters,)
        return cls(dtype, Any if not shape else shape[0] if isinstance(shape[0], tuple) and not shape[1:] else shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def accepts(self, value: Term) -> bool:
        given = value.type
        if not isinstance(given, tile) or not matches(self.dtype, given.dtype):
            return False
        return self.shape is Any or (len(self.shape) == len(given.shape) and all(map(matches, self.shape, given.shape)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tile) and (self.dtype, self.shape) == (other.dtype, other.shape)

    def __hash__(self) -> int:
        return hash((self.dtype, self.shape))

    def __repr__(self) -> str:
        return f"tile(dtype={type_repr(self.dtype)}, shape={type_repr(self.shape)})"


class tile_stack(AnnotationType):
    """The type of a parameter that is a tile stack."""

    _builtin_ = _Builtin()

    def __init__(self, dtype: Any, capacity: Any) -> None:
        is_count = hasattr(capacity, "__index__") and not isinstance(capacity, bool) and capacity > 0
        if capacity is not Any and not is_count:
            raise ArgumentValueError(f"the capacity of a tile stack must be a positive integer, got {capacity!r}")
        self.dtype = canonical_type(dtype)
        self.capacity: Any = int(capacity) if is_count else capacity

    def accepts(self, value: Term) -> bool:
        given = value.type
        return (
            isinstance(given, tile_stack)
            and matches(self.dtype, given.dtype)
            and self.capacity in (Any, given.capacity)
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tile_stack) and (self.dtype, self.capacity) == (other.dtype, other.capacity)

    def __hash__(self) -> int:
        return hash((self.dtype, self.capacity))

    def __repr__(self) -> str:
        return f"tile_stack(dtype={type_repr(self.dtype)}, capacity={type_repr(self.capacity)})"
