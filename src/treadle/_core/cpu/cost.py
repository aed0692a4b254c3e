"""A small model of how long code takes, which chooses the vector width and tells the pool what to expect."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

from treadle._core.cpu.target import Target
from treadle._core.cpu.transforms.loop_reconvergence import Reconverged
from treadle._core.cpu.transforms.lower_math import needs_expansion
from treadle._core.ir import ACCESSES, I32, AccessOperands, BufferType, Function, Node, Region, Value
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.folding import made_by
from treadle._core.passes.analysis.affine import affine
from treadle._core.passes.analysis.counted_loops import find_counter
from treadle._core.passes.analysis.uniformity import Uniformity

# In nanoseconds, on a core of about 3 GHz.
_SCALAR_OPERATION = 0.15
_VECTOR_OPERATION = 0.25  # for each register
_LANE_READ = 0.7  # to fetch one lane's element on its own
_LANE_WRITE = 1.0
_WITHOUT_GATHERS = 1.25  # what those two are multiplied by
_SHUFFLED_SCALAR = 0.5  # to bring one scalar of all lanes' elements into a vector, or back
_BRANCH = 0.5  # averaged over predicted and mispredicted ones

_OPERATIONS_IN = {"div": 6, "sqrt": 8, "floordiv": 8, "rem": 8}
_OPERATIONS_IN_ROUTINE = 25
_OPERATIONS_IN_SNIPPET = 10
_GUESSED_TRIPS = 12
_GUESSED_DIVISOR = 4
_DIVERGENT_LOOP_WASTE = 2.0  # a loop runs until its slowest lane is done
_ONE_ARM = 0.7  # how often some lane takes it
_MOST_WASTE = 2.0  # of nested branches and loops together: the lanes that have come this far tend to stay together
_MOST_BUFFER_BYTES = 16 << 10  # of one thread; all lanes' buffers have to fit in the cache together
_SMALL_BODY = 48  # nodes
# Vectors of a huge body take seconds longer to compile, and with many searches in it they seldom win. Unless they are
# sure to, they wait for a trial.
_HUGE_BODY, _MOST_LOOPS_IF_HUGE = 4000, 4
_MOST_NODES_TO_TRY_TWO_REGISTERS = (250, 1000)  # with AVX-512, and with narrower vectors
_MOST_DOUBLED = 500  # nodes
_LEAST_SHARED_SCALARS = 6
_CLEAR_GAIN = 3.0
_LONGEST_PERMUTED_ROW = 32  # scalars: two registers with AVX-512, and four with AVX2


class Width(NamedTuple):
    lanes: int
    reason: str
    rivals: tuple[int, ...] = ()  # worth a trial, the most promising first


def trips(node: Node) -> float:
    """How often a node runs its regions, on average."""
    if isinstance(node.attr, Reconverged):
        return 1.0
    if node.op == "loop":
        counter = find_counter(node)
        return _GUESSED_TRIPS if counter is None or counter.trips is None else counter.trips
    if node.op == "parallel":
        count = 1.0
        for extent in node.args:
            count *= _GUESSED_TRIPS if extent.const is None else extent.const
        return count
    return 0.6 if node.op == "if" else 1.0


def is_rare_branch(node: Node) -> bool:
    """Whether it is an `if` that leads to a rare function, perhaps behind further tests."""
    last = [inner for inner in node.regions[0].nodes if inner.op in ("call", "if")][-1:] if node.op == "if" else []
    return any(inner.attr.rare if inner.op == "call" else is_rare_branch(inner) for inner in last)


def weighted_nodes(body: Region) -> Iterator[tuple[Node, float]]:
    """Every node once, those of callees too, with how often it is expected to run."""
    weights = defaultdict(float, {body: 1.0})
    for function in _callers_first(body):
        regions = [(function, weights[function])]
        for region, weight in regions:
            for node in region.nodes:
                yield node, weight
                if node.op == "call":
                    weights[node.attr.body] += weight
                elif node.regions:
                    regions += [(inner, weight * trips(node)) for inner in node.regions]


def _callers_first(body: Region) -> list[Region]:
    """This body and those of all that it calls, rare functions aside."""
    finished: dict[Region, None] = {}

    def visit(caller: Region) -> None:
        for node in caller.walk():
            if node.op == "call" and not node.attr.rare and node.attr.body not in finished:
                visit(node.attr.body)
        finished[caller] = None

    visit(body)
    return list(reversed(finished))


def is_predictable(region: Region) -> bool:
    """Whether the model knows how often every loop runs."""
    for node, _ in weighted_nodes(region):
        if node.op == "native" or (node.op == "parallel" and any(count.const is None for count in node.args)):
            return False
        if node.op == "loop" and ((counter := find_counter(node)) is None or counter.trips is None):
            return False
    return True


def _operations(node: Node) -> float:
    if needs_expansion(node):
        return _OPERATIONS_IN_ROUTINE
    if node.op == "native":
        return _OPERATIONS_IN_SNIPPET + len(node.args) + len(node.results)
    if node.op in ACCESSES:
        return 1 + node.attr.ndim + node.attr.count * (1 if node.op == "load" else 2)
    return _OPERATIONS_IN.get(node.op, 1)


def scalar_time(region: Region) -> float:
    """Nanoseconds for one thread at width 1."""
    return sum(
        weight * (_BRANCH if node.op in ("if", "break_if") else _SCALAR_OPERATION * _operations(node))
        for node, weight in weighted_nodes(region)
    )


def _divergent_trips(node: Node, uniformity: Uniformity) -> float:
    """Neighbours mostly agree about an `if` with one arm, such as an early return, and about a loop that strides over
    a list: one that each starts at its own index, or whose step is an argument."""
    if node.op == "if":
        return 1.0 if all(arm.nodes for arm in node.regions) else _ONE_ARM
    body = node.regions[0]
    steps = (added[1] for value in body.yields if (added := made_by(value, "add")) and added[0] in body.params)
    has_given_step = any(step.node is None and step.const is None and step not in body.params for step in steps)
    return trips(node) * (1 if has_given_step or any(map(uniformity.stride, node.args)) else _DIVERGENT_LOOP_WASTE)


def _vector_time(
    region: Region,
    uniformity: Uniformity,
    lanes: int,
    target: Target,
    callees: dict[Any, float],
    most_waste: float = _MOST_WASTE,
) -> float:
    """Nanoseconds for all lanes. A vector runs no node more than `most_waste` times as often as one thread does."""
    total = 0.0
    for node in region.nodes:
        if node.regions:
            runs, waste = trips(node), 1.0
            if runs and node in uniformity.divergent:
                waste = min(_divergent_trips(node, uniformity) / runs, most_waste)
            parts = (
                _vector_time(part, uniformity, lanes, target, callees, most_waste / waste) for part in node.regions
            )
            total += runs * waste * sum(parts)
        elif node.op == "call":
            body, strides, _ = key = node.attr.body, tuple(map(uniformity.stride, node.args)), most_waste
            if key not in callees and not node.attr.rare:
                inner = Uniformity(body, dict(zip(body.params, strides, strict=True)))
                callees[key] = _vector_time(body, inner, lanes, target, callees, most_waste)
            total += callees.get(key, 0.0)
        elif node.op == "native":
            staged = len(node.results) + sum(not uniformity.uniform(arg) for arg in node.args)
            total += lanes * _SCALAR_OPERATION * (_operations(node) + staged)
        elif uniformity.uniform(*node.args):
            total += _SCALAR_OPERATION * _operations(node)
        elif is_lane_by_lane(node, uniformity) and not is_permuted(node, uniformity, target):
            count = node.attr.count if node.op in ACCESSES else 1
            reads = node.op in ("load", "buffer_extract")
            each = _LANE_READ * (0.7 + 0.3 * count) if reads else _LANE_WRITE * (0.5 + 0.5 * count)
            total += lanes * each * (1 if target.has_mask_registers else _WITHOUT_GATHERS)
        else:
            bits = max([32, *(getattr(value.type, "bits", 0) for value in node.results)])
            total += _VECTOR_OPERATION * _operations(node) * max(bits * lanes // target.vector_bits, 1)
            if node.op in ACCESSES and node.attr.count > 1:  # each vector is drawn from all of the registers
                total += _SHUFFLED_SCALAR * node.attr.count * max(node.attr.count / 3, 1)
    return total


def vector_time(body: Region, indices: Sequence[Value], target: Target) -> float:
    """Nanoseconds for one register's worth of lanes, which count up in `indices`."""
    return _vector_time(body, Uniformity(body, dict.fromkeys(indices, 1)), target.lanes, target, {})


