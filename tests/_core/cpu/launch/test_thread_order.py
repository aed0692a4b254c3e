"""Threads that provably depend on each other get the order of a plain loop. All others keep their vectors and cores."""

import itertools

import numpy as np
import pytest

import treadle as wp
from treadle._core.passes.analysis.dependences import witnesses

from generated.comparison import check_dependences

pytestmark = pytest.mark.usefixtures("on_the_cpu")

N = 5000  # more than a search looks at

PRELUDE = """
@wp.struct
class Stats:
    count: int
    centre: wp.vec2i

@wp.func
def bump(a: wp.array[int], at: int, by: int):
    a[at] = a[at] * 3 + by

@wp.func(inline=False)
def bump_apart(a: wp.array[int], at: int, by: int):
    a[at] = a[at] * 3 + by
"""


def bump(a, at, by):
    a[at] = a[at] * 3 + by


def declared(body, parameters, tids):
    source = f"def kernel({parameters}):\n    {tids} = wp.tid()\n    " + body.replace("\n", "\n    ")
    namespace = {"wp": wp, "__name__": "thread_order"}
    wp.exec_source(f"{PRELUDE}\n@wp.kernel(module='unique')\n{source}\n", namespace)
    return namespace["kernel"], namespace


def run_both(body, dim, shape, n):
    """`a` has `shape`, and `x` and `y` have an element for each thread. Gives the kernel's explanation."""
    tids, random = ", ".join("ij"[: len(dim)]), np.random.default_rng(0)
    arrays = {name: random.integers(0, 100, size, np.int32) for name, size in {"a": shape, "x": dim, "y": dim}.items()}
    parameters = ", ".join(f"{name}: wp.array(dtype=int, ndim={each.ndim})" for name, each in arrays.items())
    kernel, _ = declared(body, parameters + ", n: int", tids)
    given = [wp.array(each) for each in arrays.values()]
    wp.launch(kernel, dim, [*given, n], device="cpu")
    namespace = {"bump": bump, "bump_apart": bump, "n": n, **arrays}
    exec(f"def thread({tids}):\n    " + body.replace("wp.", "").replace("\n", "\n    "), namespace)
    with np.errstate(over="ignore"):
        for index in itertools.product(*map(range, dim)):
            namespace["thread"](*index)
    for got, expected in zip(given, arrays.values(), strict=True):
        np.testing.assert_array_equal(got.numpy(), expected)
    return wp.explain(kernel)


@pytest.mark.parametrize(
    "body",
    [
        "a[0] = a[0] + x[i]",
        "a[-1] *= 3",
        "if x[i] > a[0]:\n    a[0] = x[i]\n    a[1] = i",
        "if x[i] > 50:\n    k = a[0]\n    y[k % 100] = i\n    a[0] = k + 1",
        "bump(a, i // 4, x[i])",
        "bump(a, i % n, x[i])",
        "bump_apart(a, 7, x[i])",
        "bump(a, x[0], i)",
        "bump(a, x[i // 2], i)",
        "a[i % n] = i",
        "if i > 0:\n    a[i] = a[i - 1] + x[i]",
        "if i >= n:\n    a[i] += a[i - n]",
        "a[i] = a[i + 1]",
        f"a[i] = a[{N - 1} - i]",
        "for k in range(x[i] % 3):\n    bump(a, i + k, k)",
        "for k in range(max(i - 40, 0), i):\n    a[i] -= a[k]",
        "if i == n:\n    a[0] = -1\ny[i] = a[0]",
        "if a[0] < 0:\n    return\nif x[i] == 99:\n    a[0] = -1\ny[i] = 1",
        "if i == 0:\n    a[0] = 0\na[0] += x[i]",
        "if x[i] > 50:\n    a[0] = 1\nelse:\n    a[0] = 2",
        "a[i] = 0\na[i + 1] = 1",
    ],
)
def test_dependent_threads_run_in_order(body):
    report = run_both(body.replace("max(", "wp.max("), (N,), (N + 2,), 1777)
    assert "so threads run in order" in report and "runs on one core" in report


@pytest.mark.parametrize(
    "body",
    [
        "a[i] = a[i] + x[i]",
        "if i == 0:\n    a[0] = a[0] + 1",
        "if i == n - 1:\n    bump(a, 0, x[i])",
        "if i == x[0]:\n    bump(a, 0, i)",
        "if i >= 1:\n    return\nbump(a, 0, 1)",
        "if x[i] > 50:\n    a[0] = 1",
        "a[0] = x[0] + n",
        "a[i // 4] = x[i // 4]",
        "if i % 4 == 0:\n    bump(a, i // 4, x[i])",
        "if i % 2 == 1:\n    a[i] = a[i - 1] + a[i + 1]",
        "if i < n:\n    a[i] = a[i + n]",
        "k = i ^ 8\nif k > i:\n    a[i] = a[k]\n    a[k] = i",
        "if x[0] > 50:\n    a[i] = 1\nelse:\n    y[i] = a[i + 1]",
        "if i < n:\n    for k in range(i, 5000, n):\n        bump(a, k, 1)",
        "a[0] += x[i]",
    ],
)
def test_independent_threads_keep_their_speed(body):
    report = run_both(body, (N,), (N + 16,), 1777)
    assert "in order" not in report and "depend" not in report


