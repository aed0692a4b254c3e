"""`Tape.jvp`, `Tape.hvp`, and `backward` inside another tape."""

import weakref

import numpy as np
import pytest

import treadle as wp
from treadle._core.runtime.tape.forward.tangents import TangentSweep

from _core.passes.autodiff.differences import assert_forward_mode_holds, differentiable

wp.set_module_options({"optimization_level": 0})  # quicker to compile

real = wp.float64
X = np.linspace(0.2, 1.1, 6)
V = np.linspace(1.0, -0.5, 6)


def blank(shape=6):
    return wp.zeros(shape, dtype=real, requires_grad=True)


@wp.kernel
def wave(x: wp.array[real], y: wp.array[real]):
    i = wp.tid()
    y[i] = wp.sin(x[i]) * x[(i + 1) % len(x)]


@wp.kernel
def cubes(x: wp.array[real], total: wp.array[real]):
    wp.atomic_add(total, 0, x[wp.tid()] ** 3.0)


@wp.kernel
def in_place(x: wp.array[real], y: wp.array[real]):
    i = wp.tid()
    x[i] = wp.cos(x[i] * y[i])


@wp.kernel
def again_and_again(x: wp.array[real], steps: int):
    i = wp.tid()
    for _ in range(steps):
        x[i] = wp.sin(x[i]) + x[i] * x[i] * 0.2


@wp.kernel
def chained(x: wp.array[real]):
    i = wp.tid() + 1
    x[i] = wp.sin(x[i - 1] * x[i])


@wp.kernel
def highest(x: wp.array[real], top: wp.array[real]):
    wp.atomic_max(top, 0, wp.sin(2.0 * x[wp.tid()]))


@wp.kernel
def advance(history: wp.array2d[real], t: int):
    i = wp.tid()
    history[t + 1, i] = wp.sin(history[t, i]) * history[t, 0]


@wp.struct
class Pair:
    x: wp.array[real]
    y: wp.array[real]


@wp.kernel
def in_structs(pairs: wp.array[Pair], k: int):
    i = wp.tid()
    pairs[k].y[i] = wp.sin(pairs[k].x[i] + pairs[k].y[i])


def swapped(x):
    y, total = blank(), blank(1)
    for _ in range(3):
        total.zero_()
        wp.launch(wave, 6, [x, y])
        wp.launch(cubes, 6, [y, total])
        x, y = y, x
    return [x, total]


def copied(x):
    y, z = blank(), blank()
    wp.launch(wave, 6, [x, y])
    wp.copy(x, y, 1, 2, 3)
    y[:2].fill_(2.0)
    wp.launch(wave, 3, [x[::2], z[1::2]])
    wp.launch(in_place, 6, [z, wp.clone(y)])
    return [z]


def updated(x):
    wp.launch(again_and_again, 6, [x, 3])
    wp.launch(in_place, 6, [x, x])
    return [x]


def in_order(x):
    wp.launch(chained, 5, [x])
    return [x]


def extreme(x):
    top, total = blank(1), blank(1)
    wp.launch(highest, 6, [x, top])
    wp.launch(cubes, 1, [top, total])
    return [total]


def with_history(x):
    history = blank((4, 6))
    wp.copy(history[0], x)
    for t in range(3):
        wp.launch(advance, 6, [history, t])
    return [history]


def through_structs(x):
    y, z = blank(), blank()
    pairs = wp.array([Pair(x, y), Pair(y, x)], dtype=Pair)
    for k in (0, 1, 0):
        wp.launch(in_structs, 6, [pairs, k])
    wp.launch(wave, 6, [y, z])
    return [z]


def held_fixed(x):
    y, z = blank(), blank()
    wp.launch(wave, 6, [x, y])
    wp.launch(wave, 2, [wp.array(X), y], record_tape=False)
    wp.launch(wave, 6, [y, z])
    return [z]


def sorted_and_scanned(x):
    keys, sums, z = blank(12), blank(), blank()
    wp.launch(wave, 6, [x, keys])
    wp.utils.radix_sort_pairs(keys, wp.zeros(12, dtype=int), 6)
    wp.utils.array_scan(keys[:6], sums)
    wp.launch(wave, 6, [sums, z])
    return [z]


