"""The file beside a module's compiled code that says what is in it."""

from __future__ import annotations

import functools
import hashlib
import io
import os
import pickle
from pathlib import Path
from typing import Any, NamedTuple

from treadle import ir
from treadle._version import VERSION

FORMAT_VERSION = 1
_MAGIC = "Treadle ahead-of-time module"
_RECORD_PACKAGES = ("treadle.ir.", "treadle.cpu.", "treadle.cuda.", "treadle.passes.", "treadle.aot.")


class Entry(NamedTuple):
    """One compiled kernel, or backward pass."""

    key: str | None  # of a kernel; a backward pass is found by its `identity` alone
    signature: str
    identity: str  # as `runtime.device.build_identity` gives it
    block_dim: int
    kernel: ir.Kernel  # in normal form, for launches that need another variant
    details: Any  # the back end's


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Declared derivatives stay behind: they are Python code, and gradients come from the source."""
        if isinstance(value, ir.Function):
            return ir.Function, (value.name, value.body, value.inline, value.rare)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith(_RECORD_PACKAGES) or "." in name:
            raise pickle.UnpicklingError(f"{module}.{name} is not one of Treadle's records")
        return super().find_class(module, name)


def _description_of(path: Path) -> Path:
    return path.with_name(path.name + ".meta")


@functools.cache
def _compiler_digest() -> str:
    """Tells apart builds of one version. It reads contents, not times, so it is the same on every machine."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for package in _RECORD_PACKAGES:
        for path in sorted((root / package.split(".")[1]).rglob("*.py")):
            digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:8]


def _heading(code: bytes, records: bytes) -> list[bytes]:
    versions = f"format {FORMAT_VERSION} of Treadle {VERSION} (build {_compiler_digest()})"
    return [_MAGIC.encode(), versions.encode(), hashlib.sha256(code + records).hexdigest().encode()]


def write_file(path: Path, contents: bytes) -> None:
    """Another process sees the old contents or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    partial.write_bytes(contents)
    partial.replace(path)


def write(path: Path, code: bytes, entries: list[Entry]) -> None:
    stream = io.BytesIO()
    _Pickler(stream).dump(entries)
    records = stream.getvalue()
    write_file(path, code)
    write_file(_description_of(path), b"\n".join([*_heading(code, records), records]))


def read(path: Path) -> tuple[bytes, list[Entry]]:
    """Raises FileNotFoundError, or RuntimeError for files that are damaged or from another version."""
    code = path.read_bytes()
    *found, records = _description_of(path).read_bytes().split(b"\n", 3)
    expected = _heading(code, records)
    if len(found) == len(expected) and found[0] == expected[0] and found[1] != expected[1]:
        raise RuntimeError(
            f"{path} has {found[1].decode(errors='replace')}, not {expected[1].decode()}; compile it again"
        )
    if found != expected:
        raise RuntimeError(f"{path} is damaged, or is not a module that Treadle compiled; compile it again")
    return code, _Unpickler(io.BytesIO(records)).load()
