"""Promotion of tiles to local values: a kernel whose blocks have a single lane becomes an ordinary kernel.

    t = shared(2)                     t0, t1 = a[i, 0], a[i, 1]
    parallel k: t[k] = a[i, k]   ->   b[i] = t0 * t1
    b[i] = t[0] * t[1]

Its vectors then run across blocks, which suits tiles that are too small to fill one, and code that works on single
elements.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle._core.ir import (
    BOOL,
    I32,
    I64,
    PTR,
    AccessOperands,
    BufferType,
    Function,
    Node,
    Region,
    ScalarType,
    Value,
)
from treadle._core.ir.blocks import launch_extent, reduction_identity, shared_root, tile_of
from treadle._core.ir.faults import bounds_check
from treadle._core.ir.nodes import nodes_within
from treadle._core.ir.primitives import WRITING_ACCESSES
from treadle._core.passes import simplify
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.rewriter import Rewriter

MOST_BYTES = 16 << 10  # of one block's tiles; those of a whole vector of blocks have to stay in the cache
_MOST_SEPARATE_SCALARS = 4
_MOST_AXES = 4


class _Storage(NamedTuple):
    type: ScalarType
    length: int

    @property
    def is_buffer(self) -> bool:
        return self.length > _MOST_SEPARATE_SCALARS


def dissolve_blocks(function: Function) -> Function | None:
    """Takes what `with_one_lane` gives. None if its tiles do not lend themselves to this."""
    if escaped_roots(function) or any(node.op in ("barrier", "place") for node in function.body.walk()):
        return None
    types: dict[Node, list[ScalarType]] = defaultdict(list)
    for node in function.body.walk():
        if root := tile_of(node):
            types[root].append(node.attr.type)
    storages = {}
    for root, used in types.items():
        if len({type.size for type in used}) > 1 or (len(set(used)) > 1 and {BOOL, PTR} & set(used)):
            return None
        type = max(used, key=lambda type: type.is_float)
        storages[root] = _Storage(type, root.attr // type.size)
    if sum(root.attr for root in storages) > MOST_BYTES:
        return None
    return simplify(_Dissolver(function, storages).run())


class _Dissolver(Rewriter):
    """A pointer into a tile becomes its offset in bytes."""

    def __init__(self, function: Function, storages: dict[Node, _Storage]) -> None:
        super().__init__(function)
        self.storages = storages
        self.contents: dict[Node, list[Value]] = {}  # one buffer, or each scalar
        self.carried: list[Node] = []  # by the innermost loop

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b, op = self.b, node.op
        if op == "shared":
            if storage := self.storages.get(node):
                blank = b.undefined(BufferType(*storage)) if storage.is_buffer else b.zero(storage.type)
                self.contents[node] = [blank] * (1 if storage.is_buffer else storage.length)
            return [b.const(I32, 0)]
        if op == "ptr_add" and shared_root(node.args[0]):
            return [b.op("add", args[0], b.cast(args[1], I32))]
        if root := tile_of(node):
            return self.access(node, root, AccessOperands.of(Node(op, args, (), node.attr)))
        if op == "block":
            return [self.thread_number()]
        if op == "break_if":
            return b.append(op, args + self.packed(self.carried), ())
        if op in ("if", "loop", "parallel"):
            return getattr(self, "on_" + op)(node, args)
        return super().rewrite(node, args)

    def thread_number(self) -> Value:
        b, number = self.b, self.b.const(I64, 0)
        for axis in range(_MOST_AXES):
            number = b.op("add", b.op("mul", number, b.cast(launch_extent(b, axis), I64)), b.cast(b.tid(axis), I64))
        return number

    # Elements

    def read(self, root: Node, position: Value) -> Value:
        b, contents = self.b, self.contents[root]
        if self.storages[root].is_buffer:
            return b.buffer_extract(contents[0], position)
        found = contents[0]
        for k, scalar in enumerate(contents[1:], 1):
            found = b.select(b.op("eq", position, k), scalar, found)
        return found

    def write(self, root: Node, position: Value, value: Value) -> None:
        b, contents = self.b, self.contents[root]
        if self.storages[root].is_buffer:
            self.contents[root] = [b.buffer_insert(contents[0], position, value)]
        else:
            self.contents[root] = [b.select(b.op("eq", position, k), value, old) for k, old in enumerate(contents)]

    def locate(self, node: Node, operands: AccessOperands) -> tuple[Value, Value]:
        """The position of the first scalar, and whether the indices are good. For bad ones it is still in range."""
        b, size, valid = self.b, node.attr.type.size, self.b.const(BOOL, True)
        position = b.op("shr", b.op("add", operands.array.data, operands.offset), size.bit_length() - 1)
        for index, extent, stride in zip(operands.indices, operands.array.shape, operands.array.strides, strict=True):
            if node.attr.checked:
                limit = b.cast(extent, index.type)
                index = b.select(b.op("lt", index, 0), b.op("add", index, limit), index)
                valid = b.op("and", valid, b.op("and", b.op("le", 0, index), b.op("lt", index, limit)))
            position = b.op("add", position, b.op("mul", b.cast(index, I32), b.op("div", b.cast(stride, I32), size)))
        b.check(valid, *bounds_check(node.attr), *operands.indices, *operands.array.shape)
        return b.select(valid, position, b.const(I32, 0)), valid

    def access(self, node: Node, root: Node, operands: AccessOperands) -> list[Value]:
        b, access, stored = self.b, node.attr, self.storages[root].type
        first, valid = self.locate(node, operands)
        olds = []
        for k in range(access.count):
            position, given = b.op("add", first, k), operands.values[k :: access.count]
            old = b.bitcast(self.read(root, position), access.type)
            olds.append(b.select(valid, old, b.zero(access.type)))
            if node.op != "load":
                new = given[0] if access.operation in ("", "exch") else b.op(access.operation, old, *given)
                self.write(root, position, b.bitcast(b.select(valid, new, old), stored))
        return [] if node.op == "store" else olds

    # Control flow, through which the contents of tiles now pass as values

    def written_in(self, node: Node) -> list[Node]:
        roots = (shared_root(inner.args[0]) for inner in nodes_within([node]) if inner.op in WRITING_ACCESSES)
        own = set(nodes_within([node]))
        return [root for root in dict.fromkeys(roots) if root is not None and root not in own]

    def packed(self, roots: Sequence[Node]) -> list[Value]:
        return [value for root in roots for value in self.contents[root]]

    def unpacked(self, roots: Sequence[Node], values: Sequence[Value]) -> list[Value]:
        """Take the contents from the end of `values`, and give the rest."""
        rest = list(values)
        for root in reversed(roots):
            count = len(self.contents[root])
            self.contents[root], rest = rest[-count:], rest[:-count]
        return rest

    def on_if(self, node: Node, args: list[Value]) -> list[Value]:
        roots, before = self.written_in(node), dict(self.contents)

        def arm(region: Region) -> Callable[[], list[Value]]:
            def build() -> list[Value]:
                self.contents = dict(before)
                return self.splice(region) + self.packed(roots)

            return build

        return self.unpacked(roots, self.b.branch(args[0], *map(arm, node.regions)))

    def on_loop(self, node: Node, args: list[Value]) -> list[Value]:
        b, old, outer, roots = self.b, node.regions[0], self.carried, self.written_in(node)
        initial = args + self.packed(roots)
        with b.inside(Region([value.type for value in initial])) as body:
            self.bind(old.params, self.unpacked(roots, body.params))
            self.carried = roots
            body.yields = self.splice(old) + self.packed(roots)
        self.carried = outer
        types = [value.type for value in (*node.results, *initial[len(args) :])]
        return self.unpacked(roots, b.loop(initial, body, types))

    def on_parallel(self, node: Node, counts: list[Value]) -> list[Value]:
        b, body, roots, kinds = self.b, node.regions[0], self.written_in(node), node.attr.reductions

        def nest(index: list[Value], totals: list[Value]) -> list[Value]:
            if len(index) == len(counts):
                self.bind(body.params, index)
                return [b.op(*each) for each in zip(kinds, totals, self.splice(body), strict=True)]
            if counts[len(index)].const == 1:
                return nest([*index, b.const(I32, 0)], totals)

            def step(i: Value, state: list[Value]) -> list[Value]:
                return nest([*index, i], self.unpacked(roots, state)) + self.packed(roots)

            return self.unpacked(roots, b.repeat(counts[len(index)], totals + self.packed(roots), step))

        pairs = zip(kinds, node.results, strict=True)
        return nest([], [b.const(result.type, reduction_identity(kind, result.type)) for kind, result in pairs])
