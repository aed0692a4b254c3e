"""IR as text, for people and for cache keys: two functions with the same text behave the same."""

from __future__ import annotations

from collections.abc import Sequence

from treadle._core.ir.inlined_calls import Calls, calls_of
from treadle._core.ir.nodes import Access, AccessOperands, Function, Location, Node, Region, Value
from treadle._core.ir.primitives import ACCESSES


def format_function(function: Function) -> str:
    """The function, followed by those that it calls."""
    printer = _Printer()
    printer.name_of(function)
    for pending in printer.functions:  # grows as calls are met
        printer.function(pending)
    return "\n".join(printer.lines)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.functions: list[Function] = []
        self.function_names: dict[Function, str] = {}
        self.numbers: dict[Value | Region, int] = {}
        self.location: Location | None = None
        self.calls: Calls = ()

    def name_of(self, function: Function) -> str:
        if function not in self.function_names:
            self.function_names[function] = function.name + (f".{len(self.functions)}" if self.functions else "")
            self.functions.append(function)
        return self.function_names[function]

    def number(self, item: Value | Region) -> int:
        return self.numbers.setdefault(item, len(self.numbers))

    def use(self, values: Sequence[Value]) -> str:
        return ", ".join(
            f"%{self.number(v)}" if v.const is None else f"{v.type}({'undefined' if v.undefined else v.const})"
            for v in values
        )

    def define(self, values: Sequence[Value]) -> str:
        return ", ".join(f"%{self.number(value)}: {value.type}" for value in values)

    def function(self, function: Function) -> None:
        notes = " noinline" * (function.inline is False) + " rare" * function.rare
        self.lines.append(f"function {self.name_of(function)}({self.define(function.body.params)}){notes}:")
        self.region(function.body, "  ")
        self.lines.append("")

    def region(self, region: Region, indent: str) -> None:
        for node in region.nodes:
            if calls_of(node.location) != self.calls:
                self.calls = calls_of(node.location)
                names = (call.name + " noinline" * (call.inline is False) for call in self.calls)
                self.lines.append(f"{indent}# in {', '.join(names) or 'the function itself'}")
            if node.location not in (None, self.location):
                self.location = node.location
                self.lines.append("{}# {}:{}: {}".format(indent, *node.location[:2], node.location.text.strip()))
            results = self.define(node.results) + " = " if node.results else ""
            self.lines.append(indent + results + self.operation(node))
            for position, inner in enumerate(node.regions):
                if position:
                    self.lines.append(indent + "else:")
                self.region(inner, indent + "  ")
        verb = "yield" if region.target is None else f"exit ^{self.number(region.target)}"
        self.lines.append(f"{indent}{verb} {self.use(region.yields)}".rstrip())

    def operation(self, node: Node) -> str:
        if node.op in ACCESSES:
            access, operands = node.attr, AccessOperands.of(node)
            array, kind = operands.array, f"{type(access).__name__.lower()} " * (type(access) is not Access)
            return (
                f"{node.op} {kind}{access.operation}{' ' * bool(access.operation)}{'unchecked ' * (not access.checked)}"
                f"{access.name}[{self.use(operands.indices)}] ({self.use(operands.values)}) "
                f"at({self.use((array.data, array.grad, operands.offset))}) "
                f"shape({self.use(array.shape)}) strides({self.use(array.strides)})"
            )
        if node.op == "if":
            return f"if {self.use(node.args)}:"
        if node.op == "parallel":
            notes = " owned" * node.attr.owned + "".join(f" {reduction}" for reduction in node.attr.reductions)
            notes += f" product[{node.attr.product}]" * bool(node.attr.product)
            return f"parallel{notes} ({self.define(node.regions[0].params)}) below ({self.use(node.args)}):"
        if node.regions:
            body, attr = node.regions[0], "" if node.attr is None else f"[{node.attr}]"
            return f"{node.op}{attr} ^{self.number(body)} ({self.define(body.params)}) from ({self.use(node.args)}):"
        attr = "" if node.attr is None else f"[{self.name_of(node.attr) if node.op == 'call' else repr(node.attr)}]"
        return f"{node.op}{attr} {self.use(node.args)}".rstrip()
