"""The hierarchy inside a `Bvh` and a `Mesh`."""

import enum
from collections.abc import Callable
from typing import Any

import treadle as wp
from treadle.accel import fitting, splitting
from treadle.accel.identity import Identified, address, packed
from treadle.errors import ArgumentValueError
from treadle.library.geometry.nodes import Node
from treadle.library.geometry.records import TreeRecord
from treadle.runtime.device import Device

_MOST_ITEMS = 2**30 - 1
# How many items a thread's subtree should have, and the most levels above those subtrees.
_CPU_TASKS, _GPU_TASKS = (1024, 8), (4, 24)


class BvhConstructor(enum.IntEnum):
    """How a tree is built. It changes the speed of builds and queries, but not what they find."""

    SAH = 0
    MEDIAN = 1
    LBVH = 2
    CUBQL = -1

    @classmethod
    def from_str(cls, value: str) -> "BvhConstructor":
        """The member with this name, in either case."""
        if value.upper() not in cls.__members__:
            raise ArgumentValueError(f"a BVH constructor is one of {', '.join(cls.__members__).lower()}; got {value!r}")
        return cls[value.upper()]


def is_cubql_available() -> bool:
    """False: Treadle does not use that library. Its own builders stand in for the constructor "cubql"."""
    return False


def checked_constructor(given: Any, has_groups: bool) -> BvhConstructor:
    is_member = isinstance(given, int) and given in list(BvhConstructor)
    chosen = BvhConstructor(given) if is_member else BvhConstructor.from_str("sah" if given is None else str(given))
    if chosen is BvhConstructor.CUBQL and has_groups:
        raise ArgumentValueError("the constructor 'cubql' takes no groups; leave the constructor out")
    return chosen


class Tree(Identified):
    """Its owner passes in `gather(renumber)`, which sets the box of each of `items` from the item's link.

    With `renumber` it first sets each link to the item's own position.
    """

    def __init__(self, count: int, has_groups: bool, leaf_size: int, device: Device) -> None:
        if count > _MOST_ITEMS:
            raise ArgumentValueError(f"a tree holds at most {_MOST_ITEMS} boxes or triangles, got {count}")
        self._take_id(device, TreeRecord)
        self._leaf_size = leaf_size
        per_task, most_levels = _CPU_TASKS if device.is_cpu else _GPU_TASKS
        self._levels = 1 + min((count // (2 * per_task)).bit_length(), most_levels) if count else 0
        self._tasks = wp.empty(1 << self._levels, dtype=int, device=device)
        self._groups = wp.empty(count if has_groups else 0, dtype=int, device=device)
        self.nodes = wp.empty(max(2 * count - 1, 0), dtype=Node, device=device)
        self.items = wp.empty(count, dtype=Node, device=device)
        self.record = TreeRecord(self.id, address(self.nodes), address(self.items), address(self._groups), count)
        self._publish(packed(self.record))

    def _tables(self) -> list[wp.array]:
        return [self.nodes, self.items, self._groups]

    def build(self, constructor: BvhConstructor, groups: wp.array | None, gather: Callable[[bool], None]) -> None:
        """Give the tree a new shape, in the same memory. Its boxes are yet to be fitted."""
        count = self.items.size
        # The other builder starts with one thread for all items, which a GPU would take long over.
        by_curve = constructor is BvhConstructor.LBVH or not self.device.is_cpu
        codes = wp.empty(count if by_curve else 0, dtype=int, device=self.device)
        gather(True)
        if count and (by_curve or groups is not None):
            from treadle.accel.morton import sort_items  # Most trees on the CPU need no sort.

            if groups is not None:
                wp.copy(self._groups, groups)
            sort_items(self.items, self._groups, codes)
            gather(False)
        self.nodes.zero_()
        self._tasks.fill_(-1)
        for level in range(self._levels):
            self._run(splitting.split_level, level, self.items, self._groups, codes, self._leaf_size)

    def fit(self) -> None:
        """Make each node's box that of its items."""
        self.sweep_upward(fitting.fit_boxes, self.items)

    def sweep_upward(self, kernel: wp.Kernel, *tables: wp.array) -> None:
        for level in reversed(range(self._levels)):
            self._run(kernel, level, *tables)

    def _run(self, kernel: wp.Kernel, level: int, *args: Any) -> None:
        wp.launch(kernel, 1 << level, [self.nodes, *args, self._tasks, level], device=self.device, record_tape=False)
