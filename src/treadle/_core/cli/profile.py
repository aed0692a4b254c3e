"""`treadle profile`."""

import argparse
import contextlib
import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from treadle._core.cli import run
from treadle._core.cli.errors import CommandError
from treadle._core.settings import profiling
from treadle._core.settings.profiling import Profile, Tally

SUMMARY = "Run a program as `run` does, and list its CPU kernels by their share of the time."

_COSTLY_NOTE = re.compile(r"gather|scatter|lane by lane|with a lock|lanes leave|not vectorised")
_MOST_COSTLY_LINES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--top", type=_count, default=25, metavar="N", help="list this many kernels (default 25)")
    parser.add_argument("--explain", type=_count, default=3, metavar="N", help="explain the slowest N (default 3)")
    parser.add_argument("--trace", metavar="FILE", help="also write a timeline, as JSON that Perfetto opens")
    run.add_program_arguments(parser)
    parser.usage = "%(prog)s [-h] [--top N] [--explain N] [--trace FILE] (SCRIPT | -m MODULE) [ARGUMENT ...]"


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a count, got {text!r}")
    return int(text)


def execute(options: argparse.Namespace) -> int:
    program = run.checked_program(options)
    with _opened(options.trace) as trace:
        profile = profiling.active = Profile(keeps_events=trace is not None)
        process, output = os.getpid(), sys.stdout
        try:
            status: Any = run.run_program(program, options.is_module)
        except SystemExit as exit:
            status = exit
        elapsed, profiling.active = time.perf_counter_ns() - profile.start, None
        if os.getpid() == process:  # and not in a child that the program has forked
            if trace is not None:
                _write_trace(profile, trace)
            print("", *_report(profile, elapsed, options.top, options.explain), sep="\n", file=output)
    if isinstance(status, SystemExit):
        raise status
    return int(status)


def _opened(path: str | None) -> contextlib.AbstractContextManager[TextIO | None]:
    """Ahead of the run, which may be long and may change the directory."""
    if path is None:
        return contextlib.nullcontext()
    if path.endswith(".py"):
        raise CommandError(f"the trace would overwrite {path}; write --trace FILE.json before the program")
    try:
        return open(path, "w", encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write the trace {path}: {error.strerror}") from None


def _elapsed(tallies: Sequence[Tally]) -> int:
    return sum(tally.elapsed for tally in tallies)


def _report(profile: Profile, elapsed: int, top: int, explained: int) -> Iterator[str]:
    kernels = defaultdict[str, list[Tally]](list)
    for tally in profile.tallies[:]:
        if tally.runs:
            kernels[tally.name].append(tally)
    ranked = sorted(kernels.values(), key=_elapsed, reverse=True)
    total = sum(map(_elapsed, ranked))
    rest = max(elapsed - total - profile.compile_wait, 0)
    yield (
        f"{elapsed / 1e9:.3f} s in all: {total / 1e9:.3f} s in kernels, {profile.compile_wait / 1e9:.3f} s compiling "
        f"or loading them, and {rest / 1e9:.3f} s in Python and elsewhere"
    )
    if not ranked:
        yield "No kernel ran on the CPU."
        return
    yield ""
    yield " share   total ms  launches    us each  compile ms  width  cores  kernel"
    for tallies in ranked[:top]:
        spent, runs, name = _elapsed(tallies), sum(tally.runs for tally in tallies), tallies[0].name
        cores = sum(tally.work for tally in tallies) / max(spent, 1)
        yield (
            f"{spent / max(total, 1):6.1%}{spent / 1e6:11.2f}{runs:10}{spent / runs / 1e3:11.1f}"
            f"{profile.compile_time.get(name, 0) / 1e6:12.0f}{_usual(tallies).width or '-':>7}{cores:7.1f}  {name}"
        )
    if others := ranked[top:]:
        spent = sum(map(_elapsed, others))
        yield f"{spent / max(total, 1):6.1%}{spent / 1e6:11.2f}{'':47}  {len(others)} more"
    for explain in [explain for tallies in ranked if (explain := _usual(tallies).explain)][:explained]:
        yield ""
        yield from _abridged(explain())


def _usual(tallies: Sequence[Tally]) -> Tally:
    """The one with the most work done, which after a long run is at the width that won the trials."""
    return max(tallies, key=lambda tally: tally.runs * tally.threads)


def _abridged(explanation: str) -> Iterator[str]:
    """What it says of the whole kernel, and the first lines of source that cost more than they seem to."""
    whole, *lines = re.split(r"\n(?! )", explanation)
    costly = [line for line in lines if _COSTLY_NOTE.search(line.partition("\n")[2])]
    yield whole
    yield from costly[:_MOST_COSTLY_LINES]
    if len(costly) > _MOST_COSTLY_LINES:
        yield f"... and {len(costly) - _MOST_COSTLY_LINES} more such lines; wp.explain shows them all"


def _write_trace(profile: Profile, file: TextIO) -> None:
    """In the Trace Event Format, whose times are microseconds."""
    events = []
    for subject, thread, start, elapsed in profile.events[:]:
        event: dict[str, Any] = {"name": f"compile {subject}", "cat": "compile"}
        if isinstance(subject, Tally):
            event = {
                "name": subject.name,
                "cat": "launch",
                "args": {"threads": subject.threads, "width": subject.width},
            }
        place = {"pid": os.getpid(), "tid": thread, "ts": (start - profile.start) / 1e3, "dur": elapsed / 1e3}
        events.append({"ph": "X", **event, **place})
    json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
    if len(events) >= profiling.MOST_EVENTS:
        print(f"treadle profile: the trace holds only the first {len(events):,} events", file=sys.stderr)
