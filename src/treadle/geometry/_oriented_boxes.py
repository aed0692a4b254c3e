"""Oriented bounding boxes, as users ask for them. `_box_search.py` finds them."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

import treadle as wp
from treadle.geometry import _box_search
from treadle.geometry._arguments import MOST_ELEMENTS, check_array, whole_number
from treadle.geometry._box_search import BoxFit, Search

_ORIENTATIONS_AT_ONCE = 1 << 22  # Each takes 48 bytes. A larger batch of sets is fitted in groups.
_LEAST_COST_OF_A_SET = 128  # In orientations; its moments take that much.


class OBBMeasureType(enum.IntEnum):
    """What a box makes small. The mean width is half the sum of its three sides."""

    __module__ = "treadle.geometry"

    VOLUME = _box_search.VOLUME
    SURFACE_AREA = _box_search.SURFACE_AREA
    MEAN_WIDTH = _box_search.MEAN_WIDTH


def oriented_bounding_box(
    points: wp.array,
    measure_type: OBBMeasureType = OBBMeasureType.VOLUME,
    num_samples: int = 4096,
    *,
    include_axis_aligned: bool = True,
    include_pca: bool = True,
    max_search_points: int | None = None,
    num_refine_starts: int = 4,
    num_refine_iterations: int = 12,
    num_refine_samples: int = 128,
    num_spin_samples: int = 64,
    device: Any = None,
) -> tuple[wp.array, wp.array, wp.array]:
    """A small box around the points: its transform, its full sides and its measure, each in an array of length 1.

    It tries `num_samples` orientations, the world's axes and the principal axes. The best `num_refine_starts` that are
    unlike each other get `num_refine_iterations` rounds of `num_refine_samples` ever nearer ones, and then three of
    `num_spin_samples` turns about each of their axes. With `max_search_points`, the search sees only that many points,
    evenly spaced in the array; the box still holds them all.
    """
    check_array("points", points, wp.vec3)
    if not points.size:
        raise ValueError("a bounding box needs at least one point")
    return oriented_bounding_boxes(
        points,
        wp.array([0, points.size], wp.int32, device=points.device),
        measure_type,
        num_samples,
        include_axis_aligned=include_axis_aligned,
        include_pca=include_pca,
        max_search_points=max_search_points,
        num_refine_starts=num_refine_starts,
        num_refine_iterations=num_refine_iterations,
        num_refine_samples=num_refine_samples,
        num_spin_samples=num_spin_samples,
        validate=False,
        device=device,
    )


def _check_offsets(offsets: np.ndarray, point_count: int) -> None:
    if offsets.min() < 0 or offsets.max() > point_count:
        raise ValueError(f"offsets must lie within the {point_count} points, got {offsets.min()} to {offsets.max()}")
    for shape in np.flatnonzero(np.diff(offsets) <= 0)[:1]:
        raise ValueError(f"offsets must rise, but set {shape} goes from {offsets[shape]} to {offsets[shape + 1]}")


def oriented_bounding_boxes(
    points: wp.array,
    offsets: wp.array,
    measure_type: OBBMeasureType = OBBMeasureType.VOLUME,
    num_samples: int = 4096,
    *,
    include_axis_aligned: bool = True,
    include_pca: bool = True,
    max_search_points: int | None = None,
    num_refine_starts: int = 4,
    num_refine_iterations: int = 12,
    num_refine_samples: int = 128,
    num_spin_samples: int = 64,
    max_points_per_shape: int | None = None,
    validate: bool = True,
    device: Any = None,
) -> tuple[wp.array, wp.array, wp.array]:
    """The box of `oriented_bounding_box` for each set `points[offsets[i] : offsets[i + 1]]`, in shared launches.

    `max_points_per_shape` is a hint that changes no result. `validate` reads the offsets on the host, except in a
    capture. Without that, an empty set or one out of range gets a box of NaN.
    """
    check_array("points", points, wp.vec3, device=None if device is None else wp.get_device(device))
    check_array("offsets", offsets, wp.int32, device=points.device)
    if (count := offsets.size - 1) < 1:
        raise ValueError(f"offsets must have one entry more than there are sets, and so at least 2; got {offsets.size}")
    search = Search(
        int(OBBMeasureType(measure_type)),
        whole_number("num_samples", num_samples, 1),
        bool(include_axis_aligned),
        bool(include_pca),
        MOST_ELEMENTS if max_search_points is None else whole_number("max_search_points", max_search_points, 1),
        whole_number("num_refine_starts", num_refine_starts, 1),
        whole_number("num_refine_iterations", num_refine_iterations, 0),
        whole_number("num_refine_samples", num_refine_samples, 1),
        whole_number("num_spin_samples", num_spin_samples, 0),
    )
    if search.widest_round > (limit := 16 * _ORIENTATIONS_AT_ONCE):
        raise ValueError(f"a round of this search has {search.widest_round:,} orientations; the limit is {limit:,}")
    largest = points.size
    if max_points_per_shape is not None:
        largest = min(largest, whole_number("max_points_per_shape", max_points_per_shape, 1))
    if validate and not points.device.is_capturing:
        _check_offsets(known := offsets.numpy(), points.size)
        largest = int(np.diff(known).max())
    results = [wp.empty(count, dtype, points.device) for dtype in (wp.transform, wp.vec3, wp.float32)]
    group = max(_ORIENTATIONS_AT_ONCE // max(search.widest_round, _LEAST_COST_OF_A_SET), 1)
    for first in range(0, count, group):
        fit = BoxFit(points, offsets[first : first + group + 1], largest, search)
        fit.run([each[first : first + group] for each in results])
    return results[0], results[1], results[2]
