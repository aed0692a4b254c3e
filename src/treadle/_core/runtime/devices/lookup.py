"""Finds devices by name, and keeps the default one."""

from __future__ import annotations

from typing import Any, TypeAlias

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.cache import kernel_cache
from treadle._core.runtime.devices import gpus
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Device
from treadle._core.settings.scopes import global_values, set_global

DeviceLike: TypeAlias = Device | str | None
"""What a `device` parameter takes: a `Device`, an alias such as "cpu" or "cuda:0", or None for the default."""

default: Device | None = None  # None until it is first needed, so that importing looks for no driver.
_other_names: dict[str, Device] = {}


def get_device(ident: DeviceLike = None) -> Device:
    """The device with this alias; without one, the default device."""
    global default
    if ident is None:
        default = default or get_preferred_device()
        return default
    if isinstance(ident, Device):
        return ident
    if not isinstance(ident, str):
        raise ArgumentTypeError(f"a device is a Device or an alias such as 'cpu', got {type(ident).__name__}")
    if ident == CPU.alias:
        return CPU
    if ident in _other_names:
        return _other_names[ident]
    found = get_cuda_devices()
    if ident == "cuda" and found:
        return default if default is not None and default.is_cuda else found[0]
    if ident in found:
        return next(gpu for gpu in found if gpu == ident)
    if ident.partition(":")[0] == "cuda" and gpus.why_unavailable():
        raise ArgumentValueError(f"device '{ident}' is not available: {gpus.why_unavailable()}")
    raise ArgumentValueError(f"there is no device '{ident}'; there is {', '.join(map(repr, get_devices()))}")


get_device.__module__ = "treadle"  # Pickles name it.


def set_device(ident: DeviceLike) -> None:
    """Make a device the default."""
    global default
    default = get_device(ident)


class ScopedDevice:
    """Make a device the default inside a `with` block."""

    def __init__(self, device: DeviceLike) -> None:
        self.device = get_device(device)

    def __enter__(self) -> Device:
        self.saved_device = get_device()
        set_device(self.device)
        return self.device

    def __exit__(self, *exception: object) -> None:
        set_device(self.saved_device)


def init() -> None:
    """Find the devices now and not on first use, and put the folder in use into `config.kernel_cache_dir`."""
    get_device()
    if global_values["kernel_cache_dir"] is None:
        set_global("kernel_cache_dir", kernel_cache().folder)


def synchronize() -> None:
    """Wait for the work of all devices."""
    for device in get_devices():
        device.synchronize()


def synchronize_device(device: DeviceLike = None) -> None:
    """Wait for the work of one device."""
    get_device(device).synchronize()


def get_devices() -> list[Device]:
    """The CPU, and then the CUDA devices."""
    return [CPU, *gpus.devices()]


def get_preferred_device() -> Device:
    """The first CUDA device, or without one, the CPU."""
    return next(iter(gpus.devices()), CPU)


def is_device_available(device: DeviceLike) -> bool:
    """Whether this device or alias can be used."""
    return is_cuda_available() if device == "cuda" else device in (*_other_names, *get_devices())


def is_cpu_available() -> bool:
    """Whether kernels can run on the CPU. They always can."""
    return True


def is_cuda_available() -> bool:
    """Whether kernels can run on a CUDA device."""
    return bool(gpus.devices())


def get_cuda_devices() -> list[Device]:
    """All CUDA devices."""
    return list(gpus.devices())


def get_cuda_device_count() -> int:
    """The number of CUDA devices."""
    return len(gpus.devices())


def get_cuda_device(ordinal: int | None = None) -> Device:
    """The CUDA device with this number; without one, the default or the first."""
    return get_device("cuda" if ordinal is None else f"cuda:{ordinal}")


def map_cuda_device(alias: str, context: int | None = None) -> Device:
    """Give a further name to the CUDA device with this primary context; without one, to the default or the first."""
    device = get_cuda_device() if context is None else next((d for d in gpus.devices() if d.context == context), None)
    if device is None:
        raise ArgumentValueError(f"the context {context!r} is not the primary context of a CUDA device")
    if alias == "cuda" or (is_device_available(alias) and get_device(alias) is not device):
        raise ArgumentValueError(f"the name '{alias}' is taken")
    return _other_names.setdefault(alias, device)


def unmap_cuda_device(alias: str) -> None:
    """Remove a name that `map_cuda_device` gave."""
    if _other_names.pop(alias, None) is None:
        raise ArgumentValueError(f"wp.map_cuda_device has given no device the name '{alias}'")


def can_access(device: DeviceLike, resource: Any) -> bool:
    """Whether kernels on the device can use an array."""
    return get_device(device).can_access(resource.device)
