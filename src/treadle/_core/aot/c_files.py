"""The text of an export's header and source file."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

from treadle._core.aot import c_config
from treadle._core.aot.c_text import Definitions, read_part
from treadle._core.aot.c_wrappers import Function, tvm_ffi_entry
from treadle._core.aot.embedding import Embedder
from treadle._version import VERSION

TITLE = "Kernels exported by Treadle"
LIBRARY_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_SYSTEM_HEADERS = "dlfcn fenv math pthread sched signal stdarg stddef stdio stdlib string time unistd".split()
_BEGIN_C, _END_C = '#ifdef __cplusplus\nextern "C" {\n#endif', "#ifdef __cplusplus\n}\n#endif"
_STATIC_NAME = re.compile(r"^(?:__attribute__\(.*\) )?static [\w *]*?(\w+)(?:[(\[;]| =)", re.MULTILINE)


def header(name: str, functions: Sequence[Function]) -> str:
    parts = [
        f"/* {TITLE} {VERSION}. */\n#ifndef TREADLE_EXPORT_{name}\n#define TREADLE_EXPORT_{name}",
        "#include <stdbool.h>\n#include <stdint.h>",
        "#ifndef TREADLE_TYPES\n#define TREADLE_TYPES\n",
        read_part("types.h"),
        "/* In a configuration, a field whose `has_` flag is false is None, and a y or z of zero is one. */",
        c_config.declarations(),
        "#endif",
        _BEGIN_C,
        f"/* Why this thread's latest failed call failed. */\nconst char* {name}_last_error(void);",
        "/* A NULL tensor is an empty array, and a NULL `config` is the one given at export. Without `dim`, a\n"
        " * launch has the threads of its configuration, or else those that its arguments imply, or else it fails. */",
        *(function.declaration for function in functions),
        _END_C,
        "#endif\n",
    ]
    return "\n\n".join(parts)


def source(
    name: str,
    definitions: Definitions,
    embedders: Sequence[Embedder],
    functions: Sequence[Function],
    main: Function | None,
) -> str:
    """`main` is what a call of the library itself runs."""
    backends = {"cpu": "NULL", "cuda": "NULL"} | {x.target: f"&{x.target}_backend" for x in embedders}
    parts = [*map(read_part, ("errors.c", "records.c", "devices.c", "arguments.c", "dim.c", "launch.c"))]
    parts += [c_config.checker(), read_part("tvm_ffi.c"), c_config.field_tables(), *(x.finish() for x in embedders)]
    parts.append(
        f"static const Backend* backend_of(bool is_cuda) {{ return is_cuda ? {backends['cuda']} : {backends['cpu']}; }}"
    )
    parts.append("\n".join(definitions.texts))
    taken = {word for part in parts for word in _STATIC_NAME.findall(part)}
    for symbol in sorted(taken.intersection(f"{name}_{function.name}" for function in functions)):
        parts = _with_private_name(parts, symbol)
    # tvm-ffi looks for a function's own name, and for "main". Only a name with the prefix is sure to be this export's.
    shared = {function.name: function for function in functions} | ({"main": main} if main else {})
    entries = shared | {f"{name}_{function.name}": function for function in functions}
    parts += [tvm_ffi_entry(symbol, function, shared.get(symbol) is function) for symbol, function in entries.items()]
    definitions.at_least("MOST_ARGUMENT_BYTES", 8)
    settings = [
        f"/* {TITLE} {VERSION}. */",
        "#ifndef _GNU_SOURCE\n#define _GNU_SOURCE\n#endif",
        *(f"#include <{header}.h>" for header in _SYSTEM_HEADERS),
        "#pragma GCC visibility push(default)",
        f'#include "{name}.h"',
        f"#define TREADLE_LAST_ERROR {name}_last_error",
        *(f"#define TREADLE_{macro} {value}" for macro, value in definitions.macros.items()),
        f'#define TVM_FFI_LIBRARY "libtvm_ffi{LIBRARY_SUFFIX}"',
    ]
    return "\n\n".join(["\n".join(settings), _BEGIN_C, *parts, _END_C, "#pragma GCC visibility pop\n"])


def _with_private_name(parts: Sequence[str], symbol: str) -> list[str]:
    """The run time has a `run_forward`, and so has an export named "run" of a kernel named "forward"."""
    renaming, public = (
        f"#define {symbol} treadle_own_{symbol}",
        re.compile(rf"^TreadleStatus {symbol}\(.*", re.MULTILINE),
    )
    return [renaming, *(public.sub(rf"#undef {symbol}\n\g<0>\n{renaming}", part) for part in parts)]
