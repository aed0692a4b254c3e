import gc
import importlib
import weakref

import pytest

import treadle as wp

from processes import run_python


def result_of(kernel):
    out = wp.zeros(1, dtype=int)
    wp.launch(kernel, 1, [out])
    return out.list()[0]


def storing(value, **options):
    @wp.kernel(**options)
    def store(out: wp.array[int]):
        out[0] = value

    return store


def test_the_module_comes_from_the_file_a_name_or_an_object():
    named = wp.get_module("some name")
    assert storing(1).module is wp.get_module(__name__)
    assert storing(1, module="some name").module is storing(1, module=named).module is named
    assert storing(1, module=named, name="chosen") is named.kernels["chosen"]


def test_a_unique_module_is_named_from_source_captures_and_options():
    first = storing(1, module="unique")
    assert storing(1, module="unique") is first
    others = [
        storing(2, module="unique"),
        storing(1, module="unique", enable_backward=False),
        storing(1, module="unique", module_options={"fuse_fp": False}),
    ]
    assert len({kernel.module.name for kernel in (first, *others)}) == 4
    assert first.module.name.startswith(first.key)
    assert [result_of(kernel) for kernel in (first, *others)] == [1, 2, 1, 1]


def test_kernels_of_one_factory_stay_apart_and_are_freed():
    kernels = [storing(n) for n in range(3)]
    assert [result_of(kernel) for kernel in kernels] == [0, 1, 2]
    reference = weakref.ref(kernels.pop(0))
    gc.collect()
    assert reference() is None


def test_a_broken_kernel_does_not_stop_its_neighbours(capsys):
    module = wp.get_module("with a broken kernel")

    @wp.kernel(module=module)
    def broken(out: wp.array[int]):
        out[0] = nowhere  # noqa: F821

    good = storing(4, module=module)
    with pytest.raises(wp.WarpCodegenKeyError, match="nowhere"):
        wp.load_module(module, wp.get_device())
    with wp.ScopedLogLevel(wp.LOG_DEBUG):
        assert result_of(good) == 4
    assert "Built" not in capsys.readouterr().out
    with pytest.raises(wp.WarpCodegenKeyError, match="nowhere"):
        result_of(broken)


def test_loading_a_misspelt_module_is_an_error():
    with pytest.raises(ValueError, match="'nowhere' has no kernel"):
        wp.load_module("nowhere")


def test_redefining_a_function_rebuilds_the_kernels_that_reach_it():
    cell = {"wp": wp, "__name__": "notebook"}
    wp.exec_source("@wp.func\ndef inner():\n    return 1", cell)
    wp.exec_source("@wp.func\ndef outer():\n    return 10 + inner()", cell)
    wp.exec_source("@wp.kernel(module='elsewhere')\ndef k(out: wp.array[int]):\n    out[0] = outer()", cell)
    assert result_of(cell["k"]) == 11
    wp.exec_source("@wp.func\ndef inner():\n    return 2", cell)
    assert result_of(cell["k"]) == 12


def test_redefining_a_local_snippet_rebuilds_the_kernel_beside_it():
    @wp.func_native("return 1;")
    def number() -> int: ...

    @wp.kernel
    def user(out: wp.array[int]):
        out[0] = number()

    assert result_of(user) == 1

    @wp.func_native("return 2;")
    def number() -> int: ...  # noqa: F811

    assert result_of(user) == 2


def test_modules_know_which_others_they_use():
    @wp.func(module="helpers")
    def helper():
        return 1

    @wp.kernel(module="users")
    def user(out: wp.array[int]):
        out[0] = wp.abs(helper())

    assert user.module.references == {helper.module} and not helper.module.references
    assert helper.module.dependents == {user.module}


def test_an_error_in_a_kernel_shows_none_of_the_compiler():
    with pytest.raises(wp.WarpCodegenTypeError) as caught:
        result_of(storing("text"))
    assert [entry.name for entry in caught.traceback[1:]] == ["result_of", "launch"]


def test_import_loads_no_compiler_and_prints_nothing():
    loaded = run_python("import sys, treadle as wp; wp.zeros(3, device='cpu').numpy(); print(*sys.modules)").split()
    assert "treadle._core.runtime.arrays.dense" in loaded
    assert not {"llvmlite", "treadle._core.frontend", "treadle._core.ir", "treadle._core.cpu", "cuda"} & set(loaded)


def test_every_public_name_exists():
    assert {"launch", "array", "vec3", "sin", "config"} <= set(wp.__all__)
    assert [name for name in wp.__all__ if getattr(wp, name) is None] == []
    with pytest.raises(AttributeError, match="did you mean 'launch'"):
        wp.lanch  # noqa: B018


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: next(iter(wp.GLTextureResource.TABLE)), "warp.GLTextureResource.TABLE"),
        (lambda: wp.zeros(1).ipc_handle(), "warp.array.ipc_handle"),
        (lambda: wp.render.OpenGLRenderer(), "warp.render.OpenGLRenderer"),
        (lambda: importlib.import_module("treadle.experimental").f(1, 1), "warp.experimental.f"),
        (lambda: importlib.import_module("treadle.fem.utils").f(), "warp.fem.utils.f"),
    ],
)
def test_a_missing_feature_fails_with_one_line_when_used(use, name):
    with pytest.raises(NotImplementedError) as caught:
        use()
    assert name in str(caught.value) and "\n" not in str(caught.value)


def test_a_missing_decorator_fails_only_when_what_it_declares_is_used():
    @wp.fem.integrand
    def mass(s, u): ...

    with pytest.raises(NotImplementedError, match=r"warp\.fem\.integrand"):
        mass(0.0, 0.0)


def test_a_kernel_with_a_missing_feature_fails_only_at_its_launch():
    @wp.kernel(module="unique")
    def sample(out: wp.array[int]):
        out[0] = wp.fem.lookup(0)

    sample.module.load()
    with pytest.raises(NotImplementedError, match=r"warp\.fem\.lookup"):
        result_of(sample)


def test_devices_by_name_and_scope():
    cpu, before = wp.get_device("cpu"), wp.get_device()
    assert cpu == "cpu" and cpu.is_cpu and cpu in wp.get_devices() and wp.is_device_available("cpu")
    with wp.ScopedDevice("cpu"):
        assert wp.zeros(1).device is cpu
    assert wp.get_device() is before
    with pytest.raises(RuntimeError, match="cuda:99"):
        wp.get_device("cuda:99")
