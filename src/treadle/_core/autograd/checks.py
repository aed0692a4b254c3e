"""Compares gradients with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

import treadle as wp
from treadle._core.autograd.jacobians import (
    Matrices,
    by_backward_passes,
    by_differences,
    by_tangents,
    second_derivatives,
)
from treadle._core.autograd.plots import jacobian_plot
from treadle._core.autograd.subjects import Mask, Subject, is_differentiable
from treadle._core.errors import ArgumentValueError
from treadle._core.runtime.tape.launches import RecordedLaunch


def gradcheck(
    function: wp.Kernel | Callable[..., Any],
    dim: Any = None,
    inputs: Sequence[Any] | None = None,
    outputs: Sequence[Any] | None = None,
    *,
    eps: float = 1e-4,
    atol: float = 1e-3,
    rtol: float = 1e-2,
    raise_exception: bool = True,
    input_output_mask: Mask = None,
    device: wp.DeviceLike = None,
    max_blocks: int = 0,
    block_dim: int | None = None,
    max_inputs_per_var: int = -1,
    max_outputs_per_var: int = -1,
    plot_relative_error: bool = False,
    plot_absolute_error: bool = False,
    show_summary: bool = True,
    restore_inputs: bool = True,
    forward_mode: bool = False,
    second_order: bool = False,
) -> bool:
    """Whether each entry of `jacobian` is within `atol + rtol * abs(d)` of the entry `d` of `jacobian_fd`.

    `forward_mode` checks `Tape.jvp` as well. `second_order` checks `Tape.hvp`, for a weighted sum of the outputs,
    against differences of its gradient.

    A NaN fails. With `raise_exception`, a failure is a `ValueError` that names the worst entry.
    """
    settings = {"device": device, "max_blocks": max_blocks, "block_dim": block_dim}
    subject = Subject(function, dim, inputs, outputs, restore_inputs, **settings)
    exact, names = by_backward_passes(subject, input_output_mask, max_outputs_per_var)
    rough, _ = by_differences(subject, input_output_mask, max_inputs_per_var, eps)
    if not exact:
        raise ArgumentValueError(f"nothing of '{names.key}' can be checked: no selected output has requires_grad=True")
    rows, columns = (slice(limit if limit > 0 else None) for limit in (max_outputs_per_var, max_inputs_per_var))
    first = _Comparison("backward", names.input_labels, names.output_labels, atol, rtol)
    first.compare(exact, rough, (rows, columns))
    comparisons = [first]
    if forward_mode:
        comparisons.append(_Comparison("forward", names.input_labels, names.output_labels, atol, rtol))
        comparisons[-1].compare(by_tangents(subject, input_output_mask, max_inputs_per_var), rough, (rows, columns))
    if second_order:
        gradients = [f"{label}.grad" for label in names.input_labels]
        comparisons.append(_Comparison("hvp", names.input_labels, gradients, atol, rtol))
        hessians = second_derivatives(subject, input_output_mask, max_inputs_per_var, eps)
        comparisons[-1].compare(*hessians, (slice(None), columns))
    if show_summary:
        print(f"Gradient check of '{names.key}'")
        for comparison in comparisons:
            comparison.print()
    for is_wanted, errors, kind in (
        (plot_relative_error, first.relative, "relative"),
        (plot_absolute_error, first.absolute, "absolute"),
    ):
        if is_wanted:
            jacobian_plot(errors, names, title=f"{names.key} kernel Jacobian {kind} error")
    failures = [failure for comparison in comparisons for failure in comparison.failures]
    if failures and raise_exception:
        raise ValueError(f"the gradient of '{names.key}' fails its check: " + "; ".join(failures))
    return not failures


class _Comparison:
    """Of the matrices that one method gives with those from finite differences."""

    def __init__(self, method: str, inputs: Sequence[str], outputs: Sequence[str], atol: float, rtol: float) -> None:
        self.method, self.inputs, self.outputs, self.atol, self.rtol = method, inputs, outputs, atol, rtol
        self.absolute: Matrices = {}
        self.relative: Matrices = {}
        self.failures: list[str] = []
        self.rows = [("input", "output", "worst at", method, "differences", "max abs error", "max rel error", "result")]

    def compare(self, exact: Matrices, rough: Matrices, computed: tuple[slice, slice]) -> None:
        for pair in (pair for pair, matrix in exact.items() if matrix.size):
            ours, theirs = exact[pair][computed], rough[pair][computed]
            with np.errstate(invalid="ignore"):
                error = self.absolute[pair] = np.abs(ours - theirs)
                relative = self.relative[pair] = error / np.maximum(np.abs(theirs), np.finfo(np.float32).eps)
                excess = np.nan_to_num(error - self.atol - self.rtol * np.abs(theirs), nan=np.inf)
            worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
            given, result = self.inputs[pair[0]], self.outputs[pair[1]]
            own, expected, *errors = (f"{x:.6g}" for x in (ours[worst], theirs[worst], error.max(), relative.max()))
            verdict = "FAIL" if excess[worst] > 0 else "pass"
            self.rows.append((given, result, str(worst), own, expected, errors[0], errors[1], verdict))
            if excess[worst] > 0:
                self.failures.append(
                    f"the derivative of scalar {worst[0]} of '{result}' by scalar {worst[1]} of '{given}' is {own}"
                    f"{' in forward mode' * (self.method == 'forward')}, but finite differences give {expected}"
                )

    def print(self) -> None:
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=True)]
        for row in self.rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())


def gradcheck_tape(
    tape: wp.Tape,
    *,
    eps: float = 1e-4,
    atol: float = 1e-3,
    rtol: float = 1e-2,
    raise_exception: bool = True,
    input_output_masks: Mapping[str, Mask] | None = None,
    blacklist_kernels: Collection[str] | None = None,
    whitelist_kernels: Collection[str] | None = None,
    max_inputs_per_var: int = -1,
    max_outputs_per_var: int = -1,
    plot_relative_error: bool = False,
    plot_absolute_error: bool = False,
    show_summary: bool = True,
    reverse_launches: bool = False,
    skip_to_launch_index: int = 0,
    forward_mode: bool = False,
    second_order: bool = False,
) -> bool:
    """`gradcheck` of each launch on a tape that passes a gradient, at the values that its arrays hold now.

    Masks and the two lists go by the keys of kernels. Kernels with `enable_backward=False` are left out.
    """
    passed = True
    for step in tape.launches[:: -1 if reverse_launches else 1][skip_to_launch_index:]:
        if not isinstance(step, RecordedLaunch):
            continue
        kernel, dim, max_blocks, _, _, device, block_dim, _ = step
        is_chosen = kernel.key in (whitelist_kernels or [kernel.key]) and kernel.key not in (blacklist_kernels or ())
        inputs, outputs = _split_arguments(step)
        if (
            is_chosen
            and kernel.option("enable_backward")
            and all(any(map(is_differentiable, a)) for a in (inputs, outputs))
        ):
            passed &= gradcheck(
                kernel,
                dim,
                inputs,
                outputs,
                eps=eps,
                atol=atol,
                rtol=rtol,
                raise_exception=raise_exception,
                input_output_mask=(input_output_masks or {}).get(kernel.key),
                device=device,
                max_blocks=max_blocks,
                block_dim=block_dim,
                max_inputs_per_var=max_inputs_per_var,
                max_outputs_per_var=max_outputs_per_var,
                plot_relative_error=plot_relative_error,
                plot_absolute_error=plot_absolute_error,
                show_summary=show_summary,
                forward_mode=forward_mode,
                second_order=second_order,
            )
    return passed


def _split_arguments(step: RecordedLaunch) -> tuple[list[Any], list[Any]]:
    """A launch that gave all its arguments as inputs has its outputs from the first array that it only writes."""
    inputs, count = step.inputs, len(step[3])
    if not step[4]:
        outputs = inputs.traffic.writes.keys() - inputs.traffic.reads.keys()
        count = next((n for n, name in enumerate(inputs.kernel.parameters) if name in outputs), count)
    return inputs.args[:count], inputs.args[count:]
