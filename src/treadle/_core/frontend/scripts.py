"""The reads of a lowering, in a form that another process can repeat.

A script lists the reads. It names each owner by its position among the objects that earlier reads have given, starting
with the kernel. Lowering is a function of what it reads, so where a script gives the same values it would make the same
reads and the same IR. The hash of those values therefore identifies the IR, without anything being lowered.
"""

from __future__ import annotations

import enum
import functools
import marshal
import sys
import typing
import weakref
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from treadle._core.digests import digest
from treadle._core.frontend.definition import UNDEFINED, Definition
from treadle._core.frontend.expressions import adjoint
from treadle._core.frontend.functions import Function, Overload, method
from treadle._core.frontend.reads import PLAIN, WAYS, Read, Reads, is_namespace
from treadle._core.frontend.source import own_lines, without_slices
from treadle._core.types.annotations import AnnotationType, ArrayBase, canonical_type, type_repr
from treadle._core.types.composites import Composite
from treadle._core.types.scalars import ScalarValue
from treadle._core.types.structs import Struct, StructInstance

# How to read, the owner's position, the key, and for the body of a function, the hash of its source.
Script = tuple[tuple[str, int, Any, str], ...]


class _Indescribable(Exception):
    """No text would tell this value from all that mean something else."""


def script_key(definition: Definition, types: Iterable[Any]) -> str | None:
    """What to file a kernel's scripts under; None if it can have none."""
    try:
        statics = _Transcript(definition).text(WAYS["body"](definition, None))
        return "\n".join([_source_hash(definition), statics, *map(_type_text, types)])
    except _Indescribable:
        return None


def record(definition: Definition, reads: Reads) -> tuple[Script, str] | None:
    """The script of a kernel's reads and the hash of their values, unless something in them defies description."""
    transcript = _Transcript(definition)
    try:
        script = tuple(map(transcript.add, reads.made))
    except _Indescribable:
        return None
    return (script, transcript.hash()) if reads.is_complete else None


def replay(definition: Definition, script: Script) -> tuple[Reads, str] | None:
    """Make the reads of a script now. Gives them and the hash of their values, or None if it does not fit."""
    transcript, reads = _Transcript(definition), Reads()
    try:
        for step in script:
            how, position, key, _ = step
            if transcript.add(reads.made[reads.make(how, transcript.objects[position], key)]) != step:
                return None
    except Exception:  # The objects are not as they were, and it is for lowering to say what is wrong with them.
        return None
    return reads, transcript.hash()


class _Transcript:
    def __init__(self, root: Definition) -> None:
        self.objects: list[Any] = [root]
        self._positions = {id(root): 0}
        self._lines: list[str] = []

    def hash(self) -> str:
        return digest("\n".join(self._lines)).hex()

    def add(self, read: Read) -> tuple[str, int, Any, str]:
        if id(read.owner) not in self._positions or not _is_plain(read.key):
            raise _Indescribable
        step = (
            read.how,
            self._positions[id(read.owner)],
            read.key,
            _source_hash(read.owner) if read.how == "body" else "",
        )
        self._lines.append(f"{step} {self.text(read.value)}")
        return step

    def text(self, value: Any) -> str:
        """All that lowering can learn from a value without another read."""
        kind = type(value)
        if kind in PLAIN:
            return repr(value)
        if kind is tuple or kind is list:
            return f"{kind.__name__}({','.join(map(self.text, value))})"
        if isinstance(value, ScalarValue):
            return f"{_type_text(value._canonical_)}({self.text(value.value)})"
        if isinstance(value, np.generic):
            return f"{value.dtype.str}({value.tobytes().hex()})"
        if isinstance(value, Composite):
            return f"{_type_text(kind)}({bytes(value).hex()})"
        if isinstance(value, StructInstance):
            return _type_text(value._struct_) + self.text([getattr(value, name) for name in value._struct_.fields])
        if id(value) in self._positions:
            return f"#{self._positions[id(value)]}"
        self._positions[id(value)] = len(self.objects)
        self.objects.append(value)
        return self._object_text(value)

    def _object_text(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, Function) and value.is_builtin():  # Each file of the library has its own private names.
            return f"wp.{value.key} {value.__module__ * value.key.startswith('_')}"
        if isinstance(value, Function):
            return f"{value.key} {value.__name__} {self.text(value.overloads)}"
        if isinstance(value, Overload):
            return f"overload {value.inline} {value.native!r} {self.text(value.definition)}"
        if isinstance(value, Definition):
            defaults = [(name, default is None) for name, default in value.defaults.items()]
            return f"{value.name} {_signature(value)} {defaults}"
        if isinstance(value, ModuleType):
            return f"module {value.__name__}"
        if isinstance(value, enum.Enum):
            return f"{_type_text(kind)} {self.text(value.value)}"
        if isinstance(value, tuple):
            return _type_text(kind) + self.text(tuple(value))
        if isinstance(value, type | AnnotationType | np.dtype) or kind.__module__ == "typing":
            return _type_text(value.array_type if isinstance(value, ArrayBase) else value)
        if isinstance(value, method) and hasattr(value, "func"):
            return f"{kind.__name__}({self.text(value.func)}, {getattr(value, 'argnums', None)})"
        if value is UNDEFINED or value is adjoint or kind is dict or is_namespace(value):
            return _type_text(kind)
        if callable(value) and not isinstance(value, method):  # It can only stand for a built-in, which its name gives.
            return " ".join(str(getattr(value, name, "")) for name in ("__module__", "__name__", "_builtin_"))
        raise _Indescribable


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else type(key) in (type(None), bool, int, float, str)


def _describe_type(t: Any) -> str:
    if isinstance(t, Struct):
        return f"{t.key} {t.__name__}({','.join(f'{name}:{_type_text(field)}' for name, field in t.fields.items())})"
    if isinstance(t, type) and not typing.get_args(t):
        return f"{t.__module__}.{t.__qualname__} {type_repr(canonical_type(t))} {issubclass(t, int)}"
    inner = [t.dtype] if isinstance(t, AnnotationType) and hasattr(t, "dtype") else typing.get_args(t)
    inner = [each for each in inner if not isinstance(each, list)]  # The parameters of a Callable do not count.
    return f"{t!r} {getattr(t, '__constraints__', '')}[{','.join(map(_type_text, inner))}]"


_type_text: Callable[[Any], str] = functools.lru_cache(1024, typed=True)(_describe_type)


def _for_each_definition(function: Callable[[Definition], str]) -> Callable[[Definition], str]:
    known = weakref.WeakKeyDictionary[Definition, str]()
    return lambda definition: known.get(definition) or known.setdefault(definition, function(definition))


@_for_each_definition
def _signature(definition: Definition) -> str:
    types = definition.parameters | definition.annotations
    return digest(f"{len(definition.positional)} {[(name, _type_text(t)) for name, t in types.items()]}").hex()


@_for_each_definition
def _source_hash(definition: Definition) -> str:
    if definition.transformers:
        raise _Indescribable
    code = definition.func.__code__
    text = definition.text or "".join(own_lines(code, definition.lines))
    if sys.version_info >= (3, 14):
        code = without_slices(code)
    return digest(text, marshal.dumps(code, 2)).hex()  # Later versions of the format depend on reference counts.
