"""`wp.map`: writes and launches the kernel that applies a function to each element."""

from __future__ import annotations

import copy
import functools
import itertools
import re
import threading
import typing
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from treadle._core import frontend, library
from treadle._core.errors import ArgumentTypeError, ArgumentValueError, WarpCodegenError
from treadle._core.frontend.host import result_type
from treadle._core.frontend.reads import Reads
from treadle._core.runtime.arrays.creation import working_copy
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.arrays.pending import may_overlap
from treadle._core.runtime.devices.lookup import DeviceLike
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.runtime.launch.launches import launch
from treadle._core.runtime.launch.modules import Module
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayBase, ArrayType, describe_value, type_of, type_repr
from treadle._core.types.structs import Struct, qualified_key


class _Operand(NamedTuple):
    """What the kernel needs to know about an input."""

    type: Any  # For a plain Python number, `int` or `float`.
    stretched: tuple[bool, ...] | None  # For an array: the axes whose one element is repeated.


class _Mapping:
    """One function, applied to operands of particular types."""

    def __init__(self, function: Any, operands: Sequence[_Operand], ndim: int) -> None:
        self.function, self.operands, self.ndim = function, operands, ndim
        self._reads: Reads | None = None
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        self.update_types()

    def update_types(self) -> None:
        """They follow what the function reads from Python, though not the value of a float."""
        if self._reads is not None and not self._reads.have_changed(ignored=(float, np.float64)):
            return
        reads = Reads()
        self.input_types, result = self._choose_types(reads)
        if result is None:
            raise ArgumentTypeError(f"wp.map needs a function that returns a value, and '{self.function.key}' does not")
        self.has_several = typing.get_origin(result) is tuple
        self.result_types = typing.get_args(result) if self.has_several else (result,)
        self._reads = reads

    def _choose_types(self, reads: Reads) -> tuple[list[Any], Any]:
        """Plain numbers are int32 and float32 if the function takes those, and otherwise adapt to the arrays."""
        elements = [layout.scalar_type_of(operand.type.dtype) for operand in self.operands if operand.stretched]
        adapted = {int: (*scalars.INT_TYPES, *scalars.FLOAT_TYPES), float: scalars.FLOAT_TYPES}
        choices: list[Any] = [
            dict.fromkeys([scalars.PYTHON_SCALARS[t], *(e for e in elements if e in adapted[t])])
            if t in adapted
            else [t]
            for t, _ in self.operands
        ]
        failure: Exception | None = None
        for types in itertools.product(*choices):
            values = [t.dtype if operand.stretched else t for t, operand in zip(types, self.operands, strict=True)]
            try:
                return list(types), result_type(self.function, values, reads)
            except (TypeError, WarpCodegenError) as error:
                given = ", ".join(type_repr(t) for t in values)
                failure = failure or ArgumentTypeError(
                    f"wp.map cannot apply '{self.function.key}' to ({given}): {error}"
                )
        assert failure is not None
        raise failure

    def kernel(self, output_types: tuple[Any, ...]) -> Kernel:
        types = *self.input_types, *output_types
        if types not in self._kernels:
            self._kernels[types] = self._declare(output_types)
        return self._kernels[types]

    def _declare(self, output_types: tuple[Any, ...]) -> Kernel:
        indices = [f"i{axis}" for axis in range(self.ndim)]
        inputs = [f"input{k}" for k in range(len(self.operands))]
        outputs = [f"output{k}" for k in range(len(output_types))]
        results = [f"result{k}" for k in range(len(output_types))]
        values = [
            name if stretched is None else _element(name, indices[-len(stretched) :], stretched)
            for name, (_, stretched) in zip(inputs, self.operands, strict=True)
        ]
        lines = [
            f"def apply({', '.join(f'{name}: {name}_type' for name in inputs + outputs)}):",
            f"{', '.join(indices)} = tid()",
            f"{', '.join(results)} = function({', '.join(values)})",
            *(f"{output}[{', '.join(indices)}] = {result}" for output, result in zip(outputs, results, strict=True)),
        ]
        types = zip(inputs + outputs, [*self.input_types, *output_types], strict=True)
        names: dict[str, Any] = {f"{name}_type": t for name, t in types}
        names |= {"function": self.function, "tid": library.find("tid")}
        frontend.exec_source("\n    ".join(lines), names)
        key = "map_" + re.sub(r"\W", "_", self.function.key, flags=re.ASCII)
        return Kernel(names["apply"], key, Module(key))


def _element(name: str, indices: Sequence[str], stretched: Sequence[bool]) -> str:
    return f"{name}[{', '.join('0' if repeats else index for index, repeats in zip(indices, stretched, strict=True))}]"


_MOST_MAPPINGS = 128
_mappings: dict[tuple[Any, ...], _Mapping] = {}  # the least recently used first


def _find_mapping(func: Any, inputs: Sequence[Any], shape: tuple[int, ...], is_kept: bool) -> _Mapping:
    """`is_kept`: the caller keeps the kernel, so no other function may take it over."""
    operands = tuple(_operand(value, shape) for value in inputs)
    definition = None
    if isinstance(func, frontend.Function):
        key: tuple[Any, ...] = func, operands
    elif hasattr(func, "__code__"):
        definition = frontend.Definition(func)
        key = *_identity(definition, is_kept), operands
    else:
        raise ArgumentTypeError(
            f"wp.map applies a wp.func, a built-in or a Python function, got {describe_value(func)}"
        )
    mapping = _mappings.pop(key, None)
    if mapping is None:
        function = func if definition is None else _as_function(definition, is_kept)
        mapping = _Mapping(function, operands, len(shape))
    else:
        if definition is not None and not is_kept:
            _take_values(mapping.function.overloads[0].definition, definition)
        mapping.update_types()
    _mappings[key] = mapping
    for oldest in list(_mappings)[:1] if len(_mappings) > _MOST_MAPPINGS else ():
        _mappings.pop(oldest, None)
    return mapping


