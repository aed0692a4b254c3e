"""Loads the pool's native code and keeps its state, once for the process."""

import atexit
import ctypes
import os
import sys
import threading
import time
from typing import Any

from treadle._core.cpu import jit, shared_code
from treadle._core.cpu.pool.cores import usable_cores
from treadle._core.cpu.pool.source import (
    CONSTANTS,
    MAX_WORKERS,
    PRINTING_ROUTINES,
    RECORDS,
    imported_symbols,
    llvm_text,
)
from treadle._core.cpu.shared_code import Cache, SharedCode
from treadle._core.cpu.stacks import large_stacks
from treadle._core.cpu.target import host_target

_METH_O = 8


class _PoolRecord(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in RECORDS["pool"])


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A function of CPython's C API, without changing the signature that other users of `ctypes.pythonapi` see."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_allocate_zeroed = _python_function("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_add_reference = _python_function("Py_IncRef", None, ctypes.py_object)
_new_builtin = _python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)

# Native code reads these until the process ends, which is after Python has freed its own objects.
POOL_ADDRESS: int = _allocate_zeroed(1, ctypes.sizeof(_PoolRecord))
_pool = _PoolRecord.from_address(POOL_ADDRESS)
_pool.slots = _allocate_zeroed(MAX_WORKERS, CONSTANTS["SLOT_STRIDE"])
_pool.main_thread = threading.main_thread().ident

_definitions: dict[str, int] = {}  # the address of each built-in function's `_MethodDefinition`
_libraries: dict[str, jit.Library] = {}


def bind(cache: Cache, file: str, name: str, bound: tuple[object, ...]) -> Any:
    """A function of `file`.ll as a built-in function, which costs a tenth of a ctypes call."""
    if name not in _definitions:
        address = _allocate_zeroed(1, ctypes.sizeof(_MethodDefinition))
        definition = _MethodDefinition.from_address(address)
        definition.name, definition.flags, definition.code = b"run", _METH_O, library(cache, file).address(name)
        _definitions[name] = address
    return _new_builtin(_definitions[name], bound, None)


def enable_printing(cache: Cache) -> None:
    for name in PRINTING_ROUTINES:
        if not getattr(_pool, name):
            setattr(_pool, name, library(cache, "printing").address(name))


def start_helpers(cache: Cache, count: int) -> None:
    """Grow the pool to `count` helper threads, or as far as the system allows."""
    prototype = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    start = prototype(library(cache, "parallel").address("start_helpers"))
    with large_stacks():
        start(POOL_ADDRESS, count, usable_cores())


def ensure_helpers(cache: Cache, count: int) -> None:
    if _pool.helpers < count:
        start_helpers(cache, count)


def library_code(name: str) -> SharedCode:
    target = host_target()
    # A launch's time goes into calls and atomics, so optimising would only slow down the first launch.
    level = 2 if name in ("stages", "transfers") else 0
    return SharedCode(f"pool {name}", lambda: llvm_text(name, target), target, level)


def library(cache: Cache, name: str) -> jit.Library:
    """The code of `name`.ll, compiled and loaded on first use."""
    if name not in _libraries:
        code = shared_code.fetch(cache, library_code(name))
        imports = {
            symbol: ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, symbol))
            for symbol in imported_symbols(name)
        }
        # Helpers are in this code until the process ends. With a reference that is never given up, neither the library
        # nor its linker can be collected.
        _add_reference(loaded := jit.load_object(code, imports))
        _libraries.setdefault(name, loaded)  # If two threads get here at once, both go on with the same one.
    return _libraries[name]


@atexit.register
def _wait_for_writers() -> None:
    """Python would end a daemon thread that is writing a launch's output, while helpers still use its stack."""
    _pool.exiting = 1
    time.sleep(0)  # Giving up the GIL keeps the next load after that store.
    while ctypes.c_int64(_pool.writers).value > 0:  # A writer that forks leaves it negative in the child.
        time.sleep(1e-3)


def _forget_helpers() -> None:
    """A forked child has only the thread that forked. It starts helpers of its own when it needs them."""
    ctypes.memset(_pool.slots, 0, MAX_WORKERS * CONSTANTS["SLOT_STRIDE"])
    _pool.helpers = _pool.nap_lock = _pool.writers = 0
    _pool.main_thread = threading.get_ident()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_helpers)
