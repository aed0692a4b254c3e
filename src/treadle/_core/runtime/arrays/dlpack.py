"""DLPack, the protocol by which array libraries share memory."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.devices import lookup, memory
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Device
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import describe_value, type_repr
from treadle._core.types.structs import Struct

if TYPE_CHECKING:
    from treadle._core.runtime.arrays.dense import array

_HOST, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_BFLOAT_CODE = 4
_VERSION = (1, 0)
_READ_ONLY_FLAG, _COPIED_FLAG = 1, 2
_LEGACY_STREAM, _NO_STREAM = 1, -1

# A consumer takes a tensor by renaming its capsule, which keeps a pointer to these very bytes.
_NAME_ONCE_TAKEN = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", _Deleter))
    major, flags = _VERSION[0], 0


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", _Deleter),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((f"PyCapsule_{name}", ctypes.pythonapi))


_has_name = _capsule_function("IsValid", ctypes.c_int)
_pointer_in = _capsule_function("GetPointer", ctypes.c_void_p)
_rename = _capsule_function("SetName", ctypes.c_int)


def _open(capsule: Any) -> tuple[bytes, Any]:
    for name, structure in zip(_NAME_ONCE_TAKEN, (_Managed, _Versioned), strict=True):
        if _has_name(capsule, name):
            return name, structure.from_address(_pointer_in(capsule, name))
    if any(_has_name(capsule, name) for name in _NAME_ONCE_TAKEN.values()):
        raise ArgumentTypeError("a DLPack capsule can be used only once, and this one has been")
    raise ArgumentTypeError(f"expected a DLPack capsule or an object with __dlpack__, got {describe_value(capsule)}")


def type_code(scalar: Any) -> tuple[int, int]:
    stored = layout.numpy_dtype(scalar)
    return _BFLOAT_CODE if scalar is scalars.bfloat16 else _TYPE_CODES[stored.kind], 8 * stored.itemsize


_SCALARS: dict[tuple[int, int], Any] = {type_code(scalar): scalar for scalar in scalars.SCALAR_TYPES}


# Giving


def device_of(values: array) -> tuple[int, int]:
    """The result of `__dlpack_device__`. PyTorch refuses the kind for pinned memory, so that goes as plain."""
    if values.device.is_cuda:
        return _CUDA, values.device.ordinal
    return _HOST, 0


def export(values: array, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None) -> Any:
    """The result of `__dlpack__`.

    NumPy makes the capsule, from a view that it never reads. Its deleter is native code, so unlike a Python callback
    it is safe on any thread, during an exception and at exit.
    """
    if isinstance(values.dtype, Struct):
        raise BufferError(f"DLPack has no type for the struct {type_repr(values.dtype)}; .numpy() gives records")
    given = values
    if dl_device is not None and tuple(dl_device) != device_of(values):
        if copy is False or dl_device[0] != _HOST:
            raise BufferError(f"{values!r} is on '{values.device}', not on DLPack device {tuple(dl_device)}")
        values = values._duplicate(CPU, False)
    elif copy:
        values = values._duplicate(values.device, False)
    if values.device.is_cpu:
        values._require_current("another library")
    _hand_over(values, stream)
    view = np.asarray(memory.Exported(values._interface(), (values, values._lend())))
    capsule = view.__dlpack__() if max_version is None else view.__dlpack__(max_version=max_version)
    managed = _open(capsule)[1]
    managed.flags |= _COPIED_FLAG * (values is not given)
    tensor = managed.tensor
    tensor.data = tensor.data if values.size else 0
    tensor.device_type, tensor.device_id = device_of(values)
    tensor.type_code, _ = type_code(layout.scalar_type_of(values._element))
    return capsule


def _hand_over(values: array, stream: Any) -> None:
    """Make the consumer's stream wait for the work that has been asked of the device so far, and the free for it."""
    device: Any = values.device
    if stream is not None and not isinstance(stream, int):
        raise ArgumentTypeError(f"the stream for __dlpack__ is an integer or None, got {describe_value(stream)}")
    if device.is_cuda:
        theirs = None if stream == _NO_STREAM else device.stream_at(stream or _LEGACY_STREAM)
        device.memory.lend(values._owner, theirs)
        if theirs is not None:
            theirs.follow(device.stream)


