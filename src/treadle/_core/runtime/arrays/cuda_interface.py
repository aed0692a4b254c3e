"""Version 3 of `__cuda_array_interface__`."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle._core.errors import ArgumentValueError
from treadle._core.runtime.arrays import host_data
from treadle._core.runtime.devices import memory
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.devices.lookup import get_cuda_device
from treadle._core.types import layout
from treadle._core.types.annotations import canonical_type, describe_value, is_composite_type

_LEGACY_STREAM = 1


def hand_over(device: Any, owner: object) -> int | None:
    """Gives the stream that the consumer has to wait for. It does not tell its own.

    The legacy stream stands for every blocking one, and unlike them it cannot be destroyed before the array.
    """
    device.memory.lend(owner, None)
    if device.stream.is_blocking:
        return None if device.is_null_stream_blocked else _LEGACY_STREAM
    return None if device.stream.is_capturing else device.stream.cuda_stream


def is_needed(source: Any, user: Device) -> bool:
    """Mapped and managed memory may have NumPy's interface too, and the CPU reads it through that."""
    return hasattr(source, "__cuda_array_interface__") and not (user.is_cpu and hasattr(source, "__array_interface__"))


def take(source: Any, user: Device) -> tuple[np.ndarray, Device]:
    """A view that gives the layout and must never be read, and the memory's device. Later work waits for the source."""
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ArgumentValueError(f"{describe_value(source)} has a mask, which arrays do not")
    if interface.get("stream") == 0:
        raise ArgumentValueError("the stream of a __cuda_array_interface__ cannot be 0; the legacy stream is 1")
    address, is_read_only = interface["data"]
    home: Any = user if user.is_cuda else get_cuda_device()
    if address and (ordinal := home.memory.ordinal_at(address)) is not None:
        home = get_cuda_device(ordinal)
    if interface.get("stream") is not None:
        (user if user.is_cuda else home).stream.follow(home.stream_at(interface["stream"]))
    layout_only = interface | {"data": (address or memory.ALIGNMENT, is_read_only), "version": 3}
    return np.asarray(memory.Exported(layout_only, home.releases.borrow(source, interface.get("stream")))), home


def as_elements(view: np.ndarray, wanted: Any) -> tuple[memory.Region, Any]:
    """The memory as elements of the wanted type if it holds such, and otherwise as its own scalars."""
    scalar, view = host_data.infer_dtype(view), view if view.ndim else view[None]
    if is_composite_type(dtype := canonical_type(wanted)) and layout.scalar_type_of(dtype) is scalar:
        inner = host_data.element_shape(dtype)
        # Regrouping anything else could make NumPy copy it.
        is_regular = view.flags.c_contiguous or view.shape[-len(inner) :] == inner
        if is_regular and (region := host_data.region_of(host_data.group_elements(view, dtype), dtype)):
            return region, dtype
    memory.check_shape(view.shape)
    region = host_data.region_of(view, scalar)
    assert region is not None
    return region, scalar