@pytest.mark.parametrize("work", [sorted_and_scanned, copied, updated, in_order, extreme, with_history, held_fixed])
def test_products_match_differences(work):
    assert all(assert_forward_mode_holds(work, [X], twice=True))


def test_tangents_pass_arrays_of_structs_once():
    assert all(assert_forward_mode_holds(through_structs, [X]))
    with pytest.raises(NotImplementedError, match=r"twice through a mesh, grid or struct field.*jacfwd\(jacrev"):
        assert_forward_mode_holds(through_structs, [X], twice=True)


def test_buffers_may_be_swapped(anywhere):
    assert all(assert_forward_mode_holds(swapped, [X], twice=True))


@wp.kernel
def solve(a: wp.array2d[real], total: wp.array[real]):
    m = wp.tile_load(a, shape=(3, 3))
    spd = wp.tile_matmul(m, wp.tile_transpose(m)) + wp.tile_diag_add(m * 0.0, wp.tile_ones(3, dtype=real))
    x = wp.tile_cholesky_solve(wp.tile_cholesky(spd), wp.tile_load(a[1], shape=3))
    wp.tile_store(total, wp.tile_sum(x * x) + wp.tile_min(x) * wp.tile_reduce(wp.mul, x))


def test_tiles_pass_tangents():
    def work(a):
        wp.launch_tiled(solve, 1, [a, total := blank(1)], block_dim=32)
        return [total]

    assert all(assert_forward_mode_holds(work, [np.random.default_rng(0).uniform(-1, 1, (3, 3))]))


@wp.kernel
def shares(x: wp.array[real], y: wp.array[real]):
    t = wp.tile(wp.sin(x[wp.tid()]))
    y[wp.tid()] = wp.untile(t * t) * wp.tile_sum(t)[0] * wp.tile_max(t)[0]


def test_lanes_share_tangents(anywhere):
    wp.config.enable_cpu_blocks = True

    def work(x):
        wp.launch(shares, 6, [x, y := blank()], block_dim=3)
        return [y]

    assert all(assert_forward_mode_holds(work, [X]))


@wp.kernel
def distances(mesh: wp.uint64, points: wp.array[wp.vec3], found: wp.array[float]):
    i = wp.tid()
    query = wp.mesh_query_point_no_sign(mesh, points[i], 10.0)
    found[i] = wp.length_sq(wp.mesh_eval_position(mesh, query.face, query.u, query.v) - points[i])


def test_tangents_reach_the_points_of_a_mesh():
    meshes = []

    def work(corners, points):
        meshes.append(wp.Mesh(corners, wp.array([0, 1, 2], dtype=int)))
        wp.launch(distances, 2, [meshes[-1].id, points, found := wp.zeros(2, dtype=float, requires_grad=True)])
        return [found]

    inputs = [(np.eye(3), wp.vec3), (np.array([[0.6, 0.5, 0.7], [1.0, 0.9, -0.6]]), wp.vec3)]
    assert all(assert_forward_mode_holds(work, inputs, step=2e-3, tolerance=1e-2))


@wp.func
def sampled(x: wp.array[real], i: int, y: wp.array[real]):
    y[i] = wp.round(x[i]) * wp.round(x[i])


@wp.func_grad(sampled)
def sampled_gradient(x: wp.array[real], i: int, y: wp.array[real]):
    wp.adjoint[x][i] += 2.0 * x[i] * wp.adjoint[y][i]


@wp.func
def next_slot(counter: wp.array[int], slots: wp.array[int], i: int):
    slots[i] = wp.atomic_add(counter, 0, 1)
    return slots[i]


@wp.func_replay(next_slot)
def same_slot(counter: wp.array[int], slots: wp.array[int], i: int):
    return slots[i]


@wp.kernel
def declared(x: wp.array[real], counter: wp.array[int], slots: wp.array[int], y: wp.array[real], z: wp.array[real]):
    i = wp.tid()
    sampled(x[1:], i, y)
    z[next_slot(counter, slots, i)] = x[i] * x[i]


