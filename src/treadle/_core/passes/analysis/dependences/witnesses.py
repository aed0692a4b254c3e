"""Looks for two threads of a launch that meet in a suspect pair of accesses. It needs no IR.

It works out the addresses for all threads of a small launch. Of a large one it takes the first, the last, and those
near the numbers that the kernel computes from its arguments. Of a loop it takes the first two trips and the last.
"""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle._core.ir import BOOL, PRIMITIVES, Location

MOST_THREADS = 2048
_MOST_REMEMBERED = 4096
_FAR_APART = 1 << 48  # in bytes
# For loops at even and at odd depths: the first trip, the second or the last.
_TRIPS = np.array([[0, 1, 2, 0, 1, 0, 2], [0, 1, 2, 1, 0, 2, 0]])


class Sharing(NamedTuple):
    """An array that overlaps another or itself. Arrays are given by their positions in `Kernel.arrays`."""

    position: int
    group: int  # the lowest of the arrays that it is linked to by overlaps
    twin: int | None  # the first that has just the same elements; None if it overlaps itself


class Dependence(NamedTuple):
    location: Location | None
    reason: str
    free_axes: tuple[int, ...] = ()  # Threads that differ along one of these are independent.
    only_overwrites: bool = False  # All that matters is which thread is the last to run a store.


class Level(enum.IntEnum):
    """What a step's value depends on, at most."""

    LAYOUT = 0  # of the launch and its arrays
    ARGUMENTS = 1
    THREAD = 2


class Step(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier steps
    attr: Any  # of one of `OPERATIONS`, the result's type
    level: Level
    is_known: bool


class Reach(NamedTuple):
    """An access, in steps."""

    start: int
    axes: tuple[tuple[int, ...], ...]  # index, extent, stride
    size: int  # in bytes
    runs: int  # whether it may


class Suspects(NamedTuple):
    """As in `pairs.Pairs`."""

    free_axes: tuple[int, ...]
    only_overwrites: bool
    certain: Dependence | None
    crowded: tuple[tuple[int, Dependence], ...]
    steps: tuple[Step, ...] = ()
    reaches: tuple[Reach, ...] = ()
    pairs: tuple[tuple[int, int, frozenset[int], Dependence], ...] = ()  # with positions in `reaches`
    # The steps through which arguments decide whether accesses can meet, and whether they run.
    placing: tuple[int, ...] = ()
    guarding: tuple[int, ...] = ()


def thread_axes(dim: Sequence[int], block_width: int) -> tuple[frozenset[int], int | None]:
    """The axes along which a launch has several threads, apart from one that is the lane of a block, and that one."""
    lane_axis = len(dim) - 1 if block_width > 1 and dim[-1] == block_width else None
    return frozenset(axis for axis, extent in enumerate(dim) if extent > 1 and axis != lane_axis), lane_axis


def _truncated(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


OPERATIONS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs},
    **{"div": _truncated, "rem": np.fmod, "floordiv": np.floor_divide, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift, "select": np.where, "cast": np.positive},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
}


def _hash(seed: int, parts: Iterable[Any]) -> Any:
    state = np.int64(seed + 1)
    for part in (*parts, 0):
        for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
            state = (state ^ part ^ (state >> 29)) * factor
    return state ^ (state >> 32)


class _Elements(NamedTuple):
    addresses: np.ndarray
    positions: np.ndarray  # in the sample


def _meet(one: _Elements, size: int, other: _Elements, other_size: int, threads: np.ndarray) -> bool:
    """Whether different threads touch a byte. `other` is sorted."""
    first = np.searchsorted(other.addresses, one.addresses - other_size, "right")
    last = np.searchsorted(other.addresses, one.addresses + size) - 1
    hit = first <= last
    if not hit.any():
        return False
    first, last, theirs = first[hit], last[hit], threads[other.positions]
    changes = np.cumsum(np.append(0, theirs[1:] != theirs[:-1]))
    return bool(((theirs[first] != threads[one.positions[hit]]) | (changes[first] != changes[last])).any())


