"""Turns what a kernel on a GPU has reported into the exception that the CPU would have raised."""

from __future__ import annotations

import ctypes
import struct
from typing import TYPE_CHECKING

import numpy as np

from treadle._core.ir.faults import NOT_FINITE, fault_error, has_finite_operands
from treadle._core.settings import findings

if TYPE_CHECKING:
    from treadle._core.cuda.translation import Interface
    from treadle._core.runtime.cuda.device import CudaDevice

_FAULT = struct.Struct("IIqqq4q8q")  # `Fault` in cuda/prelude/faults.cuh


class FaultRecord:
    """Pinned memory that holds a device's first fault until the host has waited for the kernel."""

    def __init__(self, device: CudaDevice) -> None:
        self.address, self._owner = device.allocate_pinned(_FAULT.size)
        self._kernels: list[Interface] = []
        ctypes.memset(self.address, 0, _FAULT.size)

    def header(self, kernel: Interface) -> bytes:
        """The start of a `Launch` for this kernel: where to report, and a ticket that says who did."""
        self._kernels.append(kernel)
        return struct.pack("Qq", self.address, len(self._kernels))

    def raise_first(self) -> None:
        _, site, ticket, index, ndim, *numbers = _FAULT.unpack(ctypes.string_at(self.address, _FAULT.size))
        if ticket:
            ctypes.memset(self.address, 0, _FAULT.size)
            kernel, dim = self._kernels[ticket - 1], numbers[:ndim]
            check, location = kernel.sites[site]
            # The idle lanes of a last block share in tile operations, and have no index of their own.
            thread = np.unravel_index(min(index, int(np.prod(dim)) - 1), dim)
            launch = f"In a launch with dim {tuple(dim)}" * (check.kind == NOT_FINITE)
            error = fault_error(check, numbers[4:], location, kernel.name, [int(n) for n in thread], launch=launch)
            if check.kind != NOT_FINITE:
                raise error
            findings.not_finite(
                error, (kernel.name, location and location.file), has_finite_operands(check, numbers[4:])
            )
