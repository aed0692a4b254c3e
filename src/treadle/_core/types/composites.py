"""Vectors, matrices, quaternions and transforms as Python values. `storage.py` says where their components lie."""

from __future__ import annotations

import ctypes
import math
import operator
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.types import scalars, storage
from treadle._core.types.renamed import hint_for
from treadle._core.types.scalars import ScalarValue, from_stored, is_number, to_host, to_stored

MOST_COMPONENTS = 2**16

_SUFFIXES = dict(zip(scalars.INT_TYPES, ("b", "ub", "s", "us", "i", "ui", "l", "ul"), strict=True))
_SUFFIXES |= {scalars.float16: "h", scalars.float32: "f", scalars.float64: "d"}
_GENERIC_SCALARS = (Any, scalars.Scalar, scalars.Float, scalars.Int)
_C_FLOATS = (ctypes.c_float, ctypes.c_double)
_read_component: Any = ctypes.Array.__getitem__
_write_component: Any = ctypes.Array.__setitem__


class Composite:
    """Base of all fixed-size groups of scalars. `_data` shows them flat, row by row, in their stored form."""

    _kind_: ClassVar[str]
    _shape_: ClassVar[tuple[Any, ...]]
    _length_: ClassVar[int]  # Zero if a dimension is generic.
    _wp_scalar_type_: ClassVar[Any]
    _wp_generic_type_str_: ClassVar[str]
    _type_: ClassVar[Any]  # The ctypes type of one component.
    _canonical_: ClassVar[type[Composite]]  # Itself, or for a user's subclass the class that a factory made.
    _packer_: ClassVar[struct.Struct | None] = None  # Where `struct` converts as `to_stored` does.
    _is_plain_: ClassVar[bool] = False  # Whether Python sees a component as a plain number, with no tag.
    # These come from the class in `storage.py` that a concrete type derives from.
    _data: np.ndarray
    _buffer: Any
    from_buffer_copy: ClassVar[Callable[..., Any]]

    def __init__(self, *args: Any) -> None:
        if not hasattr(self, "_type_"):
            raise ArgumentTypeError(f"{type(self).__name__} is generic, so it has no values")
        if not args:
            return
        numbers = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
        if len(numbers) > 1 and self._packer_ is not None:
            try:
                return self._packer_.pack_into(self._buffer, 0, *numbers)
            except (OverflowError, TypeError, struct.error):
                pass
        ctypes.memmove(self._buffer, data := self._packed(self._components(args)), len(data))

    def _components(self, args: tuple[Any, ...]) -> list[Any]:
        """The numbers that a constructor's arguments stand for."""
        if len(args) == self._length_ and all(map(is_number, args)):
            return list(args)
        if len(args) == 1 and is_number(args[0]):
            return list(args) * self._length_
        components = _flatten(args)
        if len(components) == 1 and isinstance(args[0], np.ndarray):
            return components * self._length_
        if len(components) != self._length_:
            raise ArgumentValueError(f"{type(self).__name__} takes {self._length_} values, got {len(components)}")
        return components

    @classmethod
    def _packed(cls, numbers: Any) -> bytes:
        if cls._packer_ is not None:
            try:
                return cls._packer_.pack(*numbers)
            except (OverflowError, TypeError, struct.error):
                pass  # Numbers that must wrap or overflow, or are wrong, or are those of a slice.
        scalar = cls._wp_scalar_type_
        return np.array([to_stored(scalar, x) for x in numbers], scalar._storage_).tobytes()

    @classmethod
    def _stored(cls, numbers: Any) -> np.ndarray:
        return np.frombuffer(cls._packed(numbers), cls._wp_scalar_type_._storage_)

    @classmethod
    def _wrap(cls, data: np.ndarray) -> Self:
        """A value of these stored components."""
        return cls.from_buffer_copy(data)

    @classmethod
    def from_ptr(cls, ptr: int) -> Self:
        """Copy a value out of host memory."""
        if not ptr:
            raise ArgumentValueError(f"cannot read a {cls.__name__} from a null pointer")
        return cls.from_buffer_copy(ctypes.string_at(ptr, cls._length_ * ctypes.sizeof(cls._type_)))

    def _numbers(self) -> list[Any]:
        """The components as plain Python numbers, row by row."""
        return np.asarray(self).tolist() if self._packer_ is None else list(self._packer_.unpack(self._buffer))

    @classmethod
    def _of(cls, numbers: Any) -> Self:
        """A value of these components, row by row, each rounded or wrapped."""
        return cls.from_buffer_copy(cls._packed(numbers))

    def _get(self, position: int) -> Any:
        if self._is_plain_:
            return _read_component(self, position)
        scalar = self._wp_scalar_type_
        return to_host(scalar, from_stored(scalar, self._data.item(position)))

    def _position(self, key: Any, extent: int) -> Any:
        """Check one index or slice."""
        if isinstance(key, slice):
            return key
        try:
            index = operator.index(key)
        except TypeError:
            raise KeyError(f"a {self._kind_} is indexed by integers and slices, got {key!r}") from None
        if not -extent <= index < extent:
            raise IndexError(f"index {index} is out of range for {type(self).__name__}")
        return index % extent

    def _assign(self, target: np.ndarray, value: Any) -> None:
        """Store one number in every element of `target`, or a sequence of the same shape."""
        if not hasattr(value, "__len__") or isinstance(value, str):
            target[...] = to_stored(self._wp_scalar_type_, value)
            return
        value = self._stored(value) if target.ndim == 1 else value
        if len(value) != len(target):
            raise ArgumentValueError(f"cannot assign {len(value)} values to {len(target)} places")
        if target.ndim == 1:
            target[:] = value
        else:
            # Through a copy, because the rows may be views of the target.
            rows = np.empty_like(target)
            for row, source in zip(rows, value, strict=True):
                self._assign(row, source)
            target[...] = rows

    def __tvm_ffi_value__(self) -> list[Any]:
        """What tvm-ffi hands to an exported kernel in its place."""
        return list(self)

    def __len__(self) -> int:
        return self._shape_[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._numbers()) if self._is_plain_ else map(self._get, range(self._length_))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and self._is_plain_ and 0 <= key < self._length_:
            return _read_component(self, key)
        position = self._position(key, self._length_)
        if isinstance(position, slice):
            data = self._data[position].copy()
            return vector(len(data), self._wp_scalar_type_)._wrap(data)
        return self._get(position)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is float and self._type_ in _C_FLOATS and type(key) is int and 0 <= key < self._length_:
            return _write_component(self, key, value)
        position = self._position(key, self._length_)
        if isinstance(position, slice):
            self._assign(self._data[position], value)
        else:
            self._data[position] = to_stored(self._wp_scalar_type_, value)

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, Composite):
            return self._shape_ == other._shape_ and self._numbers() == other._numbers()
        try:
            return len(other) == len(self) and all(a == b for a, b in zip(self, other, strict=True))
        except TypeError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._wrap, (self._data.copy(),)

    def __str__(self) -> str:
        return str(self._numbers())

    def __repr__(self) -> str:
        return f"{self._canonical_.__name__}({list(self)})"

    def __pos__(self) -> Self:
        return type(self).from_buffer_copy(self._buffer)

    def __neg__(self) -> Self:
        return self._of([-x for x in self._numbers()])

    def __invert__(self) -> Self:
        return self._of([~x for x in self._numbers()])


