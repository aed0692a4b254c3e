"""Calls of functions, built-ins and types."""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle._core import ir
from treadle._core.errors import WarpCodegenError, WarpCodegenTypeError
from treadle._core.frontend import local_storage, references, registry
from treadle._core.frontend.addresses import VariableAddress, choose_with_addresses
from treadle._core.frontend.constructors import construct, is_constructible
from treadle._core.frontend.context import Context, Session, builder, current
from treadle._core.frontend.conversions import (
    describe,
    parts_of,
    rebuilt,
    settled,
    signature_of,
    terms_in,
    type_of_value,
)
from treadle._core.frontend.functions import Function, Overload, method
from treadle._core.frontend.limits import DEEPEST_CALL
from treadle._core.frontend.overloads import Argument, Choice, Temporary, choose, value_of
from treadle._core.frontend.terms import Term
from treadle._core.ir.blocks import pointer_root
from treadle._core.ir.derivative import declares_derivative
from treadle._core.types.annotations import RefType, canonical_type
from treadle._core.types.missing import Missing
from treadle._core.types.scalars import dtype_from_numpy

# The functions of these modules stand for the built-ins of the same name.
_STANDARD_MODULES = ("builtins", "math", "numpy")
_OTHER_NAMES = {"fabs": "abs", "absolute": "abs", "minimum": "min", "maximum": "max", "power": "pow", "fmod": "mod"}
_OTHER_NAMES |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2")}
# What stands in for those that have no built-in.
_INSTEAD = dict.fromkeys(("sum", "any", "all", "mean", "enumerate", "zip"), "write a loop over range(...)")
_INSTEAD |= dict.fromkeys(
    ("random", "rand", "uniform"), "use wp.randf(state), after state = wp.rand_init(seed, wp.tid())"
)
_INSTEAD |= {"norm": "use wp.length", "clip": "use wp.clamp", "array": "use a vector, or wp.zeros(n, dtype)"}
_OPERATORS = frozenset(("add", "sub", "mul", "div", "mod", "neg", "pos", "bit_and", "bit_or", "bit_xor", "invert"))


class Instance(NamedTuple):
    """A function, typed for one signature. It yields the parts of `result`, and then those of each reference."""

    function: ir.Function
    result: Any
    made: tuple[Any, ...] = ()  # the contents of the new local arrays in `result`, which it yields last


def call(callee: Any, /, *args: Any, **keywords: Any) -> Any:
    """Call whatever kernel code can call. An argument is a value or a `Place`."""
    if isinstance(callee, Missing):
        raise callee.error()
    callee = getattr(callee, "_builtin_", callee)
    if isinstance(callee, Function):
        if any(isinstance(argument, VariableAddress) for argument in (*args, *keywords.values())):
            return call_overload(choose_with_addresses(callee, args, keywords))
        if callee.key in _OPERATORS and callee.is_builtin() and not keywords:
            operands = tuple(map(value_of, args))
            for operand in operands:
                if isinstance(operand, Term) and (found := operand.operate(callee.key, operands)) is not NotImplemented:
                    return found
        if (found := _intercepted(callee, args, keywords)) is not NotImplemented:
            return found
        return call_overload(choose(callee, args, keywords))
    args, keywords = tuple(map(value_of, args)), {name: value_of(value) for name, value in keywords.items()}
    if isinstance(callee, method):
        return callee.function(*args, **keywords)
    if isinstance(callee, type) and issubclass(callee, method):
        return callee(*args, **keywords)
    if callee is builtins.type and len(args) == 1:
        return type_of_value(args[0])
    if callee is builtins.slice and 1 <= len(args) <= 3:
        return slice(*args)
    if isinstance(callee, type) and issubclass(callee, np.number | np.bool_):
        callee = dtype_from_numpy(callee)
    if is_constructible(canonical_type(callee)):
        found = _intercepted(canonical_type(callee), args, keywords)
        return construct(canonical_type(callee), args, keywords) if found is NotImplemented else found
    return call(_standing_for(callee), *args, **keywords)


