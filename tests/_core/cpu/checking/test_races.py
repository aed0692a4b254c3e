import copy
import re
import subprocess
import sys

import numpy as np
import pytest

import treadle as wp

from generated import races

PARTY = re.compile(r'Thread (\d+).*? (reads|writes|atomically updates) it\n  File ".*", line (\d+)')


@pytest.fixture(autouse=True)
def _checks():
    wp.config.check_races = wp.config.enable_cpu_blocks = True


def report(kernel, dim, *args, launch=wp.launch, **settings):
    with pytest.raises(RuntimeError, match=r"^data race") as caught:
        launch(kernel, dim, args, **settings)
    return str(caught.value)


def compare_with_brute_force(seed, tables=25):
    """Gives how many of the launches had a race."""
    source, count = races.generate_source(seed), 0
    wp.exec_source(source, namespace := {"wp": wp, "__name__": f"races{seed}"})
    kernel = namespace["kernel"]
    for table in range(tables):
        pairs, is_racy = races.brute_force(source, *(model := races.generate_data((seed, table))))
        x, a, b = races.generate_data((seed, table))
        try:
            wp.launch(kernel, races.THREADS, [x, a, b, np.zeros(races.THREADS, np.int32)], block_dim=races.WIDTH)
        except RuntimeError as error:
            assert is_racy, (source, table, error)
            named = [(int(thread), kind, int(line)) for thread, kind, line in PARTY.findall(str(error))]
            name, index = re.match(r"data race on (?:the tile element )?(\w+)\[(-?\d+)\]", str(error)).groups()
            found = [pair[0].element for pair in pairs if [(e.thread, e.kind, e.line) for e in pair] == named]
            place = {"a": model[1], "b": model[2]}.get(name)
            assert any(place is None or address == place[int(index) :].ctypes.data for _, address in found), error
            count += 1
        else:
            assert not is_racy, (source, table)
        np.testing.assert_array_equal([a, b], model[1:])
    return count


@pytest.mark.parametrize("seeds", [range(5), range(5, 10)])
def test_generated_kernels_agree_with_brute_force(seeds):
    assert 20 < sum(map(compare_with_brute_force, seeds)) < 110


@wp.kernel
def scatter(cells: wp.array[int], mass: wp.array[float], grid: wp.array2d[float]):
    i = wp.tid()
    row = grid[1]
    old = row[cells[i]]
    row[cells[i]] = old + mass[i]


def test_the_report_names_both_lines_both_threads_and_the_element():
    grid = wp.zeros((2, 8))
    wp.launch(scatter, 4, [wp.array([0, 1, 2, 3], dtype=int), wp.ones(4), grid])
    text = report(scatter, 4, wp.array([7, 5, 2, 5], dtype=int), wp.ones(4), grid)
    assert re.fullmatch(
        r"data race on grid\[1, 5\] in kernel 'scatter'\n"
        r"Thread 1 writes it\n  File .*test_races.py.*\n    row\[cells\[i\]\] = old \+ mass\[i\]\n"
        r"Thread 3 reads it\n  File .*test_races.py.*\n    old = row\[cells\[i\]\]\n"
        r"In launch 2 of this kernel, with dim \(4,\), from .*test_races.py:\d+",
        text,
    )


def test_printing_shows_each_race_once_and_carries_on(capsys):
    wp.config.check_races = "print"
    grid, cells = wp.zeros((2, 8)), wp.array([3, 3, 3], dtype=int)
    with wp.ScopedCapture() as capture:
        wp.launch(scatter, 3, [cells, wp.ones(3), grid])
    wp.capture_launch(capture.graph)
    first = capsys.readouterr().out
    wp.capture_launch(capture.graph)
    assert "data race on grid[1, 3]" in first and not capsys.readouterr().out
    assert grid.numpy()[1, 3] == 6


def test_a_bad_index_is_still_an_index_error():
    with pytest.raises(IndexError):
        wp.launch(scatter, 2, [wp.array([1 << 28, 1 << 28], dtype=int), wp.ones(2), wp.zeros((2, 8))])


@wp.kernel
def components(v: wp.array[wp.vec3], flags: wp.array[wp.uint8], stride: int):
    i, j = wp.tid()
    v[i][j] = float(j + 1)
    flags[stride * i + j] = wp.uint8(i)


