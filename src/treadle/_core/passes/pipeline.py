"""Runs a list of passes. `cpu/pipeline.py` and `cuda/pipeline.py` hold the lists.

A pass takes a function and a *job*, and gives a function. It never changes the one that it takes; with nothing to do,
it may give that one back. The job holds the options and whatever else the list's passes need or find out.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from treadle._core.errors import ArgumentValueError
from treadle._core.ir import Function, format_function
from treadle._core.ir.blocks import reachable_nodes
from treadle._core.ir.building import with_room_for_frames

verifies = False
"""Whether to check each pass's output, and that its input is unchanged. The tests and the fuzzer turn it on."""

_report: ContextVar[list[tuple[str, str]] | None] = ContextVar("report", default=None)


class _HasOptions(Protocol):
    @property
    def options(self) -> Mapping[str, Any]: ...


Job = TypeVar("Job", bound=_HasOptions)


class Pass(NamedTuple, Generic[Job]):
    name: str
    run: Callable[[Function, Job], Function]
    when: Callable[[Job], object] | None = None  # None is always
    optional: bool = False  # It only makes code faster, so the option `skip_passes` may name it.
    removes: str = ""  # The operations that the verifier refuses from here to the end of the list.


@with_room_for_frames
def run_passes(passes: Sequence[Pass[Job]], function: Function, job: Job) -> Function:
    skipped, report, gone = _skipped(job.options), _report.get(), set[str]()
    for each in passes:
        if (each.when and not each.when(job)) or (each.optional and each.name in skipped):
            continue
        gone.update(each.removes.split())
        start = time.perf_counter()
        function = _run_verified(each, function, job, gone) if verifies else each.run(function, job)
        if report is not None:
            report.append((f"{each.name} ({1000 * (time.perf_counter() - start):.2f} ms)", format_function(function)))
    return function


def _skipped(options: Mapping[str, Any]) -> list[str]:
    return (options.get("skip_passes") or "").replace(",", " ").split()


def check_skipped(options: Mapping[str, Any], every_pass: Callable[[], Sequence[Pass[Any]]], where: str) -> None:
    """Raise if the option `skip_passes` names anything but a back end's optional passes."""
    for name in _skipped(options):
        known = list(dict.fromkeys(each.name for each in every_pass() if each.optional))
        if name not in known:
            raise ArgumentValueError(f"skip_passes cannot name {name!r} {where}; it may name {', '.join(known)}")


def _structure(function: Function) -> list[Any]:
    regions, parts = [function.body], list[Any]()
    for node in reachable_nodes(function):
        parts += node, node.op, node.attr, *node.args, *node.results
        regions += node.regions
    return [*parts, *((len(region.nodes), *region.params, *region.yields) for region in regions)]


def _run_verified(each: Pass[Job], function: Function, job: Job, gone: set[str]) -> Function:
    from treadle._core.ir.verifier import MalformedIR, verify

    before = _structure(function)
    result = each.run(function, job)
    try:
        if _structure(function) != before:
            raise MalformedIR("its input has changed")
        if result is not function or each.removes:
            verify(result, gone)
    except MalformedIR as error:
        raise MalformedIR(f"after the pass {each.name}: {error}") from None
    return result


@contextlib.contextmanager
def reporting(function: Function) -> Iterator[list[str]]:
    """Gives a list that, after the block, has the text of `function` and of what each pass in the block made."""
    steps, sections = [("front end", format_function(function))], list[str]()
    token = _report.set(steps)
    try:
        yield sections
    finally:
        _report.reset(token)
    for (heading, text), (_, before) in zip(steps, [("", ""), *steps], strict=False):
        sections.append(f"=== {heading} ===\n" + ("No change.\n" if text == before else text))