def _flatten(items: Any) -> list[Any]:
    flat = []
    for item in items:
        if type(item) is float:
            flat.append(item)
        elif isinstance(item, Composite):
            flat += item._numbers()
        elif isinstance(item, np.ndarray):
            flat += item.ravel().tolist()
        elif hasattr(item, "__dlpack__") and hasattr(item, "tolist"):  # a tensor
            flat += _flatten([item.tolist()])
        elif hasattr(item, "__len__") and not isinstance(item, str):
            flat += _flatten(item)
        else:
            flat.append(item)
    return flat


def _component(index: int) -> property:
    def check(self: Composite) -> int:
        if index >= self._length_:
            raise AttributeError(f"{type(self).__name__} has no component '{'xyzw'[index]}'")
        return index

    return property(lambda self: self._get(check(self)), lambda self, value: self.__setitem__(check(self), value))


class _NamedComponents(Composite):
    x, y, z, w = (_component(index) for index in range(4))


class Vector(_NamedComponents):
    _kind_ = "vector"
    _wp_generic_type_str_ = "vec_t"


class Quaternion(_NamedComponents):
    _kind_ = "quaternion"
    _wp_generic_type_str_ = "quat_t"


class Transformation(Composite):
    """A position `p` followed by a rotation `q`."""

    _kind_ = "transformation"
    _wp_generic_type_str_ = "transform_t"

    def __init__(self, *args: Any, p: Any = None, q: Any = None) -> None:
        if not args and p is None and q is None:
            return super().__init__(0, 0, 0, 0, 0, 0, 1)
        if len(args) == 1 and p is None and not is_number(args[0]) and len(args[0]) == 3:
            p, args = args[0], ()
        if not args:
            args = ((0, 0, 0) if p is None else p, (0, 0, 0, 1) if q is None else q)
        elif p is not None or q is not None:
            raise ArgumentTypeError(f"{type(self).__name__} takes a position p and a rotation q, or seven values")
        if len(args) == 2:
            if is_number(args[0]) or is_number(args[1]):
                raise ArgumentTypeError(f"the position p and the rotation q of a transform are sequences, got {args}")
            args = (_flatten(args),)
        super().__init__(*args)

    @property
    def p(self) -> Any:
        """A copy of the position. Assign to it to change it."""
        return vector(3, self._wp_scalar_type_).from_buffer_copy(self._buffer)

    @p.setter
    def p(self, value: Any) -> None:
        self[:3] = value

    @property
    def q(self) -> Any:
        """A copy of the rotation. Assign to it to change it."""
        return quaternion(self._wp_scalar_type_).from_buffer_copy(self._buffer, 3 * ctypes.sizeof(self._type_))

    @q.setter
    def q(self, value: Any) -> None:
        self[3:] = value


