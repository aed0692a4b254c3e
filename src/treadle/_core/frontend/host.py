"""Calls from Python. A `@wp.func` runs as the Python that it is; a built-in is lowered and then interpreted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.errors import ArgumentTypeError, WarpCodegenError
from treadle._core.frontend.bodies import Outermost
from treadle._core.frontend.calls import build, call, call_overload
from treadle._core.frontend.composites import CompositeTerm
from treadle._core.frontend.context import Context, Session, builder
from treadle._core.frontend.conversions import assemble, from_python, part_types, parts_of, settled, type_of_value
from treadle._core.frontend.functions import Function
from treadle._core.frontend.memory import part_offsets
from treadle._core.frontend.overloads import Temporary, choose
from treadle._core.frontend.python_code import as_python
from treadle._core.frontend.reads import Reads
from treadle._core.frontend.terms import ScalarTerm, Term
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayBase, RefType, StructValue, type_of
from treadle._core.types.composites import Composite

_shortcuts: dict[tuple[Any, ...], Callable[[Sequence[Any]], Any] | None] = {}


def result_type(function: Function, types: Sequence[Any], reads: Reads | None = None) -> Any:
    """The type that a function gives for arguments of these types: `tuple[...]` for several, None for none."""
    b = ir.Builder([part for t in types for part in part_types(t)])
    parameters = iter(b.body.params)
    context = Context(Session({}, reads), b)
    context.is_guarded = reads is not None  # for the function's defaults
    with Outermost(), context.entered():
        result = call(function, *(assemble(t, [next(parameters) for _ in part_types(t)]) for t in types))
    return None if result is None else type_of_value(result)


def call_from_python(function: Function, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if function.is_builtin() and not keywords:
        key = (function, *map(type, args))
        if key not in _shortcuts:
            _shortcuts[key] = _shortcut(function, args)
        if shortcut := _shortcuts[key]:
            return shortcut(args)
    b = ir.Builder()
    context = Context(Session({}), b)
    context.is_called_from_python = True
    with Outermost(), context.entered():
        places = [Temporary(_as_kernel_value(arg)) for arg in args]
        choice = choose(function, places, {name: _as_kernel_value(value) for name, value in keywords.items()})
        if function.is_builtin():
            if not choice.overload.callable_from_python:
                raise WarpCodegenError(f"wp.{function.key} can be called only in a kernel or a @wp.func")
            before = [place.value for place in places]
            result = settled(call_overload(choice))
    if not function.is_builtin():
        return _run_python(choice.overload, args, keywords)
    rows = zip(args, places, before, strict=True)
    changed = [(arg, place.value) for arg, place, old in rows if place.value is not old and hasattr(arg, "_canonical_")]
    numbers = iter(_evaluate(b, function.key, parts_of((result, *(value for _, value in changed)))))
    result = _as_python(result, numbers)
    for arg, value in changed:
        _overwrite(arg, _as_python(value, numbers))
    return result


def _shortcut(function: Function, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
    """The call for all arguments of these classes, if they are plain values and their classes settle its meaning."""
    if not all(isinstance(arg, Composite) or scalars.is_number(arg) for arg in args):
        return None
    session = Session({})
    with Outermost(), Context(session, ir.Builder()).entered():
        choice = choose(function, list(map(from_python, args)), {})
        converted = choice.arguments()[: len(args)]
        values = [value for _, value, _ in converted]
        are_plain = all(isinstance(x, Term) and all(part.const is not None for part in x.parts) for x in values)
        if not (are_plain and choice.overload.callable_from_python) or any(place for _, _, place in converted):
            return None
        instance = build(session, function.key, values, lambda *terms: (settled(call(function, *terms)), ()))
    run = as_python(instance.function)
    readers = [
        None if isinstance(arg, Composite) else x.parts[0].type.convert for arg, x in zip(args, values, strict=True)
    ]

    def shortcut(args: Sequence[Any]) -> Any:
        numbers: list[Any] = []
        for arg, read in zip(args, readers, strict=True):
            numbers += arg._numbers() if read is None else (read(getattr(arg, "value", arg)),)
        return _as_python(instance.result, iter(run(numbers)))

    return shortcut


def _run_python(overload: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    definition = overload.definition
    if overload.native is not None or not overload.callable_from_python:
        raise WarpCodegenError(f"'{definition.name}' can be called only in a kernel or a @wp.func")
    if any(isinstance(t, RefType) for t in definition.parameters.values()):
        raise ArgumentTypeError(f"'{definition.name}' takes a reference, so it can be called only in a kernel")
    return definition.func(*args, **keywords)


def _evaluate(b: ir.Builder, name: str, parts: list[ir.Value]) -> list[Any]:
    if not b.body.nodes:
        return [part.const for part in parts]
    from treadle._core.ir.interpreter import run_function

    return run_function(b.finish(name, parts), ())


def _as_kernel_value(value: Any) -> Any:
    if isinstance(value, ArrayBase | StructValue):
        t = type_of(value)
        data = layout.pack(t, value)
        pairs = zip(part_types(t), part_offsets(t), strict=True)
        return assemble(t, [_decoded(part, data[offset:]) for part, offset in pairs])
    return from_python(value)


def _decoded(part: Any, data: bytes) -> ir.Value:
    b = builder()
    if not isinstance(part, ir.BufferType):
        return b.const(part, part.decode(data[: part.size]))
    buffer = b.zero(part)
    for k in range(part.length):
        buffer = b.buffer_insert(buffer, b.const(ir.I32, k), _decoded(part.element, data[k * part.element.size :]))
    return buffer


def _as_python(value: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(value, tuple):
        return tuple(_as_python(member, numbers) for member in value)
    if isinstance(value, ScalarTerm):
        return scalars.to_host(value.type, next(numbers))
    if not isinstance(value, Term):
        return value
    if isinstance(value, CompositeTerm) and value.parts and value.parts[0].type in (ir.F32, ir.F64):
        return value.type._of(list(itertools.islice(numbers, len(value.parts))))
    data = bytearray(layout.size_of(value.type))
    for part, offset in zip(value.parts, part_offsets(value.type), strict=True):
        number = next(numbers)
        is_buffer = isinstance(part.type, ir.BufferType)
        encoded = b"".join(map(part.type.element.encode, number)) if is_buffer else part.type.encode(number)
        data[offset : offset + len(encoded)] = encoded
    return layout.unpack(value.type, bytes(data))


def _overwrite(target: Any, value: Any) -> None:
    if isinstance(target, Composite):
        target._data[:] = value._data
    else:
        target.value = getattr(value, "value", value)
