"""The manual's reference has every public name, each with a docstring."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import griffe
import pytest

import treadle as wp
from treadle._core.types.missing import Missing

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def reference():
    return SimpleNamespace(**runpy.run_path(ROOT / "tools" / "reference.py"))


@pytest.fixture(scope="module")
def entries(reference):
    """What mkdocstrings is asked to show, as it sees it."""
    source = griffe.load("treadle", search_paths=[ROOT / "src"], extensions=griffe.Extensions(reference.PublicNames()))
    paths = re.findall(r"^::: (\S+)", "\n".join(reference.pages().values()), re.MULTILINE)
    return {path: source.modules_collection[path] for path in paths}


def test_every_public_name_has_an_entry(reference):
    text = "\n".join([*reference.pages().values(), (ROOT / "docs" / "builtins.md").read_text(encoding="utf-8")])
    shown = {*re.findall(r"^::: (\S+)", text, re.MULTILINE)}
    shown |= {re.sub(r"^wp\.", "treadle.", anchor) for anchor in re.findall(r'<a id="(.*?)">', text)}
    packages = list(reference.packages())
    assert {wp.autograd, wp.fem.linalg, wp.geometry, wp.optim, wp.render, wp.types, wp.utils} <= {*packages}
    public = {
        f"{module.__name__}.{name}"
        for module in (wp, *packages)
        for name in module.__all__
        if not isinstance(getattr(module, name), ModuleType | Missing)
    }
    assert len(public) > 600 and public - shown == set()


def test_packages_need_no_import_of_their_own(reference):
    """The reference spells a name as `wp.optim.linear.cg`."""
    uses = [package.__name__.replace("treadle", "wp") for package in reference.packages()]
    subprocess.run([sys.executable, "-c", f"import treadle as wp; {'; '.join(uses)}"], check=True)


def test_every_public_name_has_a_docstring(reference, entries):
    """test_editors.py checks those of the built-ins."""
    assert [path for path, entry in entries.items() if not entry.docstring] == []
    types = [name for name in wp.__all__ if reference.is_value_type(getattr(wp, name))]
    assert "vec3" in types and [name for name in types if not getattr(wp, name).__doc__] == []


def test_every_public_method_and_property_has_a_docstring(entries):
    members = {
        f"{path}.{name}": member
        for path, entry in entries.items()
        if entry.is_class
        for name, member in entry.members.items()
        if name[0] != "_" and (member.is_function or "property" in member.labels)
    }
    assert {"treadle.Tape.backward", "treadle.optim.Adam.step"} <= {*members}
    undocumented = [path for path, member in members.items() if not member.docstring]
    assert not undocumented, f"give {undocumented} docstrings, or add them to INTERNAL in tools/reference.py"
