"""Structs: the type that `@wp.struct` makes, and its instances."""

from __future__ import annotations

import ctypes
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from treadle._core.errors import ArgumentTypeError
from treadle._core.types import layout
from treadle._core.types.annotations import (
    AnnotationType,
    ArrayBase,
    ArrayLikeType,
    StructValue,
    is_composite_type,
    resolve_annotations,
    type_repr,
)
from treadle._core.types.missing import Missing
from treadle._core.types.pickling import Declared
from treadle._core.types.scalars import SCALAR_TYPES, ScalarValue, float32, int32, is_number


def qualified_key(declared: Any) -> str:
    """The qualified name of a function or class, as an identifier."""
    return declared.__qualname__.replace(".<locals>.", "__locals__").replace(".", "__").replace("<lambda>", "lambda")


class Struct(AnnotationType, layout.Record, Declared):
    """A struct type. Two declarations with the same name and fields are the same type."""

    def __init__(self, cls: type, key: str | None = None, module: Any = None) -> None:
        if any(isinstance(base, Struct) for base in cls.__bases__):
            raise ArgumentTypeError(f"struct {cls.__name__} cannot derive from another struct")
        self._declare(cls, key or qualified_key(cls), module, resolve_annotations(cls))

    def _declare(self, cls: type, key: str, module: Any, fields: dict[str, Any]) -> None:
        self.key, self.module, self.fields = key, module, fields
        self.__name__, self.__qualname__ = cls.__name__, cls.__qualname__
        self.__module__, self.__doc__ = cls.__module__, cls.__doc__
        for name, t in self.fields.items():
            if not (t in SCALAR_TYPES or is_composite_type(t) or isinstance(t, ArrayLikeType | Struct | Missing)):
                raise ArgumentTypeError(
                    f"field '{name}' of struct {cls.__name__} has the type {type_repr(t)}; a field is a scalar, "
                    "vector, matrix, quaternion, transform, array, texture or struct"
                )
        self._identity = (self.key, tuple(self.fields.items()))
        self._hash = hash(self._identity)
        attributes = {"_struct_": self, "__module__": cls.__module__}
        self.instance_type: Any = type(cls.__name__, (StructInstance, cls), attributes)
        self.cls = cls  # Last, since from here on its attributes show through.
        has_own = any(name not in fields and self.has_class_attribute(name) for name in dir(cls))
        if has_own or any(getattr(t, "_declaration_", None) for t in fields.values()):
            self._declaration_ = id(self)  # An array type keeps its struct alive, so this is not reused.

    def has_class_attribute(self, name: str) -> bool:
        """Whether the declaring class has this constant or method. Special names are never taken from it."""
        return not name.startswith("__") and "cls" in vars(self) and hasattr(self.cls, name)

    def _shows_class_attribute(self, name: str) -> bool:
        """Private names stay with the class, as they would be taken for the hooks of other kinds of type."""
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        return not is_own and self.has_class_attribute(name)

    if not TYPE_CHECKING:  # A checker would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            if not self._shows_class_attribute(name):
                owner = vars(self).get("__name__", "?")
                raise AttributeError(f"struct {owner} has no class attribute '{name}'", name=name, obj=self)
            found = getattr(self.cls, name)
            is_class_method = isinstance(found, MethodType) and found.__self__ is self.cls
            return MethodType(found.__func__, self) if is_class_method else found  # Its `cls()` makes a struct.

        def __setattr__(self, name: str, value: Any) -> None:
            if self._shows_class_attribute(name):
                setattr(self.cls, name, value)  # Instances see it too.
            else:
                super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Make an instance. Fields that are not given, by position or by name, are zero."""
        if len(args) > len(self.fields):
            raise ArgumentTypeError(f"struct {self.__name__} has {len(self.fields)} fields, got {len(args)} values")
        instance = self.instance_type()
        for name, value in (*zip(self.fields, args, strict=False), *kwargs.items()):
            setattr(instance, name, value)
        return instance

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        raise ArgumentTypeError(f"a class cannot derive from the struct {self.__name__}; give it a field of that type")

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Struct) and self._identity == other._identity)

    def __hash__(self) -> int:
        return self._hash

    def _contents(self) -> dict[str, Any]:
        return {"cls": self.cls, "key": self.key, "module": self.module, "fields": self.fields}

    def _restore(self, contents: dict[str, Any]) -> None:
        self._declare(**contents)

    def __repr__(self) -> str:
        return f"<struct {self.__qualname__}>"

    @property
    def vars(self) -> dict[str, Any]:
        """The fields, each with a `label` and a `type`."""
        return {name: SimpleNamespace(label=name, type=t) for name, t in self.fields.items()}

    def numpy_dtype(self) -> Any:
        """This struct's layout, as the dict that NumPy takes for a structured type."""
        return layout.numpy_fields(self)

    def from_ptr(self, ptr: int) -> Any:
        """Copy an instance out of host memory."""
        if not ptr:
            raise ArgumentTypeError(f"cannot read a {self.__name__} from a null pointer")
        return layout.unpack(self, ctypes.string_at(ptr, layout.size_of(self)))


