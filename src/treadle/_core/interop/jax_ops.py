"""JAX functions from kernels and Python functions. One primitive stands for every `Operation`."""

from __future__ import annotations

import atexit
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from treadle._core.errors import ArgumentTypeError
from treadle._core.interop import xla_ffi
from treadle._core.interop.jax_arrays import dtype_from_jax, dtype_to_jax, to_jax
from treadle._core.interop.pure.functions import Function
from treadle._core.interop.pure.operations import Operation
from treadle._core.interop.pure.signatures import Operand, evaluate
from treadle._core.runtime.arrays.dense import array
from treadle._core.types.annotations import type_repr

_primitive = Primitive("treadle")
_primitive.multiple_results = True
_scalar_of = functools.cache(dtype_from_jax)
_make_varying: Any = functools.partial(jax.lax.pcast, to="varying") if hasattr(jax.lax, "pcast") else jax.lax.pvary


def call(
    function: Function, inputs: Sequence[Any], launch_dims: Any, output_dims: Any, has_side_effect: bool
) -> list[Any]:
    """JAX's arrays are the operands, and other numbers are constants of the computation."""
    signature = function.signature
    given = dict(zip(signature.input_paths, signature.flatten(inputs), strict=True))
    values = [_as_jax(value, path in signature.arrays) for path, value in given.items()]
    described = [_describe(value) if isinstance(value, jax.Array) else value for value in values]
    planned, scalars = function.plan(described, evaluate(launch_dims, inputs), evaluate(output_dims, inputs))
    arrays = [value for value in values if isinstance(value, jax.Array)]
    operands = [
        x if x.dtype == (t := _dtype(scalar)) else x.astype(t) for x, scalar in zip(arrays, scalars, strict=True)
    ]
    results = _bind(Operation(planned._replace(has_side_effect=has_side_effect)), operands)
    computed = {path: result for (path, _, _), result in zip(planned.results, results, strict=True)}
    return signature.nest(signature.outputs, given | computed)


def _as_jax(value: Any, is_array: bool) -> Any:
    if isinstance(value, array):
        return to_jax(value)
    if isinstance(value, list | tuple):
        is_array = is_array or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    return jax.numpy.asarray(value) if is_array and not isinstance(value, jax.Array | str | None) else value


def _describe(value: Any) -> Operand:
    """An array, a number that a rule is given, or the abstract value of one."""
    aval = value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)
    return Operand(aval.shape, _scalar_of(aval.dtype))


@functools.cache
def _numpy_dtype(scalar: Any) -> np.dtype:
    return np.dtype(dtype_to_jax(scalar))


def _dtype(scalar: Any) -> np.dtype:
    if jax.dtypes.canonicalize_dtype(dtype := _numpy_dtype(scalar)) != dtype:
        raise ArgumentTypeError(f"an array of {type_repr(scalar)} needs jax.config.update('jax_enable_x64', True)")
    return dtype


