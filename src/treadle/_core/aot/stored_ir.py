"""A kernel's IR as plain data: the part of an ahead-of-time module that every later Treadle can compile.

Values, locations and functions are in tables, and a number elsewhere is a row of one. The first function is the
kernel's. Declared derivatives stay behind: they are Python code, and gradients come from the source.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from treadle._core import ir
from treadle._core.aot.plain import from_plain, to_plain
from treadle._core.ir.inlined_calls import marked
from treadle._core.ir.native import Native
from treadle._core.ir.runs import SharedRun

RECORDS = {
    "Access": ir.Access,
    "ArrayParameter": ir.ArrayParameter,
    "BufferType": ir.BufferType,
    "Check": ir.Check,
    "Location": ir.Location,
    "Native": Native,
    "Parallel": ir.Parallel,
    "SharedRun": SharedRun,
}


def store_kernel(kernel: ir.Kernel) -> dict[str, Any]:
    """`kernel` is in normal form, so no region exits."""
    values: dict[ir.Value, int] = {}
    locations: dict[ir.Location | None, int] = {}
    functions = [kernel.function]

    def rows(used: Iterable[ir.Value]) -> list[int]:
        return [values.setdefault(value, len(values)) for value in used]

    def store_node(node: ir.Node) -> dict[str, Any]:
        if node.op == "call" and node.attr not in functions:
            functions.append(node.attr)
        return {
            "op": node.op,
            "args": rows(node.args),
            "results": rows(node.results),
            "attr": functions.index(node.attr) if node.op == "call" else to_plain(node.attr, RECORDS),
            "regions": [store_region(region) for region in node.regions],
            "location": locations.setdefault(marked(node.location, ()), len(locations)),
        }

    def store_region(region: ir.Region) -> dict[str, Any]:
        assert region.target is None
        params, nodes = rows(region.params), [store_node(node) for node in region.nodes]
        return {"params": params, "nodes": nodes, "yields": rows(region.yields)}

    return {
        "functions": [  # The tables grow as this goes.
            {"name": each.name, "inline": each.inline, "rare": each.rare, "body": store_region(each.body)}
            for each in functions
        ],
        "values": [to_plain((value.type, value.const, value.undefined), RECORDS) for value in values],
        "locations": to_plain(tuple(locations), RECORDS),
        "offsets": to_plain(kernel.offsets, RECORDS),
        "arrays": to_plain(kernel.arrays, RECORDS),
        "remarks": to_plain(kernel.remarks, RECORDS),
    }


def restore_kernel(data: dict[str, Any]) -> ir.Kernel:
    """Raises KeyError for a primitive, type or record that this Treadle does not know."""
    values = [ir.Value(type, None, const, undefined) for type, const, undefined in from_plain(data["values"], RECORDS)]
    locations = from_plain(data["locations"], RECORDS)
    functions = [ir.Function(each["name"], ir.Region(), each["inline"], each["rare"]) for each in data["functions"]]

    def restore_node(stored: dict[str, Any]) -> ir.Node:
        op = ir.PRIMITIVES[stored["op"]].name
        attr = functions[stored["attr"]] if op == "call" else from_plain(stored["attr"], RECORDS)
        regions = [restore_region(region) for region in stored["regions"]]
        node = ir.Node(op, [values[row] for row in stored["args"]], (), attr, regions, locations[stored["location"]])
        node.results = [values[row] for row in stored["results"]]
        for result in node.results:
            result.node = node
        return node

    def restore_region(stored: dict[str, Any]) -> ir.Region:
        region = ir.Region()
        region.params = [values[row] for row in stored["params"]]
        region.nodes = [restore_node(node) for node in stored["nodes"]]
        region.yields = [values[row] for row in stored["yields"]]
        return region

    for function, stored in zip(functions, data["functions"], strict=True):
        function.body = restore_region(stored["body"])
    return ir.Kernel(functions[0], *(from_plain(data[name], RECORDS) for name in ("offsets", "arrays", "remarks")))
