"""Runs IR slowly and plainly, on real memory. It is the reference for every pass and back end."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from treadle.ir.faults import bounds_check, fault_error
from treadle.ir.nodes import AccessOperands, Check, Function, Kernel, Location, Node, Region, Value
from treadle.ir.primitives import ACCESSES, PRIMITIVES
from treadle.ir.scalars import Number, ScalarType


def run_function(function: Function, args: Sequence[Any]) -> list[Any]:
    """Scalars are Python numbers, pointers are addresses, and buffers are tuples. The first fault is raised."""
    return _Thread(function.name, ()).call(function, args)


def run_kernel(kernel: Kernel, dim: Sequence[int], arguments: bytes) -> None:
    """Run every thread in order on the packed `arguments`. The first fault is raised."""
    params = kernel.function.body.params
    args = [p.type.decode(arguments[at : at + p.type.size]) for p, at in zip(params, kernel.offsets, strict=True)]
    for index in itertools.product(*map(range, dim)):
        _Thread(kernel.function.name, index).call(kernel.function, args)


class _Thread:
    def __init__(self, name: str, index: Sequence[int]) -> None:
        self.name = name
        self.index = index
        self.values: dict[Value, Any] = {}
        self.location: Location | None = None

    def call(self, function: Function, args: Sequence[Any]) -> list[Any]:
        return self.region(function.body, args)[1]

    def read(self, values: Sequence[Value]) -> list[Any]:
        return [self.values[value] if value.const is None else value.const for value in values]

    def region(self, region: Region, args: Sequence[Any]) -> tuple[Region | None, list[Any]]:
        """Gives the body that is being left, if any, and the values that go with it."""
        self.values.update(zip(region.params, args, strict=True))
        for node in region.nodes:
            self.location = node.location or self.location
            operands = self.read(node.args)
            if node.op == "break_if":
                if operands[0]:
                    return region, operands[1:]
                continue
            if node.regions:
                target, results = self.control(node, operands)
                if target is not None:
                    return target, results
            else:
                results = self.evaluate(node, operands)
            self.values.update(zip(node.results, results, strict=True))
        return region.target, self.read(region.yields)

    def control(self, node: Node, operands: list[Any]) -> tuple[Region | None, list[Any]]:
        if node.op == "if":
            return self.region(node.regions[0 if operands[0] else 1], ())
        target, values = self.region(node.regions[0], operands)
        while node.op == "loop" and target is None:
            target, values = self.region(node.regions[0], values)
        return (None if target is node.regions[0] else target), values

    def evaluate(self, node: Node, operands: list[Any]) -> list[Any]:
        op = node.op
        if op in ACCESSES:
            return self.access(node)
        if op == "call":
            return self.call(node.attr, operands)
        if op == "print":
            sys.stdout.write(node.attr % tuple(operands))
            return []
        if op == "check":
            if not operands[0]:
                raise self.fault(node.attr, operands[1:])
            return []
        return [self.pure(node, operands)]

    def pure(self, node: Node, operands: list[Any]) -> Any:
        type = node.results[0].type
        if evaluate := PRIMITIVES[node.op].evaluate:
            return type.convert(evaluate(node.args[0].type, *operands))
        operation: tuple[Any, ...] = (node.op, *operands)
        match operation:
            case "select", condition, yes, no:
                return yes if condition else no
            case "cast" | "extent", number:
                return type.convert(number)
            case "bitcast", number:
                return type.decode(node.args[0].type.encode(number))
            case "lookup", index:
                return type.convert(node.attr[min(max(index, 0), len(node.attr) - 1)])
            case "ptr_add", pointer, offset:
                return type.convert(pointer + offset)
            case "guard", valid, extent:
                return extent if valid else 0
            case ("tid",):
                return self.index[node.attr] if node.attr < len(self.index) else 0
            case "buffer_new", fill:
                return (fill,) * type.length
            case "buffer_extract", buffer, index:
                return buffer[index]
            case "buffer_insert", buffer, index, number:
                return (*buffer[:index], number, *buffer[index + 1 :])
        raise NotImplementedError(f"the interpreter has no rule for '{node.op}'")

    def access(self, node: Node) -> list[Any]:
        access, operands = node.attr, AccessOperands.of(node)
        indices, shape = self.read(operands.indices), self.read(operands.array.shape)
        if not all(-extent <= index < extent for index, extent in zip(indices, shape, strict=True)):
            raise self.fault(bounds_check(access), indices + shape)
        address = sum(self.read((operands.array.data, operands.offset)))
        address += sum(i % n * s for i, n, s in zip(indices, shape, self.read(operands.array.strides), strict=True))
        type, values = access.type, self.read(operands.values)
        addresses = range(address, address + access.count * type.size, type.size)
        old = [] if node.op == "store" else [type.decode(ctypes.string_at(at, type.size)) for at in addresses]
        if node.op == "atomic":
            values = [_updated(access.operation, type, x, values[k :: access.count]) for k, x in enumerate(old)]
        for at, number in zip(addresses, values, strict=False):
            ctypes.memmove(at, type.encode(number), type.size)
        return old

    def fault(self, check: Check, values: Sequence[int]) -> Exception:
        return fault_error(check, values, self.location, self.name, self.index)


def _updated(operation: str, type: ScalarType, old: Number, operands: list[Number]) -> Number:
    if operation == "exch":
        return operands[0]
    if operation == "cas":
        return operands[1] if type.encode(old) == type.encode(operands[0]) else old
    evaluate = PRIMITIVES[operation].evaluate
    assert evaluate is not None
    return type.convert(evaluate(type, old, operands[0]))
