"""Checks and converts the size and arguments of a launch. Every message about a wrong argument comes from here."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.arrays import cuda_interface, host_data
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import memory
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import HEADER, Device
from treadle._core.settings.option import LaunchArrayAccessMode
from treadle._core.settings.scopes import global_values
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import (
    ArrayBase,
    ArrayType,
    OpaqueValue,
    describe_value,
    is_generic,
    matches,
    type_of,
    type_repr,
)
from treadle._core.types.structs import StructInstance

_MOST_THREADS = 2**62


def check_dim(dim: Any) -> tuple[int, ...]:
    shape = memory.check_shape(dim, "dim")
    if math.prod(shape) > _MOST_THREADS:
        raise ArgumentValueError(f"a launch has at most 2**62 threads, got the dim {shape}")
    return shape


@functools.lru_cache(1024, typed=True)
def pack_dim(*dim: Any) -> bytes:
    """The start of a launch block; nothing for a launch of size zero."""
    shape = check_dim(dim)
    return b"" if 0 in shape else HEADER.pack(len(shape), *shape, *(1,) * (4 - len(shape)))


def about_parameter(error: Exception, name: str, kernel: str) -> Exception:
    """The same kind of error, saying where it happened."""
    kind = ArgumentTypeError if isinstance(error, TypeError) else ArgumentValueError
    return kind(f"argument '{name}' of kernel '{kernel}': {error}")


def complete(kernel: str, parameters: Mapping[str, Any], defaults: Mapping[str, Any], args: Sequence[Any]) -> list[Any]:
    """One value for each parameter, with defaults for the last ones."""
    if len(args) == len(parameters):
        return list(args)
    absent = list(parameters)[len(args) :]
    if len(args) > len(parameters) or not all(name in defaults for name in absent):
        names = f" ({', '.join(parameters)})" if parameters else ""
        count = f"{len(parameters)} argument{'s' * (len(parameters) != 1)}"
        raise ArgumentTypeError(f"kernel '{kernel}' takes {count}{names}, got {len(args)}")
    return [*args, *(defaults[name] for name in absent)]


def infer_type(pattern: Any, value: Any) -> Any:
    """The concrete type that a value gives to a parameter that may be generic."""
    if not is_generic(pattern):
        return pattern
    value = _from_dlpack(pattern, value) if _has_only_dlpack(value) else value
    shared = None if isinstance(value, ArrayBase) else _host_buffer(value)
    t = type_of(value) if shared is None else _buffer_type(pattern, shared, None)
    if is_generic(t) or not matches(pattern, t):
        raise ArgumentTypeError(f"expected {type_repr(pattern)}, got {describe_value(value)}")
    return t


def _buffer_type(pattern: Any, data: np.ndarray, scalar: Any) -> ArrayType:
    """Axes beyond those of the pattern make the elements vectors or matrices."""
    wanted = pattern if isinstance(pattern, ArrayType) else ArrayType(Any, Any)
    if not is_generic(wanted.dtype):
        return ArrayType(wanted.dtype, data.ndim - len(host_data.element_shape(wanted.dtype)))
    ndim = data.ndim if wanted.ndim is Any else min(wanted.ndim, data.ndim)
    return ArrayType(host_data.composite_of(scalar or host_data.infer_dtype(data), data.shape[ndim:]), ndim)


def convert(t: Any, value: Any, device: Device) -> Any:
    """`value` as the concrete type `t`, for a kernel on `device`. Other libraries' arrays are shared, never copied."""
    if isinstance(t, ArrayType) and value is not None and not isinstance(value, ArrayBase):
        value = _from_dlpack(t, value) if _has_only_dlpack(value) else _foreign_array(t, value, device)
    value = layout.convert(t, value)
    for path, held in arrays_by_path(value, kinds=(ArrayBase, OpaqueValue)):
        if held.device is not device and not _can_use(device, held):
            which = f"its field '{path[1:]}'" if path else "it"
            raise ArgumentValueError(f"{which} is on device '{held.device}', but the launch is on '{device}'")
    return value


def convert_parameter(kernel: str, name: str, t: Any, value: Any, device: Device) -> Any:
    """`convert`, with errors that name the parameter."""
    try:
        return convert(t, value, device)
    except (TypeError, ValueError) as error:
        raise about_parameter(error, name, kernel) from None


