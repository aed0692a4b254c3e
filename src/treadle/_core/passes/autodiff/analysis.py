"""What the sweeps over one function share."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from treadle._core.errors import WarpCodegenError
from treadle._core.ir import VOXELS, ArrayParameter, Builder, Function, Location, Node, Value
from treadle._core.ir.blocks import shared_root, uses_blocks
from treadle._core.ir.native import Native
from treadle._core.passes.analysis.effects import access_origins
from treadle._core.passes.autodiff.activity import Activity
from treadle._core.passes.autodiff.ordering import Ordering
from treadle._core.passes.autodiff.tiles import tile_forms
from treadle._core.passes.rewriter import Rewriter

INDIRECT = ""  # stands for all arrays that are reached through a mesh, a grid or an array of structs
WAY_OUT = "or move this into a @wp.func and give that a @wp.func_replay or a @wp.func_grad"


def located(message: str, location: Location | None) -> str:
    if location is None:
        return message
    text = location.text.strip()
    return f'{message}\n  File "{location.file}", line {location.line}' + (f"\n    {text}" if text else "")


class Analysis:
    def __init__(
        self,
        function: Function,
        inputs: Sequence[Value] = (),
        arrays: Sequence[ArrayParameter] = (),
        retained: Collection[str] = (),
        block_dim: int = 1,
        negative: Collection[int] = (),
        ample_shared_memory: bool | None = None,  # None where the back end is not known
        only: Collection[Value] | None = None,
        is_final: bool = False,
    ) -> None:
        """`function` is prepared. `retained` names the arrays whose gradient a store's adjoint does not clear.

        `only` are the parameters that point to the only gradients of arrays which count, if not all do. `is_final`
        says that the result will not be differentiated again.
        """
        self.function = function
        gradients = {function.body.params[array.grad] for array in arrays} if only is None else only
        self.activity = Activity(function, inputs, gradients, holds_others=only is not None)
        self.ordering = Ordering(function, negative)
        self.origins = access_origins(function, arrays)
        self.retained = retained
        self.is_final = is_final
        self.block_dim = block_dim
        self.has_tiles = uses_blocks(function)
        self.tile_forms = tile_forms(function) if self.has_tiles else {}
        self.ample_shared_memory = ample_shared_memory
        self.never_null = {function.body.params[array.data] for array in arrays}
        # A repeated read goes by a name of its own until it is known whether the backward pass needs it.
        self.sites: dict[str, Node] = {}
        self.refusals: dict[str, str] = {}  # for the sites that cannot be repeated, why
        self.outcomes: dict[Node, Node] = {}  # the atomic behind each site that `outcome_of` made
        self.stand_ins: dict[Function, Node] = {}  # the snippet behind each function that `stand_in_for` made
        self._outcomes: dict[Node, Node] = {}
        self._names: dict[tuple[Node, str], str] = {}
        for node in self.activity.dead_ends:
            if node.op == "store" and node.attr.name == VOXELS:
                raise self.refuse(
                    node,
                    "it stores a value with a gradient in a volume, whose voxels have none. Keep such values in an "
                    "array and use volume_sample_index, or launch it with record_tape=False",
                )

    def site_name(self, node: Node, refusal: str = "") -> str:
        name = self._names.setdefault((node, refusal), f"#{len(self._names)}")
        self.sites[name] = node
        if refusal:
            self.refusals[name] = refusal
        return name

    def outcome_of(self, atomic: Node) -> Node:
        """A site that stands for reading the element of an atomic once every thread has updated it."""
        if atomic not in self._outcomes:
            site = self._outcomes[atomic] = Node("load", atomic.args, (), atomic.attr, location=atomic.location)
            self.outcomes[site], self.origins[site] = atomic, self.origins[atomic]
        return self._outcomes[atomic]

    def stand_in_for(self, native: Node) -> Function:
        """A function without effects, so that a snippet is run again only if the backward pass needs its results."""
        b = Builder([arg.type for arg in native.args])
        function = b.finish(native.attr.name, [b.undefined(result.type) for result in native.results])
        self.stand_ins[function] = native
        return function

    def names(self, access: Node) -> list[str]:
        """Of the arguments that an access may reach."""
        return sorted(origin.name for origin in self.origins[access] if isinstance(origin, ArrayParameter))

    def reaches(self, access: Node) -> list[str]:
        """`names`, with `INDIRECT` if it may reach other memory too."""
        return self.names(access) + [INDIRECT] * (None in self.origins[access])

    def needed_reads(self, function: Function) -> list[Node]:
        """The loads from arrays that a function without dead code repeats. Raises if it needs what cannot be."""
        names = dict.fromkeys(node.attr.name for node in function.body.walk() if node.op == "load")
        sites = {name: self.sites[name] for name in names if name in self.sites}
        for name, site in sites.items():
            if name in self.refusals:
                raise self.refuse(site, self.refusals[name])
            if site.op == "atomic":
                raise self.refuse(
                    site,
                    f"the gradient depends on the result of an atomic operation on '{site.attr.name}', which the "
                    f"backward pass cannot repeat. Store the result in one kernel and use it in another, {WAY_OUT}",
                )
        return [site for site in sites.values() if shared_root(site.args[0]) is None]

    def retains(self, access: Node) -> bool:
        """Only the first write of an element may, or the gradient of a later value would reach an earlier one."""
        names = set(self.reaches(access))
        if not (names and names.issubset(self.retained)):
            return False
        rivals = (write for write in self.ordering.writes if not names.isdisjoint(self.reaches(write)))
        return not any(self.ordering.may_follow(write, access) for write in rivals)

    def explain(self, node: Node, reason: str) -> str:
        return located(f"cannot differentiate '{self.function.name}': {reason}", node.location)

    def refuse(self, node: Node, reason: str) -> WarpCodegenError:
        return WarpCodegenError(self.explain(node, reason))


def _silent(snippet: Native) -> Native:
    """The same snippet, but it does not print."""
    if "printf" not in snippet.source:
        return snippet
    name = snippet.name + "_silent"
    lines = '#pragma push_macro("printf")', "#undef printf", "#define printf(...) 0"
    source = "\n".join((*lines, snippet.source.replace(snippet.name, name), '#pragma pop_macro("printf")'))
    return snippet._replace(name=name, source=source)


class Resolver(Rewriter):
    """Copies a function with its repeated reads and its snippets as the user wrote them."""

    def __init__(self, analysis: Analysis, function: Function) -> None:
        super().__init__(function)
        self.analysis = analysis
        self.roots: dict[Node, Value] = {}  # for the sites that read a saved copy, its pointer

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        if node.op == "call" and node.attr in self.analysis.stand_ins:
            native = self.analysis.stand_ins[node.attr]
            return self.b.append("native", args, [result.type for result in native.results], _silent(native.attr))
        site = self.analysis.sites.get(node.attr.name) if node.op == "load" else None
        if site is None:
            return super().rewrite(node, args)
        pointer = self._rebased(args[0], self.roots[site]) if site in self.roots else args[0]
        access = node.attr._replace(name=site.attr.name, checked=site.attr.checked)
        return self.b.append("load", [pointer, *args[1:]], [result.type for result in node.results], access)

    def _rebased(self, pointer: Value, root: Value) -> Value:
        if pointer.node is None:
            return root
        base, offset = pointer.node.args
        return self.b.ptr_add(self._rebased(base, root), offset)
