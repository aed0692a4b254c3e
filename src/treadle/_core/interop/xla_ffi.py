"""Runs operations as custom calls of XLA's foreign function interface. The structures are those of xla/ffi/api/c_api.h.

XLA calls from threads of its own, at any time. Python ends a thread that asks for the GIL once it has begun to
finalise, which would abort the process from inside XLA. So XLA is given a *gate* in native code, which the exit closes.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import re
import time
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from treadle._core.cpu import jit, shared_code
from treadle._core.cpu.target import host_target
from treadle._core.interop.pure.buffers import Buffer
from treadle._core.interop.pure.operations import Operation
from treadle._core.interop.streams import on_their_stream
from treadle._core.runtime.cache import kernel_cache
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.lookup import get_cuda_device
from treadle._core.types import scalars

# The name of each target, with its platform. XLA may record the last in a command buffer, which is a CUDA graph.
TARGETS = {"treadle_cpu": "cpu", "treadle_cuda": "CUDA", "treadle_cuda_replayable": "CUDA"}

_NEWEST_VERSION = (0, 3)  # whose header these structures were checked against
_METADATA_EXTENSION, _COMMAND_BUFFER_COMPATIBLE = 1, 1
_CANCELLED, _UNKNOWN = 1, 2
_SCALARS = {
    **{1: scalars.bool, 2: scalars.int8, 3: scalars.int16, 4: scalars.int32, 5: scalars.int64},
    **{6: scalars.uint8, 7: scalars.uint16, 8: scalars.uint32, 9: scalars.uint64},
    **{10: scalars.float16, 11: scalars.float32, 12: scalars.float64, 16: scalars.bfloat16},
}


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(**fields: Any) -> Any:
    return _structure(struct_size=c_size_t, extension_start=c_void_p, **fields)


def _function(parameter: Any) -> Any:
    return ctypes.CFUNCTYPE(c_void_p, POINTER(parameter))


_Version = _extensible(major=c_int, minor=c_int)
_Metadata = _structure(struct_size=c_size_t, api_version=_Version, traits=c_uint32)
_Extension = _structure(struct_size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_ErrorArgs = _extensible(message=c_char_p, code=c_int)
_StreamArgs = _extensible(context=c_void_p, stream=c_void_p)
_OrdinalArgs = _extensible(context=c_void_p, ordinal=ctypes.c_int32)
_Api = _extensible(
    api_version=_Version,
    internal_api=c_void_p,
    create_error=_function(_ErrorArgs),
    before_stream=c_void_p * 3,
    get_stream=_function(_StreamArgs),
    before_ordinal=c_void_p * 12,
    get_ordinal=_function(_OrdinalArgs),
)
_Buffer = _extensible(dtype=c_int, data=c_size_t, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _extensible(size=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_Text = _structure(ptr=c_void_p, length=c_size_t)
_Attributes = _extensible(size=c_int64, types=c_void_p, names=c_void_p, values=POINTER(POINTER(_Text)))
_CallFrame = _extensible(
    api=POINTER(_Api), context=c_void_p, stage=c_int, args=_Buffers, rets=_Buffers, attrs=_Attributes
)


@functools.cache
def _version() -> tuple[int, ...]:
    """XLA refuses a handler for a later version than its own, and does not tell that one when it asks."""
    import jax

    try:
        with open(os.path.join(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h"), encoding="utf-8") as header:
            theirs = tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header.read())))
    except OSError:
        return _NEWEST_VERSION
    return min(theirs or _NEWEST_VERSION, _NEWEST_VERSION)


def _handle(target: str, frame: Any) -> int | None:
    """Gives the address of an error, or None."""
    if (
        frame.extension_start
        and (extension := _Extension.from_address(frame.extension_start)).type == _METADATA_EXTENSION
    ):
        metadata = extension.metadata[0]
        metadata.api_version = _Version(ctypes.sizeof(_Version), None, *_version())
        metadata.traits = _COMMAND_BUFFER_COMPATIBLE if target.endswith("replayable") else 0
        return None
    api = frame.api[0]
    try:
        if TARGETS[target] == "cpu":
            _run(frame, CPU)
            return None
        place, stream = (kind(ctypes.sizeof(kind), None, frame.context) for kind in (_OrdinalArgs, _StreamArgs))
        if error := api.get_ordinal(place) or api.get_stream(stream):
            return error
        with on_their_stream(device := get_cuda_device(place.ordinal), stream.stream or 0):
            _run(frame, device)
        return None
    except BaseException as error:  # Nothing can be raised through XLA.
        message = "".join(traceback.format_exception(error)).encode(errors="replace")
        return api.create_error(_ErrorArgs(ctypes.sizeof(_ErrorArgs), None, message, _UNKNOWN))


def _run(frame: Any, device: Any) -> None:
    def listed(given: Any) -> list[Buffer]:
        buffers = (pointer[0] for pointer in given.buffers[: given.size])
        return [Buffer(device, x.data, tuple(x.dims[: x.rank]), _SCALARS[x.dtype]) for x in buffers]

    text = frame.attrs.values[0][0]
    operation = Operation.decode(ctypes.string_at(text.ptr, text.length).decode())
    operation.run(device, listed(frame.args), listed(frame.rets))


# A handler stores its answer last, so that one which Ctrl-C has cut short does not pass for a success.
_Handler = ctypes.CFUNCTYPE(None, POINTER(_CallFrame), POINTER(c_void_p))
_State = _structure(is_closed=c_int64, inside=c_int64, handlers=_Handler * len(TARGETS))
_REFUSAL = "the operator was interrupted, or Python is exiting"
_GATE = f"""
@state = global [{2 + len(TARGETS)} x i64] zeroinitializer
@refusal = private constant [{len(_REFUSAL) + 1} x i8] c"{_REFUSAL}\\00"

