"""Treadle's own LLVM text, which all kernels need. With an empty cache, it can be compiled beside the first of them."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

from treadle._core.cpu import compile_queue, jit
from treadle._core.cpu.target import Target


class Cache(Protocol):
    def get(self, key: str) -> bytes | None: ...
    def get_or_build(self, key: str, build: Callable[[], bytes]) -> bytes: ...
    def writer(self, key: str) -> Callable[[bytes], None]: ...


class SharedCode(NamedTuple):
    key: str  # The cache adds the processor and the compiler's own source.
    text: Callable[[], str]
    target: Target
    level: int


_started: dict[tuple[str, Target], compile_queue.Job | None] = {}  # None once it has been fetched


def start(cache: Cache, code: SharedCode, cores: int) -> None:
    if (code.key, code.target) not in _started:
        _started[code.key, code.target] = None
        if cores > 1 and cache.get(code.key) is None:
            work = functools.partial(jit.compile_object, code.text(), code.target, code.level)
            _started[code.key, code.target] = job = compile_queue.Job(work, cache.writer(code.key))
            compile_queue.submit(job, cores, is_urgent=True)


def fetch(cache: Cache, code: SharedCode) -> bytes:
    job, _started[code.key, code.target] = _started.get((code.key, code.target)), None
    if job is not None:
        return job.result()
    return cache.get_or_build(code.key, lambda: jit.compile_object(code.text(), code.target, code.level))
