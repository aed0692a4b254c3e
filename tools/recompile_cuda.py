"""Compiles the CUDA sources that a test run has kept, with the NVRTC that is installed now. `make test-cuda12` runs it.

All of them would take too long. So it first takes sources until every function, type, instruction and flag that any of
them names has been seen, and then others in the order of their hashes, up to a total size.
"""

import argparse
import concurrent.futures
import json
import os
import re
import sys
from pathlib import Path

from treadle._core.cuda import nvrtc
from treadle._core.errors import WarpCodegenError

_COMMENT = re.compile(r"//.*")
_OWN_NAME = re.compile(r"\w+_\d+(?=\()|\w+_cuda_kernel_\w+|\bwp_\w+")
_FEATURE = re.compile(r"\b[A-Za-z_][\w.]*(?=[(<])|\b(?:b?float|u?int)\d+\b|asm[^;]*")


def can_compile(job):
    """Whether Treadle would ask this NVRTC for it, and the folders that it names are still there."""
    flags = {name: value for name, _, value in (flag.partition("=") for flag in job["flags"])}
    return (
        int(re.sub(r"\D", "", flags["--gpu-architecture"])) in nvrtc.supported_archs()
        and (nvrtc.version() >= (12, 9) or "--Ofast-compile" not in flags)
        and (nvrtc.version() >= (13, 0) or "__block_size__" not in job["source"])
        and flags.keys().isdisjoint(("--include-path", "--fdevice-time-trace"))
    )


def features(job):
    code = _OWN_NAME.sub("", _COMMENT.sub("", job["source"]))
    return {*(re.sub(r"^[a-z]+\d+\.", "", each) for each in _FEATURE.findall(code)), *job["flags"]}


def choose(jobs, most_bytes):
    """Greedy set cover, by new features for each byte. Also gives the features that are left over."""
    new, chosen = {k: features(job) for k, job in enumerate(jobs)}, []
    while new := {k: found for k, found in new.items() if len(jobs[k]["source"]) <= most_bytes}:
        best = max(new, key=lambda k: len(new[k]) / len(jobs[k]["source"]))
        seen = new.pop(best)
        chosen.append(jobs[best])
        most_bytes -= len(jobs[best]["source"])
        new = {k: found - seen for k, found in new.items()} if seen else new
    return chosen, set().union(*map(features, jobs)).difference(*map(features, chosen))


def problem_with(job):
    try:
        nvrtc.compile_source(**job)
    except WarpCodegenError as error:
        return str(error)
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what KEEP_CUDA_SOURCES named in the test run")
    parser.add_argument("--megabytes", type=float, default=6.0, help="of source to compile")
    arguments = parser.parse_args()
    kept = [json.loads(path.read_text()) for path in sorted(arguments.folder.glob("*.json"))]
    if not kept:
        sys.exit(f"{arguments.folder} has no sources; run make test first")
    chosen, left = choose(list(filter(can_compile, kept)), arguments.megabytes * 1e6)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        problems = list(filter(None, pool.map(problem_with, chosen)))
    print(*problems, sep="\n")
    print(
        "NVRTC {}.{}".format(*nvrtc.version()),
        f"compiled {len(chosen) - len(problems)} of {len(kept)} sources and refused {len(problems)}.",
        f"{len(left)} names and flags occur only in the others.",
    )
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
