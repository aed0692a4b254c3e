"""The GPU's own sorts, sums, runs, grids and trees: against NumPy or the CPU's, and counted by the driver double."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp
from treadle._core.utils.blockwise import radix, scans
from treadle._core.utils.blockwise.scans import CHAINED_TILE
from treadle._core.utils.blockwise.support import TILE

from double import cubins


def integers(count, high, dtype=np.int32, low=0):
    return np.random.default_rng(count).integers(low, high, count).astype(dtype)


def with_room(values):
    return wp.array(np.concatenate([values, values]))


def replayed(work):
    with wp.ScopedCapture() as capture:
        work()
    wp.capture_launch(capture.graph)


@pytest.mark.parametrize("count", [1, 33, TILE])
def test_a_sort_of_one_tile(device, count):
    data = integers(count, 2**31, low=-(2**31))
    keys, values = with_room(data), with_room(np.arange(count, dtype=np.int32))
    wp.utils.radix_sort_pairs(keys, values, count)
    assert_array_equal(values.numpy()[:count], np.argsort(data, kind="stable"))
    assert_array_equal(keys.numpy()[:count], np.sort(data))


@pytest.mark.parametrize("tiles", [2, 16])
def test_a_sort_of_several_tiles_by_some_bits_is_stable_in_a_graph(device, tiles):
    data = integers(tiles * TILE + 5, 2**20)
    keys, values = with_room(data), with_room(np.arange(data.size, dtype=np.int32))
    replayed(lambda: wp.utils.radix_sort_pairs(keys, values, data.size, 3, 10))
    assert_array_equal(values.numpy()[: data.size], np.argsort(data >> 3 & 127, kind="stable"))


def test_a_sort_of_wide_floats(device):
    data = np.array([3.5, -np.inf, -1e-300, 2.0, -7.0, np.inf, 0.0, 2.0] * 9)
    keys, values = with_room(data), with_room(np.arange(data.size, dtype=np.int64))
    wp.utils.radix_sort_pairs(keys, values, data.size)
    assert_array_equal(values.numpy()[: data.size], np.argsort(data, kind="stable"))


def test_the_counts_of_more_tiles_than_one_tile_holds(device):
    data = integers(2 * (TILE + 9), 50).reshape(2, -1)
    counts, totals = wp.array(data), wp.zeros(2, dtype=int)
    radix.run_blocks(radix._scan_counts, (2,), counts, totals)
    assert_array_equal(counts.numpy(), data.cumsum(1) - data)
    assert_array_equal(totals.numpy(), data.sum(1))


def test_the_threads_of_a_sort_grow_with_its_input(double):
    for count, tiles in ((100, 1), (3 * TILE, 3), (4096 * TILE, 4096)):
        keys, values = wp.empty(2 * count, dtype=int), wp.empty(2 * count, dtype=int)
        with double.launches() as launches, wp.ScopedCapture():
            wp.utils.radix_sort_pairs(keys, values, count, 0, 8)
        assert (launches[-1]["grid"], launches[-1]["block"]) == ([tiles, 1, 1], [256, 1, 1])


def test_a_sort_reads_and_writes_whole_sectors(double):
    keys, values = with_room(integers(TILE, 256)), wp.zeros(2 * TILE, dtype=int)
    with double.counting() as counts:
        wp.utils.radix_sort_pairs(keys, values, TILE, 0, 8)
    assert counts.load_sectors == counts.store_sectors == 2 * TILE // 8 and counts.global_atomics == 0
    assert counts.barriers <= 8 and not counts.shared_races


def test_segments_in_any_order_with_gaps(device):
    data, bounds = integers(500, 99), [(300, 500), (7, 7), (7, 120), (0, 5), (120, 299)]
    keys, values = with_room(data), with_room(np.arange(500, dtype=np.int32))
    starts, ends = (wp.array(np.array(each, np.int32)) for each in zip(*bounds, strict=True))
    replayed(lambda: wp.utils.segmented_sort_pairs(keys, values, 500, starts, ends))
    order = np.arange(500)
    for start, end in bounds:
        order[start:end] = start + np.argsort(data[start:end], kind="stable")
    assert_array_equal(values.numpy()[:500], order)


@pytest.mark.parametrize("count", [1, TILE, TILE + 1, 2 * CHAINED_TILE + 1])
def test_scans(device, count):
    data = integers(count, 9, low=-4)
    values, out = wp.array(data), wp.zeros(count, dtype=int)
    replayed(lambda: wp.utils.array_scan(values, out, inclusive=False))
    assert_array_equal(out.numpy(), data.cumsum() - data)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_scan_in_place_with_dirty_storage_and_blocks_that_start_backwards(device, monkeypatch, dtype):
    monkeypatch.setenv("DOUBLE_REVERSED", "1")
    wp.config.deterministic = wp.DeterministicMode.RUN_TO_RUN
    data = integers(2 * CHAINED_TILE + 7, 9, dtype, low=-4)
    values = wp.array(data)
    size = wp.utils.array_scan_temp_storage_size(data.size, values.dtype)
    storage = wp.full(size + 8, 255, dtype=wp.uint8)[data.itemsize :]
    wp.utils.array_scan(values, values, temp_storage=storage)
    assert_array_equal(values.numpy(), data.cumsum())


def test_a_scan_goes_on_from_one_group_of_tiles_to_the_next(device):
    """Only the last four tiles run. The others have published a total of 1 each, or 1000 at the end of a group."""
    tiles, done = 514, 510
    states = np.where(np.arange(tiles + 1) < done, 2**32 + 1, 0).astype(np.uint64)
    states[255], states[-1] = 2**32 + 1000, done
    values = wp.ones(tiles * CHAINED_TILE, dtype=int)
    scans.run_blocks(scans._scan_chained, (tiles - done,), values, wp.array(states), False, values)
    assert_array_equal(values[done * CHAINED_TILE :].numpy(), 1000 + 254 + np.arange(4 * CHAINED_TILE))


def test_a_scan_of_strided_floats_with_an_infinity(device):
    data = integers(2 * 100, 9, np.float64).reshape(-1, 2)
    data[40, 1] = np.inf
    values = wp.array(data, dtype=wp.vec2d)
    wp.utils.array_scan(values, values, inclusive=False)
    assert_array_equal(values.numpy()[1:], data.cumsum(0)[:-1])


def test_a_scan_reads_and_writes_each_sector_once(double):
    values = wp.ones(2 * CHAINED_TILE, dtype=int)
    with double.counting() as counts:
        wp.utils.array_scan(values, values)
    assert counts.load_sectors == counts.store_sectors == values.size // 8
    assert counts.bank_conflicts == counts.shared_races == 0


def test_sums_and_inner_products(device):
    data = integers(2 * 3 * (TILE + 70), 9, np.float32).reshape(2, -1, 3)
    vectors, total = wp.array(data, dtype=wp.vec3), wp.zeros(1)
    assert_array_equal(wp.utils.array_sum(vectors, axis=1).numpy()[:, 0], data.sum(1))
    replayed(lambda: wp.utils.array_inner(vectors, vectors, total))
    assert total.list() == [(data * data).sum()]


def test_a_sum_takes_a_block_for_each_tile(double):
    values = wp.ones(3 * TILE)
    with double.counting() as counts:
        assert wp.utils.array_sum(values) == values.size
    assert (counts[0]["blocks"], counts[0]["load_sectors"]) == (3, values.size // 8)


def test_runs(device):
    lengths = np.concatenate([integers(300, 4, low=1), [TILE + 3, 1]])
    values, runs, found = (wp.array(np.repeat(np.arange(302, dtype=np.int32) % 7, lengths)) for _ in range(3))
    count = wp.zeros(1, dtype=int)
    replayed(lambda: wp.utils.runlength_encode(values, runs, found, count))
    assert count.list() == [302]
    assert_array_equal([runs.numpy()[:302], found.numpy()[:302]], [np.arange(302) % 7, lengths])


def on_both(make):
    with wp.ScopedDevice("cpu"):
        expected = make()
    return make(), expected


@pytest.mark.parametrize("dims", [(5, 3, 2), (4, 30, 30), (1, 1, 1)], ids=["dense", "sparse", "one cell"])
def test_a_grid_has_the_tables_of_the_cpu(device, dims):
    def tables():
        grid = wp.HashGrid(*dims)
        grid.build(wp.array(integers(3 * 90, 60, np.float32).reshape(-1, 3) % (2.5, 9, 7), dtype=wp.vec3), 1.0)
        return grid._starts.numpy()[grid._lines.numpy()], grid._order.numpy()[:90]

    for found, expected in zip(*on_both(tables), strict=True):
        assert_array_equal(found, expected)


def shape_of(tables):
    nodes = tables.nodes.numpy()
    count = nodes["end"][0] if nodes["link"][0] >= 0 else 1
    return [
        *(nodes[name][:count] for name in nodes.dtype.names),
        tables.first_items.numpy()[:count],
        tables.links.numpy(),
    ]


@pytest.mark.parametrize(("count", "leaf_size", "groups"), [(1, 1, 0), (700, 1, 0), (300, 4, 5)])
def test_a_tree_is_that_of_the_cpu(device, count, leaf_size, groups):
    def tree():
        corners = integers(3 * count, 12, np.float32).reshape(-1, 3) ** 3  # Crowded, and some are equal.
        lowers, uppers = (wp.array(corners + shift, dtype=wp.vec3) for shift in (0, 1))
        bvh = wp.Bvh(lowers, uppers, "lbvh", wp.array(integers(count, groups)) if groups else None, leaf_size)
        uppers.assign(corners[::-1] + 2000)
        replayed(bvh.refit)
        return shape_of(bvh.tables)

    for found, expected in zip(*on_both(tree), strict=True):
        assert_array_equal(found, expected)


def test_a_mesh_has_the_dipoles_of_the_cpu(device):
    def dipoles():
        points = wp.array(integers(3 * 600, 1000, np.float32).reshape(-1, 3) / 1000, dtype=wp.vec3)
        mesh = wp.Mesh(points, wp.array(np.arange(600, dtype=np.int32)), None, True, "lbvh", 1)
        return mesh._tree.tables.dipoles.numpy()

    found, expected = on_both(dipoles)
    for name in found.dtype.names:
        assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-4, err_msg=name)


@wp.kernel(module="unique", enable_backward=False)
def cast(mesh: wp.uint64, rays: wp.array[wp.vec3], depth: wp.array[float]):
    depth[wp.tid()] = wp.mesh_query_ray(mesh, wp.vec3(), rays[wp.tid()], 9.0).t


def test_a_walk_has_wide_loads_and_few_registers_and_leaves_its_stack_uncleared(tmp_path):
    assert "16-byte loads" in wp.explain(cast, arch=90)
    cubin = wp.compile_aot_module(cast.module, arch=90, module_dir=tmp_path)[0].read_bytes()
    assert [entry.registers <= 64 for entry in cubins.entries(cubin).values()] == [True]
    assert ".at[k] = " not in next(tmp_path.glob("*.cu")).read_text()


def test_only_a_graph_pins_the_record_of_a_grid(double):
    points, grid = wp.zeros(9, dtype=wp.vec3), wp.HashGrid(2, 2, 2)
    with double.recording() as plain:
        grid.build(points, 1.0)
    with double.recording() as captured:
        replayed(lambda: grid.build(points, 1.0))
    pins = [any(call["call"] == "cuMemHostAlloc" for call in calls) for calls in (plain, captured)]
    assert pins == [False, True]
