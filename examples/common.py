"""What the examples share: a command line, a stopwatch, a test shape and picture files. None of it needs Treadle."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image


def parse_options(description: str | None, frames: int, output: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--frames", type=int, default=frames, help="default: %(default)s")
    parser.add_argument("-o", "--output", default=output, help="a GIF or PNG file; default: %(default)s")
    options = parser.parse_args()
    if options.frames < 1:
        parser.error("--frames must be at least 1")
    return options


def play(step: Callable[[], None], frames: int, after_each: Callable[[], None] = lambda: None) -> None:
    """Call `step` for each frame, and print the time that it takes."""
    seconds = []
    for frame in range(frames):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
        after_each()
        print(f"\rframe {frame + 1} of {frames}", end="", flush=True)
    # The first frame also compiles the kernels.
    print(f"\n{1000 * statistics.mean(seconds[1:] or seconds):.2f} ms a frame")


def picture(light: np.ndarray) -> Image.Image:
    """From rows of linear RGB."""
    return Image.fromarray(np.round(255 * np.clip(light, 0, 1) ** (1 / 2.2)).astype(np.uint8))


def save(pictures: Sequence[Image.Image], path: str) -> None:
    """A GIF gets all the pictures, and any other kind of file the last."""
    if path.lower().endswith(".gif"):
        pictures[0].save(path, save_all=True, append_images=pictures[1:], duration=40, loop=0)
    else:
        pictures[-1].save(path)
    print(f"Saved {path}")


def grid_triangles(vertex_at: np.ndarray) -> np.ndarray:
    """The indices of two triangles for each cell of a table of vertex numbers."""
    a, b, c, d = vertex_at[:-1, :-1], vertex_at[:-1, 1:], vertex_at[1:, 1:], vertex_at[1:, :-1]
    return np.stack([a, b, c, a, c, d], axis=-1).astype(np.int32).ravel()


def knot(turns: int, twists: int, thickness: float, segments: int, sides: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and indices of a closed tube that winds around a torus, whose axis is y."""
    t = np.linspace(0, 2 * np.pi, segments, endpoint=False)
    radius = 0.7 + 0.3 * np.cos(twists * t)
    spine = np.stack([radius * np.cos(turns * t), 0.35 * np.sin(twists * t), radius * np.sin(turns * t)], axis=-1)
    along = np.roll(spine, -1, axis=0) - np.roll(spine, 1, axis=0)
    across = np.cross(along, [0, 1, 0])
    axes = np.stack([across, np.cross(along, across)], axis=1)
    axes /= np.linalg.norm(axes, axis=-1, keepdims=True)
    angle = np.linspace(0, 2 * np.pi, sides, endpoint=False)
    points = spine[:, None] + thickness * np.stack([np.cos(angle), np.sin(angle)], axis=-1) @ axes
    vertex_at = np.pad(np.arange(segments * sides).reshape(segments, sides), (0, 1), mode="wrap")
    return points.reshape(-1, 3), grid_triangles(vertex_at)
