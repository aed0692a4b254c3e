"""Time a frame of each example on Treadle, and on Warp with only the import changed."""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
FRAMES = {"sph": 8, "cloth": 60, "raytrace": 8}


def time_frame(name, package):
    with tempfile.TemporaryDirectory() as folder:
        for file in (f"{name}.py", "common.py"):
            text = (EXAMPLES / file).read_text(encoding="utf-8")
            Path(folder, file).write_text(text.replace("import treadle as", f"import {package} as"), encoding="utf-8")
        output = subprocess.check_output([sys.executable, f"{name}.py", f"--frames={FRAMES[name]}"], cwd=folder)
    return float(re.search(rb"([\d.]+) ms a frame", output)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(FRAMES)}; all by default")
    names = parser.parse_args().names or FRAMES
    for unknown in set(names) - FRAMES.keys():
        parser.error(f"there is no example '{unknown}'")
    print(f"{'ms a frame':14}{'treadle':>10}{'warp':>10}")
    for name in names:
        ours, theirs = time_frame(name, "treadle"), time_frame(name, "warp")
        print(f"{name:14}{ours:10.2f}{theirs:10.2f}{theirs / ours:8.1f}x", flush=True)


if __name__ == "__main__":
    main()
