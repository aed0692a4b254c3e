"""How threads become rows and lanes: every shape, the edges of the steady state, and lanes that are off."""

import numpy as np
import pytest

import treadle as wp
from treadle._core.passes import simplify
from treadle._core.passes.buffers import assign_storage

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@wp.kernel
def coordinates(out: wp.array4d[wp.vec4i]):
    i, j, k, m = wp.tid()
    out[i, j, k, m] += wp.vec4i(i, j, k, m)


SHAPES = [(1, 1, 1, 1), (2, 3, 2, 3), (37, 1, 1, 1), (3, 1, 41, 2), (2, 3, 5, 33), (1, 50, 3, 2), (23, 17, 19, 67)]


@pytest.mark.parametrize("shape", SHAPES)
def test_each_thread_runs_once_with_its_own_index(shape):
    out = wp.ones(shape, dtype=wp.vec4i)
    wp.launch(coordinates, shape, [out])
    np.testing.assert_array_equal(out.numpy(), np.stack(np.indices(shape), -1) + 1)


@pytest.mark.parametrize("shape", SHAPES[1:])
def test_a_fault_names_the_lowest_thread(shape):
    axis = int(np.argmax(shape))
    smaller = tuple(extent - (k == axis) for k, extent in enumerate(shape))
    thread = tuple(smaller[axis] * (k == axis) for k in range(4))
    with pytest.raises(IndexError) as caught:
        wp.launch(coordinates, shape, [wp.zeros(smaller, dtype=wp.vec4i)])
    assert f"in thread {thread} of" in str(caught.value)


@wp.kernel
def shifted(x: wp.array[float], shift: int, out: wp.array[wp.vec4]):
    i = wp.tid()
    last = x.shape[0] - 1
    out[i] = wp.vec4(
        x[wp.clamp(i + shift, 0, last)],
        x[wp.clamp(shift - 3 * i, 0, last)],
        x[wp.min(2 * i, last)],
        x[(i + shift) % x.shape[0]],
    )


@pytest.mark.parametrize("shift", [0, 1, -1, 16, -17, 150, 2**31 - 40, -(2**31) + 40])
@pytest.mark.parametrize("size", [5, 64, 101])
def test_clamped_and_wrapped_indices_even_when_they_overflow(size, shift):
    x, out, i = np.arange(size, dtype=np.float32), wp.zeros(100, dtype=wp.vec4), np.arange(100, dtype=np.int32)
    wp.launch(shifted, 100, [x, shift, out])
    shift = np.int32(shift)
    indices = [*(np.clip(index, 0, size - 1) for index in (i + shift, shift - 3 * i, 2 * i)), np.fmod(i + shift, size)]
    np.testing.assert_array_equal(out.numpy(), x[np.stack(indices, -1)])


@wp.kernel
def window(x: wp.array[float], length: int, out: wp.array[float]):
    i = wp.tid()
    total = float(0.0)
    for k in range(length):
        total += x[i + k]
    out[i] = total


@pytest.mark.parametrize("size", [31, 32, 33, 48, 49])
def test_an_index_with_a_loop_counter_is_checked_to_the_last_element(size):
    x, out = np.arange(size + 4, dtype=np.float32), np.zeros(size, np.float32)
    wp.launch(window, size, [x, 5, out])
    np.testing.assert_array_equal(out, np.convolve(x, np.ones(5), "valid"))
    with pytest.raises(IndexError, match=f"index {size + 4} .* thread {size - 1} "):
        wp.launch(window, size, [x, 6, out])


@wp.kernel
def finite_only(x: wp.array[float], divisors: wp.array[int], total: wp.array[float], out: wp.array[int]):
    i = wp.tid()
    if wp.isfinite(x[i]):
        wp.atomic_add(total, 0, x[i] * 2.0)
        out[int(x[i])] = 100 // divisors[i]


def test_lanes_that_are_off_neither_fault_nor_leak_nans():
    x = np.arange(45, dtype=np.float32)
    x[::3], x[1::6] = np.nan, np.inf
    good, total, out = np.isfinite(x), np.zeros(1, np.float32), np.zeros(45, np.int32)
    wp.launch(finite_only, 45, [x, good.astype(np.int32), total, out])
    assert total[0] == 2 * x[good].sum()
    np.testing.assert_array_equal(out, 100 * good)


