"""Searches orientations for the smallest box around each of several sets of points.

Each round proposes orientations, bounds the points in each, and keeps the best. Neighbouring threads have different
orientations and walk the same points, so the lanes of a vector share every load. Bounds are exact minima and maxima,
and sums have a fixed order, so a set's box does not depend on the rest of the batch or on how the work is cut.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import treadle as wp
from treadle.geometry._discrete import discrete_launcher
from treadle.geometry._iso_surface import unit_step
from treadle.geometry._orientations import box_likeness, small_rotation, super_fibonacci

VOLUME, SURFACE_AREA, MEAN_WIDTH = range(3)
_MOMENT_PARTS = 64
_SAME_BASIN = math.cos(math.radians(20) / 2)
_SHRINKING = 0.65  # Of the radius, from one round of refinement to the next.
_SPIN_ROUNDS = 3
_FLATNESS = 1e-6  # A side counts as at least this share of the longest, so flat sets get a tight outline too.
_POINTS_IN_A_PART, _ENOUGH_THREADS = 1024, 1 << 17


class Search(NamedTuple):
    measure: int
    samples: int
    tries_axes: bool
    tries_principal_axes: bool
    most_points: int
    starts: int
    iterations: int
    probes: int
    spins: int

    @property
    def widest_round(self) -> int:
        """How many orientations of one set are in memory at once."""
        return max(self.samples + 2, self.starts * max(self.probes, 3 * self.spins))


@wp.func
def _set_range(points: wp.array[wp.vec3], offsets: wp.array[int], shape: int) -> tuple[int, int]:
    """The first point and the count. Offsets that make no sense give an empty set."""
    begin, end = offsets[shape], offsets[shape + 1]
    return begin, wp.where(begin >= 0 and begin < end and end <= points.shape[0], end - begin, 0)


@wp.func
def _share(count: int, part: int, parts: int) -> tuple[int, int]:
    length = (count - 1) // parts + 1
    return wp.min(part * length, count), wp.min(part * length, count - length) + length


@wp.kernel(enable_backward=False)
def _sum_moments(
    points: wp.array[wp.vec3], offsets: wp.array[int], sums: wp.array2d[wp.vec3d], squares: wp.array2d[wp.mat33d]
) -> None:
    shape, part = wp.tid()
    begin, count = _set_range(points, offsets, shape)
    total, square = wp.vec3d(), wp.mat33d()
    for n in range(part, count, _MOMENT_PARTS):
        offset = wp.vec3d(points[begin + n]) - wp.vec3d(points[begin])
        total += offset
        square += wp.outer(offset, offset)
    sums[shape, part], squares[shape, part] = total, square


@wp.kernel(enable_backward=False)
def _principal_axes(
    points: wp.array[wp.vec3],
    offsets: wp.array[int],
    sums: wp.array2d[wp.vec3d],
    squares: wp.array2d[wp.mat33d],
    centres: wp.array[wp.vec3],
    axes: wp.array[wp.quat],
) -> None:
    """A set that is empty, or has a point that is not finite, gets a centre that is not finite."""
    shape = wp.tid()
    begin, count = _set_range(points, offsets, shape)
    total, square = wp.vec3d(), wp.mat33d()
    for part in range(sums.shape[1]):
        total += sums[shape, part]
        square += squares[shape, part]
    mean = total / wp.float64(count)
    covariance = square - wp.outer(total, mean)
    centres[shape], axes[shape] = wp.vec3(wp.nan), wp.quat_identity()
    if count > 0:
        centres[shape] = wp.vec3(wp.vec3d(points[begin]) + mean)
    if wp.trace(covariance) > 0.0 and wp.isfinite(covariance):
        axes[shape] = wp.normalize(wp.quat_from_matrix(wp.eig3(wp.mat33(covariance / wp.trace(covariance)))[0]))


@wp.kernel(enable_backward=False)
def _propose_all(axes: wp.array[wp.quat], has_identity: bool, samples: int, candidates: wp.array2d[wp.quat]) -> None:
    """The first of equals wins, so the identity leads, then the principal axes, then the spiral."""
    shape, n = wp.tid()
    extras = candidates.shape[1] - samples
    extra = wp.where(n == 0 and has_identity, wp.quat_identity(), axes[shape])
    candidates[shape, n] = wp.where(n < extras, extra, super_fibonacci(wp.max(n - extras, 0), samples))


@wp.kernel(enable_backward=False)
def _propose_near(best: wp.array2d[wp.quat], step: int, radius: float, candidates: wp.array3d[wp.quat]) -> None:
    shape, start, n = wp.tid()
    turn = small_rotation(step * candidates.shape[2] + n, radius)
    candidates[shape, start, n] = wp.normalize(best[shape, start] * turn)


@wp.kernel(enable_backward=False)
def _propose_spins(best: wp.array2d[wp.quat], span: float, candidates: wp.array3d[wp.quat]) -> None:
    shape, start, n = wp.tid()
    angle = span * ((float(n // 3) + 0.5) / float(candidates.shape[2] // 3) - 0.5)
    turn = wp.quat_from_axis_angle(wp.vec3(unit_step(n % 3)), angle)
    candidates[shape, start, n] = wp.normalize(best[shape, start] * turn)


@wp.kernel(enable_backward=False)
def _bound(
    points: wp.array[wp.vec3],
    offsets: wp.array[int],
    centres: wp.array[wp.vec3],
    most_points: int,
    candidates: wp.array2d[wp.quat],
    lows: wp.array3d[wp.vec3],
    highs: wp.array3d[wp.vec3],
) -> None:
    shape, part, n = wp.tid()
    begin, count = _set_range(points, offsets, shape)
    stride = wp.max(count - 1, 0) // most_points + 1
    first, end = _share((count - 1) // stride + 1, part, lows.shape[1])
    to_box, centre = wp.transpose(wp.quat_to_matrix(candidates[shape, n])), centres[shape]
    low, high = wp.vec3(wp.inf), wp.vec3(-wp.inf)
    for taken in range(first, end):
        local = to_box * (points[begin + taken * stride] - centre)
        for axis in range(3):  # These are one instruction each; `wp.min` also has to look for NaN.
            low[axis] = wp.where(local[axis] < low[axis], local[axis], low[axis])
            high[axis] = wp.where(local[axis] > high[axis], local[axis], high[axis])
    lows[shape, part, n], highs[shape, part, n] = low, high


@wp.func
def _whole(lows: wp.array3d[wp.vec3], highs: wp.array3d[wp.vec3], shape: int, n: int) -> tuple[wp.vec3, wp.vec3]:
    low, high = lows[shape, 0, n], highs[shape, 0, n]
    for part in range(1, lows.shape[1]):
        low, high = wp.min(low, lows[shape, part, n]), wp.max(high, highs[shape, part, n])
    return low, high


@wp.func
def _size(sides: wp.vec3, measure: int) -> wp.float64:
    x, y, z = wp.vec3d(sides)
    other = wp.where(measure == SURFACE_AREA, 2.0 * (x * y + y * z + z * x), 0.5 * (x + y + z))
    return wp.where(measure == VOLUME, x * y * z, other)


@wp.kernel(enable_backward=False)
def _score(lows: wp.array3d[wp.vec3], highs: wp.array3d[wp.vec3], measure: int, scores: wp.array2d[wp.float64]) -> None:
    shape, n = wp.tid()
    low, high = _whole(lows, highs, shape, n)
    scores[shape, n] = _size(wp.max(high - low, wp.vec3(_FLATNESS * wp.max(high - low))), measure)


@wp.func
def _lowest(scores: wp.array[wp.float64]) -> int:
    found, least = int(0), scores[0]
    for n in range(1, scores.shape[0]):
        found, least = wp.where(scores[n] < least, n, found), wp.min(scores[n], least)
    return found


@wp.kernel(enable_backward=False)
def _take_start(
    candidates: wp.array2d[wp.quat],
    scores: wp.array2d[wp.float64],
    start: int,
    best: wp.array2d[wp.quat],
    best_scores: wp.array2d[wp.float64],
) -> None:
    """Once all basins are taken, the first start is repeated."""
    shape = wp.tid()
    n = _lowest(scores[shape])
    if start == 0 or scores[shape, n] < wp.inf:
        best[shape, start], best_scores[shape, start] = candidates[shape, n], scores[shape, n]
    else:
        best[shape, start], best_scores[shape, start] = best[shape, 0], best_scores[shape, 0]


@wp.kernel(enable_backward=False)
def _close_basin(
    candidates: wp.array2d[wp.quat], best: wp.array2d[wp.quat], start: int, scores: wp.array2d[wp.float64]
) -> None:
    shape, n = wp.tid()
    if box_likeness(best[shape, start], candidates[shape, n]) > _SAME_BASIN:
        scores[shape, n] = wp.float64(wp.inf)


@wp.kernel(enable_backward=False)
def _keep_better(
    candidates: wp.array3d[wp.quat],
    scores: wp.array3d[wp.float64],
    best: wp.array2d[wp.quat],
    best_scores: wp.array2d[wp.float64],
) -> None:
    shape, start = wp.tid()
    n = _lowest(scores[shape, start])
    if scores[shape, start, n] < best_scores[shape, start]:
        best[shape, start], best_scores[shape, start] = candidates[shape, start, n], scores[shape, start, n]


@wp.kernel(enable_backward=False)
def _describe(
    winners: wp.array2d[wp.quat],
    centres: wp.array[wp.vec3],
    lows: wp.array3d[wp.vec3],
    highs: wp.array3d[wp.vec3],
    measure: int,
    transforms: wp.array[wp.transform],
    extents: wp.array[wp.vec3],
    sizes: wp.array[float],
) -> None:
    shape = wp.tid()
    low, high = _whole(lows, highs, shape, 0)
    sides = wp.where(wp.isfinite(centres[shape]), high - low, wp.vec3(wp.nan))
    middle = centres[shape] + wp.quat_rotate(winners[shape, 0], 0.5 * (low + high))
    transforms[shape] = wp.transform(middle, winners[shape, 0])
    extents[shape], sizes[shape] = sides, float(_size(sides, measure))


class BoxFit:
    """The search for one group of sets. `largest` estimates their size, and only decides how the work is cut."""

    def __init__(self, points: wp.array, offsets: wp.array, largest: int, search: Search) -> None:
        self._sets, self._count, self._largest, self._search = [points, offsets], offsets.size - 1, largest, search
        self._launch = discrete_launcher(points.device)
        self._empty = functools.partial(wp.empty, device=points.device)
        self._centres = self._empty(self._count, wp.vec3)
        self._best = [self._empty((self._count, search.starts), dtype) for dtype in (wp.quat, wp.float64)]
        self._rounds: dict[tuple[int, int], list[wp.array]] = {}

    def run(self, results: list[wp.array]) -> None:
        search = self._search
        self._choose_starts()
        # Twice the radius of a ball with one sample's share of the orientations of a box.
        radius = 2 * (math.pi / 4 / search.samples) ** (1 / 3)
        for step in range(search.iterations):
            self._improve(_propose_near, [step, radius * _SHRINKING**step], search.probes)
        for step in range(_SPIN_ROUNDS if search.spins else 0):
            self._improve(_propose_spins, [math.pi / 2 * min(4 / search.spins, 0.5) ** step], 3 * search.spins)
        winners, scores, lows, highs = self._round(1, 2**31 - 1)
        self._launch(_take_start, self._count, [*self._best, 0, winners, scores])
        self._launch(_bound, lows.shape, [*self._sets, self._centres, 2**31 - 1, winners, lows, highs])
        self._launch(_describe, self._count, [winners, self._centres, lows, highs, search.measure, *results])

    def _round(self, width: int, most_points: int) -> list[wp.array]:
        """The candidates, scores and partial bounds of rounds with `width` orientations for each set."""
        parts = min(min(self._largest, most_points) // _POINTS_IN_A_PART, _ENOUGH_THREADS // (self._count * width))
        if (key := (width, min(max(parts, 1), 1024))) not in self._rounds:
            flat = [self._empty((self._count, width), dtype) for dtype in (wp.quat, wp.float64)]
            self._rounds[key] = flat + [self._empty((self._count, key[1], width), wp.vec3) for _ in range(2)]
        return self._rounds[key]

    def _measure(self, candidates: wp.array, scores: wp.array, lows: wp.array, highs: wp.array) -> None:
        inputs = [*self._sets, self._centres, self._search.most_points, candidates]
        self._launch(_bound, lows.shape, [*inputs, lows, highs])
        self._launch(_score, scores.shape, [lows, highs, self._search.measure, scores])

    def _choose_starts(self) -> None:
        search, launch, axes = self._search, self._launch, self._empty(self._count, wp.quat)
        moments = [self._empty((self._count, _MOMENT_PARTS), dtype) for dtype in (wp.vec3d, wp.mat33d)]
        launch(_sum_moments, moments[0].shape, [*self._sets, *moments])
        launch(_principal_axes, self._count, [*self._sets, *moments, self._centres, axes])
        arrays = self._round(search.samples + search.tries_axes + search.tries_principal_axes, search.most_points)
        candidates, scores = arrays[:2]
        launch(_propose_all, candidates.shape, [axes, search.tries_axes, search.samples, candidates])
        self._measure(*arrays)
        for start in range(search.starts):
            if start:
                launch(_close_basin, scores.shape, [candidates, self._best[0], start - 1, scores])
            launch(_take_start, self._count, [candidates, scores, start, *self._best])

    def _improve(self, propose: wp.Kernel, settings: list[float], width: int) -> None:
        shape = (self._count, self._search.starts, width)
        arrays = self._round(self._search.starts * width, self._search.most_points)
        candidates, scores = (each.reshape(shape) for each in arrays[:2])
        self._launch(propose, shape, [self._best[0], *settings, candidates])
        self._measure(*arrays)
        self._launch(_keep_better, shape[:2], [candidates, scores, *self._best])
