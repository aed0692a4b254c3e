"""Writes, for one signature, the Python function that packs arguments which need no conversion.

A loop over the parameters would cost several times the whole of a small launch.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import memory
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.devices.memory import Shape
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayLikeType, ArrayType, is_composite_type
from treadle._core.types.structs import Struct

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


@functools.lru_cache(256)
def _numpy_extents(t: ArrayType, dtype: np.dtype, shape: Shape, strides: Shape) -> bytes | None:
    stored, n = layout.numpy_dtype(t.dtype), t.ndim
    inner = memory.contiguous_strides(stored.shape, stored.base.itemsize)
    fits = dtype == stored.base and len(shape) >= n and (shape[n:], strides[n:]) == (stored.shape, inner)
    return layout.pack_extents(shape[:n], strides[:n]) if fits and 0 not in shape else None


@functools.lru_cache(256)
def _tensor_extents(t: ArrayType, dtype: Any, shape: Shape, steps: Shape) -> bytes | None:
    stored = layout.numpy_dtype(t.dtype).base
    if isinstance(t.dtype, Struct) or str(dtype) != f"torch.{layout.scalar_type_of(t.dtype).__name__}":
        return None
    return _numpy_extents(t, stored, tuple(shape), tuple(step * stored.itemsize for step in steps))


def _describe_numpy(t: ArrayType, data: np.ndarray, is_written: bool) -> bytes | None:
    """The descriptor of a NumPy array. It is None, which `struct` refuses, unless the array is plain."""
    extents = _numpy_extents(t, data.dtype, data.shape, data.strides)
    address, is_read_only = data.__array_interface__["data"]
    return None if extents is None or (is_written and is_read_only) else layout.POINTERS.pack(address, 0) + extents


def _describe_tensor(t: ArrayType, tensor: Any) -> bytes | None:
    """The same for a tensor of PyTorch. One that has no plain memory raises RuntimeError."""
    extents, address = _tensor_extents(t, tensor.dtype, tensor.shape, tensor.stride()), tensor.data_ptr()
    is_plain = address and tensor.is_cpu and not tensor.is_neg()
    return layout.POINTERS.pack(address, 0) + extents if extents and is_plain else None


class _Writer:
    def __init__(self, device: Device, written: Collection[str]) -> None:
        self.written = written
        self.lines: list[str] = []
        self.values: list[str] = []
        self.format = ""
        self.size = 0
        self.names: dict[str, Any] = {
            "array": array,
            "device": device,
            "errors": (AttributeError, OverflowError, RuntimeError, TypeError, ValueError, struct.error),
            "pack_slowly": layout.pack,
            "tensors": ("Tensor", "Parameter"),
            "ndarray": np.ndarray,
            "describe_numpy": _describe_numpy,
            "describe_tensor": _describe_tensor,
            "sequences": (tuple, list),
            "truths": (bool, int, np.bool_, scalars.bool),
        }

    def add(self, variable: str, path: str, t: Any, offset: int) -> None:
        wanted = f"t_{variable}"
        self.names[wanted] = t
        if isinstance(t, Struct) and not t.is_opaque:
            self.lines.append(f"if {variable}._struct_ is not {wanted} and {variable}._struct_ != {wanted}: return")
            for position, (name, at) in enumerate(layout.field_offsets(t).items()):
                self.lines.append(f"{variable}_{position} = {variable}.{name}")
                self.add(f"{variable}_{position}", f"{path}.{name}", t.fields[name], offset + at)
            return
        size = layout.size_of(t)
        code, value = f"{size}s", variable
        if isinstance(t, ArrayLikeType):
            kind = "writable_type" if path in self.written else "array_type"
            fits = f"{variable}.{kind} is {wanted} and {variable}.device is device"
            self.lines += [
                f"if type({variable}) is array and {fits}: {variable} = {variable}.descriptor",
                f"elif {variable} is None: {variable} = b''",  # `struct` pads it with zeros.
            ]
            if isinstance(t, ArrayType) and self.names["device"].is_cpu:
                both = f"{wanted}, {variable}"
                self.lines += [
                    f"elif type({variable}) is ndarray: {variable} = describe_numpy({both}, {path in self.written})",
                    f"elif type({variable}).__name__ in tensors: {variable} = describe_tensor({both})",
                ]
            self.lines += [f"elif {fits}: {variable} = {variable}.descriptor", "else: return"]
        elif isinstance(t, Struct):
            self.lines += [
                f"if {variable} is None: {variable} = b''",
                f"elif {variable}._struct_ is not {wanted} or {variable}.device is not device: return",
                f"else: {variable} = {variable}.descriptor",
            ]
        elif is_composite_type(t):
            self.lines += [
                f"if type({variable}) in sequences: {variable} = {wanted}._packer_.pack(*{variable})",
                f"elif {variable}._canonical_ is not {wanted}: return",
                f"else: {variable} = {variable}._data.tobytes()",
            ]
        elif t is scalars.bfloat16:
            value = f"pack_slowly({wanted}, {variable})"
        else:
            code = t._format_
            if t is scalars.bool:  # `struct` would take anything for a truth value.
                self.lines.append(f"if type({variable}) not in truths: return")
        self.format += f"{offset - self.size}x{code}"
        self.size = offset + size
        self.values.append(value)
