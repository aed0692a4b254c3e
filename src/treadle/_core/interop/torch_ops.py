"""PyTorch operators from kernels and Python functions. Each decomposes into `treadle::run` of an `Operation`."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C._functorch import TransformType, is_legacy_batchedtensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._library.custom_ops import CustomOpDef
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

from treadle._core.errors import ArgumentValueError
from treadle._core.interop.pure.buffers import Buffer
from treadle._core.interop.pure.functions import Function, Symbol
from treadle._core.interop.pure.operations import Operation
from treadle._core.interop.pure.signatures import Operand, element, evaluate
from treadle._core.interop.streams import on_their_stream
from treadle._core.interop.torch_arrays import (
    device_from_torch,
    dtype_from_torch,
    dtype_to_torch,
    stream_to_torch,
    to_torch,
)
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayType, is_composite_type, is_generic
from treadle._core.types.scalars import ScalarValue

_uses_of_name: collections.Counter[str] = collections.Counter()
_scalar_of = functools.cache(dtype_from_torch)


def new_name(name: str) -> str:
    stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in name)
    _uses_of_name[stem] += 1
    return f"treadle::kernel{_uses_of_name[stem]}_{stem}"


class Operator(CustomOpDef):
    """Its schema has a parameter for each leaf. A call of this object also takes structs, and tensors for numbers.

    `made_by` makes another, and is what a pickle holds.
    """

    def __init__(self, function: Function, launch_dims: Any, output_dims: Any, made_by: Callable[[], Any]) -> None:
        self._made_by = made_by
        self._signature = signature = function.signature
        self._launch_dims, self._output_dims = launch_dims, output_dims
        # Dynamo puts a call of this in its graph, and only the tracing of autograd sees what it is made of.
        untraced = torch.compiler.disable(functools.partial(_call, function))
        # In PyTorch 2.7 it overlooks that mark on a function that is itself an attribute.
        self._in_graph = (torch.compiler.allow_in_graph(lambda *args: untraced(*args)),)
        paths = signature.input_paths
        labels = [path if path.isascii() and path.isidentifier() else f"argument{at}" for at, path in enumerate(paths)]
        inputs = [f"{_schema_type(signature.leaves[path])} {label}" for path, label in zip(paths, labels, strict=True)]
        outputs = ["Tensor?" if path in paths else "Tensor" for path in signature.output_paths]
        namespace, _, name = function.key.partition("::")
        super().__init__(namespace, name, f"({', '.join(inputs)}) -> ({', '.join(outputs)})", self._decompose)
        self.__name__ = signature.name

    def __reduce__(self) -> tuple[Any, ...]:
        return self._made_by, ()

    def __deepcopy__(self, memo: Any) -> Operator:
        """Copies of a model share it, as they share functions."""
        return self

    def _register_to_dispatcher(self, *tags: Any) -> None:
        """The usual autograd kernel of a custom operator refuses `torch.func`, and drops tangents."""
        self._lib.define(self._name + self._schema, tags=[torch.Tag.pt2_compliant_tag])
        self._opoverload = getattr(getattr(torch.ops, self._namespace), self._name).default
        for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
            self._lib.impl(self._name, self._decompose, key)

    def _call(self, inputs: Sequence[Any], leaves: Sequence[Any]) -> tuple[Any, ...]:
        return self._in_graph[0](leaves, evaluate(self._launch_dims, inputs), evaluate(self._output_dims, inputs))

    def _decompose(self, *leaves: Any) -> Any:
        signature = self._signature
        inputs = signature.nest(signature.inputs, dict(zip(signature.input_paths, leaves, strict=True)))
        results = self._call(inputs, list(leaves))
        return results[0] if len(results) == 1 else results

    def _record_by_name(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """For `torch.jit.trace`, which would take the shapes of a plan for constants."""
        for path, leaf in zip(self._signature.input_paths, leaves, strict=True):
            if path not in self._signature.arrays and isinstance(leaf, torch.Tensor | list | tuple):
                problem = "torch.jit.trace records only tensors for arrays, and plain numbers; use torch.export"
                self._signature.refuse(path, TypeError(problem))
        results = self._opoverload(*leaves)
        return results if isinstance(results, tuple) else (results,)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        signature = self._signature
        inputs = signature.bind(args, keywords)
        leaves = signature.flatten(inputs)
        for leaf in leaves:
            if isinstance(leaf, torch.fx.Proxy):
                return leaf.tracer.create_proxy("call_function", self, args, keywords)
        plain = [_traceable(leaf) for leaf in leaves]
        results = self._record_by_name(plain) if torch.jit.is_tracing() else self._call(inputs, plain)
        values = dict(zip([*signature.input_paths, *signature.output_paths], [*leaves, *results], strict=True))
        outputs = signature.nest(signature.outputs, values)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _schema_type(t: Any) -> str:
    if isinstance(t, ArrayType):
        return "Tensor?"
    if is_generic(t):
        return "Scalar"
    scalar = layout.scalar_type_of(t)
    kind = "bool" if scalar is scalars.bool else "SymInt" if scalar in scalars.INT_TYPES else "float"
    return kind + "[]" * is_composite_type(t)


def _traceable(value: Any) -> Any:
    """A graph of Dynamo's holds only tensors and plain data."""
    if isinstance(value, array):
        return to_torch(value)
    return value.value if isinstance(value, ScalarValue) else value


