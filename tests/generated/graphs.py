"""Random programs of launches, copies, fills, branches and loops on overlapping views, replayed and run in order.

The arithmetic is on integers and no launch races with itself, so every schedule must give the same bits.
"""

import contextlib
import functools
import random
from unittest import mock

import numpy as np

import treadle as wp
from treadle._core.cpu.pool import replay
from treadle._core.cpu.replay import player

COLUMNS = 8


@wp.kernel
def mix(out: wp.array2d[int], a: wp.array2d[int], k: int):
    i, j = wp.tid()
    out[i, j] = 3 * out[i, j] + a[i][(j + k) % COLUMNS]


@wp.kernel
def gather(out: wp.array2d[int], a: wp.array2d[int], k: int):
    i, j = wp.tid()
    out[i, j] = out[i, j] - a[(7 * i + k) % a.shape[0], j]


@wp.kernel
def add_in_row(out: wp.array2d[int], a: wp.array2d[int], k: int):
    i, j = wp.tid()
    wp.atomic_add(out, i, a[i, j] & (COLUMNS - 1), a[i, j] + k)


@wp.kernel
def scatter(out: wp.array2d[int], a: wp.array2d[int], k: int):
    i, j = wp.tid()
    wp.atomic_add(out, (a[i, j] & 0xFFFF) % out.shape[0], j, a[i, j] + k)


@wp.kernel
def tiled(out: wp.array2d[int], a: wp.array2d[int], k: int):
    i = wp.tid()
    wp.tile_store(out[i], wp.tile_load(a[i], COLUMNS) * k + wp.tile_load(out[i], COLUMNS))


@wp.kernel
def through_indices(out: wp.array2d[int], a: wp.indexedarray2d[int], k: int):
    i, j = wp.tid()
    out[i, j] = out[i, j] + k * a[i, j]


@wp.kernel
def count_down(left: wp.array[int]):
    left[0] -= 1


def _view(r, buffers, rows):
    """Mostly rows in the same place, which can be fused, and otherwise ones that only nearly match."""
    memory, size = r.choice(buffers), rows * COLUMNS
    start = r.choice([0] * 6 + [1, COLUMNS, size, size // 2])
    kind = r.randrange(12)
    if kind == 0:
        return memory[start : start + size].reshape((COLUMNS, rows)).transpose()
    if kind in (1, 2):
        wide = memory[start : start + 2 * size].reshape((rows, 2 * COLUMNS))
        return wide[:, r.choice([slice(COLUMNS), slice(COLUMNS, None), slice(None, None, 2), slice(1, None, 2)])]
    plain = memory[start : start + size].reshape((rows, COLUMNS))
    return plain[::-1] if kind == 3 else plain


def _operations(r, buffers, heights, count, depth=0):
    operations = []
    while len(operations) < count:
        rows, k, kind = r.choice(heights), r.randrange(1, 9), r.randrange(12)
        out, a = _view(r, buffers, rows), _view(r, buffers, rows)
        if kind == 0:
            operations.append(functools.partial(wp.copy, out, a))
        elif kind == 1:
            operations.append(functools.partial(out.fill_, r.choice([0, k])))
        elif kind == 2 and depth < 2:
            left, body = wp.zeros(1, dtype=int), _operations(r, buffers, heights, r.randrange(4), depth + 1)
            body.append(functools.partial(wp.launch, count_down, 1, [left]))
            repeat = r.choice([wp.capture_while, wp.capture_if])
            operations += functools.partial(left.fill_, k % 3), functools.partial(repeat, left, _all_of(body))
        elif np.shares_memory(out.numpy(), a.numpy()):
            continue
        elif kind == 3:
            operations.append(functools.partial(wp.launch_tiled, tiled, rows, [out, a, k], block_dim=COLUMNS))
        elif kind == 4 and r.random() < 0.3:
            shuffled = a[wp.array(r.sample(range(rows), rows), dtype=int)]
            operations.append(functools.partial(wp.launch, through_indices, out.shape, [out, shuffled, k]))
        else:
            kernel = r.choice([mix, mix, mix, gather, add_in_row, scatter])
            operations.append(functools.partial(wp.launch, kernel, out.shape, [out, a, k]))
    return operations


def _all_of(operations):
    return lambda: [operation() for operation in operations]


@contextlib.contextmanager
def timings(choose):
    """Probes find that each run of a step takes `choose()` nanoseconds, and the third replay is by a schedule."""
    measure = replay.Replay.run_timed
    with (
        mock.patch.object(replay.Replay, "run_timed", lambda self: [[choose() * n, n] for _, n in measure(self)]),
        mock.patch.object(player, "_ANALYSIS_PER_STEP", 0),
        mock.patch.object(player.Player, "_review", lambda self: None),
    ):
        yield


def check(seed, replays=5):
    r = random.Random(seed)
    heights = r.choice([[32], [37], [32, 32, 48], [3, 37], [400]])
    start = np.random.default_rng(seed).integers(-999, 999, (r.randrange(2, 8), 3 * max(heights) * COLUMNS), np.int32)
    costs = r.choice([[100, 1000], [100, 1000, 5000, 40_000], [30_000], [3000, 2_000_000]])
    with wp.ScopedDevice("cpu"), timings(lambda: r.choice(costs)):
        memory = wp.array(start)
        program = _all_of(_operations(r, list(memory), heights, r.randrange(2, 30)))
        program()
        expected = memory.numpy().copy()
        with wp.ScopedCapture() as capture:
            program()
        for number in range(replays):
            memory.assign(start)
            wp.capture_launch(capture.graph)
            assert (memory.numpy() == expected).all(), f"seed {seed}, replay {number}"
