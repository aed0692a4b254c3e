"""Compares a tape's gradient with finite differences of the same work."""

import numpy as np

import treadle as wp
from treadle._core.runtime.tape.forward.second_tangents import SecondTangentSweep
from treadle._core.runtime.tape.forward.steps import Steps


def differentiable(values, dtype=wp.float64):
    return wp.array(values, dtype=dtype, requires_grad=True)


def assert_matches_differences(work, inputs, directions=3, step=1e-6, tolerance=1e-5, seed=0):
    """`work(*arrays)` gives a list of output arrays. It may overwrite its inputs, which are NumPy arrays here.

    An input may come as `(values, dtype)`.
    """
    random = np.random.default_rng(seed)
    inputs = [given if isinstance(given, tuple) else (given, wp.float64) for given in inputs]
    arrays = [differentiable(*given) for given in inputs]
    with wp.Tape() as tape:
        outputs = work(*arrays)
    results = [wp.clone(output).numpy() for output in outputs]
    weights = [random.uniform(0.5, 1.5, result.shape) for result in results]
    tape.backward(grads={out: wp.array(w, dtype=out.dtype) for out, w in zip(outputs, weights, strict=True)})
    for output, result in zip(outputs, results, strict=True):
        np.testing.assert_array_equal(wp.clone(output).numpy(), result, "the backward pass changed an output")

    def loss(moves, scale):
        moved = [differentiable(values + scale * move, t) for (values, t), move in zip(inputs, moves, strict=True)]
        return sum((out.numpy() * w).sum() for out, w in zip(work(*moved), weights, strict=True))

    slopes = []
    for _ in range(directions):
        moves = [random.normal(size=np.shape(values)) for values, _ in inputs]
        slopes.append(sum((held.grad.numpy() * move).sum() for held, move in zip(arrays, moves, strict=True)))
        expected = (loss(moves, step) - loss(moves, -step)) / (2 * step)
        np.testing.assert_allclose(slopes[-1], expected, rtol=tolerance, atol=tolerance, equal_nan=False)
    return slopes


def assert_forward_mode_holds(work, inputs, step=1e-6, tolerance=1e-5, seed=0, twice=False):
    """As `assert_matches_differences`, for `jvp` and `hvp`. Gives a first and a second directional derivative.

    `twice` also checks forward mode over forward mode, which only operators use.
    """
    random = np.random.default_rng(seed)
    inputs = [given if isinstance(given, tuple) else (given, wp.float64) for given in inputs]
    moves, others = ([random.normal(size=np.shape(values)) for values, _ in inputs] for _ in range(2))

    def record(scale):
        arrays = [differentiable(values + scale * move, t) for (values, t), move in zip(inputs, moves, strict=True)]
        with wp.Tape() as tape:
            outputs = work(*arrays)
        weights = np.random.default_rng(seed)
        seeds = {y: wp.array(weights.uniform(0.5, 1.5, wp.clone(y).numpy().shape), dtype=y.dtype) for y in outputs}
        return tape, arrays, seeds

    def state(arrays):
        return [np.array(part.list()) for held in arrays for part in (held, held.grad)]

    def dot(first, second):
        return sum((np.asarray(a.numpy(), np.float64) * b).sum() for a, b in zip(first, second, strict=True))

    tape, arrays, seeds = record(0)
    before = state([*arrays, *seeds])
    along, across = (dict(zip(arrays, each, strict=True)) for each in (moves, others))
    tangents, products, transposed = tape.jvp(along), tape.hvp(seeds, along), tape.hvp(seeds, across)
    for old, new in zip(before, state([*arrays, *seeds]), strict=True):
        np.testing.assert_array_equal(new, old, "forward mode changed an array or a gradient")
    close = {"rtol": tolerance, "atol": tolerance, "equal_nan": False}
    curvature = dot([products[x] for x in arrays], others)
    np.testing.assert_allclose(curvature, dot([transposed[x] for x in arrays], moves), err_msg="symmetry", **close)
    if twice:
        first, second = ({x.grad: wp.array(move, x.dtype) for x, move in each.items()} for each in (along, across))
        sweep = SecondTangentSweep(Steps(tape.launches, tape._history, [*arrays, *seeds]), second)
        sweep.seed(first)
        sweep.run()
        bent = dot([sweep.second.shadows.view(y.grad) for y in seeds], [weights.numpy() for weights in seeds.values()])
        np.testing.assert_allclose(bent, curvature, err_msg="second tangents", **close)
    moved = [tangents.get(y, wp.array(along[y], y.dtype) if y in along else None) for y in seeds]
    slope = dot(moved, [weights.numpy() for weights in seeds.values()])
    tape.backward(grads=seeds)
    np.testing.assert_allclose(slope, dot([x.grad for x in arrays], moves), err_msg="dot products", **close)
    sides = []
    for scale in (step, -step):
        tape, moved_arrays, moved_seeds = record(scale)
        values = [wp.clone(y).numpy() for y in moved_seeds]
        tape.backward(grads=moved_seeds)
        sides.append([*values, *(x.grad.numpy() for x in moved_arrays)])
    for number, (found, above, below) in enumerate(zip([*moved, *(products[x] for x in arrays)], *sides, strict=True)):
        what = "a tangent" if number < len(moved) else "a product with the Hessian"
        np.testing.assert_allclose(found.numpy(), (above - below) / (2 * step), err_msg=what, **close)
    return slope, curvature
