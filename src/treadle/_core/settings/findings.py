"""Tells the user what `verify_fp`, `check_finite` and `check_races` have found: as an exception, or once in print."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from treadle._core.settings import scopes

_purpose: ContextVar[str] = ContextVar("purpose", default="")
_shown: dict[int, set[Hashable]] = {}  # for the present version of the settings


@contextlib.contextmanager
def launching(purpose: str) -> Iterator[None]:
    """What is found in the block is said to belong to this."""
    token = _purpose.set(purpose)
    try:
        yield
    finally:
        _purpose.reset(token)


def describe_launch(ordinal: int, dim: tuple[int, ...]) -> str:
    """The one that is running, which is the `ordinal`-th that has been checked of its kernel."""
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("treadle."):
        frame = frame.f_back
    which = _purpose.get() or f"launch {ordinal} of this kernel"
    return f"In {which}, with dim {dim}, from {frame.f_code.co_filename}:{frame.f_lineno}"


def _shown_so_far() -> set[Hashable]:
    if scopes.version not in _shown:
        _shown.clear()
    return _shown.setdefault(scopes.version, set())


def show_once(finding: Exception, key: Hashable) -> None:
    """Until a setting changes, others with this key are left out."""
    if key not in (shown := _shown_so_far()):
        shown.add(key)
        print(f"{type(finding).__name__}: {finding}", flush=True)


def not_finite(finding: Exception, kernel: Hashable, has_finite_operands: bool) -> None:
    """Once an infinity has been shown, the NaNs that come of infinities are no news."""
    if scopes.global_values["check_finite"]:
        raise finding
    shown = _shown_so_far()
    if has_finite_operands or FloatingPointError not in shown:
        shown.add(FloatingPointError)
        show_once(finding, kernel)
