"""Finds how each value differs between neighbouring threads, which run as the lanes of one vector.

A value with a *stride* is `lane 0's value + lane * stride` in all lanes that are running; stride 0 is *uniform*.
The others are *varying*. For some of those there is a *likely* stride, which holds away from the edges of a clamped or
wrapped index and is worth testing for at run time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from treadle._core.ir import I32, BufferType, Node, Region, Value

Stride = int | None
_LARGEST_STRIDE = 1 << 16  # keeps lane * stride far from overflowing
_SHORTEST_PERIOD = 16  # an index that wraps more often than this is not contiguous for a whole vector


class Uniformity:
    def __init__(self, body: Region, given: Mapping[Value, Stride]) -> None:
        """`given` has the strides of parameters and `tid`s. The others, and values from outside, are uniform."""
        self.strides = dict(given)
        self.guesses: dict[Value, Stride] = {}
        self.divergent: set[Node] = set()  # branches and loops that lanes leave in different ways
        self.changed = True
        while self.changed:
            self.changed = False
            self.region(body)

    def stride(self, value: Value) -> Stride:
        return self.strides.get(value, 0)

    def likely(self, value: Value) -> Stride:
        stride = self.strides.get(value, 0)
        return self.guesses.get(value) if stride is None else stride

    def uniform(self, *values: Value) -> bool:
        for value in values:  # noqa: SIM110 (a generator is slower, and this is asked very often)
            if self.strides.get(value, 0) != 0:
                return False
        return True

    def region(self, region: Region) -> None:
        strides, guesses = self.strides, self.guesses
        for node in region.nodes:
            op = node.op
            if op == "if":
                self.branch(node)
            elif op == "loop":
                self.loop(node)
            elif node.results and op != "tid":
                stride = guess = None
                if op in ("select", "lowest_lane") or not self._has_wild_argument(node):
                    stride = self.derive(node, [strides.get(arg, 0) for arg in node.args])
                    guess = self.guess(node) if stride is None else None
                for result in node.results:
                    strides[result], guesses[result] = stride, guess

    def _has_wild_argument(self, node: Node) -> bool:
        """One without even a likely stride. That settles most nodes of a large kernel."""
        for arg in node.args:  # noqa: SIM110 (as in `uniform`)
            if self.strides.get(arg, 0) is None and self.guesses.get(arg) is None:
                return True
        return False

    def derive(self, node: Node, args: list[Stride]) -> Stride:
        op = node.op
        if op == "lowest_lane":
            return 0
        if (
            None in args
            or op in ("buffer_new", "buffer_insert", "atomic", "native")
            or (op == "call" and not node.attr.rare)
        ):
            return None
        if not any(args):
            return 0
        if node.results[0].type is not I32:
            return None
        if op == "select" and args[0] == 0 and args[1] == args[2]:
            return args[1]
        return linear_stride(node, args)

    def guess(self, node: Node) -> Stride:
        op, args = node.op, [self.likely(arg) for arg in node.args]
        if op == "select":
            return _likeliest(args[1:]) if args[0] == 0 or any(args[1:]) else None
        if None in args or not args or (node.primitive.effect != "pure" and op != "load") or op.startswith("buffer"):
            return None
        if not any(args):
            return 0
        if not node.results[0].type.is_int:
            return None
        if op in ("min", "max", "cast"):
            return _likeliest(args)
        if op in ("rem", "and", "div", "floordiv", "shr") and args == [1, 0]:
            operand = node.args[1].const
            period = None if operand is None else 1 << (operand & 31) if op == "shr" else operand + (op == "and")
            if period is None or period >= _SHORTEST_PERIOD:
                return int(op in ("rem", "and"))
        return linear_stride(node, args)

    def merge(self, result: Value, incoming: Sequence[Value], divergent: bool) -> None:
        defined = [value for value in incoming if not value.undefined]
        strides = {self.stride(value) for value in defined} or {0}
        same = len(strides) == 1 and not divergent and not isinstance(result.type, BufferType)
        self.strides[result] = strides.pop() if same else None
        self.guesses[result] = (_likeliest([self.likely(value) for value in defined]) or None) if defined else None

    def branch(self, node: Node) -> None:
        for arm in node.regions:
            self.region(arm)
        if not self.uniform(node.args[0]):
            self.divergent.add(node)
        for result, *incoming in zip(node.results, *(arm.yields for arm in node.regions), strict=True):
            self.merge(result, incoming, node in self.divergent and not any(value.undefined for value in incoming))

    def loop(self, node: Node) -> None:
        body = node.regions[0]
        for param, initial in zip(body.params, node.args, strict=True):
            # Start from the initial value and only ever give up, so that repeating the analysis ends.
            stride = None if isinstance(param.type, BufferType) else self.stride(initial)
            if self.strides.setdefault(param, stride) != stride and not initial.undefined:
                self.strides[param] = None
        self.region(body)
        for param, following in zip(body.params, body.yields, strict=True):
            if self.strides[param] not in (None, self.stride(following)) and not following.undefined:
                self.strides[param] = None
                self.changed = True
        breaks = [inner.args for inner in body.nodes if inner.op == "break_if"]
        if not self.uniform(*(args[0] for args in breaks)):
            self.divergent.add(node)
        for position, result in enumerate(node.results, 1):
            self.merge(result, [args[position] for args in breaks], node in self.divergent)


def linear_stride(node: Node, args: Sequence[Stride]) -> Stride:
    """The stride of an integer operation that is linear in operands with the strides `args`."""
    op, stride = node.op, None
    if None in args or not args:
        return None
    first, last = args[0] or 0, args[-1] or 0
    constant = node.args[-1].const
    if op in ("add", "sub"):
        stride = first + last if op == "add" else first - last
    elif op == "neg":
        stride = -first
    elif op in ("mul", "shl") and constant is not None:
        stride = first * constant if op == "mul" else first << (constant & 31)
    return stride if stride is not None and abs(stride) <= _LARGEST_STRIDE else None


def _likeliest(strides: Sequence[Stride]) -> Stride:
    """Of a choice between an index and a bound, expect the index."""
    moving = set(strides) - {0}
    return moving.pop() if len(moving) == 1 else None if moving else 0
