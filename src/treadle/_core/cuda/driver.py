"""The CUDA driver, with every result checked: `cu.cuMemAlloc(n)` gives the address or raises `CudaError`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle._core.cuda.errors import CudaError, bindings, bindings_major

api = bindings("driver")  # for its enumerations and structs


class Driver:
    """Has each function of the driver as an attribute."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        call = self._wrap(name)
        setattr(self, name, call)
        return call

    def _wrap(self, name: str) -> Callable[..., Any]:
        function = getattr(api, name)

        def call(*arguments: Any) -> Any:
            status, *results = function(*arguments)
            if status:
                raise _error(name, status)
            return results[0] if len(results) == 1 else results

        return call

    def answer(self, name: str, *arguments: Any, unless: str) -> Any:
        """The result of a function, or None if it says "no" with the error CUDA_ERROR_`unless`."""
        try:
            return getattr(self, name)(*arguments)
        except CudaError as error:
            if error.status != f"CUDA_ERROR_{unless}":
                raise
            return None


cu = Driver()


class ContextDriver(Driver):
    """Makes its calls in one context. Another that is current, which may be another library's, stays so."""

    def __init__(self, context: int) -> None:
        self.context = context

    def _wrap(self, name: str) -> Callable[..., Any]:
        function, context, get_current = getattr(cu, name), self.context, api.cuCtxGetCurrent

        def call(*arguments: Any) -> Any:
            status, handle = get_current()
            if status:
                raise _error("cuCtxGetCurrent", status)
            if (current := int(handle)) == context:
                return function(*arguments)
            cu.cuCtxSetCurrent(context)
            try:
                return function(*arguments)
            finally:
                if current:
                    cu.cuCtxSetCurrent(current)

        return call


def _error(function: str, status: Any) -> CudaError:
    unknown, text = api.cuGetErrorString(status)
    return CudaError(f"{function} failed with {status.name}" + ("" if unknown else f": {text.decode()}"), status.name)


def version() -> tuple[int, int]:
    major, rest = divmod(cu.cuDriverGetVersion(), 1000)
    return major, rest // 10


def plain_edges(count: int) -> list[Any]:
    """The argument that describes the edges of a graph. The functions that every driver for CUDA 12 has take none."""
    return [] if bindings_major() == 12 else [[api.CUgraphEdgeData() for _ in range(count)]]


def device_attribute(device: int, name: str) -> int:
    return cu.cuDeviceGetAttribute(getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)


def function_attribute(name: str) -> Any:
    return getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
