"""Messages to the user, filtered by `config.log_level`."""

import sys
import warnings
from typing import Any

from treadle.settings.option import LOG_DEBUG, LOG_WARNING
from treadle.settings.scopes import global_values


def debug(message: str) -> None:
    if global_values["log_level"] <= LOG_DEBUG:
        print(message)


def warn(message: str) -> None:
    """Issue a Python warning that points at the nearest caller outside Treadle."""
    if global_values["log_level"] > LOG_WARNING:
        return
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("treadle."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