def test_declared_derivatives_of_functions_with_arrays_hold():
    x, y, z, counter, slots = differentiable(X), blank(5), blank(5), wp.zeros(1, dtype=int), wp.zeros(5, dtype=int)
    with wp.Tape() as tape:
        wp.launch(declared, 5, [x, counter, slots, y, z])
    tangents = tape.jvp({x: V})
    np.testing.assert_allclose(tangents[y].numpy(), (2 * X * V)[1:])
    np.testing.assert_allclose(tangents[z].numpy()[slots.numpy()], (2 * X * V)[:5])
    np.testing.assert_allclose(tape.hvp({y: np.ones(5)}, {x: V})[x].numpy(), [0, *2 * V[1:]])
    assert counter.list() == [5]


def recorded_cubes(x=None):
    x, loss = differentiable(X) if x is None else x, blank(1)
    with wp.Tape() as tape:
        wp.launch(cubes, len(x), [x, loss])
    return tape, x, loss


def test_results_are_mappings_that_later_calls_leave_alone():
    tape, x, loss = recorded_cubes()
    tape.backward(loss)
    first, product = tape.jvp({x: V}), tape.hvp(loss, {x: wp.array(V)})
    x.fill_(9.0)
    second = tape.hvp(loss, {x[:2]: [1.0, 0.0]})
    assert list(first) == [loss] and list(product) == [x] and x not in first
    np.testing.assert_allclose(first[loss].numpy(), 3 * X**2 @ V)
    np.testing.assert_allclose(product[x[3:]].numpy(), (6 * X * V)[3:])
    np.testing.assert_allclose(second[x].numpy(), 6 * X * np.eye(6)[0])
    np.testing.assert_allclose(x.grad.numpy(), 3 * X**2)


def test_later_calls_reuse_memory_that_no_result_holds(monkeypatch):
    tape, x, loss = recorded_cubes()
    kept, direction = tape.hvp(loss, {x: V})[x].numpy(), wp.ones(6, dtype=real)
    tape.hvp(loss, {x: direction})
    sizes, allocate = [], x.device.allocate
    monkeypatch.setattr(x.device, "allocate", lambda size: sizes.append(size) or allocate(size))
    np.testing.assert_allclose(tape.hvp(loss, {x: direction})[x].numpy(), 6 * X)
    np.testing.assert_allclose(kept, 6 * X * V)
    assert max(sizes, default=0) < X.nbytes


def test_later_calls_see_new_steps_and_new_gradients():
    tape, x, loss = recorded_cubes()
    first, other = tape.jvp({x: V})[loss].numpy(), wp.array(X)
    with tape:
        wp.launch(cubes, 6, [x, loss])
        wp.launch(cubes, 6, [other, loss])
    np.testing.assert_allclose(tape.jvp({x: V})[loss].numpy(), 2 * first)
    other.requires_grad = True
    np.testing.assert_allclose(tape.jvp({x: V, other: V})[loss].numpy(), 3 * first)


def test_an_array_without_a_gradient_has_a_tangent_but_passes_none_on():
    x, gap, refilled, loss = differentiable(X), wp.zeros(1, dtype=real), wp.zeros(6, dtype=real), blank(1)
    with wp.Tape() as tape:
        gap.zero_()
        wp.launch(cubes, 6, [x, gap])
        wp.launch(cubes, 1, [gap, loss])
        wp.launch(wave, 6, [x, refilled])
        refilled.zero_()
    tangents = tape.jvp({x: V})
    np.testing.assert_allclose(tangents[gap].numpy(), 3 * X**2 @ V)
    with pytest.raises(KeyError, match="requires_grad=True"):
        tangents[refilled]
    for ask in (lambda: tangents[loss], lambda: tape.hvp(loss, {x: V})):
        with pytest.raises(RuntimeError, match=r"argument 'total' of kernel 'cubes'.*requires_grad=True"):
            ask()


def test_a_copy_to_an_array_without_a_gradient_is_no_silent_zero():
    x, gap, loss = differentiable(X), wp.zeros(6, dtype=real), blank(1)
    with wp.Tape() as tape:
        wp.launch(wave, 6, [wp.array(X), gap])
        wp.copy(gap, wp.clone(x))
        wp.launch(cubes, 6, [gap, loss])
    assert gap not in tape.jvp({x: V})
    for ask in (lambda: tape.jvp({x: V})[loss], lambda: tape.hvp(loss, {x: V})):
        with pytest.raises(RuntimeError, match=r"destination of a copy.*requires_grad=True"):
            ask()


