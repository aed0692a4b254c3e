"""Makes IR, folding constants and numbering values as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from treadle._core.ir.folding import IDENTITIES, made_by, unguarded
from treadle._core.ir.nodes import (
    Access,
    AccessOperands,
    ArrayView,
    Check,
    Function,
    Location,
    Node,
    Parallel,
    Region,
    Value,
)
from treadle._core.ir.primitives import OPERATIONS, PRIMITIVES
from treadle._core.ir.scalars import BOOL, I32, I64, PTR, U32, U64, BufferType, Number, ScalarType

_MIRRORED = {"gt": "lt", "ge": "le"}


class Builder:
    """Builds one function's `body`. New nodes go to the end of the current region, at `location`."""

    def __init__(self, parameter_types: Sequence[Any] = ()) -> None:
        self.body = self.region = Region(parameter_types)
        self.body.open = True
        self.location: Location | None = None
        self._constants: dict[Any, Value] = {}
        self._numbered: dict[Any, tuple[Value, Region]] = {}

    def finish(self, name: str, results: Sequence[Value] = (), **attributes: Any) -> Function:
        self.body.yields = list(results)
        return Function(name, self.body, **attributes)

    def append(
        self, op: str, args: Sequence[Value], types: Sequence[Any], attr: Any = None, regions: Sequence[Region] = ()
    ) -> list[Value]:
        """Add a node as it is, and return its results."""
        node = Node(op, args, types, attr, regions, self.location)
        self.region.nodes.append(node)
        return node.results

    def _pure(self, op: str, args: Sequence[Value], type: Any, attr: Any = None) -> Value:
        key = (op, type, attr, *args)
        known = self._numbered.get(key)
        if known is None and PRIMITIVES[op].commutative:
            known = self._numbered.get((op, type, attr, args[1], args[0]))
        if known is not None and known[1].open:
            return known[0]
        node = Node(op, args, (type,), attr, (), self.location)
        self.region.nodes.append(node)
        self._numbered[key] = (node.results[0], self.region)
        return node.results[0]

    def forget(self, nodes: Sequence[Node]) -> None:
        """Stop reusing the values of nodes that are being taken out of an open region."""
        for node in nodes:
            if len(node.results) == 1 and node.primitive.effect == "pure":
                self._numbered.pop((node.op, node.results[0].type, node.attr, *node.args), None)

    # Scalars

    def const(self, type: ScalarType, number: Number) -> Value:
        number = type.convert(number)
        key = (type, number.hex() if type.is_float else number)
        value = self._constants.get(key)
        if value is None:
            value = self._constants[key] = Value(type, const=number)
        return value

    def zero(self, type: Any) -> Value:
        if isinstance(type, BufferType):
            return self.buffer_new(self.const(type.element, 0), type.length)
        return self.const(type, 0)

    def undefined(self, type: Any) -> Value:
        """A placeholder to yield on a path where nothing will read it."""
        if known := self._constants.get((type,)):
            return known
        zero = 0 if isinstance(type, BufferType) else type.convert(0)
        return self._constants.setdefault((type,), Value(type, const=zero, undefined=True))

    def op(self, name: str, *operands: Value | Number) -> Value:
        """An elementwise primitive, or "gt" or "ge". Python numbers take the type of the other operands."""
        if name in _MIRRORED:
            name, operands = _MIRRORED[name], operands[::-1]
        for operand in operands:
            if operand.__class__ is Value:
                type = operand.type
                break
        return self._elementwise(name, [x if x.__class__ is Value else self.const(type, x) for x in operands])

    def _elementwise(self, name: str, args: Sequence[Value]) -> Value:
        primitive, type = PRIMITIVES[name], args[0].type
        result_type = primitive.result or type
        if args[0].const is not None:
            if all(arg.const is not None for arg in args):
                assert primitive.evaluate is not None
                return self.const(result_type, primitive.evaluate(type, *(arg.const for arg in args)))
            if primitive.commutative:
                args = args[::-1]
        identity = IDENTITIES.get(name)
        return (identity and identity(self, *args)) or self._pure(name, args, result_type)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        if condition.const is not None:
            return yes if condition.const else no
        if yes is no or no.undefined:
            return yes
        if yes.undefined:
            return no
        if isinstance(yes.type, BufferType):
            return self.branch(condition, lambda: [yes], lambda: [no])[0]
        if negated := made_by(condition, "not"):
            return self.select(negated[0], no, yes)
        if yes.type is BOOL and no.const is not None:
            return self.op("or", self.op("not", condition), yes) if no.const else self.op("and", condition, yes)
        if yes.type is BOOL and yes.const is not None:
            return self.op("or", condition, no) if yes.const else self.op("and", self.op("not", condition), no)
        return self._pure("select", (condition, yes, no), yes.type)

    def cast(self, value: Value, type: ScalarType) -> Value:
        if value.type is type:
            return value
        if value.const is not None:
            return self.const(type, value.const)
        if type is BOOL:
            return self.op("ne", value, 0)
        return self._pure("cast", (value,), type)

    def bitcast(self, value: Value, type: ScalarType) -> Value:
        """The same bits as another type of the same size."""
        if value.type is type:
            return value
        if value.const is not None:
            number = type.decode(value.type.encode(value.const))
            if number == number:  # a Python float may not keep a NaN's payload
                return self.const(type, number)
        if inner := made_by(value, "bitcast"):
            return self.bitcast(inner[0], type)
        return self._pure("bitcast", (value,), type)

    def lookup(self, type: ScalarType, table: tuple[Number, ...], index: Value) -> Value:
        if index.const is not None:
            return self.const(type, table[min(max(index.const, 0), len(table) - 1)])
        return self._pure("lookup", (index,), type, table)

    def tid(self, axis: int) -> Value:
        """The int32 thread index along an axis of the launch. Only a kernel's own body may ask for it."""
        return self._pure("tid", (), I32, axis)

    # Buffers

    def buffer_new(self, fill: Value, length: int) -> Value:
        return self.append("buffer_new", (fill,), (BufferType(fill.type, length),))[0]

    def buffer_extract(self, buffer: Value, index: Value) -> Value:
        if (inserted := made_by(buffer, "buffer_insert")) and inserted[1] is index:
            return inserted[2]
        if fill := made_by(buffer, "buffer_new"):
            return fill[0]
        return self._pure("buffer_extract", (buffer, index), buffer.type.element)

    def buffer_insert(self, buffer: Value, index: Value, value: Value) -> Value:
        return self.append("buffer_insert", (buffer, index, value), (buffer.type,))[0]

    # Arrays

    def ptr_add(self, pointer: Value, offset: Value) -> Value:
        return pointer if offset.const == 0 else self._pure("ptr_add", (pointer, offset), PTR)

    def guard(self, valid: Value, extent: Value) -> Value:
        if valid.const is not None:
            return extent if valid.const else self.const(I32, 0)
        return self._pure("guard", (valid, extent), I32)

    def extent(self, extent: Value) -> Value:
        """What `array.shape[axis]` gives the user for one of `ArrayView.shape`."""
        extent = unguarded(extent)
        return extent if extent.const is not None else self._pure("extent", (extent,), I32)

    def index_value(self, index: Value) -> Value:
        """Any integer as an int32 or int64 index, without cutting off bits that would make it a bad one."""
        return self.cast(index, I64 if index.type in (I64, U64, U32) else I32)

    def checked_index(self, index: Value, extent: Value, what: str) -> tuple[Value, Value]:
        """Wrap and check an index into `what`. Gives an int32 that is zero for a bad index, and whether it was good."""
        index = self.index_value(index)
        size, unsigned = self.cast(extent, index.type), U32 if index.type is I32 else U64
        wrapped = self.select(self.op("lt", index, 0), self.op("add", index, size), index)
        valid = self.op("lt", self.cast(wrapped, unsigned), self.cast(size, unsigned))
        what = what.replace("{", "{{").replace("}", "}}")
        self.check(valid, "index", f"index {{0}} is out of bounds for {what} with size {{1}}", index, extent)
        return self.select(valid, self.cast(wrapped, I32), self.const(I32, 0)), valid

    def subarray(self, array: ArrayView, axis: int, index: Value, name: str) -> ArrayView:
        """The view that fixes one axis. After a bad index it is empty, so that accesses through it are skipped."""
        position, valid = self.checked_index(index, array.shape[axis], f"axis {axis} of '{name}'")
        moved = self.shifted(array, self.op("mul", self.cast(position, I64), array.strides[axis]))
        shape = tuple(self.guard(valid, extent) for extent in array.shape[:axis] + array.shape[axis + 1 :])
        return moved._replace(shape=shape, strides=array.strides[:axis] + array.strides[axis + 1 :])

    def shifted(self, array: ArrayView, offset: Value) -> ArrayView:
        """The view that starts `offset` (int64) bytes further on. A missing gradient stays missing."""
        grad = self.select(self.op("eq", array.grad, 0), array.grad, self.ptr_add(array.grad, offset))
        return array._replace(data=self.ptr_add(array.data, offset), grad=grad)

    def reach(self, start: Value, size: int, shape: Sequence[Value], strides: Sequence[Value]) -> tuple[Value, Value]:
        """The range of an array's bytes, in int64, if its first element has `size` of them from `start` on."""
        end = self.op("add", start, size)
        for extent, stride in zip(shape, strides, strict=True):
            span = self.op("mul", self.op("add", self.cast(extent, I64), -1), stride)
            start, end = self.op("add", start, self.op("min", span, 0)), self.op("add", end, self.op("max", span, 0))
        return start, end

    def access(self, op: str, access: Access, operands: AccessOperands) -> list[Value]:
        operands = operands._replace(indices=tuple(map(self.index_value, operands.indices)))
        return self.append(op, operands.flatten(), () if op == "store" else (access.type,) * access.count, access)

    def load(
        self, array: ArrayView, indices: Sequence[Value], offset: Value, type: ScalarType, count: int, name: str
    ) -> list[Value]:
        """Read `count` adjacent scalars, `offset` (int32) bytes into the element at `indices`, one index per axis."""
        operands = AccessOperands(array, offset, tuple(indices), ())
        return self.access("load", Access(name, len(indices), type, count), operands)

    def store(
        self, array: ArrayView, indices: Sequence[Value], offset: Value, values: Sequence[Value], name: str
    ) -> None:
        operands = AccessOperands(array, offset, tuple(indices), tuple(values))
        self.access("store", Access(name, len(indices), values[0].type, len(values)), operands)

    def atomic(
        self,
        operation: str,
        array: ArrayView,
        indices: Sequence[Value],
        offset: Value,
        values: Sequence[Value],
        name: str,
    ) -> list[Value]:
        """Update adjacent scalars, each on its own, and give their old values. To subtract, add the negation."""
        count = len(values) // 2 if operation == "cas" else len(values)
        operands = AccessOperands(array, offset, tuple(indices), tuple(values))
        return self.access("atomic", Access(name, len(indices), values[0].type, count, operation), operands)

    # Reports

    def check(self, condition: Value, kind: str, message: str, *values: Value) -> None:
        if not condition.const:
            self.append("check", (condition, *values), (), Check(kind, message))

    def print(self, format: str, *values: Value) -> None:
        self.append("print", values, (), format)

    # Control flow

    @contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        """Build in a child of the current region. It may be entered again until the node that owns it is made."""
        outer, self.region, region.open = self.region, region, True
        try:
            yield region
        finally:
            self.region, region.open = outer, False

    def exit(self, target: Region, results: Sequence[Value]) -> None:
        """End the current region by leaving the loop or scope whose body is `target`. Its yields may change later."""
        self.region.target, self.region.yields = target, list(results)

    def if_(self, condition: Value, then: Region, otherwise: Region) -> list[Value]:
        falls_through = [arm for arm in (then, otherwise) if arm.target is None]
        types = [value.type for value in falls_through[0].yields] if falls_through else []
        return self.append("if", (condition,), types, None, (then, otherwise))

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]] = tuple
    ) -> list[Value]:
        """An `if` whose arms are built by two functions, which return their yields."""
        if condition.const is not None:
            return list(then() if condition.const else otherwise())
        arms = (Region(), Region())
        for arm, build in zip(arms, (then, otherwise), strict=True):
            with self.inside(arm):
                arm.yields = list(build())
        return self.if_(condition, *arms)

    def loop(self, initial: Sequence[Value], body: Region, result_types: Sequence[Any]) -> list[Value]:
        return self.append("loop", initial, result_types, None, (body,))

    def break_if(self, condition: Value, results: Sequence[Value]) -> None:
        """Only directly in a loop's body; elsewhere use `exit`."""
        self.append("break_if", (condition, *results), ())

    def repeat(
        self, count: Value, initial: Sequence[Value], step: Callable[[Value, list[Value]], Sequence[Value]]
    ) -> list[Value]:
        """`state = step(i, state)` for i in range(count); gives the final state."""
        types = [value.type for value in initial]
        with self.inside(Region([count.type, *types])) as body:
            index, *state = body.params
            self.break_if(self.op("ge", index, count), state)
            following = step(index, state)
            body.yields = [self.op("add", index, 1), *following]
        return self.loop([self.const(count.type, 0), *initial], body, types)

    def parallel(
        self,
        counts: Sequence[Value],
        step: Callable[..., Sequence[Value]],
        reductions: Sequence[str] = (),
        owned: bool = False,
    ) -> list[Value]:
        """`step(*index)` for every index below `counts`, shared out in the block; gives its results, reduced."""
        with self.inside(Region([I32] * len(counts))) as body:
            body.yields = list(step(*body.params))
        types = [value.type for value in body.yields]
        return self.append("parallel", counts, types, Parallel(tuple(reductions), owned), (body,))

    def scope(self, body: Region, result_types: Sequence[Any]) -> list[Value]:
        return self.append("scope", (), result_types, None, (body,))

    def call(self, function: Function, args: Sequence[Value]) -> list[Value]:
        return self.append("call", args, [value.type for value in function.body.yields], function)

    def rebuild(self, node: Node, args: Sequence[Value]) -> list[Value]:
        """A node without regions again, on other arguments, folded where it now can be."""
        op = node.op
        if OPERATIONS[op].accepts:
            return [self._elementwise(op, args)]
        if op in ("select", "ptr_add", "guard", "extent", "buffer_extract"):
            return [getattr(self, op)(*args)]
        if op in ("cast", "bitcast"):
            return [getattr(self, op)(args[0], node.results[0].type)]
        if op == "lookup":
            return [self.lookup(node.results[0].type, node.attr, args[0])]
        if op == "tid":
            return [self.tid(node.attr)]
        if op == "check" and args[0].const:
            return []
        return self.append(op, args, [result.type for result in node.results], node.attr)
