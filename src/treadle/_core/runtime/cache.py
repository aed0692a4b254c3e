"""Compiled code on disk, safe to share between processes.

An entry is a checksum followed by its contents. It is written under a temporary name and then renamed, so there are no
locks for a killed process to leave behind. Whatever goes wrong here costs at most a compilation.
"""

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import treadle
from treadle._core.digests import DIGEST_BYTES, digest
from treadle._core.settings import log
from treadle._core.settings.scopes import global_values
from treadle._version import VERSION

SIZE_LIMIT = 1 << 30
SOURCE_SUFFIXES = (".py", ".ll", ".h", ".hpp", ".cuh", ".cu")

_ENTRY_SUFFIX = ".treadle"
# The folder may be one that the user keeps other things in, so nothing else is ever counted or deleted.
_OWN_FILE = r"[0-9a-f]{64}\.(treadle|[0-9a-f]+\.partial)"
_ABANDONED_AFTER_SECONDS = 3600
_PACKAGE_FOLDER = os.path.dirname(os.path.abspath(treadle.__file__))
_LOAD_TIME = time.time_ns()


class Usage(NamedTuple):
    entries: int
    size: int


class KernelCache:
    """Follows `config.kernel_cache_dir` and `config.cache_kernels` as they change."""

    def __init__(self) -> None:
        self._unwritable_folders: set[str] = set()

    @property
    def folder(self) -> str:
        chosen = global_values["kernel_cache_dir"] or os.environ.get("TREADLE_CACHE_PATH")
        if chosen:
            return os.path.abspath(os.path.expanduser(os.fsdecode(chosen)))
        import platformdirs

        return platformdirs.user_cache_dir("treadle", appauthor=False)

    def get(self, key: str) -> bytes | None:
        """What was written for `key` before, with this compiler on this kind of processor."""
        return _read(self.folder, _name_of(key)) if global_values["cache_kernels"] else None

    def writer(self, key: str) -> Callable[[bytes], None]:
        """Writes the entry for `key`, to the folder that is chosen now, however much later it is called."""
        if not global_values["cache_kernels"]:
            return lambda contents: None
        return functools.partial(self._keep, self.folder, _name_of(key))

    def get_or_build(self, key: str, build: Callable[[], bytes]) -> bytes:
        contents = self.get(key)
        if contents is None:
            write, contents = self.writer(key), build()
            write(contents)
        return contents

    def usage(self) -> Usage:
        sizes = [status.st_size for path, status in _own_files(self.folder) if path.endswith(_ENTRY_SUFFIX)]
        return Usage(len(sizes), sum(sizes))

    def clear(self) -> None:
        for path, _ in _own_files(self.folder):
            with _unless_gone_or_open():
                os.remove(path)
        _remove_modules(self.folder)

    def prune(self, size_limit: int = SIZE_LIMIT) -> None:
        """Delete what killed writers left, and the least recently used entries beyond `size_limit` bytes."""
        total = 0
        for path, status in sorted(_own_files(self.folder), key=lambda file: -max(file[1].st_atime, file[1].st_mtime)):
            if path.endswith(_ENTRY_SUFFIX):
                total += status.st_size
                unwanted = total > size_limit
            else:
                unwanted = time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
            if unwanted:
                with contextlib.suppress(OSError):
                    os.remove(path)

    def _keep(self, folder: str, name: str, contents: bytes) -> None:
        try:
            _write(folder, name, contents)
        except OSError as error:
            if folder not in self._unwritable_folders:
                self._unwritable_folders.add(folder)
                log.warn(
                    f"Cannot write to the kernel cache in {folder} ({error.strerror}), so kernels will be compiled "
                    "again on the next run. Set TREADLE_CACHE_PATH or config.kernel_cache_dir to use another folder."
                )
        # Names are hashes, so this lists the folder on one write in 256 and needs no shared counter.
        if name.startswith("00"):
            self.prune()


_cache = KernelCache()


def kernel_cache() -> KernelCache:
    return _cache


def clear_kernel_cache() -> None:
    """Delete the compiled kernels on disk. Those that this process has loaded stay usable."""
    _cache.clear()


def _name_of(key: str) -> str:
    from treadle._core.cpu.target import host_target

    return digest(f"{_compiler_fingerprint()}\n{host_target()}\n{key}").hex()


def _checksum(name: str, contents: bytes) -> bytes:
    """Covers the name too, so that an intact entry in another's place is noticed."""
    return digest(name, contents)


def _read(folder: str, name: str) -> bytes | None:
    try:
        with open(os.path.join(folder, name + _ENTRY_SUFFIX), "rb") as file:
            checksum, contents = file.read(DIGEST_BYTES), file.read()
    except OSError:
        return None
    return contents if checksum == _checksum(name, contents) else None


def _write(folder: str, name: str, contents: bytes) -> None:
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f"{name}.{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(_checksum(name, contents) + contents)
        with _unless_gone_or_open():  # Another process may have cleared the cache, or be reading the old entry.
            os.replace(partial, os.path.join(folder, name + _ENTRY_SUFFIX))
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def _unless_gone_or_open() -> contextlib.suppress:
    """Windows neither replaces nor deletes a file that is open."""
    return contextlib.suppress(FileNotFoundError, *[PermissionError] * (sys.platform == "win32"))


def _own_files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        if re.fullmatch(_OWN_FILE, name):
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):
                yield path, os.stat(path)


def _remove_modules(folder: str) -> None:
    """What `wp.compile_aot_module` has put there, as it does when it is given no folder."""
    from pathlib import Path

    for description in list(Path(folder).glob("wp_*/wp_*.meta")):
        module = description.parent
        if re.fullmatch(re.escape(module.name) + r"\.(o|sm\d+\.(ptx|cubin))\.meta", description.name):
            for path in (module / f"{module.name}.cu", description.with_suffix(""), description):
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # It holds something else.
                module.rmdir()


@functools.cache
def _compiler_fingerprint() -> str:
    """Changes with Treadle's source, LLVM and Python. Sizes and times stand in for contents, as for a .pyc."""
    from llvmlite.binding import llvm_version_info

    sources = sorted(_sources(_PACKAGE_FOLDER))
    # After an upgrade under a running process, the files no longer describe the compiler that it has loaded.
    now = time.time_ns()
    changed_since_load = any(_LOAD_TIME < modified <= now for _, _, modified in sources)
    facts = (VERSION, llvm_version_info, sys.implementation.cache_tag, sources, changed_since_load and _LOAD_TIME)
    return digest(ascii(facts)).hex()


def _sources(folder: str) -> Iterator[tuple[str, int, int]]:
    folders = [folder]
    for each in folders:
        for entry in list(os.scandir(each)):
            if entry.name.endswith(SOURCE_SUFFIXES):
                try:
                    status = entry.stat()
                except FileNotFoundError:  # an editor's lock file may be a dangling link
                    continue
                yield entry.name, status.st_size, status.st_mtime_ns
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
