import os
import signal
import sys
import time

import pytest

from treadle import config
from treadle._core.cpu import target
from treadle._core.runtime import cache as cache_module
from treadle._core.runtime.cache import KernelCache, clear_kernel_cache

from processes import finish, run_python, start_python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "kernel_cache_dir", tmp_path)
    return KernelCache()


def must_not_build():
    raise AssertionError("the entry should have been found")


def test_an_entry_is_built_once(cache):
    assert cache.get_or_build("a", lambda: b"first") == b"first"
    assert cache.get_or_build("b \udc80 é", lambda: b"") == b""
    assert KernelCache().get_or_build("a", must_not_build) == b"first"
    assert KernelCache().get_or_build("b \udc80 é", must_not_build) == b""
    assert cache.usage().entries == 2


def test_an_entry_that_is_open_on_windows_stays_without_a_complaint(cache, tmp_path, monkeypatch):
    def refuse(*paths):
        raise PermissionError

    cache.writer("a")(b"old")
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(cache_module.log, "warn", pytest.fail)
        windows.setattr(os, "replace", refuse)
        cache.writer("a")(b"new")
        windows.setattr(os, "remove", refuse)
        cache.clear()
    assert cache.get("a") == b"old" and len(os.listdir(tmp_path)) == 1


def test_a_failed_build_leaves_nothing(cache, tmp_path):
    with pytest.raises(ZeroDivisionError):
        cache.get_or_build("a", lambda: 1 // 0)
    assert not list(tmp_path.iterdir())


def test_caching_can_be_switched_off(cache, monkeypatch):
    cache.get_or_build("a", lambda: b"old")
    monkeypatch.setattr(config, "cache_kernels", False)
    assert cache.get_or_build("a", lambda: b"new") == b"new"
    cache.get_or_build("b", lambda: b"other")
    assert cache.usage().entries == 1


def test_the_setting_beats_the_environment(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_PATH", str(tmp_path / "from environment"))
    assert cache.folder == str(tmp_path)
    monkeypatch.setattr(config, "kernel_cache_dir", None)
    assert cache.folder == str(tmp_path / "from environment")
    monkeypatch.delenv("TREADLE_CACHE_PATH")
    assert "treadle" in cache.folder


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:20], lambda data: data[:-1], lambda data: data[:-1] + b"?", bytes.swapcase],
)
def test_a_damaged_entry_is_rebuilt(cache, tmp_path, damage):
    cache.get_or_build("a", lambda: b"contents")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.get_or_build("a", lambda: b"rebuilt") == b"rebuilt"
    assert cache.get_or_build("a", must_not_build) == b"rebuilt"


def test_an_entry_under_the_wrong_name_is_rebuilt(cache, tmp_path):
    for key in "ab":
        cache.get_or_build(key, key.encode)
    first, second = tmp_path.iterdir()
    first.write_bytes(second.read_bytes())
    assert [cache.get_or_build(key, key.encode) for key in "ab"] == [b"a", b"b"]


def test_another_processor_has_its_own_entries(cache, monkeypatch):
    host = target.host_target()
    cache.get_or_build("a", lambda: b"ours")
    with monkeypatch.context() as patch:
        patch.setattr(target, "host_target", lambda: target.Target(host.triple, "another", ""))
        assert cache.get_or_build("a", lambda: b"theirs") == b"theirs"
    assert cache.get_or_build("a", must_not_build) == b"ours"