def test_an_array_without_a_gradient_has_no_tangent_after_work_that_is_not_recorded():
    x, stored, total = differentiable(X), wp.zeros(6, dtype=real), wp.zeros(1, dtype=real)
    with wp.Tape() as tape:
        wp.launch(cubes, 6, [x, total])
        wp.launch(wave, 6, [x, stored])
        wp.launch(wave, 6, [wp.array(X), stored], record_tape=False)
    assert list(tape.jvp({x: V})) == [total]
    total.zero_()
    with tape:
        wp.launch(cubes, 6, [x, total])
    assert not tape.jvp({x: V})


def test_a_seed_may_be_the_gradient_of_an_array_in_a_struct():
    x, y = differentiable(X), blank()
    with wp.Tape() as tape:
        wp.launch(in_structs, 6, [wp.array([Pair(x, y)], dtype=Pair), 0])
    y.grad.fill_(1.0)
    np.testing.assert_allclose(tape.hvp({y: y.grad}, {x: V})[x].numpy(), -np.sin(X) * V)


def test_products_follow_a_new_run():
    tape, x, loss = recorded_cubes()
    tape.backward(loss)
    tape.jvp({x: V})
    x.assign(2 * X)
    wp.launch(cubes, 6, [x, loss])
    np.testing.assert_allclose(tape.jvp({x: V})[loss].numpy(), 12 * X**2 @ V)
    np.testing.assert_allclose(tape.hvp(loss, {x: V})[x].numpy(), 12 * X * V)


def test_a_captured_tape_follows_the_branch_that_was_taken():
    x, loss, flag = differentiable(X), blank(1), wp.ones(1, dtype=int)
    with wp.ScopedCapture() as capture, wp.Tape() as tape:
        wp.capture_if(flag, lambda: wp.launch(cubes, 6, [x, loss]), lambda: wp.launch(cubes, 2, [x, loss]))
    for taken, count in ((1, 6), (0, 2)):
        flag.fill_(taken)
        wp.capture_launch(capture.graph)
        np.testing.assert_allclose(tape.jvp({x: V})[loss].numpy(), (3 * X**2 * V)[:count].sum())


def test_bad_requests_are_refused():
    tape, x, loss = recorded_cubes()
    for tangents, error, message in [
        ([V], TypeError, "a dict"),
        ({x: V[:2]}, ValueError, "type and size"),
        ({wp.array(X): V}, ValueError, "requires_grad"),
        ({differentiable(X): V}, ValueError, "no step"),
    ]:
        with pytest.raises(error, match=message):
            tape.jvp(tangents)
    with pytest.raises(ValueError, match="one number"):
        tape.hvp(x, {x: V})
    with wp.ScopedCapture(), pytest.raises(RuntimeError, match="outside the capture"):
        tape.hvp(loss, {x: V})
    tape.record_func(print, [x])
    with pytest.raises(RuntimeError, match=r"'print'.*record_func.*func_grad"):
        tape.jvp({x: V})


def test_a_snippet_that_is_given_a_tangent_array_is_refused():
    @wp.func_native("y[0] = x[0] * x[0];")
    def square(x: wp.array[real], y: wp.array[real]): ...

    @wp.kernel
    def squared(x: wp.array[real], y: wp.array[real]):
        square(x, y)

    with wp.Tape() as tape:
        wp.launch(squared, 1, [x := differentiable(X), blank()])
    with pytest.raises(wp.WarpCodegenError, match="snippet 'square'"):
        tape.jvp({x: V})


# Repeated products


