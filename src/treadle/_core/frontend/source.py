"""Finds and parses the text of a Python function, wherever it came from."""

import ast
import copy
import linecache
import sys
import textwrap
import zlib
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from treadle._core.errors import ArgumentTypeError, WarpCodegenError


class Source(NamedTuple):
    """A function's syntax tree. Line n of the tree is `lines[n + offset - 1]`, and line `n + offset` of `file`."""

    tree: ast.FunctionDef
    file: str
    lines: Sequence[str]
    offset: int


def exec_source(source: str, globals: dict[str, Any] | None = None) -> dict[str, Any]:
    """Run Python text as `exec` does, so that the kernels and functions in it can be compiled. Returns the globals."""
    if not isinstance(source, str):
        raise ArgumentTypeError(f"exec_source takes Python source as a string, got {type(source).__name__}")
    names = {} if globals is None else globals
    names.setdefault("__name__", "__exec_source__")
    lines = _split(source.removeprefix("\ufeff"))
    file = f"<source {zlib.crc32(source.encode()):08x}-{len(source)}>"
    linecache.cache[file] = (len(source), None, lines, file)
    exec(compile("".join(lines), file, "exec", dont_inherit=True), names)
    return names


def _split(text: str) -> list[str]:
    """Not `splitlines`, which also splits at characters that do not end a line of Python."""
    return [line + "\n" for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def without_slices(constant: Any) -> Any:
    """Code or one of its constants, with a tuple for each slice. Since Python 3.14, that of `a[1:3]` is a constant."""
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=without_slices(constant.co_consts))
    if isinstance(constant, slice):
        return "slice", constant.start, constant.stop, constant.step
    return tuple(map(without_slices, constant)) if isinstance(constant, tuple) else constant


def lines_of(func: Any) -> Sequence[str]:
    """The lines of the file that defines a function, as they are now; none if they cannot be found."""
    code = func.__code__
    if code.co_filename == "<string>":
        return _command_line_source(code)
    linecache.checkcache(code.co_filename)
    return linecache.getlines(code.co_filename, func.__globals__)


def _command_line_source(code: CodeType) -> Sequence[str]:
    """The text after `python -c`, if that is where `code` is from."""
    if len(sys.orig_argv) <= len(sys.argv):
        return ()
    text = sys.orig_argv[-len(sys.argv)]
    for candidate in (text, text.partition("c")[2], textwrap.dedent(text)):
        try:
            if code in nested_code(compile(candidate, "<string>", "exec", dont_inherit=True)):
                return _split(candidate)
        except (SyntaxError, ValueError):
            continue
    return ()


def parse_text(text: str, name: str) -> Source:
    lines = _split(textwrap.dedent(text))
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            return Source(_as_definition(node), f"<source of {name}>", lines, 0)
    raise WarpCodegenError(f"the source given for '{name}' defines no function")


def parse_function(code: CodeType, lines: Sequence[str]) -> Source:
    found = None
    if len(lines) >= code.co_firstlineno:
        found = _parse_block(code, lines) or _search_file(code, lines)
    if found is None:
        raise WarpCodegenError(
            f"the source of '{code.co_name}' cannot be found in {code.co_filename}. Define it in a file or a notebook, "
            "or run its text with wp.exec_source(text, globals()) in place of exec"
        )
    return found


def own_lines(code: CodeType, lines: Sequence[str]) -> Sequence[str]:
    """Those of a function, as far as its code and their indentation tell."""
    start = code.co_firstlineno - 1
    if start >= len(lines):
        return ()
    indent = len(lines[start]) - len(lines[start].lstrip())
    end = max((line for _, _, line in code.co_lines() if line), default=start + 1)
    while end < len(lines) and (not lines[end][: indent + 1].strip() or lines[end].lstrip()[0] in "#)]}"):
        end += 1
    return lines[start:end]


def _parse_block(code: CodeType, lines: Sequence[str]) -> Source | None:
    """Parse only the function's own lines, which is much quicker than its whole file."""
    start = code.co_firstlineno - 1
    indent = len(lines[start]) - len(lines[start].lstrip())
    try:
        tree: Any = ast.parse("if 1:\n" * bool(indent) + "".join(own_lines(code, lines))).body[0]
    except (SyntaxError, IndexError):
        return None
    tree = tree.body[0] if indent else tree
    if isinstance(tree, ast.FunctionDef) and tree.name == code.co_name:
        return Source(tree, code.co_filename, lines, start - bool(indent))
    return None


def _search_file(code: CodeType, lines: Sequence[str]) -> Source | None:
    try:
        module = ast.parse("".join(lines))
    except SyntaxError:
        return None
    found: list[Any] = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if len(found) > 1:  # Lambdas on one line: take the innermost whose body holds this code.
        spots = [(line, column) for line, _, column, end in code.co_positions() if line and end]
        found = [node for node in found if all(_start(node.body) <= spot <= _end(node.body) for spot in spots)]
    return Source(_as_definition(found[-1]), code.co_filename, lines, 0) if found else None


def _start(node: Any) -> tuple[Any, Any]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[Any, Any]:
    return node.end_lineno, node.end_col_offset


def _as_definition(node: Any) -> ast.FunctionDef:
    if isinstance(node, ast.FunctionDef):
        return node
    definition: Any = ast.parse("def function(): pass").body[0]
    definition.args, definition.body = node.args, [ast.copy_location(ast.Return(node.body), node.body)]
    return ast.copy_location(definition, node)


def transformed(source: Source, transformers: Sequence[ast.NodeTransformer]) -> Source:
    module: Any = ast.Module([source.tree], [])
    for transformer in transformers:
        module = transformer.visit(module)
    return source._replace(tree=_unshared(ast.fix_missing_locations(module)).body[0])


def _unshared(node: Any) -> Any:
    """A copy in which no node is in two places, since what is known about a node depends on its place."""
    if isinstance(node, list):
        return list(map(_unshared, node))
    if not isinstance(node, ast.AST):
        return node
    twin = copy.copy(node)
    vars(twin).update((name, _unshared(child)) for name, child in ast.iter_fields(node))
    return twin


def excerpt(source: Source, node: Any, function: str) -> str:
    """The file and line of a node, with its text underlined."""
    number = node.lineno + source.offset
    line = source.lines[number - 1].rstrip().encode()
    end = node.end_col_offset if node.end_lineno == node.lineno else len(line)
    before, marked = line[: node.col_offset].decode().lstrip(), line[node.col_offset : end].decode()
    carets = " " * _width(before) + "^" * max(_width(marked), 1)
    text = line.decode().strip().replace("\t", " ")
    return f'  File "{source.file}", line {number}, in {function}\n    {text}\n    {carets}'


def _width(text: str) -> int:
    import unicodedata

    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
