"""What annotations mean: canonical types, generic patterns, and the types of Python values."""

from __future__ import annotations

import operator
import sys
import typing
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.types import scalars
from treadle._core.types.composites import Composite
from treadle._core.types.missing import subscripted_subclass
from treadle._core.types.scalars import ScalarValue

MAX_DIMENSIONS = 4


class AnnotationType:
    """Base of the types that are objects, not classes. Lets them appear in `T | None`."""

    # Tells apart equal types whose structs were declared twice with constants or methods, which may differ.
    _declaration_: int | None = None

    def __or__(self, other: Any) -> Any:
        return typing.Union[self, other]  # noqa: UP007

    def __ror__(self, other: Any) -> Any:
        return typing.Union[other, self]  # noqa: UP007


class ArrayLikeType(AnnotationType):
    """One kind of array, with one element type and number of dimensions. There is one object for each.

    A struct with constants or methods gets another, equal one for each declaration, so that elements have their own.
    """

    _interned: ClassVar[dict[tuple[Any, ...], Any]] = {}
    kind: ClassVar[str]
    dtype: Any
    ndim: Any  # 1 to 4, or Any.
    _hash: int

    def __new__(cls, dtype: Any, ndim: Any = 1) -> Self:
        declaration = getattr(dtype, "_declaration_", None)
        known = cls._interned.get((cls, dtype, ndim, declaration))
        if known is not None:
            return known
        if typing.get_origin(ndim) is typing.Literal:
            (ndim,) = typing.get_args(ndim)
        elif isinstance(ndim, TypeVar):
            ndim = Any
        if ndim is not Any and ndim not in range(1, MAX_DIMENSIONS + 1):
            raise ArgumentValueError(f"an array has 1 to {MAX_DIMENSIONS} dimensions, got {ndim!r}")
        made = super().__new__(cls)
        made.dtype, made.ndim = canonical_type(dtype), ndim
        made._declaration_, made._hash = getattr(made.dtype, "_declaration_", None), hash((cls, made.dtype, ndim))
        return cls._interned.setdefault((cls, made.dtype, ndim, made._declaration_), made)

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(other) is type(self) and (self.dtype, self.ndim) == (other.dtype, other.ndim))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (getattr(sys.modules["treadle"], self.kind), (self.dtype, self.ndim))

    def __repr__(self) -> str:
        return type_repr(self)


class ArrayType(ArrayLikeType):
    kind = "array"


class IndexedArrayType(ArrayLikeType):
    kind = "indexedarray"


class RefType(AnnotationType):
    """The type of a parameter that is passed by reference."""

    def __init__(self, target: Any) -> None:
        self.target = self.dtype = self.value_type = canonical_type(target)  # Warp has the other two names.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RefType) and self.target == other.target

    def __hash__(self) -> int:
        return hash((RefType, self.target))

    def __repr__(self) -> str:
        return f"wp.{type_repr(self)}"


class ref:
    """`x: wp.ref[float]` lets a function assign to its caller's variable."""

    def __class_getitem__(cls, target: Any) -> RefType:
        return RefType(target)


class ArrayBase(AnnotationType):
    """What the layers below the runtime know about an array."""

    type_class: ClassVar[type[ArrayLikeType]] = ArrayType
    array_type: Any
    descriptor: bytes  # As laid out in `layout.py`.
    dtype: Any
    ndim: int
    shape: tuple[int, ...]

    @classmethod
    def is_users_subclass(cls) -> bool:
        """Its instances go wherever arrays go, but kernels know only the kind of array that it derives from."""
        return cls.__module__.partition(".")[0] != "treadle"

    @classmethod
    def annotation(cls, parameters: Any) -> Any:
        """`cls[parameters]`."""
        if cls.is_users_subclass():
            raise subscripted_subclass(cls, cls.type_class.kind)
        return cls.type_class(*parameters) if isinstance(parameters, tuple) else cls.type_class(parameters)