class Matrix(Composite):
    _kind_ = "matrix"
    _wp_generic_type_str_ = "mat_t"

    def _components(self, args: tuple[Any, ...]) -> list[Any]:
        rows = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        if len(rows) == len(self) > 1:
            for row in rows:
                if hasattr(row, "__len__") and len(row) != self._shape_[1]:
                    raise ArgumentTypeError(f"a row of {type(self).__name__} has {self._shape_[1]} values, got {row}")
        return super()._components(args)

    def _select(self, key: Any) -> np.ndarray:
        """A view of the components that an index picks."""
        keys = key if isinstance(key, tuple) else (key,)
        if not 1 <= len(keys) <= 2:
            raise KeyError(f"a matrix takes one or two indices, got {len(keys)}")
        return self._data.reshape(self._shape_)[*map(self._position, keys, self._shape_), ...]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is tuple and len(key) == 2 and type(key[0]) is type(key[1]) is int:
            rows, columns = self._shape_
            return self._get(self._position(key[0], rows) * columns + self._position(key[1], columns))
        part, scalar = self._select(key), self._wp_scalar_type_
        if part.ndim == 0:
            return to_host(scalar, from_stored(scalar, part.item()))
        if part.ndim == 2:
            return matrix(part.shape if part.size else (0, 0), scalar)._wrap(part.flatten())
        return vector(len(part), scalar)._wrap(part.copy())

    def __setitem__(self, key: Any, value: Any) -> None:
        part = self._select(key)
        if part.ndim == 0:
            part[...] = to_stored(self._wp_scalar_type_, value)
        else:
            self._assign(part, value)

    def get_row(self, r: int) -> Any:
        return self[r]

    def get_col(self, c: int) -> Any:
        return self[:, c]

    def set_row(self, r: int, v: Any) -> None:
        self[r] = v

    def set_col(self, c: int, v: Any) -> None:
        self[:, c] = v

    def __str__(self) -> str:
        return "[" + ",\n ".join(map(str, self)) + "]"

    def __repr__(self) -> str:
        return f"{self._canonical_.__name__}({[list(row) for row in self]})"


def _has_product(a: Composite, b: Composite) -> bool:
    if a._kind_ in ("quaternion", "transformation") or b._kind_ in ("quaternion", "transformation"):
        return a._canonical_ is b._canonical_
    fits = a._wp_scalar_type_ is b._wp_scalar_type_ and a._shape_[-1] == b._shape_[0]
    return fits and "matrix" in (a._kind_, b._kind_)


def _combine(name: str, a: Composite, b: Composite) -> Composite:
    if name in ("mul", "matmul"):
        if _has_product(a, b):
            return sys.modules["treadle"].mul(a, b)  # Its bits depend on the order of its sums, so it is defined once.
    elif name != "truediv" and a._canonical_ is b._canonical_:
        return a._canonical_._of(list(map(scalars.OPERATIONS[name], a._numbers(), b._numbers())))
    hint = "; cw_mul and cw_div work component by component" if name in ("mul", "truediv") else ""
    raise ArgumentTypeError(f"'{name}' is not defined for {type(a).__name__} and {type(b).__name__}{hint}")


def _operator_method(name: str, reflected: bool) -> Callable[[Composite, Any], Any]:
    def method(self: Composite, other: Any) -> Any:
        if isinstance(other, Composite):
            return _combine(name, other, self) if reflected else _combine(name, self, other)
        if name == "matmul" or not is_number(other):
            return NotImplemented
        number, operation = scalars.operand(self._wp_scalar_type_, other), scalars.OPERATIONS[name]
        return self._canonical_._of(
            [operation(number, x) if reflected else operation(x, number) for x in self._numbers()]
        )

    return method


for _name in ("add", "sub", "mul", "matmul", "truediv", "mod", "and", "or", "xor", "lshift", "rshift"):
    setattr(Composite, f"__{_name}__", _operator_method(_name, reflected=False))
    setattr(Composite, f"__r{_name}__", _operator_method(_name, reflected=True))