def _can_use(device: Device, held: Any) -> bool:
    """Of an array or a texture on another device."""
    if isinstance(held, OpaqueValue):
        return False
    if not held.size:
        return True
    is_strict = global_values["launch_array_access_mode"] is LaunchArrayAccessMode.STRICT
    return not is_strict and (held.pinned or device.can_access(held.device))


def join_torch_graph(args: Sequence[Any], device: Any) -> Any:
    """Inside `torch.cuda.graph`, a launch that is given a tensor belongs in that graph, which then keeps its arrays.

    Gives the stream that captures, or None for any other launch.
    """
    torch = sys.modules.get("torch")
    if torch is None or not any(isinstance(value, torch.Tensor) and value.is_cuda for value in args):
        return None
    theirs = device.torch_stream
    if not theirs.is_capturing or device.stream.is_capturing:
        return None
    arrays = (held for value in args for _, held in arrays_by_path(value))
    device.keep_for_graphs(*(held.span() if isinstance(held, array) else held for held in arrays), stream=theirs)
    return theirs


def _host_buffer(value: Any) -> np.ndarray | None:
    """A NumPy view of the memory of `value`, if it is an array of any library."""
    if isinstance(value, np.generic):
        return None
    if isinstance(value, memoryview) or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    return None


def _has_only_dlpack(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, ArrayBase | np.ndarray)


def _from_dlpack(pattern: Any, value: Any) -> array:
    """A tensor of PyTorch, JAX or the like, as an array that fits a parameter, which may be generic."""
    from treadle._core.runtime.arrays import dlpack

    shared = dlpack.take_argument(value)
    t = _buffer_type(pattern, shared.view, shared.scalar) if is_generic(pattern) else pattern
    if shared.scalar is not layout.scalar_type_of(t.dtype):
        raise ArgumentTypeError(f"expected {type_repr(t)}, got {type(value).__name__} of {type_repr(shared.scalar)}")
    return _array_over(t, value, shared.view, shared.device)


def _foreign_array(t: ArrayType, value: Any, device: Device) -> array:
    data, home = _host_buffer(value), CPU
    if data is None and hasattr(value, "__cuda_array_interface__"):
        data, home = cuda_interface.take(value, device)  # type: ignore[assignment]
    if data is None:
        raise _mismatch(t, value, "; wp.array(...) makes one" if isinstance(value, list | tuple) else "")
    return _array_over(t, value, data, home)


def _mismatch(t: ArrayType, value: Any, hint: str = "") -> ArgumentTypeError:
    return ArgumentTypeError(f"expected {type_repr(t)}, got {describe_value(value)}{hint}")


def _array_over(t: ArrayType, value: Any, data: np.ndarray, home: Device) -> array:
    stored = layout.numpy_dtype(t.dtype)
    if layout.scalar_type_of(t.dtype) is scalars.bfloat16:
        data = scalars.as_bits(data)
    if data.dtype != stored.base:
        raise _mismatch(t, value, f"; the kernel uses its memory in place, so it must hold {stored.base}")
    if data.ndim < t.ndim or data.shape[t.ndim :] not in (stored.shape, (getattr(t.dtype, "_length_", 1),)):
        raise _mismatch(t, value)
    memory.check_shape(data.shape[: t.ndim])
    region = host_data.share(data, t.dtype, t.ndim)
    if region is None:
        raise ArgumentValueError(f"the components of each {type_repr(t.dtype)} must be adjacent in memory")
    return array._over(region, t.dtype, home)


def arrays_by_path(value: Any, path: str = "", kinds: Any = ArrayBase) -> Iterator[tuple[str, Any]]:
    """The arrays in an argument, named as `ir.ArrayParameter` names them when `path` is the parameter's name."""
    if isinstance(value, kinds):
        yield path, value
    elif isinstance(value, StructInstance):
        for name in value._struct_.fields:
            yield from arrays_by_path(getattr(value, name), f"{path}.{name}", kinds)


def refuse_read_only(kernel: str, names: Collection[str], args: Sequence[Any], written: Collection[str]) -> None:
    for name, value in zip(names, args, strict=True):
        for path, held in arrays_by_path(value, name):
            if held.read_only and path in written:
                problem = "the kernel writes to it, but its memory is read-only, or copy=False could not share it"
                raise about_parameter(ValueError(problem), path, kernel)
