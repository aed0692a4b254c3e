"""Find the stiffness and damping of a plucked string from its motion, by differentiating through 10,000 steps.

A tape would keep every step. With `wp.checkpoint` it keeps the state at the start of each stretch of 100 steps, and the
steps of one stretch at a time.
"""

import math

import common
import numpy as np
from matplotlib.figure import Figure

import treadle as wp

TRUE = (1.0, 0.5)  # stiffness and damping
DURATION = 3.0
MASSES = 256


@wp.kernel
def advance(state: wp.array[wp.vec2], logs: wp.array[float], dt: float, following: wp.array[wp.vec2]) -> None:
    """Each mass has a height and a speed. The springs stiffen as they stretch, and the ends are fixed."""
    i = wp.tid()
    height, speed = state[i][0], state[i][1]
    left, right = -height, -height
    if i > 0:
        left += state[i - 1][0]
    if i + 1 < state.shape[0]:
        right += state[i + 1][0]
    springs = float(state.shape[0] + 1)
    pull = springs * (wp.sinh(springs * left) + wp.sinh(springs * right))
    speed += dt * (wp.exp(logs[0]) * pull - wp.exp(logs[1]) * speed)
    following[i] = wp.vec2(height + dt * speed, speed)


@wp.kernel
def compare(state: wp.array[wp.vec2], seen: wp.array[wp.vec2], loss: wp.array[float]) -> None:
    i = wp.tid()
    wp.atomic_add(loss, 0, wp.length_sq(state[i] - seen[i]))


def run_steps(state: wp.array, logs: wp.array, dt: float, count: int) -> wp.array:
    for _ in range(count):
        following = wp.empty_like(state)
        wp.launch(advance, len(state), [state, logs, dt], [following])
        state = following
    return state


class Fit:
    def __init__(self, steps: int = 10_000, masses: int = MASSES) -> None:
        self.stretch, self.dt = math.isqrt(steps), min(DURATION / steps, 0.5 / masses)
        heights = 0.1 * np.sin(np.pi * np.arange(1, masses + 1) / (masses + 1))
        self.start = np.stack([heights, 0 * heights], axis=-1)
        self.seen = [wp.array(self.start, dtype=wp.vec2)]
        truth = wp.array(np.log(TRUE), dtype=float)
        for _ in range(steps // self.stretch):
            self.seen.append(run_steps(self.seen[-1], truth, self.dt, self.stretch))
        self.logs = wp.array(np.log([0.7, 1.0]), dtype=float, requires_grad=True)
        self.optimizer = wp.optim.Adam([self.logs], lr=0.08, betas=(0.6, 0.99))
        self.losses: list[float] = []

    def record(self, checkpoints: bool = True) -> tuple[wp.Tape, wp.array]:
        state, loss = wp.array(self.start, dtype=wp.vec2, requires_grad=True), wp.zeros(1, requires_grad=True)
        with wp.Tape() as tape:
            for seen in self.seen[1:]:
                arguments = state, self.logs, self.dt, self.stretch
                state = wp.checkpoint(run_steps, *arguments) if checkpoints else run_steps(*arguments)
                wp.launch(compare, len(state), [state, seen], [loss])
        return tape, loss

    def step(self) -> None:
        tape, loss = self.record()
        tape.backward(loss)
        self.losses.append(float(loss.numpy()[0]))
        self.optimizer.step([tape.gradients[self.logs]])
        tape.zero()

    def plot(self, path: str) -> None:
        figure = Figure(figsize=(5, 3.2), layout="constrained")
        axes = figure.subplots()
        axes.semilogy(self.losses)
        axes.set(xlabel="step", ylabel="loss")
        figure.savefig(path)


if __name__ == "__main__":
    options = common.parse_options(__doc__, frames=20, output="fit_string.png")
    fit = Fit()
    print(fit.record()[0].report())
    common.play(fit.step, options.frames)
    fit.plot(options.output)
    stiffness, damping = np.exp(fit.logs.numpy())
    print(f"The stiffness is {stiffness:.3f} and the damping {damping:.4f}, and truly {TRUE}. Saved {options.output}")
