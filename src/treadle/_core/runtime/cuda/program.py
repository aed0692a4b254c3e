"""One kernel on one GPU: its variants, and the launches that it has seen."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from treadle._core import ir
from treadle._core.cuda.compiler import Binary, compile_kernel
from treadle._core.cuda.fact_finder import FactFinder
from treadle._core.cuda.facts import NO_FACTS, LaunchFacts
from treadle._core.cuda.launch import PORTABLE_CLUSTER_BLOCKS, Geometry, plan
from treadle._core.cuda.target import CLUSTER_ARCH
from treadle._core.errors import ArgumentValueError, WarpDeterminismError
from treadle._core.ir.blocks import reachable_nodes, uses_blocks
from treadle._core.ir.building import build_lock
from treadle._core.passes import simplify
from treadle._core.passes.analysis.argument_use import ArgumentUse
from treadle._core.passes.analysis.effects import access_origins
from treadle._core.passes.blocks import BlockLayout, block_layout
from treadle._core.runtime.cache import kernel_cache
from treadle._core.runtime.cuda.loading import Entry, Shape
from treadle._core.runtime.cuda.streams import Stream
from treadle._core.runtime.devices.device import HEADER, LaunchSettings
from treadle._core.settings.launch import STREAM, LaunchConfig

if TYPE_CHECKING:
    from treadle._core.runtime.cuda.device import CudaDevice

_T = TypeVar("_T")
_PLAIN = LaunchSettings()
_MOST_KEPT_LAUNCHES = 256
_MOST_FACTS = 6  # Launches with yet others get code for their `coarse` facts.
_DEFAULT_SHARED_BYTES = 48 * 1024


class Variant(Entry):
    def __init__(self, device: CudaDevice, binary: Binary) -> None:
        super().__init__(device, binary.image, binary.interface.entry)
        self.interface = binary.interface
        self.header = device.faults.header(binary.interface) if binary.interface.sites else bytes(16)
        self._static_bytes = self.attribute("SHARED_SIZE_BYTES")
        self._allowed_bytes = _DEFAULT_SHARED_BYTES - self._static_bytes

    def allow_shared_memory(self, size: int) -> None:
        """Beyond 48 KiB a kernel has to ask."""
        most = self.device.max_shared_memory_per_block - self._static_bytes
        if size > most:
            raise ArgumentValueError(
                f"kernel '{self.interface.name}' needs {size} bytes of shared memory, and '{self.device}' has {most}"
            )
        if size > self._allowed_bytes:
            self.set_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES", size)
            self._allowed_bytes = size

    def allow(self, geometry: Geometry, config: LaunchConfig | None) -> None:
        """Opt in to what the launch needs, unless its configuration has a rule of its own."""
        if config is None or config.shared_memory_mode in (None, "default"):
            self.allow_shared_memory(geometry.shared_bytes)
        largest = (config and config.preferred_cluster) or geometry.cluster or ()
        if math.prod(largest) > PORTABLE_CLUSTER_BLOCKS and (
            config is None or config.portable_cluster_size_mode in (None, "default")
        ):
            self.set_attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)


class _Prepared(NamedTuple):
    variant: Variant
    shape: Shape
    header: bytes  # what the entry point takes before the launch's block
    config: LaunchConfig | None  # kept so that its `id` is not reused


class CudaProgram:
    def __init__(self, device: CudaDevice, kernel: ir.Kernel, options: Mapping[str, Any]) -> None:
        self.device = device
        self.options = options
        self.kernel = kernel
        self._cooperates = uses_blocks(kernel.function)
        self._variants: dict[tuple[BlockLayout | None, LaunchFacts], Variant] = {}
        self._adopted: dict[LaunchFacts, Binary] = {}
        self._launches: dict[tuple[Any, ...], _Prepared] = {}  # by the arrays' addresses and shapes
        # For arrays and sizes that come and go:
        self._chosen: dict[tuple[Any, ...], Variant] = {}
        self._shapes: dict[tuple[Any, ...], Shape] = {}
        with build_lock:
            function = simplify(kernel.function)
            origins = access_origins(function, kernel.arrays)
            self._finder = FactFinder(kernel, function, options)
        written = set().union(*(arrays for node, arrays in origins.items() if node.op != "load"))
        self.written_arrays = {array.name for array in kernel.arrays if array in written}
        self.argument_use: ArgumentUse = self._finder.use
        # Output, a snippet's state, textures and an early start of the next launch are in no footprint.
        self.has_unseen_effects = any(
            node.op in ("print", "native", "texture") or (node.op == "barrier" and node.attr is not None)
            for node in reachable_nodes(function)
        )

    def depends_on_order(self, block: bytes) -> bool:
        return False  # A GPU has no order to give.

    def variant(self, layout: BlockLayout | None = None, facts: LaunchFacts | None = None) -> Variant:
        """One that is right for such launches; by default, for a typical one."""
        facts = self._finder.typical if facts is None else facts
        with build_lock:
            known = {each for _, each in self._variants}
            if self._adopted:
                layout, facts = None, next(each for each in self._adopted if facts.implies(each))
            elif facts not in known and len(known) >= _MOST_FACTS:
                facts = facts.coarse()
            if (layout, facts) not in self._variants:
                binary = self._adopted.get(facts) or compile_kernel(
                    self.kernel, self.options, self.device.target_for(self.options), layout, kernel_cache(), facts
                )
                self._variants[layout, facts] = Variant(self.device, binary)
            return self._variants[layout, facts]

    def adopt(self, general: Binary, typical: Binary | None = None) -> None:
        """Use code that was compiled ahead of time: one image that fits any launch, and one for typical ones."""
        self._adopted = {self._finder.typical: typical} if typical else {}
        self._adopted[NO_FACTS] = general
        self.variant()

    def start(self, block: bytes | None = None) -> None:
        """NVRTC runs on the calling thread, when the code is needed."""

    def prepare(self) -> None:
        self.variant()

    def launch(self, block: bytes, settings: LaunchSettings = _PLAIN) -> None:
        stream = self.device.stream if settings is _PLAIN else self.stream_for(settings)
        key = (self._finder.key(block), stream.cuda_stream, settings.max_blocks, id(settings.config))
        prepared = self._launches.get(key) or _keep(self._launches, key, self._prepare_launch(block, key[1], settings))
        variant = prepared.variant
        if variant.interface.records is None:
            variant.start(prepared.shape, prepared.header + block)
        else:
            self._launch_in_order(prepared, block, stream)
        if not stream.owner:
            self.device.keep_for_graphs(variant, stream=stream)
            if settings is not _PLAIN:
                self.device.releases.note_use(stream)

    def _launch_in_order(self, prepared: _Prepared, block: bytes, stream: Stream) -> None:
        from treadle._core.runtime.cuda.ordered_launch import launch_in_order

        variant, shape, header, config = prepared
        name, demand, width = variant.interface.name, variant.interface.records, variant.interface.width or 1
        assert demand is not None
        if config is not None and config.programmatic_event is not None:
            raise WarpDeterminismError(f"a programmatic_event would fire before the atomics of '{name}' are ordered")
        threads = -(-math.prod(HEADER.unpack_from(block)[1:]) // width) * width
        size = HEADER.size + self.kernel.argument_bytes
        arguments = header + block[:size].ljust(size + -size % 8, b"\0")
        most = self.options["deterministic_max_records"]
        launch_in_order(name, demand, threads, most, stream, lambda records: variant.start(shape, arguments + records))

    def stream_for(self, settings: LaunchSettings) -> Stream:
        config = settings.config
        if config is not None and settings.stream is None:
            if config.stream is not None:
                return self.device.stream_at(STREAM.numbers(config.stream)[0])
            tvm_ffi = sys.modules.get("tvm_ffi")
            if tvm_ffi and (stream := tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", self.device.ordinal))):
                return self.device.stream_at(stream)
        return self.device.own_stream(settings.stream)

    def _check_architecture(self, config: LaunchConfig) -> None:
        """Older code has no cluster barrier and no wait for dependencies, so it would race on a GPU that overlaps."""
        device, compiled_for = self.device, self.device.target_for(self.options).arch
        if config.cluster and device.arch < CLUSTER_ARCH:
            raise ArgumentValueError(f"LaunchConfig.cluster needs sm_90, but '{device}' is sm_{device.arch}")
        for name in ("cluster", "programmatic_stream_serialization"):
            if getattr(config, name) and compiled_for < CLUSTER_ARCH <= device.arch:
                raise ArgumentValueError(
                    f"LaunchConfig.{name} needs code for sm_90 on '{device}', but config.ptx_target_arch asks for "
                    f"sm_{compiled_for}"
                )

    def _prepare_launch(self, block: bytes, stream: int, settings: LaunchSettings) -> _Prepared:
        header, (_, max_blocks, config), width = HEADER.unpack_from(block), settings, self.options["block_dim"]
        if config is not None:
            self._check_architecture(config)
        dim = header[1 : 1 + header[0]]
        chooses_grid = config is None and (self.options["grid_stride"] or not max_blocks)
        layout = block_layout(dim, width) if self._cooperates else None
        wanted = layout, self._finder.find(block, self.device.sm_count, chooses_grid)
        variant = self._chosen.get(wanted) or _keep(self._chosen, wanted, self.variant(*wanted))
        if (mapping := variant.interface.mapping) is None:
            general = self._shape(variant, math.prod(dim), stream, max_blocks, config)
            return _Prepared(variant, general, variant.header, config)
        blocks, numbering = mapping.number(dim)
        if (shape := self._shapes.get(key := (variant, blocks, stream, max_blocks))) is None:
            most = mapping.most_blocks(self.device.sm_count, max_blocks)
            shape = _keep(self._shapes, key, self._shape(variant, blocks * width, stream, most, None))
        return _Prepared(variant, shape, numbering + variant.header, None)

    def _shape(
        self, variant: Variant, threads: int, stream: int, max_blocks: int, config: LaunchConfig | None
    ) -> Shape:
        geometry = plan(variant.interface, threads, self.options["block_dim"], max_blocks, config)
        shape = Shape(geometry, stream, config, variant.interface.limits.block is not None)
        variant.allow(geometry, config)
        return shape


def _keep(kept: dict[tuple[Any, ...], _T], key: tuple[Any, ...], value: _T) -> _T:
    if len(kept) >= _MOST_KEPT_LAUNCHES:
        kept.clear()
    kept[key] = value
    return value
