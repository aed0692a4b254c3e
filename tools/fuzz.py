"""Check many generated kernels: python tools/fuzz.py FIRST_SEED COUNT. Prints each failure, and then the tally.

A seed decides which check it gets, so a range of seeds is a fixed mix. The tests run the first few of each kind.
"""

import argparse
import contextlib
import io
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from generated.comparison import check_against_interpreter, check_widths_agree
from gradients.test_generated import check_program

import treadle as wp

# With how many of every 200 seeds each gets. The last two take far longer than the others.
CHECKS: dict[str, tuple[int, Callable[[int], object]]] = {
    "brief": (
        150,
        lambda seed: check_against_interpreter(seed, widths=(seed % 3 > 0,), faults=seed % 5 == 0, brief=True),
    ),
    "vector": (26, lambda seed: check_against_interpreter(seed, widths=(True,))),
    "scalar": (10, lambda seed: check_against_interpreter(seed, widths=(False,))),
    "faults": (10, lambda seed: check_against_interpreter(seed, widths=(seed % 3 > 0,), faults=True)),
    "widths": (3, check_widths_agree),
    "gradients": (1, check_program),
}
OPTIMISED_EVERY = 7  # LLVM's optimiser takes most of the time, and Treadle's own passes are the same without it


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    options = parser.parse_args()
    wp.config.cache_kernels = False
    wp.set_device("cpu")
    mix = [name for name, (share, _) in CHECKS.items() for _ in range(share)]
    tally: Counter[str] = Counter()
    for seed in range(options.first_seed, options.first_seed + options.count):
        name = mix[seed % len(mix)]
        tally[name] += 1
        wp.config.optimization_level = None if seed % OPTIMISED_EVERY == 0 else 0
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                CHECKS[name][1](seed)
        except Exception:
            tally["failed"] += 1
            print(f"FAILED {name} {seed}\n{traceback.format_exc(limit=-3)}", flush=True)
    print("TALLY", dict(tally))
    return int("failed" in tally)


if __name__ == "__main__":
    sys.exit(main())
