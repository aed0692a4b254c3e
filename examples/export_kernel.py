"""Export a kernel as C, and build a program with no Python in it: `python export_kernel.py [FOLDER]`.

By hand, the same is:

    treadle export export_kernel.py --target cpu -o build
    cc -Ibuild export_main.c build/kernels.c -pthread -ldl -lm -o build/main
"""

import subprocess
import sys
from pathlib import Path

import treadle as wp


@wp.kernel
def fall(positions: wp.array[wp.vec3], velocities: wp.array[wp.vec3], dt: float) -> None:
    i = wp.tid()
    velocities[i] += wp.vec3(0.0, -9.81, 0.0) * dt
    positions[i] += velocities[i] * dt


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build").absolute()
    exported = wp.export(fall, folder, target="cpu")
    sources = [Path(__file__).with_name("export_main.c"), *exported.sources]
    subprocess.run(["cc", f"-I{folder}", *sources, "-pthread", "-ldl", "-lm", "-o", folder / "main"], check=True)
    subprocess.run([folder / "main"], check=True)


if __name__ == "__main__":
    main()