def test_the_fingerprint_follows_the_compilers_source(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_PACKAGE_FOLDER", str(tmp_path))
    fingerprint = cache_module._compiler_fingerprint.__wrapped__
    source = tmp_path / "cpu" / "emitter.py"
    source.parent.mkdir()
    source.write_text("a = 1")
    os.utime(source, (100, 100))
    before = fingerprint()
    (tmp_path / "notes.txt").write_text("not source")
    assert fingerprint() == before
    os.utime(source, (200, 200))
    assert fingerprint() != before

    monkeypatch.setattr(cache_module, "_LOAD_TIME", 150 * 10**9)
    loaded_before_the_change = fingerprint()
    monkeypatch.setattr(cache_module, "_LOAD_TIME", 250 * 10**9)
    assert fingerprint() != loaded_before_the_change


def test_clearing_spares_other_files(cache, tmp_path):
    cache.get_or_build("a", lambda: b"contents")
    (tmp_path / "thesis.treadle").write_text("mine")
    clear_kernel_cache()
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.treadle"]


def test_pruning_drops_the_least_recently_used(cache, tmp_path):
    for age, key in enumerate(["new", "old"], start=1):
        known = set(tmp_path.iterdir())
        cache.get_or_build(key, lambda: bytes(1000))
        (entry,) = set(tmp_path.iterdir()) - known
        os.utime(entry, (time.time() - 100 * age,) * 2)
    cache.prune(size_limit=1500)
    assert cache.usage().entries == 1
    cache.get_or_build("new", must_not_build)


def test_eight_processes_fill_one_cache(cache, tmp_path):
    code = """
        import random, sys
        from treadle._core.runtime.cache import kernel_cache

        numbers = list(range(40)) * 3
        random.Random(sys.argv[1]).shuffle(numbers)
        for n in numbers:
            contents = bytes([n]) * 100_000
            assert kernel_cache().get_or_build(str(n), lambda: contents) == contents
    """
    folder = tmp_path / "not made" / "yet"
    for process in [start_python(code, seed, TREADLE_CACHE_PATH=folder, PYTHONWARNINGS="error") for seed in range(8)]:
        finish(process)
    assert {path.suffix for path in folder.iterdir()} == {".treadle"}
    assert len(list(folder.iterdir())) >= 40


@posix_only
def test_a_writer_is_killed(cache, tmp_path):
    code = """
        import resource, signal
        from treadle._core.runtime.cache import kernel_cache

        def build():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # so the process dies in the middle of its write
            return bytes(100_000)

        kernel_cache().get_or_build("a", build)
    """
    finish(start_python(code, TREADLE_CACHE_PATH=tmp_path), status=-signal.SIGXFSZ)
    (leftover,) = tmp_path.iterdir()
    assert cache.get_or_build("a", lambda: b"whole") == b"whole"
    cache.prune()
    assert leftover.exists(), "its writer might still be alive"
    os.utime(leftover, (0, 0))
    cache.prune()
    assert not leftover.exists()


@posix_only
@pytest.mark.parametrize(
    "obstacle",
    [
        pytest.param("resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))", id="full"),
        pytest.param("os.chmod(folder, 0o555); os.geteuid() == 0 and os.seteuid(65534)", id="read-only"),
    ],
)
def test_an_unwritable_cache_warns_once_and_still_serves(obstacle):
    code = f"""
        import os, resource, tempfile, warnings
        from treadle import config
        from treadle._core.runtime.cache import kernel_cache

        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            config.kernel_cache_dir = folder
            kernel_cache().get_or_build("kept", lambda: b"kept")
            {obstacle}
            for key in "ab":
                assert kernel_cache().get_or_build(key, lambda: bytes(100_000)) == bytes(100_000)
            assert kernel_cache().get_or_build("kept", None) == b"kept"
            assert len(os.listdir(folder)) == 1
            os.seteuid(os.getuid())
        print(*[warning.message for warning in caught], sep="\\n")
    """
    (message,) = run_python(code).splitlines()
    assert "Cannot write to the kernel cache" in message


def test_a_file_in_place_of_the_folder(cache, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(config, "kernel_cache_dir", tmp_path / "file")
    with pytest.warns(UserWarning, match="kernel cache"):
        assert cache.get_or_build("a", lambda: b"contents") == b"contents"
    assert cache.usage() == (0, 0)
