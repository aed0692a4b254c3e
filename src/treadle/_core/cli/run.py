"""`treadle run`."""

import argparse
import importlib.util
import os
import runpy
import sys

from treadle._core import alias
from treadle._core.cli.errors import CommandError, print_program_error, require_processor
from treadle._core.settings.scopes import set_global

SUMMARY = "Run a program that says `import warp`, unchanged, on Treadle."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--check {races,nans}] [--keep-going] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument(
        "--check",
        action="append",
        choices=("races", "nans"),
        default=[],
        help="stop at the first data race on the CPU, or the first NaN or infinity; may be given twice",
    )
    parser.add_argument("--keep-going", action="store_true", help="print what --check finds, and carry on")
    add_program_arguments(parser)


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a Python file, and then its own arguments"
    )


def execute(options: argparse.Namespace) -> int:
    program = checked_program(options)
    if options.keep_going and not options.check:
        raise CommandError("--keep-going needs --check races or --check nans")
    if "races" in options.check:
        set_global("check_races", "print" if options.keep_going else True)
        set_global("enable_cpu_blocks", True)  # Blocks of one lane would hide the races between lanes.
    if "nans" in options.check:
        set_global("verify_fp" if options.keep_going else "check_finite", True)
    return run_program(program, options.is_module)


def checked_program(options: argparse.Namespace) -> list[str]:
    """The script or module, and its arguments."""
    program: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise CommandError(
            f"name a program: treadle {options.command} script.py, or treadle {options.command} -m module"
        )
    name = program[0]
    if not options.is_module and not os.path.exists(name):
        raise CommandError(f"there is no file {name}" + ("" if name.endswith(".py") else " (for a module, use -m)"))
    if not options.is_module and os.path.isdir(name) and not os.path.exists(os.path.join(name, "__main__.py")):
        raise CommandError(f"{name} is a folder with no __main__.py; name a file")
    require_processor()
    return program


def run_program(program: list[str], is_module: bool) -> int:
    name = program[0]
    enter_folder(os.getcwd() if is_module else os.path.dirname(os.path.realpath(name)))
    sys.argv = program
    try:
        if is_module:
            _check_module(name)
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        elif os.path.isdir(name):
            runpy.run_path(name, run_name="__main__")
        else:
            _run_script(name)
    except (CommandError, BrokenPipeError):
        raise
    except (Exception, KeyboardInterrupt) as error:
        print_program_error(error)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def enter_folder(folder: str) -> None:
    """Give a program, and the processes that it starts, the imports that it would have on Warp."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
    alias.install_as_warp()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [alias.SEARCH_FOLDER, os.environ.get("PYTHONPATH")]))


def _check_module(name: str) -> None:
    try:
        found = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        found = None
    if found is None:
        raise CommandError(f"there is no module {name}" + (" (for a file, drop -m)" if name.endswith(".py") else ""))


def _run_script(path: str) -> None:
    """Unlike runpy, leaves the script as `__main__` afterwards, for the threads and exit handlers that outlive it."""
    path = os.path.abspath(path)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = path
    exec(code, vars(main))