class FixedDimensions:
    """`wp.array2d` and its kin: a kind of array with `ndim` given, in either spelling of an annotation."""

    __module__ = "treadle"

    def __init__(self, kind: Any, ndim: int) -> None:
        self.kind, self.ndim = kind, ndim
        self.__name__ = f"{kind.__name__}{ndim}d"
        self.__doc__ = f"`wp.{kind.__name__}` with `ndim={ndim}`, as in the annotation `wp.{self.__name__}[float]`."

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kind(*args, **kwargs | {"ndim": self.ndim})

    def __getitem__(self, dtype: Any) -> Any:
        return self.kind[dtype, self.ndim]

    def __reduce__(self) -> str:
        return self.__name__


class TileBase(AnnotationType):
    """Base of `wp.tile`, whose instances are annotations."""


class StructValue:
    """What this module knows about an instance of a struct."""

    _struct_: ClassVar[Any]


class OpaqueValue(StructValue):
    """An object that kernels see as a struct of a few of its attributes, such as a texture. Its class is that type."""

    device: Any
    descriptor: bytes  # The packed struct.
    _handle: int  # Its first field: the id of a record.


def canonical_type(annotation: Any) -> Any:
    """The one spelling of a type. `tuple[...]` stays `tuple[...]`, of canonical types. What is no type is unchanged."""
    if isinstance(annotation, type):
        if issubclass(annotation, ScalarValue | Composite):
            return annotation._canonical_
        if issubclass(annotation, ArrayBase):
            return annotation.type_class(Any, Any)
        if issubclass(annotation, OpaqueValue):
            return getattr(annotation, "_struct_", annotation)
        return scalars.PYTHON_SCALARS.get(annotation, annotation)
    if isinstance(annotation, ArrayBase):
        return annotation.array_type
    if isinstance(annotation, FixedDimensions):
        return annotation[Any]
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple:
        return tuple[*map(canonical_type, arguments)]  # type: ignore[misc]
    if origin is typing.Union and arguments[1:] == (type(None),) and isinstance(arguments[0], ArrayLikeType):
        return arguments[0]  # Every array parameter takes None.
    if origin in (typing.Annotated, typing.Final):
        return canonical_type(arguments[0])
    if isinstance(annotation, TypeVar) and annotation not in (scalars.Scalar, scalars.Float, scalars.Int):
        return Any
    return annotation


def resolve_annotations(obj: Any, scope: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The canonical types in the annotations of a function (with "return", if given) or a class.

    Strings are evaluated in the scope that defines `obj`, if that is still running; `scope` adds names.
    """
    written = getattr(obj, "__annotations__", {})
    if not any(isinstance(annotation, str) for annotation in written.values()):
        return {name: canonical_type(annotation) for name, annotation in written.items()}
    global_names, local_names = _defining_scope(obj)
    local_names.update(scope or {})
    resolved = {}
    for name, annotation in written.items():
        try:
            # A quoted annotation under `from __future__ import annotations` is a string twice over.
            for _ in range(2):
                if isinstance(annotation, str):
                    annotation = eval(annotation, global_names, local_names)
        except NameError as error:
            raise NameError(f"the annotation of '{name}' in {obj.__qualname__} cannot be read: {error}") from None
        resolved[name] = canonical_type(annotation)
    return resolved


def _defining_scope(obj: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The globals and the enclosing functions' locals that the annotations of `obj` can see."""
    global_names = getattr(obj, "__globals__", None)
    local_names: dict[str, Any] = {}
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is global_names or (
            global_names is None and frame.f_globals.get("__name__") == obj.__module__
        ):
            global_names = frame.f_globals
            if obj.__qualname__.startswith(frame.f_code.co_qualname + "."):
                local_names = dict(frame.f_locals) | local_names
        frame = frame.f_back
    if isinstance(obj, type):
        local_names |= {name: value for name, value in vars(obj).items() if name not in obj.__annotations__}
    elif getattr(obj, "__closure__", None):
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__, strict=True):
            try:
                local_names[name] = cell.cell_contents
            except ValueError:  # The enclosing function has not assigned it yet.
                continue
    return global_names or getattr(sys.modules.get(obj.__module__), "__dict__", {}), local_names


