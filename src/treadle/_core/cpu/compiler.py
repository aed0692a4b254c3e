"""From one variant of a kernel to LLVM text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle._core.cpu.binary import Binary
from treadle._core.cpu.emit import emit_kernel
from treadle._core.cpu.emit.frame import Module
from treadle._core.cpu.launch.variant import HEADER_BYTES, Variant
from treadle._core.cpu.pipeline import VariantJob, variant_passes
from treadle._core.cpu.target import Target
from treadle._core.cpu.transforms.atomic_strategy import Updates
from treadle._core.cpu.transforms.loop_nest import Schedule
from treadle._core.passes.pipeline import run_passes

_EXTENT_OFFSETS = (8, 16, 24, 32)


class Translation(NamedTuple):
    text: str
    module: Module
    schedule: Schedule

    def binary(self, code: bytes) -> Binary:
        module, schedule = self.module, self.schedule
        return Binary(code, tuple(module.sites), module.scratch_bytes, schedule.width, schedule.rivals, schedule.time)


def translate(
    updates: Updates, offsets: tuple[int, ...], variant: Variant, options: Mapping[str, Any], target: Target
) -> Translation:
    job = VariantJob(options, updates, variant, target)
    function = run_passes(variant_passes(is_large=variant.most_threads is None), updates.function, job)
    module = Module(target, job.checks_bounds, job.proofs)
    text = emit_kernel(module, function, [*(HEADER_BYTES + offset for offset in offsets), *_EXTENT_OFFSETS])
    return Translation(text, module, job.schedule)
