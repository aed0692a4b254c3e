"""Time everything but the kernels' own work, on Treadle and on Warp: starting, compiling and launching.

Each measurement has a process of its own. Compiling starts from an empty cache, and every result is checked.
"""

import argparse
import compileall
import importlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np  # Both packages need it, so it is left out of the times.

HEADER = "import {package} as wp\n"
ADD = """
@wp.kernel
def add{suffix}(a: float, x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = a * x[i] + y[i] + {offset}.0
"""


def start(package, folder):
    wp = importlib.import_module(package)
    wp.config.kernel_cache_dir = str(folder / "cache")
    wp.set_device("cpu")
    return wp


def import_source(package, folder, source):
    (folder / "program.py").write_text(HEADER.format(package=package) + source)
    sys.path.insert(0, str(folder))
    return importlib.import_module("program")


def first_result(package, folder):
    began = time.perf_counter()
    importlib.import_module(package)
    imported = time.perf_counter()
    wp = start(package, folder)
    add = import_source(package, folder, ADD.format(suffix="", offset=0)).add
    args = [2.0, wp.ones(8, dtype=float), wp.zeros(8, dtype=float)]
    wp.launch(add, 8, args)
    first = time.perf_counter()
    for _ in range(20_000):
        wp.launch(add, 8, args)
    each = (time.perf_counter() - first) / 20_000
    np.testing.assert_array_equal(args[2].numpy(), 40_002)
    return imported - began, first - began, each


def long_kernel(package, folder, lines):
    wp = start(package, folder)
    steps = ["v = wp.sin(v) * 0.5 + w * {c}", "w = wp.where(v > {c}, w * 0.5, v + {c})", "if w > {c}: v = v * 0.75"]
    body = [steps[line % 3].format(c=round(0.1 + 0.5 * line / lines, 5)) for line in range(lines)]
    source = ["@wp.kernel", "def long(x: wp.array[float]):", "    v = x[wp.tid()]", "    w = v"]
    source += [*(f"    {line}" for line in body), "    x[wp.tid()] = v + w\n"]
    began, x = time.perf_counter(), wp.ones(8, dtype=float)
    wp.launch(import_source(package, folder, "\n".join(source)).long, 8, [x])
    seconds = time.perf_counter() - began
    answer = {"wp": np, "v": np.float32(1), "w": np.float32(1)}
    exec("\n".join(body), answer)
    np.testing.assert_allclose(x.numpy(), answer["v"] + answer["w"], rtol=1e-3)
    return seconds


def many_kernels(package, folder, count):
    wp = start(package, folder)
    began, args = time.perf_counter(), [1.0, wp.zeros(8, dtype=float), wp.zeros(8, dtype=float)]
    program = import_source(package, folder, "".join(ADD.format(suffix=k, offset=k) for k in range(count)))
    for k in range(count):
        wp.launch(getattr(program, f"add{k}"), 8, args)
    seconds = time.perf_counter() - began
    np.testing.assert_array_equal(args[2].numpy(), sum(range(count)))
    return seconds


def much_data(package, folder, *sizes):
    """The sizes take turns, since the speed of a shared machine's memory drifts."""
    wp = start(package, folder)
    add = import_source(package, folder, ADD.format(suffix="", offset=0)).add
    args = {size: [1.0, wp.ones(size, dtype=float), wp.zeros(size, dtype=float)] for size in sizes}
    samples = {size: [] for size in sizes}
    for size in sizes * 30:
        began = time.perf_counter()
        wp.launch(add, size, args[size])
        samples[size].append(time.perf_counter() - began)
    for size in sizes:
        np.testing.assert_array_equal(args[size][2].numpy()[:: size // 1000], 30)
    return {f"{size:,} elements": float(np.median(times[10:])) for size, times in samples.items()}


def in_process(function, package, folder, *numbers):
    command = [sys.executable, __file__, "--child", function.__name__, package, folder, *map(str, numbers)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def measure_start(package):
    rounds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (in_process(first_result, package, folder) for _ in range(2))
        rounds.append([warm[0], cold[1], warm[1], warm[2]])
    names = "import", "first result, empty cache", "first result, full cache", "small launch"
    return dict(zip(names, np.min(rounds, 0), strict=True))


def measure_sizes(function, label, sizes):
    def measure(package):
        results = {}
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                results[label.format(size)] = in_process(function, package, folder, size)
        return results

    return measure


def measure_data(package):
    with tempfile.TemporaryDirectory() as folder:
        return in_process(much_data, package, folder, 20_000_000, 200_000_000)


PARTS = {
    "start": measure_start,
    "lines": measure_sizes(long_kernel, "a kernel of {:,} lines", (200, 2000)),
    "kernels": measure_sizes(many_kernels, "a module of {} kernels", (20, 200)),
    "data": measure_data,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--alone", action="store_true", help="leave Warp out")
    options = parser.parse_args()
    for unknown in set(options.parts) - PARTS.keys():
        parser.error(f"there is no part '{unknown}'")
    # pip does this for what it installs, but not for a checkout.
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    print(f"{'ms':28}{'treadle':>12}" + ("" if options.alone else f"{'warp':>12}"))
    for part in options.parts or PARTS:
        ours, theirs = PARTS[part]("treadle"), {} if options.alone else PARTS[part]("warp")
        for name, seconds in ours.items():
            beside = f"{1e3 * theirs[name]:12.4f}{theirs[name] / seconds:8.1f}x" if theirs else ""
            print(f"{name:28}{1e3 * seconds:12.4f}{beside}", flush=True)


if __name__ == "__main__" and sys.argv[1:2] == ["--child"]:
    name, package, folder, *numbers = sys.argv[2:]
    print(json.dumps(globals()[name](package, Path(folder), *map(int, numbers))))
elif __name__ == "__main__":
    main()
