"""The hierarchy inside a `Bvh` and a `Mesh`."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import treadle as wp
from treadle._core.accel import fitting, packing, small_trees, splitting
from treadle._core.accel.identity import Identified, record_packer
from treadle._core.accel.tables import Arrangement, Tables, arranged
from treadle._core.accel.tasks import Draft
from treadle._core.errors import ArgumentValueError
from treadle._core.library.geometry.nodes import Node
from treadle._core.library.geometry.records import TreeRecord
from treadle._core.runtime import observers
from treadle._core.runtime.devices import recordings
from treadle._core.runtime.devices.device import Device
from treadle._core.runtime.launch import arguments
from treadle._core.settings import scopes

MOST_ITEMS = 2**30 - 1
_IN_RECORD = frozenset(TreeRecord.cls.__annotations__)
# How many items a thread's subtree should have, and the most levels above those subtrees. On a GPU only exported code
# works so; see `flat_trees.py`.
CPU_TASKS, GPU_TASKS = (1024, 8), (4, 24)

_SCRATCH_BYTES = 2 * CPU_TASKS[0] * small_trees.SCRATCH_PER_ITEM  # for any tree of one task
_idle_scratch: list[tuple[int, Any]] = []
# The version of the settings, and how to pack and launch under them. These kernels read nothing else that may change.
_builders: dict[wp.Kernel, tuple[int, Any, Any]] = {}
_NO_BUILDER = -1, None, None


class BvhConstructor(enum.IntEnum):
    """How a tree is built. It changes the speed of builds and queries, but not what they find."""

    __module__ = "treadle"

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


_SAH, _LBVH = BvhConstructor.SAH, BvhConstructor.LBVH  # An enum's members are slow to look up.


def is_cubql_available() -> bool:
    """False: Treadle does not use that library. Its own builders stand in for the constructor "cubql"."""
    return False


def checked_constructor(given: Any, has_groups: bool) -> BvhConstructor:
    if given is None:
        return _SAH
    is_member = isinstance(given, int) and given in list(BvhConstructor)
    chosen = BvhConstructor(given) if is_member else BvhConstructor.from_str(str(given))
    if chosen is BvhConstructor.CUBQL and has_groups:
        raise ArgumentValueError("the constructor 'cubql' takes no groups; leave the constructor out")
    return chosen


class _Shape(NamedTuple):
    levels: int
    arrangement: Arrangement
    offsets: list[int]  # of the tables in the record
    pack: Callable[..., bytes]  # the record, from the id, the addresses of those, and the count


@functools.lru_cache(256)
def _shape(count: int, has_groups: bool, shares_leaves: bool, is_cpu: bool, is_mesh: bool, has_dipoles: bool) -> _Shape:
    per_task, most_levels = CPU_TASKS
    levels = 1 + min((count // (2 * per_task)).bit_length(), most_levels) if count else 0
    most_nodes = max(2 * count - 1, 0)
    lengths = {
        "nodes": most_nodes,
        "links": count,
        "boxes": count if shares_leaves and not is_mesh else 0,
        "triangles": count if is_mesh else 0,
        "groups": count if has_groups else 0,
        "first_items": most_nodes,
        "dipoles": most_nodes if has_dipoles else 0,
        "tasks": is_cpu << levels,
        "visits": most_nodes * is_cpu,
    }
    arrangement = arranged(lengths)
    offsets = {name: offset for name, offset in arrangement.offsets.items() if name in _IN_RECORD}
    return _Shape(levels, arrangement, list(offsets.values()), record_packer(TreeRecord, "id", *offsets, "count"))


class Tree(Identified):
    """Its owner sees to the contents of the tables `boxes` or `triangles`, which `TreeRecord` describes."""

    _is_fitted, _packed_at = False, -1
    _packed: Sequence[tuple[Callable[[bytes], None], bytes]] = ()

    def __init__(
        self,
        count: int,
        has_groups: bool,
        leaf_size: int,
        device: Device,
        is_mesh: bool = False,
        has_dipoles: bool = False,
    ) -> None:
        if count > MOST_ITEMS:
            raise ArgumentValueError(f"a tree holds at most {MOST_ITEMS} boxes or triangles, got {count}")
        self._leaf_size = leaf_size
        shape = _shape(count, has_groups, leaf_size > 1, device.is_cpu, is_mesh, has_dipoles)
        self._levels, arrangement, offsets, pack = shape
        self.tables = tables = Tables(device, arrangement)
        self._take_id(device, TreeRecord)
        start = tables.start
        self.record = pack(self.id, *[start + offset for offset in offsets], count)
        self._publish(self.record)

    def _tables(self) -> list[wp.array]:
        return [getattr(self.tables, name) for name in self.tables.offsets if name in _IN_RECORD]

    def is_built_at_once(self, constructor: BvhConstructor) -> bool:
        """Whether `build_at_once` will do. Tapes and graphs have to see which arrays a launch writes."""
        is_small = self._levels == 1 and self.device.is_cpu
        needs_sort = constructor is _LBVH or self.tables.lengths["groups"] > 0
        return is_small and not (needs_sort or observers.active or recordings.active)

    def build_at_once(self, kernel: wp.Kernel, *source: Any) -> None:
        """Shape the tree and fit its boxes, with `kernel(workspace, *source)`, which calls `small_trees.build`."""
        try:
            scratch = _idle_scratch.pop()
        except IndexError:
            scratch = self.device.allocate(_SCRATCH_BYTES)
        start, at = self.tables.start, self.tables.offsets
        args = (start + at["tasks"], start + at["visits"], scratch[0], self._leaf_size), *source
        version, pack, launch = _builders.get(kernel, _NO_BUILDER)
        if version == scopes.version and (packed := pack(args)):
            launch(arguments.pack_dim(1) + packed)
        else:
            self._run(kernel, 1, *args)
            if not wp.config.print_launches:
                build = kernel.compiled(self.device)
                _builders[kernel] = scopes.version, build.pack_quickly, build.program.launch
        _idle_scratch.append(scratch)
        self._is_fitted = True

    def build(self, constructor: BvhConstructor, groups: wp.array | None, gather: wp.Kernel, *source: Any) -> None:
        """Give the tree a new shape, in the same memory. Its boxes are yet to be fitted.

        The kernel `gather(*source, renumber, items)` sets the box of each item from its link. With `renumber` it first
        sets each link to the item's own position.
        """
        tables, count = self.tables, self.tables.lengths["links"]
        items = tables.boxes or wp.empty(count, dtype=Node, device=self.device)
        # The other builder starts with one thread for all items, which a GPU would take long over.
        by_curve = constructor is BvhConstructor.LBVH or not self.device.is_cpu
        codes = wp.empty(count if by_curve else 0, dtype=int, device=self.device)
        self._run(gather, count, *source, True, items)
        if count and (by_curve or groups is not None):
            from treadle._core.accel.morton import sort_items  # Most trees on the CPU need no sort.

            if groups is not None:
                wp.copy(tables.groups, groups)
            sort_items(items, tables.groups, codes)
            if not by_curve:
                self._run(gather, count, *source, False, items)
        if not self.device.is_cpu:
            from treadle._core.accel import flat_trees

            if count:
                flat_trees.shape(tables, items, codes, self._leaf_size)
            return
        tables.tasks.zero_()
        shared = wp.empty(tables.nodes.size, dtype=Draft, device=self.device), items, tables.tasks, tables.visits
        for level in range(self._levels):
            self._run(splitting.split_level, 1 << level, *shared, tables.groups, codes, self._leaf_size, level)
        for level in reversed(range(self._levels - 1)):
            self._run(packing.add_sizes, 1 << level, tables.tasks, level)
        self._run(packing.pack, tables.tasks.size - 1, *shared, tables.nodes, tables.links, tables.first_items)

    def fit_again(self) -> bool:
        """Repeat the launches that `fit` has kept packed, if they will do."""
        if self._packed_at != scopes.version or observers.active or recordings.active:
            return False
        for launch, block in self._packed:
            launch(block)
        return True

    def fit(self, kernel: wp.Kernel, on_gpu: wp.Kernel, *source: Any) -> None:
        """Make each node's box that of its items. `kernel` calls `fitting.fit_boxes`; `on_gpu`, `fitting.fit_leaf`.

        The arguments are always the same. The second time it keeps them packed, as that is most of a small fit.
        """
        if not self.device.is_cpu:
            from treadle._core.accel import flat_trees

            flat_trees.fit(self.tables, on_gpu, *source)
            return
        tables, is_plain = self.tables, not (observers.active or recordings.active)
        sweeps: list[tuple[wp.Kernel, tuple[Any, ...]]] = [(kernel, (tables.links, *source))]
        sweeps += [(fitting.fit_dipoles, (tables.triangles, tables.dipoles))] * (tables.dipoles.size > 0)
        launches = [
            (each, 1 << level, (tables.nodes, tables.visits, tables.tasks, level, *args))
            for each, args in sweeps
            for level in reversed(range(self._levels))
        ]
        for each, dim, args in launches:
            self._run(each, dim, *args)
        if self._is_fitted and is_plain and not wp.config.print_launches:
            builds = [(each.compiled(self.device), dim, args) for each, dim, args in launches]
            self._packed = [(build.program.launch, build.pack((dim,), args)) for build, dim, args in builds]
            self._packed_at = scopes.version
        self._is_fitted = True

    def _run(self, kernel: wp.Kernel, dim: int, *args: Any) -> None:
        wp.launch(kernel, dim, args, device=self.device.alias, record_tape=False)