def _can_permute(target: Target) -> bool:
    return target.vector_bits >= 256 and target.has("avx512f" if target.has_mask_registers else "avx2")


def is_permuted(node: Node, uniformity: Uniformity, target: Target) -> bool:
    """Whether lanes that would gather all read from one row, which is short enough to be permuted in registers."""
    if node.op != "load" or not (_can_permute(target) and node.attr.ndim):
        return False
    array, offset, (*rows, index), _ = AccessOperands.of(node)
    is_short = node.attr.checked and 0 < (array.shape[-1].const or 0) <= _LONGEST_PERMUTED_ROW
    is_dense = node.attr.count == 1 and array.strides[-1].const == node.attr.type.size == 4 and offset.const == 0
    is_shared = uniformity.uniform(array.data, *array.strides, *rows)
    return is_short and is_dense and is_shared and index.type is I32 and not uniformity.uniform(index)


def window_registers(node: Node, uniformity: Uniformity, target: Target) -> int:
    """How many registers the lanes of a load are likely to fit, if they index one row by a quotient; or else 0."""
    if node.op != "load" or not (_can_permute(target) and node.attr.checked and node.attr.ndim and node.results):
        return 0
    array, offset, (*rows, index), _ = AccessOperands.of(node)
    is_dense = node.attr.type.size == 4 and array.strides[-1].const == 4 * node.attr.count and offset.const == 0
    if not (is_dense and index.type is I32 and uniformity.uniform(array.data, *array.shape, *array.strides, *rows)):
        return 0
    terms = [(term, factor) for term, factor in affine(index).terms.items() if not uniformity.uniform(term)]
    if len(terms) != 1 or (quotient := terms[0][0].node) is None or quotient.op not in ("div", "floordiv", "shr"):
        return 0
    (dividend, divisor), factor = quotient.args, terms[0][1]
    if factor < 0 or uniformity.stride(dividend) != 1 or not uniformity.uniform(divisor):
        return 0
    period = (
        _GUESSED_DIVISOR
        if divisor.const is None
        else 1 << (divisor.const & 31)
        if quotient.op == "shr"
        else divisor.const
    )
    if period <= 0:
        return 0
    needed = math.ceil((factor * math.ceil((target.lanes - 1) / period) + 1) * node.attr.count / target.lanes)
    return 0 if needed > 2 else needed if divisor.const is not None else 2


