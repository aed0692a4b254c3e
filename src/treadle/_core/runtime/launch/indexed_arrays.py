"""`wp.indexedarray`: chosen rows, columns and so on of an array, without a copy."""

from __future__ import annotations

import builtins
import math
from typing import Any, Generic

import numpy as np

from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime.arrays import copying, host_data, references
from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.arrays.operators import ArrayOperators, Element, Rank
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.devices.lookup import DeviceLike, get_device
from treadle._core.runtime.launch.declarations import func
from treadle._core.runtime.launch.mapping import map
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import (
    MAX_DIMENSIONS,
    ArrayType,
    FixedDimensions,
    IndexedArrayType,
    describe_value,
    type_repr,
)


@func
def _same(value: Any) -> Any:
    return value


class indexedarray(ArrayOperators, Generic[Element, Rank]):
    """A view of `data` through a contiguous int32 array of indices for each axis, or None for all of an axis.

    Without `data` it is empty and serves as an annotation.
    """

    __module__ = "treadle"
    type_class = IndexedArrayType
    is_contiguous = False

    def __init__(self, data: array | None = None, indices: Any = None, dtype: Any = None, ndim: Any = None) -> None:
        if data is None:
            data = array(dtype=dtype, ndim=ndim)
        elif not isinstance(data, array):
            raise ArgumentTypeError(f"the data of an indexed array is a wp.array, got {describe_value(data)}")
        elif ArrayType(dtype or data.dtype, ndim or data.ndim) is not data.array_type:
            raise ArgumentValueError(f"dtype and ndim must be those of the data, which is {type_repr(data)}")
        given = builtins.list(indices) if isinstance(indices, builtins.list | tuple) else [indices]
        self.data = data
        self.indices: builtins.list[Any] = given + [None] * (MAX_DIMENSIONS - len(given))
        self._check_indices()
        self.dtype, self.ndim, self.device, self.pinned = data.dtype, data.ndim, data.device, data.pinned
        self.shape = tuple(n if i is None else i.size for n, i in zip(data.shape, self.indices, strict=False))
        self.size = math.prod(self.shape)
        self.array_type = IndexedArrayType(data.dtype, data.ndim)
        self.read_only, self._referenced = data.read_only, data._referenced
        self.writable_type = None if data.read_only else self.array_type

    def _check_indices(self) -> None:
        for axis, indices in enumerate(self.indices):
            if indices is None:
                continue
            if axis >= len(self.data.shape):
                raise ArgumentValueError(f"there are indices for axis {axis}, but the data has shape {self.data.shape}")
            if not isinstance(indices, array) or indices.array_type is not ArrayType(scalars.int32):
                raise ArgumentValueError(f"indices are a 1-D array of int32, got {describe_value(indices)}")
            if not indices.is_contiguous or indices.device is not self.data.device:
                raise ArgumentValueError(f"indices must be contiguous, and on the data's device '{self.data.device}'")

    def __class_getitem__(cls, parameters: Any) -> IndexedArrayType:
        return cls.annotation(parameters)

    @property
    def descriptor(self) -> bytes:  # type: ignore[override]
        pointers = [0 if indices is None else indices._ptr or 0 for indices in self.indices[:MAX_DIMENSIONS]]
        padding = (0,) * (MAX_DIMENSIONS - len(self.shape))
        return layout.INDEXED_DESCRIPTOR.pack(self.data.descriptor, *pointers, *self.shape, *padding)

    @property
    def requires_grad(self) -> bool:
        """Whether `data` has a gradient."""
        return self.data.requires_grad

    @property
    def grad(self) -> indexedarray | None:
        """The same elements of the data's gradient."""
        return None if self.data.grad is None else indexedarray(self.data.grad, self.indices)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return self.size > 0

    def __str__(self) -> str:
        return str(self.contiguous()) if self.size else repr(self)

    def __repr__(self) -> str:
        return f"indexedarray(shape={self.shape}, dtype={type_repr(self.dtype)})"

    def __getstate__(self) -> dict[str, Any]:
        return {"data": self.data, "indices": self.indices}

    def __setstate__(self, state: dict[str, Any]) -> None:
        indexedarray.__init__(self, state["data"], state["indices"])

    def contiguous(self) -> array:
        """A copy of the chosen elements."""
        gathered = array(None, self.dtype, self.shape, device=self.device, requires_grad=self.requires_grad)
        copying.copy(gathered, self)
        return gathered

    def to(self, device: DeviceLike) -> Any:
        """This array if it is on the device, otherwise a copy of the chosen elements there."""
        return self if get_device(device) is self.device else self.contiguous().to(device)

    def numpy(self) -> np.ndarray:
        """A copy of the chosen elements."""
        axes = [np.arange(n) if i is None else i.numpy() for n, i in zip(self.shape, self.indices, strict=False)]
        return self.data.numpy()[np.ix_(*axes)]

    def list(self) -> builtins.list[Any]:
        """A copy of the chosen elements, as a flat list of Python values."""
        return self.contiguous().list()

    def zero_(self) -> None:
        """Set every chosen element to zero."""
        self._fill_bytes(bytes(self._element_size))

    def fill_(self, value: Any) -> None:
        """Set every chosen element to `value`."""
        self._fill_bytes(host_data.element_bytes(self.array_type.dtype, value))
        references.note_fill(self.data, value)

    def assign(self, src: Any) -> None:
        """Copy an array, a NumPy array or a list into the chosen elements."""
        copying.copy(self, src if isinstance(src, ArrayOperators) else array(src, self.dtype, device=self.device))

    @property
    def _is_lent(self) -> bool:
        return self.data._is_lent

    @property
    def _element_size(self) -> int:
        return self.data._element_size

    def _require_writable(self) -> None:
        self.data._require_writable()

    def _fill_bytes(self, element: bytes) -> None:
        one = array(np.frombuffer(element, layout.numpy_dtype(self.array_type.dtype)), self.dtype, device=self.device)
        map(_same, one._view(0, self.shape, (0,) * self.ndim), out=self)

    @staticmethod
    def _copy_elements(dest: Any, src: Any, dest_offset: int, src_offset: int, count: int) -> None:
        """The work of `wp.copy` when either side is indexed. It is a launch, so a tape records it as one."""
        if dest.ndim == src.ndim == 1:
            dest, src = _part(dest, dest_offset, count), _part(src, src_offset, count)
        elif dest.shape != src.shape or count != src.size:
            raise ArgumentValueError(
                f"an indexed array of several dimensions is copied whole, to the same shape; got {count} elements "
                f"from the shape {src.shape} to the shape {dest.shape}"
            )
        if isinstance(dest, array) and dest.device is not src.device:
            copying.copy(dest, src.contiguous())
        else:
            map(_same, _as_source(src, dest.dtype, dest.device), out=dest)


indexedarray1d, indexedarray2d, indexedarray3d, indexedarray4d = (
    FixedDimensions(indexedarray, n) for n in (1, 2, 3, 4)
)


def _part(whole: Any, offset: int, count: int) -> Any:
    part = slice(offset, offset + count)
    if isinstance(whole, array):
        return whole[part]
    return whole.data[part] if whole.indices[0] is None else indexedarray(whole.data, whole.indices[0][part])


def _as_source(src: Any, dtype: Any, device: Device) -> Any:
    src = src.to(device)
    return src.view(dtype) if isinstance(src, array) else indexedarray(src.data.view(dtype), src.indices)
