"""`wp.array`: typed, strided memory with one to four dimensions."""

from __future__ import annotations

import builtins
import ctypes
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Generic

import numpy as np

import treadle as wp
from treadle._core.errors import ArgumentTypeError, ArgumentValueError
from treadle._core.runtime import observers
from treadle._core.runtime.arrays import copying, cuda_interface, handles, host_data, pending, references
from treadle._core.runtime.arrays.from_data import take_data
from treadle._core.runtime.arrays.operators import ArrayOperators, Element, Rank
from treadle._core.runtime.devices import lookup, memory, recordings, tracking
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Device, MemoryKind, Span
from treadle._core.runtime.devices.lookup import DeviceLike, get_device
from treadle._core.runtime.devices.memory import Region, Shape
from treadle._core.types import layout, scalars
from treadle._core.types.annotations import (
    ArrayBase,
    ArrayType,
    FixedDimensions,
    canonical_type,
    is_generic,
    type_of,
    type_repr,
)
from treadle._core.types.missing import missing
from treadle._core.types.predicates import type_ctype
from treadle._core.types.structs import Struct


@functools.lru_cache(1024)
def _arrangement(dtype: Any, shape: Shape, strides: Shape) -> tuple[ArrayType, int, int, bool, bytes]:
    """The type, element size and size of an array, whether it is contiguous, and its descriptor after the pointers."""
    element_size = layout.size_of(dtype)
    is_contiguous = memory.same_layout(shape, strides, memory.contiguous_strides(shape, element_size))
    extents = layout.pack_extents(shape, strides)
    return ArrayType(dtype, len(shape)), element_size, math.prod(shape), is_contiguous, extents


