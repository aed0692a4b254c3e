"""The struct types of jets, and how their fields hold the derivatives of each component."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle._core import ir
from treadle._core.frontend import CompositeTerm, ScalarTerm, assemble, builder, compose, parts_of
from treadle._core.ir.folding import made_by
from treadle._core.types.annotations import is_composite_type
from treadle._core.types.composites import matrix, vector
from treadle._core.types.structs import Struct


class Component(NamedTuple):
    """One scalar of a jet. `hess` goes row by row, and is empty in a jet of the first order."""

    value: ir.Value
    grad: Sequence[ir.Value]
    hess: Sequence[ir.Value] = ()


class JetStruct(Struct):
    algebra: Algebra
    native: Any  # the type of its value


class Algebra(NamedTuple):
    """Jets with these in common can be combined."""

    order: int
    width: int
    dtype: Any

    @property
    def hess_type(self) -> Any:
        return matrix((self.width, self.width), self.dtype)

    def grad_type(self, native: Any) -> Any:
        is_composite = is_composite_type(native)
        return matrix((native._length_, self.width), self.dtype) if is_composite else vector(self.width, self.dtype)

    def jet_type(self, native: Any) -> JetStruct:
        return _jet_type(self, native)

    def packed(self, native: Any, components: Sequence[Component]) -> Any:
        """The term of a jet."""

        def field(t: Any, scalars: Sequence[ir.Value]) -> Any:
            return compose(t, list(map(ScalarTerm, scalars))) if is_composite_type(t) else ScalarTerm(*scalars)

        if self.order == 2 and is_composite_type(native):
            fields = [self.packed(self.dtype, [component]) for component in components]
        else:
            fields = [field(native, [each.value for each in components])]
            fields += [field(self.grad_type(native), [slope for each in components for slope in each.grad])]
            fields += [field(self.hess_type, components[0].hess)] if self.order == 2 else []
        return assemble(self.jet_type(native), parts_of(tuple(fields)))

    def unpacked(self, jet: Any) -> list[Component]:
        fields = list(jet.fields.values())
        if self.order == 2 and is_composite_type(jet.type.native):
            return [component for field in fields for component in self.unpacked(field)]
        values, grad, *hess = map(scalars_in, fields)
        return [Component(value, grad[k * self.width : (k + 1) * self.width], *hess) for k, value in enumerate(values)]


@functools.cache
def _jet_type(algebra: Algebra, native: Any) -> JetStruct:
    order, width, dtype = algebra
    if order == 2 and is_composite_type(native):
        is_named = native._length_ <= 4 and native._kind_ != "matrix"
        names = ["xyzw"[k] if is_named else f"c{k}" for k in range(native._length_)]
        fields = dict.fromkeys(names, _jet_type(algebra, dtype))
    else:
        fields = {"value": native, "grad": algebra.grad_type(native)}
        fields |= {"hess": algebra.hess_type} if order == 2 else {}
    shape = native._kind_ + "x".join(map(str, native._shape_)) if is_composite_type(native) else "scalar"
    name = f"jet{order}_{shape}_{dtype.__name__}_width{width}"
    made = JetStruct(type(name, (), {"__annotations__": fields, "__module__": "treadle"}))
    made.algebra, made.native = algebra, native
    return made


def scalars_in(term: Any) -> list[ir.Value]:
    """Those of a buffer come straight from where they were put into it, so that zeros are known to be zeros."""
    if not (isinstance(term, CompositeTerm) and isinstance(term.parts[0].type, ir.BufferType)):
        return list(term.parts)
    b, buffer, known = builder(), term.parts[0], dict[int, ir.Value]()
    while (inserted := made_by(buffer, "buffer_insert")) and inserted[1].const is not None:
        buffer = inserted[0]
        known.setdefault(inserted[1].const, inserted[2])
    return [known.get(k) or b.buffer_extract(buffer, b.const(ir.I32, k)) for k in range(buffer.type.length)]
