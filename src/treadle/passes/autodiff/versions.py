"""Decides which contents of an array each repeated read sees: those from before the launch, or those from after it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from treadle.ir import PTR, ArrayParameter, Function, Node, Value
from treadle.ir.blocks import shared_root
from treadle.passes.autodiff.analysis import Analysis
from treadle.passes.autodiff.preparation import pointer_root
from treadle.passes.rewriter import Rewriter

Overlaps = Collection[tuple[str, str]]
"""The names of an array that is read and of one that is written, where the two share memory. They may be the same."""

_WAY_OUT = "or move this into a @wp.func and give that a @wp.func_replay or a @wp.func_grad"


class Versions:
    """Looks at the reads that are left in `reversal`, a function that a sweep built and that has no dead code."""

    def __init__(self, analysis: Analysis, reversal: Function, overlaps: Overlaps) -> None:
        self.analysis, self.overlaps = analysis, overlaps
        names = dict.fromkeys(node.attr.name for node in reversal.body.walk() if node.op == "load")
        self.sites = [analysis.sites[name] for name in names if name in analysis.sites]
        for name in names:
            if name in analysis.refusals:
                raise analysis.refuse(analysis.sites[name], analysis.refusals[name])
        for site in self.sites:
            if site.op == "atomic":
                raise analysis.refuse(
                    site,
                    f"the gradient depends on the result of an atomic operation on '{site.attr.name}', which the "
                    f"backward pass cannot repeat. Store the result in one kernel and use it in another, {_WAY_OUT}",
                )
        self.sites = [site for site in self.sites if shared_root(site.args[0]) is None]

    def origins(self, site: Node) -> Collection[object]:
        return self.analysis.origins[self.analysis.outcomes.get(site, site)]

    def names(self, site: Node) -> list[str]:
        """Of the arguments that an access may reach."""
        return sorted(origin.name for origin in self.origins(site) if isinstance(origin, ArrayParameter))

    def _rivals(self, site: Node) -> Iterable[Node]:
        """The writes of the forward pass to the memory of a read."""
        for write in self.analysis.ordering.writes:
            is_same = pointer_root(write.args[0]) is pointer_root(site.args[0])
            pairs = ((read, written) for read in self.names(site) for written in self.names(write))
            if (is_same and None in self.origins(site)) or any(pair in self.overlaps for pair in pairs):
                yield write

    def follows_write(self, site: Node) -> bool:
        return any(self.analysis.ordering.may_follow(write, site) for write in self._rivals(site))

    def is_overwritten(self, site: Node) -> bool:
        """Whether the element may have changed by the end of the launch. It is then the same as at the start."""
        analysis, atomic = self.analysis, self.analysis.outcomes.get(site)
        later = [write for write in self._rivals(site) if analysis.ordering.may_follow(atomic or site, write)]
        if atomic is not None:
            later = [write for write in later if write.attr.operation != atomic.attr.operation]
        if later and (atomic is not None or self.follows_write(site)):
            raise self.refusal(site, later[0], "which this kernel may write both before and after this line")
        if later and not self._is_argument(site):
            raise self.refusal(site, later[0], "which this kernel overwrites and which is not simply an argument")
        return bool(later)

    def _is_argument(self, site: Node) -> bool:
        return pointer_root(site.args[0]) in self.analysis.function.body.params

    def refusal(self, site: Node, write: Node | None, problem: str) -> Exception:
        where = f" (see line {write.location.line})" if write is not None and write.location is not None else ""
        return self.analysis.refuse(
            site,
            f"the gradient needs the value of an element of '{site.attr.name}', {problem}{where}. "
            f"Keep the value in a local variable and store it once, write to another array, {_WAY_OUT}",
        )


class Resolver(Rewriter):
    """Copies a reversal with its reads as the user wrote them. `saved` gives the pointer to read through instead."""

    def __init__(self, analysis: Analysis, reversal: Function, extra_pointers: int = 0) -> None:
        reversal.body.params += [Value(PTR) for _ in range(extra_pointers)]
        super().__init__(reversal)
        self.analysis = analysis
        self.saved: Callable[[Node], Value | None] = lambda site: None

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "call":
            native = self.analysis.stand_ins[node.attr]
            return self.b.rebuild(native, args)
        site = self.analysis.sites.get(node.attr.name) if node.op == "load" else None
        if site is None:
            return super().rewrite(node, args)
        root = self.saved(site)
        pointer = args[0] if root is None else self._rebased(args[0], root)
        access = node.attr._replace(name=site.attr.name, checked=site.attr.checked)
        return self.b.append("load", [pointer, *args[1:]], [result.type for result in node.results], access)

    def _rebased(self, pointer: Value, root: Value) -> Value:
        if pointer.node is None:
            return root
        base, offset = pointer.node.args
        return self.b.ptr_add(self._rebased(base, root), offset)
