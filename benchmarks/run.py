"""Check and time kernels on Treadle, Warp, parallel Numba, OpenBLAS, PyTorch and SciPy, in one run.

Each contender has a process of its own, with default settings. Results are checked before and after timing. The
first half of a workload's samples is dropped, since a virtual machine may grant its other cores only under sustained
load. A time is the best of the rounds' medians. The contender "export" runs the group "core" through `wp.export`.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

CONTENDERS = ("treadle", "warp", "numba", "openblas", "torch", "scipy")
GROUPS = ("core", "regular", "irregular", "geometry", "shapes", "matrices", "learning")
MARK = "RESULT "


def load_workloads():
    for group in GROUPS:
        importlib.import_module(group)
    return importlib.import_module("harness").WORKLOADS


def time_case(case, seconds):
    case.check()
    samples, deadline = [], time.perf_counter() + seconds
    while len(samples) < 4 or time.perf_counter() < deadline:
        start = time.perf_counter()
        case.run()
        samples.append(time.perf_counter() - start)
    case.check()
    return statistics.median(samples[len(samples) // 2 :])


def measure(options):
    """In a contender's process: print the seconds that each workload takes, or what is wrong with it."""
    from harness import CONTENDER, NotEntered, wp

    wp.config.kernel_cache_dir = os.path.join(options.cache, CONTENDER)
    wp.set_device("cpu")
    if options.threads and CONTENDER in ("treadle", "export"):
        wp.config.cpu_threads = options.threads
    workloads = load_workloads()
    for name in options.names:
        try:
            result = time_case(workloads[name](), options.seconds)
        except NotEntered:
            result = None
        except Exception as error:
            traceback.print_exc()
            result = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        print(MARK + json.dumps([name, result]), flush=True)


def one_round(contender, names, options):
    environment = os.environ | {"CONTENDER": contender}
    for pin in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They would keep OpenBLAS from its best code.
        environment.pop(pin, None)
    # Idle BLAS threads spin, and would take cores from the other contenders.
    environment["OPENBLAS_NUM_THREADS"] = str(options.threads or os.cpu_count()) if contender == "openblas" else "1"
    if options.threads:
        environment["NUMBA_NUM_THREADS"] = environment["OMP_NUM_THREADS"] = str(options.threads)
    command = [sys.executable, __file__, "--child", "--cache", options.cache, "--seconds", str(options.seconds)]
    command += ["--threads", str(options.threads), *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if options.verbose:
        sys.stderr.write(done.stderr)
    lines = (line.removeprefix(MARK) for line in done.stdout.splitlines() if line.startswith(MARK))
    last_words = done.stderr.strip().rpartition("\n")[2]
    return dict.fromkeys(names, f"exit status {done.returncode}: {last_words}") | dict(map(json.loads, lines))


def best(results):
    """A failure in any round is the result."""
    others = [result for result in results if not isinstance(result, float)]
    return others[0] if others else min(results)


def report(times, names):
    """Print milliseconds, and how many times faster Treadle is. Returns whether every result was right."""
    ratios = {contender: [] for contender in times}
    print(f"{'ms':18}" + "".join(f"{contender:>10}{'':9}" for contender in times).rstrip())
    for name in names:
        ours, cells = times.get("treadle", {}).get(name), []
        for contender, results in times.items():
            result, ratio = results[name], ""
            if contender != "treadle" and isinstance(result, float) and isinstance(ours, float):
                ratios[contender].append(result / ours)
                ratio = f"{result / ours:.2f}x"
            shown = f"{1e3 * result:.2f}" if isinstance(result, float) else "FAILED" if result else ""
            cells.append(f"{shown:>10}{ratio:>9}")
        print(f"{name:18}{''.join(cells)}".rstrip())
    for contender, each in ratios.items():
        if each:
            mean = statistics.geometric_mean(each)
            print(f"Against {contender} on {len(each)}: geometric mean {mean:.1f}x, worst {min(each):.2f}x")
    failures = [f"{n} on {c}: {r}" for c, results in times.items() for n, r in results.items() if isinstance(r, str)]
    for failure in failures:
        print(failure)
    return not failures


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"workloads, or groups of them ({', '.join(GROUPS)}); all by default")
    usual = [name for name in CONTENDERS if name != "torch" or importlib.util.find_spec(name)]  # Some machines lack it.
    parser.add_argument("--on", default=",".join(usual), metavar="A,B", help="default: %(default)s")
    parser.add_argument("--threads", type=int, default=0, help="for each contender; all cores by default")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each workload in each round")
    parser.add_argument("--cache", metavar="FOLDER", help="keeps compiled kernels for the next run")
    parser.add_argument("--json", metavar="FILE", help="also write the times there, in seconds")
    parser.add_argument("-v", "--verbose", action="store_true", help="show tracebacks")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.child:
        workloads = load_workloads()
        for unknown in set(options.names) - {*workloads, *GROUPS}:
            parser.error(f"there is no workload '{unknown}'; choose from {', '.join(workloads)}")
        for unknown in set(options.on.split(",")) - {*CONTENDERS, "export"}:
            parser.error(f"there is no contender '{unknown}'")
        chosen = {*(options.names or GROUPS)}
        options.names = [name for name, make in workloads.items() if {name, make.__module__} & chosen]
    return options


def main():
    options = parse_options()
    if options.child:
        return measure(options)
    contenders, names = options.on.split(","), options.names
    with tempfile.TemporaryDirectory() as folder:
        options.cache = options.cache or folder
        rounds = [{c: one_round(c, names, options) for c in contenders} for _ in range(options.rounds)]
    times = {c: {name: best([r[c][name] for r in rounds]) for name in names} for c in contenders}
    if options.json:
        Path(options.json).write_text(json.dumps(times, indent=1))
    return 0 if report(times, names) else 1


if __name__ == "__main__":
    sys.exit(main())
