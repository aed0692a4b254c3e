"""Time forward mode and second derivatives: beside the function and its gradient, and beside Warp's jets and JAX.

The subject is a Neo-Hookean solid of 100,000 tetrahedra. Each part has a process of its own, and an empty cache.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np

COUNT, MU, LAMBDA = 100_000, 1.0, 4.0
PART = sys.argv[2] if sys.argv[1:2] == ["--child"] else ""
wp = importlib.import_module("warp" if PART == "warp" else "treadle")
mat12 = wp.types.matrix((12, 12), float)


@wp.func
def energy(a: Any, b: Any, c: Any, d: Any, unrest: wp.mat33):
    """In columns, since Warp's jets of the second order have no matrices."""
    p, q, r = b - a, c - a, d - a
    f = p * unrest[0, 0] + q * unrest[1, 0] + r * unrest[2, 0]
    g = p * unrest[0, 1] + q * unrest[1, 1] + r * unrest[2, 1]
    h = p * unrest[0, 2] + q * unrest[1, 2] + r * unrest[2, 2]
    swelling = wp.log(wp.dot(f, wp.cross(g, h)))
    stretch = wp.length_sq(f) + wp.length_sq(g) + wp.length_sq(h)
    return 0.5 * MU * (stretch - 3.0) - MU * swelling + 0.5 * LAMBDA * swelling * swelling


