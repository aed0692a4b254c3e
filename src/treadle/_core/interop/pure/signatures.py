"""Which parameters are inputs and which are results, and the types that a call gives them.

The last parameters are the results. Structs are taken apart into their *leaves*, the arrays and numbers, each with
a path such as "bodies.mass".
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.arrays import host_data
from treadle._core.runtime.launch import arguments
from treadle._core.settings.option import suggestion
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayType, describe_value, is_composite_type, is_generic, matches, type_repr
from treadle._core.types.structs import Struct

Shape = tuple[Any, ...]  # Under torch.compile the extents are symbols.
_Tree = dict[str, "_Tree"] | None  # the fields of a struct, or None for a leaf


class Operand(NamedTuple):
    """An array as another library sees it: the components of vectors and matrices are axes."""

    shape: Shape
    scalar: Any

    @property
    def has_gradient(self) -> bool:
        return self.scalar in scalars.FLOAT_TYPES


class Signature:
    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Any],
        defaults: Mapping[str, Any],
        num_outputs: int,
        in_out: Sequence[str],
    ) -> None:
        self.name, self.parameters, self._defaults = name, dict(parameters), dict(defaults)
        names = list(parameters)
        if not max(len(in_out), 1) <= operator.index(num_outputs) <= len(names):
            raise ArgumentValueError(f"num_outputs of '{name}' must be from {max(len(in_out), 1)} to {len(names)}")
        self.inputs = names[: len(names) - num_outputs + len(in_out)]
        for wrong in (n for n in in_out if n not in self.inputs or in_out.count(n) > 1):
            hint = suggestion(wrong, self.inputs)
            raise ArgumentValueError(f"in_out_argnames names inputs of '{name}', once each, but has '{wrong}'{hint}")
        self.outputs = [n for n in names if n in in_out or n not in self.inputs]
        self._trees = {n: _tree(t) for n, t in parameters.items()}
        leaves = {n: dict(_leaves(n, t)) for n, t in parameters.items()}
        self.leaves = {path: t for each in leaves.values() for path, t in each.items()}
        self.arrays = {path for path, t in self.leaves.items() if isinstance(t, ArrayType)}
        self.input_paths = [path for n in self.inputs for path in leaves[n]]
        self.output_paths = [path for n in self.outputs for path in leaves[n] if path in self.arrays]
        self._is_generic = any(map(is_generic, self.leaves.values()))
        for path, t in self.leaves.items():
            self._check_leaf(path, t)
        for n in (n for n in self.outputs if self.arrays.isdisjoint(leaves[n])):
            self.refuse(n, TypeError(f"a result must be an array or hold one, not {type_repr(parameters[n])}"))

    def _check_leaf(self, path: str, t: Any) -> None:
        element = t.dtype if isinstance(t, ArrayType) else t
        if isinstance(t, ArrayType) and isinstance(element, Struct) and element_of(element) is None:
            problem = f"the fields of {type_repr(element)} differ in their scalar type, so no tensor can hold them"
            self.refuse(path, TypeError(f"{problem}; use a struct of arrays"))
        if not (is_generic(element) or element_of(element)):
            self.refuse(path, TypeError(f"it must be made of numbers and plain arrays, not {type_repr(t)}"))

    def refuse(self, path: str, error: Exception) -> NoReturn:
        raise arguments.about_parameter(error, path, self.name) from None

    # Values. `torch.compile` traces these, so they look at plain data only.

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        """The value of each input."""
        for wrong in keywords:
            if wrong not in self.inputs[len(args) :]:
                problem = "two values for" if wrong in self.inputs else "no input named"
                raise ArgumentTypeError(f"'{self.name}' has {problem} '{wrong}'{suggestion(wrong, self.inputs)}")
        if len(args) == len(self.inputs):
            return list(args)
        return arguments.complete(self.name, dict.fromkeys(self.inputs), {**self._defaults, **keywords}, args)

    def flatten(self, inputs: Sequence[Any]) -> list[Any]:
        """The value of each of `input_paths`. A struct may be a dict, or any object with its fields as attributes."""
        values: list[Any] = []
        for name, value in zip(self.inputs, inputs, strict=True):
            self._flatten(name, self._trees[name], value, values)
        return values

    def _flatten(self, path: str, tree: _Tree, value: Any, values: list[Any]) -> None:
        if tree is None:
            values.append(value)
            return
        is_dict = isinstance(value, Mapping)
        for wrong in value if is_dict else ():
            if wrong not in tree:
                self.refuse(path, ValueError(f"the struct has no field '{wrong}'{suggestion(wrong, tree)}"))
        for field, branch in tree.items():
            if not (field in value if is_dict else hasattr(value, field)):
                self.refuse(path, TypeError(f"expected a struct with the field '{field}', got {describe_value(value)}"))
            self._flatten(f"{path}.{field}", branch, value[field] if is_dict else getattr(value, field), values)

    def nest(self, names: Sequence[str], values: Mapping[str, Any]) -> list[Any]:
        """These parameters from the leaves in `values`, with a dict for each struct."""
        return [_nest(name, self._trees[name], values) for name in names]

    def assemble(self, types: Mapping[str, Any], values: Mapping[str, Any]) -> list[Any]:
        """The arguments for parameters of these types. The numbers of a struct that is only a result are zero."""
        return [_assemble(name, t, values) for name, t in types.items()]

    # Types

    def types(self, operands: Mapping[str, Operand]) -> dict[str, Any]:
        """The concrete type of each leaf. One that is generic and has no array follows the first generic array."""
        if not self._is_generic:
            return self.leaves
        given = [path for path in operands if path in self.arrays and is_generic(self.leaves[path])]
        types = self.leaves | {path: self._array_type(path, operands[path]) for path in given}
        for path, t in types.items():
            if not is_generic(t):
                continue
            if not given:
                self.refuse(path, TypeError("no input decides its type; give it one with wp.overload"))
            model = types[given[0]]
            if isinstance(t, ArrayType):
                dtype = model.dtype if is_generic(t.dtype) else t.dtype
                types[path] = ArrayType(dtype, model.ndim if t.ndim is Any else t.ndim)
            else:
                types[path] = layout.scalar_type_of(model.dtype)
        return types

    def _array_type(self, path: str, operand: Operand) -> ArrayType:
        pattern, (shape, scalar) = self.leaves[path], operand
        dtype, ndim = pattern.dtype, pattern.ndim
        if is_generic(dtype):
            dtype = host_data.composite_of(scalar, () if ndim is Any else tuple(map(int, shape[ndim:])))
        t = ArrayType(dtype, max(len(shape) - len(element(dtype).shape), 1) if ndim is Any else ndim)
        if not matches(pattern, t):
            self._mismatch(path, operand)
        return t

    def check_operand(self, path: str, t: Any, operand: Operand) -> None:
        """A number may come as another scalar type, which the framework converts."""
        (shape, scalar), (inner, wanted) = operand, element(t)
        if isinstance(t, ArrayType):
            fits = scalar is wanted and (shape == inner or (len(shape) >= t.ndim and shape[t.ndim :] == inner))
        else:
            fits = shape in (inner, (1, *inner)) and (wanted in scalars.FLOAT_TYPES or not operand.has_gradient)
        if not fits:
            self._mismatch(path, operand)

    def _mismatch(self, path: str, operand: Operand) -> NoReturn:
        got = f"{type_repr(operand.scalar)} of shape {operand.shape}"
        self.refuse(path, TypeError(f"expected the numbers of {type_repr(self.leaves[path])}, got {got}"))


@functools.cache
def element_of(t: Any) -> Operand | None:
    """One value of this type as an array. A struct of one scalar type is a row of all its numbers; others have none."""
    if t in scalars.SCALAR_TYPES or is_composite_type(t):
        return Operand(host_data.element_shape(t), layout.scalar_type_of(t))
    fields = [element_of(field) for field in t.fields.values()] if _tree(t) else [None]
    if fields[0] is None or any(field is None or field.scalar is not fields[0].scalar for field in fields):
        return None
    return Operand((layout.size_of(t) // layout.size_of(fields[0].scalar),), fields[0].scalar)


def element(t: Any) -> Operand:
    """Of a leaf's concrete type."""
    found = element_of(t.dtype if isinstance(t, ArrayType) else t)
    assert found is not None
    return found


