"""What kernels and Python functions have in common: the planning of a call, and the buffers of its two passes."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle._core.errors import ArgumentValueError
from treadle._core.interop.pure.buffers import Arguments, Buffer
from treadle._core.interop.pure.signatures import Operand, Shape, Signature, element, outer_shape
from treadle._core.interop.pure.taping import CompleteTape
from treadle._core.settings.option import suggestion
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayType, describe_value

OPERAND = "*"

# Compiled programs name their functions, and nothing tells when the last of those has run.
_functions: dict[str, Function] = {}
_numbers = itertools.count(1)


class Symbol(NamedTuple):
    """An integer argument that a framework's compiler leaves open."""

    value: Any


class Call(NamedTuple):
    """All that a call's shapes, types and constants decide, as plain data."""

    function: str
    given: tuple[Any, ...]  # for each input leaf: `OPERAND`, None, a constant's bytes in hexadecimal, or an integer
    dim: Shape
    results: tuple[tuple[str, Shape, str], ...]  # the path, the shape and the name of the scalar type
    has_side_effect: bool = False

    @property
    def operand_paths(self) -> list[str]:
        paths = find(self.function).signature.input_paths
        return [path for path, how in zip(paths, self.given, strict=True) if type(how) is str and how == OPERAND]


def find(key: str) -> Function:
    if key not in _functions:
        raise ArgumentValueError(
            f"this program was compiled with the operator '{key}', which this process has not made"
        )
    return _functions[key]


