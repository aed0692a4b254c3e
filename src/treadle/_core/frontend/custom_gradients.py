"""`wp.func_grad`, `wp.func_replay` and `wp.grad`. `derivatives.py` lowers what the first two declare."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle._core import ir
from treadle._core.errors import ArgumentTypeError, WarpCodegenError
from treadle._core.frontend.calls import Instance, build, call
from treadle._core.frontend.context import builder, current
from treadle._core.frontend.conversions import describe, parts_of, rebuilt, settled
from treadle._core.frontend.definition import Definition
from treadle._core.frontend.functions import Function, Overload, method
from treadle._core.frontend.local_storage import storages_in
from treadle._core.frontend.overloads import choose
from treadle._core.frontend.terms import Term
from treadle._core.frontend.variables import Conflict
from treadle._core.ir.blocks import reachable_nodes, uses_blocks
from treadle._core.ir.derivative import Opaque, is_differentiable
from treadle._core.settings import scopes
from treadle._core.types.annotations import describe_value


def _declarer(decorator: str, forward: Any, slot: str) -> Callable[[Any], Any]:
    if not isinstance(forward, Function) or forward.is_builtin():
        raise ArgumentTypeError(f"@wp.{decorator} takes a @wp.func, got {describe_value(forward)}")

    def declare(func: Any) -> Any:
        if not hasattr(func, "__code__"):
            raise ArgumentTypeError(f"@wp.{decorator}(...) goes on a Python function, got {describe_value(func)}")
        declared = Overload(Definition(func))
        types = list(declared.definition.parameters.values())
        fitting = [
            overload
            for overload in forward.overloads
            for own in [list(overload.definition.parameters.values())]
            if own == (types[: len(own)] if slot == "gradient" else types)
        ]
        if not fitting:
            rule = "begin with" if slot == "gradient" else "have"
            forms = " or ".join(overload.describe(forward.__name__) for overload in forward.overloads)
            raise ArgumentTypeError(f"'{func.__name__}' must {rule} the parameter types of {forms}")
        # A gradient has at least one more parameter, unless the function has no result.
        chosen = max(fitting, key=lambda overload: len(overload.definition.parameters) % max(len(types), 1))
        setattr(chosen, slot, declared)
        scopes.note_change()  # Kernels that were built with the function lack it.
        return func

    return declare


def func_grad(forward_fn: Any) -> Callable[[Any], Any]:
    """Declare the derivative of a `@wp.func`, in place of the automatic one.

    The decorated function takes the same parameters and then an adjoint for each result. It returns nothing, and adds
    to `wp.adjoint[x]` for each parameter `x`.
    """
    return _declarer("func_grad", forward_fn, "gradient")


def func_replay(forward_fn: Any) -> Callable[[Any], Any]:
    """Declare what stands in for a `@wp.func` when the backward pass needs its results again."""
    return _declarer("func_replay", forward_fn, "replay")


def ones(t: Any) -> ir.Value:
    return builder().buffer_new(ones(t.element), t.length) if isinstance(t, ir.BufferType) else builder().const(t, 1)


class Derivative(method):
    """What a kernel can call in place of `func`, which is a function or another of these."""

    def __init__(self, func: Function | Derivative) -> None:
        self.label = f"wp.{type(self).__name__}"
        if not isinstance(func, Function | Derivative):
            raise ArgumentTypeError(f"{self.label} takes a @wp.func or a built-in, got {describe_value(func)}")
        super().__init__(self._lower)
        self.func = func
        self.__name__: str = f"{self.label}({func.__name__})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise WarpCodegenError(f"what {self.label} gives can be called only in a kernel or a @wp.func")

    def _lower(self, *args: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    def arguments(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[Any, Any]:
        """Those of a call of this, as `func` takes them. The keys are positions, or names for those not given so."""
        if isinstance(self.func, Derivative):
            return self.func.arguments(args, keywords)
        converted = choose(self.func, args, keywords).arguments()
        return {at if at < len(args) else name: settled(value) for at, (name, value, _) in enumerate(converted)}

    def subject(self, values: tuple[Any, ...]) -> Instance:
        """`func` for arguments like these."""
        if storages_in(values):
            raise WarpCodegenError(
                f"{self.__name__} cannot take an array that was made in the kernel; make it in the function, or pass "
                "a vector or matrix"
            )
        instance = build(current().session, self.func.__name__, values, lambda *x: (settled(call(self.func, *x)), ()))
        if not any(is_differentiable(result.type) for result in instance.function.body.yields):
            self.refuse_result(instance.result)
        return instance

    def refuse_result(self, result: Any) -> None:
        raise WarpCodegenError(
            f"{self.label} needs a function of floats, but '{self.func.__name__}' gives {describe(result)}"
        )

    def reversed(self, function: ir.Function, holds_arrays: bool = False) -> ir.Function:
        """The adjoint, in a form that can be differentiated again."""
        from treadle._core.passes.autodiff.backward import adjoint_of
        from treadle._core.passes.autodiff.preparation import Purpose

        return adjoint_of(function, current().options.get("block_dim", 1), Purpose.COMPOSITION, holds_arrays)

    def sealed(self, function: ir.Function) -> ir.Function:
        """Of what holds an adjoint: an error for any derivative that reaches it, if reverse mode cannot pass it."""
        has_snippets = any(node.op == "native" for node in reachable_nodes(function))
        if not (has_snippets or uses_blocks(function)):
            return function
        cause = "a snippet" if has_snippets else "tiles"
        refusal = f"{self.__name__}, which has none because it uses {cause}. Write it out in a @wp.func"
        return Opaque(function.name, function.body, refusal)


def _without_tiles(value: Any) -> Any:
    """An adjoint has no memory for the gradient of a tile that it is given."""
    if isinstance(value, tuple):
        return tuple(map(_without_tiles, value))
    if isinstance(value, Term) and value.stays_in_place:
        return Conflict("wp.grad has no derivative by a tile. Pass the array that it is loaded from, or use wp.jvp")
    return value


class grad(Derivative):
    """`wp.grad(f)(x, y)` gives the derivatives of `f` by `x` and by `y`, in a kernel."""

    def _lower(self, *args: Any, **keywords: Any) -> Any:
        values = tuple(self.arguments(args, keywords).values())
        forward = self.subject(values).function
        seeds = [ones(result.type) for result in forward.body.yields]
        parts = builder().call(self.sealed(self.reversed(forward)), [*parts_of(values), *seeds])
        if uses_blocks(forward) and (block_dim := current().options.get("block_dim", 1)) > 1:
            parts = self._for_whole_block(forward, parts_of(values), parts, block_dim)
        found = _without_tiles(rebuilt(values, iter(parts)))
        derivatives = tuple(each for each in found if not isinstance(each, Function))
        if len(derivatives) == 1 and isinstance(derivatives[0], Conflict):
            raise WarpCodegenError(derivatives[0].message)
        return derivatives[0] if len(derivatives) == 1 else derivatives

    def _for_whole_block(
        self, forward: ir.Function, args: Sequence[ir.Value], adjoints: Sequence[ir.Value], block_dim: int
    ) -> list[ir.Value]:
        """The adjoints, with the derivative in place of each that is only a lane's share of it."""
        from treadle._core.passes.autodiff.forward import block_scalars, functions

        prepared = functions.for_tangents(forward)
        shared = block_scalars.block_scalars(prepared, block_dim)
        if shared and functions.has_effects(prepared):
            raise WarpCodegenError(
                f"in a block of several threads, {self.__name__} cannot take a function that both combines a number "
                "with a tile and writes or prints; do that outside it"
            )
        found = {position: block_scalars.gradient(builder(), prepared, args, position) for position in shared}
        return [found.get(position, adjoint) for position, adjoint in enumerate(adjoints)]
