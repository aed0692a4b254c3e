"""Values that branches and loops leave as they were in the lanes that do not run."""

import numpy as np

import treadle as wp

from generated.comparison import planned


@wp.kernel
def nested_sums(x: wp.array[float], counts: wp.array[int], out: wp.array2d[float]):
    i = wp.tid()
    deep, either, early, stopped = float(i), float(1.0), float(2.0), float(3.0)
    for k in range(counts[i]):
        if x[i + k] > 2.0:
            for j in range(counts[k]):
                if x[i + j] > 4.0:
                    deep += x[j]
            either += x[k]
        elif x[i + k] > 0.0:
            either -= x[k + 1]
    for k in range(counts[i]):
        if x[i + k] > 1.0:
            early += x[k]
        if early > 12.0:
            break
        if x[i + k] > 3.0:
            stopped += x[k]
    out[i, 0], out[i, 1], out[i, 2], out[i, 3] = deep, either, early, stopped


def sums_of_thread(x, counts, i):
    own = range(counts[i])
    deep = i + sum(x[j] for k in own if x[i + k] > 2 for j in range(counts[k]) if x[i + j] > 4)
    either = 1 + sum(x[k] if x[i + k] > 2 else -x[k + 1] * (x[i + k] > 0) for k in own)
    early, stopped = 2, 3
    for k in own:
        early += x[k] * (x[i + k] > 1)
        if early > 12:
            break
        stopped += x[k] * (x[i + k] > 3)
    return deep, either, early, stopped


def test_each_lane_keeps_its_own_sums(each_width):
    random, out = np.random.default_rng(0), np.zeros((203, 4), "f")
    x, counts = random.integers(0, 7, 220).astype("f"), random.integers(0, 7, 203).astype("i")
    wp.launch(nested_sums, 203, [x, counts, out], device="cpu")
    np.testing.assert_array_equal(out, [sums_of_thread(x, counts, i) for i in range(203)])


def test_only_the_innermost_branch_blends():
    @wp.kernel(module="unique")
    def sum_deep_inside(x: wp.array[float], counts: wp.array[int], out: wp.array[wp.float64]):
        i, total = wp.tid(), wp.float64(1.0)
        for k in range(counts[i]):
            if x[i + k] > 2.0:
                for j in range(counts[i + k]):
                    if x[i + j] > 4.0:
                        total += wp.float64(x[j])
        out[i] = total

    with planned(4), wp.ScopedDevice("cpu"):
        wp.launch(sum_deep_inside, 100, [wp.zeros(100), wp.zeros(100, dtype=int), wp.zeros(100, dtype=wp.float64)])
        lines = wp.inspect(sum_deep_inside, "llvm").splitlines()
    sums, blends = (sum(f"= {op} <4 x" in x and "double" in x for x in lines) for op in ("fadd", "select"))
    assert 0 < blends == sums
