"""The local variables of a function, and the places that name them or their members."""

from __future__ import annotations

import builtins
import sys
from typing import Any, NamedTuple

import numpy as np

from treadle._core import ir
from treadle._core.errors import (
    WarpCodegenAttributeError,
    WarpCodegenError,
    WarpCodegenIndexError,
    WarpCodegenKeyError,
    WarpCodegenTypeError,
)
from treadle._core.frontend.context import builder
from treadle._core.frontend.conversions import (
    LITERALS,
    adapts,
    as_term,
    coerce,
    constant_of,
    describe,
    from_python,
    index_value,
    is_open,
    known,
    select,
)
from treadle._core.frontend.reads import read
from treadle._core.frontend.structs import class_attribute
from treadle._core.frontend.terms import Place, ScalarTerm, Term
from treadle._core.types import layout
from treadle._core.types.annotations import ArrayBase, is_composite_type
from treadle._core.types.composites import Composite
from treadle._core.types.scalars import ScalarValue
from treadle._core.types.structs import Struct

Bindings = dict[str, Any]


class Conflict(NamedTuple):
    """What a variable holds after paths that gave it different types have joined. Reading it is an error."""

    message: str


class Alias(Term):
    """What a name holds that stands for a place."""

    __slots__ = ()
    is_reference = True

    def place(self, variables: Variables) -> Place:
        raise NotImplementedError


class Variables:
    """The value of each variable at the point that is being lowered. A snapshot is shared until the next write."""

    def __init__(self) -> None:
        self.bindings: Bindings = {}
        self.fixed_types: dict[str, Any] = {}  # of references and annotated variables
        self.log: list[str] = []  # the names that were bound, so that a join need not look at all of them
        self._is_shared = False

    def snapshot(self) -> Bindings:
        self._is_shared = True
        return self.bindings

    def restore(self, snapshot: Bindings) -> None:
        self.bindings, self._is_shared = snapshot, True

    def get(self, name: str) -> Any:
        try:
            value = self.bindings[name]
        except KeyError:
            raise WarpCodegenKeyError(f"the variable '{name}' is used before it is given a value") from None
        if type(value) is Conflict:
            raise WarpCodegenTypeError(value.message)
        return value.place(self).read() if isinstance(value, Alias) else value

    def place(self, name: str) -> Place:
        value = self.bindings.get(name)
        return value.place(self) if isinstance(value, Alias) else Variable(self, name)

    def bind(self, name: str, value: Any) -> None:
        if self._is_shared:
            self.bindings, self._is_shared = self.bindings.copy(), False
        self.bindings[name] = value
        self.log.append(name)

    def bound_since(self, start: int) -> set[str]:
        """The names in the log from that position on."""
        names = set(self.log[start:])
        self.log[start:] = names
        return names

    def assign(self, name: str, value: Any) -> None:
        """`name = value`. A literal takes the type that the variable has."""
        if isinstance(alias := self.bindings.get(name), Alias):
            return alias.place(self).write(value)
        if name in self.fixed_types:
            value = coerce(value, self.fixed_types[name], f"a value assigned to '{name}'")
        elif type(value) in LITERALS:
            old = self.bindings.get(name)
            if isinstance(old, ScalarTerm) and _has_unusual_type(old) and adapts(value, old.type):
                value = coerce(value, old.type)
        self.bind(name, value)


def _has_unusual_type(term: ScalarTerm) -> bool:
    return not is_open(term) and term.value.type not in (ir.I32, ir.F32)


def attribute_of(owner: Any, name: str) -> Any:
    if name == "value" and type(owner) in LITERALS:  # of a member of an enumeration
        return owner
    if name == "dtype" and isinstance(owner, type) and issubclass(owner, Composite | ScalarValue):
        return layout.scalar_type_of(owner)
    if name in ("length", "shape") and is_composite_type(owner):
        return getattr(owner, f"_{name}_")
    if isinstance(owner, Term) or type(owner) in LITERALS:
        return as_term(owner).attribute(name)
    if isinstance(owner, ArrayBase) and name not in ("dtype", "ndim"):
        raise WarpCodegenTypeError(f"a kernel cannot use {describe(owner)}")
    if name in ("float", "int") and owner is sys.modules["treadle"]:  # Warp has these in kernels only.
        return getattr(builtins, name)
    if isinstance(owner, Struct) and owner.has_class_attribute(name):
        return class_attribute(owner, name)
    try:
        return from_python(read("attribute", owner, name))
    except AttributeError as error:
        is_ours = type(owner).__module__.startswith("treadle._core") and error.obj is owner
        raise WarpCodegenAttributeError(
            f"{describe(owner)} has no attribute '{name}'" if is_ours else str(error)
        ) from None