_BASES = {base._kind_: base for base in (Vector, Matrix, Quaternion, Transformation)}
_DOCSTRINGS = {
    "vector": "A vector of {0} `{scalar}`.",
    "matrix": "A {0} by {1} matrix of `{scalar}`, stored row by row.",
    "quaternion": "A quaternion (x, y, z, w) of `{scalar}`.",
    "transformation": "A position `p` and a rotation `q`, of `{scalar}`.",
}
_classes: dict[tuple[Any, ...], type[Composite]] = {}


def _class_name(kind: str, shape: tuple[Any, ...], scalar: Any) -> str:
    suffix = _SUFFIXES.get(scalar)
    sizes = ["Any" if n is Any else str(n) for n in shape]
    if kind in ("quaternion", "transformation"):
        stem = "quat" if kind == "quaternion" else "transform"
        return stem + suffix if suffix else f"{kind}(dtype={scalar.__name__})"
    if suffix and all(n in (2, 3, 4) for n in shape):
        return kind[:3] + "".join(sizes) + suffix
    extent = f"length={sizes[0]}" if kind == "vector" else f"shape=({', '.join(sizes)})"
    return f"{kind}({extent}, dtype={scalar.__name__})"


def composite_type(kind: str, shape: tuple[Any, ...], dtype: Any) -> Any:
    """The one class of this kind, shape and scalar type."""
    known = _classes.get((kind, shape, dtype))
    if known is not None:
        return known
    scalar = scalars.PYTHON_SCALARS.get(dtype, dtype)
    attributes: dict[str, Any] = {"__module__": "treadle.types"}
    if isinstance(scalar, type) and issubclass(scalar, ScalarValue):
        scalar = scalar._canonical_
    elif scalar not in _GENERIC_SCALARS:
        raise ArgumentTypeError(f"the components of a {kind} have a scalar type, got {dtype!r}")
    if not all(n is Any or hasattr(n, "__index__") for n in shape):
        raise ArgumentTypeError(f"the shape of a {kind} is given by integers, got {shape}")
    sizes: tuple[Any, ...] = tuple(n if n is Any else operator.index(n) for n in shape)
    if any(n is not Any and n < 0 for n in sizes):
        raise ArgumentValueError(f"a {kind} cannot have the shape {sizes}")
    if Any not in sizes and math.prod(sizes) > MOST_COMPONENTS:
        raise ArgumentValueError(f"a {kind} has at most {MOST_COMPONENTS:,} components, got {sizes}; use an array")
    bases: tuple[type, ...] = (_BASES[kind],)
    if Any not in sizes and scalar not in _GENERIC_SCALARS:
        bases += (storage.base_for(scalar),)
        attributes |= {"_type_": scalar._type_, "_is_plain_": scalar in scalars.PYTHON_SCALARS.values()}
        if scalar not in (scalars.bool, scalars.bfloat16):
            attributes["_packer_"] = struct.Struct(f"={math.prod(sizes)}{scalar._format_}")
    attributes |= {"_shape_": sizes, "_length_": 0 if Any in sizes else math.prod(sizes), "_wp_scalar_type_": scalar}
    made = _classes.get((kind, sizes, scalar))
    if made is None:
        made = type(bases[-1])(_class_name(kind, sizes, scalar), bases, attributes)
        made.__qualname__ = "_".join([kind, *(getattr(n, "__name__", None) or str(n) for n in (*sizes, scalar))])
        made.__doc__ = _DOCSTRINGS[kind].format(*sizes, scalar=scalar.__name__)
        made._canonical_ = made
        made = _classes.setdefault((kind, sizes, scalar), made)
    _classes[kind, shape, dtype] = made
    return made


def __getattr__(name: str) -> Any:
    """Pickle finds a class by its qualified name, such as `vector_3_float32`, in a process that has not made it yet."""
    kind, *parts = name.split("_")
    if kind not in _BASES or len(parts) < 2:
        raise AttributeError(f"module 'treadle.types' has no attribute '{name}'{hint_for(f'types.{name}')}")
    *shape, scalar = (
        int(part) if part.isdigit() else Any if part == "Any" else getattr(scalars, part) for part in parts
    )
    return composite_type(kind, tuple(shape), scalar)


def vector(length: Any, dtype: Any) -> Any:
    """The type of vectors with `length` components of type `dtype`."""
    return composite_type("vector", (length,), dtype)


def matrix(shape: Any, dtype: Any) -> Any:
    """The type of matrices with `shape` = (rows, columns) and components of type `dtype`."""
    if len(shape) != 2:
        raise ArgumentValueError(f"the shape of a matrix is (rows, columns), got {shape}")
    return composite_type("matrix", tuple(shape), dtype)


def quaternion(dtype: Any = Any) -> Any:
    """The type of quaternions (x, y, z, w) with components of type `dtype`."""
    return composite_type("quaternion", (4,), dtype)


def transformation(dtype: Any = Any) -> Any:
    """The type of rigid transforms with components of type `dtype`."""
    return composite_type("transformation", (7,), dtype)
