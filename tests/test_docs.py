"""Runs the ```python blocks of each page in order, as one program. Blocks that cannot run are marked ```py."""

import importlib.util
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def program_of(page):
    """Each line keeps its number, so a traceback points into the page."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + textwrap.dedent(block[2])
    return program


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)], ids=lambda page: page.stem)
def test_the_samples_run(page, tmp_path):
    if "import torch" in program_of(page) and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    script = tmp_path / f"{page.stem}_samples.py"
    script.write_text(program_of(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    if page.parent.name == "tutorial":
        (shown,) = re.findall(r"\]\(\.\./images/(.+?)\)", page.read_text(encoding="utf-8"))
        assert np.asarray(Image.open(tmp_path / shown).convert("L")).std() > 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_gallery_has_every_example():
    gallery = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8")
    examples = [path.name for path in (ROOT / "examples").glob("*.py") if path.name != "common.py"]
    assert examples and [name for name in examples if f"`{name}`" not in gallery] == []
