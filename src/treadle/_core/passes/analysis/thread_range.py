"""How many threads does a kernel need? Exports and operators ask, since their callers may give no `dim`.

    out[i] = factor[0] * x[i]           as many as `x` and `out` have elements
    tile_load(x, 64, offset=i * 64)     a block for every 64 elements of `x`
    out[i // 4, i % 4] = 1.0            unknown

An axis is known if each access that computes its address from that index lies where the index itself is held against
an array's extent. A thread beyond those extents can then do nothing but fail.

An export has no results to find shapes for, so more will do there. Where the rule above leaves an axis unknown, it is
enough that every write lies under one of these:

    x[2 * i + 1] = 0.0                  half as many as `x` has elements
    x[x.shape[0] - 1 - i] = 0.0         as many as it has
    if i < n: ...                       the argument `n`
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from treadle._core.ir import ACCESSES, PTR, AccessOperands, Function, Kernel, Node, Region, Value
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.folding import made_by
from treadle._core.passes.analysis.affine import Affine, affine
from treadle._core.passes.analysis.effects import SHARED, access_origins
from treadle._core.passes.simplify import simplify

_DIVISIONS = ("div", "floordiv", "rem", "shr", "and")
_PLACES = ("lane", "block", "place", "launch_dim", "active_lanes")
_EVERY_AXIS = frozenset(range(4))


class Extent(NamedTuple):
    """An axis of an array that has something for `ceil((extent - shift) / scale)` threads."""

    array: str
    axis: int
    scale: int
    shift: int
    is_limit: bool  # One more thread would be out of bounds.
    is_needed: bool  # Fewer threads would leave work undone.


class ThreadRange(NamedTuple):
    """`axes` has the extents behind each axis of the launch: none if it is unknown. It is itself empty for a kernel
    whose threads all do the same, so that one is enough."""

    axes: tuple[tuple[Extent, ...], ...]
    block_axes: frozenset[int]  # They choose tiles, so the lanes of a block have to agree on them.
    lanes_may_repeat: bool  # A whole block in the place of each thread gives the same result.
    needs_whole_blocks: bool  # It has tiles, and no thread index that could give a partial block a meaning.


class Bound(NamedTuple):
    """An int32 among the arguments: a number, or an extent of an array or of an indexed array."""

    name: str
    axis: int | None = None


def thread_range(kernel: Kernel, bounds: Mapping[int, Bound] | None = None) -> ThreadRange:
    """Of a kernel as the front end gives it. An export gives all the `bounds` that there are, by their offsets."""
    count = max((node.attr + 1 for node in kernel.function.body.walk() if node.op == "tid"), default=0)
    function = simplify(kernel.function)
    extents = {kernel.offsets[at]: Bound(x.name, axis) for x in kernel.arrays for axis, at in enumerate(x.shape)}
    extents |= {offset: bound for offset, bound in (bounds or {}).items() if bound.axis is not None}
    walk = _Walk(kernel, function, extents, is_lenient=False)
    _, loose = walk.region(function.body, is_certain=True, tile_size=0)
    written = {x for node, origins in walk.origins.items() if node.op != "load" for x in origins} - {SHARED}
    read = {x for node, origins in walk.origins.items() if node.op != "store" for x in origins}
    operations = {node.op for node in reachable_nodes(function)}
    # Without atomics, further threads that read what they write could only race.
    would_race = bounds is not None and "atomic" not in operations
    is_single = not count and (written.isdisjoint(read) or would_race) and operations.isdisjoint((*_PLACES, "native"))
    outputs = {array.name for array in kernel.arrays if array in written}
    axes = [() if axis in loose else _merged(walk.uses[axis], outputs, walk.roomy) for axis in range(count or 1)]
    if bounds is not None and count and not all(axes):
        second = _Walk(kernel, function, bounds, is_lenient=True)
        _, loose = second.region(function.body, is_certain=True, tile_size=0)
        axes = [known or (() if k in loose else _merged(second.uses[k], (), ())) for k, known in enumerate(axes)]
    needs_whole_blocks = not count and "parallel" in operations
    return ThreadRange(
        () if is_single else tuple(axes), frozenset(walk.block_axes), walk.lanes_may_repeat, needs_whole_blocks
    )


class _Use(NamedTuple):
    offset: int  # of the bound
    bound: Bound
    scale: int
    shift: int
    is_limit: bool


def _merged(uses: Iterable[_Use], outputs: Collection[str], roomy: Collection[int]) -> tuple[Extent, ...]:
    """In the order of the parameters. If the first is a limit and there are outputs, later inputs may be longer, and
    so may the `roomy` axes of outputs."""
    by_axis = defaultdict(list)
    for use in sorted(uses):
        by_axis[use.bound.name, use.bound.axis or 0].append(use)
    extents, filled = [], []
    for (name, axis), group in by_axis.items():
        shifts = [use.shift for use in group if use.is_limit]
        extents.append(Extent(name, axis, min(use.scale for use in group), max(shifts, default=0), bool(shifts), True))
        filled.append(name in outputs and not all(use.offset in roomy for use in group))
    if any(extent.array in outputs for extent in extents) and extents[0].is_limit:
        extents[1:] = [x._replace(is_needed=is_filled) for x, is_filled in zip(extents[1:], filled[1:], strict=True)]
    return tuple(extents)


class _Flow(NamedTuple):
    """The thread indices that a value follows from."""

    computed: frozenset[int] = frozenset()  # by arithmetic alone
    reached: frozenset[int] = frozenset()  # through loads too
    divided: frozenset[int] = frozenset()  # by a step that may give all lanes of a block the same


class _Walk:
    def __init__(self, kernel: Kernel, function: Function, bounds: Mapping[int, Bound], is_lenient: bool) -> None:
        self._is_lenient = is_lenient
        self.origins = access_origins(function, kernel.arrays)
        self.uses: dict[int, list[_Use]] = defaultdict(list)  # by the axis of the launch
        # The offsets of extents that need not count threads: that of `y[i + n] = 0`, or the second of `y[i, i] = 0`.
        self.roomy: set[int] = set()
        self.block_axes: set[int] = set()
        self.lanes_may_repeat = True
        params = zip(function.body.params, kernel.offsets, strict=True)
        self._bounds = {param: (offset, bounds[offset]) for param, offset in params if offset in bounds}
        self._arguments: dict[Value, Value] = {}  # of the calls that the walk is in, by parameter
        self._tile_indices: set[Value] = set()
        self._flows: dict[Value, _Flow] = {}

    def region(self, region: Region, is_certain: bool, tile_size: float) -> tuple[set[int], set[int]]:
        """The axes that every run of the region bounds, and those with an access that nothing in it bounds."""
        bounded, loose = set[int](), set[int]()
        for node in region.nodes:
            node_bounded, node_loose = self._node(node, is_certain, tile_size)
            bounded |= node_bounded
            loose |= node_loose
        return bounded, loose - bounded

    def _node(self, node: Node, is_certain: bool, tile_size: float) -> tuple[set[int], set[int]]:
        if node.op == "if":
            guarded = [set(self._guards(node.args[0], holds)) for holds in (True, False)]
            arms = [self.region(arm, False, tile_size) for arm in node.regions]
            self._follow(node.results, *(arm.yields for arm in node.regions))
            return arms[0][0] & arms[1][0], (arms[0][1] - guarded[0]) | (arms[1][1] - guarded[1])
        if node.op == "call":
            body = node.attr.body
            self._arguments.update(zip(body.params, node.args, strict=True))
            self._follow(body.params, node.args)
            outcome = self.region(body, is_certain, tile_size)
            self._follow(node.results, body.yields)
            return outcome
        if node.op == "loop":
            (body,) = node.regions
            self._follow(body.params, node.args)
            _, loose = self.region(body, False, tile_size)
            self._follow(node.results, *(inner.args[1:] for inner in body.nodes if inner.op == "break_if"))
            return set(), loose
        if node.op == "parallel":
            self._tile_indices.update(node.regions[0].params)
            return set(), self.region(node.regions[0], False, math.prod(x.const or math.inf for x in node.args))[1]
        flow = self._flow(node.args)
        if node.op == "tid":
            flow = _Flow(frozenset([node.attr]), frozenset([node.attr]))
        elif node.op in _DIVISIONS or node.op in _PLACES:
            flow = flow._replace(divided=flow.reached if node.args else _EVERY_AXIS)
        elif node.op in ACCESSES:
            flow = flow._replace(computed=frozenset())
        self._flows.update(dict.fromkeys(node.results, flow))
        if node.op in ACCESSES and not self.origins[node] <= {SHARED}:
            return self._access(node, is_certain, tile_size)
        if node.op == "check" and node.attr.kind == "index" and len(node.args) == 3:  # as in a[i], which is a row
            return set(self._use(node.args[1], node.args[2], is_certain)), set()
        if node.op == "native" and any(arg.type is PTR for arg in node.args):
            self.lanes_may_repeat = False
            return set(), set(_EVERY_AXIS if self._is_lenient else flow.computed)
        return set(), set(_EVERY_AXIS if self._is_lenient and node.op in ("native", "print") else ())

    def _access(self, node: Node, is_certain: bool, tile_size: float) -> tuple[set[int], set[int]]:
        array, _, indices, _ = AccessOperands.of(node)
        address = self._flow([array.data, *indices])
        if tile_size > 1:  # A tile of one element is the first lane's, wherever the others point.
            self.block_axes |= address.reached - address.divided
        if node.op == "atomic" and not tile_size:
            self.lanes_may_repeat = False
        bounded = set[int]()
        for index, extent in zip(indices, array.shape, strict=True):
            axes = set(self._use(index, extent, is_certain, in_tile=tile_size > 0))
            if node.op != "load" and axes <= bounded and self._flow([index]).computed and extent in self._bounds:
                self.roomy.add(self._bounds[extent][0])
            bounded |= axes
        return bounded, set(_EVERY_AXIS if self._is_lenient and node.op != "load" else address.computed)

    def _guards(self, condition: Value, holds: bool) -> Iterator[int]:
        """The axes whose index is below an extent, if the condition is as `holds` says."""
        if negated := made_by(condition, "not"):
            yield from self._guards(negated[0], not holds)
        for part in made_by(condition, "and" if holds else "or") or ():
            yield from self._guards(part, holds)
        if compared := made_by(condition, "lt" if holds else "le"):
            index, extent = compared if holds else compared[::-1]
            yield from self._use(index, extent, is_limit=False)

    def _use(self, index: Value, extent: Value, is_limit: bool, in_tile: bool = False) -> Iterator[int]:
        """Notes it, and gives the axis, if this holds a thread index against an array's extent."""
        terms, shift = self._affine(index)
        steps = [(term, n) for term, n in terms.items() if not (term in self._tile_indices and n > 0)]
        bounds, margin = self._affine(extent)
        if self._is_lenient and not margin and shift < 0 and any(step in bounds.items() for step in steps):
            steps, shift = [(term, -n) for term, n in steps if (term, n) not in bounds.items()], -1 - shift
            is_limit = False  # It counts down from the end, and a negative index is in bounds.
        if len(steps) != 1:
            return
        thread, scale = steps[0]
        if thread.node is None or thread.node.op != "tid" or scale < 1:
            return
        if scale > 1 and not (in_tile or self._is_lenient):
            return
        if list(bounds.values()) == [1] and margin <= 0 and (place := self._bounds.get(next(iter(bounds)))):
            self.uses[thread.node.attr].append(_Use(*place, scale, shift - margin, is_limit and shift >= 0))
            yield thread.node.attr

    def _affine(self, value: Value) -> Affine:
        """It looks through calls, views, and casts that keep an index."""
        terms, constant = affine(value)
        total = Affine({}, constant)
        for term, factor in terms.items():
            source, cast = self._arguments.get(term), made_by(term, "cast")
            if cast and cast[0].type.is_int and term.type.is_int and term.type.size >= 4:
                source = cast[0]
            elif wrapped := made_by(term, "extent") or made_by(term, "guard"):
                source = wrapped[-1]
            total = total.plus(factor, Affine({term: 1}, 0) if source is None else self._affine(source))
        return total

    def _flow(self, values: Iterable[Value]) -> _Flow:
        flows = [self._flows[value] for value in values if value in self._flows]
        return _Flow(*(frozenset[int]().union(*sets) for sets in zip(*flows, strict=True)))

    def _follow(self, targets: Sequence[Value], *sources: Sequence[Value]) -> None:
        for target, *values in zip(targets, *sources, strict=True):
            self._flows[target] = self._flow(values)
