"""Draws the pictures of the tutorial and the gallery again, into docs/images/: `make pictures`.

Arguments choose some by the name of their chapter or example, as in `python tools/draw_pictures.py tiles sph`.
"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
# The frames that each example runs for, and the file that keeps its last one smallest.
GALLERY = {
    "sph": (24, "jpg"),
    "cloth": (50, "jpg"),
    "raytrace": (24, "jpg"),
    "soft_body": (10, "png"),
    "fit_drag": (40, "png"),
    "fit_string": (20, "png"),
}


def store(drawn, name, width):
    picture = Image.open(drawn).convert("RGB")
    picture.thumbnail((width, width), Image.Resampling.LANCZOS)
    if name.endswith(".png"):
        picture = picture.quantize(48, Image.Quantize.FASTOCTREE if picture.width > 300 else Image.Quantize.MEDIANCUT)
    picture.save(IMAGES / name, optimize=True, quality=80)


def draw_chapter(page, folder):
    program_of = runpy.run_path(ROOT / "tests" / "test_docs.py")["program_of"]
    (folder / "chapter.py").write_text(program_of(page), encoding="utf-8")
    subprocess.run([sys.executable, "chapter.py"], cwd=folder, check=True)
    (drawn,) = folder.glob("*.png")
    store(drawn, drawn.name, 800)


def draw_example(name, folder):
    frames, suffix = GALLERY[name]
    command = [sys.executable, ROOT / "examples" / f"{name}.py", "--frames", str(frames), "-o", "last.png"]
    subprocess.run(command, cwd=folder, check=True)
    store(folder / "last.png", f"{name}.{suffix}", 640 if name.startswith("fit") else 400)


if __name__ == "__main__":
    chapters = {page.stem: page for page in sorted((ROOT / "docs" / "tutorial").glob("*.md"))}
    names = sys.argv[1:] or [*chapters, *GALLERY]
    if unknown := [name for name in names if name not in chapters and name not in GALLERY]:
        sys.exit(f"no picture for {', '.join(unknown)}; there are {', '.join([*chapters, *GALLERY])}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            if name in chapters:
                draw_chapter(chapters[name], Path(folder))
            else:
                draw_example(name, Path(folder))
