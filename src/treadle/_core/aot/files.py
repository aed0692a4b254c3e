"""Writes into a user's folder without losing anything that is there."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path


def require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(f"Treadle did not write {path}, so it does not replace it; choose another folder or name")


def require_own(path: Path, sign: bytes) -> None:
    """Raises unless there is no such file, or the pattern `sign` shows that Treadle wrote it."""
    if not (path.is_file() and re.search(sign, path.read_bytes())):
        require_absent(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if all goes well. Others see the old contents or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_together(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all have been written, and then they are in this order."""
    with contextlib.ExitStack() as stack:
        for path, data in reversed(list(contents.items())):
            stack.enter_context(replacing(path)).write_bytes(data)
