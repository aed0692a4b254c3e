"""Runs the recorder of a backward pass. `passes/autodiff/journal.py` says what that is."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from treadle._core.passes.autodiff import INDIRECT, JOURNAL, ROWS, Recorder
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.launch.adjoint.areas import Area, neighbourhoods
from treadle._core.runtime.launch.adjoint.packing import Block, Complete, Saved, Snapshots
from treadle._core.runtime.launch.adjoint.snapshots import WORDS
from treadle._core.runtime.launch.adjoint.traffic import Traffic
from treadle._core.types import scalars

if TYPE_CHECKING:
    from treadle._core.runtime.launch.launches import Launch

_ROWS_IN_A_GRAPH = 64  # when no earlier pass has shown how many are needed


def write_journal(
    launch: Launch, traffic: Traffic, recorder: Recorder, saved: Saved, after: Snapshots, complete: Complete | None
) -> array:
    """It starts with the rows that the last pass needed, and runs again if they are too few."""
    device, known = launch.device, traffic.derivatives.journal_rows
    rows = known.get(recorder.kernel.function, _ROWS_IN_A_GRAPH if device.is_capturing else 1)
    while True:
        journal = array(None, WORDS[recorder.cell_size], (rows, math.prod(launch.dim)), device=device)
        needed = array(None, scalars.int32, 1, device=device)
        device.fill(needed.span(), bytes(4))
        block = Block(launch, traffic, recorder.kernel, saved.scratch, [], complete)
        block.set_array(JOURNAL, journal)
        block.set_array(ROWS, needed)
        _record(block, traffic, recorder, saved, after)
        if device.is_capturing:  # Reading beyond the journal is then an error of the backward kernel.
            return journal
        device.synchronize()
        most = needed.list()[0]
        if most <= rows:
            return journal
        rows = known[recorder.kernel.function] = most


def _record(block: Block, traffic: Traffic, recorder: Recorder, saved: Saved, after: Snapshots) -> None:
    for name in recorder.reads - {INDIRECT}:
        block.redirect(name, name, after)
    read = [area for name in recorder.copied for area in traffic.reads.get(name, ())]
    old = [after[area] for area in traffic.reads.get(INDIRECT, ()) if area in after and INDIRECT in recorder.reads]
    written = []
    if INDIRECT in recorder.copied:
        old, written = [saved.before[area] for area in read], traffic.touched(recorder.copied)
    else:  # Arrays that overlap must do so in their copies too.
        hulls = {name: Area.around(traffic.touched([name])) for name in recorder.copied}
        for group in neighbourhoods(hulls.values()):
            whole = Area.around(group)
            room = saved.scratch.lay_out(whole, list(filter(whole.overlaps, read)), saved.before, saved.device)
            for name in (name for name, hull in hulls.items() if hull in group):
                block.move(name, name, *room)
    with saved.turned_back(old, written):
        block.launch()
