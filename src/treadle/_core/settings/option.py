"""What the registry records about one option, and how values are checked against it."""

import enum
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from treadle._core.settings.build_options import ModuleBuildOptions

LOG_DEBUG = 10
"""The `config.log_level` that also reports each kernel that is built."""
LOG_INFO = 20
"""The default `config.log_level`, which also shows the progress of long compilations."""
LOG_WARNING = 30
"""The `config.log_level` that shows only warnings and errors."""
LOG_ERROR = 40
"""The `config.log_level` that shows only errors."""


class DeterministicMode(enum.IntEnum):
    """How reproducible the results of atomic operations must be."""

    __module__ = "treadle"

    NOT_GUARANTEED = 0
    RUN_TO_RUN = 1
    GPU_TO_GPU = 2


class LaunchArrayAccessMode(enum.IntEnum):
    """How strictly a launch checks that its arrays are on its device."""

    RELAXED = 0
    CHECKED = 1
    STRICT = 2


class Status(enum.Enum):
    HONOURED = "honoured"
    NO_MEANING = "no meaning here"
    REFUSED = "refused when used"


class Values(NamedTuple):
    """A set of allowed values. Failing `has_type` is a TypeError, failing `in_range` a ValueError."""

    description: str
    has_type: Callable[[Any], bool]
    in_range: Callable[[Any], bool] = lambda value: True


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def integer(lowest: int, highest: int | None = None) -> Values:
    description = f"an integer from {lowest} " + ("up" if highest is None else f"to {highest}")
    return Values(description, _is_integer, lambda n: lowest <= operator.index(n) <= (highest or n))


def or_none(values: Values) -> Values:
    return Values(
        f"{values.description}, or None",
        lambda value: value is None or values.has_type(value),
        lambda value: value is None or values.in_range(value),
    )


def one_of(*choices: str) -> Values:
    return Values(" or ".join(f'"{choice}"' for choice in choices), lambda value: True, lambda value: value in choices)


def member_of(kind: type[enum.Enum]) -> Values:
    description = f"{kind.__name__}." + " or .".join(member.name for member in kind)
    return Values(description, lambda value: True, lambda value: isinstance(value, kind))


def _are_launch_bounds(value: Any) -> bool:
    bounds = (value,) if _is_integer(value) else value
    return len(bounds) in (1, 2) and all(_is_integer(n) and n > 0 for n in bounds)


BOOLEAN = Values("True or False", lambda value: isinstance(value, bool))
TEXT = Values("a string", lambda value: isinstance(value, str))
PATH = Values("a path", lambda value: isinstance(value, str | os.PathLike))
MAPPING = Values("a dict of module options", lambda value: isinstance(value, dict))
IDENTIFIER = Values("an ASCII identifier", TEXT.has_type, lambda name: name.isascii() and name.isidentifier())
MODULE_OR_NAME = Values(
    'a Module, a name or "unique"', lambda value: isinstance(value, str) or hasattr(value, "kernels")
)
BUILD_OPTIONS = Values("a ModuleBuildOptions", lambda value: isinstance(value, ModuleBuildOptions))
ATTRIBUTES = Values("a KernelAttributes", lambda value: hasattr(value, "min_blocks_per_sm"))
LAUNCH_BOUNDS = Values(
    "a positive integer, or a tuple of one or two",
    lambda value: _is_integer(value) or isinstance(value, tuple | list),
    _are_launch_bounds,
)


class Option(NamedTuple):
    name: str
    values: Values
    default: Any
    scopes: tuple[str, ...]  # Of "global", "module", "kernel" and "function", widest first.
    status: Status
    doc: str
    targets: tuple[str, ...] = ()  # The back ends that get it. Changing it rebuilds their kernels.
    shows_global: bool = False  # A module that has not set it reports the global value, not None.

    def check(self, value: Any, scope: str) -> None:
        """Raise unless `value` is allowed. Below the widest scope, None defers to the scope above."""
        takes_none = self.default is None or scope != "global"
        if value is None and takes_none:
            return
        if self.values is BOOLEAN and not takes_none and value in (None, 0, 1):  # Warp reads these switches by truth.
            return
        has_type = self.values.has_type(value)
        if not (has_type and self.values.in_range(value)):
            allowed = self.values.description + (", or None" if takes_none else "")
            raise (ValueError if has_type else TypeError)(f"option '{self.name}' must be {allowed}; got {value!r}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A hint to append to the message about a misspelt name; empty if nothing is near."""
    import difflib  # Only errors need it.

    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f"; did you mean '{nearest[0]}'?" if nearest else ""