def is_composite_type(t: Any) -> bool:
    """Whether this is a vector, matrix, quaternion or transform type."""
    return isinstance(t, type) and issubclass(t, Composite)


def is_generic(t: Any) -> bool:
    """Whether a canonical type stands for more than one concrete type."""
    if t is Any or isinstance(t, TypeVar):
        return True
    if isinstance(t, ArrayLikeType):
        return t.ndim is Any or is_generic(t.dtype)
    if isinstance(t, RefType):
        return is_generic(t.target)
    if is_composite_type(t):
        return Any in t._shape_ or is_generic(t._wp_scalar_type_)
    return t is tuple or (typing.get_origin(t) is tuple and any(x is ... or is_generic(x) for x in t.__args__))


def matches(pattern: Any, concrete: Any) -> bool:
    """Whether the canonical type `concrete` is one of those that the canonical type `pattern` stands for."""
    if pattern is Any or pattern == concrete:
        return True
    if isinstance(pattern, TypeVar):
        return (pattern is not scalars.Float and concrete in scalars.INT_TYPES) or (
            pattern is not scalars.Int and concrete in scalars.FLOAT_TYPES
        )
    if isinstance(pattern, ArrayLikeType) and type(concrete) is type(pattern):
        return pattern.ndim in (Any, concrete.ndim) and matches(pattern.dtype, concrete.dtype)
    if isinstance(pattern, RefType) and isinstance(concrete, RefType):
        return matches(pattern.target, concrete.target)
    if is_composite_type(pattern) and is_composite_type(concrete):
        return (
            pattern._kind_ == concrete._kind_
            and all(wanted in (Any, size) for wanted, size in zip(pattern._shape_, concrete._shape_, strict=True))
            and matches(pattern._wp_scalar_type_, concrete._wp_scalar_type_)
        )
    if typing.get_origin(concrete) is tuple and typing.get_origin(pattern) is tuple:
        wanted, given = pattern.__args__, concrete.__args__
        if ... in wanted:
            wanted = wanted[:1] * len(given)
        return len(wanted) == len(given) and all(map(matches, wanted, given))
    return pattern is tuple and typing.get_origin(concrete) is tuple


def type_of(value: Any) -> Any:
    """The canonical type of a Python value; TypeError if kernels have no such values."""
    if isinstance(value, ArrayBase):
        return value.array_type
    if isinstance(value, ScalarValue | Composite):
        return value._canonical_
    if isinstance(value, StructValue):
        return value._struct_
    if isinstance(value, np.generic):
        return scalars.dtype_from_numpy(value.dtype)
    for python_type in (bool, int, float):
        if isinstance(value, python_type):
            return scalars.PYTHON_SCALARS[python_type]
    if isinstance(value, tuple):
        return tuple[*map(type_of, value)]  # type: ignore[misc]
    if isinstance(value, np.ndarray):
        return ArrayType(scalars.dtype_from_numpy(value.dtype), value.ndim)
    raise ArgumentTypeError(f"a Python {type(value).__name__} has no type in a kernel")


def type_repr(t: Any) -> str:
    """A type as messages spell it."""
    if isinstance(t, ArrayBase):
        t = t.array_type
    if isinstance(t, ArrayLikeType):
        return f"{t.kind}(ndim={type_repr(t.ndim)}, dtype={type_repr(t.dtype)})"
    if isinstance(t, RefType):
        return f"ref[{type_repr(t.target)}]"
    if typing.get_origin(t) is tuple:
        return f"tuple({', '.join(map(type_repr, t.__args__))})"
    if is_composite_type(t):
        t = t._canonical_
    return "..." if t is ... else getattr(t, "__name__", None) or str(t)


def describe_value(value: Any) -> str:
    """What a wrong argument is, for a message."""
    if isinstance(value, np.ndarray):
        return f"a NumPy array of {value.dtype} with shape {value.shape}"
    if isinstance(value, ArrayBase | StructValue):
        return type_repr(type_of(value))
    return "None" if value is None else type_repr(type(value))