class OpaqueStruct(Struct):
    """The type that an `OpaqueValue` has in kernels. As with arrays, values are shared, and None stands for none."""

    is_opaque = True


def zero_value(t: Any) -> Any:
    if isinstance(t, ArrayLikeType | OpaqueStruct | Missing):
        return None
    return t(0) if is_composite_type(t) else t()


def owned_copy(value: Any) -> Any:
    """A value that later changes to `value` do not reach. Arrays are shared."""
    if isinstance(value, StructInstance):
        return value.__copy__()
    return +value if is_composite_type(type(value)) else value


def _needs_no_check(t: Any, value: Any) -> bool:
    """Whether this is one of the commonest kinds of field value. Programs fill in structs before each launch."""
    kind = type(value)
    if kind is int:
        return t is int32 and -(2**31) <= value < 2**31
    return t is float32 if kind is float else isinstance(value, ArrayBase) and value.array_type is t


class StructInstance(StructValue):
    """A value of a struct type. Its fields are attributes, checked when they are assigned."""

    def __init__(self) -> None:
        self.__dict__.update((name, zero_value(t)) for name, t in self._struct_.fields.items())

    def __setattr__(self, name: str, value: Any) -> None:
        struct = self._struct_
        t = struct.fields.get(name)
        if t is None:
            raise AttributeError(f"struct {struct.__name__} has no field '{name}'; it has {', '.join(struct.fields)}")
        if _needs_no_check(t, value):
            self.__dict__[name] = value
            return
        try:
            checked = zero_value(t) if value is None else layout.convert(t, value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"field '{name}' of struct {struct.__name__}: {error}") from None
        # A number stays as it was given, tagged or plain. Structs and arrays are shared, as Python objects are.
        self.__dict__[name] = value if isinstance(checked, ScalarValue) and is_number(value) else checked

    def assign(self, value: StructInstance) -> None:
        """Copy every field of another instance of this struct."""
        layout.convert(self._struct_, value)
        self.__dict__.update((name, owned_copy(getattr(value, name))) for name in self._struct_.fields)

    def __copy__(self) -> Self:
        duplicate = type(self)()
        duplicate.assign(self)
        return duplicate

    def __reduce__(self) -> tuple[Any, ...]:
        return self._struct_, tuple(getattr(self, name) for name in self._struct_.fields)

    def to(self, device: Any) -> Self:
        """A copy whose arrays, nested ones too, are on `device`."""
        moved = self.__copy__()
        for name in self._struct_.fields:
            value: Any = getattr(self, name)
            if isinstance(value, ArrayBase | StructInstance):
                setattr(moved, name, getattr(self, name).to(device))
        return moved

    def numpy_dtype(self) -> Any:
        """This struct's layout, as the dict that NumPy takes for a structured type."""
        return layout.numpy_fields(self._struct_)

    def numpy_value(self) -> Any:
        """This value as an element of a structured NumPy array."""
        return np.frombuffer(bytearray(layout.pack(self._struct_, self)), self.numpy_dtype())[0]

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._struct_.fields)
        return f"{self._struct_.__name__}({fields})"

    def __str__(self) -> str:
        lines = (f"{name}={getattr(self, name)},".replace("\n", "\n\t") for name in self._struct_.fields)
        return "\n\t".join((f"{self._struct_.key}(", *lines)) + "\n)"