def _call(function: Function, leaves: Sequence[Any], launch_dims: Any, output_dims: Any) -> tuple[Any, ...]:
    """A result for each of the signature's `output_paths`."""
    signature = function.signature
    given = zip(signature.input_paths, leaves, strict=True)
    values = {path: _as_declared(signature.leaves[path], _stacked(leaf)) for path, leaf in given}
    tensors = {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}
    described = [
        _describe(value) if path in tensors else Symbol(value) if isinstance(value, torch.SymInt) else value
        for path, value in values.items()
    ]
    call, needed = function.plan(described, launch_dims, output_dims)
    arrays = [tensor for path, tensor in tensors.items() if path in signature.arrays] or list(tensors.values())
    device, operands = arrays[0].device if arrays else torch.get_default_device(), []
    for (path, tensor), scalar in zip(tensors.items(), needed, strict=True):
        if path not in signature.arrays:
            tensor = tensor.to(device, _dtype(scalar))
        elif tensor.device != device or tensor.layout != torch.strided:
            problem = f"expected a dense tensor on '{device}', got a {tensor.layout} one on '{tensor.device}'"
            signature.refuse(path, ValueError(problem))
        operands.append(tensor)
    results = _apply(Operation(call), device, operands)
    computed = {path: result for (path, _, _), result in zip(call.results, results, strict=True)}
    return tuple(map(computed.get, signature.output_paths))


def _as_declared(t: Any, value: Any) -> Any:
    """Undo what has changed the type of a tensor for an array: autocast, or `to_torch`, which gives integers a sign."""
    if not (isinstance(value, torch.Tensor) and isinstance(t, ArrayType)) or is_generic(t.dtype):
        return value
    scalar = element(t).scalar
    if value.dtype == (declared := _dtype(scalar)):
        return value
    if value.dtype == dtype_to_torch(scalar):
        return value.view(declared)
    is_eligible = declared.is_floating_point and value.is_floating_point() and value.dtype != torch.float64
    return value.to(declared) if is_eligible and torch.is_autocast_enabled(value.device.type) else value


def _stacked(value: Any) -> Any:
    """A vector that is spelled as a list with tensors in it becomes one tensor, and so keeps their gradients."""
    if not isinstance(value, list | tuple):
        return value
    parts = list(map(_stacked, value))
    model = next((part for part in parts if isinstance(part, torch.Tensor)), None)
    return value if model is None else torch.stack([torch.as_tensor(part, device=model.device) for part in parts])


def _describe(tensor: torch.Tensor) -> Operand:
    return Operand(tuple(tensor.shape), _scalar_of(tensor.dtype))


