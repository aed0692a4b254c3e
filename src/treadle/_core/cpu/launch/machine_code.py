"""The machine code of a kernel's variants: from the cache, or from LLVM, which may work on another thread."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from treadle._core.cpu import compile_queue, jit, shared_code
from treadle._core.cpu.binary import Binary, load, optimisation_level, support_code
from treadle._core.cpu.compile_queue import Job
from treadle._core.cpu.launch.subject import Subject
from treadle._core.cpu.launch.variant import FEW_THREADS, Variant
from treadle._core.cpu.pool import native, usable_cores
from treadle._core.cpu.target import Target, host_target
from treadle._core.ir.building import build_lock
from treadle._core.settings import profiling, progress

# A draft is for the start of a large program, where kernel after kernel is new, and compiling is all that there is time
# for. Elsewhere the second launch, which has to wait for the real code, may be one that the user is timing.
LEAST_KERNELS_FOR_DRAFTS, _LEAST_BACKLOG = 4, 0.3
_LEAST_DRAFTED_TEXT = 16_000
_MOST_RUN_TIME_PER_CHARACTER = 50.0  # nanoseconds; a draft is several times slower, and saves about 1,000 of them


class Loaded(NamedTuple):
    binary: Binary
    library: jit.Library


class _Started(NamedTuple):
    text: str
    details: Binary  # without its code
    job: Job


class MachineCode:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._cache = subject, subject.cache
        self._level = optimisation_level(subject.options)
        self._loaded: dict[Variant, Loaded] = {}
        self._started: dict[Variant, _Started] = {}

    @property
    def variants(self) -> list[Variant]:
        """Those that are loaded or on their way."""
        return [*self._loaded.copy(), *self._started.copy()]

    @property
    def _cores(self) -> int:
        return min(usable_cores(), self._subject.options["cpu_threads"] or usable_cores())

    def adopt(self, variant: Variant, binary: Binary) -> None:
        self._loaded[variant] = self._link(binary)

    def load(self, variant: Variant) -> Loaded:
        if variant not in self._loaded:
            with progress.compiling(self._subject.traits.name):
                self._begin(variant)
                if started := self._started.get(variant):
                    self._loaded.setdefault(variant, self._link(started.details._replace(code=started.job.result())))
                    self._started.pop(variant, None)
        return self._loaded[variant]

    def start(self, variant: Variant) -> bool:
        """Have LLVM work on it in the background. Tells whether nothing is gained by putting off `load`."""
        if variant not in self._loaded and variant not in self._started:
            with progress.compiling(self._subject.traits.name):
                if started := self._begin(variant):
                    compile_queue.submit(started.job, self._cores, is_urgent=True)
        started = self._started.get(variant)
        return started is None or started.job.is_done or self._cores == 1  # Then no worker takes it up.

    def draft(self, variant: Variant, threads: int) -> Loaded | None:
        """Unoptimised code for one launch, if that is worth it. Another core compiles the real code meanwhile."""
        kernels, backlog = progress.recent_work()
        is_busy = kernels >= LEAST_KERNELS_FOR_DRAFTS and backlog >= _LEAST_BACKLOG
        if not is_busy or self._level == 0 or self._cores == 1:
            return None
        if (target := host_target()).architecture != "x86_64":  # Unoptimised vector code is tested nowhere else.
            return None
        with progress.compiling(self._subject.traits.name):
            if (started := self._begin(variant)) is None:
                return None
            text, details = started.text, started.details
            is_scalar = details.width > 1 and self._is_same_in_scalar_code(variant)
            time = details.time * threads * (details.width if is_scalar else 1)
            if len(text) < _LEAST_DRAFTED_TEXT or time > len(text) * _MOST_RUN_TIME_PER_CHARACTER:
                return None
            compile_queue.submit(started.job, self._cores, is_urgent=False)
            if is_scalar:  # It is much shorter, and LLVM's quick instruction selector knows no vectors.
                least = variant._replace(width=1, one_by_one="it is a draft", most_threads=FEW_THREADS)
                scalar = self._subject.translate(least, target)
                text, details = scalar.text, scalar.binary(b"")
            return self._link(details._replace(code=jit.compile_object(text, target, 0)))

    def _is_same_in_scalar_code(self, variant: Variant) -> bool:
        """The order of atomics depends on the width, and a first run should give the bits that later ones do."""
        return variant.layout is None and not self._subject.traits.has_atomics

    def _begin(self, variant: Variant) -> _Started | None:
        """Load it from the cache, or else translate it. Gives the job, if that is new."""
        with build_lock:
            if variant in self._loaded or variant in self._started:
                return None
            key = f"{variant}\n{self._subject.code_key()}"
            if stored := self._cache.get(key):
                self.adopt(variant, Binary.from_bytes(stored))
                return None
            self._start_shared_code()
            translation = self._subject.translate(variant, host_target())
            details = translation.binary(b"")
            work = functools.partial(jit.compile_object, translation.text, host_target(), self._level)
            timed = profiling.compiling(self._subject.traits.name)
            job = Job(timed(work), functools.partial(_store, self._cache.writer(key), details))
            return self._started.setdefault(variant, _Started(translation.text, details, job))

    def _start_shared_code(self) -> None:
        for code in _needed_by_all(host_target()):
            shared_code.start(self._cache, code, self._cores)

    def _link(self, binary: Binary) -> Loaded:
        return Loaded(binary, load(binary.code, self._cache, self._subject.linked_snippets()))


@functools.cache
def _needed_by_all(target: Target) -> tuple[shared_code.SharedCode, ...]:
    return native.library_code("launch"), support_code(target)


def _store(write: Callable[[bytes], None], details: Binary, code: bytes) -> None:
    write(details._replace(code=code).to_bytes())