def is_lane_by_lane(node: Node, uniformity: Uniformity) -> bool:
    if node.op in ("buffer_extract", "buffer_insert"):
        return not uniformity.uniform(node.args[1])
    if node.op not in ACCESSES or not node.attr.count:
        return False
    operands = AccessOperands.of(node)
    steps = [uniformity.likely(index) for index in operands.indices]
    if None in steps or not uniformity.uniform(operands.array.data, *operands.array.strides):
        return True
    return any(step and stride.const is None for step, stride in zip(steps, operands.array.strides, strict=True))


def _reachable_in(region: Region) -> Iterator[Node]:
    return reachable_nodes(Function("", region))


def _may_wait(loop: Node, counters: Set[Node]) -> bool:
    """Whether a loop may go round until another thread does something."""
    atomics = (node for node in _reachable_in(loop.regions[0]) if node.op == "atomic" and node.results)
    operations = {node.attr.operation for node in atomics if node not in counters}
    return "cas" in operations or bool(operations and find_counter(loop) is None and _exit_depends_on_memory(loop))


def _exit_depends_on_memory(loop: Node) -> bool:
    """Whether anything that the loop's body reads can decide when it ends."""
    body = loop.regions[0]
    following = dict(zip(body.params, body.yields, strict=True))
    own, pending = set(body.nodes), [node.args[0] for node in body.nodes if node.op == "break_if"]
    seen = set(pending)
    for value in pending:
        if value.node in own and value.node.primitive.effect != "pure":
            return True  # Also a branch or an inner loop, which is not looked into.
        sources = value.node.args if value.node in own else [following.get(value, value)]
        pending += set(sources) - seen
        seen.update(sources)
    return False


def _rising_counters(atomics: Sequence[Node]) -> set[Node]:
    """Those on arrays that only count up by constants. A thread cannot wait on one, as it changes it by looking."""
    rising = {node for node in atomics if node.attr.operation == "add" and (node.args[-1].const or 0) > 0}
    others = {node.attr.name for node in atomics if node not in rising}
    return {node for node in rising if node.attr.name not in others}


def waits_for_threads(body: Region) -> bool:
    nodes = list(_reachable_in(body))
    return _any_may_wait(nodes) or any(node.op == "native" and not node.attr.in_vectors for node in nodes)


def _any_may_wait(nodes: Sequence[Node]) -> bool:
    atomics = [node for node in nodes if node.op == "atomic"]
    counters = _rising_counters(atomics)
    return len(atomics) > len(counters) and any(node.op == "loop" and _may_wait(node, counters) for node in nodes)


def _why_scalar(nodes: Sequence[Node]) -> str | None:
    if any(node.op == "native" and not node.attr.in_vectors for node in nodes):
        return "it calls a C++ snippet that may keep state or wait for another thread"
    if _any_may_wait(nodes):
        return "a loop may wait for another thread, which must not be a lane of the same vector"
    buffers = (value.type for node in nodes for value in node.results if isinstance(value.type, BufferType))
    if any(type.length * type.element.size > _MOST_BUFFER_BYTES for type in buffers):
        return "each thread has too much local memory"
    return None


