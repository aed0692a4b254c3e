"""The kernels as parallel Numba loops, with Numba's defaults: no index checks, and no fast maths.

Each has the name and parameters of its kernel. Numba has no atomics on the CPU, so those that scatter are serial.
"""

import math

import numba
import numpy as np
from numba import float32 as f32
from numba import prange

parallel = numba.njit(parallel=True, error_model="numpy")
serial = numba.njit(error_model="numpy")


@parallel
def saxpy(a, x, y, out):
    for i in prange(len(x)):
        out[i] = f32(a) * x[i] + y[i]


@parallel
def waves(x, out):
    for i in prange(len(x)):
        v = x[i]
        out[i] = np.exp(-v * v) * np.sin(f32(7) * v) + np.log(f32(1) + v) * np.cos(v) + np.tanh(v)


@parallel
def mandelbrot(scale, limit, out):
    for row in prange(out.shape[0]):
        for col in range(out.shape[1]):
            cx, cy = f32(col * scale - 2.0), f32(row * scale - 1.25)
            x, y, count = f32(0), f32(0), 0
            while count < limit and x * x + y * y <= f32(4):
                x, y = x * x - y * y + cx, f32(2) * x * y + cy
                count += 1
            out[row, col] = count


@parallel
def nbody(pos, mass, acc):
    for i in prange(len(pos)):
        ax, ay, az = f32(0), f32(0), f32(0)
        for j in range(len(pos)):
            x, y, z = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1], pos[j, 2] - pos[i, 2]
            r2 = x * x + y * y + z * z + f32(0.01)
            pull = mass[j] / (r2 * np.sqrt(r2))
            ax, ay, az = ax + x * pull, ay + y * pull, az + z * pull
        acc[i, 0], acc[i, 1], acc[i, 2] = ax, ay, az


@parallel
def stencil(u, out):
    a, b, c = u.shape
    for plane in prange(a):
        i = np.int64(plane)
        for j in range(b):
            for k in range(c):
                around = u[max(i - 1, 0), j, k] + u[min(i + 1, a - 1), j, k] + u[i, max(j - 1, 0), k]
                around += u[i, min(j + 1, b - 1), k] + u[i, j, max(k - 1, 0)] + u[i, j, min(k + 1, c - 1)]
                out[i, j, k] = f32(0.4) * u[i, j, k] + f32(0.1) * around


@serial
def springs(pos, ends, rest, force):
    for s in range(len(ends)):
        i, j = ends[s, 0], ends[s, 1]
        d = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1], pos[j, 2] - pos[i, 2]
        stretch = f32(1) - f32(rest) / np.sqrt(d[0] * d[0] + d[1] * d[1] + d[2] * d[2])
        for axis in range(3):
            force[i, axis] += d[axis] * stretch
            force[j, axis] -= d[axis] * stretch


@parallel
def loss(x, y, out):
    total = f32(0)
    for i in prange(len(x)):
        total += (x[i] - y[i]) * (x[i] - y[i])
    out[0] = total


@parallel
def softmax(x, out):
    for i in prange(len(x)):
        top, total = x[i, 0], f32(0)
        for j in range(x.shape[1]):
            top = max(top, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - top)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total


@parallel
def blur(image, radius, out):
    height, width, _ = image.shape
    for row in prange(height):
        for col in range(width):
            r, g, b, count = f32(0), f32(0), f32(0), f32(0)
            for y in range(max(row - radius, 0), min(row + radius + 1, height)):
                for x in range(max(col - radius, 0), min(col + radius + 1, width)):
                    r, g, b, count = r + image[y, x, 0], g + image[y, x, 1], b + image[y, x, 2], count + f32(1)
            out[row, col, 0], out[row, col, 1], out[row, col, 2] = r / count, g / count, b / count


@parallel
def life(cells, out):
    height, width = cells.shape
    for row in prange(height):
        for col in range(width):
            alive = 0
            for dy in range(-1, 2):
                for dx in range(-1, 2):
                    alive += cells[(row + dy) % height, (col + dx) % width]
            out[row, col] = alive == 3 or (alive == 4 and cells[row, col] == 1)


@parallel
def flat_heat(u, width, height, out):
    for y in prange(1, height - 1):
        for i in range(y * width + 1, (y + 1) * width - 1):
            out[i] = f32(0.25) * (u[i - 1] + u[i + 1] + u[i - width] + u[i + width])


@parallel
def transpose(a, out):
    for i in prange(a.shape[0]):
        for j in range(a.shape[1]):
            out[j, i] = a[i, j]


@parallel
def matmul(a, b, c):
    for i in prange(c.shape[0]):
        for j in range(c.shape[1]):
            total = f32(0)
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            c[i, j] = total


@parallel
def matvec(a, x, out):
    for i in prange(len(out)):
        total = f32(0)
        for k in range(len(x)):
            total += a[i, k] * x[k]
        out[i] = total


@parallel
def options(spot, years, rate, price):
    for i in prange(len(spot)):
        spread = 0.25 * math.sqrt(years[i])
        d = (math.log(spot[i]) + rate * years[i]) / spread + 0.5 * spread
        first, second = 1 + math.erf(d / math.sqrt(2)), 1 + math.erf((d - spread) / math.sqrt(2))
        price[i] = 0.5 * (spot[i] * first - math.exp(-rate * years[i]) * second)


@serial
def histogram(x, bins):
    for v in x:
        bins[min(int(v * f32(len(bins))), len(bins) - 1)] += 1


@parallel
def permute(x, places, out):
    for i in prange(len(x)):
        out[places[i]] = x[i]


@parallel
def sparse_rows(starts, columns, values, x, out):
    for row in prange(len(out)):
        total = f32(0)
        for at in range(starts[row], starts[row + 1]):
            total += values[at] * x[columns[at]]
        out[row] = total


@parallel
def tree_walk(keys, children, x, out):
    for i in prange(len(x)):
        node = last = 0
        while node >= 0:
            last = node
            node = children[node, 0] if x[i] < keys[node] else children[node, 1]
        out[i] = last


@parallel
def collatz(out):
    for i in prange(len(out)):
        n, steps = np.int64(i + 1), 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        out[i] = steps
