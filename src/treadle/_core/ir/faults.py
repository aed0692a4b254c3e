"""Turns what a running kernel reports into Python exceptions, the same way for every back end."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from treadle._core.ir.nodes import Access, Check, Location

NOT_FINITE = "floating_point"
"""Its eight values are the lane or else -1, the bits of the result and the operands as float64, and `MILD`."""

MILD = 0x6D696C645F5F5F5F  # as the last of eight values, says that the launch should run to its end

ERROR_CLASSES: dict[str, type[Exception]] = {
    "index": IndexError,
    "zero_division": ZeroDivisionError,
    "assert": AssertionError,
    "value": ValueError,
    NOT_FINITE: FloatingPointError,
    "runtime": RuntimeError,
    "gradient": RuntimeError,  # the only kind that a backward pass checks again
}


def bounds_check(access: Access) -> Check:
    """What an access with a bad index reports. Its values are the indices and then the extents."""
    n, name = access.ndim, access.name.replace("{", "{{").replace("}", "}}")
    indices = ", ".join(f"{{{axis}}}" for axis in range(n))
    extents = ", ".join(f"{{{n + axis}}}" for axis in range(n))
    indices, extents = (indices, f"({extents},)") if n == 1 else (f"({indices})", f"({extents})")
    return Check("index", f"index {indices} is out of bounds for array '{name}' with shape {extents}")


def fault_error(
    check: Check,
    values: Sequence[int],
    location: Location | None,
    function: str,
    thread: Sequence[int],
    unit: str = "thread",
    launch: str = "",
) -> Exception:
    """`thread` is empty for a function that was called from Python. `unit` is what it counts: threads or blocks."""
    message = check.message.format(*([f"{x:.7g}" for x in _floats(values)] if check.kind == NOT_FINITE else values))
    if thread:
        message += f", in {unit} {describe_index(thread)} of kernel '{function}'"
    return ERROR_CLASSES[check.kind](message + describe_location(location) + f"\n{launch}" * bool(launch))


def describe_index(index: Sequence[int]) -> str:
    return str(index[0] if len(index) == 1 else tuple(index))


def describe_location(location: Location | None) -> str:
    """As in a traceback, on lines of its own."""
    if location is None:
        return ""
    return f'\n  File "{location.file}", line {location.line}' + f"\n    {location.text.strip()}" * bool(location.text)


def _floats(values: Sequence[int]) -> tuple[float, ...]:
    return struct.unpack(f"{len(values)}d", struct.pack(f"{len(values)}q", *values))


def has_finite_operands(check: Check, values: Sequence[int]) -> bool:
    """Of a `NOT_FINITE` check. The values that its message does not show are left over from others."""
    return all(math.isfinite(x) for at, x in enumerate(_floats(values)) if at > 1 and f"{{{at}}}" in check.message)
