"""Images, grids, finance and particles: work in which neighbouring threads do much the same."""

import math

import numpy as np
from harness import compare, integers, launcher, require_kernels, uniform, workload, wp


@wp.kernel
def blur_kernel(image: wp.array2d[wp.vec3], radius: int, out: wp.array2d[wp.vec3]):
    row, col = wp.tid()
    total = wp.vec3()
    count = float(0.0)
    for y in range(row - radius, row + radius + 1):
        for x in range(col - radius, col + radius + 1):
            if y >= 0 and y < image.shape[0] and x >= 0 and x < image.shape[1]:
                total += image[y, x]
                count += 1.0
    out[row, col] = total / count


@workload
def blur():
    """A window of run-time size over colour pixels, guarded at the edges."""
    image = uniform(20, (600, 800, 3))
    args = [wp.array(image, dtype=wp.vec3), 2, wp.zeros((600, 800), dtype=wp.vec3)]

    def window_sums(values):
        padded = np.pad(values, ((2, 2), (2, 2), (0, 0)))
        return sum(padded[y : y + 600, x : x + 800] for y in range(5) for x in range(5))

    run = launcher(blur_kernel, (600, 800), args)
    return compare(run, args[2].numpy, lambda: window_sums(image) / window_sums(np.ones_like(image)))


@wp.kernel
def life_kernel(cells: wp.array2d[wp.uint8], out: wp.array2d[wp.uint8]):
    row, col = wp.tid()
    height = cells.shape[0]
    width = cells.shape[1]
    alive = int(0)
    for dy in range(-1, 2):
        for dx in range(-1, 2):
            alive += int(cells[(row + dy + height) % height, (col + dx + width) % width])
    out[row, col] = wp.uint8(wp.where(alive == 3 or (alive == 4 and int(cells[row, col]) == 1), 1, 0))


@workload
def life():
    """Bytes on a torus: indices wrap with a remainder."""
    cells = integers(21, (1000, 1500), 2).astype(np.uint8)
    args = [wp.array(cells), wp.zeros(cells.shape, dtype=wp.uint8)]

    def expected():
        alive = sum(np.roll(cells, (dy, dx), (0, 1)) for dy in (-1, 0, 1) for dx in (-1, 0, 1))
        return (alive == 3) | ((alive == 4) & (cells == 1))

    return compare(launcher(life_kernel, cells.shape, args), args[1].numpy, expected, 0)


@wp.kernel
def flat_heat_kernel(u: wp.array[float], width: int, height: int, out: wp.array[float]):
    i = wp.tid()
    x = i % width
    y = i // width
    if x == 0 or y == 0 or x == width - 1 or y == height - 1:
        return
    out[i] = 0.25 * (u[y * width + x - 1] + u[y * width + x + 1] + u[(y - 1) * width + x] + u[(y + 1) * width + x])


@workload
def flat_heat():
    """A 2-D stencil on a flat array, with the coordinates found by division."""
    u = uniform(22, (1200, 1400))
    args = [wp.array(u.ravel()), 1400, 1200, wp.zeros(u.size, dtype=float)]
    expected = np.pad(0.25 * (u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1]), 1)
    return compare(launcher(flat_heat_kernel, u.size, args), args[3].numpy, expected.ravel)


@wp.kernel
def transpose_kernel(a: wp.array2d[float], out: wp.array2d[float]):
    i, j = wp.tid()
    out[j, i] = a[i, j]


@workload
def transpose():
    """Stores that stride."""
    a = uniform(23, (1500, 1300))
    args = [wp.array(a), wp.zeros(a.T.shape, dtype=float)]
    return compare(launcher(transpose_kernel, a.shape, args), args[1].numpy, lambda: a.T, 0)


@wp.kernel
def matmul_kernel(a: wp.array2d[float], b: wp.array2d[float], c: wp.array2d[float]):
    i, j = wp.tid()
    total = float(0.0)
    for k in range(a.shape[1]):
        total += a[i, k] * b[k, j]
    c[i, j] = total