def solid():
    """Points, the corners of each tetrahedron, and the inverse of its edges at rest. Neighbours share three points."""
    turn = np.arange(COUNT + 3)
    rest = np.stack([np.cos(2.3 * turn), np.sin(2.3 * turn), 0.6 * (turn % 64)], axis=1)
    corners = (np.arange(COUNT) // 61 * 64 + np.arange(COUNT) % 61)[:, None] % (COUNT // 64 * 64) + np.arange(4)
    unrest = np.linalg.inv((rest[corners[:, 1:]] - rest[corners[:, :1]]).swapaxes(1, 2))
    points = rest + np.random.default_rng(0).uniform(-0.05, 0.05, rest.shape)
    return points.astype(np.float32), corners.astype(np.int32), unrest.astype(np.float32)


def expected_hessian(points, unrest):
    """Of one tetrahedron, by the formula."""
    shape = np.vstack([-unrest.sum(0), unrest]).astype(np.float64)
    deformation = points.T @ shape
    pull = shape @ np.linalg.inv(deformation)
    crossed = (MU - LAMBDA * np.log(np.linalg.det(deformation))) * np.einsum("aj,bi->aibj", pull, pull)
    return MU * np.kron(shape @ shape.T, np.eye(3)) + (crossed + LAMBDA * np.multiply.outer(pull, pull)).reshape(12, 12)


def best(run, repeats=12):
    run()
    samples = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return min(samples)


def time_hessians(run, result, repeats=12):
    start = time.perf_counter()
    run()
    first = time.perf_counter() - start
    points, corners, unrest = solid()
    for t in (0, COUNT // 3, COUNT - 1):
        expected = expected_hessian(points[corners[t]], unrest[t])
        np.testing.assert_allclose(result()[t], expected, atol=1e-3 * np.abs(expected).max())
    return {"Hessians": best(run, repeats), "Hessians, first call": first}


def arrays(requires_grad=False):
    points, corners, unrest = solid()
    x = wp.array(points, dtype=wp.vec3, requires_grad=requires_grad)
    return [x, wp.array(corners, dtype=wp.vec4i), wp.array(unrest, dtype=wp.mat33)]


def with_kernel(kernel, repeats):
    args = [*arrays(), wp.zeros(COUNT, dtype=mat12)]
    return time_hessians(lambda: wp.launch(kernel, COUNT, args), args[-1].numpy, repeats)


def treadle_hessians():
    @wp.kernel
    def hessians(x: wp.array[wp.vec3], corners: wp.array[wp.vec4i], unrest: wp.array[wp.mat33], out: wp.array[mat12]):
        t = wp.tid()
        a, b, c, d = corners[t]
        out[t] = wp.hessian(energy, argnums=(0, 1, 2, 3))(x[a], x[b], x[c], x[d], unrest[t])

    return with_kernel(hessians, 12)


def warp_hessians():
    jets = wp.JetSpace2((wp.vec3,) * 4)

    @wp.kernel(enable_backward=False)
    def hessians(x: wp.array[wp.vec3], corners: wp.array[wp.vec4i], unrest: wp.array[wp.mat33], out: wp.array[mat12]):
        t = wp.tid()
        at = corners[t]
        a, b, c, d = jets.seed(x[at[0]], x[at[1]], x[at[2]], x[at[3]])
        out[t] = energy(a, b, c, d, unrest[t]).hess

    return with_kernel(hessians, 1)


def jax_hessians():
    import jax
    from jax import numpy as jnp

    def jax_energy(flat, unrest):
        points = flat.reshape(4, 3)
        f, g, h = unrest.T @ (points[1:] - points[0])
        swelling, stretch = jnp.log(f @ jnp.cross(g, h)), f @ f + g @ g + h @ h
        return 0.5 * MU * (stretch - 3.0) - MU * swelling + 0.5 * LAMBDA * swelling * swelling

    points, corners, unrest = solid()
    args = jnp.asarray(points[corners].reshape(-1, 12)), jnp.asarray(unrest)
    hessians = jax.jit(jax.vmap(jax.hessian(jax_energy)))
    return time_hessians(lambda: hessians(*args).block_until_ready(), lambda: np.asarray(hessians(*args)), 4)


def products():
    @wp.kernel
    def total(x: wp.array[wp.vec3], corners: wp.array[wp.vec4i], unrest: wp.array[wp.mat33], out: wp.array[float]):
        t = wp.tid()
        a, b, c, d = corners[t]
        out[0] += energy(x[a], x[b], x[c], x[d], unrest[t])

    @wp.kernel
    def with_slope(
        x: wp.array[wp.vec3],
        corners: wp.array[wp.vec4i],
        unrest: wp.array[wp.mat33],
        v: wp.array[wp.vec3],
        out: wp.array[wp.vec2],
    ):
        t = wp.tid()
        a, b, c, d = corners[t]
        value, slope = wp.jvp(energy)((x[a], x[b], x[c], x[d], unrest[t]), (v[a], v[b], v[c], v[d], None))
        out[0] += wp.vec2(value, slope)

    args, loss, both = arrays(True), wp.zeros(1, dtype=float, requires_grad=True), wp.zeros(1, dtype=wp.vec2)
    x, v = args[0], wp.array(np.random.default_rng(1).uniform(-1, 1, (COUNT + 3, 3)), dtype=wp.vec3)
    with wp.Tape() as tape:
        wp.launch(total, COUNT, [*args, loss])
    tape.backward(loss)
    wp.launch(with_slope, COUNT, [*args, v, both])
    slope = np.vdot(x.grad.numpy().astype(np.float64), v.numpy())
    np.testing.assert_allclose([tape.jvp({x: v})[loss].numpy()[0], both.numpy()[0, 1]], slope, rtol=1e-2)
    points, corners, unrest = solid()
    around = np.flatnonzero((corners == 5).any(1))
    rows = [
        (expected_hessian(points[corners[t]], unrest[t]) @ v.numpy()[corners[t]].ravel()).reshape(4, 3)[corners[t] == 5]
        for t in around
    ]
    np.testing.assert_allclose(tape.hvp(loss, {x: v})[x].numpy()[5], sum(rows)[0], rtol=1e-2)
    return {
        "the energy": best(lambda: wp.launch(total, COUNT, [*args, loss]), 40),
        "wp.jvp": best(lambda: wp.launch(with_slope, COUNT, [*args, v, both]), 40),
        "tape.jvp": best(lambda: tape.jvp({x: v}), 40),
        "tape.backward": best(lambda: tape.backward(loss), 40),
        "tape.hvp": best(lambda: tape.hvp(loss, {x: v}), 40),
    }


PARTS = {"products": products, "treadle": treadle_hessians, "warp": warp_hessians, "jax": jax_hessians}
RATIOS = [
    (("products", "wp.jvp"), ("products", "the energy"), "the aim is at most 3"),
    (("products", "tape.jvp"), ("products", "the energy"), "the aim is at most 3"),
    (("products", "tape.hvp"), ("products", "tape.backward"), "the aim is at most 4"),
    (("warp", "Hessians"), ("treadle", "Hessians"), "the aim is at least 10"),
    (("jax", "Hessians"), ("treadle", "Hessians"), "the aim is more than 1"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parts = parser.parse_args().parts or PARTS
    for unknown in set(parts) - PARTS.keys():
        parser.error(f"there is no part '{unknown}'")
    times = {}
    for part in parts:
        output = subprocess.check_output([sys.executable, __file__, "--child", part])
        for name, seconds in json.loads(output.splitlines()[-1]).items():
            times[part, name] = seconds
            print(f"{part:10}{name:24}{1e3 * seconds:12.3f} ms", flush=True)
    for first, second, target in RATIOS:
        if first in times and second in times:
            print(f"{' '.join(first):24} / {' '.join(second):24}{times[first] / times[second]:8.1f}x   ({target})")


if __name__ == "__main__" and PART:
    with tempfile.TemporaryDirectory() as folder:
        wp.config.kernel_cache_dir = folder
        wp.set_device("cpu")
        print(json.dumps(PARTS[PART]()))
elif __name__ == "__main__":
    main()
