"""`wp.array(data)`: gives a new array its type, and memory that shares or copies the data."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle._core.errors import ArgumentTypeError
from treadle._core.runtime.arrays import cuda_interface, host_data, references, stand_ins
from treadle._core.runtime.devices import memory, recordings
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.graph_nodes import CopyNode
from treadle._core.runtime.devices.memory import Region
from treadle._core.types import layout
from treadle._core.types.annotations import ArrayBase, ArrayType, is_generic, type_repr
from treadle._core.types.structs import Struct

if TYPE_CHECKING:
    from treadle._core.runtime.arrays.dense import array


def take_data(made: array, data: Any, shape: Any, strides: Any, copy: bool | None) -> None:
    """`made` has its device, and its `dtype` as that was given. The other arguments are those of `wp.array`."""
    given, must_share = data, copy is not None and not copy
    if not isinstance(data, ArrayBase) and cuda_interface.is_needed(data, made.device):
        numbers, home = cuda_interface.take(data, made.device)
        data = made._over(*cuda_interface.as_elements(numbers, made.dtype), home)
    if must_share and made.device.is_cuda and _is_dense(data) and data.device is made.device:
        _share_on_gpu(made, data, shape)
    else:
        _take_from_host(made, data, _elements(made, data, shape, strides, copy), copy)
    if made.read_only:
        stand_ins.inherit(made, given)


def _is_dense(data: Any) -> bool:
    return isinstance(data, ArrayBase) and data.type_class is ArrayType


def _share_on_gpu(made: array, source: array, shape: Any) -> None:
    view = source.view(source.dtype if made.dtype is Any else made.dtype)
    view = view if shape is None else view.reshape(shape)
    made.dtype, made._referenced = view.dtype, view._referenced
    made._place(Region(view._ptr or 0, view.shape, view.strides, view._owner, view.read_only))


def _elements(made: array, data: Any, shape: Any, strides: Any, copy: bool | None) -> np.ndarray:
    """With the array's shape followed by the element's. This settles its `dtype`, and the arrays that it refers to."""
    if isinstance(data, ArrayBase):
        data = data if _is_dense(data) else data.contiguous()  # type: ignore[attr-defined]
        made._referenced.update(data._referenced)
        made.dtype = data.dtype if made.dtype is Any else made.dtype
        is_widened = layout.scalar_type_of(made.dtype) is not layout.scalar_type_of(data.dtype)
        data = data._numbers() if is_widened else data._stored(None if copy else data._lend())
    if made.dtype is Any:
        data = host_data.as_numpy(data)
        made.dtype = host_data.infer_dtype(data)
    element = made._element
    if is_generic(element):
        raise ArgumentTypeError(f"the elements of an array cannot have the generic type {type_repr(element)}")
    host_data.size_of_element(element)  # Raises for what is not an element type.
    if isinstance(element, Struct):
        data = host_data.as_numpy(data)
    stored = host_data.stored_form(data, element)
    if isinstance(element, Struct) and data.dtype == object:
        made._referenced |= references.held_by(data.flat)
    elif layout.holds_arrays(element) and not made._referenced:
        made._referenced |= references.of_records(stored, element)
    if strides is not None:
        stored, shape = host_data.restrided(stored, element, shape, strides), None
    return host_data.group_elements(stored, element, shape)


def _take_from_host(made: array, data: Any, elements: np.ndarray, copy: bool | None) -> None:
    element, is_cpu = made._element, made.device.is_cpu
    # Libraries pass what cannot be shared only to be read. A write to the copy would be lost.
    is_stand_in = copy is not None and not copy and elements.size > 0
    is_stand_in = is_stand_in and not (is_cpu and host_data.shares_memory(data, elements, element))
    if not copy and is_cpu and (region := host_data.region_of(elements, element)):
        made._place(region)
    else:
        made._allocate(elements.shape[: elements.ndim - len(host_data.element_shape(element))], None)
        if is_cpu:
            made._stored()[...] = elements
        if made.size and (made.device.is_cuda or recordings.active):
            _upload(made, (np.array if recordings.active else np.asarray)(elements, order="C"))
    if is_stand_in:
        stand_ins.stand_in(made, data)


def _upload(made: array, dense: np.ndarray) -> None:
    """In a capture, each replay starts from these values, as the captured code would."""
    target, device = made.span(), made.device
    source = target._replace(device=CPU, ptr=memory.address_of(dense), owner=dense)
    if device.is_cuda:
        if device.stream.is_capturing:  # A branch or loop of a graph can copy from pinned memory only.
            address, owner = device.allocate_pinned(dense.nbytes)
            ctypes.memmove(address, source.ptr, dense.nbytes)
            source = source._replace(ptr=address, owner=owner)
        device.copy(target, source)
    elif recording := CPU.recording:
        recording.add(CopyNode(CPU, target, source, None), has_run=True)
