"""Builds the driver double, and puts it in place of CUDA's driver. It is not a GPU: see double.h.

Treadle runs unchanged above it. The one hook is on NVRTC, to tell the double which source each image came from.
"""

import contextlib
import ctypes
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import treadle as wp
from treadle._core.cuda import nvrtc
from treadle._core.runtime.devices import gpus, lookup

from double import cubins, snippets

HERE = Path(__file__).parent
ARCHS = (80, 90)

_ENTRY = re.compile(r'extern "C" __global__ void .*?(\w+)\((const \w+|)[\w ]*\) \{')
_RUNNER = r'extern "C" void \1(\2); extern "C" void run_\1(const void* bytes) { call_entry(\1, bytes); } \g<0>'
_COUNTED = ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]


class Counts(list):
    """What counters.c found in each launch. An attribute is the total of one of the `COUNTERS` in double.h."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return sum(launch[name] for launch in self)


def cuda_include_folder():
    """Where the package nvidia-cuda-runtime has cuda.h, if it is installed."""
    headers = (path for root in sys.path for path in Path(root).glob("nvidia/cu*/include/cuda.h"))
    return next((header.parent for header in headers), None)


def can_build_double():
    return sys.platform == "linux" and bool(shutil.which("g++")) and cuda_include_folder() is not None


class Double:
    """There can be one in a process, and only where there is no real driver."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.log = self.folder / "calls.jsonl"
        self.log.write_text("")
        library = self.folder / "libcuda.so.1"
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{library.name}", f"-I{cuda_include_folder()}"]
        subprocess.run(["gcc", *flags, *HERE.glob("*.c"), "-o", library, "-ldl", "-pthread"], check=True)
        self.environment = {"DOUBLE_FOLDER": str(self.folder), "LD_LIBRARY_PATH": str(self.folder)}
        os.environ.update(DOUBLE_FOLDER=str(self.folder), DOUBLE_LOG=str(self.log))
        gpus.devices()  # Other tests must go on finding none.
        self.library = ctypes.CDLL(str(library))
        self.library.double_hash.restype = ctypes.c_ulong
        self._discover = functools.cache(gpus._discover.__wrapped__)
        self._compile = nvrtc.compile_source

    @contextlib.contextmanager
    def in_place(self):
        """Inside, `cuda:0` is the double's first device and the default."""
        with (
            mock.patch.object(gpus, "_discover", self._discover),
            mock.patch.object(nvrtc, "compile_source", self._compile_for_both),
            mock.patch.object(lookup, "default", None),
            mock.patch.dict(os.environ, TREADLE_CACHE_PATH=str(self.folder / "cache")),
        ):
            yield self

    @contextlib.contextmanager
    def recording(self):
        """Gives a list that, after the block, has the calls that any process made in it."""
        calls, start = [], self.log.stat().st_size
        yield calls
        with self.log.open() as log:
            log.seek(start)
            calls += map(json.loads, log)

    @contextlib.contextmanager
    def launches(self):
        launches = []
        with self.recording() as calls:
            yield launches
        launches += (call for call in calls if call["call"] == "cuLaunchKernelEx")

    @contextlib.contextmanager
    def counting(self):
        """Gives `Counts` that, after the block, have the launches that were made in it."""
        counts, file = Counts(), self.folder / "counts.jsonl"
        is_counting = ctypes.c_bool.in_dll(self.library, "double_is_counting")
        wp.synchronize()
        file.write_text("")
        is_counting.value = True
        try:
            yield counts
            wp.synchronize()
        finally:
            is_counting.value = False
        counts += map(json.loads, file.read_text().splitlines())

    def _compile_for_both(self, source, name, flags, output):
        image = self._compile(source, name, flags, output)
        if output == "lto":
            return image
        entries = cubins.entries(image if output == "cubin" else self._compile(source, name, flags, "cubin"))
        if not any(any(entry.cluster) or entry.most_cluster_blocks for entry in entries.values()):
            for arch in set(ARCHS) - {entry.arch for entry in entries.values()}:
                self._compile(source, name, [f"--gpu-architecture=sm_{arch}", *flags[1:]], "cubin")
        self.introduce(image, entries, source, flags)
        return image

    def introduce(self, image, entries, source, flags=()):
        """Say which source to run in place of an image."""
        stem = self.folder / f"{self.library.double_hash(image):x}"
        rows = ((name, *entry[:7], *entry.block, *entry.cluster) for name, entry in entries.items())
        stem.with_suffix(".entries").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
        arch = min((entry.arch for entry in entries.values()), default=ARCHS[0])
        stem.with_suffix(".cpp").write_text(_ENTRY.sub(_RUNNER, snippets.as_device_code(source, arch)))
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-pipe", "-fno-strict-aliasing", "-nodefaultlibs"]
        command += ["-fno-exceptions", "-fno-gnu-unique", "-include", HERE / "shim.hpp"]
        command += ["-include", HERE / "matrices.hpp", stem.with_suffix(".cpp")]
        command += [
            flag.replace("--include-path=", "-I") for flag in flags if flag.startswith(("--include-path=", "-D"))
        ]
        command += ["-fsanitize=alignment", self.library._name]
        for kind, more in (("", []), (".counted", _COUNTED)):
            built = f"{stem}{kind}.so"
            whole = shlex.join(map(str, [*command, *more, "-lm", "-lc", "-lgcc", "-o", built]))
            Path(f"{stem}{kind}.sh").write_text(f"test -f {shlex.quote(built)} || {whole}\n")
