"""A kernel as a pure function."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import treadle as wp
from treadle._core.errors import ArgumentValueError
from treadle._core.frontend.parameters import kind_of
from treadle._core.interop.pure.buffers import Arguments
from treadle._core.interop.pure.functions import Function
from treadle._core.interop.pure.lifted_kernels import lifted
from treadle._core.interop.pure.readings import Readings
from treadle._core.interop.pure.signatures import Shape, Signature, outer_shape
from treadle._core.interop.pure.taping import CompleteTape
from treadle._core.ir.blocks import reachable_nodes, uses_blocks
from treadle._core.ir.building import build_lock
from treadle._core.ir.grid import uses_grid
from treadle._core.passes.analysis.thread_range import Extent, thread_range
from treadle._core.passes.autodiff import Request, differentiate
from treadle._core.passes.autodiff.footprints import Footprints
from treadle._core.runtime.devices import memory
from treadle._core.runtime.launch.adjoint.traffic import traffic_of
from treadle._core.runtime.launch.kernels import Kernel
from treadle._core.runtime.launch.launches import Launch, launch
from treadle._core.types.annotations import MAX_DIMENSIONS


class _Facts:
    """What the IR of a concrete kernel says, for a target and a block width."""

    def __init__(self, kernel: Kernel, target: str, width: int | None) -> None:
        self.lowering = kernel._lowering(kernel._compiler_options(target, width, None))
        self.threads = thread_range(self.lowering.ir)
        function = self.lowering.ir.function
        self.uses_blocks = uses_blocks(function)
        snippets = [node.attr for node in reachable_nodes(function) if node.op == "native"]
        self.sees_grid = uses_grid(function) or any(snippet.cooperates for snippet in snippets)

    @property
    def reads_numbers(self) -> bool:
        """Whether it reads one from Python, or a flag or a string, that a program might change."""
        reads = (read for read in self.lowering.reads.made if read.owner is not wp and read.owner is not math)
        values = (read.value for read in reads if read.how in ("name", "attribute", "item"))
        return any(isinstance(value, int | str) or kind_of(value) is not None for value in values)

    @functools.cached_property
    def footprints(self) -> Footprints:
        with build_lock:
            return Footprints(self.lowering.ir)

    @functools.cached_property
    def needed_outputs(self) -> frozenset[str]:
        """The arrays that it writes, and that its backward pass reads as it left them."""
        footprints, options = self.footprints, self.lowering.options
        both = footprints.reads.keys() & footprints.writes.keys()
        if not both or not options["enable_backward"]:
            return frozenset()
        request = Request(frozenset(footprints.floats), frozenset((name, name) for name in both))
        try:
            with build_lock:
                return differentiate(self.lowering.ir, request, options["block_dim"]).reads_after & both
        except Exception:  # The backward pass reports it, if it needs that gradient.
            return frozenset(both)


class KernelFunction(Function):
    def __init__(
        self,
        kernel: Kernel,
        num_outputs: int,
        in_out: Sequence[str],
        block_dim: int | None = None,
        save_outputs: bool = True,
        enable_backward: bool = True,
        key: str | None = None,
    ) -> None:
        super().__init__(Signature(kernel.key, kernel.parameters, kernel.definition.defaults, num_outputs, in_out), key)
        self._kernel, self._block_dim = kernel, block_dim
        self._save_outputs, self._enable_backward = save_outputs, enable_backward
        self._known_facts: dict[tuple[Kernel, str, int | None], _Facts] = {}
        self._readings = Readings(kernel.key)

    def _concrete(self, types: Mapping[str, Any]) -> Kernel:
        kernel = self._kernel
        if not kernel.is_generic:
            return kernel
        declared = tuple(types.get(name, t) for name, t in kernel.parameters.items())
        return kernel.overloads.get(declared) or kernel.add_overload(declared)

    def _facts(self, types: Mapping[str, Any], target: str = "cpu", width: int | None = None) -> _Facts:
        key = self._concrete(types), target, width or self._block_dim
        facts = self._known_facts.get(key)
        if facts is None or facts.lowering.reads.have_changed(ignored=(float,)):
            with build_lock:
                facts = self._known_facts[key] = _Facts(*key)
        return facts

    # Tracing

    def _default_dim(
        self, types: Mapping[str, Any], inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]
    ) -> tuple[Shape, Shape]:
        axes = self._facts(types).threads.axes
        if not axes:
            return (1,), next(iter(inputs.values()), ())
        dim, covered = [], []
        for axis, extents in enumerate(axes):
            lengths = self._lengths(axis, extents, inputs, outputs)
            dim.append(max((length + scale - 1) // scale for length, scale in lengths))
            covered.append(max(length for length, _ in lengths))
        return tuple(dim), tuple(covered)

    def _lengths(
        self, axis: int, extents: Sequence[Extent], inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]
    ) -> list[tuple[Any, int]]:
        """The lengths that one axis of the launch has to cover, each with how much of it a thread takes."""
        is_limited = any(extent.is_limit and extent.array in inputs for extent in extents)
        shapes = inputs if is_limited else {**inputs, **outputs}
        if known := [extent for extent in extents if extent.is_needed and extent.array in shapes]:
            return [(max(shapes[x.array][x.axis] - x.shift, 0), x.scale) for x in known]
        # Only results are indexed. They are like the first input, unless another suggests that they are longer.
        first = next(iter(inputs.values()), ())
        if (
            extents
            and axis < len(first)
            and all(shape[axis] <= first[axis] for shape in inputs.values() if shape[axis:])
        ):
            return [(first[axis], extent.scale) for extent in extents]
        raise ArgumentValueError(
            f"'{self._kernel.key}' needs launch_dims: its arrays do not tell how many threads it takes"
        )

    def outputs_to_save(self, types: Mapping[str, Any]) -> frozenset[str]:
        return self._facts(types).needed_outputs if self._save_outputs and self._enable_backward else frozenset()

    def require_gradient(self, paths: Sequence[str]) -> None:
        if not self._enable_backward:
            raise ArgumentValueError(f"the operator '{self._kernel.key}' has enable_backward=False, so no gradient")

    def can_replay(self, types: Mapping[str, Any], operand_paths: Sequence[str], is_backward: bool) -> bool:
        """A backward pass may have to ask the host about a snippet's arrays, or how long a journal it needs."""
        facts = self._facts(types, "cuda")
        if facts.reads_numbers:
            return False
        return not (is_backward and facts.footprints.reads.keys() & facts.footprints.writes.keys())

    # Running

    def forward(self, arguments: Arguments) -> None:
        key, dim = self._concrete(arguments.types), self._dim(arguments)
        for part in arguments.parts(self._depth(arguments, dim)):
            if part.token is None:
                kernel, args = self._bound(part)
                launch(kernel, (*part.batch, *dim), args, device=part.device, block_dim=self._block_dim)
            else:
                command = self._command(part, dim)
                self._readings.note(command, key, part.token)
                command.launch()

    def backward(self, arguments: Arguments) -> None:
        key, dim = self._concrete(arguments.types), self._dim(arguments)
        for part in arguments.parts(self._depth(arguments, dim)) if 0 not in dim else ():
            assert part.token is not None
            command = self._command(part, dim)
            self._readings.recall(command, key, part.token)
            traffic, outputs = traffic_of(command), part.outputs.keys()
            backward = traffic.forecast.backward if traffic.forecast else None
            reruns = backward is None or backward.doubts or (outputs & backward.reads_after) - part.saved.keys()
            if reruns or outputs & traffic.reads.keys() or (backward and backward.recorder):
                part.start_outputs()
            wp.Tape().reverse_at_once(command, command.launch if reruns else part.restore_outputs)

    def on_tapes(self, arguments: Arguments, use: Callable[[CompleteTape, Arguments], None]) -> None:
        key, dim = self._concrete(arguments.types), self._dim(arguments)
        for part in arguments.parts(self._depth(arguments, dim)):
            assert part.token is not None
            tape = CompleteTape(part.buffers.values())
            if 0 not in dim:
                command = self._command(part, dim)
                self._readings.recall(command, key, part.token)
                traffic = traffic_of(command)
                reruns = traffic.derivatives.footprints.has_snippets or not part.outputs.keys().isdisjoint(
                    traffic.reads
                )
                if reruns:
                    part.start_outputs()
                tape.add(command, reruns)
            use(tape, part)

    def _dim(self, arguments: Arguments) -> Shape:
        """Of one item. Where a thread index chooses a tile, each of its values gets a block, as from `launch_tiled`."""
        dim, width = memory.check_shape(arguments.dim, "launch_dims"), self._width(arguments)
        if width == 1:
            return dim
        threads = self._facts(arguments.types, arguments.device.target, width).threads
        if len(dim) - 1 in threads.block_axes or (threads.needs_whole_blocks and not threads.axes and dim == (1,)):
            dim = (*dim, width) if threads.lanes_may_repeat else dim
        parts = [dim[axis + 1 :] for axis in threads.block_axes if axis < len(dim)] + [dim] * threads.needs_whole_blocks
        if any(math.prod(part) % width for part in parts):
            raise ArgumentValueError(
                f"the tiles of '{self._kernel.key}' need whole blocks, so launch_dims must end in {width}; got {dim}"
            )
        return dim

    def _width(self, arguments: Arguments) -> int:
        return arguments.device.block_width(self._block_dim, self._kernel.option("block_dim"))

    def _depth(self, arguments: Arguments, dim: Shape) -> int:
        """How many axes of the batch one launch can take."""
        if not arguments.batch:
            return 0
        width = self._width(arguments)
        facts = self._facts(arguments.types, arguments.device.target, width)
        if facts.sees_grid or (facts.uses_blocks and math.prod(dim) % width):  # An item would notice the others.
            return 0
        mapped = [path for path, buffer in arguments.buffers.items() if {*buffer.shape[: len(arguments.batch)]} != {1}]
        ranks = [arguments.types[path].ndim for path in mapped if path in self.signature.arrays]
        return max(MAX_DIMENSIONS - max(len(dim), len(facts.threads.axes), *ranks), 0)

    def _bound(self, part: Arguments) -> tuple[Kernel, list[Any]]:
        """The form of the kernel for these buffers, and its arguments."""
        depth, values, axes = len(part.batch), dict(part.constants), []
        for path, buffer in part.buffers.items():
            t, levels = part.types[path], tuple(level for level in range(depth) if buffer.shape[level] != 1)
            shape, is_array = tuple(buffer.shape[level] for level in levels), path in self.signature.arrays
            if levels or not is_array:
                axes.append((path, levels))
            if is_array:
                shape += outer_shape(t, buffer.shape[depth:])
            values[path] = buffer.as_array(t.dtype if is_array else t, shape or (1,), path not in part.outputs)
        kernel = lifted(self._concrete(part.types), depth, tuple(axes))
        return kernel, self.signature.assemble(kernel.parameters, values)

    def _command(self, part: Arguments, dim: Shape) -> Launch:
        kernel, args = self._bound(part)
        command = Launch(kernel, part.device, block_dim=self._block_dim)
        command.set_dim((*part.batch, *dim))
        command._bind(args)
        return command