def _dtype(scalar: Any) -> torch.dtype:
    return getattr(torch, scalar.__name__)


def _apply(operation: Operation, device: torch.device, operands: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    operation.require()
    if any(map(is_legacy_batchedtensor, operands)):
        return _apply_to_legacy_batch(operation, device, operands)
    is_transformed = torch._C._are_functorch_transforms_active()
    if is_transformed and (latest := retrieve_current_functorch_interpreter()).key() == TransformType.Functionalize:
        rule: Any = FunctorchFunctionalizeAPI(latest)  # An `autograd.Function` can have no rule for it.
        unwrapped = rule.unwrap_tensors(tuple(operands))
        with rule.redispatch_to_next():
            return rule.wrap_tensors(tuple(_apply(operation, device, unwrapped)))
    # A transformation of `torch.func` hides from its inner ones whether the outer ones want a gradient.
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    may_have_tangents = torch.autograd.forward_ad._current_level >= 0
    if not (is_tracked or may_have_tangents or is_transformed):
        return _Transformable.forward(operation, device, *operands)
    recording = operation.recording(list(map(_describe, operands)))
    results = _Transformable.apply(recording, device, *operands)
    return results if recording is operation else results[:-1]


def _apply_to_batch(
    operation: Operation, device: torch.device, operands: Sequence[Any], axes: Sequence[int | None], size: int
) -> tuple[torch.Tensor, ...]:
    """The batch is the first axis of each result."""
    unshared = operation.unshared
    moved = [
        x.expand(size if at in unshared else 1, *x.shape) if axis is None else x.movedim(axis, 0)
        for at, (x, axis) in enumerate(zip(operands, axes, strict=True))
    ]
    return tuple(_apply(operation.batched(size), device, moved))


def _apply_to_legacy_batch(operation: Operation, device: torch.device, operands: Sequence[Any]) -> list[torch.Tensor]:
    """`vectorize=True` and `is_grads_batched=True` use an older `vmap`, which asks no rule and tells no level."""

    def has(x: torch.Tensor, level: int) -> bool:  # Any other tensor is expanded to the size that is asked for.
        return len(torch._remove_batch_dim(x, level, 0, 0)) == len(torch._remove_batch_dim(x, level, 1, 0))

    level = next(level for level in itertools.count() if any(has(x, level) for x in operands))
    axes = [0 if has(x, level) else None for x in operands]
    whole = [x if at is None else torch._remove_batch_dim(x, level, 1, 0) for x, at in zip(operands, axes, strict=True)]
    results = _apply_to_batch(operation, device, whole, axes, len(whole[axes.index(0)]))
    return [torch._add_batch_dim(result, 0, level) for result in results]


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, device: torch.device, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The host can read its own token with no wait, but a compiled graph with one could be no CUDA graph.
        is_compiling = torch._guards.TracingContext.try_get() is not None or torch.compiler.is_compiling()
        token_device = device if is_compiling or device.type != "cuda" else torch.device("cpu")
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(torch.ops.treadle.run.default(*operation.encode(), device, token_device, operands))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        context.operation, context.device, *operands = inputs
        context.outputs = [at for at, result in enumerate(output) if result.is_floating_point()]
        context.result_count = len(output)
        kept = [*operands, *(output[at] for at in context.operation.residuals)]
        context.save_for_backward(*kept)
        context.save_for_forward(*kept)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        needs = context.needs_input_grad[2:]
        inputs = [at for at, need in enumerate(needs) if need]
        if context.operation.derivatives:  # What nobody has asked for may be of the third order.
            inputs = [at for at in inputs if _is_asked_for(context.next_functions[at][0])]
        outputs = [at for at in context.outputs if seeds[at] is not None]
        gradients = _derive(context, "vjp", inputs, outputs, [seeds[at] for at in outputs])
        return None, None, *map(gradients.get, range(len(needs)))

    @staticmethod
    def jvp(context: Any, _operation: None, _device: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        inputs = [at for at, tangent in enumerate(tangents) if tangent is not None]
        pushed = _derive(context, "jvp", inputs, context.outputs, [tangents[at] for at in inputs])
        return tuple(map(pushed.get, range(context.result_count)))

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], operation: Operation, device: torch.device, *operands: Any) -> Any:
        results = _apply_to_batch(operation, device, operands, axes[2:], info.batch_size)
        return results, (0,) * len(results)


