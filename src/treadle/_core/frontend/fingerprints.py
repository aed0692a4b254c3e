"""Tells declarations apart by what they would compile to, without compiling them.

The names of ahead-of-time files hash these descriptions, so they must never change.
"""

from __future__ import annotations

import enum
import hashlib
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from treadle._core.frontend.definition import Definition
from treadle._core.frontend.functions import Function, Overload
from treadle._core.frontend.source import without_slices
from treadle._core.stored_names import stored_repr
from treadle._core.types.annotations import AnnotationType, ArrayBase, ArrayLikeType, StructValue
from treadle._core.types.composites import Composite
from treadle._core.types.scalars import is_number
from treadle._core.types.structs import Struct


def fingerprint(definition: Definition) -> str:
    return hashlib.sha256(repr(_describe(definition, {})).encode()).hexdigest()


def _describe(value: Any, seen: dict[int, int]) -> Any:
    """Nested tuples whose text is the same in every process."""
    if is_number(value) or value is None or isinstance(value, str | bytes | Composite | enum.Enum | range):
        return repr(value)
    if isinstance(value, list | tuple):
        return tuple(_describe(member, seen) for member in value)
    if isinstance(value, dict):
        return _describe(list(value.items()), seen)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames, _describe(without_slices(value.co_consts), seen)
    if isinstance(value, Definition | Function):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, Definition):
        statics = list(value.statics.values.values()), value.statics.captured
        parts = value.func.__code__, value.annotations, value.defaults, statics, list(value.captures()), value.text
        return value.name, _describe(parts, seen)
    if isinstance(value, Function):
        return value.key, _describe([o for o in value.overloads if not o.definition.in_library], seen)
    if isinstance(value, Overload):
        return _describe((value.definition, value.inline, value.native, value.gradient, value.replay), seen)
    if isinstance(value, Struct):
        return value.key, _describe(value.fields, seen)
    if isinstance(value, ArrayLikeType):
        return value.kind, repr(value.ndim), _describe(value.dtype, seen)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, FunctionType):
        return value.__qualname__
    if isinstance(value, type | AnnotationType | StructValue) and not isinstance(value, ArrayBase):
        return stored_repr(value)
    return stored_repr(value) if type(value).__module__ in ("typing", "types") else type(value).__qualname__
