"""Objects that kernels reach through an id, such as meshes. A tape has to know their memory."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from treadle.runtime.arrays import array
    from treadle.runtime.device import Device


class Handle(Protocol):
    def reachable_arrays(self) -> Iterable[array | None]:
        """Every array that a kernel may read through the id, including the record that the id points to.

        They change only by launches, copies and fills, so that observers see it.
        """


live: weakref.WeakSet[Handle] = weakref.WeakSet()


def arrays_on(device: Device) -> list[array]:
    reachable = (held for handle in list(live) for held in handle.reachable_arrays())
    return [held for held in reachable if held is not None and held.size and held.device is device]