class Function(abc.ABC):
    """`key` names it in compiled programs. Without one it gets a new one."""

    def __init__(self, signature: Signature, key: str | None) -> None:
        self.signature, self.key = signature, key or f"{signature.name}#{next(_numbers)}"
        _functions[self.key] = self

    # Tracing

    def plan(self, values: Sequence[Any], launch_dims: Any, output_dims: Any) -> tuple[Call, list[Any]]:
        """`values` are the input leaves, with an `Operand` for each array. Also gives the scalar type for each."""
        signature = self.signature
        by_path = dict(zip(signature.input_paths, values, strict=True))
        operands = {path: value for path, value in by_path.items() if isinstance(value, Operand)}
        types = signature.types(operands)
        given = tuple(self._given(path, types[path], value) for path, value in by_path.items())
        arrays = {path: operand for path, operand in operands.items() if path in signature.arrays}
        shapes = {path: outer_shape(types[path], operand.shape) for path, operand in arrays.items()}
        stated = self._stated_shapes(types, output_dims)
        if launch_dims is None:
            dim, covered = self._default_dim(types, shapes, {path: shape for path, shape in stated.items() if shape})
        else:
            dim = covered = _as_shape(launch_dims)
        has_no_axes = bool(arrays) and all(x.shape == element(types[path]).shape for path, x in arrays.items())
        results = []
        for path in signature.output_paths:
            t, (inner, scalar) = types[path], element(types[path])
            if path in arrays:
                results.append((path, arrays[path].shape, scalar.__name__))
            elif path in stated:
                results.append((path, stated[path] + inner, scalar.__name__))
            elif path not in by_path:
                usual = next((each for each in (covered, *shapes.values()) if len(each) == t.ndim), covered)
                self._check_rank(path, t, usual)
                results.append((path, inner if has_no_axes and set(usual) == {1} else usual + inner, scalar.__name__))
        return Call(self.key, given, dim, tuple(results)), [element(types[path]).scalar for path in operands]

    def _given(self, path: str, t: Any, value: Any) -> Any:
        if isinstance(value, Operand):
            self.signature.check_operand(path, t, value)
            return OPERAND
        if isinstance(t, ArrayType):
            if value is not None:
                self.signature.refuse(path, TypeError(f"expected a tensor or None, got {describe_value(value)}"))
            return None
        if isinstance(value, Symbol):
            if t in scalars.INT_TYPES:
                return value.value
            value = int(value.value)
        try:
            return layout.pack(t, value).hex()
        except (TypeError, ValueError) as error:
            self.signature.refuse(path, error)

    def _stated_shapes(self, types: Mapping[str, Any], output_dims: Any) -> dict[str, Shape]:
        """Of the outputs that are no inputs, without the axes of their elements. A shape of () stands for one."""
        signature, stated = self.signature, {}
        if isinstance(output_dims, Mapping):
            names = [*signature.outputs, *signature.output_paths]
            for wrong in output_dims.keys() - names:
                raise ArgumentValueError(f"'{signature.name}' has no output '{wrong}'{suggestion(wrong, names)}")
        for path in signature.output_paths:
            given = output_dims
            if isinstance(output_dims, Mapping):
                given = output_dims.get(path, output_dims.get(path.partition(".")[0]))
            if given is not None and path not in signature.input_paths:
                t, shape = types[path], _as_shape(given)
                stated[path] = shape[: t.ndim] if shape[t.ndim :] == element(t).shape else shape
                if shape:
                    self._check_rank(path, t, stated[path])
        return stated

    def _check_rank(self, path: str, t: ArrayType, shape: Shape) -> None:
        if len(shape) != t.ndim or any(isinstance(extent, int) and extent < 0 for extent in shape):
            problem = f"it is {t.ndim}-D, so its shape cannot be {shape}; give output_dims"
            self.signature.refuse(path, ValueError(problem))

    @abc.abstractmethod
    def _default_dim(
        self, types: Mapping[str, Any], inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]
    ) -> tuple[Shape, Shape]:
        """The launch, and the shape that it covers, from the shapes that are known. With tiles the two differ."""

    @abc.abstractmethod
    def outputs_to_save(self, types: Mapping[str, Any]) -> frozenset[str]:
        """Those that the backward pass would otherwise compute again."""

    @abc.abstractmethod
    def require_gradient(self, paths: Sequence[str]) -> None:
        """Raise unless it can be differentiated with respect to these inputs."""

    @abc.abstractmethod
    def can_replay(self, types: Mapping[str, Any], operand_paths: Sequence[str], is_backward: bool) -> bool:
        """Whether a CUDA graph of one run does what another run would."""

    # Running

    def arguments(
        self, call: Call, device: Any, batch: Shape, operands: Sequence[Buffer], results: Sequence[Buffer]
    ) -> Arguments:
        inputs = dict(zip(call.operand_paths, operands, strict=True))
        types = self.signature.types({path: Operand(x.shape[len(batch) :], x.scalar) for path, x in inputs.items()})
        constants = {
            path: layout.unpack(types[path], bytes.fromhex(how)) if isinstance(how, str) else how
            for path, how in zip(self.signature.input_paths, call.given, strict=True)
            if path not in inputs
        }
        outputs = {path: result for (path, _, _), result in zip(call.results, results, strict=True)}
        return Arguments(device, batch, call.dim, types, constants, inputs, outputs, {}, None)

    @abc.abstractmethod
    def forward(self, arguments: Arguments) -> None:
        """Compute the outputs, which have their first contents, and write the token if there is one."""

    @abc.abstractmethod
    def backward(self, arguments: Arguments) -> None:
        """Add to the gradients of the inputs. Those of the outputs hold the seeds; the outputs hold nothing yet."""

    @abc.abstractmethod
    def on_tapes(self, arguments: Arguments, use: Callable[[CompleteTape, Arguments], None]) -> None:
        """Record each part of the batch on a tape, and `use` that. The outputs hold nothing yet."""


def _as_shape(dims: Any) -> Shape:
    """Symbols stay as they are, and NumPy's integers become Python's."""
    extents = dims if isinstance(dims, Sequence) or getattr(dims, "shape", None) else (dims,)
    for wrong in (extent for extent in extents if not hasattr(extent, "__index__")):
        raise ArgumentValueError(f"launch_dims and output_dims are made of integers, got {describe_value(wrong)}")
    return tuple(extent.__index__() if hasattr(extent, "dtype") else extent for extent in extents)
