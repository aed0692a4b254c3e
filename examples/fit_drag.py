"""Find the air drag on a ball from where its throws land, by differentiating through their flight.

Each throw is simulated until it lands, so the number of steps is known only at run time and differs between throws.
"""

import common
import numpy as np
from matplotlib.figure import Figure

import treadle as wp

TRUE_DRAG = 0.03
DT = 0.002
THROWS = 256


@wp.func
def reach(velocity: wp.vec2, drag: float) -> float:
    position = wp.vec2(0.0, 1.5)
    while position[1] > 0.0:
        velocity += (wp.vec2(0.0, -9.81) - velocity * (drag * wp.length(velocity))) * DT
        position += velocity * DT
    return position[0] - position[1] * velocity[0] / velocity[1]  # The last step went below the ground.


@wp.kernel
def observe(throws: wp.array[wp.vec2], landings: wp.array[float]) -> None:
    i = wp.tid()
    landings[i] = reach(throws[i], TRUE_DRAG)


@wp.kernel
def compare(
    throws: wp.array[wp.vec2], landings: wp.array[float], log_drag: wp.array[float], loss: wp.array[float]
) -> None:
    i = wp.tid()
    error = wp.log(reach(throws[i], wp.exp(log_drag[0])) / landings[i])
    wp.atomic_add(loss, 0, error * error / float(THROWS))


class Fit:
    def __init__(self) -> None:
        self.throws = wp.array(np.random.default_rng(0).uniform(5, 25, (THROWS, 2)), dtype=wp.vec2)
        self.landings = wp.zeros(THROWS, dtype=float)
        wp.launch(observe, THROWS, [self.throws, self.landings])
        self.log_drag = wp.array([np.log(0.3)], dtype=float, requires_grad=True)
        self.losses: list[float] = []
        self.drags: list[float] = []

    def step(self) -> None:
        loss = wp.zeros(1, dtype=float, requires_grad=True)
        with wp.Tape() as tape:
            wp.launch(compare, THROWS, [self.throws, self.landings, self.log_drag], [loss])
        tape.backward(loss)
        self.losses.append(float(loss.numpy()[0]))
        self.drags.append(float(np.exp(self.log_drag.numpy()[0])))
        self.log_drag.assign(self.log_drag.numpy() - 0.6 * tape.gradients[self.log_drag].numpy())
        tape.zero()

    def plot(self, path: str) -> None:
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        left, right = figure.subplots(1, 2)
        left.semilogy(self.losses)
        left.set(xlabel="step", ylabel="loss")
        right.semilogy(self.drags, label="estimate")
        right.axhline(TRUE_DRAG, color="grey", linestyle="--", label="truth")
        right.set(xlabel="step", ylabel="drag (1/m)")
        right.legend()
        figure.savefig(path)


if __name__ == "__main__":
    options = common.parse_options(__doc__, frames=40, output="fit_drag.png")
    fit = Fit()
    common.play(fit.step, options.frames)
    fit.plot(options.output)
    print(f"The drag is {fit.drags[-1]:.5f}, and truly {TRUE_DRAG}. Saved {options.output}")
