"""Time Treadle on a GPU beside CuPy and PyTorch, where those are installed. Without a GPU it says so and ends.

All get the same data, and each result is checked against NumPy.
"""

import argparse
import importlib
import time

import numpy as np

import treadle as wp

ROW, TILE, HALF_TILE, BINS = 1024, 32, 128, 256


@wp.kernel(enable_backward=False)
def saxpy(x: wp.array2d[float], y: wp.array2d[float], out: wp.array2d[float]):
    i, j = wp.tid()
    out[i, j] = 2.0 * x[i, j] + y[i, j]


@wp.kernel(enable_backward=False)
def waves(x: wp.array2d[float], y: wp.array2d[float], out: wp.array2d[float]):
    i, j = wp.tid()
    out[i, j] = wp.sin(x[i, j]) * wp.exp(-y[i, j]) + wp.tanh(x[i, j] * y[i, j])


@wp.kernel(enable_backward=False)
def softmax(x: wp.array2d[float], y: wp.array2d[float], out: wp.array2d[float]):
    i = wp.tid()
    row = wp.tile_load(x[i], shape=ROW)
    raised = wp.tile_map(wp.exp, row - wp.tile_broadcast(wp.tile_max(row), shape=(ROW,)))
    wp.tile_store(out[i], raised * (1.0 / wp.tile_sum(raised)[0]))


@wp.kernel(enable_backward=False)
def product(x: wp.array2d[float], y: wp.array2d[float], out: wp.array2d[float]):
    i, j = wp.tid()
    total = wp.tile_zeros(shape=(TILE, TILE), dtype=float)
    for k in range(0, ROW, TILE):
        left = wp.tile_load(x, shape=(TILE, TILE), offset=(TILE * i, k))
        wp.tile_matmul(left, wp.tile_load(y, shape=(TILE, TILE), offset=(k, TILE * j)), total)
    wp.tile_store(out, total, offset=(TILE * i, TILE * j))


@wp.kernel(enable_backward=False)
def half_product(x: wp.array2d[wp.float16], y: wp.array2d[wp.float16], out: wp.array2d[wp.float16]):
    i, j = wp.tid()
    total = wp.tile_zeros((HALF_TILE, HALF_TILE), dtype=float)
    for k in range(0, ROW, TILE):
        left = wp.tile_load(x, (HALF_TILE, TILE), offset=(HALF_TILE * i, k))
        wp.tile_matmul(left, wp.tile_load(y, (TILE, HALF_TILE), offset=(k, HALF_TILE * j)), total)
    wp.tile_store(out, wp.tile_astype(total, wp.float16), offset=(HALF_TILE * i, HALF_TILE * j))


@wp.kernel(enable_backward=False)
def loss(x: wp.array2d[float], y: wp.array2d[float], out: wp.array[float]):
    i, j = wp.tid()
    wp.atomic_add(out, 0, (x[i, j] - y[i, j]) * (x[i, j] - y[i, j]))


@wp.kernel(enable_backward=False)
def histogram(keys: wp.array[int], out: wp.array[int]):
    wp.atomic_add(out, keys[wp.tid()] & (BINS - 1), 1)


def array_softmax(xp, x, y):
    if hasattr(xp, "softmax"):
        return xp.softmax(x, 1)
    raised = xp.exp(x - x.max(axis=1, keepdims=True))
    return raised / raised.sum(axis=1, keepdims=True)


