"""A soft beam swings down from a wall, in implicit steps by Newton's method. Only its energy is written down.

Each step minimises the energy of backward Euler. A tape gives its gradient, and the products with its Hessian that
conjugate gradients need. Explicit steps would have to be many times shorter.
"""

import itertools

import common
import numpy as np
from PIL import Image, ImageDraw

import treadle as wp

CELLS, SPACING = (12, 2, 2), 1 / 12
DT, MU, LAMBDA = 1 / 30, 400.0, 1600.0  # for a density of 1
GRAVITY = np.array([0.0, -9.81, 0.0])


@wp.kernel
def elastic(
    x: wp.array[wp.vec3d], corners: wp.array[wp.vec4i], unrest: wp.array[wp.mat33d], energy: wp.array[wp.float64]
) -> None:
    """A Neo-Hookean solid that stays finite when a tetrahedron turns inside out."""
    t = wp.tid()
    a, b, c, d = corners[t]
    deformation = wp.matrix_from_cols(x[b] - x[a], x[c] - x[a], x[d] - x[a]) * unrest[t]
    swelling = wp.determinant(deformation) - 1.0
    density = 0.5 * MU * (wp.ddot(deformation, deformation) - 3.0) - MU * swelling + 0.5 * LAMBDA * swelling**2.0
    energy[0] += density * SPACING**3 / 6.0


@wp.kernel
def inertial(
    x: wp.array[wp.vec3d], coasted: wp.array[wp.vec3d], masses: wp.array[wp.float64], energy: wp.array[wp.float64]
) -> None:
    i = wp.tid()
    energy[0] += masses[i] * wp.length_sq(x[i] - coasted[i]) / (2.0 * DT * DT)


def beam() -> tuple[np.ndarray, np.ndarray]:
    """Points on a grid, and six tetrahedra around the diagonal of each cell."""
    shape = np.add(CELLS, 1)
    steps = np.array([np.cumsum([(0, 0, 0), *order], axis=0) for order in itertools.permutations(np.eye(3, dtype=int))])
    corners = np.array(list(np.ndindex(CELLS)))[:, None, None] + steps
    return np.array(list(np.ndindex(*shape))) * SPACING, np.ravel_multi_index(corners.reshape(-1, 4, 3).T, shape).T


class Body:
    def __init__(self) -> None:
        self.points, corners = beam()
        self.velocities = np.zeros_like(self.points)
        self.is_free = self.points[:, :1] > 0
        edges = (self.points[corners[:, 1:]] - self.points[corners[:, :1]]).swapaxes(1, 2)
        self.corners, self.unrest = wp.array(corners, dtype=wp.vec4i), wp.array(np.linalg.inv(edges), dtype=wp.mat33d)
        self.masses = wp.array(np.bincount(corners.ravel()) * SPACING**3 / 24, dtype=wp.float64)
        self.residuals: list[float] = []  # of the last step, for each of Newton's iterations

    def record(self, points: np.ndarray, coasted: wp.array) -> tuple[wp.Tape, wp.array, wp.array]:
        x, energy = (
            wp.array(points, dtype=wp.vec3d, requires_grad=True),
            wp.zeros(1, dtype=wp.float64, requires_grad=True),
        )
        with wp.Tape() as tape:
            wp.launch(elastic, len(self.corners), [x, self.corners, self.unrest], [energy])
            wp.launch(inertial, len(x), [x, coasted, self.masses], [energy])
        return tape, x, energy

    def newton_step(self, tape: wp.Tape, x: wp.array, energy: wp.array, force: np.ndarray) -> np.ndarray:
        """By conjugate gradients, which stop early where the energy curves down."""
        step, residual, direction = np.zeros_like(force), force, force
        for _ in range(200):
            product = tape.hvp(energy, {x: direction})[x].numpy() * self.is_free
            curvature, square = np.vdot(direction, product), np.vdot(residual, residual)
            if curvature <= 0:
                return step if step.any() else force / np.linalg.norm(force) * SPACING
            step, residual = step + square / curvature * direction, residual - square / curvature * product
            if np.vdot(residual, residual) < 1e-4 * np.vdot(force, force):
                break
            direction = residual + np.vdot(residual, residual) / square * direction
        return step

    def step(self) -> None:
        coasted = wp.array(self.points + (self.velocities + GRAVITY * DT) * DT * self.is_free, dtype=wp.vec3d)
        points, self.residuals = self.points, []
        for _ in range(20):
            tape, x, energy = self.record(points, coasted)
            tape.backward(energy)
            force = -tape.gradients[x].numpy() * self.is_free
            self.residuals.append(float(np.linalg.norm(force)))
            if self.residuals[-1] < 1e-3 * self.residuals[0]:
                break
            move = self.newton_step(tape, x, energy, force)
            while self.record(points + move, coasted)[2].numpy() > energy.numpy() and np.abs(move).max() > 1e-12:
                move /= 2
            points = points + move
        self.points, self.velocities = points, (points - self.points) / DT

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (400, 400), "white")
        grid = (self.points[:, :2] * (1, -1) * 300 + (60, 110)).reshape(*np.add(CELLS, 1), 2)[:, :, 0]
        for i, j in np.ndindex(CELLS[:2]):
            outline = [tuple(grid[i + di, j + dj]) for di, dj in ((0, 0), (1, 0), (1, 1), (0, 1))]
            ImageDraw.Draw(picture).polygon(outline, "coral", "black")
        return picture


if __name__ == "__main__":
    options = common.parse_options(__doc__, frames=45, output="soft_body.gif")
    body = Body()
    pictures: list[Image.Image] = []
    common.play(body.step, options.frames, lambda: pictures.append(body.draw()))
    common.save(pictures, options.output)
