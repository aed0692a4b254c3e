"""Jacobians by backward passes, and by finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import treadle as wp
from treadle._core.autograd.plots import jacobian_plot
from treadle._core.autograd.subjects import FunctionMetadata, Mask, Pair, Subject, numbers, set_numbers
from treadle._core.errors import ArgumentValueError
from treadle._core.runtime.tape.launches import RecordedLaunch
from treadle._core.types import layout

Matrices = dict[Pair, np.ndarray]


def _count(size: int, limit: int) -> int:
    return min(size, limit) if limit > 0 else size


def _blank(subject: Subject, outputs: Sequence[Any], mask: Mask) -> Matrices:
    pairs = subject.pairs(outputs, mask)
    return {(i, o): np.full((numbers(outputs[o]).size, numbers(subject.inputs[i]).size), np.nan) for i, o in pairs}


def by_backward_passes(subject: Subject, mask: Mask, most_rows: int) -> tuple[Matrices, FunctionMetadata]:
    with subject.preserved():
        with wp.Tape() as tape:
            outputs = subject.run()
        for step in tape.launches:
            if isinstance(step, RecordedLaunch) and step.passes_gradient and not step[0].option("enable_backward"):
                raise ArgumentValueError(f"kernel '{step[0].key}' has enable_backward=False, so it has no Jacobian")
        matrices = _blank(subject, outputs, mask)
        tape.backward()  # Shows the tape every gradient, so that `zero` clears what earlier work left in them.
        for o in dict.fromkeys(o for _, o in matrices):
            size = numbers(outputs[o]).size
            blocks = [(subject.inputs[i], matrix) for (i, output), matrix in matrices.items() if output == o]
            for row in range(_count(size, most_rows)):
                tape.zero()
                for given, _ in blocks:
                    given.grad.zero_()
                set_numbers(outputs[o].grad, np.eye(1, size, row))
                tape.backward()
                for given, matrix in blocks:
                    matrix[row] = numbers(given.grad)
        tape.zero()
    return matrices, subject.metadata(len(outputs))


def by_tangents(subject: Subject, mask: Mask, most_columns: int) -> Matrices:
    with subject.preserved():
        with wp.Tape() as tape:
            outputs = subject.run()
        matrices = _blank(subject, outputs, mask)
        for (i, o), matrix in matrices.items():
            for column in range(_count(matrix.shape[1], most_columns)):
                tangents = tape.jvp({subject.inputs[i]: _unit(subject.inputs[i], column)})
                matrix[:, column] = numbers(tangents[outputs[o]]) if outputs[o] in tangents else 0
    return matrices


def _unit(like: Any, position: int) -> Any:
    unit = wp.empty(like.shape, like.dtype, like.device)
    set_numbers(unit, np.eye(1, numbers(like).size, position))
    return unit


def second_derivatives(subject: Subject, mask: Mask, most_columns: int, eps: float) -> tuple[Matrices, Matrices]:
    """By pairs of inputs, the Hessian of a weighted sum of the outputs: from `hvp`, and from differences."""

    def record() -> tuple[wp.Tape, dict[Any, Any]]:
        with wp.Tape() as tape:
            outputs = subject.run()
        random, weights = np.random.default_rng(0), {}
        for o in dict.fromkeys(o for _, o in subject.pairs(outputs, mask)):
            weights[outputs[o]] = wp.empty(outputs[o].shape, outputs[o].dtype, outputs[o].device)
            set_numbers(weights[outputs[o]], random.uniform(0.5, 1.5, numbers(outputs[o]).size))
        return tape, weights

    def gradients() -> dict[int, np.ndarray]:
        tape, weights = record()
        tape.backward()  # As in `by_backward_passes`.
        tape.zero()
        tape.backward(grads=weights)
        return {i: numbers(subject.inputs[i].grad) for i in chosen}

    with subject.preserved():
        chosen = dict.fromkeys(i for i, _ in subject.pairs(subject.run(), mask))
        sizes = {i: numbers(subject.inputs[i]).size for i in chosen}
        exact, rough = ({(i, k): np.full((sizes[k], sizes[i]), np.nan) for i in chosen for k in chosen} for _ in "ab")
        columns = [(i, column) for i in chosen for column in range(_count(sizes[i], most_columns))]
        subject.reset()
        tape, weights = record()
        for i, column in columns:
            products = tape.hvp(weights, {subject.inputs[i]: _unit(subject.inputs[i], column)})
            for k in chosen:
                exact[i, k][:, column] = numbers(products[subject.inputs[k]])
        for i, column in columns:
            for k, slopes in _difference(subject, subject.inputs[i], column, eps, gradients).items():
                rough[i, k][:, column] = slopes
    return exact, rough


def _difference(
    subject: Subject, given: Any, column: int, eps: float, measure: Callable[[], dict[int, np.ndarray]]
) -> dict[int, np.ndarray]:
    """The central difference quotient of what `measure` runs the subject for, by one scalar of an input."""
    if not eps > 0:
        raise ArgumentValueError(f"eps must be positive, got {eps}")

    def probe(step: float) -> tuple[float, dict[int, np.ndarray]]:
        """The input as it is after rounding, and the measurements."""
        subject.reset()
        flat = numbers(given)
        original = flat[column]
        flat[column] += step
        set_numbers(given, flat)
        moved, values = numbers(given)[column], measure()
        flat = numbers(given)
        flat[column] += original - moved
        set_numbers(given, flat)
        return moved, values

    (low, below), (high, above) = probe(-eps), probe(eps)
    if high == low:
        raise ArgumentValueError(f"eps={eps} is lost in rounding when it is added to the input {low}")
    return {key: (above[key] - below[key]) / (high - low) for key in above}


def by_differences(subject: Subject, mask: Mask, most_columns: int, eps: float) -> tuple[Matrices, FunctionMetadata]:
    def values() -> dict[int, np.ndarray]:
        results = subject.run()
        return {o: numbers(results[o]) for _, o in matrices}

    with subject.preserved():
        outputs = subject.run()
        matrices = _blank(subject, outputs, mask)
        for i in dict.fromkeys(i for i, _ in matrices):
            for column in range(_count(numbers(subject.inputs[i]).size, most_columns)):
                slopes = _difference(subject, subject.inputs[i], column, eps, values)
                for o in (o for given, o in matrices if given == i):
                    matrices[i, o][:, column] = slopes[o]
    return matrices, subject.metadata(len(outputs))


def _as_arrays(subject: Subject, matrices: Matrices, names: FunctionMetadata | None) -> dict[Pair, wp.array]:
    """Plots them if they have names."""
    arrays = {}
    for pair, matrix in matrices.items():
        given = subject.inputs[pair[0]]
        arrays[pair] = wp.array(matrix, layout.scalar_type_of(given._element), device=given.device)
    if names is not None:
        jacobian_plot(arrays, names)
    return arrays


def jacobian(
    function: wp.Kernel | Callable[..., Any],
    dim: Any = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    input_output_mask: Mask = None,
    device: wp.DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_outputs_per_var: int = -1,
    plot_jacobians: bool = False,
    metadata: FunctionMetadata | None = None,
    restore_inputs: bool = True,
) -> dict[Pair, wp.array]:
    """A matrix for each `(input position, output position)` of float arrays that have `requires_grad`.

    `function` is a kernel, which takes `inputs` and then `outputs`, or a function of `inputs` that returns arrays.
    A matrix has a row for each scalar of the output and a column for each scalar of the input. Rows from
    `max_outputs_per_var` on are NaN. `input_output_mask` selects pairs, by names or positions. The arrays are left as
    they were, except for the inputs of a function if `restore_inputs` is false.
    """
    settings = {"device": device, "max_blocks": max_blocks, "block_dim": block_dim}
    subject = Subject(function, dim, inputs, outputs, restore_inputs, **settings)
    matrices, names = by_backward_passes(subject, input_output_mask, max_outputs_per_var)
    return _as_arrays(subject, matrices, (metadata if metadata and metadata.key else names) if plot_jacobians else None)


def jacobian_fd(
    function: wp.Kernel | Callable[..., Any],
    dim: Any = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    input_output_mask: Mask = None,
    device: wp.DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_inputs_per_var: int = -1,
    eps: float = 1e-4,
    plot_jacobians: bool = False,
    metadata: FunctionMetadata | None = None,
    restore_inputs: bool = True,
) -> dict[Pair, wp.array]:
    """As `jacobian`, by central differences with the step `eps`. Columns from `max_inputs_per_var` on are NaN."""
    settings = {"device": device, "max_blocks": max_blocks, "block_dim": block_dim}
    subject = Subject(function, dim, inputs, outputs, restore_inputs, **settings)
    matrices, names = by_differences(subject, input_output_mask, max_inputs_per_var, eps)
    return _as_arrays(subject, matrices, (metadata if metadata and metadata.key else names) if plot_jacobians else None)