def _sorted(parts: Sequence[_Elements]) -> _Elements:
    addresses, positions = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(addresses, kind="stable")
    return _Elements(addresses[order], positions[order])


class Search:
    """For launches that differ only in their scalar arguments, and in where their groups of arrays lie."""

    def __init__(
        self,
        suspects: Suspects,
        dim: Sequence[int],
        block_width: int,
        sizes: Sequence[int],
        shifts: Mapping[int, tuple[int, int]],
        arguments: bytes,
    ) -> None:
        """The threads of a block count as one. `sizes` has the elements of each array, and `shifts` the group of each
        that is in one, with its distance in bytes from the group's first."""
        self._suspects, self._dim, self._block_width, self._shifts = suspects, dim, block_width, shifts
        crowded = (found for position, found in suspects.crowded if 0 < sizes[position] * block_width < math.prod(dim))
        self._certain = self._completed(suspects.certain or next(crowded, None))
        steps = () if self._certain else suspects.steps
        self._by_level = [[(k, step) for k, step in enumerate(steps) if step.level == level] for level in Level]
        self._values: list[Any] = [0] * len(steps)
        self._evaluate(Level.LAYOUT, self._values, arguments)
        self._answers: dict[tuple[Any, ...], Dependence | None] = {}
        # The offsets and sizes of the arguments on which its answers depend.
        given = (step.attr for _, step in self._by_level[Level.ARGUMENTS] if step.op == "argument")
        self.scalars = {offset: type.size for offset, type in given}

    def _completed(self, found: Dependence | None) -> Dependence | None:
        suspects = self._suspects
        return found and found._replace(free_axes=suspects.free_axes, only_overwrites=suspects.only_overwrites)

    def dependence(self, arguments: bytes) -> Dependence | None:
        if not self._values:
            return self._certain
        if len(self._answers) > _MOST_REMEMBERED:
            self._answers = {}
        values, answers = self._values.copy(), self._answers
        self._evaluate(Level.ARGUMENTS, values, arguments)
        # Mostly the accesses are apart whether or not they run. Then a changing `n` in `if i < n` costs no search.
        key: tuple[Any, ...] = tuple([values[step] for step in self._suspects.placing])
        for is_guarded in (False, True) if self._suspects.guarding else (True,):
            if key not in answers:
                with np.errstate(all="ignore"):
                    answers[key] = self._completed(self._witness(values.copy(), is_guarded))
            if (found := answers[key]) is None:
                break
            key = key, *[values[step] for step in self._suspects.guarding]
        return found

    def _evaluate(self, level: Level, values: list[Any], arguments: bytes) -> None:
        for number, (op, args, attr, _, _) in self._by_level[level]:
            operands = [values[arg] for arg in args]
            if op == "constant":
                value = attr
            elif op == "argument":
                value = attr[1].decode(arguments[attr[0] : attr[0] + attr[1].size])
            elif op == "base":
                group, shift = self._shifts.get(attr, (attr, 0))
                value = (group + 1) * _FAR_APART + shift
            elif op == "launch_dim":
                value = self._dim[attr] if attr < len(self._dim) else 1
            elif op == "select":
                value = operands[1 if operands[0] else 2]
            else:
                evaluate = PRIMITIVES[op].evaluate
                value = attr.convert(evaluate(attr, *operands) if evaluate else operands[0])
            values[number] = int(value)

    def _sample(self, values: Sequence[int]) -> list[np.ndarray]:
        """Indices along each axis, which broadcast to a grid."""
        uniform = [*self._suspects.placing, *self._suspects.guarding]
        for _, step in self._by_level[Level.THREAD]:
            uniform += step.args
        strides = [abs(values[axis[2]]) or 1 for reach in self._suspects.reaches for axis in reach.axes]
        numbers = [abs(shift) // stride for _, shift in self._shifts.values() for stride in strides]
        numbers += [self._block_width, *(abs(values[step]) for step in uniform)]
        numbers = [number for number in dict.fromkeys(numbers) if 1 < number < 1 << 31]
        chosen, room = dict[int, list[int]](), MOST_THREADS
        for axis in sorted(range(len(self._dim)), key=self._dim.__getitem__):
            extent, inner = self._dim[axis], math.prod(self._dim[axis + 1 :])
            count = min(extent, max(int(room ** (1 / (len(self._dim) - len(chosen)))), 4))
            marks = [0, 1, extent - 1, 2, *numbers, *(number // inner for number in numbers), extent // 2]
            marks += [x for number in numbers for x in (2 * number, extent - number, number % extent, number // 2)]
            near = [*marks, *(mark + step for step in (-1, 1) for mark in marks), *range(count)]
            chosen[axis] = [index for index in dict.fromkeys(near) if 0 <= index < extent][:count]
            room //= count
        return list(np.ix_(*(sorted(chosen[axis]) for axis in range(len(self._dim)))))

    def _thread_number(self, indices: Sequence[np.ndarray], axes: Iterable[int]) -> Any:
        return sum(indices[axis] * math.prod(self._dim[axis + 1 :]) for axis in axes)

    def _evaluate_threads(self, values: list[Any], indices: Sequence[np.ndarray]) -> None:
        trips = _TRIPS.reshape(2, -1, *[1] * len(indices))
        threads = self._thread_number(indices, range(len(indices)))
        for number, (op, args, attr, _, is_known) in self._by_level[Level.THREAD]:
            operands = [values[arg] for arg in args]
            if op == "tid":
                value = indices[attr] if attr < len(indices) else np.int64(0)
            elif op in ("block", "lane"):
                value = divmod(threads, self._block_width)[op == "lane"]
            elif op == "trip":
                last = np.maximum(operands[0] - 1, 0) if operands else 1
                value = np.where(trips[attr % 2] == 2, last, np.minimum(trips[attr % 2], last))
            elif op == "hash":
                value = _hash(attr, operands)
            else:
                value = np.asarray(OPERATIONS[op](*operands))
                if is_known:
                    value = (value & 1 if attr is BOOL else value.astype(attr.name)).astype(np.int64)
            values[number] = value

    def _elements(self, reach: Reach, values: Sequence[Any], grid: np.ndarray, is_guarded: bool) -> _Elements:
        steps, address, runs = (
            self._suspects.steps,
            values[reach.start],
            values[reach.runs] != 0 if is_guarded else True,
        )
        for index, extent, stride in reach.axes:
            position = values[index]
            if steps[index].is_known and steps[extent].is_known:
                position = np.where(position < 0, position + values[extent], position)
                runs = runs & (position >= 0) & (position < values[extent])
            address = address + position * values[stride]
        address, runs, grid = np.broadcast_arrays(address, runs, grid)
        return _Elements(address[runs], grid[runs])

    def _witness(self, values: list[Any], is_guarded: bool) -> Dependence | None:
        indices, (reaches, pairs) = self._sample(values), (self._suspects.reaches, self._suspects.pairs)
        self._evaluate_threads(values, indices)
        shape = np.broadcast_shapes(*(index.shape for index in indices))
        grid = np.arange(math.prod(shape)).reshape(shape)

        def threads(axes: Iterable[int]) -> np.ndarray:
            return np.broadcast_to(self._thread_number(indices, axes) // self._block_width, shape).ravel()

        elements = [self._elements(reach, values, grid, is_guarded) for reach in reaches]
        if len(pairs) > len(reaches):  # One look at all of them usually settles it.
            size, writes = max(reach.size for reach in reaches), _sorted([elements[k] for k in {x[0] for x in pairs}])
            if not _meet(writes, size, _sorted(elements), size, threads(range(len(shape)))):
                return None
        elements = [_sorted([each]) for each in elements]
        for one, other, axes, found in pairs:
            if _meet(elements[one], reaches[one].size, elements[other], reaches[other].size, threads(axes)):
                return found
        return None
