"""Lowers the whole of a function or a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.errors import WarpCodegenError, WarpCodegenTypeError
from treadle._core.frontend import limits
from treadle._core.frontend.arrays import ArrayTerm, IndexedArrayTerm
from treadle._core.frontend.calls import Instance
from treadle._core.frontend.context import Context, Retype, Session, builder
from treadle._core.frontend.conversions import assemble, describe, part_types, parts_of, rebuilt, settled
from treadle._core.frontend.definition import Definition
from treadle._core.frontend.diagnostics import USER_ERRORS, locate, mark
from treadle._core.frontend.joins import Join
from treadle._core.frontend.liveness import returns_early
from treadle._core.frontend.local_storage import argument_storage, storages_in
from treadle._core.frontend.memory import part_offsets
from treadle._core.frontend.parameters import Parameters
from treadle._core.frontend.reads import Reads, read
from treadle._core.frontend.statements import RESULT, Statements
from treadle._core.frontend.structs import StructTerm
from treadle._core.frontend.terms import Term
from treadle._core.frontend.variables import Alias, Bindings, Conflict
from treadle._core.ir.blocks import mark_returns
from treadle._core.ir.building import build_lock, with_room_for_frames
from treadle._core.types import layout
from treadle._core.types.annotations import RefType, is_generic


def lower_body(
    session: Session,
    definition: Definition,
    parameter_types: Sequence[Any],
    bind: Callable[[Iterator[ir.Value]], Bindings],
    outputs: Sequence[str] = (),
    is_kernel: bool = False,
) -> Instance:
    """`bind` makes the variables from the parameters. The function yields its result, and then the `outputs`."""
    retyped: dict[Hashable, Any] = {}
    restarted = set[Hashable]()
    while True:
        b = ir.Builder(parameter_types)
        context = Context(session, b, is_kernel)
        context.retyped = retyped
        context.is_guarded = session.reads is not None and not definition.in_library
        try:
            with context.entered():
                read("body", definition)
                code = Statements(definition, context)
                code.locate(definition.source.tree)
                for name, value in bind(iter(b.body.params)).items():
                    code.variables.bind(name, value.named(name) if isinstance(value, Term) else value)
                code.outputs = frozenset(outputs)
                context.local_arrays = int(argument_storage(0) in code.variables.bindings)
                given = {name: code.variables.get(name) for name in outputs}
                code.variables.fixed_types = {name: value.type for name, value in given.items()}
                result = _run(code)
                for name, value in given.items():
                    _check_reference(name, value, code.variables.get(name))
                made = [name for name in storages_in([result]) if name not in outputs]
                yields = parts_of((result, *map(code.variables.get, (*outputs, *made))))
            for check in context.final_checks.values():
                check(b.body)
            return Instance(b.finish(definition.name, yields), result, tuple(map(code.variables.get, made)))
        except Retype as retype:
            assert retype.origin not in restarted, "a number whose type is settled is no longer open"
            restarted.add(retype.origin)
            retyped[retype.origin] = retype.type
        except Exception as error:
            locate(error, definition)
            raise


def _check_reference(name: str, before: Term, after: Term) -> None:
    if (before.storages or after.storages) and before.signature != after.signature:
        raise WarpCodegenError(f"the reference '{name}' cannot change which local array it holds; return the new value")


def _run(code: Statements) -> Any:
    """Lower the body, and give its result."""
    tree = code.definition.source.tree
    joins: list[Join] = []

    def lower(returns: Join) -> bool:
        code.returns = returns
        joins.append(returns)
        return code.block(tree.body)

    if returns_early(tree.body):
        code.scope(tree, frozenset([RESULT]), lower)
        if code.context.is_kernel:
            mark_returns(code.builder.body, code.builder.body.nodes[-1].regions[0])
    else:
        code.block(tree.body)
    result = code.variables.bindings.get(RESULT)
    try:
        if type(result) is Conflict:
            kinds = dict.fromkeys(describe(arrival.bindings.get(RESULT)) for arrival in joins[0].arrivals)
            raise WarpCodegenTypeError(f"'{code.definition.name}' must return one type, not {' and '.join(kinds)}")
        return settled(code.checked_result(None) if result is None else result)
    except Exception as error:
        mark(error, tree)
        raise


def lower_function(session: Session, definition: Definition, values: tuple[Any, ...]) -> Instance:
    """A function for arguments like `values`, which the contents of the local arrays among them follow."""
    lent = [argument_storage(position) for position in range(len(values) - len(definition.parameters))]
    names = definition.parameters | dict.fromkeys(lent, RefType(Any))
    rows = zip(names.items(), values, strict=True)
    references = [name for (name, t), value in rows if isinstance(t, RefType) and not isinstance(value, Alias)]
    types = [part.type for part in parts_of(values)]
    return lower_body(
        session, definition, types, lambda parts: dict(zip(names, rebuilt(values, parts), strict=True)), references
    )


class Outermost:
    """A `with` around the outermost lowering. The user's mistakes leave it without the compiler's frames."""

    def __enter__(self) -> None:
        build_lock.__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        build_lock.__exit__()
        if isinstance(error, USER_ERRORS):
            error.__traceback__ = None


@with_room_for_frames
def lower_kernel(
    definition: Definition,
    types: Sequence[Any],
    options: Mapping[str, Any],
    name: str | None = None,
    reads: Reads | None = None,
    hidden: Parameters | None = None,
) -> ir.Kernel:
    """The IR of a kernel for these concrete parameter types. Its parameters lie as `types.layout` packs them.

    It takes its values from Python out of `reads`, and adds those that are missing. The `hidden` parameters come last.
    """
    _check_signature(definition, types)
    offsets, scalars = list[int](), []
    starts, size = layout.lay_out(types)
    for t, start in zip(types, starts, strict=True):
        for part, offset in zip(part_types(t), part_offsets(t), strict=True):
            element, count = part if isinstance(part, ir.BufferType) else (part, 1)
            scalars += [element] * count
            offsets += range(start + offset, start + offset + count * element.size, element.size)
    arguments: Bindings = {}
    lifting = options.get("lifting")  # see `lifting.py`

    def bind(parameters: Iterator[ir.Value]) -> Bindings:
        for parameter, t in zip(definition.parameters, types, strict=True):
            arguments[parameter] = assemble(t, [next_part(part, parameters) for part in part_types(t)])
        return {path: lifting.item(path, value) for path, value in arguments.items()} if lifting else arguments

    session = Session(options, reads, hidden)
    with Outermost():
        try:
            function = lower_body(session, definition, scalars, bind, is_kernel=True).function
            limits.check_size(function)
            if lifting:
                lifting.shift_axes(function)
            if hidden is not None:
                offsets += hidden.pass_to(function, size)
                session.parameters, session.instances = None, {}  # Declared gradients, lowered later, have none.
        except RecursionError:
            raise limits.too_deep(definition.name) from None
    function.name = name or definition.name
    positions = {value: position for position, value in enumerate(function.body.params)}
    arrays = [array for path, value in arguments.items() for array in _arrays_in(path, value, positions)]
    return ir.Kernel(function, tuple(offsets), tuple(arrays), tuple(session.remarks))


def _check_signature(definition: Definition, types: Sequence[Any]) -> None:
    problems: list[Exception] = [
        WarpCodegenError(f"the parameter '{name}' of a kernel cannot be a reference; pass an array")
        for name, t in zip(definition.parameters, types, strict=True)
        if isinstance(t, RefType)
    ]
    if definition.annotations.get("return") not in (None, type(None)):
        problems.append(WarpCodegenTypeError("a kernel cannot return a value, so it cannot be annotated to"))
    for problem in problems:
        mark(problem, definition.source.tree)
        locate(problem, definition)
        raise problem
    assert not any(map(is_generic, types))


def next_part(part: Any, scalars: Iterator[ir.Value]) -> ir.Value:
    """A value of this type from the next scalar, or a buffer from as many as it holds."""
    if not isinstance(part, ir.BufferType):
        return next(scalars)
    b = builder()
    buffer = b.zero(part)
    for position in range(part.length):
        buffer = b.buffer_insert(buffer, b.const(ir.I32, position), next(scalars))
    return buffer


def _arrays_in(name: str, value: Term, positions: Mapping[ir.Value, int]) -> Iterator[ir.ArrayParameter]:
    if isinstance(value, ArrayTerm | IndexedArrayTerm):
        n = value.ndim
        data, grad, *axes = (positions[part] for part in value.parts[: 2 + 2 * n])
        yield ir.ArrayParameter(name, layout.size_of(value.dtype), data, grad, tuple(axes[:n]), tuple(axes[n:]))
    elif isinstance(value, StructTerm) and layout.holds_arrays(value.type):
        for field, member in value.fields.items():
            yield from _arrays_in(f"{name}.{field}", member, positions)
