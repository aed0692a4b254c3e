"""How snippets are compiled for the CPU: with which compiler, how often, and from which headers."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from unittest import mock

import pytest

import treadle as wp
from treadle._core.settings.build_options import BuildInputs
from treadle._core.settings.command_lines import split_command
from treadle._core.snippets import host
from treadle._core.snippets.includes import included_files


def results_of(*snippets, device="cpu", **module_options):
    """Each call makes a new kernel, which only the cache can spare a compilation."""

    def declared(snippet):
        @wp.func_native(snippet)
        def native() -> float: ...

        return native

    natives = [declared(snippet) for snippet in snippets]

    @wp.kernel(module=wp.Module(uuid.uuid4().hex), enable_backward=False)
    def store(out: wp.array[float]):
        for k in range(wp.static(len(natives))):
            out[k] = wp.static(natives[k])()

    wp.set_module_options(module_options, store.module)
    out = wp.zeros(len(snippets), device=device)
    wp.launch(store, 1, [out], device=device)
    return out.list()


def test_the_snippets_of_a_kernel_take_one_run_of_the_compiler_and_then_none(monkeypatch, tmp_path):
    wp.config.kernel_cache_dir = str(tmp_path)
    with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run:
        for _ in range(2):
            monkeypatch.setattr(host, "_libraries", {})
            assert results_of("return 1;", "return 2;", "return 3;") == [1, 2, 3]
    assert run.call_count == 1


def test_kernels_share_a_static_variable():
    counter = f"static int count_{uuid.uuid4().hex} = 0; static int n = 0; return ++n;"
    assert [results_of(counter, f"return {k};")[0] for k in range(2)] == [1, 2]


def test_maths_on_floats_is_the_same_with_and_without_the_cpp_library():
    maths = "return abs(-1.5f) + sizeof(sqrt(2.0f)) + 10 * sizeof(pow(2.0f, 2)) + 100 * isnan(NAN) + floor(3)"
    assert results_of(f"{maths};") == results_of(f"{maths} + std::abs(0);") == [188.5]


def test_an_edit_to_a_header_that_another_includes_is_seen(anywhere, tmp_path):
    (tmp_path / "detail").mkdir()
    (tmp_path / "outer.h").write_text('#define INNER "detail/inner.h"\n#include INNER\n')
    target = "cpu" if anywhere.is_cpu else "cuda"
    options = {f"extra_{target}_include_dirs": [tmp_path], f"extra_{target}_preamble": "#include <outer.h>"}
    for gravity in (10, 20):
        (tmp_path / "detail" / "inner.h").write_text(f"// \xe9\n#define GRAVITY {gravity}\n", encoding="latin-1")
        found = results_of("return GRAVITY;", device=anywhere, extra_build_options=wp.ModuleBuildOptions(**options))
        assert found == [gravity]


def test_headers_that_flags_name_are_listed_and_so_are_places_where_one_would_hide_them(tmp_path):
    first, second = tmp_path.resolve() / "first", tmp_path.resolve() / "second one"
    second.mkdir()
    (second / "a.h").write_text(text := '#include "../second one/a.h"')
    options = {"extra_build_options": BuildInputs((str(first),)), "cpu_compiler_flags": f"-I '{second}' -include a.h"}
    assert included_files("", options) == {str(first / "a.h"): None, str(second / "a.h"): text}


@pytest.fixture
def no_system_compiler(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(host, "_libraries", {})
    wp.config.cache_kernels = False


def test_without_a_compiler_the_error_names_the_extra(no_system_compiler, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(wp.WarpCodegenError, match=r"pip install 'treadle\[cpp\]'"):
        results_of("return 4;")


@pytest.mark.skipif(importlib.util.find_spec("ziglang") is None, reason="needs the extra `cpp`")
def test_the_extra_stands_in_for_the_system_compiler(no_system_compiler):
    assert results_of("return sqrtf(16.0f) + wp::length(wp::vec2(3, 4));") == [9]


@pytest.mark.parametrize("target", ["aarch64-macos", "x86_64-windows-gnu"])
def test_the_headers_compile_against_those_of_other_systems(target, tmp_path):
    pytest.importorskip("ziglang")
    entry = """
        using namespace treadle_fibers;
        TREADLE_SNIPPET void entry(unsigned long long* slots) { *slots = abs(-1ll) + isnan(M_PI) + sqrt(2.0f); }
        TREADLE_SNIPPET void lanes(unsigned long long* slots) { run_block(entry, *slots, 32, 2); }
        #ifdef __APPLE__  // Unless _XOPEN_SOURCE comes first, a context has no room for the registers.
        static_assert(sizeof(ucontext_t) > sizeof(*ucontext_t().uc_mcontext));
        #endif
    """
    (tmp_path / "snippet.cpp").write_text(host.whole_source([], [entry]), encoding="utf-8")
    flags = ["-std=c++17", "-DTREADLE_CPU", *host._WITHOUT_CPP_LIBRARY, "-Werror", "-c", "snippet.cpp", "-o", "out.o"]
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target, *flags]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert (b"-export:entry" in (tmp_path / "out.o").read_bytes()) == ("windows" in target)


@pytest.mark.parametrize(("system", "path"), [("win32", r"-IC:\src\lib"), ("linux", "-IC:srclib")])
def test_a_backslash_escapes_only_where_it_is_no_part_of_paths(system, path, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    assert split_command(r'-IC:\src\lib "-DA=b c" -D#') == [path, "-DA=b c", "-D#"]


@pytest.mark.skipif(sys.platform == "win32", reason="names POSIX paths")
@pytest.mark.parametrize("has_tools", [True, False])
def test_a_mac_without_the_developer_tools_uses_the_extra(has_tools, monkeypatch):
    pytest.importorskip("ziglang")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 2 * (not has_tools))
    )
    assert os.path.basename(host._compiler(False)[0]) == ("c++" if has_tools else "zig")


def test_libraries_that_earlier_runs_could_not_delete_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("treadle-snippet-old", "treadle-snippet-new", "another-old"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "snippet.so").touch()
        if name.endswith("old"):
            os.utime(tmp_path / name / "snippet.so", (1e9, 1e9))
    host._remove_leftovers.__wrapped__()
    assert sorted(os.listdir(tmp_path)) == ["another-old", "treadle-snippet-new"]