@workload
def matmul():
    """A matrix product without tiles."""
    a, b = uniform(24, (300, 300)), uniform(25, (300, 300))
    args = [wp.array(a), wp.array(b), wp.zeros(a.shape, dtype=float)]
    return compare(launcher(matmul_kernel, a.shape, args), args[2].numpy, lambda: a.astype(float) @ b)


@wp.kernel
def matvec_kernel(a: wp.array2d[float], x: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    total = float(0.0)
    for k in range(a.shape[1]):
        total += a[i, k] * x[k]
    out[i] = total


@workload
def matvec():
    """Each thread runs along its own row."""
    a, x = uniform(26, (2000, 2000)), uniform(27, 2000)
    args = [wp.array(a), wp.array(x), wp.zeros(2000, dtype=float)]
    return compare(launcher(matvec_kernel, 2000, args), args[2].numpy, lambda: a.astype(float) @ x)


@wp.func
def normal_cdf(x: wp.float64):
    return wp.float64(0.5) * (wp.float64(1.0) + wp.erf(x * wp.float64(0.7071067811865476)))


@wp.kernel
def options_kernel(
    spot: wp.array[wp.float64], years: wp.array[wp.float64], rate: wp.float64, price: wp.array[wp.float64]
):
    i = wp.tid()
    spread = wp.float64(0.25) * wp.sqrt(years[i])
    d = (wp.log(spot[i]) + rate * years[i]) / spread + wp.float64(0.5) * spread
    price[i] = spot[i] * normal_cdf(d) - wp.exp(-rate * years[i]) * normal_cdf(d - spread)


@workload
def options():
    """Black-Scholes prices in float64."""
    n = 1 << 19
    spot, years = uniform(28, n, 0.5, 2.0).astype(float), uniform(29, n, 0.1, 3.0).astype(float)
    args = [wp.array(spot), wp.array(years), 0.03, wp.zeros(n, dtype=wp.float64)]

    def expected():
        spread = 0.25 * np.sqrt(years)
        d = (np.log(spot) + 0.03 * years) / spread + 0.5 * spread
        cdf = np.vectorize(lambda x: 0.5 * math.erfc(-x / math.sqrt(2)))
        return spot * cdf(d) - np.exp(-0.03 * years) * cdf(d - spread)

    return compare(launcher(options_kernel, n, args), args[3].numpy, expected, 1e-7)


@wp.kernel
def random_walk_kernel(seed: int, steps: int, ends: wp.array[float]):
    i = wp.tid()
    state = wp.rand_init(seed, i)
    x = float(0.0)
    for _ in range(steps):
        x += wp.randn(state)
    ends[i] = x


@workload
def random_walk():
    """Monte Carlo. The check is of the variance."""
    args = [7, 32, wp.zeros(1 << 16, dtype=float)]
    return compare(launcher(random_walk_kernel, 1 << 16, args), lambda: args[2].numpy().var(), lambda: 32.0, 0.03)


@wp.struct
class Particle:
    position: wp.vec3
    velocity: wp.vec3
    mass: float
    bounces: int


@wp.kernel
def particles_kernel(before: wp.array[Particle], dt: float, after: wp.array[Particle]):
    i = wp.tid()
    p = before[i]
    p.velocity = p.velocity + wp.vec3(0.0, -9.8, 0.0) * dt - p.velocity * (dt / p.mass)
    p.position = p.position + p.velocity * dt
    if p.position[1] < 0.0:
        p.velocity = p.velocity * -0.5
        p.bounces = p.bounces + 1
    after[i] = p


@workload
def particles():
    """An array of structs, with a branch."""
    n, dt = 1 << 19, 0.1
    position, velocity, mass = uniform(30, (n, 3)), uniform(31, (n, 3), -1.0, 1.0), uniform(32, n, 1.0, 2.0)
    before, after = wp.zeros(n, dtype=Particle), wp.zeros(n, dtype=Particle)
    for name, values in (("position", position), ("velocity", velocity), ("mass", mass)):
        before.numpy()[name] = values

    def expected():
        v = velocity + np.array([0, -9.8, 0]) * dt - velocity * (dt / mass[:, None])
        return np.where((position + v * dt)[:, 1:2] < 0, -0.5 * v, v)

    return compare(
        launcher(particles_kernel, n, [before, dt, after]), lambda: after.numpy()["velocity"], expected, 1e-2
    )


@wp.kernel
def svd_kernel(deformation: wp.array[wp.mat33], rotation: wp.array[wp.mat33]):
    i = wp.tid()
    u, _, v = wp.svd3(deformation[i])
    rotation[i] = u * wp.transpose(v)


@workload
def svd():
    """The polar decomposition that elastic solids need."""
    f = uniform(33, (1 << 16, 3, 3), -0.3, 0.3) + np.eye(3, dtype=np.float32)
    args = [wp.array(f, dtype=wp.mat33), wp.zeros(len(f), dtype=wp.mat33)]

    def expected():
        u, _, vt = np.linalg.svd(f.astype(float))
        return u @ vt

    return compare(launcher(svd_kernel, len(f), args), args[1].numpy, expected, 1e-2)


@wp.kernel
def relax_kernel(x: wp.array[float], target: wp.array[float]):
    i = wp.tid()
    x[i] = 0.99 * x[i] + 0.01 * target[i]


@workload
def small_steps():
    """A thousand launches of a thousand threads, as in the substeps of a small simulation."""
    require_kernels()
    target = uniform(34, 1000)
    args = [wp.zeros(1000, dtype=float), wp.array(target)]

    def run():
        args[0].zero_()
        for _ in range(1000):
            wp.launch(relax_kernel, 1000, args)

    return compare(run, args[0].numpy, lambda: target * (1 - 0.99**1000))


@wp.kernel
def edges_kernel(image: wp.array2d[float], out: wp.array2d[float]):
    x, y = wp.tid()
    across = image[y, wp.min(x + 1, image.shape[1] - 1)] - image[y, wp.max(x - 1, 0)]
    down = image[wp.min(y + 1, image.shape[0] - 1), x] - image[wp.max(y - 1, 0), x]
    out[y, x] = wp.sqrt(across * across + down * down)


@workload
def edges():
    """An image whose launch has x first, against the order of memory."""
    image = uniform(35, (1080, 1920))
    args, p = [wp.array(image), wp.zeros(image.shape, dtype=float)], np.pad(image, 1, mode="edge")
    expected = np.hypot(p[1:-1, 2:] - p[1:-1, :-2], p[2:, 1:-1] - p[:-2, 1:-1])
    return compare(launcher(edges_kernel, image.shape[::-1], args), args[1].numpy, lambda: expected)


@wp.kernel
def integrate_kernel(
    is_free: wp.array[int], x: wp.array[wp.vec3], f: wp.array[wp.vec3], v: wp.array[wp.vec3], out: wp.array[wp.vec3]
):
    i = wp.tid()
    if is_free[i] == 0:
        return
    v[i] = f[i] * 0.5 + wp.vec3(0.0, -1.0, 0.0)
    out[i] = x[i] + v[i] * 0.25


@workload
def integrate():
    """Little arithmetic on vectors, with a few particles pinned."""
    n = 1 << 18
    is_free, x, f = integers(36, n, 50), uniform(37, (n, 3)), uniform(38, (n, 3))
    vectors = [wp.array(data, dtype=wp.vec3) for data in (x, f, np.zeros_like(x), np.zeros_like(x))]
    expected = (x + (0.5 * f - [0, 1, 0]) * 0.25) * (is_free[:, None] > 0)
    return compare(launcher(integrate_kernel, n, [wp.array(is_free), *vectors]), vectors[3].numpy, lambda: expected)