def test_neighbouring_components_and_bytes_are_apart():
    v, flags = wp.zeros(5, dtype=wp.vec3), wp.zeros(15, dtype=wp.uint8)
    wp.launch(components, (5, 3), [v, flags, 3])
    text = report(components, (5, 3), v, flags, 2)
    assert "flags[2]" in text and "Thread (0, 2)" in text and "Thread (1, 0)" in text


@wp.kernel
def place(slots: wp.array[int], values: wp.array[wp.vec3], out: wp.array[wp.vec3]):
    out[slots[wp.tid()]] = values[wp.tid()]


def test_vectors_are_equal_only_if_all_components_are():
    slots, values = wp.array([0, 1, 2, 3, 1], dtype=int), np.ones((5, 3), np.float32)
    wp.launch(place, 5, [slots, values, wp.zeros(4, dtype=wp.vec3)])
    values[4, 2] = 2
    assert "out[1]" in report(place, 5, slots, values, wp.zeros(4, dtype=wp.vec3))


@wp.kernel
def copy_all(source: wp.array2d[float], target: wp.array2d[float]):
    i, j = wp.tid()
    target[i, j] = source[i, j] + 1.0


def test_arguments_that_overlap():
    whole = wp.zeros((6, 6))
    wp.launch(copy_all, (6, 6), [whole, whole])
    wp.launch(copy_all, (6, 3), [whole[:, ::2], whole[:, 1::2]])
    assert "source[1, 0]" in report(copy_all, (6, 6), whole, whole.transpose())
    assert "source[3, 0]" in report(copy_all, (6, 6), whole[::-1], whole)


@wp.struct
class Body:
    force: wp.array[float]


@wp.func(inline=False)
def push(force: wp.array[float], amount: float):
    force[0] = amount


@wp.kernel
def through_structs(bodies: wp.array[Body]):
    push(bodies[wp.tid()].force, float(wp.tid() + 1))


@wp.kernel
def move_while_searching(mesh: wp.uint64, out: wp.array[wp.vec3]):
    out[wp.tid()] = wp.mesh_get_point(mesh, 2 - wp.tid()) + wp.vec3(1.0)


def test_memory_that_no_argument_names():
    first, second = Body(), Body()
    first.force, second.force = wp.zeros(1), wp.zeros(1)
    wp.launch(through_structs, 2, [wp.array([first, second], dtype=Body)])
    assert "force[0] = amount" in report(through_structs, 2, wp.array([first, copy.copy(first)], dtype=Body))
    mesh = wp.Mesh(wp.array(np.eye(3), dtype=wp.vec3), wp.array([0, 1, 2], dtype=int))
    wp.launch(move_while_searching, 3, [mesh.id, wp.zeros(3, dtype=wp.vec3)])
    assert "out[" in report(move_while_searching, 3, mesh.id, mesh.points)


@wp.kernel
def locked(lock: wp.array[int], total: wp.array[int], seen: wp.array[int], peeks: bool):
    while wp.atomic_cas(lock, 0, 0, 1) == 1:
        pass
    total[0] = total[0] + 1
    wp.atomic_exch(lock, 0, 0)
    if peeks:
        seen[wp.tid()] = total[0]


@wp.kernel
def last_one_sums(done: wp.array[int], parts: wp.array[int], total: wp.array[int]):
    parts[wp.tid()] = wp.tid() + 1
    if wp.atomic_add(done, 0, 1) == parts.shape[0] - 1:
        for k in range(parts.shape[0]):
            total[0] += parts[k]


@wp.kernel
def takes_slots(count: wp.array[int], out: wp.array[int], shift: int):
    out[wp.atomic_add(count, 0, 1) >> shift] = wp.tid()


def test_atomics_order_accesses_only_where_they_lock():
    def zeros(*sizes):
        return [wp.zeros(size, dtype=int) for size in sizes]

    wp.launch(locked, 8, [*zeros(1, 1, 8), False])
    assert "seen[wp.tid()] = total[0]" in report(locked, 8, *zeros(1, 1, 8), True)
    wp.launch(last_one_sums, 8, zeros(1, 8, 1))
    wp.launch(takes_slots, 8, [*zeros(1, 8), 0])
    assert "out[0]" in report(takes_slots, 8, *zeros(1, 8), 1)