class array(ArrayOperators, Generic[Element, Rank]):
    """An array of scalars, vectors, matrices or structs.

    Give `data` to copy it (with `copy=False` to share it, and with None to share it if that can be done), `ptr` and
    `shape` to wrap memory from elsewhere, or `shape` alone to allocate. With none of them the result is empty and
    serves as an annotation. A kernel's parameter is usually written `wp.array[float]` or `wp.array2d[wp.vec3]`.

    It has the attributes `dtype`, `ndim`, `shape`, `size`, `strides` (in bytes), `device` and `is_contiguous`. A slice
    shares its memory, and arithmetic works element by element. Python reads single elements through `numpy()`.
    """

    __module__ = "treadle"

    shape: Shape
    strides: Shape  # In bytes.
    size: int
    _ptr: int | None  # Treadle's own code uses this, since `ptr` lends the memory.
    device: Device
    is_contiguous: bool
    read_only: bool
    # `array_type`, or None if read-only: one comparison tells a launch that the array needs no further check.
    writable_type: ArrayType | None

    is_transposed = False  # Whether `transpose` made it, an odd number of times.

    deleter: Callable[[int, int], None] | None = None  # As it was given with `ptr`.

    _is_annotation = False
    _shows_ptr = True
    _grad: array | None = None
    _whole: array | None = None  # of the gradient of a view: the gradient that it is a part of
    _retain_grad = False
    _owner: Any = None
    _is_foreign = True  # Whether its memory may be written in ways that no observer hears of.
    _loan: object = None  # for borrowers that keep only this object alive
    # For `update_gradients`.
    _gradients_checked = 0
    _gradients_updated: Any = None

    def __init__(
        self,
        data: Any = None,
        dtype: Any = Any,
        shape: Any = None,
        strides: Any = None,
        ptr: int | None = None,
        capacity: int | None = None,
        device: DeviceLike = None,
        pinned: bool = False,
        copy: bool | None = True,
        deleter: Callable[[int, int], None] | None = None,
        ndim: Any = None,
        grad: array | None = None,
        requires_grad: bool = False,
        retain_grad: bool = False,
    ) -> None:
        self.dtype = Any if dtype is None else scalars.PYTHON_SCALARS.get(dtype, dtype)
        is_annotation = data is None and ptr is None and shape is None
        self.device = CPU if is_annotation and device is None else get_device(device)
        self.pinned = pinned and self.device.is_cpu
        self._referenced: references.Table = {}  # What its elements point to, if they are structs.
        if data is not None:
            if ptr is not None:
                raise ArgumentValueError("an array is made from data or from ptr, not both")
            take_data(self, data, shape, strides, copy)
            for listener in tracking.listeners:
                listener.after_data(self)
        elif ptr is not None:
            self._wrap_pointer(ptr, shape, strides, capacity, deleter)
        elif shape is not None:
            self._allocate(memory.check_shape(shape), strides)
            if self.size and layout.holds_arrays(self.dtype):  # Pointers must never be garbage.
                self.device.fill(self.span(), bytes(self._element_size))
        else:
            self._become_annotation(1 if ndim is None else ndim)
        if grad is not None:
            self._take_gradient(grad)
        elif requires_grad:
            self._make_gradient()
        self.retain_grad = retain_grad

    def __class_getitem__(cls, parameters: Any) -> ArrayType:
        """`wp.array[float]` and `wp.array[float, 2]` are annotations."""
        return cls.annotation(parameters)

    # Construction

    @property
    def _element(self) -> Any:
        return canonical_type(self.dtype)

    @functools.cached_property
    def _element_size(self) -> int:
        return host_data.size_of_element(self.dtype)

    def _place(self, region: Region) -> None:
        ptr, self.shape, self.strides, self._owner, self.read_only = region
        arrangement = _arrangement(self.dtype, self.shape, self.strides)
        self.array_type, self._element_size, self.size, self.is_contiguous, extents = arrangement
        self.ndim, self._ptr = len(self.shape), ptr if self.size else None
        self.writable_type = None if self.read_only else self.array_type
        self.descriptor = layout.POINTERS.pack(self._ptr or 0, 0) + extents

    def _become_annotation(self, ndim: Any) -> None:
        self.array_type, self._is_annotation = ArrayType(self.dtype, ndim), True
        self.ndim = self.array_type.ndim
        self.shape = self.strides = (0,) * (1 if self.ndim is Any else self.ndim)
        self.size, self._ptr, self.is_contiguous, self.read_only = 0, None, True, False
        self.writable_type = self.array_type
        self.descriptor = bytes(layout.DESCRIPTOR.size)

    def _allocate(self, shape: Shape, strides: Any) -> None:
        size = host_data.size_of_element(self.dtype)
        allocator = lookup.get_preferred_device().allocate_pinned if self.pinned else self.device.allocate_array
        self._place(memory.allocate(shape, memory.check_strides(strides, shape, size), size, allocator))
        if tracking.is_on() and self.size:
            what = f"array[{type_repr(self.dtype)}, {shape if self.ndim > 1 else shape[0]}]"
            tracking.note(self._owner, self.capacity, "pinned" if self.pinned else self.device.alias, what)
        self._is_foreign = False
        for listener in tracking.listeners:
            listener.after_allocation(self)
        if self.size and references.depth(self.array_type) > 1:
            self._referenced = references.OwnTable(self._referenced, self.span()._replace(owner=self._owner))

    def _wrap_pointer(self, ptr: int, shape: Any, strides: Any, capacity: int | None, deleter: Any) -> None:
        if shape is None:
            raise ArgumentValueError("an array made from ptr needs a shape")
        ptr, shape = operator.index(ptr), memory.check_shape(shape)
        strides = memory.check_strides(strides, shape, self._element_size)
        needed = memory.byte_range(shape, strides, self._element_size)[1]
        if needed and ptr <= 0:
            raise ArgumentValueError(f"an array of shape {shape} cannot be made from the pointer {ptr}")
        if capacity is not None and capacity < needed:
            raise ArgumentValueError(f"an array of shape {shape} needs {needed} bytes, but capacity is {capacity}")
        self.deleter = deleter
        self._place(Region(ptr, shape, strides, deleter and memory.Lease(ptr, capacity or needed, deleter)))

    @classmethod
    def _over(cls, region: Region, dtype: Any, device: Device, pinned: bool = False) -> array:
        made = cls.__new__(cls)
        made.dtype, made.device, made.pinned, made._referenced = dtype, device, pinned, {}
        made._place(region)
        return made

    def _view(self, offset: int, shape: Shape, strides: Shape, dtype: Any = None) -> array:
        """Another arrangement of this memory, with the same view of the gradient."""
        region = Region((self._ptr or 0) + offset, memory.check_shape(shape), strides, self._owner, self.read_only)
        view = array._over(region, dtype or self.dtype, self.device, self.pinned)
        view._referenced, view._is_foreign = self._referenced, self._is_foreign
        if self._grad is not None:
            view._set_grad(part := self._grad._view(offset, shape, strides, dtype))
            part._whole = self._grad if self._grad._whole is None else self._grad._whole
            view._retain_grad = self._retain_grad
        return view

    def span(self, keep_shape: bool = False) -> Span:
        """The elements, as devices take them. A contiguous array is one run, unless `keep_shape`."""
        size, owner = self._element_size, (self._owner, self._referenced)
        if self.is_contiguous and not keep_shape:
            return Span(self.device, self._ptr or 0, (self.size,), (size,), size, owner)
        return Span(self.device, self._ptr or 0, self.shape, self.strides, size, owner)

    # Gradient storage

    def _set_grad(self, grad: array | None) -> None:
        self._grad = grad
        self._retain_grad &= grad is not None
        self.descriptor = (
            layout.POINTERS.pack(self._ptr or 0, grad._ptr if grad else 0) + self.descriptor[layout.POINTERS.size :]
        )

    @property
    def grad(self) -> array | None:
        """The array that holds this one's gradient, with the same type, shape and strides; or None."""
        return self._grad

    @grad.setter
    def grad(self, grad: array | None) -> None:
        self._set_grad(None) if grad is None else self._take_gradient(grad)
        handles.gradient_changes += 1

    def _take_gradient(self, grad: array) -> None:
        if not isinstance(grad, array) or grad.array_type != self.array_type or grad.shape != self.shape:
            raise ArgumentValueError(f"the gradient of {self!r} must have its type and shape, got {grad!r}")
        if grad.device is not self.device:
            raise ArgumentValueError(f"the gradient must be on device '{self.device}', not '{grad.device}'")
        if not memory.same_layout(self.shape, self.strides, grad.strides):
            raise ArgumentValueError(f"the gradient must have the strides {self.strides}, got {grad.strides}")
        grad._loan = grad._lend()  # to backward passes
        self._set_grad(grad)

    def _make_gradient(self) -> None:
        grad = array(None, self.dtype, self.shape, self.strides, device=self.device, pinned=self.pinned)
        grad.zero_()
        grad._is_foreign = True  # Backward passes write it.
        self._set_grad(grad)

    @property
    def requires_grad(self) -> bool:
        """Whether the array has a gradient. Setting it allocates one, filled with zeros, or drops it."""
        return self._grad is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if bool(wanted) != self.requires_grad:
            self._make_gradient() if wanted else self._set_grad(None)
            handles.gradient_changes += 1

    @property
    def retain_grad(self) -> bool:
        """Whether a backward pass leaves this array's gradient in place after using it."""
        return self._retain_grad

    @retain_grad.setter
    def retain_grad(self, wanted: bool) -> None:
        if wanted and self._grad is None:
            raise ArgumentValueError("retain_grad=True needs requires_grad=True")
        self._retain_grad = bool(wanted)

    # Reading from Python

    @property
    def capacity(self) -> int:
        """The number of bytes from the lowest element to the end of the highest."""
        low, high = memory.byte_range(self.shape, self.strides, self._element_size if self.size else 0)
        return high - low

    @property
    def memory_kind(self) -> MemoryKind:
        """What kind of memory holds the elements."""
        if self._is_annotation:
            return MemoryKind.UNKNOWN
        return MemoryKind.PINNED if self.pinned else self.device.memory_kind(self._ptr or 0)

    def _interface(self) -> dict[str, Any]:
        element = layout.numpy_dtype(self._element)
        inner_strides = memory.contiguous_strides(element.shape, element.base.itemsize)
        return {
            "data": (self._ptr or memory.ALIGNMENT, self.read_only),  # NumPy rejects null even with no elements.
            "shape": self.shape + element.shape,
            "strides": self.strides + inner_strides,
            "typestr": element.base.str,
            "version": 3,
        }

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if not self.device.is_cpu:
            raise AttributeError(f"an array on '{self.device}' has no __array_interface__; .numpy() copies it")
        self._require_current("NumPy")
        self._loan = self._lend()
        return self._interface()

    @property
    def ptr(self) -> int | None:
        """The address of the first element, or None if there is none."""
        if self._lend() is not None and self._owner is not None:
            memory.lend_for_good(self._owner)  # Nothing tells for how long a number is kept.
        return self._ptr if self._shows_ptr else None

    @ptr.setter
    def ptr(self, address: None) -> None:
        """Programs mark an array as having no data with None. Its memory stays valid."""
        if address is not None:
            raise ArgumentValueError("an array cannot be moved to another address; use wp.array(ptr=...)")
        self._shows_ptr = False

    def _lend(self) -> object:
        """Call it before other code gets the memory to write, and keep the result for as long as that has it."""
        if self.read_only or not self.size:
            return None
        for observer in observers.active[:]:
            observer.before_lending(self)
        return None if self._is_foreign else memory.lend(self._owner)

    @property
    def _is_lent(self) -> bool:
        return self._is_foreign or id(self._owner) in memory.loans

    def _require_like_source(self) -> None:
        """Before a device reads it. See `stand_ins.py`."""

    def _require_current(self, reader: str) -> None:
        if recordings.active and self.size:
            pending.refuse_stale([self.span()], reader)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.device.is_cuda:
            raise AttributeError(f"an array on '{self.device}' has no __cuda_array_interface__")
        self._loan = self._lend()
        stream = cuda_interface.hand_over(self.device, self._owner)
        return self._interface() | {"data": (self._ptr or 0, self.read_only), "stream": stream}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.device.is_cpu:
            raise ArgumentTypeError(f"NumPy cannot use an array on '{self.device}'; .numpy() copies it to the host")
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self, stream: Any = None, *, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        from treadle._core.runtime.arrays import dlpack

        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from treadle._core.runtime.arrays import dlpack

        return dlpack.device_of(self)

    def numpy(self) -> np.ndarray:
        """A NumPy array that shares this memory, or from a GPU, a copy.

        Vectors and matrices add axes, and structs are records. bfloat16 is that of the package `ml_dtypes` if it is
        installed, and otherwise uint16.
        """
        stored = self._stored(self._lend() if self.device.is_cpu else None)
        return (
            stored.view(scalars.numpy_bfloat16()) if layout.scalar_type_of(self.dtype) is scalars.bfloat16 else stored
        )

    def _stored(self, loan: object = None) -> np.ndarray:
        """`numpy()`, with bfloat16 as bits. Without a loan, it is only to be read."""
        self._require_current("Python")
        if not self.device.is_cpu:
            return self._downloaded()
        shared = np.asarray(memory.Exported(self._interface(), (self._owner, self._referenced, loan)))
        return shared.view(layout.numpy_dtype(self._element)) if isinstance(self._element, Struct) else shared

    def _downloaded(self) -> np.ndarray:
        if self._ptr and self.is_contiguous and not self._referenced:
            elements = np.empty(self.shape, layout.numpy_dtype(self._element))
            if self.device.download(elements.ctypes.data, self._ptr, elements.nbytes):
                return elements
        on_host = array(None, self.dtype, self.shape, device=CPU)
        copying.transfer(on_host, self)
        self.device.synchronize()
        return on_host._stored()

    def _numbers(self) -> np.ndarray:
        """`numpy()`, with bfloat16 as float32."""
        is_bfloat = layout.scalar_type_of(self.dtype) is scalars.bfloat16
        return scalars.bfloat16_values(self._stored()) if is_bfloat else self._stored()

    def list(self) -> builtins.list[Any]:
        """A copy of the elements, as a flat list of Python values."""
        element = self._element
        if element in scalars.SCALAR_TYPES and element is not scalars.bfloat16:
            return self._stored().ravel().tolist()
        data, size = self._stored().tobytes(), self._element_size
        return [layout.unpack(element, data[at : at + size], self._held_array) for at in range(0, len(data), size)]

    def _held_array(self, t: Any, descriptor: bytes) -> Any:
        """The array that was stored in a struct element; None if a kernel put it there."""
        held = self._referenced.get(descriptor, (None,))[0]
        return held if held is not None and type_of(held) is t else None

    def cptr(self) -> Any:
        """A ctypes pointer to the elements of a contiguous array."""
        self._require_contiguous("cptr")
        if not self.device.is_cpu:
            raise ArgumentValueError(f"cptr() needs an array on the CPU, got one on '{self.device}'")
        self._require_current("cptr()")
        self._loan = self._lend()
        return ctypes.cast(self._ptr or 0, ctypes.POINTER(type_ctype(self.dtype)))

    ipc_handle = missing("array.ipc_handle")

    def __ctype__(self) -> array:
        """What `Launch.set_param_at_index_from_ctype` takes."""
        return self

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return self.size > 0

    def __iter__(self) -> Iterator[array]:
        return (self[i] for i in range(len(self)))

    def __str__(self) -> str:
        return repr(self) if self._is_annotation else str(self._numbers())

    def __repr__(self) -> str:
        if is_generic(self.array_type):
            return type_repr(self)
        return f"array(shape={self.shape}, dtype={type_repr(self.dtype)})"

    def __copy__(self) -> array:
        """As in Warp, `copy.copy` shares the memory. `copy.deepcopy` and `wp.clone` do not."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        if is_generic(self.array_type):
            return functools.partial(array, dtype=self.array_type.dtype, ndim=self.ndim), ()
        elements = self.list() if isinstance(self._element, Struct) else self._stored()
        gradient = {} if self._grad is None else {"grad": self._grad, "retain_grad": self._retain_grad}
        return array, (elements, self.dtype, self.shape), (None, gradient)  # Pickle sets those attributes.

    # Views

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if any(isinstance(k, ArrayBase) for k in keys):
            return self._indexed(keys)
        offset, shape, strides = memory.select(self.shape, self.strides, key)
        if not shape:
            raise ArgumentTypeError("Python cannot index one element of an array; use .numpy()[i], or a slice")
        return self._view(offset, shape, strides)

    def __setitem__(self, key: Any, value: Any) -> None:
        """`a[1:] += 1.0` ends by assigning the view to itself. Nothing else can be assigned."""
        if not (isinstance(value, array) and value.descriptor == self[key].descriptor):
            raise ArgumentTypeError("Python cannot assign to items of an array; use .fill_(x) or .assign(x) on a slice")

    def _indexed(self, keys: tuple[Any, ...]) -> Any:
        keys = memory.without_ellipsis(keys, self.ndim)
        view = self[tuple(slice(None) if isinstance(k, ArrayBase) else k for k in keys)]
        return wp.indexedarray(view, [None if isinstance(k, slice) else k for k in keys if not hasattr(k, "__index__")])

    def _require_contiguous(self, method: str) -> None:
        if not self.is_contiguous:
            raise ArgumentValueError(f"{method}() needs a contiguous array; .contiguous() makes a copy that is")

    def reshape(self, shape: Any) -> array:
        """A view with another shape, in which one extent may be -1."""
        self._require_contiguous("reshape")
        new = memory.reshaped(self.shape, shape)
        return self._view(0, new, memory.contiguous_strides(new, self._element_size))

    def flatten(self) -> array:
        """A one-dimensional view."""
        self._require_contiguous("flatten")
        return self.reshape(self.size)

    def transpose(self, axes: Any = None) -> array:
        """A view with the axes in the given order; reversed by default."""
        order = tuple(reversed(range(self.ndim))) if axes is None else memory.as_integers(axes, "axes")
        if sorted(axis + self.ndim * (axis < 0) for axis in order) != [*range(self.ndim)]:
            raise ArgumentValueError(f"axes must name each of the {self.ndim} axes once, got {axes}")
        view = self._view(0, tuple(self.shape[axis] for axis in order), tuple(self.strides[axis] for axis in order))
        view.is_transposed = self.is_transposed != (self.ndim > 1)
        return view

    def view(self, dtype: Any) -> array:
        """The same bits as another type of equal size, or with vectors and matrices split into or made from axes."""
        dtype = scalars.PYTHON_SCALARS.get(dtype, dtype)
        return self._view(
            0, *host_data.regrouped(self.shape, self.strides, self._element, canonical_type(dtype)), dtype
        )

    def contiguous(self) -> array:
        """This array if it is contiguous, otherwise a copy that is."""
        return self if self.is_contiguous else self._duplicate(self.device, None)

    def to(self, device: DeviceLike, requires_grad: bool | None = None) -> array:
        """This array if it is on the device, otherwise a copy there."""
        device = get_device(device)
        return self if device is self.device else self._duplicate(device, requires_grad)

    def _duplicate(self, device: Device, requires_grad: bool | None) -> array:
        requires_grad = self.requires_grad if requires_grad is None else requires_grad
        duplicate = array(None, self.dtype, self.shape, device=device, requires_grad=requires_grad)
        copying.copy(duplicate, self)
        return duplicate

    # Writing from Python

    def _require_writable(self) -> None:
        if self.read_only:
            raise ArgumentValueError(f"{self!r} is read-only: it shares such memory, or copy=False could not share")

    def _fill_bytes(self, element: bytes) -> None:
        self._require_writable()
        if self.size:
            for observer in observers.active[:]:
                observer.before_write(self)
            self.device.fill(self.span(), element, self)
            observers.after_write(self)

    def mark_write(self, **details: Any) -> None:
        """Does nothing. Warp needs such hints to find overwritten arrays; a tape here finds them itself."""

    mark_read = mark_init = mark_write

    def zero_(self) -> None:
        """Set every element to zero."""
        self._fill_bytes(bytes(self._element_size))

    def fill_(self, value: Any) -> None:
        """Set every element to `value`. One number fills all components of a vector or matrix."""
        self._fill_bytes(host_data.element_bytes(self._element, value))
        references.note_fill(self, value)

    def assign(self, src: Any) -> None:
        """Copy an array, a NumPy array or a list into the start of this array."""
        copying.copy(self, src if isinstance(src, ArrayBase) else array(src, self.dtype, device=CPU, copy=None))


class fixedarray(array):
    """The type of the arrays that `wp.zeros` makes inside a kernel. As an annotation it means `wp.array`."""

    __module__ = "treadle"

    def __init__(self, dtype: Any = Any, shape: Any = None) -> None:
        super().__init__(dtype=dtype, ndim=1 if shape is None else len(memory.check_shape(shape)))


array1d, array2d, array3d, array4d = (FixedDimensions(array, ndim) for ndim in (1, 2, 3, 4))
