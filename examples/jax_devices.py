"""Fits the stiffness and friction of many pendulums, which are shared out among devices with `jax.shard_map`.

    python examples/jax_devices.py --devices 4

Each device steps its own pendulums with a kernel, in a loop. All hold the two parameters, whose gradient is the sum
over the devices. Without a GPU, JAX is asked for that many devices on the CPU.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

import treadle as wp

STEPS = 40
TRUTH = {"stiffness": 9.0, "friction": 0.4}


@wp.struct
class Model:
    stiffness: float
    friction: float


@wp.kernel
def swing(model: Model, dt: float, states: wp.array[wp.vec2], after: wp.array[wp.vec2]) -> None:
    i = wp.tid()
    angle, speed = states[i][0], states[i][1]
    speed -= dt * (model.stiffness * wp.sin(angle) + model.friction * speed)
    after[i] = wp.vec2(angle + dt * speed, speed)


step = wp.jax_kernel(swing)


def simulate(model: dict[str, Any], states: jax.Array) -> jax.Array:
    """A dict stands for the struct, and its numbers have gradients."""
    return jax.lax.fori_loop(0, STEPS, lambda _, states: step(model, 0.02, states)[0], states)


def fit(pendulums_each: int, rounds: int) -> dict[str, float]:
    mesh = jax.make_mesh((jax.device_count(),), ("pendulums",))
    split, everywhere = PartitionSpec("pendulums"), PartitionSpec()
    sharded = jax.shard_map(simulate, mesh=mesh, in_specs=(everywhere, split), out_specs=split)
    with jax.set_mesh(mesh):
        starts = jax.random.uniform(jax.random.key(0), (pendulums_each * mesh.size, 2), minval=-1.0)
        starts = jax.device_put(starts, split)
        observed = jax.jit(sharded)(TRUTH, starts)

        @jax.jit
        def improve(model: dict[str, Any], starts: jax.Array, observed: jax.Array) -> dict[str, Any]:
            slopes = jax.grad(lambda model: jnp.mean((sharded(model, starts) - observed) ** 2))(model)
            rates = {"stiffness": 25.0, "friction": 2.0}
            return {name: value - rates[name] * slopes[name] for name, value in model.items()}

        model = {"stiffness": jnp.float32(6.0), "friction": jnp.float32(0.0)}
        for _ in range(rounds):
            model = jax.block_until_ready(improve(model, starts, observed))
    return {name: float(value) for name, value in model.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", type=int, default=4, help="on the CPU; default: %(default)s")
    parser.add_argument("--pendulums", type=int, default=4096, help="on each device; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=30, help="default: %(default)s")
    options = parser.parse_args()
    if min(options.devices, options.pendulums) < 1:
        parser.error("--devices and --pendulums must be at least 1")
    jax.config.update("jax_num_cpu_devices", options.devices)
    for name, value in fit(options.pendulums, options.rounds).items():
        print(f"{name}: {value:.3f} on {jax.device_count()} devices; the truth is {TRUTH[name]}")
