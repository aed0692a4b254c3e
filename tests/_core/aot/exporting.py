"""Builds what the tests of exports have exported."""

import shutil
import subprocess

import pytest

tvm_ffi = pytest.importorskip("tvm_ffi")
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def build(exported):
    """Without optimisation, which takes most of the time, and with warnings as errors."""
    return exported._replace(command=(*exported.command, "-O0", "-Wall", "-Wextra", "-Werror")).build()


def load(exported):
    return tvm_ffi.load_module(str(build(exported)))


def rewrite(exported, old, new):
    text = exported.sources[0].read_text()
    assert text.count(old) == 1
    exported.sources[0].write_text(text.replace(old, new))


def run_c(exported, folder, body, **environment):
    """Builds the exported source into a program of its own."""
    (folder / "main.c").write_text(f'#include "{exported.header}"\n#include <stdio.h>\n{body}')
    flags = ["-Wall", "-Wextra", "-Werror", "-pthread", "-ldl", "-lm"]
    subprocess.run(["cc", folder / "main.c", *exported.sources, "-o", folder / "main", *flags], check=True)
    return subprocess.run(
        [folder / "main"], env=environment, capture_output=True, text=True, check=True, timeout=120
    ).stdout
