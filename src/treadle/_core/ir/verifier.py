"""Checks that IR is well formed, at any stage. In the tests, the runner of passes calls it after each one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from treadle._core.ir.blocks import COOPERATIVE
from treadle._core.ir.nodes import AccessOperands, Function, Node, Region, Value
from treadle._core.ir.primitives import ACCESSES, OPERATIONS
from treadle._core.ir.printer import format_function
from treadle._core.ir.scalars import BOOL, I32, I64, PTR, U32


class MalformedIR(Exception):
    """A bug in the compiler, never in the user's program."""


def verify(function: Function, gone: Collection[str] = ()) -> None:
    """`gone` has the operations that earlier passes have removed. It may also hold "exit"."""
    try:
        _Verifier(gone).function(function)
    except MalformedIR as error:
        raise MalformedIR(f"{error}\n{format_function(function)}") from None


def _types(values: Sequence[Value]) -> list[Any]:
    return [value.type for value in values]


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise MalformedIR(problem)


class _Verifier:
    def __init__(self, gone: Collection[str]) -> None:
        self.gone = gone
        self.within: list[str] = []  # the back end's own operations around the current node
        self.visible: set[Value] = set()
        self.enclosing: dict[Region, Node] = {}
        self.verified: set[Function] = set()

    def function(self, function: Function) -> None:
        if function not in self.verified:
            self.verified.add(function)
            callee = _Verifier(self.gone)
            callee.verified = self.verified
            callee.region(function.body, _types(function.body.yields))

    def use(self, values: Sequence[Value], user: str) -> None:
        for value in values:
            if value not in self.visible and value.const is None:
                raise MalformedIR(f"{user} uses a value out of scope")

    def region(self, region: Region, expected: list[Any]) -> None:
        self.visible.update(region.params)
        for node in region.nodes:
            self.use(node.args, node.op)
            self.node(node, region)
            self.visible.update(node.results)
        self.use(region.yields, "a yield")
        if region.target is not None:
            _require("exit" not in self.gone, "an exit is left")
            _require(region.target in self.enclosing, "an exit's target does not enclose it")
            expected = _types(self.enclosing[region.target].results)
        if _types(region.yields) != expected:
            raise MalformedIR(f"a region yields {_types(region.yields)}, not {expected}")
        self.visible.difference_update(region.params, *(node.results for node in region.nodes))

    def node(self, node: Node, parent: Region) -> None:
        op, args, results = node.op, _types(node.args), _types(node.results)
        primitive = OPERATIONS.get(op)
        if primitive is None or op in self.gone or primitive.within not in (None, *self.within):
            raise MalformedIR(f"{op} does not belong here")
        _require(primitive.arity in (None, len(args)), f"{op} has the wrong number of arguments")
        fine = True
        if primitive.accepts:
            fine &= len(set(args)) == 1 and primitive.takes(args[0]) and results == [primitive.result or args[0]]
        elif primitive.rule:
            fine &= primitive.rule(args, results, node.attr)
            outer, self.enclosing, self.within = self.enclosing, {}, [*self.within, op]
            for body in node.regions:
                self.region(body, [])
            self.enclosing, self.within = outer, self.within[:-1]
        elif op in ACCESSES:
            access, operands = node.attr, AccessOperands.of(node)
            fine &= args[:3] == [PTR, PTR, I32] and set(_types(operands.indices)) <= {I32, I64}
            fine &= _types(operands.array.shape + operands.array.strides) == [I32] * access.ndim + [I64] * access.ndim
            count = 0 if op == "load" else access.count * (2 if access.operation == "cas" else 1)
            fine &= _types(operands.values) == [access.type] * count
            fine &= results == [access.type] * access.count * (op != "store") or (op == "atomic" and not results)
        elif op == "select":
            fine &= args == [BOOL, *results, *results]
        elif op == "bitcast":
            fine &= args[0].bits == results[0].bits
        elif op == "shuffle":
            fine &= args == [*results, I32]
        elif op == "ballot":
            fine &= args == [BOOL] and results == [U32]
        elif op == "ptr_add":
            fine &= args == [PTR, I64]
        elif op in ("buffer_extract", "buffer_insert"):
            fine &= args[1] is I32 and args[2:] in ([], [args[0].element])
        elif op == "check":
            fine &= args[0] is BOOL and len(args) <= 9 and not any(type.is_float for type in args)
        elif op == "call":
            fine &= args == _types(node.attr.body.params)
            self.function(node.attr)
        elif op == "break_if":
            loop = self.enclosing.get(parent)
            fine &= loop is not None and loop.op == "loop" and args == [BOOL, *_types(loop.results)]
        elif op == "if":
            fine &= args == [BOOL]
            for arm in node.regions:
                self.region(arm, results)
        elif op == "parallel":
            body = node.regions[0]
            fine &= set(args) == {I32} and args == _types(body.params) and len(node.attr.reductions) == len(results)
            _require(not any(inner.op in COOPERATIVE for inner in body.walk()), "a parallel loop cooperates inside")
            outer, self.enclosing = self.enclosing, {}
            self.region(body, results)
            self.enclosing = outer
        elif node.regions:
            body = node.regions[0]
            fine &= args == _types(body.params)
            self.enclosing[body] = node
            self.region(body, args if op == "loop" else results)
            del self.enclosing[body]
        if not fine:
            raise MalformedIR(f"{op} cannot take {args} and give {results}")