def item_of(owner: Any, indices: tuple[Any, ...]) -> Any:
    """`owner[indices]`, as a value or a place."""
    if isinstance(owner, Term) or type(owner) in LITERALS:
        return as_term(owner).item(indices)
    if isinstance(owner, ArrayBase | np.ndarray):
        raise WarpCodegenTypeError(f"a kernel cannot index {describe(owner)}")
    key = known(indices[0] if len(indices) == 1 else indices)
    if isinstance(owner, tuple) and isinstance(key, Term) and owner:
        return _chosen_member(owner, key)
    if isinstance(owner, list | dict):
        way_out = (
            "make it a tuple, or pass an array"
            if isinstance(key, Term)
            else "put the whole expression in wp.static(...)"
        )
        raise WarpCodegenTypeError(f"a kernel cannot index {describe(owner)}; {way_out}")
    try:
        return from_python(read("item", owner, constant_of(key, f"an index into {describe(owner)}")))
    except LookupError:
        raise WarpCodegenIndexError(f"index {key!r} is out of bounds for {describe(owner)}") from None
    except TypeError:
        raise WarpCodegenTypeError(f"{describe(owner)} cannot be indexed by {describe(key)}") from None


def _chosen_member(members: tuple[Any, ...], index: Term) -> Any:
    b = builder()
    position = ScalarTerm(b.checked_index(index_value(index), b.const(ir.I32, len(members)), "a tuple")[0])
    chosen = members[0]
    for k, member in enumerate(members[1:], 1):
        chosen = select(position == k, member, chosen)
    return chosen


def _changeable(owner: Any) -> Term:
    if not isinstance(owner, Term):
        raise WarpCodegenError(f"cannot assign to a member of {describe(owner)}")
    return owner


class Variable(Place):
    def __init__(self, variables: Variables, name: str) -> None:
        self.variables, self.name = variables, name

    def read(self) -> Any:
        return self.variables.get(self.name)

    def write(self, value: Any) -> None:
        self.variables.assign(self.name, value)


class Member(Place):
    """`owner.name`, where a write replaces the whole owner."""

    def __init__(self, owner: Place, name: str) -> None:
        self.owner, self.name = owner, name
        self.is_assignable = owner.is_assignable

    def read(self) -> Any:
        found = attribute_of(self.owner.read(), self.name)
        return found.read() if isinstance(found, Place) else found

    def write(self, value: Any) -> None:
        self.owner.write(_changeable(self.owner.read()).with_attribute(self.name, value))

    def recipe(self) -> tuple[Any, ...]:
        return Member, self.owner, self.name


class Item(Place):
    """`owner[indices]`, where a write replaces the whole owner."""

    def __init__(self, owner: Place, indices: tuple[Any, ...]) -> None:
        self.owner, self.indices = owner, indices
        self.is_assignable = owner.is_assignable

    def read(self) -> Any:
        return item_of(self.owner.read(), self.indices)

    def write(self, value: Any) -> None:
        self.owner.write(_changeable(self.owner.read()).with_item(self.indices, value))

    def recipe(self) -> tuple[Any, ...]:
        return Item, self.owner, self.indices


class View(Place):
    """A part of an array or tile that is itself one."""

    def __init__(self, whole: Term, indices: tuple[Any, ...], part: Any) -> None:
        self.whole, self.indices, self.part = whole, indices, part

    def read(self) -> Any:
        return self.part

    def write(self, value: Any) -> None:
        if value is not self.part:
            self.whole.with_item(self.indices, value)
