"""Software prefetching for blocks that move long rows between arrays and tiles.

    parallel j: t[j] = a[block, j]   ->   parallel j: prefetch a[block, j] + 4 KiB; t[j] = a[block, j]

Such a block runs along one array at a time and computes in between. The processor does not fetch ahead across those
pauses, so each burst would wait for memory. The emitter prefetches a fixed distance on, where the next rows lie.
"""

from __future__ import annotations

from treadle._core.ir import ACCESSES, Node
from treadle._core.ir.blocks import shared_root
from treadle._core.passes.analysis.atomics import address_operands

_SHORTEST_BURST = 128  # elements


def prefetched_arrays(loop: Node, length: int | None) -> frozenset[str]:
    """For a `parallel` loop with rows of that length.

    What all blocks share is in the cache already, and beyond it may lie what another worker writes.
    """
    if length is None or length < _SHORTEST_BURST:
        return frozenset()
    accesses = (node for node in loop.regions[0].walk() if node.op in ACCESSES and shared_root(node.args[0]) is None)
    return frozenset(node.attr.name for node in accesses if _moves_with_the_block(node))


def _moves_with_the_block(access: Node) -> bool:
    """Whether its address depends on the block's number, and on nothing that is read from memory."""
    values = address_operands(access)
    seen = set(values)
    for value in values:
        if value.node is not None:
            values += set(value.node.args) - seen
            seen.update(value.node.args)
    nodes = [value.node for value in values if value.node is not None]
    return any(node.op == "tid" for node in nodes) and not any(node.op in ACCESSES for node in nodes)
