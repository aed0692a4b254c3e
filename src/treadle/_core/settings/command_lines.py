"""Splits a user's command or flags, such as those in CXX, as the system's shell would."""

import shlex
import sys


def split_command(text: str) -> list[str]:
    """On Windows a backslash belongs to a path, and escapes nothing."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape = ""
    return list(lexer)