def _intercepted(callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    for argument in (*args, *keywords.values()):
        value = argument.value if isinstance(argument, Argument) else argument
        if isinstance(value, Term) and value.intercepts_calls:
            return value.intercept_call(callee, args, keywords)
    return NotImplemented


def builtin_for(callee: Any) -> Function | None:
    """The built-in that a callee is, or that a function such as `math.sqrt` stands for."""
    if isinstance(callee, Function):
        return callee if callee.is_builtin() else None
    module = str(getattr(callee, "__module__", type(callee).__module__)).partition(".")[0]
    name = getattr(callee, "__name__", "") if module in (*_STANDARD_MODULES, "treadle") else ""
    return registry.find(_OTHER_NAMES.get(name, name))


def _standing_for(callee: Any) -> Function:
    name, module = getattr(callee, "__name__", ""), getattr(callee, "__module__", "")
    if found := builtin_for(callee):
        return found
    if hasattr(callee, "definition"):
        raise WarpCodegenError(f"'{name}' is a kernel, and kernels cannot call kernels; declare it with @wp.func")
    if hasattr(callee, "__code__") and str(module).partition(".")[0] not in ("treadle", "numpy", "random"):
        raise WarpCodegenError(f"'{name}' is a plain Python function; declare it with @wp.func, or use wp.static")
    if callable(callee) and not isinstance(callee, Term):
        hint = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise WarpCodegenError(f"'{name or callee}' cannot be called in a kernel{hint}")
    hint = "; if it is v.length, that counts components, and wp.length(v) measures" if type(callee) is int else ""
    raise WarpCodegenTypeError(f"{describe(callee)} cannot be called{hint}")


def call_overload(choice: Choice) -> Any:
    overload, arguments = choice.overload, choice.arguments()
    definition = overload.definition
    if overload.is_intrinsic and overload.derivative is None and not overload.rare:
        given = [(name, value if place is None else _holding(place, value)) for name, value, place in arguments]
        count = len(given) - len(definition.parameters) + len(definition.positional)
        return definition.func(*(value for _, value in given[:count]), **dict(given[count:]))
    values = tuple(value for _, value, _ in arguments)
    places = [place for _, _, place in arguments]
    takes_copies = overload.body or overload.native or overload.gradient or overload.replay
    if any(places) and not definition.in_library and (routes := references.routes_for(places, values)):
        if takes_copies:
            references.require_distinct(definition.name, list(routes.values()))
        else:
            values = references.lend(routes, places, values)
            places = [None if k in routes else place for k, place in enumerate(places)]
    if lent := local_storage.storages_in(values):
        if overload.body:
            raise WarpCodegenError(f"'{definition.name}' cannot take an array that was made inside the kernel")
        values = local_storage.renamed(values, lambda name: local_storage.argument_storage(lent.index(name)))
        values += tuple(map(current().variables.get, lent))
    instance = instantiate(current().session, overload, values)
    function, operands = instance.function, parts_of(values)
    outputs = builder().call(function, operands)
    if overload.body is None and not declares_derivative(function):
        # What passes through unchanged stays the caller's own value, with all that is known about it.
        passed = dict(zip(function.body.params, operands, strict=True))
        outputs = [passed.get(inner, outer) for inner, outer in zip(function.body.yields, outputs, strict=True)]
    results = iter(outputs)
    result = rebuilt(instance.result, results)
    for (_, value, _), place in zip(arguments, places, strict=True):
        if place is not None and parts_of(changed := rebuilt(value, results)) != parts_of(value):
            place.write(changed)
    if lent or instance.made:
        return local_storage.received(result, lent, rebuilt((*values[len(arguments) :], *instance.made), results))
    return result


def _holding(place: Any, value: Any) -> Any:
    if type(place.read()) is not type(value):
        place.write(value)
    return place


def has_shared_arguments(session: Session) -> bool:
    """Whether the function that is being lowered may have been given one tile twice."""
    return bool(session.active and session.active[-1][1][1])


def instantiate(session: Session, overload: Overload, values: tuple[Any, ...]) -> Instance:
    """The function for arguments like `values`."""
    memories = [pointer_root(term.parts[0]) for term in terms_in(values) if term.stays_in_place]
    shares = len(set(memories)) < len(memories) or (len(memories) > 1 and has_shared_arguments(session))
    key = (overload, (signature_of(values), shares))
    if key not in session.instances:
        if key in session.active or len(session.active) > DEEPEST_CALL:
            if all(active is not overload for active, _ in session.active):
                raise WarpCodegenError(f"calls are nested more than {DEEPEST_CALL} deep; use a loop")
            raise WarpCodegenError(f"'{overload.definition.name}' calls itself; kernels cannot recurse, so use a loop")
        session.active.append(key)
        try:
            session.instances[key] = _lower(session, overload, values)
        finally:
            session.active.pop()
    return session.instances[key]


def _lower(session: Session, overload: Overload, values: tuple[Any, ...]) -> Instance:
    from treadle._core.frontend import derivatives
    from treadle._core.frontend.bodies import lower_function

    if overload.native is not None:
        instance = overload.native.lower(session, overload.definition, values)
    elif overload.body is None:
        instance = lower_function(session, overload.definition, values)
    else:
        instance = build(session, overload.definition.name, values, functools.partial(_run_body, overload))
    instance.function.inline, instance.function.rare = overload.inline, overload.rare
    derivatives.attach(session, overload, values, instance)
    return instance


def _run_body(overload: Overload, *values: Any) -> tuple[Any, Any]:
    assert overload.body is not None
    patterns = overload.definition.parameters.values()
    args = [Temporary(x) if isinstance(t, RefType) else x for x, t in zip(values, patterns, strict=True)]
    result = settled(overload.body(*args))
    return result, tuple(arg.read() for arg in args if isinstance(arg, Temporary))


def build(session: Session, name: str, values: Sequence[Any], body: Callable[..., tuple[Any, Any]]) -> Instance:
    """A function of parameters like `values`. `body` gives its result, and whatever else it is to yield."""
    b = ir.Builder([part.type for part in parts_of(tuple(values))])
    with Context(session, b).entered():
        result, more = body(*rebuilt(tuple(values), iter(b.body.params)))
    return Instance(b.finish(name, parts_of((result, more))), result)


registry.call = call
