"""Computes the terms of `terms.py` that a backward pass does not give, by sweeps over a tape of the call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import treadle as wp
from treadle._core.interop.pure.buffers import Arguments, Buffer
from treadle._core.interop.pure.taping import CompleteTape
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.tape.forward.curvature import CurvatureSweep
from treadle._core.runtime.tape.forward.second_tangents import SecondTangentSweep
from treadle._core.runtime.tape.forward.shadows import Shadows
from treadle._core.runtime.tape.forward.steps import Steps, gradient_of
from treadle._core.runtime.tape.forward.tangents import TangentSweep


@wp.kernel(enable_backward=False)
def _add(total: wp.array[Any], part: wp.array[Any]):  # type: ignore[no-untyped-def]
    i = wp.tid()
    total[i] = total[i] + part[i]


def _flat(buffer: Buffer) -> array:
    return buffer.as_array(buffer.scalar, (math.prod(buffer.shape),), read_only=False)


def add_to(total: Buffer, part: Buffer) -> None:
    _accumulate(_flat(total), _flat(part))


def _accumulate(total: array, part: array) -> None:
    wp.launch(_add, total.size, [total, part], device=total.device, record_tape=False)


def add_term(open_slot: int, tape: CompleteTape, item: Arguments) -> None:
    """Add to the buffers in one of the item's slots."""
    arrays = {path: _flat(buffer) for path, buffer in item.buffers.items() if buffer.grad}
    slots = [{gradient_of(arrays[path]): _flat(x) for path, x in slot.items() if path in arrays} for slot in item.slots]
    results = slots.pop(open_slot)
    with tape.sweeping(list(arrays.values())) as steps:
        found = _product(steps, *slots) if open_slot else _tangents(steps, *slots)
        for gradient, result in results.items():
            _accumulate(result, found.view(gradient))


def _tangents(steps: Steps, first: Mapping[array, array], second: Mapping[array, array] | None = None) -> Shadows:
    sweep = TangentSweep(steps) if second is None else SecondTangentSweep(steps, second)
    sweep.seed(first)
    sweep.run()
    return sweep.second.shadows if isinstance(sweep, SecondTangentSweep) else sweep.shadows


def _product(steps: Steps, weights: Mapping[array, array], direction: Mapping[array, array]) -> Shadows:
    sweep = TangentSweep(steps, is_final=False, is_reversed=True)
    sweep.seed(direction)
    sweep.run()
    return CurvatureSweep(sweep).run(weights)
