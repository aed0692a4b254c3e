"""Writes what editors and the manual know about the built-ins, from the library itself: `make stubs`."""

import ast
import inspect
import itertools
import subprocess
import sys
import textwrap
import typing
from pathlib import Path
from types import UnionType
from typing import Any

import treadle as wp
from treadle import _exports
from treadle._core import library
from treadle._core.frontend import registry
from treadle._core.types import aliases, annotations, composites, layout, scalars

ROOT = Path(__file__).parents[1]
STUB, PAGE = ROOT / "src/treadle/__init__.pyi", ROOT / "docs/builtins.md"
NOTICE = "Made by `make stubs` from the library. Do not edit."

STUB_HEAD = f'''# {NOTICE}
# ruff: noqa: E402, I001
# mypy: disable-error-code="overload-cannot-match, overload-overlap, misc, override"
"""{wp.__doc__}"""

import builtins
import typing
from typing import Annotated, Any, TypeAlias, TypeVar

from treadle._core.types import composites as _composites
'''

STUB_TYPES = """
__version__: str

_T = TypeVar("_T")
ref: TypeAlias = Annotated[_T, "ref"]

# In a kernel these are the same types.
bool = builtins.bool
int32 = int
float32 = float
"""

# In a kernel a literal takes the type of the other operand, which a checker cannot be told.
OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()
KINDS = (composites.Vector, composites.Matrix, composites.Quaternion, composites.Transformation)
# The type variable and its bound that stand for a generic pattern.
GENERICS = {
    scalars.Scalar: ("_AnyScalar", "float"),
    scalars.Float: ("_AnyFloat", "float"),
    scalars.Int: ("_AnyInt", "int"),
    **{kind: (f"_Any{kind.__name__}", f"_{kind.__name__}") for kind in KINDS},
}
# Annotations that are not generic classes at run time, and the class that each stands for. Tiles take sizes: none can.
ANNOTATIONS = {
    **{f"{kind}{ndim}d": kind for kind in ("array", "indexedarray") for ndim in (1, 2, 3, 4)},
    **{"fixedarray": "array", "tile": None, "tile_stack": None},
}
NAMED_TYPES = {t: name for name, t in reversed(vars(aliases).items()) if annotations.is_composite_type(t)}


def overloads_of(name):
    """In the order of their files, so that the result does not depend on what was loaded first."""
    while registry.load_more(name):
        pass
    files = list(registry.modules_defining(name))
    place = {file: at for at, file in enumerate(files)}
    functions = [overload.definition for overload in library.find(name).overloads]
    return sorted(functions, key=lambda definition: place.get(definition.func.__module__, len(files)))


def summary(definition, others):
    """An overload without a docstring shares the nearest one before it."""
    at = others.index(definition)
    return next(filter(None, (inspect.getdoc(other.func) for other in (*others[at::-1], *others[at:]))), "")


def generic_of(t):
    t = t.target if isinstance(t, annotations.RefType) else t
    if annotations.is_composite_type(t) and t not in NAMED_TYPES:
        return GENERICS[next(kind for kind in KINDS if issubclass(t, kind))]
    return GENERICS.get(t) if isinstance(t, typing.TypeVar) else None


def checker_type(t, is_result=False):
    """The narrowest annotation that rejects no valid kernel."""
    if isinstance(t, annotations.RefType):
        return checker_type(t.target)
    if generic_of(t):
        return "Any" if is_result else generic_of(t)[1]
    if isinstance(t, annotations.ArrayLikeType):
        return "Any" if is_result else "array | indexedarray"
    if t in scalars.SCALAR_TYPES:
        plain = {scalars.bool: "bool", scalars.int32: "int", scalars.float32: "float"}
        return plain.get(t, t.__name__) if is_result else "int" if t in scalars.INT_TYPES else plain.get(t, "float")
    if typing.get_origin(t) is tuple and is_result:
        return f"tuple[{', '.join('...' if x is ... else checker_type(x, True) for x in typing.get_args(t))}]"
    return "None" if t in (None, type(None)) else NAMED_TYPES.get(t, "Any")


def readable_type(t):
    if isinstance(t, annotations.RefType):
        return f"ref[{readable_type(t.target)}]"
    if typing.get_origin(t) is tuple:
        return f"tuple[{', '.join(map(readable_type, typing.get_args(t)))}]"
    if isinstance(t, UnionType):
        return " | ".join(map(readable_type, typing.get_args(t)))
    if t in (None, type(None), ...):
        return "..." if t is ... else "None"
    if annotations.is_composite_type(t) and t not in NAMED_TYPES:
        kind, scalar = generic_of(t)[1][1:].lower(), readable_type(layout.scalar_type_of(t))
        sizes = [str(size) for size in t._shape_ if isinstance(size, int) and size and kind in ("vector", "matrix")]
        return f"{kind}{'x'.join(sizes)}" + f"[{scalar}]" * (scalar not in ("Scalar", "Any"))
    return NAMED_TYPES.get(t) or annotations.type_repr(t).removesuffix("Term").replace("wp.", "")


def parameters_of(definition, spell):
    """The text between the brackets. `spell` gives the annotation for a parameter's name and type."""
    parts = []
    for name, parameter in inspect.signature(definition.func).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part[0] == "*" for part in parts):
            parts.append("*")
        t = spell(name, definition.annotations.get(name, Any))
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f" = {default_text(parameter.default)}"
        parts.append(f"{stars}{name}{'' if t == 'Any' and spell is readable_parameter else f': {t}'}{default}")
    return ", ".join(parts)