define private ptr @gate(ptr %frame, i64 %target) {{
  %answer = alloca ptr
  %args = alloca {{i64, ptr, ptr, i32}}
  store ptr @state, ptr %answer
  %inside = getelementptr i8, ptr @state, i64 {_State.inside.offset}
  atomicrmw add ptr %inside, i64 1 seq_cst
  %closed = load atomic i64, ptr @state seq_cst, align 8
  %is_open = icmp eq i64 %closed, 0
  br i1 %is_open, label %enter, label %leave
enter:
  %handlers = getelementptr i8, ptr @state, i64 {_State.handlers.offset}
  %slot = getelementptr ptr, ptr %handlers, i64 %target
  %handler = load ptr, ptr %slot
  call void %handler(ptr %frame, ptr %answer)
  br label %leave
leave:
  atomicrmw sub ptr %inside, i64 1 seq_cst
  %result = load ptr, ptr %answer
  %is_answered = icmp ne ptr %result, @state
  br i1 %is_answered, label %done, label %refuse
done:
  ret ptr %result
refuse:
  %api_slot = getelementptr i8, ptr %frame, i64 {_CallFrame.api.offset}
  %api = load ptr, ptr %api_slot
  %create_slot = getelementptr i8, ptr %api, i64 {_Api.create_error.offset}
  %create = load ptr, ptr %create_slot
  store {{i64, ptr, ptr, i32}} {{i64 {ctypes.sizeof(_ErrorArgs)}, ptr null, ptr @refusal, i32 {_CANCELLED}}}, ptr %args
  %error = call ptr %create(ptr %args)
  ret ptr %error
}}
""" + "".join(
    f"define ptr @{name}(ptr %frame) {{\n  %error = call ptr @gate(ptr %frame, i64 {at})\n  ret ptr %error\n}}\n"
    for at, name in enumerate(TARGETS)
)


@functools.cache
def entry_points() -> dict[str, int]:
    """The address of each target's `XLA_FFI_Handler`. They are valid until the process ends."""
    code = shared_code.SharedCode(f"gate {_GATE}", lambda: _GATE, host_target(), level=0)
    library = jit.load_object(shared_code.fetch(kernel_cache(), code))
    state = _State.from_address(library.address("state"))
    state.handlers[:] = [_Handler(_handler(target)) for target in TARGETS]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, state)))
    atexit.register(_close, state, os.getpid())
    return {target: library.address(target) for target in TARGETS}


def _handler(target: str) -> Callable[[Any, Any], None]:
    def handle(frame: Any, answer: Any) -> None:
        answer[0] = _handle(target, frame[0])

    return handle


def _close(state: Any, process: int) -> None:
    state.is_closed = 1
    time.sleep(0)  # Giving up the GIL keeps the next load after that store.
    while state.inside and os.getpid() == process:  # A forked child has none of XLA's threads.
        time.sleep(1e-3)
