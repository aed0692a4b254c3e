"""Writes, for one signature, the Python function that packs arguments which need no conversion.

A loop over the parameters would cost several times the whole of a small launch.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from treadle.runtime.device import Device
from treadle.types import layout, scalars
from treadle.types.annotations import ArrayLikeType, is_composite_type
from treadle.types.structs import Struct

Packer = Callable[[Sequence[Any]], bytes | None]


def make_packer(parameters: Mapping[str, Any], device: Device, written: Collection[str]) -> Packer:
    """A function from arguments to their bytes. It gives None if any of them needs a closer look."""
    writer = _Writer(device, written)
    offsets, size = layout.lay_out(parameters.values())
    variables = [f"a{position}" for position in range(len(parameters))]
    for variable, (name, t), offset in zip(variables, parameters.items(), offsets, strict=True):
        writer.add(variable, name, t, offset)
    writer.names["pack"] = struct.Struct(f"={writer.format}{size - writer.size}x").pack
    body = (f"[{', '.join(variables)}] = args", *writer.lines, f"return pack({', '.join(writer.values)})")
    lines = "\n        ".join(body)
    exec(f"def packer(args):\n    try:\n        {lines}\n    except errors:\n        return None", writer.names)
    return writer.names["packer"]


class _Writer:
    def __init__(self, device: Device, written: Collection[str]) -> None:
        self.written = written
        self.lines: list[str] = []
        self.values: list[str] = []
        self.format = ""
        self.size = 0
        self.names: dict[str, Any] = {
            "device": device,
            "errors": (AttributeError, OverflowError, TypeError, ValueError, struct.error),
            "pack_slowly": layout.pack,
        }

    def add(self, variable: str, path: str, t: Any, offset: int) -> None:
        wanted = f"t_{variable}"
        self.names[wanted] = t
        if isinstance(t, Struct):
            self.lines.append(f"if {variable}._struct_ is not {wanted} and {variable}._struct_ != {wanted}: return")
            for position, (name, at) in enumerate(layout.field_offsets(t).items()):
                self.lines.append(f"{variable}_{position} = {variable}.{name}")
                self.add(f"{variable}_{position}", f"{path}.{name}", t.fields[name], offset + at)
            return
        size = layout.size_of(t)
        code, value = f"{size}s", variable
        if isinstance(t, ArrayLikeType):
            kind = "writable_type" if path in self.written else "array_type"
            self.lines += [
                f"if {variable} is None: {variable} = b''",  # `struct` pads it with zeros.
                f"elif {variable}.{kind} is not {wanted} or {variable}.device is not device: return",
                f"else: {variable} = {variable}.descriptor",
            ]
        elif is_composite_type(t):
            self.lines.append(f"if {variable}._canonical_ is not {wanted}: return")
            value = f"{variable}._data.tobytes()"
        elif t is scalars.bfloat16:
            value = f"pack_slowly({wanted}, {variable})"
        else:
            code = t._format_
            if t is scalars.bool:  # `struct` would take anything for a truth value.
                self.lines.append(f"if {variable} is not True and {variable} is not False: return")
        self.format += f"{offset - self.size}x{code}"
        self.size = offset + size
        self.values.append(value)
