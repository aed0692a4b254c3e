"""Arrays for inner loops whose indices are in range by construction."""

from collections.abc import Sequence
from typing import Any

from treadle._core import ir
from treadle._core.frontend import ArrayTerm, Memory
from treadle._core.library.geometry.support import intrinsic_helper
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import ArrayType


class UncheckedArray(ArrayTerm):
    __slots__ = ()

    def with_parts(self, parts: Sequence[ir.Value]) -> Any:
        return UncheckedArray(self.type, super().with_parts(parts).view, self.name)

    def item(self, indices: tuple[Any, ...]) -> Any:
        place = super().item(indices)
        if isinstance(place, Memory):
            place.checked = False
        return place


@intrinsic_helper
def unchecked(values: ArrayTerm) -> Any:
    """The same array, with indices that are neither checked nor counted from the end. It lasts for one function."""
    return UncheckedArray(values.type, values.view, values.name)


@intrinsic_helper
def unchecked_bits(values: ArrayTerm) -> Any:
    """As `unchecked`, with elements of 4 or 8 bytes read as unsigned integers."""
    return UncheckedArray(ArrayType(unsigned_like(values.dtype), values.ndim), values.view, values.name)


def unsigned_like(dtype: Any) -> Any:
    return scalars.uint32 if layout.size_of(dtype) == 4 else scalars.uint64
