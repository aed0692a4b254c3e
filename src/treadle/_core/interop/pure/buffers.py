"""The memory of operands, and its division among the items of a batch."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from treadle._core.runtime.arrays.dense import array
from treadle._core.runtime.devices import memory
from treadle._core.runtime.devices.cpu_device import CPU
from treadle._core.runtime.devices.device import Span
from treadle._core.runtime.devices.memory import Region, Shape
from treadle._core.types import layout


class Buffer(NamedTuple):
    """Contiguous numbers, as another library sees them: the components of vectors and matrices are axes."""

    device: Any
    ptr: int
    shape: Shape
    scalar: Any
    owner: Any = None
    grad: int = 0  # the address of a gradient of the same shape, which `owner` keeps alive too

    @staticmethod
    def allocate(device: Any, shape: Shape, scalar: Any) -> Buffer:
        size = math.prod(shape) * layout.size_of(scalar)
        ptr, owner = device.allocate(size) if size else (0, None)
        return Buffer(device, ptr, shape, scalar, owner)

    def empty_like(self, device: Any = None) -> Buffer:
        return Buffer.allocate(device or self.device, self.shape, self.scalar)

    def with_gradient(self, gradient: Buffer) -> Buffer:
        return self._replace(grad=gradient.ptr, owner=(self.owner, gradient.owner))

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * layout.size_of(self.scalar)

    @property
    def span(self) -> Span:
        size = layout.size_of(self.scalar)
        return Span(self.device, self.ptr, (math.prod(self.shape),), (size,), size, self.owner)

    def assign(self, source: Buffer | None) -> None:
        """Copy a buffer of the same size, or for None, fill with zeros."""
        if 0 in self.shape:
            return
        if source is None:
            self.device.fill(self.span, bytes(layout.size_of(self.scalar)))
        elif source.ptr != self.ptr:
            self.device.copy(self.span, source.span)

    def on_host(self) -> np.ndarray:
        """Its numbers, flat. From a GPU they are a copy, for which it waits for the current stream alone."""
        host = self
        if self.device is not CPU:
            host = self.empty_like(CPU)
            self.device.copy(host.span, self.span, self.device.stream)
            self.device.stream.synchronize()
        return memory.host_view(host.span).view(layout.numpy_dtype(self.scalar))

    def item(self, index: int) -> Buffer:
        """Along the first axis. All items share a buffer whose extent there is 1."""
        offset = 0 if self.shape[0] == 1 else index * self.size // self.shape[0]
        return self._replace(ptr=self.ptr + offset, shape=self.shape[1:], grad=self.grad and self.grad + offset)

    def as_array(self, dtype: Any, shape: Shape, read_only: bool) -> array:
        shape = memory.check_shape(shape)
        region = Region(self.ptr, shape, memory.contiguous_strides(shape, layout.size_of(dtype)), self.owner, read_only)
        made = array._over(region, dtype, self.device)
        if self.grad:
            made._set_grad(array._over(region._replace(ptr=self.grad, read_only=False), dtype, self.device))
        return made


@dataclasses.dataclass
class Arguments:
    """Those of one run, by path. Each buffer starts with the axes of `batch`, or has an extent of 1 in their place."""

    device: Any
    batch: Shape
    dim: Shape
    types: dict[str, Any]
    constants: dict[str, Any]
    inputs: dict[str, Buffer]
    outputs: dict[str, Buffer]
    saved: dict[str, Buffer]  # in a backward pass, outputs as the forward call left them
    token: Buffer | None
    slots: tuple[dict[str, Buffer], ...] = ()  # of a term of a derivative, shaped like the buffers of their paths

    @property
    def buffers(self) -> dict[str, Buffer]:
        """Those that the parameters get."""
        return self.inputs | self.outputs

    def start_outputs(self) -> None:
        """They start as zeros, or if they are also inputs, as copies of those."""
        for path, output in self.outputs.items():
            output.assign(self.inputs.get(path))

    def restore_outputs(self) -> None:
        for path, saved in self.saved.items():
            self.outputs[path].assign(saved)

    def merged(self) -> Arguments:
        """With the fewest axes in the batch: none of extent 1, and one for neighbours that index the same buffers."""
        if not self.batch:
            return self
        depth, buffers = len(self.batch), [*self.inputs.values(), *self.outputs.values()]
        levels = [level for level, extent in enumerate(self.batch) if extent != 1]
        runs = itertools.groupby(levels, lambda level: [buffer.shape[level] == 1 for buffer in buffers])
        groups = [list(group) for _, group in runs]

        def merge(shape: Shape) -> Shape:
            return (*(math.prod(shape[level] for level in group) for group in groups), *shape[depth:])

        return self._mapped(merge(self.batch), lambda buffer: buffer._replace(shape=merge(buffer.shape)))

    def parts(self, depth: int) -> Iterator[Arguments]:
        """Split along the first axes of the batch, until it has no more than `depth`."""
        if len(self.batch) <= depth:
            yield self
            return
        for index in range(self.batch[0]):
            yield from self._mapped(self.batch[1:], lambda buffer: buffer.item(index)).parts(depth)  # noqa: B023

    def _mapped(self, batch: Shape, change: Callable[[Buffer], Buffer]) -> Arguments:
        tables = self.inputs, self.outputs, self.saved, *self.slots
        inputs, outputs, saved, *slots = ({path: change(buffer) for path, buffer in each.items()} for each in tables)
        token = None if self.token is None else change(self.token)
        return dataclasses.replace(
            self, batch=batch, inputs=inputs, outputs=outputs, saved=saved, token=token, slots=tuple(slots)
        )
