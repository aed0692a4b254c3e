"""Twelve kernels of the kinds that Warp's users write most, each with an answer from NumPy."""

import numpy as np
from harness import CONTENDER, Case, compare, launcher, require_kernels, uniform, workload, wp

TILE = 32
ROW = 256


@wp.kernel
def saxpy_kernel(a: float, x: wp.array[float], y: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = a * x[i] + y[i]


@workload
def saxpy():
    """Bound by memory."""
    n = 1 << 24
    x, y = uniform(1, n), uniform(2, n)
    args = [2.5, wp.array(x), wp.array(y), wp.zeros(n, dtype=float)]
    return compare(launcher(saxpy_kernel, n, args), args[3].numpy, lambda: 2.5 * x + y)


@wp.kernel
def waves_kernel(x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    v = x[i]
    out[i] = wp.exp(-v * v) * wp.sin(7.0 * v) + wp.log(1.0 + v) * wp.cos(v) + wp.tanh(v)


def waves_numpy(v):
    return np.exp(-v * v) * np.sin(7 * v) + np.log(1 + v) * np.cos(v) + np.tanh(v)


@workload
def waves():
    """Transcendental functions."""
    n = 1 << 21
    x = uniform(3, n, 0.0, 3.0)
    args = [wp.array(x), wp.zeros(n, dtype=float)]
    return compare(launcher(waves_kernel, n, args), args[1].numpy, lambda: waves_numpy(x.astype(float)), 1e-6)


@wp.kernel
def mandelbrot_kernel(scale: float, limit: int, out: wp.array2d[int]):
    row, col = wp.tid()
    c = wp.vec2(float(col) * scale - 2.0, float(row) * scale - 1.25)
    z = wp.vec2()
    count = int(0)
    while count < limit:
        if wp.length_sq(z) > 4.0:
            break
        z = wp.vec2(z[0] * z[0] - z[1] * z[1], 2.0 * z[0] * z[1]) + c
        count += 1
    out[row, col] = count


@workload
def mandelbrot():
    """A loop that each thread leaves at its own time."""
    n, limit = 768, 200
    out = wp.zeros((n, n), dtype=int)

    def expected():
        axis = np.arange(n) * (2.5 / n)
        c = (axis[None, :] - 2.0) + 1j * (axis[:, None] - 1.25)
        z, count = np.zeros_like(c), np.zeros((n, n))
        for _ in range(limit):
            live = np.abs(z) <= 2.0
            z = np.where(live, z * z + c, z)
            count += live
        return count

    return compare(launcher(mandelbrot_kernel, (n, n), [2.5 / n, limit, out]), out.numpy, expected, 2e-2)


@wp.kernel
def nbody_kernel(pos: wp.array[wp.vec3], mass: wp.array[float], acc: wp.array[wp.vec3]):
    i = wp.tid()
    p = pos[i]
    a = wp.vec3()
    for j in range(pos.shape[0]):
        d = pos[j] - p
        r2 = wp.dot(d, d) + 0.01
        a += d * (mass[j] / (r2 * wp.sqrt(r2)))
    acc[i] = a


@workload
def nbody():
    """An inner loop whose loads are the same for every thread."""
    n = 3072
    pos, mass = uniform(4, (n, 3)), uniform(5, n)
    args = [wp.array(pos, dtype=wp.vec3), wp.array(mass), wp.zeros(n, dtype=wp.vec3)]

    def expected():
        d = pos[None].astype(float) - pos[:, None]
        return (d * (mass / ((d * d).sum(-1) + 0.01) ** 1.5)[..., None]).sum(1)

    return compare(launcher(nbody_kernel, n, args), args[2].numpy, expected)


@wp.func
def clamped(u: wp.array3d[float], i: int, j: int, k: int):
    return u[wp.clamp(i, 0, u.shape[0] - 1), wp.clamp(j, 0, u.shape[1] - 1), wp.clamp(k, 0, u.shape[2] - 1)]


@wp.kernel
def stencil_kernel(u: wp.array3d[float], out: wp.array3d[float]):
    i, j, k = wp.tid()
    around = clamped(u, i - 1, j, k) + clamped(u, i + 1, j, k) + clamped(u, i, j - 1, k)
    around += clamped(u, i, j + 1, k) + clamped(u, i, j, k - 1) + clamped(u, i, j, k + 1)
    out[i, j, k] = 0.4 * u[i, j, k] + 0.1 * around


@workload
def stencil():
    """Seven points in 3-D, clamped at the edges."""
    u = uniform(6, (150, 150, 150))
    args = [wp.array(u), wp.zeros(u.shape, dtype=float)]

    def expected():
        p = np.pad(u, 1, mode="edge")
        around = sum(np.roll(p, step, axis) for axis in range(3) for step in (-1, 1))
        return 0.4 * u + 0.1 * around[1:-1, 1:-1, 1:-1]

    return compare(launcher(stencil_kernel, u.shape, args), args[1].numpy, expected)


@wp.kernel
def springs_kernel(pos: wp.array[wp.vec3], ends: wp.array2d[int], rest: float, force: wp.array[wp.vec3]):
    s = wp.tid()
    i = ends[s, 0]
    j = ends[s, 1]
    d = pos[j] - pos[i]
    f = wp.normalize(d) * (wp.length(d) - rest)
    wp.atomic_add(force, i, f)
    wp.atomic_sub(force, j, f)


@workload
def springs():
    """Cloth: gathers, then atomic scatters."""
    side = 512
    grid = np.arange(side * side, dtype=np.int32).reshape(side, side)
    right = np.stack([grid[:, :-1], grid[:, 1:]], -1).reshape(-1, 2)
    down = np.stack([grid[:-1], grid[1:]], -1).reshape(-1, 2)
    ends = np.concatenate([right, down])
    ends = ends[np.argsort(ends[:, 0], kind="stable")]
    pos = uniform(7, (side * side, 3))
    args = [wp.array(pos, dtype=wp.vec3), wp.array(ends), 0.1, wp.zeros(len(pos), dtype=wp.vec3)]

    run = launcher(springs_kernel, len(ends), args, clear=args[3])

    def expected():
        d = pos[ends[:, 1]].astype(float) - pos[ends[:, 0]]
        f = d * (1 - 0.1 / np.linalg.norm(d, axis=1, keepdims=True))
        total = np.zeros(pos.shape)
        np.add.at(total, ends[:, 0], f)
        np.subtract.at(total, ends[:, 1], f)
        return total

    return compare(run, args[3].numpy, expected)


@wp.kernel
def loss_kernel(x: wp.array[float], y: wp.array[float], loss: wp.array[float]):
    i = wp.tid()
    d = x[i] - y[i]
    wp.atomic_add(loss, 0, d * d)


@workload
def loss():
    """Every thread adds to one address."""
    n = 1 << 21
    x, y = uniform(8, n), uniform(9, n)
    args = [wp.array(x), wp.array(y), wp.zeros(1, dtype=float)]

    run = launcher(loss_kernel, n, args, clear=args[2])

    return compare(run, args[2].numpy, lambda: [((x - y).astype(float) ** 2).sum()], 1e-2)


@wp.struct
class Bodies:
    rotation: wp.array[wp.quat]
    inertia: wp.array[wp.mat33]
    torque: wp.array[wp.vec3]


@wp.kernel
def rigid_kernel(bodies: Bodies, spin: wp.array[wp.vec3]):
    i = wp.tid()
    r = wp.quat_to_matrix(wp.normalize(bodies.rotation[i]))
    spin[i] = wp.inverse(r * bodies.inertia[i] * wp.transpose(r)) * bodies.torque[i]


@workload
def rigid():
    """Quaternions and 3x3 matrices, stored element by element."""
    n = 1 << 19
    q, torque = uniform(10, (n, 4), 0.1, 1.0), uniform(11, (n, 3))
    inertia = uniform(12, (n, 3, 3), 0.0, 0.2) + np.eye(3, dtype=np.float32)
    bodies = Bodies()
    bodies.rotation = wp.array(q, dtype=wp.quat)
    bodies.inertia = wp.array(inertia, dtype=wp.mat33)
    bodies.torque = wp.array(torque, dtype=wp.vec3)
    spin = wp.zeros(n, dtype=wp.vec3)

    def expected():
        unit = q / np.linalg.norm(q.astype(float), axis=1, keepdims=True)
        k = np.cross(np.eye(3), unit[:, None, :3])
        r = np.eye(3) + 2 * unit[:, 3, None, None] * k + 2 * k @ k
        return np.linalg.solve(r @ inertia @ r.transpose(0, 2, 1), torque[..., None])[..., 0]

    return compare(launcher(rigid_kernel, n, [bodies, spin]), spin.numpy, expected)


@wp.kernel
def gemm_kernel(a: wp.array2d[float], b: wp.array2d[float], c: wp.array2d[float]):
    i, j = wp.tid()
    total = wp.tile_zeros(shape=(TILE, TILE), dtype=float)
    for k in range(a.shape[1] // TILE):
        left = wp.tile_load(a, shape=(TILE, TILE), offset=(i * TILE, k * TILE))
        right = wp.tile_load(b, shape=(TILE, TILE), offset=(k * TILE, j * TILE))
        wp.tile_matmul(left, right, total)
    wp.tile_store(c, total, offset=(i * TILE, j * TILE))


@workload
def tile_gemm():
    """A tiled matrix product."""
    n = 512
    a, b = uniform(13, (n, n)), uniform(14, (n, n))
    args = [wp.array(a), wp.array(b), wp.zeros((n, n), dtype=float)]
    return compare(
        launcher(gemm_kernel, [n // TILE] * 2, args, block_dim=64),
        args[2].numpy,
        lambda: a.astype(float) @ b,
    )


@wp.kernel
def softmax_kernel(x: wp.array2d[float], out: wp.array2d[float]):
    i = wp.tid()
    row = wp.tile_load(x[i], shape=ROW)
    e = wp.tile_map(wp.exp, row - wp.tile_broadcast(wp.tile_max(row), shape=(ROW,)))
    wp.tile_store(out[i], e * (1.0 / wp.tile_sum(e)[0]))


@workload
def tile_softmax():
    """Tile maps and reductions."""
    x = uniform(15, (8192, ROW), -4.0, 4.0)
    args = [wp.array(x), wp.zeros(x.shape, dtype=float)]
    return compare(
        launcher(softmax_kernel, [len(x)], args, block_dim=64),
        args[1].numpy,
        lambda: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    )


@wp.kernel(module="unique")
def compact_kernel(x: wp.array[float], count: wp.array[int], out: wp.array[float]):
    block, lane = wp.tid()
    v = x[block * ROW + lane]
    keep = wp.where(v > 0.5, 1, 0)
    flags = wp.tile(keep)
    slot = wp.untile(wp.tile_scan_exclusive(flags))
    kept = wp.tile_sum(flags)[0]
    start = int(0)
    if lane == 0:
        start = wp.atomic_add(count, 0, kept)
    base = wp.untile(wp.tile_from_thread(shape=ROW, value=start, thread_idx=0))
    if keep == 1:
        out[base + slot] = v


@workload
def block_compact():
    """Lanes that cooperate: stream compaction with CPU blocks on."""
    require_kernels()
    n = 1 << 18
    x = uniform(16, n)
    args = [wp.array(x), wp.zeros(1, dtype=int), wp.zeros(n, dtype=float)]

    launch = launcher(compact_kernel, [n // ROW], args, clear=args[1], block_dim=ROW)

    def run():
        wp.config.enable_cpu_blocks = True
        launch()
        wp.config.enable_cpu_blocks = False

    return compare(run, lambda: np.sort(args[2].numpy()[: args[1].numpy()[0]]), lambda: np.sort(x[x > 0.5]))


@wp.kernel
def fit_kernel(x: wp.array[float], w: wp.array[float], total: wp.array[float]):
    i = wp.tid()
    v = wp.tanh(w[0] * x[i] + w[1])
    wp.atomic_add(total, 0, v * v)


@workload
def backward():
    """A taped launch and its gradient, per element and into shared weights."""
    require_kernels()
    n = 1 << 20
    x0 = uniform(17, n, -1.0, 1.0)
    x = wp.array(x0, requires_grad=True)
    w = wp.array([1.5, 0.25], dtype=float, requires_grad=True)
    total = wp.zeros(1, dtype=float, requires_grad=True)

    def taped():
        with wp.Tape() as tape:
            wp.launch(fit_kernel, n, [x, w, total])
        tape.backward(total)

    def exported():
        forward(*tensors[:3])
        reverse(*tensors)

    if CONTENDER == "export":
        import with_export

        library = with_export.library_of(fit_kernel, backward=True)
        forward, reverse = library["fit_kernel"], library["fit_kernel_backward"]
        tensors = with_export.tensors([x, w, total, x.grad, w.grad, wp.ones(1)])
    both_passes = exported if CONTENDER == "export" else taped

    def run():
        x.grad.zero_()
        w.grad.zero_()
        both_passes()

    def check():
        run()
        v = np.tanh(1.5 * x0.astype(float) + 0.25)
        d = 2 * v * (1 - v * v)
        np.testing.assert_allclose(x.grad.numpy(), 1.5 * d, atol=1e-5)
        np.testing.assert_allclose(w.grad.numpy(), [(d * x0).sum(), d.sum()], rtol=2e-3)

    return Case(run, check)