# Taking


class Shared(NamedTuple):
    """Another library's array. `view` keeps it alive and gives its layout, but can be read only on the CPU."""

    view: np.ndarray
    scalar: Any
    device: Device
    pinned: bool = False


def take(source: Any) -> Shared:
    """Share the memory of a capsule, or of an object that has `__dlpack__`."""
    capsule = _ask_for_capsule(source) if hasattr(source, "__dlpack__") else source
    name, managed = _open(capsule)
    if managed.major != _VERSION[0]:
        raise BufferError(f"Treadle reads version {_VERSION[0]} of DLPack, got version {managed.major}")
    tensor = managed.tensor
    device, scalar = device_at(tensor.device_type, tensor.device_id), _SCALARS.get((tensor.type_code, tensor.bits))
    if scalar is None or tensor.lanes != 1:
        what = getattr(source, "dtype", f"DLPack type {tensor.type_code} with {tensor.lanes} x {tensor.bits} bits")
        raise ArgumentTypeError(f"kernels have no type for {what}")
    stored, address = layout.numpy_dtype(scalar), tensor.data + tensor.byte_offset
    interface = {
        "data": (address or memory.ALIGNMENT, bool(managed.flags & _READ_ONLY_FLAG)),
        "shape": tuple(tensor.shape[: tensor.ndim]),
        "strides": tuple(step * stored.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None,
        "typestr": stored.str,
        "version": 3,
    }
    if not address and 0 not in interface["shape"]:  # type: ignore[operator]
        raise ArgumentValueError(f"{describe_value(source)} has elements but no memory")
    _rename(capsule, _NAME_ONCE_TAKEN[name])
    owner = memory.Lease(ctypes.addressof(managed), 0, lambda at, _: managed.deleter and managed.deleter(at))
    if device.is_cuda:
        gpu: Any = device
        owner = gpu.releases.borrow(owner, gpu.torch_stream.cuda_stream if _is_from_torch(source) else None)
    return Shared(np.asarray(memory.Exported(interface, owner)), scalar, device, tensor.device_type == _PINNED)


def take_argument(value: Any) -> Shared:
    """As `take`, for a launch, to which the arrays of JAX are read-only and a tensor is only its data."""
    shared = take(value.detach() if getattr(value, "requires_grad", False) else value)
    if _is_from_jax(value):
        shared.view.flags.writeable = False
    return shared


def _ask_for_capsule(source: Any) -> Any:
    if getattr(source, "is_neg", bool)():  # PyTorch would export the numbers without their pending negation.
        raise ArgumentValueError("the tensor's memory holds its negation; .resolve_neg() makes a plain copy")
    device: Any = device_at(*source.__dlpack_device__()) if hasattr(source, "__dlpack_device__") else CPU
    if not device.is_cuda:
        return _call_dlpack(source)
    own = device.stream
    if _is_from_torch(source):
        # PyTorch would join the streams even if that spoilt a capture, and exports only from its current device.
        own.follow(device.torch_stream)
        with sys.modules["torch"].cuda.device(device.ordinal):
            return _call_dlpack(source, stream=_NO_STREAM)
    if not own.is_capturing:
        return _call_dlpack(source, stream=own.cuda_stream or _LEGACY_STREAM)
    # A capture cannot wait for work outside it. JAX takes no -1, and without a stream it waits on the host.
    return _call_dlpack(source) if _is_from_jax(source) else _call_dlpack(source, stream=_NO_STREAM)


def _is_from_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_from_jax(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _call_dlpack(source: Any, **keywords: Any) -> Any:
    try:
        return source.__dlpack__(**keywords, max_version=_VERSION)
    except TypeError:  # It is older than version 1.
        return source.__dlpack__(**keywords)


def device_at(kind: int, number: int) -> Device:
    if kind in (_HOST, _PINNED):
        return CPU
    if kind in (_CUDA, _MANAGED):
        return lookup.get_cuda_device(number)
    raise ArgumentTypeError(f"kernels run on the CPU and on CUDA, but this memory is on DLPack device {kind!r}")
