"""Gives a kernel that is made from another one more arrays, behind that one's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from treadle._core.ir import I32, I64, PTR, ArrayParameter, ArrayView, Builder, Kernel, Value

_DESCRIPTOR_BYTES = 64


def with_array(kernel: Kernel, name: str, ndim: int, element_size: int) -> Kernel:
    """Adds a descriptor to the parameters of the kernel's function, in place."""
    start, params = kernel.argument_bytes + -kernel.argument_bytes % _DESCRIPTOR_BYTES, kernel.function.body.params
    first, axes = len(params), range(ndim)
    params += map(Value, [PTR, PTR, *[I32] * ndim, *[I64] * ndim])
    offsets = [start + at for at in (0, 8, *(16 + 4 * axis for axis in axes), *(32 + 8 * axis for axis in axes))]
    shape, strides = (tuple(first + 2 + skip + axis for axis in axes) for skip in (0, ndim))
    array = ArrayParameter(name, element_size, first, first + 1, shape, strides)
    return Kernel(kernel.function, (*kernel.offsets, *offsets), (*kernel.arrays, array))


def with_twins(kernel: Kernel, arrays: Sequence[ArrayParameter], suffix: str) -> Kernel:
    """Adds a data pointer for each of `arrays`, in place. It makes another array, with the same shape and strides."""
    start, params = kernel.argument_bytes + -kernel.argument_bytes % PTR.size, kernel.function.body.params
    twins = [array._replace(name=array.name + suffix, data=at) for at, array in enumerate(arrays, len(params))]
    params += [Value(PTR) for _ in twins]
    offsets = range(start, start + PTR.size * len(twins), PTR.size)
    return Kernel(kernel.function, (*kernel.offsets, *offsets), (*kernel.arrays, *twins))


def view_of(b: Builder, array: ArrayParameter) -> ArrayView:
    """Without its gradient."""
    params = b.body.params
    shape, strides = (tuple(params[at] for at in positions) for positions in (array.shape, array.strides))
    return ArrayView(params[array.data], b.const(PTR, 0), shape, strides)