@wp.kernel
def count_threads(total: wp.array[wp.int64], corner: wp.array[int]):
    i, j = wp.tid()
    wp.atomic_add(total, 0, wp.int64(1))
    wp.atomic_max(corner, 0, i + j)


def test_a_launch_of_more_than_2_to_the_31_threads():
    total, corner = np.zeros(1, np.int64), np.zeros(1, np.int32)
    wp.launch(count_threads, (2, 2**31 - 1), [total, corner])
    assert (total[0], corner[0]) == (2**32 - 2, 2**31 - 1)


@wp.kernel
def mixed(x: wp.array[float], order: wp.array[int], out: wp.array[float]):
    i = wp.tid()
    out[i] = wp.exp(x[order[i]])


def test_inspect_and_explain():
    assert "exp" in wp.inspect(mixed, "ir")
    assert " x float>" in wp.inspect(mixed, "llvm")
    assert "treadle_entry" in wp.inspect(mixed, "asm")
    text = wp.explain(mixed)
    for expected in ("vectorised along axis 0 at width", "read order: vector load", "read x: gather", "wp.exp("):
        assert expected in text


def test_without_index_checks_negative_indices_still_wrap():
    @wp.kernel(module="unique", module_options={"check_bounds": False})
    def rotate(x: wp.array[float], out: wp.array[float]):
        i = wp.tid()
        out[i] = x[i - 20]

    x, out = np.arange(70, dtype=np.float32), np.zeros(70, np.float32)
    wp.launch(rotate, 70, [x, out])
    np.testing.assert_array_equal(out, np.roll(x, 20))


def test_verify_fp_prints_where_a_value_stops_being_finite(monkeypatch, capsys):
    monkeypatch.setattr(wp.config, "verify_fp", True)
    wp.launch(mixed, 3, [np.float32([1, 1000, np.nan]), np.arange(3, dtype=np.int32), np.zeros(3, np.float32)])
    report = capsys.readouterr().out
    assert report.count("gives") == 1
    assert "exp(" in report and "gives inf in float32, in thread 1 " in report