def _carried_registers(nodes: Sequence[Node], uniformity: Uniformity) -> int:
    """The most that a loop needs for its state, if each 32-bit value takes one."""
    states = (node.regions[0].params for node in nodes if node.op == "loop")
    scalars = (
        [x for x in state if uniformity.stride(x) is None and not isinstance(x.type, BufferType)] for state in states
    )
    return max((sum(max(x.type.size // 4, 1) for x in state) for state in scalars), default=0)


def _has_one_small_loop(nodes: Sequence[Node], uniformity: Uniformity) -> bool:
    """As in a matrix product, where the long code around the loop takes little of the time."""
    loops = [node for node in nodes if node.op == "loop"]
    if len(loops) != 1 or loops[0] in uniformity.divergent or len(nodes) > _MOST_NODES_TO_TRY_TWO_REGISTERS[True]:
        return False
    return len(list(_reachable_in(loops[0].regions[0]))) <= _SMALL_BODY


def _shares_loads(accesses: Sequence[Node], uniformity: Uniformity) -> bool:
    """Whether each vector reads much that is likely the same in all its lanes, as pairs do at `tid() // count`."""
    shared = (x for x in accesses if x.op == "load" and all(uniformity.likely(arg) == 0 for arg in x.args))
    return sum(node.attr.count for node in shared) >= _LEAST_SHARED_SCALARS


def choose_width(body: Region, indices: Sequence[Value], target: Target) -> tuple[Width, float]:
    """The width for a body whose lanes count up in `indices`, and the nanoseconds that one lane then takes."""
    nodes, scalar = list(_reachable_in(body)), scalar_time(body)
    if reason := _why_scalar(nodes):
        return Width(1, reason), scalar
    nodes = [node for node, _ in weighted_nodes(body)]  # Rare functions have no say.
    lanes, is_narrow = target.lanes, target.vector_bits < 512
    uniformity = Uniformity(body, dict.fromkeys(indices, 1))
    is_huge = len(nodes) >= _HUGE_BODY and sum(node.op == "loop" for node in uniformity.divergent) > _MOST_LOOPS_IF_HUGE
    most_waste = math.inf if is_huge else _MOST_WASTE
    vector = _vector_time(body, uniformity, lanes, target, {}, most_waste) / lanes
    # The search for the next shared run gathers, but it is far shorter than the model takes a loop to be.
    if vector > scalar and not any(isinstance(node.attr, Reconverged) for node in nodes):
        reason = "most of its work is in accesses that each lane would have to make on its own"
        return Width(1, reason, (2 * lanes if is_narrow and len(nodes) <= _SMALL_BODY else lanes,)), scalar

    accesses = [node for node in body.walk() if node.op in ACCESSES and not uniformity.uniform(*node.args)]
    scatters = any(is_lane_by_lane(node, uniformity) for node in body.walk())
    shuffled = sum(node.attr.count for node in accesses if node.attr.count > 1)
    diverges = not all(map(is_rare_branch, uniformity.divergent))
    diverges &= shuffled > 0 or any(node.op in ("loop", "call") for node in nodes)
    rivals = [1] * (diverges or ((scatters or shuffled > 0) and scalar < _CLEAR_GAIN * vector))
    fits_twice = 3 * max(_carried_registers(nodes, uniformity), shuffled // 4) <= target.vector_registers
    is_small = len(nodes) <= _SMALL_BODY or (target.vector_registers > 16 and _has_one_small_loop(nodes, uniformity))
    if is_narrow and is_small and fits_twice and not scatters:
        reason = "two registers for each value hide the latency of a small kernel"
        return Width(2 * lanes, reason, (lanes, *rivals)), vector
    waits = scatters or any(
        node.op in ("loop", "sqrt") or needs_expansion(node) for node in nodes
    )  # on chains of results
    is_straight = not (scatters or any(node.op in ("loop", "call") for node in nodes))
    if is_narrow and waits and is_straight and len(nodes) <= _MOST_DOUBLED and _shares_loads(accesses, uniformity):
        reason = "two registers for each value halve the work on what neighbouring threads have in common"
        return Width(2 * lanes, reason, (lanes, *rivals)), vector
    has_bytes = any(node.attr.type.size < 4 for node in accesses)
    if (waits or has_bytes) and len(nodes) <= _MOST_NODES_TO_TRY_TWO_REGISTERS[is_narrow]:
        rivals.insert(len(rivals) * scatters, 2 * lanes)
    return Width(lanes, "one register for each 32-bit value", tuple(rivals)), vector
