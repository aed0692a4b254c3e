"""Runs Python code in a process of its own, for behaviour that involves signals, forks, limits or exit."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def start_python(code, *arguments, **environment):
    """The helper modules in this folder are importable in the child."""
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": search_path} | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """The standard output of a process that must end with `status`."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output


def run_python(code, *arguments, **environment):
    return finish(start_python(code, *arguments, **environment))
