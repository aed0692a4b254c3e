"""What the debugging tools cost: the race detector beside Warp's CPU, and checkpoints beside a plain tape.

    python benchmarks/debugging.py [races] [checkpoints]

Times are CPU time, the least of three runs. The kernels for the race detector do nothing but accesses that it must
watch, on arrays that fit in the caches, which is its worst case.
"""

import importlib
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def least_time(run: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def race_times(wp: Any) -> dict[str, float]:
    @wp.kernel(enable_backward=False)
    def scatter(order: wp.array[int], x: wp.array[float], v: wp.array[wp.vec3]):
        x[order[wp.tid()]] = 1.0

    @wp.kernel(enable_backward=False)
    def update(order: wp.array[int], x: wp.array[float], v: wp.array[wp.vec3]):
        i = order[wp.tid()]
        x[i] = 0.5 * x[i] + 1.0

    @wp.kernel(enable_backward=False)
    def vectors(order: wp.array[int], x: wp.array[float], v: wp.array[wp.vec3]):
        i = order[wp.tid()]
        v[i] = 0.5 * v[i] + wp.vec3(x[i])

    @wp.kernel(enable_backward=False)
    def repeated(order: wp.array[int], x: wp.array[float], v: wp.array[wp.vec3]):
        i = order[wp.tid()]
        for k in range(order[32]):
            x[i] = float(k) - x[i]

    size, times = 1 << 18, {}
    arrays = [wp.array(np.arange(size), dtype=int), wp.zeros(size, dtype=float), wp.zeros(size, dtype=wp.vec3)]
    for kernel in (scatter, update, vectors, repeated):
        times[kernel.key.rpartition("_")[2]] = least_time(lambda kernel=kernel: wp.launch(kernel, size, arrays))
    return times


def races() -> None:
    treadle, warp = map(importlib.import_module, ("treadle", "warp"))
    treadle.config.check_races = True
    with treadle.ScopedDevice("cpu"), warp.ScopedDevice("cpu"):
        for (name, own), theirs in zip(race_times(treadle).items(), race_times(warp).values(), strict=True):
            print(f"{name:10} checked {1e3 * own:7.2f} ms, Warp {1e3 * theirs:6.2f} ms: {own / theirs:.1f} times")
    treadle.config.check_races = False


def checkpoints() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example = importlib.import_module("fit_string")

    def gradient(fit: Any, with_checkpoints: bool) -> None:
        tape, loss = fit.record(with_checkpoints)
        tape.backward(loss)

    def peak(fit: Any, with_checkpoints: bool) -> float:
        tracemalloc.start()
        gradient(fit, with_checkpoints)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size / 2**20

    for steps, masses in ((10_000, 256), (2_500, 4096), (10_000, 4096)):
        fit = example.Fit(steps, masses)
        own, plain = (least_time(lambda fit=fit, on=on: gradient(fit, on)) for on in (True, False))
        print(
            f"{steps} steps of {masses} masses: {own:.2f} s and {peak(fit, True):.1f} MiB with checkpoints, "
            f"{plain:.2f} s and {peak(fit, False):.1f} MiB without: {own / plain:.2f} times"
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("races", "checkpoints"):
        {"races": races, "checkpoints": checkpoints}[part]()
