"""Structs: the parts of their fields, one after another."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any

from treadle._core import ir
from treadle._core.errors import WarpCodegenAttributeError, WarpCodegenError
from treadle._core.frontend import conversions, registry
from treadle._core.frontend.context import current
from treadle._core.frontend.conversions import assemble, coerce, part_types, parts_of, rebuilt, unified
from treadle._core.frontend.functions import Function, declare_function, method
from treadle._core.frontend.reads import read
from treadle._core.frontend.terms import Runs, ScalarTerm, Term
from treadle._core.settings.option import suggestion
from treadle._core.types.annotations import ArrayBase, StructValue
from treadle._core.types.structs import Struct


@functools.cache
def _spans(t: Struct) -> dict[str, slice]:
    spans, start = {}, 0
    for name, field in t.fields.items():
        spans[name] = slice(start, start + len(part_types(field)))
        start = spans[name].stop
    return spans


def field_type(t: Struct, name: str) -> Any:
    if name not in t.fields:
        raise WarpCodegenAttributeError(f"struct {t.__name__} has no field '{name}'{suggestion(name, t.fields)}")
    return t.fields[name]


def _declared(function: Any) -> Function:
    if isinstance(function, Function):
        return function
    notes = current().session.notes
    return notes.get(function) or notes.setdefault(function, declare_function(function))


def class_attribute(t: Struct, name: str) -> Any:
    """A constant or a function of the class that declares a struct."""
    found = read("attribute", t.cls, name)
    return _declared(found) if isinstance(found, FunctionType) else conversions.from_python(found)


class StructTerm(Term):
    """One whose class has a static method `_advance_(struct) -> (has_item, item, struct)` can be looped over."""

    __slots__ = ("name",)

    def __init__(self, type: Struct, parts: Sequence[ir.Value], name: str = "") -> None:
        super().__init__(type, parts)
        self.name = name or type.__name__

    def with_parts(self, parts: Sequence[ir.Value]) -> Any:
        return StructTerm(self.type, parts, self.name)

    def named(self, name: str) -> Any:
        return StructTerm(self.type, self.parts, name)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: self.attribute(name) for name in self.type.fields}

    def attribute(self, name: str) -> Any:
        if name not in self.type.fields:
            return self._class_attribute(name)
        t = self.type.fields[name]
        return assemble(t, self.parts[_spans(self.type)[name]]).named(f"{self.name}.{name}")

    def _class_attribute(self, name: str) -> Any:
        """What Python would find on an instance: a property, a method, a function or a constant."""
        if not self.type.has_class_attribute(name):
            field_type(self.type, name)
        found = class_attribute(self.type, name)
        if isinstance(found, property):
            return registry.call(_declared(found.fget), self)
        is_method = isinstance(inspect.getattr_static(self.type.cls, name), FunctionType)
        return method(functools.partial(registry.call, found, self)) if is_method else found

    def with_attribute(self, name: str, value: Any) -> Term:
        t, parts = field_type(self.type, name), list(self.parts)
        value = coerce(value, t, f"field '{name}' of struct {self.type.__name__}")
        if value.storages or self.storages:
            return of_members(self.type, self.fields | {name: value}, self.name)
        parts[_spans(self.type)[name]] = value.parts
        return self.with_parts(parts)

    def with_item(self, indices: tuple[Any, ...], value: Any) -> Term:
        raise WarpCodegenError(f"cannot assign to an item of the struct {self.type.__name__}; assign to a field")

    def printed(self) -> tuple[str, Sequence[ir.Value]]:
        shown = {name: field.printed() for name, field in self.fields.items()}
        text = ", ".join(f"{name}={text.strip()}" for name, (text, _) in shown.items())
        return f"{self.type.__name__}({text})", [value for _, values in shown.values() for value in values]

    def advance(self) -> tuple[ScalarTerm, Any, Term]:
        step = getattr(self.type.cls, "_advance_", None)
        return super().advance() if step is None else step(self)

    def runs(self) -> Runs | None:
        describe_runs = getattr(self.type.cls, "_runs_", None)
        return None if describe_runs is None else describe_runs()


class StructOfTerms(StructTerm):
    """A struct that holds a local array. That has no descriptor, so each field stays the term that it is."""

    __slots__ = ("members",)

    def __init__(self, type: Struct, members: dict[str, Any], name: str) -> None:
        super().__init__(type, parts_of(tuple(members.values())), name)
        self.members = members

    def _with_members(self, members: Iterable[Any]) -> StructOfTerms:
        return StructOfTerms(self.type, dict(zip(self.members, members, strict=True)), self.name)

    @property
    def signature(self) -> Hashable:
        return self.type, tuple(member.signature for member in self.members.values())

    @property
    def storages(self) -> tuple[str, ...]:
        return tuple(storage for member in self.members.values() for storage in member.storages)

    def with_parts(self, parts: Sequence[ir.Value]) -> Any:
        return self._with_members(rebuilt(tuple(self.members.values()), iter(parts)))

    def named(self, name: str) -> Any:
        return StructOfTerms(self.type, self.members, name)

    def renamed(self, rename: Callable[[str], str]) -> Any:
        return self._with_members(member.renamed(rename) for member in self.members.values())

    def in_common(self, terms: Sequence[Any]) -> list[Any] | None:
        if not all(isinstance(term, StructTerm) and term.type == self.type for term in terms):
            return None
        rows = unified([tuple(term.fields.values()) for term in terms])
        return rows and list(map(self._with_members, rows))

    def attribute(self, name: str) -> Any:
        if name not in self.members:
            return self._class_attribute(name)
        return self.members[name].named(f"{self.name}.{name}")


def of_members(t: Struct, members: dict[str, Any], name: str) -> StructTerm:
    struct = StructOfTerms(t, members, name)
    return struct if struct.storages else StructTerm(t, struct.parts, name)


def construct_struct(t: Struct, args: Sequence[Any], keywords: dict[str, Any]) -> Term:
    """`S(...)`. Fields that are not given are zero."""
    if len(args) > len(t.fields):
        raise WarpCodegenError(f"struct {t.__name__} has {len(t.fields)} fields, got {len(args)} values")
    for name in keywords.keys() & list(t.fields)[: len(args)]:
        raise WarpCodegenError(f"field '{name}' of struct {t.__name__} is given twice")
    result = conversions.zero(t)
    for name, value in (*zip(t.fields, args, strict=False), *keywords.items()):
        result = result.with_attribute(name, value)
    return result


def _constant(value: StructValue) -> Term:
    t, fields = value._struct_, {}
    for name, field in t.fields.items():
        member = getattr(value, name)
        if isinstance(member, ArrayBase):
            raise WarpCodegenError(f"a {t.__name__} that holds an array is no constant; pass it as an argument")
        if member is not None:
            fields[name] = conversions.from_python(field(member) if isinstance(member, int | float) else member)
    return construct_struct(t, (), fields)


conversions.register_kind(Struct, lambda t: [p for field in t.fields.values() for p in part_types(field)], StructTerm)
conversions.constant_makers[StructValue] = _constant