@pytest.mark.parametrize(
    ("body", "shape", "axis"),
    [
        ("bump(a, i, x[i, j])", (70,), 1),
        ("bump(a, j, x[i, j])", (90,), 0),
        ("a[i] = j", (70,), 1),
        ("if j > 0:\n    a[i, j] += a[i, j - 1]", (70, 90), 1),
        ("row = a[i]\nrow[j] = row[j + 1]", (70, 91), 1),
    ],
)
def test_an_axis_without_dependences_keeps_its_lanes_and_cores(body, shape, axis):
    report = run_both(body, (70, 90), shape, 0)
    assert f"run in order along axis {axis}" in report and "all cores" in report


@pytest.mark.parametrize(
    ("body", "shape", "n", "is_ordered"),
    [
        ("a[i, j] = a[i - 1, j] + a[i, j - 1]", (70, 90), 0, True),
        ("a[i, j] = a[j, i]", (90, 90), 0, True),
        ("bump(a, i * n + j, 1)", (70 * 90,), 89, True),
        ("bump(a, i * n + j, 1)", (70 * 90,), 90, False),
        ("if (i + j) % 2 == n:\n    a[i, j] = a[i + 1, j] + a[i, j + 1]", (71, 91), 1, False),
        ("if j == 0:\n    bump(a, i, 1)", (70,), 0, False),
        ("a[i] = x[i, 0]", (70,), 0, False),
    ],
)
def test_launches_with_two_axes(body, shape, n, is_ordered):
    assert ("run in order" in run_both(body, (70, 90), shape, n)) == is_ordered


def test_a_look_at_a_counter_matters_unless_the_slot_is_tested_too():
    claim = "if count[0] < out.shape[0]:\n    k = wp.atomic_add(count, 0, 1)\n    "
    tested = "if k < out.shape[0]:\n        out[k] = i"
    chosen = "if i < 0:\n        k = wp.atomic_add(count, 0, 2) // 2\n    " + tested
    for rest, is_ordered in [("out[k] = i", True), (tested, False), (chosen, False)]:
        kernel, _ = declared(claim + rest, "count: wp.array[int], out: wp.array[int]", "i")
        wp.launch(kernel, N, [wp.zeros(1, dtype=int), wp.zeros(N - 3, dtype=int)])
        assert ("run in order" in wp.explain(kernel)) == is_ordered


def test_more_threads_than_bins_must_share_some():
    assert "run in order" in run_both("bump(a, x[i], i)", (N,), (100,), 0)


def test_the_last_writer_wins_in_vectors():
    report = run_both("if x[i] > 90:\n    a[0] = i", (N,), (1,), 0)
    assert "different values to one element of a" in report and "not vectorised" not in report


def test_fields_and_components():
    body = "s[0].count = s[0].count + 1\ns[1].centre[1] = s[1].centre[1] * 3 % 7 + i"
    kernel, namespace = declared(body, "s: wp.array[Stats]", "i")
    stats, last = wp.zeros(2, dtype=namespace["Stats"]), 0
    wp.launch(kernel, 300, [stats])
    for i in range(300):
        last = last * 3 % 7 + i
    assert stats.numpy()["count"][0] == 300 and stats.numpy()["centre"][1, 1] == last

    kernel, namespace = declared("s[i].count = s[i + 1].centre[0]", "s: wp.array[Stats]", "i")
    wp.launch(kernel, 300, [wp.zeros(301, dtype=namespace["Stats"])])
    assert "in order" not in wp.explain(kernel)


@wp.kernel
def add_one(source: wp.array[int], dest: wp.array[int]):
    i = wp.tid()
    dest[i] = source[i] + 1


@wp.kernel
def from_behind(a: wp.array[int], n: int):
    i = wp.tid()
    a[i + n] = a[i] + 1