def outer_shape(t: ArrayType, shape: Shape) -> Shape:
    """That of the array over an operand. One without axes of its own, such as a 0-d tensor, has one element."""
    return shape[: len(shape) - len(element(t).shape)] or (1,) * t.ndim


def evaluate(dims: Any | Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Dimensions can be given as a function of the inputs."""
    if isinstance(dims, Mapping):
        return {name: evaluate(each, inputs) for name, each in dims.items()}
    return dims(*inputs) if callable(dims) else dims


def _tree(t: Any) -> _Tree:
    is_struct = isinstance(t, Struct) and not t.is_opaque
    return {name: _tree(field) for name, field in t.fields.items()} if is_struct else None


def _leaves(path: str, t: Any) -> Iterator[tuple[str, Any]]:
    if _tree(t) is None:
        yield path, t
    else:
        for name, field in t.fields.items():
            yield from _leaves(f"{path}.{name}", field)


def _nest(path: str, tree: _Tree, values: Mapping[str, Any]) -> Any:
    if tree is None:
        return values[path]
    kept = [field for field, branch in tree.items() if branch is not None or f"{path}.{field}" in values]
    return {field: _nest(f"{path}.{field}", tree[field], values) for field in kept}


def _assemble(path: str, t: Any, values: Mapping[str, Any]) -> Any:
    if not isinstance(t, Struct):
        return values.get(path)
    return t(*(_assemble(f"{path}.{name}", field, values) for name, field in t.fields.items()))