def readable_parameter(name, t):
    return readable_type(t)


def default_text(value):
    text = value.__name__ if isinstance(value, type) else repr(value)
    return text if isinstance(value, type | int | float | str | tuple | None) and text != "inf" else "..."


def stub_function(name, definition, doc):
    result = annotations.canonical_type(definition.annotations.get("return", Any))
    required = {parameter: t for parameter, t in definition.parameters.items() if parameter not in definition.defaults}
    keeps_type = generic_of(result) and result in required.values()

    def spell(parameter, t):
        text = generic_of(t)[0] if keeps_type and t is result and parameter in required else checker_type(t)
        return f"{text} | None" if definition.defaults.get(parameter, 0) is None and text != "Any" else text

    returns = generic_of(result)[0] if keeps_type else checker_type(result, True)
    body = textwrap.indent(f'{"r" * (chr(92) in doc)}"""{doc}{chr(10) * (chr(10) in doc)}"""', "    ")
    return f"def {name}({parameters_of(definition, spell)}) -> {returns}:\n{body}"


def stub_imports():
    """What `treadle/__init__.py` imports, less the types that are declared below, and what it loads on demand."""
    for node in ast.parse(STUB.with_suffix(".py").read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                value = getattr(wp, alias.name, None) if not alias.asname and alias.name[0] != "_" else None
                if value is not None and value not in (*scalars.SCALAR_TYPES, *NAMED_TYPES, wp.ref, wp.handle):
                    yield f"from {node.module} import {alias.name} as {alias.name}"
    for module in _exports.PUBLIC_MODULES:
        if module != "config":
            yield f"from treadle import {module} as {module}"
    for public, (module, name) in _exports.exported().items():
        if public not in ANNOTATIONS:  # A stub exports only what it imports under its own name.
            yield f"from {module} import {name} as {'_' * (public != name)}{public}"
            yield from [f"{public} = _{public}"] * (public != name)


def stub_types():
    for name, meaning in ANNOTATIONS.items():
        yield f"{name}: TypeAlias = {meaning}[_T]" if meaning else f"{name}: Any"
    yield "class _Operand:"
    for name, side in itertools.product(OPERATORS, ("", "r")):
        yield f"    def __{side}{name}__(self, other: Any) -> Any: ..."
    yield "    def __neg__(self) -> typing.Self: ..."
    for scalar in (*scalars.INT_TYPES, scalars.handle, *scalars.FLOAT_TYPES):
        if scalar not in (scalars.int32, scalars.float32):
            base = "float" if scalar in scalars.FLOAT_TYPES else "uint64" if scalar is scalars.handle else "int"
            yield f"class {scalar.__name__}({'' if base == 'uint64' else '_Operand, '}{base}): ..."
    for kind in KINDS:
        yield f"class _{kind.__name__}(_Operand, _composites.{kind.__name__}): ..."
    for variable, bound in GENERICS.values():
        yield f'{variable} = TypeVar("{variable}", bound={bound})'
    for name, t in vars(aliases).items():
        if annotations.is_composite_type(t):
            kind = next(kind for kind in KINDS if issubclass(t, kind)).__name__
            yield f"class {name}(_{kind}): ..." if NAMED_TYPES[t] == name else f"{name} = {NAMED_TYPES[t]}"


def public_builtins():
    """The overloads for each name that is a built-in in Python too. The others, such as `zeros`, are host calls."""
    return {name: overloads_of(name) for name in library.names() if getattr(wp, name) is library.find(name)}


def stub():
    lines = [STUB_HEAD, *stub_imports(), STUB_TYPES, *stub_types()]
    for name, definitions in public_builtins().items():
        if name in ("int", "float"):
            continue
        functions = dict.fromkeys(stub_function(name, each, summary(each, definitions)) for each in definitions)
        lines += ["@typing.overload\n" * (len(functions) > 1) + function for function in functions]
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", STUB]
    return subprocess.check_output(command, input="\n".join(lines), encoding="utf-8")


def page():
    subjects = {}
    for name in library.names():
        definitions = overloads_of(name)
        for each in definitions:
            result = readable_type(annotations.canonical_type(each.annotations.get("return", Any)))
            call = f"{name}({parameters_of(each, readable_parameter)})" + f" -> {result}" * (result != "Any")
            subject = each.func.__module__.split(".")[3].replace("_", " ").capitalize()
            overloads = subjects.setdefault(subject, {}).setdefault(name, {})
            overloads.setdefault(summary(each, definitions), []).append(call)
    lines = [
        f"# Built-ins\n\n<!-- {NOTICE} -->\n",
        "`Scalar`, `Float` and `Int` stand for any such type, the same one throughout a call. A `Constant` must be "
        "known when the kernel is compiled. A `ref` parameter changes the caller's variable.\n",
    ]
    anchored = set()
    for subject, entries in sorted(subjects.items()):
        lines.append(f"## {subject}\n")
        for name, overloads in entries.items():  # With a heading each, the manual's search leads to the name.
            lines.append(f"### wp.{name}" + f' <a id="wp.{name}"></a>' * (name not in anchored) + "\n")
            anchored.add(name)
            for doc, calls in overloads.items():
                lines.append(f"{'<br>'.join(f'`{call}`' for call in calls)}<br>{' '.join(doc.split())}\n")
    return "\n".join(lines)


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
    PAGE.write_text(page(), encoding="utf-8")
