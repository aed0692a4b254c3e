"""The types that a generated kernel's arrays hold: scalars, vectors, matrices and structs."""

import itertools
from typing import NamedTuple

import numpy as np

_SUFFIXES = {"float16": "h", "float32": "f", "float64": "d", "int8": "b", "uint8": "ub", "int16": "s", "uint16": "us"}
_SUFFIXES |= {"int32": "i", "uint32": "ui", "int64": "l", "uint64": "ul"}
_SCALARS = (*_SUFFIXES, *["float32"] * 6, "float64", "int32")


class Element(NamedTuple):
    name: str  # in a kernel's source
    dtype: np.dtype
    parts: tuple[tuple[str, "Element"], ...] = ()  # each with the text that selects it
    declaration: str = ""

    @property
    def scalar(self):
        """The name of the type of all its components, unless it is a struct."""
        return None if self.dtype.names else self.dtype.base.name

    def within(self):
        """Itself and its parts at any depth."""
        yield "", self
        for path, part in self.parts:
            yield from ((path + rest, inner) for rest, inner in part.within())

    def leaves(self):
        return [(path, part.scalar) for path, part in self.within() if not part.parts]


def scalar(type):
    return Element(f"wp.{type}", np.dtype(type))


def vector(type, length):
    name = f"wp.vec{length}{_SUFFIXES[type]}" if length <= 4 else f"wp.types.vector({length}, wp.{type})"
    return Element(name, np.dtype((type, (length,))), tuple((f"[{k}]", scalar(type)) for k in range(length)))


def matrix(type, size):
    cells = itertools.product(range(size), repeat=2)
    parts = tuple((f"[{row}, {column}]", scalar(type)) for row, column in cells)
    return Element(f"wp.mat{size}{size}{_SUFFIXES[type]}", np.dtype((type, (size, size))), parts)


def struct(name, fields):
    lines = [*(field.declaration for field in fields), f"@wp.struct\nclass {name}:\n"]
    lines += [f"    f{k}: {field.name}\n" for k, field in enumerate(fields)]
    dtype = np.dtype([(f"f{k}", field.dtype) for k, field in enumerate(fields)], align=True)
    return Element(name, dtype, tuple((f".f{k}", field) for k, field in enumerate(fields)), "".join(lines))


def random_element(random, name, depth=0):
    """`name` is for a struct."""
    type, kind = random.choice(_SCALARS), random.random()
    if kind < (0.3, 0.06, 0)[depth]:
        return struct(name, [random_element(random, f"{name}{k}", depth + 1) for k in range(random.randint(1, 4))])
    if kind < (0.42, 0.6, 0.8)[depth]:
        return scalar(type)
    if kind > (0.88, 0.96, 1)[depth]:
        return matrix(random.choice(["float32", "float32", "float64"]), random.choice([2, 3, 3, 4]))
    return vector(type, random.choice([2, 2, 3, 3, 3, 4, 4, *[5, 6] * (depth == 0)]))


def scalar_arrays(array):
    """Views of an array of any element, which together hold all but its padding."""
    if array.dtype.names is None:
        return [array]
    return [view for name in array.dtype.names for view in scalar_arrays(array[name])]
