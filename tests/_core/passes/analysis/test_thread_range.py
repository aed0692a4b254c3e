"""How many threads a kernel's arrays call for."""

import pytest

import treadle as wp
from treadle._core.passes.analysis.thread_range import Bound, thread_range

SOURCE = """
@wp.func(inline=False)
def element(values: wp.array[float], at: int):
    return values[at]

@wp.kernel
def kernel(a: wp.array[float], b: wp.array[float], m: wp.array2d[float], n: int):
    {}
"""


def analyse(body, bounds=None):
    source = SOURCE.format(body.replace("\n", "\n    "))
    return thread_range(wp.exec_source(source, {"wp": wp, "__name__": "ranges"})["kernel"].lower("cpu", 4)[0], bounds)


def needed_extents(threads):
    def spelt(x):
        return f"{x.array}{x.axis}" + f"-{x.shift}" * (x.shift > 0) + f"/{x.scale}" * (x.scale > 1)

    return [" ".join(spelt(x) for x in axis if x.is_needed) for axis in threads.axes]


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        ("b[wp.tid()] *= a[0]", ["b0"]),
        ("i = wp.tid()\nb[i] = a[i + 1] - a[i]", ["a0-1 b0"]),
        ("i = wp.tid()\na[i] = b[i]", ["a0"]),
        ("i = wp.tid()\nm[0, 0] += a[i] * b[wp.int64(i)]", ["a0 b0"]),
        ("i, j = wp.tid()\nm[j, i] = 1.0", ["m1", "m0"]),
        ("i, j = wp.tid()\nb[i] = float(j)", ["b0", ""]),
        ("i = wp.tid()\nif i >= n:\n    return\nb[i] = a[2 * i]", ["b0"]),
        ("i = wp.tid()\nif i >= a.shape[0]:\n    return\nb[2 * i] = 1.0", ["a0"]),
        ("i = wp.tid()\nif i < n:\n    a[i] = 0.0\nb[2 * i] = 1.0", [""]),
        ("i = wp.tid()\nm[i // 4, i % 4] = 1.0", [""]),
        ("for k in range(n):\n    m[wp.tid()][k] = 1.0", ["m0"]),
        ("for k in range(wp.tid(), n, 32):\n    a[k] = 1.0", [""]),
        ("b[0] += element(a, wp.tid())", ["a0"]),
        ("wp.tile_store(a, wp.tile_ones(8, dtype=float), offset=8 * wp.tid())", ["a0/8"]),
        ("b[0] = a[0]", []),
        ("b[0] *= 2.0", [""]),
    ],
)
def test_the_extents_that_a_launch_has_to_cover(body, needed):
    assert needed_extents(analyse(body)) == needed


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        ("i = wp.tid()\na[2 * i] = a[2 * i + 1]", ["a0-1/2"]),
        ("i = wp.tid()\nb[i] = a[2 * i]", ["b0"]),
        ("i = wp.tid()\na[a.shape[0] - 1 - i] = float(i)", ["a0"]),
        ("i = wp.tid()\nif i >= n:\n    return\na[(i * 7) % n] = 1.0", ["n0"]),
        ("i, j = wp.tid()\nif i < b.shape[0] and j < n:\n    a[i * n + j] = 1.0", ["b0", "n0"]),
        ("i = wp.tid()\nif i < n:\n    a[0] += 1.0\nb[0] += float(i)", [""]),
        ("i = wp.tid()\nif i < n:\n    a[0] += 1.0\nprint(i)", [""]),
        ("i = wp.tid()\nm[i // 4, i % 4] = 1.0", [""]),
        ("a[wp.tid() + n] = 1.0", [""]),
        ("b[0] = b[0] * 2.0", []),
        ("b[0] += 2.0", [""]),
    ],
)
def test_an_export_proves_more(body, needed):
    bounds = {16: Bound("a", 0), 80: Bound("b", 0), 144: Bound("m", 0), 148: Bound("m", 1), 192: Bound("n")}
    assert needed_extents(analyse(body, bounds)) == needed


@pytest.mark.parametrize(
    ("body", "block_axes", "lanes_may_repeat"),
    [
        ("wp.tile_store(m[wp.tid()], wp.tile_load(a, 8))", {0}, True),
        ("wp.tile_atomic_add(a, wp.tile_load(m[int(b[wp.tid()])], 8))", {0}, True),
        ("b[0] += wp.tile_sum(wp.tile_load(m[wp.tid()], 8))[0]", {0}, False),
        ("i = wp.tid()\nwp.tile_store(b, wp.tile(a[i]), offset=i - i % 4)", set(), True),
        ("i = wp.tid()\nwp.tile_store(b, wp.tile_sum(wp.tile(a[i])), offset=i)", set(), True),
    ],
)
def test_the_axes_that_choose_tiles(body, block_axes, lanes_may_repeat):
    threads = analyse(body)
    assert (threads.block_axes, threads.lanes_may_repeat) == (block_axes, lanes_may_repeat)
