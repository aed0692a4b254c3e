"""Keeps alive what another library's graph uses of Treadle's, for as long as that graph exists.

The graph holds a CUDA user object. Its destructor runs on a thread of the driver, at any time, so it is no Python
code: it only releases one of CPython's plain locks.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from treadle._core.cuda.driver import api
from treadle._core.runtime.cuda.memory import Allocation
from treadle._core.runtime.devices.device import Span

if TYPE_CHECKING:
    from treadle._core.runtime.cuda.device import CudaDevice
    from treadle._core.runtime.cuda.streams import Stream

_NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 1, 1


def _lock_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((f"PyThread_{name}_lock", ctypes.pythonapi))


_new_lock = _lock_function("allocate", ctypes.c_void_p)
_acquire = _lock_function("acquire", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _lock_function("free", None, ctypes.c_void_p)
_RELEASE = ctypes.cast(_lock_function("release", None, ctypes.c_void_p), ctypes.c_void_p).value


def _is_borrowed(held: Any) -> bool:
    """Whether it is another library's device memory. PyTorch's graphs refuse a tensor of theirs that is kept."""
    if not (isinstance(held, Span) and held.device.is_cuda):
        return False
    owner = held.owner
    while isinstance(owner, tuple):
        owner = owner[0]
    return not isinstance(owner, Allocation)


class ForeignGraphs:
    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self._kept: dict[int, tuple[int, list[Any]]] = {}  # by the id of the capture, with the lock

    def keep(self, stream: Stream, objects: Sequence[Any]) -> None:
        """Does nothing unless the stream captures."""
        if not stream.is_capturing:
            return
        cu = self.device.cu
        status, number, graph, *_ = cu.cuStreamGetCaptureInfo(stream.cuda_stream)
        if status != api.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            return
        if int(number) not in self._kept:
            lock = _new_lock()
            _acquire(lock, 0)
            held = cu.cuUserObjectCreate(lock, api.CUhostFn(_RELEASE), 1, _NO_DESTRUCTOR_SYNC)
            cu.cuGraphRetainUserObject(graph, held, 1, _MOVE_REFERENCE)
            self._kept[int(number)] = lock, []
        self._kept[int(number)][1].extend(each for each in objects if not _is_borrowed(each))

    def forget_destroyed(self) -> None:
        # Dropping objects leads here again, so the copy keeps them until the loop has ended.
        for number, (lock, _) in self._kept.copy().items():
            if number in self._kept and _acquire(lock, 0):
                del self._kept[number]
                _free_lock(lock)
