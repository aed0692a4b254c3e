"""What editors and type checkers see. `make lint` checks the examples with mypy."""

import ast
import runpy
from pathlib import Path

import jedi
import pytest

import treadle as wp

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def describe():
    return runpy.run_path(ROOT / "tools" / "describe_builtins.py")


@pytest.mark.parametrize(("file", "make"), [("STUB", "stub"), ("PAGE", "page")])
def test_the_generated_files_are_current(describe, file, make):
    is_current = describe[file].read_text(encoding="utf-8") == describe[make]()
    assert is_current, "run `make stubs`"


def test_every_built_in_has_a_docstring(describe):
    functions = [node for node in ast.parse(describe["stub"]()).body if isinstance(node, ast.FunctionDef)]
    assert len(functions) > 200
    assert [function.name for function in functions if not ast.get_docstring(function)] == []


def editor_at(text):
    return jedi.Script(f"import treadle as wp\n{text}", environment=jedi.InterpreterEnvironment())


def test_completion_offers_every_public_name():
    assert set(wp.__all__) - {completion.name for completion in editor_at("wp.").complete()} == set()


def test_a_call_shows_its_parameters_and_docstring():
    (signature,) = editor_at("wp.quat_from_axis_angle(").get_signatures()
    assert [parameter.name for parameter in signature.params] == ["axis", "angle"]
    assert signature.docstring(raw=True) == wp.quat_from_axis_angle.__doc__
