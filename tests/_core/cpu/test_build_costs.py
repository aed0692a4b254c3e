"""What keeps a cold start short, counted and not timed."""

import re
import sys

import pytest

import treadle as wp
from treadle._core.ir.building import with_room_for_frames


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the page faults of a thread")
def test_deep_recursion_maps_no_memory_at_each_call():
    import resource

    def leaf():
        pass

    def descend(depth):
        for _ in range(500):
            leaf()
        return depth and descend(depth - 1)

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    with_room_for_frames(descend)(600)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 400


@wp.kernel(module="unique", module_options={"cpu_vectorize": False})
def look_up(table: wp.array2d[float], rows: wp.array[int], out: wp.array[float]):
    out[wp.tid()] = table[rows[wp.tid()], 2]


def test_a_slow_path_finds_the_kernel_s_arguments_for_itself():
    table, out = wp.array([[0, 1, 2], [3, 4, 5]], float, device="cpu"), wp.zeros(2, device="cpu")
    wp.launch(look_up, 2, [table, wp.array([-1, 0], int, device="cpu"), out], device="cpu")
    assert out.list() == [5, 2]
    blocks = re.split(r"\nv\d+:\n", wp.inspect(look_up, "llvm"))
    assert {block.count("store ") for block in blocks if "call" in block and "@treadle_access(ptr @" in block} == {1}
    with pytest.raises(IndexError, match=r"-3.*\(2, 3\)"):
        wp.launch(look_up, 2, [table, wp.array([0, -3], int, device="cpu"), out], device="cpu")