@pytest.mark.parametrize("work", [swapped, copied, updated, in_order, extreme, with_history, held_fixed])
def test_repeated_products_are_replayed_and_give_the_same(work, monkeypatch):
    x = differentiable(X)
    with wp.Tape() as tape:
        y = work(x)[-1]

    def products(scale):
        return tape.jvp({x: scale * V})[y], tape.hvp({y: np.full(y.shape, scale)}, {x: V})[x]

    def check(found, scale):
        for result, once in zip(found, expected, strict=True):
            np.testing.assert_allclose(result.numpy(), scale * once, rtol=1e-12, atol=1e-14)

    expected = [result.numpy() for result in products(1.0)]
    for scale in range(2, 6):
        check(products(scale), scale)
    with monkeypatch.context() as patch:
        patch.delattr(TangentSweep, "run")
        check(kept := products(7.0), 7.0)
        assert kept[0].ptr
    for scale in range(2, 8):
        check(products(scale), scale)
    check(kept, 7.0)
    x.fill_(9.0)
    y.fill_(9.0)
    check(products(3.0), 3.0)


def test_a_replay_reads_a_large_tangent_where_it_lies():
    tape, x, loss = recorded_cubes(differentiable(np.ones(40_000)))
    v, other = wp.zeros_like(x), wp.ones_like(x)
    for scale in range(1, 7):
        v.fill_(scale)
        assert tape.jvp({x: v})[loss].list() == [120_000 * scale]
    assert tape.jvp({x: other})[loss].list() == [120_000]
    assert v.numpy().min() == 6


def test_replays_end_with_their_tape():
    tape, x, loss = recorded_cubes()
    for _ in range(5):
        product = tape.hvp(loss, {x: V})[x]
    history = weakref.ref(tape._history)
    del tape
    assert history() is None
    np.testing.assert_allclose(product.numpy(), 6 * X * V)


# A backward pass on another tape


def test_backward_inside_another_tape_gives_the_second_derivative(anywhere):
    inner, x, loss = recorded_cubes()
    penalty = blank(1)
    with wp.Tape() as outer:
        inner.backward(loss)
        wp.launch(cubes, 6, [x.grad, penalty])
    np.testing.assert_allclose(x.grad.numpy(), 3 * X**2)
    for _ in range(2):
        outer.zero()
        outer.backward(penalty)
        np.testing.assert_allclose(x.grad.numpy(), 27 * 6 * X**5)


def test_the_second_derivative_reaches_seeds_views_and_earlier_work():
    start, x, weight, loss = differentiable(X), blank(), differentiable([2.0]), blank(1)
    with wp.Tape() as outer:
        wp.copy(x, start)
    with wp.Tape() as inner:
        wp.launch(cubes, 3, [x[::2], loss])
    with outer:
        inner.backward(grads={loss: weight})
    inner.zero()
    outer.backward(grads={x.grad: wp.array(V)})
    np.testing.assert_allclose(start.grad.numpy(), 12 * X * V * [1, 0, 1, 0, 1, 0])
    np.testing.assert_allclose(weight.grad.numpy(), (3 * X**2 * V)[::2].sum())


def test_a_third_tape_is_refused():
    inner, _, loss = recorded_cubes()
    with wp.Tape() as outer:
        inner.backward(loss)
    with wp.Tape(), pytest.raises(RuntimeError, match="another tape's backward"):
        outer.backward()


# gradcheck


@wp.func
def careless(x: real):
    return x * x * x


@wp.func_grad(careless)
def careless_gradient(x: real, adjoint: real):
    wp.adjoint[x] += 3.0 * x * wp.round(x * 1e12) * 1e-12 * adjoint  # right, but with a wrong derivative


@wp.kernel
def carelessly(x: wp.array[real], y: wp.array[real]):
    y[wp.tid()] = careless(x[wp.tid()])


def test_gradcheck_checks_both(capsys, monkeypatch):
    both = {"forward_mode": True, "second_order": True}
    assert wp.autograd.gradcheck(wave, 6, [differentiable(X)], [blank()], **both)
    assert "hvp" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"fails its check: the derivative of scalar . of 'x.grad'"):
        wp.autograd.gradcheck(carelessly, 6, [differentiable(X)], [blank()], **both)
    jvp = wp.Tape.jvp
    monkeypatch.setattr(wp.Tape, "jvp", lambda tape, given: jvp(tape, {x: 2 * v.numpy() for x, v in given.items()}))
    with pytest.raises(ValueError, match="in forward mode"):
        wp.autograd.gradcheck(wave, 6, [differentiable(X)], [blank()], forward_mode=True)