@wp.kernel
def flat_coordinates(width: int, height: int, start: int, out: wp.array[wp.vec4i]):
    i = wp.tid() + start
    x = i % width
    on_edge = x == 0 or x >= width - 1
    out[wp.tid()] = wp.vec4i(x, i // width % height, i / width / height, int(on_edge))


@pytest.mark.parametrize("start", [0, -1000, 2**31 - 2000])
@pytest.mark.parametrize(("width", "height"), [(3, 5), (32, 2), (33, 7), (100, -3), (-100, 3), (2**31 - 1, 1)])
def test_coordinates_found_by_division(width, height, start):
    out, i = wp.zeros(3001, dtype=wp.vec4i), (np.arange(3001) + start).astype(np.int32).astype(np.int64)
    wp.launch(flat_coordinates, 3001, [width, height, start, out])
    x, layer = np.fmod(i, width), np.trunc(np.trunc(i / width) / height)
    expected = [x, np.fmod(i // width, height), layer, (x == 0) | (x >= width - 1)]
    np.testing.assert_array_equal(out.numpy(), np.stack(expected, -1))


@wp.kernel
def guarded_window(x: wp.array[int], radius: int, out: wp.array[int]):
    i = wp.tid()
    total = int(0)
    for k in range(i - radius, i + radius + 1):
        if k >= 0 and k < x.shape[0]:
            total += x[k]
    for k in range(wp.min(i + radius, x.shape[0] - 1), wp.max(i - radius, 0) - 1, -1):
        total += x[k]
    out[i] = total


@pytest.mark.parametrize("radius", [0, 1, 16, 17, 60])
def test_loops_whose_bounds_move_with_the_thread(radius):
    x, out = np.arange(128, dtype=np.int32) ** 2, np.zeros(128, np.int32)
    wp.launch(guarded_window, 128, [x, radius, out])
    np.testing.assert_array_equal(out, 2 * np.convolve(x, np.ones(2 * radius + 1), "same"))


@wp.kernel
def walk_rows(table: wp.array2d[int], flat: wp.array[int], start: int, stop: int, out: wp.array[int]):
    i = wp.tid()
    digest = int(0)
    for k in range(start, stop):
        digest = digest * 3 + table[i, k] - flat[i * table.shape[1] + k]
    out[i] = digest


@pytest.mark.parametrize(("start", "stop"), [(0, 21), (1, 20), (-3, 8), (5, 8), (9, 2)])
def test_threads_that_each_walk_along_a_row(start, stop):
    table, flat = np.random.default_rng(0).integers(-99, 99, (2, 37, 21), np.int32)
    out, expected = np.zeros(37, np.int32), np.zeros(37, np.int32)
    wp.launch(walk_rows, 37, [table, flat.ravel(), start, stop, out])
    for k in range(start, stop):
        expected = expected * 3 + table[:, k] - flat.ravel()[np.arange(37) * 21 + k]
    np.testing.assert_array_equal(out, expected)
    with pytest.raises(IndexError, match=r"index \(0, 21\) .* thread 0 "):
        wp.launch(walk_rows, 37, [table, flat.ravel(), 2, 22, out])


@wp.kernel
def tally_odd(x: wp.array[int], out: wp.array[int]):
    counts = wp.zeros(500, dtype=int)
    for k in range(x.shape[0]):
        if (x[k] + wp.tid()) % 2 == 0:
            continue
        counts[x[k]] += 1
        if x[k] > 4:
            continue
        counts[0] += 1
    out[wp.tid()] = counts[0] + 10 * counts[3] + 100 * counts[6]


def test_a_local_array_is_updated_in_place_across_continue():
    out = np.zeros(20, np.int32)
    wp.launch(tally_odd, 20, [np.int32([3, 3, 6, 2, 7]), out])
    np.testing.assert_array_equal(out, [22, 101] * 10)
    storage = assign_storage(simplify(tally_odd.lower("cpu")[0].function))
    assert len(set(storage.values())) == 1


@wp.kernel
def from_the_end(x: wp.array2d[int], out: wp.array[int]):
    i = wp.tid()
    out[i] = x[i, -1] + x[i + 2, -1 - i]


def test_a_fault_shows_negative_indices_as_they_were_written():
    x, out = np.arange(40 * 50, dtype=np.int32).reshape(40, 50), np.zeros(40, np.int32)
    with pytest.raises(IndexError, match=r"index \(40, -39\) "):
        wp.launch(from_the_end, 40, [x, out])
    i = np.arange(38)
    np.testing.assert_array_equal(out[:38], x[i, -1] + x[i + 2, -1 - i])
    with pytest.raises(IndexError, match=r"index \(0, -1\) "):
        wp.launch(from_the_end, 40, [x[:0], out])


@wp.kernel
def ramp(out: wp.array[wp.vec3i]):
    i = wp.tid()
    out[i] = wp.vec3i(i, -i, 7)


@pytest.mark.parametrize("start", [0, 1])
def test_an_output_too_large_for_the_caches_at_any_alignment(start):
    size = 4_500_001
    out = wp.zeros(size + 2, dtype=wp.vec3i)
    wp.launch(ramp, size, [out[start:]])
    assert "store <" in next(line for line in wp.inspect(ramp, "llvm").splitlines() if "!nontemporal" in line)
    written = out.numpy()[start : start + size]
    assert (written[:, 0] == np.arange(size)).all()
    assert (written.sum(1) == 7).all()
    assert not out.numpy()[start + size :].any()


def test_lanes_that_are_off_read_nothing_wild_without_index_checks():
    @wp.kernel(module="unique", module_options={"check_bounds": False})
    def pick(x: wp.array[wp.vec2], order: wp.array[int], out: wp.array[wp.vec2]):
        i = wp.tid()
        out[i] = x[order[i]] if order[i] < x.shape[0] else wp.vec2(-1.0)

    order = np.where(np.arange(43) % 3, np.arange(43) % 5, 2**30).astype(np.int32)
    x, out = np.arange(10.0).reshape(5, 2), wp.zeros(43, wp.vec2)
    wp.launch(pick, 43, [wp.array(x, wp.vec2), wp.array(order), out])
    np.testing.assert_array_equal(out.numpy(), np.where(order[:, None] < 5, x[order % 5], -1))
    assert "load volatile ptr" not in wp.inspect(pick, "llvm")  # Indices take half the work of whole addresses.
    wp.launch(pick, 43, [None, wp.array(order), out])
    assert (out.numpy() == -1).all()
