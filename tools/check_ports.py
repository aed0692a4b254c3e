"""Runs the tests on other Pythons, beside other releases of the dependencies, and on an emulated AArch64.

Each port has a conda environment, made by micromamba, mamba or conda from conda-forge, into which Treadle's wheel is
installed as users would install it. No port has the extras, so the tests that need one skip themselves. AArch64 needs
what Debian calls qemu-user and g++-aarch64-linux-gnu.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

from check_package import PIP, ROOT, build_wheel


class Port(NamedTuple):
    conda: str  # the packages from conda-forge
    pypi: str = ""  # those from PyPI, besides what Treadle and the tests need
    installer: str = "pip"
    is_emulated: bool = False


def oldest_dependencies():
    """Each dependency at the lower bound that pyproject.toml gives it."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return " ".join(each.partition(",")[0].replace(">=", "==") for each in project["dependencies"])


# A release of Numba allows only one of llvmlite: 0.66 has 0.48, and 0.67 has 0.49.
PORTS = {
    "3.11-oldest": Port("python=3.11", f"{oldest_dependencies()} numba==0.66.*"),
    "3.12-uv": Port("python=3.12 uv", "numba==0.67.*", installer="uv"),
    "3.13-conda": Port("python=3.13 python-gil llvmlite numpy platformdirs"),
    "3.14": Port("python=3.14 python-gil"),
    "3.14-free-threaded": Port("python=3.14 python-freethreading"),
    "aarch64": Port(f"python={sys.version_info.major}.{sys.version_info.minor}", is_emulated=True),
}

FOR_TESTS = ("pytest", "pytest-xdist", "mpmath", "pillow")

VERSIONS = """
import platform, sys, llvmlite.binding, numpy
gil = "" if getattr(sys, "_is_gil_enabled", lambda: True)() else " without the GIL"
print(f"Python {platform.python_version()}{gil} on {platform.machine()}, NumPy {numpy.__version__},", end=" ")
print(f"llvmlite {llvmlite.__version__}")
"""


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or sys.exit(f"This needs {' or '.join(names)}.")


def create(port, prefix):
    """Made again whenever its row of the table has changed."""
    stamp = prefix / "port.txt"
    if stamp.exists() and stamp.read_text() == repr(port):
        return
    shutil.rmtree(prefix, ignore_errors=True)
    command = [program("micromamba", "mamba", "conda"), "create", "--yes", "--quiet", "--prefix", prefix]
    command += ["--override-channels", "--channel", "conda-forge", "pip", *port.conda.split()]
    subprocess.run([*command, *["--platform", "linux-aarch64"] * port.is_emulated], check=True)
    stamp.write_text(repr(port))


def emulated_python(prefix):
    """A script that is the emulated Python's own `sys.executable`, so that child processes need no binfmt_misc."""
    script, cc, cxx = prefix / "bin" / "python-emulated", *(program(f"aarch64-linux-gnu-{x}") for x in ("gcc", "g++"))
    libc = subprocess.run([cc, "-print-file-name=libc.so.6"], capture_output=True, text=True, check=True).stdout
    command = ["env", f"CC={cc}", f"CXX={cxx}", program("qemu-aarch64", "qemu-aarch64-static"), "-cpu", "neoverse-n1"]
    command += ["-L", Path(libc.strip()).resolve().parents[1], "-0", script, prefix / "bin" / "python"]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    script.chmod(0o755)
    return script


def install(port, prefix, wheel):
    """Gives the environment's Python."""
    python = prefix / ("python.exe" if os.name == "nt" else "bin/python")
    if port.is_emulated:  # This machine's pip is far quicker, and its bytecode suits the same version of Python.
        (packages,) = prefix.glob("lib/python3.??/site-packages")
        command = [sys.executable, *PIP, "install", "--upgrade", "--target", packages]
        command += ["--only-binary=:all:", *(f"--platform=manylinux{x}_aarch64" for x in ("2014", "_2_27", "_2_28"))]
        python = emulated_python(prefix)
    elif port.installer == "uv":
        command = [shutil.which("uv", path=os.pathsep.join(str(prefix / x) for x in ("bin", "Library/bin")))]
        command += ["pip", "install", "--quiet", "--compile-bytecode", "--python", python]
        command += ["--reinstall-package", "treadle"]
    else:
        subprocess.run([python, *PIP, "--quiet", "uninstall", "--yes", "treadle"], check=True)
        command = [python, *PIP, "install"]
    subprocess.run([*command, wheel, *FOR_TESTS, *port.pypi.split()], check=True)
    return python


def passes(name, folder, wheel, pytest_arguments):
    port, prefix = PORTS[name], folder / name
    create(port, prefix)
    python = install(port, prefix, wheel)
    print(f"== {name}: ", end="", flush=True)
    subprocess.run([python, "-c", VERSIONS], check=True)
    return subprocess.run([python, "-m", "pytest", "-q", *pytest_arguments], cwd=ROOT).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    native = [name for name, port in PORTS.items() if not port.is_emulated]
    parser.add_argument("--folder", type=Path, required=True, help="where the environments are kept")
    parser.add_argument("--port", action="append", choices=PORTS, help="by default, all that need no emulator")
    options, pytest_arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        wheel, folder = build_wheel(Path(scratch)), options.folder.resolve()
        failed = [name for name in options.port or native if not passes(name, folder, wheel, pytest_arguments)]
    if failed:
        sys.exit(f"Tests failed on {', '.join(failed)}.")


if __name__ == "__main__":
    main()
