"""Installs Treadle as users do, from a wheel and from a git URL, and runs the demo with no compiler on the path.

Each install has a new environment outside the checkout. Name other Pythons as arguments to try the wheel on them too.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]


def build_wheel(folder):
    """From a copy, so that nothing left by an earlier build can get in."""
    source = folder / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source / "src").as_posix() for path in (source / "src").rglob("*") if path.is_file()}
    subprocess.run([sys.executable, *PIP, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    (wheel,) = folder.glob("treadle-*-py3-none-any.whl")
    if missing := files - set(zipfile.ZipFile(wheel).namelist()):
        sys.exit(f"The wheel lacks {', '.join(sorted(missing))}. See package-data in pyproject.toml.")
    return wheel


def run_demo(python, requirement):
    print(f"Installing {requirement} for {python}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scripts = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
        subprocess.run([python, "-m", "venv", folder / "env"], check=True)
        subprocess.run([scripts / "python", *PIP, "install", requirement], check=True)
        environment = os.environ | {"PATH": str(scripts), "TREADLE_CACHE_PATH": str(folder / "cache")}
        for variable in ("PYTHONPATH", "CC", "CXX"):
            environment.pop(variable, None)
        command = [scripts / "treadle", "demo", "--size", "160x100", "--samples", "1"]
        subprocess.run(command, cwd=folder, env=environment, check=True)
        if (folder / "treadle-demo.png").stat().st_size < 5000:
            sys.exit("The demo's picture is blank.")


def main():
    with tempfile.TemporaryDirectory() as folder:
        wheel = build_wheel(Path(folder))
        for python in [sys.executable, *sys.argv[1:]]:
            run_demo(python, wheel)
    if (ROOT / ".git").exists():
        run_demo(sys.executable, f"git+{ROOT.as_uri()}")


if __name__ == "__main__":
    main()
