"""`Tape.jvp` and `Tape.hvp`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.tape.forward.curvature import CurvatureSweep
from treadle._core.runtime.tape.forward.replays import Replays, Seeds, Swept
from treadle._core.runtime.tape.forward.steps import Steps, gradient_of
from treadle._core.runtime.tape.forward.tangents import TangentSweep
from treadle._core.runtime.tape.seeds import check_seeds, shaped_like
from treadle._core.types.annotations import describe_value


class Results(Mapping[array, array]):
    """It lists the arrays that the tape has met, and also answers for other views of their memory."""

    def __init__(self, listed: Sequence[array], find: Callable[[array], array | None], missing: str) -> None:
        self._listed, self._find, self._missing = listed, find, missing
        self._found: dict[array, array] = {}

    def __getitem__(self, held: array) -> array:
        if isinstance(held, array) and held not in self._found and (found := self._find(held)) is not None:
            self._found[held] = found
        if not isinstance(held, array) or held not in self._found:
            raise KeyError(f"{describe_value(held)} {self._missing}")
        return self._found[held]

    def __iter__(self) -> Iterator[array]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)


def _by_gradient(steps: Steps, given: Any, what: str) -> dict[array, array]:
    """From a mapping whose keys are arrays of the tape."""
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"expected a dict from arrays to their {what}s, got {describe_value(given)}")
    for held in given:
        if not isinstance(held, array):
            raise ArgumentTypeError(f"only a wp.array can be given a {what}, got {describe_value(held)}")
        if held.grad is None:
            raise ArgumentValueError(f"{held!r} cannot be given a {what}; make it with requires_grad=True")
        if held.size and steps.layout.find(held.grad) is None:
            raise ArgumentValueError(f"{held!r} is given a {what}, but the tape has no step that uses it")
    values = {gradient_of(held): shaped_like(held, value, what) for held, value in given.items() if held.size}
    return {gradient: each if isinstance(each, array) else each.contiguous() for gradient, each in values.items()}


def _tangents(steps: Steps, tangents: Seeds) -> Swept:
    sweep = TangentSweep(steps)
    sweep.seed(tangents)
    sweep.run()
    return Swept(sweep, [sweep.shadows, sweep.ends])


def _products(steps: Steps, starts: Seeds, tangents: Seeds) -> Swept:
    sweep = TangentSweep(steps, is_final=False, is_reversed=True)
    sweep.seed(tangents)
    sweep.run()
    return Swept(sweep, [CurvatureSweep(sweep).run(starts)])


def jvp(replays: Replays, tangents: Any) -> Results:
    steps = replays.steps
    sweep, (shadows, ends) = replays.run(_tangents, _by_gradient(steps, tangents, "tangent"))

    def find(held: array) -> array | None:
        if held.grad is None:
            return ends.view(held) if sweep.knows_output(held) else None
        if steps.layout.find(held.grad) not in steps.written_groups:
            return None
        sweep.require_no_gap([held])
        return shadows.view(held.grad)

    listed = [*steps.written, *(held for held in sweep.outputs if sweep.knows_output(held))]
    return Results(listed, find, "has no tangent: the tape must write it, and it may need requires_grad=True")


def hvp(replays: Replays, loss: Any, tangents: Any) -> Results:
    steps, seeds = replays.steps, loss
    if not isinstance(loss, Mapping):
        copying.require_array(loss, "the loss")
        check_seeds(loss, {})
        seeds = {loss: array(None, loss.dtype, loss.shape, device=loss.device)}
        seeds[loss].fill_(1.0)
    starts = _by_gradient(steps, seeds, "gradient")
    sweep, (products,) = replays.run(_products, starts, _by_gradient(steps, tangents, "tangent"))
    sweep.require_no_gap([held for held in seeds if held.size])

    def find(held: array) -> array | None:
        return None if held.grad is None or products.find(held.grad) is None else products.view(held.grad)

    return Results(steps.inputs, find, "is no input: the tape must read it, and it needs requires_grad=True")