# Each `apply` asks for it, which would take a tenth of a small call.
_Transformable.forward.__signature__ = inspect.signature(_Transformable.forward)  # type: ignore[attr-defined]


def _is_asked_for(node: Any) -> bool:
    """Whether the backward pass that is running uses the gradient that goes to this node of its graph."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # for a leaf whose gradient `torch.autograd.grad` returns
        return True


def _derive(
    context: Any, mode: Any, inputs: list[int], outputs: list[int], given: list[Any]
) -> dict[int, torch.Tensor]:
    fixed = context.operation.fixed
    if mode == "jvp":
        given = [tangent for at, tangent in zip(inputs, given, strict=True) if at not in fixed]
    inputs = [at for at in inputs if at not in fixed]
    if not (inputs and outputs):
        return {}
    derivative = context.operation.derivative(mode, inputs, outputs)
    results = _apply(derivative, context.device, [*context.saved_tensors, *given])
    return dict(zip(outputs if mode == "jvp" else inputs, results, strict=True))


def _allocate(
    text: str,
    symbols: Sequence[Any],
    device: torch.device,
    token_device: torch.device,
    operands: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    operation = Operation.decode(text, symbols)
    results, token = operation.results(list(map(_describe, operands))), operation.residuals[-1:]
    return [
        torch.empty(shape, dtype=_dtype(scalar), device=token_device if at in token else device)
        for at, (shape, scalar) in enumerate(results)
    ]


def _run(
    text: str,
    symbols: Sequence[int],
    device: torch.device,
    token_device: torch.device,
    operands: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    if device.type not in ("cpu", "cuda"):
        raise ArgumentValueError(f"kernels run on the CPU and on CUDA, not on '{device}'")
    ours = CPU if device.type == "cpu" else device_from_torch(device)

    def share(tensor: torch.Tensor) -> Buffer:
        # A graph of PyTorch's has a pool for its tensors, and "reduce-overhead" raises if anything else holds one.
        owner = None if is_in_their_graph else tensor.detach()
        return Buffer(CPU if tensor.is_cpu else ours, tensor.data_ptr(), *_describe(tensor), owner)

    with contextlib.nullcontext(False) if ours is CPU else _on_current_stream(device, ours) as is_in_their_graph:
        results = _allocate(text, symbols, device, token_device, operands)
        dense = [tensor.resolve_neg().contiguous() for tensor in operands]
        Operation.decode(text, symbols).run(ours, list(map(share, dense)), list(map(share, results)))
    return results


def _run_with_autograd(text: str, symbols: Sequence[Any], device: torch.device, _: Any, operands: Sequence[Any]) -> Any:
    """For a graph that `torch.export` or `make_fx` has traced."""
    return list(_apply(Operation.decode(text, symbols), device, operands))


@contextlib.contextmanager
def _on_current_stream(place: torch.device, device: Any) -> Iterator[bool]:
    """PyTorch's current stream, unless Treadle's is capturing: then PyTorch's own steps have to go there too."""
    stream = stream_to_torch(device) if device.stream.is_capturing else torch.cuda.current_stream(place)
    with torch.cuda.stream(stream), on_their_stream(device, stream.cuda_stream) as is_in_their_graph:
        yield is_in_their_graph


_library = torch.library.Library("treadle", "FRAGMENT")
_library.define(
    "run(str operation, SymInt[] symbols, Device device, Device token_device, Tensor[] operands) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
_library.impl("run", torch.compiler.disable(_run), "CompositeExplicitAutograd")
_library.impl("run", _run_with_autograd, "Autograd")
torch.library.register_fake("treadle::run", _allocate, lib=_library)