def _bind(operation: Operation, operands: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, all operands are made to vary alike. The transpose of that sums a gradient over devices."""
    varying = frozenset().union(*(_varying(jax.typeof(x)) for x in operands))
    alike = []
    for x in operands:
        aval = jax.typeof(x)
        if any(aval.sharding.spec):  # A kernel sees whole arrays.
            x = jax.sharding.reshard(x, aval.sharding.update(spec=PartitionSpec()))
        missing = tuple(
            name for name in jax.sharding.get_abstract_mesh().axis_names if name in varying - _varying(aval)
        )
        alike.append(_make_varying(x, missing) if missing else x)
    return _primitive.bind(*alike, operation=operation)


def _varying(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma  # before JAX 0.10


@_primitive.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, operation: Operation) -> tuple[list[Any], Any]:
    model = next((aval for aval in avals if not aval.sharding.mesh.empty), jax.core.ShapedArray((), np.int32))
    sharding = model.sharding.update(spec=PartitionSpec())
    results = [
        model.update(shape=shape, dtype=_dtype(scalar), weak_type=False, sharding=sharding)
        for shape, scalar in operation.results(list(map(_describe, avals)))
    ]
    return results, _side_effects() if _has_side_effect(operation) else frozenset()


def _has_side_effect(operation: Operation) -> bool:
    return operation.call.has_side_effect and not operation.derivatives


@functools.cache
def _side_effects() -> Any:
    """Those of `jax.ffi.ffi_call`, which control flow and lowering know."""
    return jax.make_jaxpr(jax.ffi.ffi_call("treadle_cpu", (), has_side_effect=True))().effects


@functools.partial(jax.jit, static_argnames="operation")
def _compiled(*operands: Any, operation: Operation) -> list[Any]:
    return _primitive.bind(*operands, operation=operation)


@_primitive.def_impl
def _run_eagerly(*operands: Any, operation: Operation) -> list[Any]:
    with jax.disable_jit(False):
        return _compiled(*operands, operation=operation)


def _lower(context: Any, *operands: Any, operation: Operation, platform: str) -> Any:
    operation.require()
    is_replayable = platform == "cuda" and operation.can_replay(list(map(_describe, context.avals_in)))
    target = f"treadle_{platform}" + "_replayable" * is_replayable
    rule = jax.ffi.ffi_lowering(
        target, has_side_effect=_has_side_effect(operation), operand_output_aliases=operation.in_out
    )
    return rule(context, *operands, operation=operation.encode()[0])


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: Operation) -> tuple[list[Any], list[Any]]:
    """Forward mode runs the "jvp" that this binds. Reverse mode takes only its transpose."""
    described = list(map(_describe, primals))
    recording, count = operation.recording(described), len(operation.results(described))
    results = _bind(recording, primals)
    inputs = [at for at, x in enumerate(tangents) if type(x) is not ad.Zero and described[at].has_gradient]
    inputs = [at for at in inputs if at not in operation.fixed]
    outputs = [at for at, x in enumerate(results) if _describe(x).has_gradient]
    pushed = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[:count]]
    if inputs and outputs:
        operands = [*primals, *(results[at] for at in recording.residuals), *(tangents[at] for at in inputs)]
        for at, tangent in zip(outputs, _bind(recording.derivative("jvp", inputs, outputs), operands), strict=True):
            pushed[at] = tangent
    return results[:count], pushed


def _transpose(cotangents: Sequence[Any], *operands: Any, operation: Operation) -> list[Any]:
    mode, inputs, outputs = operation.derivatives[-1] if operation.derivatives else (None, (), ())
    # A "jvp" is linear in its last operands, and the transpose of a "vjp" of the same parent.
    linear, resulting = (inputs, outputs) if mode == "jvp" else (outputs, inputs)
    known = operands[: len(operands) - len(linear)]
    if mode is None or any(map(ad.is_undefined_primal, known)):
        name = operation.function.signature.name
        raise NotImplementedError(f"the operator '{name}' is not known to be linear; use jax.vjp to transpose it")
    given = {at: x for at, x in zip(resulting, cotangents, strict=True) if type(x) is not ad.Zero}
    wanted = [at for at, x in zip(linear, operands[len(known) :], strict=True) if ad.is_undefined_primal(x)]
    found = {}
    if given:
        parent = operation.parent
        other = (
            parent.derivative("vjp", wanted, [*given]) if mode == "jvp" else parent.derivative("jvp", [*given], wanted)
        )
        found = dict(zip(wanted, _bind(other, [*known, *given.values()]), strict=True))
    return [None] * len(known) + [found.get(at) for at in linear]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, operation: Operation) -> tuple[list[Any], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    unshared = operation.unshared
    moved = [
        jax.lax.broadcast(x, (size if at in unshared else 1,)) if axis is None else jax.numpy.moveaxis(x, axis, 0)
        for at, (x, axis) in enumerate(zip(operands, axes, strict=True))
    ]
    results = _bind(operation.batched(size), moved)
    return results, [0] * len(results)


def _finish_effects() -> None:
    """JAX waits for them at exit too, and reports their errors, but only after the gate has closed."""
    with contextlib.suppress(Exception):
        jax.effects_barrier()


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, functools.partial(_lower, platform=_platform), _platform)
for _target, _address in xla_ffi.entry_points().items():
    jax.ffi.register_ffi_target(_target, jax.ffi.pycapsule(_address), xla_ffi.TARGETS[_target])
atexit.register(_finish_effects)
