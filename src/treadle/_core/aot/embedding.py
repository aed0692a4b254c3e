"""What an export needs of a target: the compiled kernels as C, and the code that starts them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from treadle._core import ir
from treadle._core.settings.launch import LaunchConfig


class Launches(NamedTuple):
    """What is known of those that a kernel will get."""

    axes: int  # of `wp.tid()`, and at least 1
    cooperates: bool = False  # Then they may have more axes than that.
    ends_in_block_axis: bool = False  # The last of `axes` chooses a tile, so one more axis is the lane.
    config: LaunchConfig | None = None
    are_plain: bool = False  # The arrays are contiguous and apart, and threads need no order.


class Embedded(NamedTuple):
    code: str  # the name of the record that the target's `start` takes
    argument_bytes: int
    may_depend_on_order: bool = False


class Embedder(Protocol):
    """It writes to the export's `Definitions`."""

    target: str  # of the options, and the start of the name of its `Backend` in C
    device: str  # for messages

    def add(self, kernel: ir.Kernel, options: Mapping[str, Any], launches: Launches) -> Embedded:
        """It raises if no launch with their configuration can work."""

    def allow_strided_copies(self) -> None:
        """Make the back end's `rearrange` work."""

    def finish(self) -> str:
        """What goes before the definitions, once all kernels have been added."""

    def other_files(self) -> dict[str, tuple[str, list[str]]]:
        """Further sources by the end of their name, each with the flags that it needs."""