def test_each_launch_is_judged_by_its_own_arrays():
    for shift, is_ordered in [(N, False), (1, True), (0, False), (1234, True), (N, False)]:
        a = wp.zeros(2 * N, dtype=int)
        wp.launch(add_one, N, [a[:N], a[shift : shift + N]])
        assert a.numpy()[shift + N - 1] == ((N - 1) // shift + 1 if shift else 1)
        assert (
            add_one.compiled(wp.get_device()).program.depends_on_order(block_of(add_one, a[:N], a[shift:]))
            == is_ordered
        )


def test_an_overlap_is_seen_after_many_launches_on_new_arrays():
    a = wp.zeros(2000, dtype=int)
    for start in (40, 80, 120, 160, 200):
        wp.launch(add_one, 32, [a[:32], a[start : start + 32]])
    for start, expected in [(32, [1] * 32), (31, [1] * 31 + [2]), (1, list(range(1, 33)))]:
        a.zero_()
        wp.launch(add_one, 32, [a[:32], a[start : start + 32]])
        assert a.list()[start : start + 32] == expected


def block_of(kernel, *args):
    return kernel.compiled(wp.get_device()).pack((N,), args)


def test_each_launch_is_judged_by_its_own_scalars():
    a = wp.zeros(2 * N, dtype=int)
    for n in (N, N, 3, N, N - 1, 1):
        a.zero_()
        wp.launch(from_behind, N, [a, n])
        assert a.numpy()[N - 1 + n] == (N - 1) // n + 1


def test_columns_of_one_array_are_apart():
    a = wp.zeros((N, 2), dtype=int)
    assert not add_one.compiled(wp.get_device()).program.depends_on_order(block_of(add_one, a[:, 0], a[:, 1]))


def test_a_step_number_that_changes_costs_no_new_search(monkeypatch):
    kernel, _ = declared(
        "if i < count:\n    a[(t + 1) * n + i] = a[t * n + i] + 1", "a: wp.array[int], t: int, n: int, count: int", "i"
    )
    searches, search = [], witnesses.Search._witness
    monkeypatch.setattr(witnesses.Search, "_witness", lambda *args: searches.append(1) or search(*args))
    a = wp.zeros(21 * 64, dtype=int)
    for t in range(20):
        wp.launch(kernel, 64, [a, t, 64, 64 - t])
    assert a.numpy()[20 * 64] == 20 and len(searches) == 1


def test_threads_that_wait_on_a_plain_load():
    body = "if i > 0:\n    while done[before[i]] == 0:\n        pass\n    depth[i] = depth[before[i]] + 1\ndone[i] = 1"
    kernel, _ = declared(body, "before: wp.array[int], done: wp.array[int], depth: wp.array[int]", "i")
    args = [wp.array(np.arange(N) - 1, dtype=int), wp.zeros(N, dtype=int), wp.zeros(N, dtype=int)]
    assert kernel.compiled(wp.get_device()).program.depends_on_order(block_of(kernel, *args))  # or it would hang
    wp.launch(kernel, N, args)
    np.testing.assert_array_equal(args[2].numpy(), np.arange(N))


def test_graphs_keep_the_order():
    a = wp.zeros(40 * N + 1, dtype=int)
    with wp.ScopedCapture() as capture:
        wp.launch(from_behind, 40 * N, [a, 1])
    for _ in range(5):
        a.zero_()
        wp.capture_launch(capture.graph)
        np.testing.assert_array_equal(a.numpy(), np.arange(40 * N + 1))


@wp.kernel
def running_rows(a: wp.array2d[float]):
    i = wp.tid()
    row = wp.tile_load(a[i], shape=8) * wp.tile_load(a[i + 1], shape=8)
    wp.tile_store(a[i + 1], row)


@pytest.mark.parametrize("has_lanes", [False, True])
def test_blocks_run_in_order_and_back(has_lanes, monkeypatch):
    monkeypatch.setattr(wp.config, "enable_cpu_blocks", has_lanes)
    start = np.random.default_rng(0).uniform(0.9, 1.1, (65, 8)).astype(np.float32)
    a = wp.array(start, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch_tiled(running_rows, dim=64, inputs=[a], block_dim=8)
    products = np.cumprod(start, 0, dtype=float)
    np.testing.assert_allclose(a.numpy(), products, rtol=1e-5)
    tape.backward(grads={a: wp.ones_like(a)})
    np.testing.assert_allclose(a.grad.numpy(), np.cumsum(products[::-1], 0)[::-1] / start, rtol=1e-4)


@pytest.mark.parametrize(
    "body",
    [
        "a[0] = a[0] + x[i] * x[i]",
        "a[0] *= x[i]",
        "a[0] = wp.max(a[0], 2.0 * x[i])",
        "a[i // 4] = x[i] * x[i]",
        "a[i + 1] = wp.sin(a[i]) * x[i] + a[i + 1]",
        "a[i] = a[i + 1] * a[i] * x[i]",
        "a[i + 1] += a[i] * x[i] * 0.5",
    ],
)
def test_gradients_follow_the_order(body):
    kernel, _ = declared(body, "a: wp.array[wp.float64], x: wp.array[wp.float64]", "i")
    random = np.random.default_rng(1)
    start, weights = [random.uniform(0.8, 1.2, 41) for _ in range(2)], random.normal(size=41)

    def loss(values):
        arrays = [wp.array(each) for each in values]
        wp.launch(kernel, 40, arrays)
        return arrays[0].numpy() @ weights

    arrays = [wp.array(each, requires_grad=True) for each in start]
    with wp.Tape() as tape:
        wp.launch(kernel, 40, arrays)
    tape.backward(grads={arrays[0]: wp.array(weights)})
    steps = 1e-6 * np.eye(82).reshape(82, 2, 41)
    expected = [(loss(start + step) - loss(start - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(np.concatenate([each.grad.numpy() for each in arrays]), expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_generated_kernels_agree_with_the_interpreter(seed):
    check_dependences(seed)