# For each: Treadle's launch, and the same work in an array library.
WORKLOADS = {
    "saxpy": (lambda args: wp.launch(saxpy, args[0].shape, args), lambda xp, x, y: 2.0 * x + y),
    "waves": (
        lambda args: wp.launch(waves, args[0].shape, args),
        lambda xp, x, y: xp.sin(x) * xp.exp(-y) + xp.tanh(x * y),
    ),
    "softmax": (lambda args: wp.launch_tiled(softmax, args[0].shape[0], args, block_dim=256), array_softmax),
    "product": (
        lambda args: wp.launch_tiled(product, (args[0].shape[0] // TILE, ROW // TILE), args, block_dim=128),
        lambda xp, x, y: x @ y[:ROW],
    ),
    "product16": (
        lambda args: wp.launch_tiled(half_product, [n // HALF_TILE for n in args[0].shape], args, block_dim=256),
        lambda xp, x, y: x @ y[:ROW],
    ),
}


def milliseconds(run, repeats):
    """All the libraries share the device's context, so one wait covers the work of each."""
    run()
    wp.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wp.synchronize()
    return 1000 * (time.perf_counter() - start) / repeats


def peers():
    for name in ("cupy", "torch"):
        try:
            library = importlib.import_module(name)
        except ImportError:
            continue
        if library.cuda.is_available():
            yield name, library


def measure(name, rows, repeats):
    launch, formula = WORKLOADS[name]
    x, y = np.random.default_rng(0).random((2, rows, ROW), np.float32)
    dtype, rtol = (wp.float16, 5e-3) if name.endswith("16") else (wp.float32, 1e-3)
    expected, arrays = formula(np, x, y), [wp.array(each, dtype=dtype) for each in (x, y, 0 * x)]
    times = {"treadle": milliseconds(lambda: launch(arrays), repeats)}
    np.testing.assert_allclose(arrays[2].numpy(), expected, rtol=rtol, atol=1e-6)
    for peer, xp in peers():
        operands = [xp.from_dlpack(array) for array in arrays[:2]]
        times[peer] = milliseconds(lambda xp=xp, operands=operands: formula(xp, *operands), repeats)
        np.testing.assert_allclose(wp.from_dlpack(formula(xp, *operands)).numpy(), expected, rtol=rtol, atol=1e-6)
    return times


def measure_reductions(rows, repeats):
    """Treadle alone, after a copy of as many integers to compare with. Yields each name and time."""
    random = np.random.default_rng(0)
    (x, y), numbers = random.random((2, rows, ROW), np.float32), random.integers(0, 1 << 30, rows * ROW, np.int32)
    source, out, floats, count = (
        wp.array(numbers),
        wp.zeros(numbers.size, dtype=int),
        [wp.array(x), wp.array(y)],
        x.size,
    )
    total, bins, keys, values = wp.zeros(1), *(wp.zeros(n, dtype=int) for n in (BINS, 2 * count, 2 * count))
    work = {
        "copy": (lambda: wp.copy(out, source), out, numbers),
        "loss": (
            lambda: (total.zero_(), wp.launch(loss, x.shape, [*floats, total])),
            total,
            np.square(x - y).sum(dtype=float),
        ),
        "histogram": (
            lambda: (bins.zero_(), wp.launch(histogram, count, [source, bins])),
            bins,
            np.bincount(numbers % BINS),
        ),
        "scan": (lambda: wp.utils.array_scan(source, out), out, numbers.cumsum(dtype=np.int32)),
        "sort": (
            lambda: (wp.copy(keys, source), wp.utils.radix_sort_pairs(keys, values, count)),
            keys[:count],
            np.sort(numbers),
        ),
    }
    for name, (run, result, expected) in work.items():
        elapsed = milliseconds(run, repeats)
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-3 * (result is total))
        yield name, elapsed


def measure_host(repeats):
    """Work so small that Python and the driver set the pace. Yields each name and time."""
    arrays = [wp.ones((1, ROW)) for _ in range(3)]
    work = {
        "launch": lambda: wp.launch(saxpy, (1, ROW), arrays),
        "zeros": lambda: wp.zeros(ROW),
        "numpy": arrays[0].numpy,
    }
    for name, run in work.items():
        yield name, milliseconds(run, 10 * repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16384, help=f"a multiple of {HALF_TILE}, and at least {ROW}")
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    if options.rows < ROW or options.rows % HALF_TILE or options.repeats < 1:
        parser.error(f"--rows is a multiple of {HALF_TILE} from {ROW}, and --repeats is at least 1")
    if not wp.is_cuda_available():
        print("There is no GPU, so nothing was measured.")
        return
    wp.set_device("cuda:0")
    print(f"{wp.get_device().name}, {options.rows} x {ROW} floats, milliseconds")
    for name in WORKLOADS:
        times = measure(name, options.rows, options.repeats)
        print(f"{name:10}", *(f"{who} {time:9.3f}" for who, time in times.items()), sep="   ")
    for name, elapsed in (*measure_reductions(options.rows, options.repeats), *measure_host(options.repeats)):
        print(f"{name:10}   treadle {elapsed:9.3f}")


if __name__ == "__main__":
    main()
