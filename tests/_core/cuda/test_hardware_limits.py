"""Where a GPU offers less, or more, than the host that the double runs on."""

import runpy

import numpy as np
import pytest

import treadle as wp

from processes import run_python


def test_a_tile_too_large_for_shared_memory_stays_with_its_threads(device):
    @wp.kernel(enable_backward=False)
    def scaled(a: wp.array2d[float], b: wp.array2d[float]):
        tile = wp.tile_load(a, shape=(256, 256), storage="register")
        wp.tile_store(b, tile * wp.tile_sum(tile)[0])

    wp.launch_tiled(scaled, 1, [wp.ones((256, 256)), b := wp.zeros((256, 256))], block_dim=256)
    assert np.all(b.numpy() == 65536)


def test_half_precision_sums_use_the_instruction(device):
    @wp.kernel
    def histogram(bins: wp.array[wp.float16]):
        wp.atomic_add(bins, wp.tid() % 3, wp.float16(0.5))

    wp.launch(histogram, 31, [bins := wp.zeros(3, dtype=wp.float16)])
    assert bins.list() == [5.5, 5, 5]
    ptx = wp.inspect(histogram, "ptx")
    assert "atom.add.noftz.f16" in ptx and ".cas." not in ptx


@pytest.mark.parametrize("where", ["double", pytest.param("hardware", marks=pytest.mark.gpu)])
def test_what_is_printed_last_appears(request, where, tmp_path):
    """The child finds the double's code through the kernel cache."""
    if where == "hardware" and not wp.is_cuda_available():
        pytest.skip("needs a GPU")
    environment = request.getfixturevalue("double").environment if where == "double" else {}
    source = tmp_path / "speaker.py"
    source.write_text('import treadle as wp\n@wp.kernel\ndef say(x: float):\n    wp.printf("%F %d\\n", x, 7)\n')
    say = runpy.run_path(str(source))["say"]
    assert "%f %lld" in wp.inspect(say, "cuda")
    wp.load_module(say.module, "cuda:0")
    code = "import runpy, sys, treadle as wp; say = runpy.run_path(sys.argv[1])['say']; wp.launch(say, 1, [1.5])"
    assert run_python(code, source, **environment) == "1.500000 7\n"


@wp.kernel
def divide(a: wp.array[int], n: int):
    a[wp.tid()] = 7 // n


def test_a_storm_of_faults_is_one_error(device):
    values = wp.zeros(20_000, dtype=int)
    for _ in range(2):
        wp.launch(divide, values.size, [values, 0])
        with pytest.raises(ZeroDivisionError):
            wp.synchronize()
        wp.synchronize()


def test_threads_that_fault_together_go_to_the_host_once(double):
    """The double runs one block at a time."""
    values = wp.zeros(4 * 256, dtype=int)
    with double.counting() as counts:
        wp.launch(divide, values.size, [values, 0], block_dim=256)
        with pytest.raises(ZeroDivisionError):
            wp.synchronize()
    assert 0 < counts.host_atomics <= 2 * counts.blocks


def test_cooperative_launches_on_two_streams(device, request):
    @wp.kernel(enable_backward=False)
    def rounds(marks: wp.array[int], wrong: wp.array[int], count: int):
        i = wp.tid()
        for round in range(count):
            marks[i] = round
            wp.grid_sync()
            if marks[(i + 2) % 8] != round:
                wp.atomic_add(wrong, 0, 1)
            wp.grid_sync()

    slow, quick = (wp.LaunchConfig(4, 2, cooperative=True, stream=wp.Stream()) for _ in range(2))
    a, b, wrong = (wp.zeros(8, dtype=int) for _ in range(3))
    wp.synchronize()
    # The double runs one quick launch after each turn of a slow block, so all barriers are taken while that waits.
    wp.launch(rounds, inputs=[a, wrong, 200_000 if request.node.get_closest_marker("gpu") else 50], config=slow)
    for _ in range(300):
        wp.launch(rounds, inputs=[b, wrong, 2], config=quick)
    wp.synchronize_stream(slow.stream)
    assert wrong.list()[0] == 0