def _identity(definition: frontend.Definition, is_kept: bool) -> tuple[Any, ...]:
    """The same for all the functions that one `def` or `lambda` makes, as far as they can share a kernel."""
    func, statics = definition.func, definition.statics
    frozen = definition.fingerprint() if is_kept or statics.values or statics.captured else None
    scope = tuple(id(cell) for cell in func.__closure__ or ()) if is_kept else threading.get_ident()
    return (
        func.__code__,
        func.__code__.co_filename,
        id(func.__globals__),
        *definition.annotations.items(),
        frozen,
        scope,
    )


def _as_function(definition: frontend.Definition, is_kept: bool) -> frontend.Function:
    """Unless it is kept, it gets a closure of its own, which takes the values of each function that it stands for."""
    func = definition.func
    if not is_kept:
        twin = copy.copy(definition)
        cells = tuple(CellType() for _ in func.__closure__ or ())
        twin.func = functools.update_wrapper(FunctionType(func.__code__, func.__globals__, closure=cells), func)
        _take_values(twin, definition)
        definition = twin
    return frontend.Function(qualified_key(func), frontend.Overload(definition))


def _take_values(own: frontend.Definition, given: frontend.Definition) -> None:
    own.defaults = given.defaults
    for name, cell in zip(own.func.__code__.co_freevars, own.func.__closure__ or (), strict=True):
        cell.cell_contents = given.look_up(name)


def _operand(value: Any, shape: tuple[int, ...]) -> _Operand:
    if isinstance(value, ArrayBase):
        own = value.shape
        return _Operand(value.array_type, tuple(a != b for a, b in zip(own, shape[-len(own) :], strict=True)))
    return _Operand(type(value) if type(value) in (int, float) else type_of(value), None)


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ArgumentValueError(f"the shapes {' and '.join(str(s) for s in shapes)} do not broadcast") from None


def _has_gradient(t: Any) -> bool:
    return isinstance(t, Struct) or layout.scalar_type_of(t) in scalars.FLOAT_TYPES


def _check_outputs(out: Any, types: Sequence[Any], shape: tuple[int, ...]) -> list[Any]:
    outputs = list(out) if isinstance(out, list | tuple) else [out]
    if len(outputs) != len(types):
        raise ArgumentTypeError(f"the function has {len(types)} results, but `out` has {len(outputs)} arrays")
    for output, t in zip(outputs, types, strict=True):
        if not isinstance(output, ArrayBase) or output.array_type.dtype != t or output.shape != shape:
            raise ArgumentTypeError(f"`out` needs an array of {type_repr(t)} with shape {shape}, got {output!r}")
    return outputs


def _as_input(value: Any, device: DeviceLike) -> Any:
    if isinstance(value, np.ndarray):
        return array(value, device=device, copy=None)
    return float(value) if type(value) is np.float64 else value  # It is a Python float, and adapts as those do.


def _is_overwritten(source: Any, output: Any) -> bool:
    """Whether one thread may write an element that another reads. NumPy reads a copy in that case too."""
    if not (isinstance(source, ArrayBase) and isinstance(output, ArrayBase)):
        return False
    if source is output:
        return not isinstance(source, array)  # An indexed array may list an element twice.
    read, written = (each if isinstance(each, array) else each.data for each in (source, output))  # type: ignore[attr-defined]
    one, other = read.span(keep_shape=True), written.span(keep_shape=True)
    if read is source and written is output and one[:-1] == other[:-1]:
        return False
    return bool(read.size and written.size) and one.device is other.device and may_overlap(one, other)


def map(
    func: Any,
    *inputs: Any,
    out: Any = None,
    return_kernel: bool = False,
    block_dim: int | None = None,
    device: DeviceLike = None,
) -> Any:
    """Apply a `wp.func`, a built-in or a Python function to each element of some arrays, in one launch.

    Arrays broadcast as in NumPy, and other inputs are the same for every element. The result is an array, or a list
    of them if the function has several results; `out` gives existing ones to write, and may overlap the inputs.
    With `return_kernel` nothing runs, and the kernel is returned: it takes the inputs and then the outputs.
    """
    inputs = tuple(_as_input(value, device) for value in inputs)
    arrays: list[Any] = [value for value in inputs if isinstance(value, ArrayBase)]
    if not arrays:
        raise ArgumentValueError("wp.map needs at least one array among its inputs")
    shape = _broadcast([a.shape for a in arrays])
    if out is not None and not return_kernel:
        written = out if isinstance(out, list | tuple) else [out]
        inputs = tuple(working_copy(x) if any(_is_overwritten(x, each) for each in written) else x for x in inputs)
    mapping = _find_mapping(func, inputs, shape, return_kernel)
    if out is None and return_kernel:
        return mapping.kernel(tuple(ArrayType(t, len(shape)) for t in mapping.result_types))
    device = device or arrays[0].device
    if out is None:
        has_grad = any(a.requires_grad for a in arrays)
        outputs = [
            array(None, t, shape, device=device, requires_grad=has_grad and _has_gradient(t))
            for t in mapping.result_types
        ]
    else:
        outputs = _check_outputs(out, mapping.result_types, shape)
    kernel = mapping.kernel(tuple(output.array_type for output in outputs))
    if return_kernel:
        return kernel
    launch(kernel, shape, inputs, outputs, device=device, block_dim=block_dim)
    return outputs if mapping.has_several else outputs[0]