@wp.kernel
def store_tiles(out: wp.array[float], step: int):
    i = wp.tid()
    wp.tile_store(out, wp.tile_arange(8, dtype=float), i * step)


@wp.kernel
def store_rows(rows: wp.array[int], out: wp.array[float]):
    wp.tile_store_indexed(out, wp.tile_load(rows, 4), wp.tile_arange(4, dtype=float))


@wp.kernel
def one_element(out: wp.array[int], divisor: int):
    _, lane = wp.tid()
    t = wp.tile_zeros(4, dtype=int)
    t[0] = lane // divisor
    t[1] += lane
    t[2] = 7
    wp.tile_store(out, t)


@pytest.mark.parametrize("width", [1, 4])
def test_tile_operations(width):
    tiled = {"launch": wp.launch_tiled, "block_dim": width}
    wp.launch_tiled(store_tiles, 3, [wp.zeros(24), 8], block_dim=width)
    text = report(store_tiles, 3, wp.zeros(24), 7, **tiled)
    assert "out[7]" in text and "block 0" in text and "block 1" in text
    wp.launch_tiled(store_rows, 1, [wp.array([3, 2, 1, 0], dtype=int), wp.zeros(4)], block_dim=width)
    assert "out[2]" in report(store_rows, 1, wp.array([3, 2, 2, 0], dtype=int), wp.zeros(4), **tiled)


def test_lanes_that_write_one_element_of_a_tile():
    wp.launch_tiled(one_element, 2, [wp.zeros(4, dtype=int), 4], block_dim=4)
    text = report(one_element, 1, wp.zeros(4, dtype=int), 2, launch=wp.launch_tiled, block_dim=4)
    assert "tile element t[0]" in text and "lane 2" in text


@wp.kernel
def neighbours(a: wp.array[int], b: wp.array[int], waits: bool):
    i = wp.tid()
    a[i] = i + 1
    if waits:
        wp.grid_sync()
    b[i] = a[7 - i]


def test_grid_sync_orders_all_threads():
    config, arrays = wp.LaunchConfig(grid=2, block=4, cooperative=True), lambda: [wp.zeros(8, dtype=int) for _ in "ab"]
    wp.launch(neighbours, 8, [*arrays(), True], config=config)
    text = report(neighbours, 8, *arrays(), False, config=config)
    assert "a[4]" in text and "launch 2 " in text


@wp.kernel
def gather(x: wp.array[float], y: wp.array[float], same: wp.array[float]):
    i = wp.tid()
    y[i] = x[i // 2] * x[0]
    same[0] = x[1] * 2.0


def test_backward_passes_and_utilities_raise_no_alarm():
    x, y, same = (wp.full(n, 3.0, requires_grad=True) for n in (4, 8, 1))
    with wp.Tape() as tape:
        wp.launch(gather, 8, [x, y, same])
    tape.backward(grads={y: wp.ones(8), same: wp.ones(1)})
    assert x.grad.list() == [30, 8, 6, 6]
    keys = wp.array([3, 1, 2, 0, 0, 0], dtype=int)
    wp.utils.radix_sort_pairs(keys, wp.zeros(6, dtype=int), 3)
    assert keys.list()[:3] == [1, 2, 3]


def test_nothing_is_checked_once_it_is_off():
    wp.config.check_races = False
    wp.launch(scatter, 2, [wp.zeros(2, dtype=int), wp.ones(2), wp.zeros((2, 8))])
    assert "treadle_note" not in wp.inspect(scatter, "llvm")


SCRIPT = """
import warp as wp

@wp.kernel
def mark(out: wp.array[float]):
    _, lane = wp.tid()
    t = wp.tile_zeros(1, dtype=float)
    t[0] = wp.log(float(lane))
    wp.tile_store(out, t)

wp.launch_tiled(mark, 1, [wp.zeros(1)], block_dim=2)
print("finished")
"""


def test_the_command(tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "treadle", "run", *options, "script.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "script.py").write_text(SCRIPT)
    stopped = run("--check", "races")
    assert stopped.returncode == 1 and "data race on the tile element t[0]" in stopped.stderr and not stopped.stdout
    kept_going = run("--check", "races", "--check", "nans", "--keep-going")
    assert kept_going.returncode == 0
    assert all(text in kept_going.stdout for text in ("data race", "log(0) gives -inf", "finished"))
    assert "needs --check" in run("--keep-going").stderr
