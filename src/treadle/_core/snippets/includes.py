"""Finds the user's headers that some C++ includes, so that an edit to one is seen without asking a compiler.

Conditions are not evaluated, so this may list a file too many. Headers that come with the compiler are not listed.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle._core.settings.command_lines import split_command

# A definition counts too, since `#include NAME` may use it.
_NAMED_FILE = re.compile(r'(?:#\s*(?:include|include_next|define\s+\w+)|__has_include\s*\()\s*["<]([^">\n\0]+)[">]')
_FLAG = re.compile(r"^(-I|-isystem|-iquote|-idirafter|-include|-D\w+=)\n?(.+)", re.MULTILINE)


def included_files(text: str, options: Mapping[str, Any]) -> dict[str, str | None]:
    """The contents of each path at which the compiler may look for a header, or None if no file is there."""
    extra = options.get("extra_build_options")
    folders, pending = list(extra.include_dirs if extra else ()), [("", name) for name in _NAMED_FILE.findall(text)]
    for flag, value in _FLAG.findall("\n".join(split_command(options.get("cpu_compiler_flags") or ""))):
        if flag == "-include" or flag.startswith("-D"):
            pending.append(("", value.strip('"<>')))
        else:
            folders.append(value)
    files: dict[str, str | None] = {}
    for beside, name in pending:
        for path in (os.path.realpath(os.path.join(folder, name)) for folder in _absolute(name, [beside, *folders])):
            if path not in files:
                contents = files[path] = _read(path)
                pending += [(os.path.dirname(path), inner) for inner in _NAMED_FILE.findall(contents or "")]
    return files


def included_digest(text: str, options: Mapping[str, Any]) -> str:
    """Changes with the contents of any of those files. Empty if there are none."""
    contents = list(included_files(text, options).values())
    return hashlib.sha256(ascii(contents).encode()).hexdigest() if contents else ""


def _absolute(name: str, folders: list[str]) -> list[str]:
    """The compiler runs in an empty folder, so a relative path leads nowhere."""
    return [folder for folder in folders if os.path.isabs(os.path.join(folder, name))]


def _read(path: str) -> str | None:
    try:
        return Path(path).read_text(encoding="latin-1") if os.path.isfile(path) else None
    except OSError:
        return None
