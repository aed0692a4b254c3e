"""`module="unique"`: a module for one declaration, named after its source and the values that it captures."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any

from treadle._core.frontend import Definition, Function
from treadle._core.frontend.reads import is_namespace, is_same, snapshot
from treadle._core.frontend.source import nested_code
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.runtime.launch.modules import Module, calling_frame, get_module
from treadle._core.types.annotations import ArrayLikeType
from treadle._core.types.structs import Struct

_latest: weakref.WeakValueDictionary[CodeType, Kernel] = weakref.WeakValueDictionary()  # of each declaration
_superseded: weakref.WeakSet[Kernel] = weakref.WeakSet()


def unique_module(key: str, *identity: Any) -> Module:
    """A module named after a declaration and everything that tells it from others."""
    import hashlib  # Slow to import, and most programs have no unique module.

    return get_module(f"{key}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}")


def unique_kernel(f: Any, key: str, options: Mapping[str, Any], module_options: Mapping[str, Any]) -> Kernel:
    """The same source, captures and options give the same Kernel, so a factory that is called again builds nothing."""
    _supersede(_latest.get(f.__code__), f)
    draft = Module(key)
    draft.options.overrides.update(module_options)
    declared = Kernel(f, key, draft, options)
    statics = declared.definition.statics  # Its name stands for their present contents.
    statics.captured = {name: copy.copy(x) if type(x) is dict else snapshot(x) for name, x in statics.captured.items()}
    identity = declared.definition.fingerprint(), sorted(options.items()), sorted(module_options.items())
    module = unique_module(key, *identity)
    known = module.kernels.get(key)
    if known is None:
        module.options = draft.options
    if known is None or known in _superseded or not _stay_equal(known.definition, declared.definition, set()):
        declared.module = module
        module.register_kernel(declared)
    _latest[f.__code__] = module.kernels[key]
    return module.kernels[key]


def _supersede(earlier: Kernel | None, f: Any) -> None:
    """A loop that declares a kernel for each value means each to keep the one that it was built with, as in Warp."""
    if earlier is not None and earlier.func.__globals__ is f.__globals__:
        cells = zip(earlier.func.__closure__ or (), f.__closure__ or (), strict=True)
        if all(old is new for old, new in cells) and earlier.keep_values():
            _superseded.add(earlier)


def _stay_equal(old: Definition, new: Definition, seen: set[Definition]) -> bool:
    """Whether a definition that once had the fingerprint of a new one captures equal values, now and later."""
    if old is new or old in seen:
        return True
    seen.add(old)
    cells = zip(new.func.__code__.co_freevars, old.func.__closure__ or (), new.func.__closure__ or (), strict=False)
    if _may_be_assigned({name for name, first, second in cells if first is not second}, new.func.__code__):
        return False
    if not all(map(_have_equal_classes, old.annotations.values(), new.annotations.values())):
        return False
    firsts, seconds = dict(old.captures()), dict(new.captures())
    frozen = {name for name in new.statics.names if isinstance(seconds.get(name), list | dict)}
    paths = firsts.keys() - frozen
    return firsts.keys() == seconds.keys() and all(_are_equal(firsts[path], seconds[path], seen) for path in paths)


def _have_equal_classes(old: Any, new: Any) -> bool:
    """Two structs of one type can differ in their constants and methods, which no fingerprint covers."""
    if isinstance(old, ArrayLikeType) and isinstance(new, ArrayLikeType):
        return _have_equal_classes(old.dtype, new.dtype)
    if old is new or not (isinstance(old, Struct) and isinstance(new, Struct)):
        return True
    firsts, seconds = (
        {name: getattr(t.cls, name) for name in dir(t.cls) if t.has_class_attribute(name)} for t in (old, new)
    )
    return (
        firsts.keys() == seconds.keys()
        and all(is_same(firsts[name], seconds[name]) for name in firsts)
        and all(map(_have_equal_classes, old.fields.values(), new.fields.values()))
    )


def _are_equal(old: Any, new: Any, seen: set[Definition]) -> bool:
    if old is new:
        return True
    if type(old) is not type(new) or is_namespace(old) or isinstance(old, dict):
        return False
    if not _have_equal_classes(old, new):
        return False
    if isinstance(old, Function):
        pairs = zip(old.overloads, new.overloads, strict=False)
        return all(_stay_equal(first.definition, second.definition, seen) for first, second in pairs)
    if isinstance(old, tuple):
        return len(old) == len(new) and all(_are_equal(x, y, seen) for x, y in zip(old, new, strict=True))
    return snapshot(old) is old and (
        isinstance(old, FunctionType) or is_same(old, new) or (callable(old) and old == new)
    )


def _may_be_assigned(names: set[str], declared: CodeType) -> bool:
    """Whether the function that is declaring something may go on to assign one of these variables."""
    frame: FrameType | None = calling_frame()
    while names and frame is not None:
        if declared.co_qualname.startswith(frame.f_code.co_qualname + "."):
            own = names.intersection(frame.f_code.co_cellvars)
            if own and own & _assigned_after(frame.f_code, frame.f_lasti):
                return True
            names = names - own
        frame = frame.f_back
    return False


@functools.lru_cache(256)
def _assigned_after(code: CodeType, offset: int) -> set[str]:
    """The variables of closures that `code` may assign from the instruction at `offset` on, or its functions may."""
    import dis

    for jump in reversed(list(dis.get_instructions(code))):
        if "BACKWARD" in jump.opname and jump.argval <= offset <= jump.offset:
            offset = jump.argval
    return {
        instruction.argval
        for part in nested_code(code)
        for instruction in dis.get_instructions(part)
        if instruction.opname == "STORE_DEREF"
        and (instruction.offset >= offset if part is code else instruction.argval in part.co_freevars)
    }
