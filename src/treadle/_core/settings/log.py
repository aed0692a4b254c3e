"""Messages to the user. `config.log_level` filters them, and the current logger gets the rest."""

from __future__ import annotations

import sys
import warnings
from typing import Any, Protocol, Self, runtime_checkable

from treadle._core.settings.option import LOG_DEBUG, LOG_INFO, LOG_WARNING
from treadle._core.settings.scopes import global_values, set_global


@runtime_checkable
class Logger(Protocol):
    """What `set_logger` takes. `category` and `stacklevel` mean what they do in `warnings.warn`."""

    def debug(self, message: str) -> None:
        """Take a detail, such as a kernel that was built."""

    def info(self, message: str) -> None:
        """Take a report of progress."""

    def warning(self, message: str, category: Any = None, stacklevel: int = 1) -> None:
        """Take a warning."""

    def error(self, message: str) -> None:
        """Take an error that is not raised."""


class _DefaultLogger:
    def debug(self, message: str) -> None:
        print(message)

    info = debug

    def warning(self, message: str, category: Any = None, stacklevel: int = 1) -> None:
        warnings.warn(message, category or UserWarning, stacklevel=stacklevel + 1)

    def error(self, message: str) -> None:
        print(message, file=sys.stderr)


_logger: Logger = _DefaultLogger()


def get_logger() -> Logger:
    """The logger that gets Treadle's messages."""
    return _logger


def set_logger(logger: Logger | None) -> None:
    """Send Treadle's messages to a logger. None restores printing, with warnings as Python warnings."""
    global _logger
    if logger is not None and not isinstance(logger, Logger):
        raise TypeError(f"a logger has the methods debug, info, warning and error; got {type(logger).__name__}")
    _logger = _DefaultLogger() if logger is None else logger


class ScopedLogger:
    """Use a logger inside a `with` block."""

    def __init__(self, logger: Logger | None) -> None:
        self.logger = logger

    def __enter__(self) -> Self:
        self.saved_logger = get_logger()
        set_logger(self.logger)
        return self

    def __exit__(self, *exception: object) -> None:
        set_logger(self.saved_logger)


class ScopedLogLevel:
    """Set `config.log_level` inside a `with` block."""

    def __init__(self, log_level: int) -> None:
        self.log_level = log_level

    def __enter__(self) -> Self:
        self.saved_level = global_values["log_level"]
        set_global("log_level", self.log_level)
        return self

    def __exit__(self, *exception: object) -> None:
        set_global("log_level", self.saved_level)


def debug(message: str) -> None:
    if global_values["log_level"] <= LOG_DEBUG:
        _logger.debug(message)


def info(message: str) -> None:
    if global_values["log_level"] <= LOG_INFO:
        _logger.info(message)


def warn(message: str, category: type[Warning] | None = None) -> None:
    """Issue a warning that points at the nearest caller outside Treadle."""
    if global_values["log_level"] > LOG_WARNING:
        return
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("treadle."):
        frame, level = frame.f_back, level + 1
    _logger.warning(message, category, level)
