"""Check generated kernels and programs: python tools/fuzz.py FIRST_SEED COUNT. Prints each failure, and then the tally.

A seed decides which check it gets, so a range of seeds is a fixed mix. The tests run the first few of each kind.
The checks run in a second process, so that one which crashes or hangs is reported and the run goes on.
One that fails is shrunk before it is shown, unless it crashed or hung.
"""

import argparse
import contextlib
import faulthandler
import functools
import io
import multiprocessing
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import treadle as wp
from treadle._core.passes import pipeline

from _core.cuda.test_generated_code import check_block_program
from _core.library.tiles import test_block_passes
from _core.passes.autodiff.test_generated import check_brief_program, check_program
from double import Double, can_build_double
from generated.comparison import (
    check_accesses,
    check_against_interpreter,
    check_dependences,
    check_loops,
    check_widths_agree,
    every_width,
    shaped_for,
)
from generated.derivatives import check_derivatives, check_tape_derivatives
from generated.products import check_product
from generated.shrinking import shrink
from generated.tile_kernels import check_tile_kernel
from generated.whole.check import check_whole_program

OPTIMISED_EVERY = 7  # LLVM's optimiser takes most of the time, and Treadle's own passes are the same without it
LONGEST_CHECK = 300  # seconds
LONGEST_OUTPUT = 20_000  # characters


def width(seed: int) -> int | None:
    return random.Random(f"width {seed}").choice([None, *every_width()])


def vector_bits(seed: int) -> int:
    return random.Random(f"bits {seed}").choice([128, 256, 256, 512, 512])


def check_brief(seed: int) -> None:
    check_against_interpreter(seed, widths=(seed % 11 > 0,), faults=seed % 5 == 0, brief=True, forced=width(seed))


def check_blocks(seed: int) -> None:
    test_block_passes.test_split_kernel_agrees_with_whole_blocks(seed)
    test_block_passes.test_dissolved_kernel_agrees_with_blocks_of_one_lane(seed)
    test_block_passes.check_machine_code(seed)


@functools.cache
def driver_double() -> tuple[Double, object]:
    folder = tempfile.TemporaryDirectory(prefix="treadle-fuzz-")
    return Double(folder.name), folder


def check_cuda(seed: int) -> None:
    """On a GPU if there is one. The driver double is none: it runs the generated C++ on the CPU."""
    with contextlib.nullcontext() if wp.is_cuda_available() else driver_double()[0].in_place():
        device, kind = wp.get_device("cuda:0"), random.Random(f"cuda {seed}").randrange(5)
        if kind == 0:
            check_block_program(device, seed)
        elif kind == 1:
            check_against_interpreter(seed, widths=(True,), device=device)
        elif kind == 4:
            wp.config.enable_mathdx_gemm = False  # The double cannot run its code.
            check_tile_kernel(device, seed)
        else:
            check_accesses(seed, device=device)


# With how many of every 1000 seeds each gets. The rare ones take far longer than the others.
CHECKS: dict[str, tuple[int, Callable[[int], object]]] = {
    "brief": (250, check_brief),
    "dependences": (50, check_dependences),
    "vector": (50, lambda seed: check_against_interpreter(seed, widths=(True,), forced=width(seed))),
    "scalar": (15, lambda seed: check_against_interpreter(seed, widths=(False,))),
    "faults": (20, lambda seed: check_against_interpreter(seed, widths=(seed % 3 > 0,), faults=True)),
    "widths": (10, check_widths_agree),
    "accesses": (220, lambda seed: check_accesses(seed, widths=(width(seed),))),
    "sums": (40, lambda seed: check_accesses(seed, widths=(width(seed),), faults=seed % 7 == 1, sums=True)),
    "bad-accesses": (50, lambda seed: check_accesses(seed, widths=(width(seed),), faults=True)),
    "large": (6, lambda seed: check_accesses(seed, widths=every_width(), large=True)),
    "loops": (50, check_loops),
    "products": (15, check_product),
    "blocks": (10, check_blocks),
    "brief-gradients": (50, check_brief_program),
    "gradients": (2, check_program),
    "derivatives": (50, check_derivatives),
    "tape-derivatives": (10, check_tape_derivatives),
    "cuda": (2, check_cuda),
    "programs": (100, check_whole_program),
}


def mix_of(names: Sequence[str]) -> list[str]:
    """Shuffled, so that a short run meets the common kinds."""
    mix = [name for name in names for _ in range(CHECKS[name][0])]
    random.Random(0).shuffle(mix)
    return mix


def run_check(name: str, seed: int) -> None:
    faulthandler.dump_traceback_later(LONGEST_CHECK, exit=True)
    is_compiled_once = name == "programs"  # They share their kernels.
    wp.config.optimization_level = None if seed % OPTIMISED_EVERY == 0 and not is_compiled_once else 0
    shape = contextlib.nullcontext() if is_compiled_once else shaped_for(vector_bits(seed))
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output, shape:
            CHECKS[name][1](seed)
    except Exception as error:
        error.add_note(output.getvalue()[-LONGEST_OUTPUT:])  # The checks print their source.
        raise


def run_checks(mix: Sequence[str], seed: Any, stop: int, failures: Any, seconds: Any) -> None:
    """`seed`, `failures` and `seconds` are shared with the process that started this one."""
    faulthandler.enable()
    pipeline.verifies = True
    wp.config.cache_kernels = False
    wp.set_device("cpu")
    while seed.value < stop:
        name, start = mix[seed.value % len(mix)], time.perf_counter()
        if error := shrink(functools.partial(run_check, name, seed.value)):
            failures.value += 1
            print(f"FAILED {name} {seed.value}\n", *traceback.format_exception(error, limit=-3), sep="", flush=True)
        seconds[list(CHECKS).index(name)] += time.perf_counter() - start
        seed.value += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--only", nargs="+", choices=CHECKS, help="give every seed to these kinds")
    options = parser.parse_args()
    mix, stop = mix_of(options.only or list(CHECKS)), options.first_seed + options.count
    if "cuda" in mix and not (wp.is_cuda_available() or (wp.get_cuda_supported_archs() and can_build_double())):
        print("There is no GPU, and the driver double cannot be built: the seeds for CUDA get brief kernels.")
        mix = ["brief" if name == "cuda" else name for name in mix]
    processes = multiprocessing.get_context("spawn")
    seed, failures = processes.RawValue("q", options.first_seed), processes.RawValue("q", 0)
    seconds = processes.RawArray("d", len(CHECKS))
    while seed.value < stop:
        worker = processes.Process(target=run_checks, args=(mix, seed, stop, failures, seconds), daemon=True)
        worker.start()
        worker.join()
        if worker.exitcode:
            print(f"FAILED {mix[seed.value % len(mix)]} {seed.value}: exit code {worker.exitcode}", flush=True)
            failures.value += 1
            seed.value += 1
    tally = Counter(mix[each % len(mix)] for each in range(options.first_seed, stop))
    each = {name: round(1000 * spent / tally[name]) for name, spent in zip(CHECKS, seconds, strict=True) if tally[name]}
    print("MILLISECONDS EACH", each)
    print("TALLY", dict(tally + Counter(failed=failures.value)))
    return int(failures.value > 0)


if __name__ == "__main__":
    sys.exit(main())
