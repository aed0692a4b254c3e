"""The text of `wp.explain` for CUDA."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from treadle._core.cuda.facts import LaunchFacts
from treadle._core.cuda.target import Target
from treadle._core.cuda.translation import Interface, Translation
from treadle._core.ir import Kernel, Location


def _threads(interface: Interface, options: Mapping[str, Any]) -> Iterator[str]:
    yield f"blocks have {options['block_dim']} threads" + ", which cooperate" * (interface.width is not None)
    mapping = interface.mapping
    if mapping is not None and mapping.group > 1:
        yield f"each hardware thread runs {mapping.group} neighbours along axis {mapping.ndim - 1}"
    if mapping is not None and mapping.resident:
        yield f"the grid has at most {mapping.resident} threads for each multiprocessor, which loop over the launch"
    if interface.shared_bytes:
        yield f"a block takes {interface.shared_bytes} bytes of shared memory"
    if interface.records is not None:
        yield "`deterministic` records its atomics, and further launches put them in order"


def explanation(
    kernel: Kernel, options: Mapping[str, Any], target: Target, facts: LaunchFacts, translation: Translation
) -> str:
    notes: dict[Location | None, dict[str, None]] = defaultdict(dict)
    for location, note in (*kernel.remarks, *translation.notes):
        notes[location][note] = None
    general = [*_threads(translation.interface, options), *notes.pop(None, ())]
    if facts.arrays:
        general.insert(0, "for arrays that are contiguous, aligned to 16 bytes and do not overlap")
    if constant := [array.name for array, known in facts.arrays if known.constant]:
        general.append(f"loads from {', '.join(constant)} may use the read-only cache")
    lines = [f"kernel '{kernel.function.name}' on sm_{target.arch}", *(f"  {note}" for note in general)]
    for location in sorted(filter(None, notes)):
        lines.append(f"{os.path.basename(location.file)}:{location.line}: {location.text.strip()}")
        lines += [f"  {note}" for note in notes[location]]
    return "\n".join(lines)
