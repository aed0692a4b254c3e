"""Let a kernel start before the one that it depends on has finished.

From sm_90, the second kernel works out its window while the first is still running. Elsewhere, and on the CPU, the two
run one after the other, with the same result.
"""

import treadle as wp

BLOCKS, THREADS = 64, 256


@wp.kernel
def sample(signal: wp.array[float]) -> None:
    wp.launch_dependents()
    signal[wp.tid()] = wp.sin(0.25 * float(wp.tid()))


@wp.kernel
def windowed_power(signal: wp.array[float], power: wp.array[float]) -> None:
    i, count = wp.tid(), float(signal.shape[0])
    window = 1.0 - wp.cos(2.0 * wp.pi * float(i) / count)
    wp.wait_for_dependencies()  # Only from here on is `signal` complete.
    wp.atomic_add(power, 0, window * signal[i] * signal[i] / count)


def main() -> None:
    signal, power = wp.empty(BLOCKS * THREADS, dtype=float), wp.zeros(1, dtype=float)
    early = wp.LaunchConfig(BLOCKS, THREADS, programmatic_stream_serialization=True)
    wp.launch(sample, inputs=[signal], config=wp.LaunchConfig(BLOCKS, THREADS))
    wp.launch(windowed_power, inputs=[signal, power], config=early)
    print(f"On {power.device}: the power of a sine is {power.numpy()[0]:.3f}")


if __name__ == "__main__":
    main()
