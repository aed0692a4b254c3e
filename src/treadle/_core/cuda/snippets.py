"""The user's own C++ in a kernel: its text, its dynamic shared memory, and its barriers.

In lockstep, a lane that has returned or lies beyond `dim` does not exit, but skips the snippet under a mask. So all
lanes go on to a barrier of a special kind, where they keep arriving until none is left in the snippet. See
prelude/snippet_barriers.cuh.

    accompany_snippets:     y = native(x)                ->   y = native(x); barrier[after_snippet]
    reserve_unread_tiles:   t = shared(64), never read   ->   t = the first 64 bytes of the dynamic shared memory
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from treadle._core.cuda.tiles import padded
from treadle._core.ir import PTR, Function, Node, Value
from treadle._core.ir.blocks import cooperating_snippets, reachable_nodes, shared_root
from treadle._core.ir.primitives import define_lowered
from treadle._core.passes.blocks.footprint import escaped_roots
from treadle._core.passes.exits import normalize_exits
from treadle._core.passes.rewriter import Rewriter, clone

AFTER_SNIPPET = "after_snippet"  # the attribute of that barrier
_DYNAMIC_MEMORY = re.compile(r"\bextern\s+__shared__")

# attr: an offset from the start of the dynamic shared memory
define_lowered("reserved", 0, effect="read", rule=lambda x, y, attr: y == [PTR])


def snippet_texts(function: Function, options: Mapping[str, Any]) -> tuple[str, ...]:
    """What goes before the generated code. It changes with the headers that it includes, and so do cache keys."""
    own = _own_texts(function, options)
    if not own:
        return ()
    from treadle._core.snippets import headers
    from treadle._core.snippets.includes import included_digest

    digest = included_digest("\n".join(own), options)
    return (*headers(own), *own, *[f"// included files: {digest}"] * bool(digest))


def _own_texts(function: Function, options: Mapping[str, Any]) -> list[str]:
    sources = {node.attr.source: None for node in reachable_nodes(function) if node.op == "native"}
    extra = options["extra_build_options"]
    return [*([extra.preamble] if extra and extra.preamble else []), *sources]


def uses_dynamic_memory(function: Function, options: Mapping[str, Any]) -> bool:
    """Whether the user's C++ declares `extern __shared__` memory."""
    return any(map(_DYNAMIC_MEMORY.search, _own_texts(function, options)))


def reserve_unread_tiles(function: Function) -> tuple[Function, int]:
    """Put the tiles that the kernel never reads at the start of that memory, and give their size.

    Such a tile is how a program asks Warp for it. This has to come before dead code goes.
    """
    function = clone(normalize_exits(function))
    reads = (node for node in function.body.walk() if node.op in ("load", "atomic"))
    read, size = escaped_roots(function) | {shared_root(node.args[0]) for node in reads}, 0
    for node in function.body.walk():
        if node.op == "shared" and node not in read:
            node.op, node.attr, size = "reserved", size, size + padded(node.attr)
    return function, size


def accompany_snippets(function: Function) -> Function:
    """Takes a kernel's function in normal form, ahead of `lockstep`."""
    snippets = cooperating_snippets(function)
    return _Accompanier(function, snippets).run() if snippets else function


class _Accompanier(Rewriter):
    def __init__(self, function: Function, snippets: set[Node]) -> None:
        super().__init__(function)
        self.snippets = snippets

    def rewrite(self, node: Node, args: list[Value]) -> Sequence[Value]:
        results = super().rewrite(node, args)
        if node in self.snippets:
            self.b.append("barrier", (), (), AFTER_SNIPPET)
        return results
