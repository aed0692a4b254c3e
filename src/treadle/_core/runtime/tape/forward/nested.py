"""A backward pass as a step of another tape.

It takes all the gradients of its tape to new ones, by a linear map that depends on that tape's inputs. The adjoint of
that map is the tape's tangent sweep, and the derivative by the inputs is a product with the Hessian.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle._core.runtime.arrays import copying
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.launch.adjoint.areas import Area
from treadle._core.runtime.launch.adjoint.doubts import refuse_if_reached
from treadle._core.runtime.tape.copies import RecordedCopy
from treadle._core.runtime.tape.forward.curvature import CurvatureSweep
from treadle._core.runtime.tape.forward.shadows import Shadows, copy_of, whole_of, with_gradient
from treadle._core.runtime.tape.forward.steps import Steps, gradient_of
from treadle._core.runtime.tape.forward.tangents import TangentSweep


def give_gradients(arrays: Sequence[array]) -> dict[array, array]:
    """Let their gradients have gradients too, and list both."""
    listed = {}
    for held in arrays:
        gradient = listed[held] = gradient_of(held)
        whole = whole_of(gradient)
        whole.requires_grad = True
        listed[whole] = gradient_of(whole)
        if gradient.grad is None:
            offset = (gradient._ptr or 0) - (whole._ptr or 0)
            gradient._set_grad(whole._view(offset, gradient.shape, gradient.strides, gradient.dtype).grad)
    return listed


def position_of(inner: Sequence[tuple[int, int]], outer: Sequence[tuple[int, int]], count: int) -> int:
    """How many of the outer tape's `count` steps came before the inner tape's. The others list their stretches."""
    ends = (inner[0][0], inner[-1][0]) if inner else (0, 0)
    first, last = (next((steps for clock, steps in outer if clock > end), count) for end in ends)
    if first != last:
        raise RuntimeError(
            "a tape cannot record the backward pass of one with which it has taken turns. Finish that tape in one go"
        )
    return first


class RecordedBackward:
    """Make it once the seeds are in place. `position` is where on the other tape the inputs had their values."""

    __name__ = "backward"

    def __init__(self, steps: Steps, position: int) -> None:
        self._steps, self.position = steps, position
        self.areas = [Area.of_array(gradient) for gradient in steps.gradients]
        self._seeds = {gradient: copy_of(gradient) for gradient in steps.gradients}
        self._products: Shadows | None = None

    def __call__(self) -> None:
        steps, self._products = self._steps, None
        for held in (held for held in steps.written if held.retain_grad):
            refuse_if_reached(
                [Area.of_array(gradient_of(gradient_of(held)))],
                held.device,
                "the gradient has reached one that retain_grad=True has kept, which has no derivative. Record the work "
                "that reads that array on a tape of its own",
            )
        seconds = {gradient: gradient_of(gradient) for gradient in steps.gradients}
        sweep = TangentSweep(steps, is_reversed=True)
        sweep.seed(seconds)
        sweep.run()
        for gradient in dict.fromkeys(whole_of(gradient_of(held)) for held in steps.written):
            copying.transfer(seconds[gradient], sweep.shadows.view(gradient))
        try:
            self._products = CurvatureSweep(sweep).run(self._seeds)
        finally:
            steps.history.scratch.release()

    def add_products(self) -> None:
        products, self._products = self._products, None
        for gradient in self._steps.gradients if products else ():
            assert products is not None
            source = products.view(gradient)
            sides = with_gradient(source, source), with_gradient(gradient, gradient)
            RecordedCopy(*sides, 0, 0, gradient.size, -1).backward(self._steps.history)


def with_products(recorded: Sequence[Any]) -> list[Any]:
    """The steps of a tape, and for each backward pass among them, one that adds to the gradients of its inputs."""
    steps = list(recorded)
    passes = [step for step in steps if isinstance(step, RecordedBackward)]
    for step in sorted(passes, key=lambda step: -step.position):
        steps.insert(step.position, step.add_products)
    return steps
