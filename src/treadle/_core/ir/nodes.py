"""The IR's data structures: typed SSA with structured control flow.

`primitives.py` lists the operations. Those that own regions are:

    if(condition) then else    Runs one region; its yields are the results.
    loop(initial...) body      The body's parameters start at `initial` and continue with its yields, until a
                               `break_if(condition, results...)` directly in the body, or an exit, ends the loop.
    scope() body               Runs once; its yields are the results.
    parallel(counts...) body   The block shares out one run of the body for each int32 index below `counts`, in any
                               order, between two barriers. Each result combines that yield of all runs. The counts
                               are the same in every lane. Nothing cooperative is inside. See `Parallel`.

A region with a `target` does not yield to its own node. It *exits*: the enclosing loop or scope whose body is `target`
ends at once, with the yields as its results. `passes.normalize_exits` rewrites exits and scopes into `if` and
`break_if`, so that later passes and the back ends never meet them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from treadle._core.ir.primitives import OPERATIONS, Primitive
from treadle._core.ir.scalars import Number, ScalarType


class Location(NamedTuple):
    """A line of the user's source. Library code has none, and takes that of the call when it is inlined."""

    file: str
    line: int
    text: str = ""


class Value:
    """A node's result, a region's parameter, or a constant (which belongs to no region)."""

    __slots__ = ("const", "node", "type", "undefined")

    def __init__(self, type: Any, node: Node | None = None, const: Number = None, undefined: bool = False) -> None:
        self.type = type  # a ScalarType or a BufferType
        self.node = node
        self.const = const
        self.undefined = undefined  # a constant that is never observed, so any value may replace it


class Region:
    __slots__ = ("nodes", "open", "params", "target", "yields")

    def __init__(self, parameter_types: Sequence[Any] = ()) -> None:
        self.params = [Value(type) for type in parameter_types]
        self.nodes: list[Node] = []
        self.yields: list[Value] = []
        self.target: Region | None = None
        self.open = False  # a builder is inside it, so its values may be reused

    def walk(self) -> Iterator[Node]:
        """Every node in here, at any depth, in program order."""
        pending = self.nodes[::-1]
        while pending:
            node = pending.pop()
            yield node
            if node.regions:
                for region in reversed(node.regions):
                    pending += region.nodes[::-1]


class Node:
    __slots__ = ("args", "attr", "location", "op", "regions", "results")

    def __init__(
        self,
        op: str,
        args: Sequence[Value],
        result_types: Sequence[Any],
        attr: Any = None,
        regions: Sequence[Region] = (),
        location: Location | None = None,
    ) -> None:
        self.op = op
        self.args = list(args)
        self.results: list[Value] = []
        for type in result_types:  # quicker than a comprehension, for the usual one
            self.results.append(Value(type, self))
        self.attr = attr
        self.regions = regions
        self.location = location

    @property
    def primitive(self) -> Primitive:
        return OPERATIONS[self.op]


def nodes_within(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes and all that their regions hold."""
    for node in nodes:
        yield node
        for region in node.regions:
            yield from region.walk()


class Function:
    """Its body's parameters and yields are the function's.

    `inline=False` keeps it out of line. `rare` adds that calls hardly ever happen, so small code beats fast code.

    `adjoint` and `replay`, where set, build a function on demand. The first replaces the automatic derivative: it takes
    the parameters and then an adjoint for each result, and gives an adjoint for each parameter. The second stands in
    for this function when the backward pass runs it again.
    """

    __slots__ = ("adjoint", "body", "inline", "name", "rare", "replay")

    def __init__(self, name: str, body: Region, inline: bool | None = None, rare: bool = False) -> None:
        self.name = name
        self.body = body
        self.inline = inline
        self.rare = rare
        self.adjoint: Callable[[], Function] | None = None
        self.replay: Callable[[], Function] | None = None


class ArrayParameter(NamedTuple):
    """An array among a kernel's arguments; the integers are positions in the kernel's parameter list."""

    name: str  # as the user would write it: "x", "bodies.torque"
    element_size: int
    data: int
    grad: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Kernel(NamedTuple):
    """A function without results whose scalar parameters lie at `offsets` in the packed arguments."""

    function: Function
    offsets: tuple[int, ...]
    arrays: tuple[ArrayParameter, ...]
    remarks: tuple[tuple[Location | None, str], ...] = ()  # for `wp.explain`

    @property
    def argument_bytes(self) -> int:
        """Up to the end of the last parameter."""
        params = self.function.body.params
        return max((offset + param.type.size for offset, param in zip(self.offsets, params, strict=True)), default=0)


class ArrayView(NamedTuple):
    """An array descriptor as a group of scalars: two pointers, int32 extents, and int64 strides in bytes."""

    data: Value
    grad: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]


class Access(NamedTuple):
    """The attribute of `load`, `store` and `atomic`: `count` adjacent scalars of `type` in one array element."""

    name: str  # of the array, for messages
    ndim: int
    type: ScalarType
    count: int  # type: ignore[assignment]
    operation: str = ""  # of an atomic: add, min, max, and, or, xor, exch, cas
    checked: bool = True  # False: the indices are known to lie in [0, extent)


class AccessOperands(NamedTuple):
    """The arguments of a `load`, `store` or `atomic`, by role."""

    array: ArrayView
    offset: Value  # int32 bytes from the start of the element
    indices: tuple[Value, ...]  # int32 or int64; negative ones count from the end
    values: tuple[Value, ...]  # for "cas": the expected values, then the new ones

    @staticmethod
    def of(node: Node) -> AccessOperands:
        args, n = tuple(node.args), node.attr.ndim
        array = ArrayView(args[0], args[1], args[3 + n : 3 + 2 * n], args[3 + 2 * n : 3 + 3 * n])
        return AccessOperands(array, args[2], args[3 : 3 + n], args[3 + 3 * n :])

    def flatten(self) -> list[Value]:
        array = self.array
        return [array.data, array.grad, self.offset, *self.indices, *array.shape, *array.strides, *self.values]


class Parallel(NamedTuple):
    """The attribute of `parallel`.

    Without `owned`, every run is made, and what the body uses from outside is the same in every lane. With it, the
    n-th run in row-major order belongs to lane `n % block_dim`: it sees that lane's values, and is left out if the
    lane is not there.

    Each reduction is "add", "mul", "min", "max", "and" or "or", which give all lanes one result, or "own", which
    gives each lane the sum over the runs that it made.

    With `product`, the loop is a whole matrix product, which a back end may lower as one operation: each run has an
    inner loop that sums one element, in any order. It is the precision, "default", or "tf32" if float32 factors may be
    rounded to that. The body remains the meaning, so passes need not know of this.
    """

    reductions: tuple[str, ...] = ()
    owned: bool = False
    product: str = ""


class Check(NamedTuple):
    """The attribute of `check`. `message` is a `str.format` template for the other arguments, up to 8 integers."""

    kind: str  # a key of `faults.ERROR_CLASSES`; "index" checks go when `check_bounds` is off
    message: str
