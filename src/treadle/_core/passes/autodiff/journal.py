"""Taping of overwritten values: those that are in an array neither before a launch nor after it.

    x[i] *= a; v = x[i]; x[i] = v * v   ->   recorder: x[i] *= a; journal[0] = x[i]     backward: v = journal[0]

The *recorder* runs the forward pass again, on copies of the arrays that the launch both reads and writes. It notes each
such value in the journal, a table with a column for each thread. The backward pass then reads the journal instead.
Memory that no argument names cannot be replaced by a copy, so if that is among them, it works on the originals.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from treadle._core.ir import (
    ACCESSES,
    I32,
    PTR,
    Access,
    AccessOperands,
    Function,
    Kernel,
    Node,
    Region,
    Value,
)
from treadle._core.ir.blocks import launch_extent, shared_root
from treadle._core.ir.nodes import nodes_within
from treadle._core.passes.autodiff.analysis import Analysis, Resolver
from treadle._core.passes.autodiff.indices import row_major
from treadle._core.passes.autodiff.parameters import view_of, with_array
from treadle._core.passes.autodiff.preparation import FORWARD, Declared
from treadle._core.passes.autodiff.repetition import call_again
from treadle._core.passes.autodiff.tiles import private_memory
from treadle._core.passes.dead_code import remove_dead_code
from treadle._core.passes.rewriter import Rewriter
from treadle._core.passes.simplify import simplify

JOURNAL = "journal of overwritten values"
ROWS = "rows of the journal"  # one int32, which the recorder raises to the number of rows that it needs

_MOST_ROWS = 2**30


class Recorder(NamedTuple):
    """Its arguments, and the backward kernel's, are the forward kernel's and then the arrays `JOURNAL` and `ROWS`."""

    kernel: Kernel
    copied: frozenset[str]  # the arrays that it must be given copies of, as they were before the forward launch
    reads: frozenset[str]  # the other arrays that it reads
    cell_size: int  # the bytes of an element of the journal


def can_record(analysis: Analysis, site: Node, has_raw_arrays: bool) -> bool:
    """Whether the recorder can repeat the kernel, and note this load."""
    ordering = analysis.ordering
    if site in analysis.outcomes:
        return False
    around = [outer for outer, _ in ordering.paths[site]]
    for depth, outer in enumerate(around):
        if outer.op == "scope" or (outer.op == "parallel" and not _has_fixed_rows(outer, around[depth:])):
            return False
    for node in ordering.paths:
        has_replay = node.op == "scope" and node.attr.has_replay
        if has_replay or (node.op == "native" and any(arg.type is PTR for arg in node.args)):
            return False
    return not (has_raw_arrays and any(None in analysis.origins[write] for write in ordering.writes))


def _has_fixed_rows(parallel: Node, inward: Sequence[Node]) -> bool:
    return parallel.attr.owned and not any(node.op == "loop" for node in inward)


class _Rows(Rewriter):
    """Gives each run of the chosen loads the next rows of the journal."""

    def __init__(self, kernel: Kernel, sites: Collection[Node], analysis: Analysis) -> None:
        super().__init__(kernel.function)
        self.sites, self.analysis = sites, analysis
        self.journal, self.rows = (view_of(self.b, array) for array in kernel.arrays[-2:])
        self.thread = row_major(
            self.b, [*map(self.b.tid, range(4))], [launch_extent(self.b, axis) for axis in range(4)]
        )
        self.row = self.b.const(I32, 0)
        self.counts_rows = False  # whether the innermost loop does

    def note(self, load: Node, args: list[Value], cells: Sequence[AccessOperands]) -> Sequence[Value]:
        raise NotImplementedError

    def _rows_in(self, node: Node) -> int:
        """If each load in it runs once."""
        return sum(len(inner.results) for inner in nodes_within([node]) if inner in self.sites)

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b = self.b
        if node in self.sites:
            rows = [b.op("add", self.row, number) for number in range(len(node.results) + 1)]
            self.row, start = rows.pop(), b.const(I32, 0)
            return self.note(node, args, [AccessOperands(self.journal, start, (row, self.thread), ()) for row in rows])
        if node.op == "break_if":
            return b.rebuild(node, args + [self.row] * self.counts_rows)
        if node.op == "loop":
            return self._loop(node, args)
        if node.op == "if" and self._rows_in(node):
            return self._branch(node, args[0])
        if node.op == "parallel" and self._rows_in(node):
            return self._parallel(node, args)
        return super().rewrite(node, args)

    def _branch(self, node: Node, condition: Value) -> Sequence[Value]:
        start, arms = self.row, []
        for old in node.regions:
            self.row = start
            arms.append(self.copy_region(old))
            arms[-1].yields.append(self.row)
        *results, self.row = self.b.if_(condition, *arms)
        if not any(inner.op in ("loop", "parallel") for inner in nodes_within([node])):
            self.row = self.b.op("add", start, self._rows_in(node))  # All threads can stay in the same row.
        return results

    def _parallel(self, node: Node, counts: list[Value]) -> Sequence[Value]:
        """Each run uses the column of the lane that it belongs to."""
        b, body, start, width = self.b, node.regions[0], self.row, self.analysis.block_dim

        def row_of(number: Value) -> Value:
            return b.op("add", start, b.op("mul", b.op("div", number, width), self._rows_in(node)))

        def run(*index: Value) -> list[Value]:
            self.bind(body.params, index)
            self.row = row_of(row_major(b, index, counts))
            return self.splice(body)

        results = b.parallel(counts, run, node.attr.reductions, owned=True)
        self.row = row_of(b.op("add", row_major(b, [b.op("sub", count, 1) for count in counts], counts), width))
        return results

    def _loop(self, node: Node, args: list[Value]) -> Sequence[Value]:
        b, old, outer = self.b, node.regions[0], self.counts_rows
        self.counts_rows = self._rows_in(node) > 0
        if not self.counts_rows:
            results = super().rewrite(node, args)
        else:
            initial = [*args, self.row]
            with b.inside(Region([value.type for value in initial])) as body:
                self.bind(old.params, body.params[:-1])
                self.row = body.params[-1]
                body.yields = [*self.splice(old), self.row]
            *results, self.row = b.loop(initial, body, [*(result.type for result in node.results), I32])
        self.counts_rows = outer
        return results


class _Reading(_Rows):
    """Makes each chosen load a function whose declared replay reads the journal."""

    def note(self, load: Node, args: list[Value], cells: Sequence[AccessOperands]) -> Sequence[Value]:
        b, regions, access = self.b, (Region(), Region(), Region()), Access(JOURNAL, 2, load.attr.type, 1)
        with b.inside(regions[0]) as forward:
            forward.yields = list(b.rebuild(load, args))
        with b.inside(regions[1]) as replay:
            replay.yields = [b.access("load", access, cell)[0] for cell in cells]
        attr = Declared(JOURNAL, has_replay=True, has_adjoint=False)
        return b.append("scope", (), [result.type for result in load.results], attr, regions)


class _Writing(_Rows):
    """Leaves out every effect but the writes to the journal, to tiles and to the copied arrays."""

    def __init__(self, kernel: Kernel, sites: Collection[Node], analysis: Analysis, copied: Collection[str]) -> None:
        super().__init__(kernel, sites, analysis)
        self.copied = copied

    def note(self, load: Node, args: list[Value], cells: Sequence[AccessOperands]) -> Sequence[Value]:
        b, access = self.b, Access(JOURNAL, 2, load.attr.type, 1)
        values = self._access(load, args)

        def write() -> list[Value]:
            for cell, value in zip(cells, values, strict=True):
                b.access("store", access, cell._replace(values=(value,)))
            return []

        b.check(b.op("lt", self.row, _MOST_ROWS), "runtime", "the gradient needs too many overwritten values")
        b.branch(b.op("le", self.row, self.journal.shape[0]), write)
        return values

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op in ("print", "check"):
            return ()
        if node.op == "scope":
            callee = node.attr.callee
            return call_again(self.b, callee, callee, args, lambda: self.splice(node.regions[FORWARD]))
        if node.op in ACCESSES and node not in self.sites and shared_root(node.args[0]) is None:
            return self._access(node, args)
        return super().rewrite(node, args)

    def _access(self, node: Node, args: list[Value]) -> list[Value]:
        """Loads are unchecked for now, so that they go if their values are not needed. An atomic is a load too."""
        analysis, operands = self.analysis, AccessOperands.of(Node(node.op, args, (), node.attr))
        access = node.attr._replace(name=analysis.site_name(node), operation="", checked=False)
        values = [] if node.op == "store" else self.b.access("load", access, operands._replace(values=()))
        is_copied = [name in self.copied for name in analysis.reaches(node)]
        if node.op != "load" and any(is_copied):
            if not all(is_copied):
                raise analysis.refuse(node, "this line may write to either of two arrays; write to each in a branch")
            self.b.rebuild(node, args)
        return values

    def finish(self) -> Function:
        b, zero = self.b, self.b.const(I32, 0)
        self.splice(self.function.body)
        b.branch(
            b.op("gt", self.row, self.journal.shape[0]),
            lambda: b.atomic("max", self.rows, [zero], zero, [self.row], ROWS)[:0],
        )
        return remove_dead_code(b.finish(self.function.name), private_memory)


def with_journal(
    kernel: Kernel,
    analysis: Analysis,
    sites: Collection[Node],
    overlaps: Collection[tuple[str, str]],
    keep: Callable[[Function], bool],
) -> tuple[Kernel, Recorder]:
    """A prepared kernel that takes the values of the loads `sites` from the journal, and its recorder.

    That keeps its calls to the functions that `keep` accepts.
    """
    cell_size = max(site.attr.type.size for site in sites)
    kernel = with_array(with_array(kernel, JOURNAL, 2, cell_size), ROWS, 1, I32.size)
    copied = frozenset(name for pair in overlaps for name in pair)
    function = _Writing(kernel, sites, analysis, copied).finish()
    loads = analysis.needed_reads(function)
    recording = simplify(Resolver(analysis, function).run(), keep)
    recording.name += "_recorder"
    reads = frozenset(name for load in loads for name in analysis.reaches(load)) - copied
    recorder = Recorder(kernel._replace(function=recording), copied, reads, cell_size)
    return kernel._replace(function=_Reading(kernel, sites, analysis).run()), recorder
