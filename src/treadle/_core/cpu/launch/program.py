"""A kernel on the CPU: compiles a variant when a launch first needs it, and runs it on the pool."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from treadle._core.cpu import jit
from treadle._core.cpu.binary import ENTRY, Binary, Site, optimisation_level
from treadle._core.cpu.launch import exclusion
from treadle._core.cpu.launch.known_plans import KnownPlans
from treadle._core.cpu.launch.layouts import launch_extents, thread_index
from treadle._core.cpu.launch.machine_code import Loaded, MachineCode
from treadle._core.cpu.launch.plan import Plan
from treadle._core.cpu.launch.privatisation import PrivateCopies
from treadle._core.cpu.launch.subject import Subject
from treadle._core.cpu.launch.thread_order import ThreadOrder
from treadle._core.cpu.launch.tuning import SHORTEST_TIMED, Tuner
from treadle._core.cpu.launch.variant import Variant
from treadle._core.cpu.pool import Fault, Printer, Task, usable_cores
from treadle._core.cpu.shared_code import Cache
from treadle._core.cpu.target import Target, host_target
from treadle._core.ir import Kernel, format_function, scalar_type
from treadle._core.ir.building import build_lock
from treadle._core.ir.faults import fault_error
from treadle._core.passes.analysis.dependences.witnesses import Dependence
from treadle._core.settings import profiling

if TYPE_CHECKING:
    from treadle._core.cpu.launch.planning import Planner
    from treadle._core.passes.analysis.argument_use import ArgumentUse

_MOST_REMEMBERED = 4096  # kinds of launch; each step of a taped simulation is one


class _Runner(NamedTuple):
    run: Callable[[bytes], Fault | None]
    plan: Plan
    sites: tuple[Site, ...]
    task: Task
    alone: Callable[[bytes], Fault | None]  # `run`, where no other Python thread's atomics can interfere
    library: jit.Library  # which lives as long as this does
    tuner: Tuner | None = None  # while the width is not settled


class _Usual(NamedTuple):
    """A settled launch on arrays that are apart."""

    is_like: Callable[[bytes], bool]
    plan: Plan
    runner: _Runner


class Runnable(NamedTuple):
    """A launch of a graph, at one width."""

    run: Callable[[bytes], Fault | None]
    raise_fault: Callable[[Fault], NoReturn]
    task: Task
    plan: Plan
    width: int


class Program:
    is_one_pass = True  # A launch is one run of the pool.
    is_phased = False  # Its threads wait for the whole grid, so they are meant to share elements, and need no order.

    def __init__(self, kernel: Kernel | Subject, options: Mapping[str, Any], cache: Cache) -> None:
        self._subject = subject = kernel if isinstance(kernel, Subject) else Subject(lambda: kernel, options, cache)
        self._options = options
        self.cpu_threads: int | None = options["cpu_threads"]
        self._cache = cache
        self._traits = traits = subject.traits
        self._plans = KnownPlans(traits, subject.notes, lambda *launch: subject.planner.plan(*launch))
        self._order = ThreadOrder(traits, subject.notes, lambda *launch: subject.planner.suspects(*launch))
        self._facts, self.has_atomics = self._order.facts, traits.has_atomics
        self._code = MachineCode(subject)
        self._runners: dict[tuple[bytes, ...], _Runner] = {}  # by the facts of a launch
        self._current: dict[Plan, _Runner] = {}  # by the plan of a launch, which leaves the width open
        self._usual: dict[tuple[bytes, ...], _Usual | None] = {}  # by the shapes of a launch
        self._runners_by_plan: dict[Plan, _Runner] = {}
        self._tuners: dict[Variant, Tuner] = {}
        self._latest: Plan | None = None
        self._recording = threading.Lock()
        self.written_arrays = {traits.arrays[position].name for position in traits.written}
        self.translate = subject.translate

    @property
    def _planner(self) -> Planner:
        """On a warm start this lowers the kernel, so launches and captures ask it only through the subject's notes."""
        return self._subject.planner

    @functools.cached_property
    def argument_use(self) -> ArgumentUse:
        return _argument_use(self._subject)

    @functools.cached_property
    def summed_types(self) -> dict[int, str | None]:
        """The scalar types of the arrays that it only adds to, by the offsets of their addresses."""
        traits = self._traits
        updated = [traits.arrays[position] for position in traits.updated]
        if not updated:
            return {}
        return self._subject.notes.recall(
            "summed types", lambda: {traits.offsets[x.data]: self._planner.updates.summed_type(x) for x in updated}
        )

    def _dependence(self, block: bytes) -> Dependence | None:
        return None if self.is_phased else self._order.dependence(block)

    def depends_on_order(self, block: bytes) -> bool:
        return self._dependence(block) is not None

    def launch(self, block: bytes) -> None:
        runner = self._runners.get(self._facts(block)) or self._find_runner(block)
        if runner.tuner is None:
            fault = runner.run(block)
        else:
            runner, fault = self._run_trial(runner.plan, runner.tuner, block)
        if fault is not None:
            self._raise(runner, block, fault)

    def _run_trial(self, plan: Plan, tuner: Tuner, block: bytes) -> tuple[_Runner, Fault | None]:
        width = tuner.next_width()
        runner = self._runner_at(plan, width, len(block))
        start = time.perf_counter()
        fault = runner.run(block)
        seconds = time.perf_counter() - start
        if self._recording.acquire(blocking=False):
            tuner.record(width, seconds, plan.total * plan.inner_threads)
            self._recording.release()
            if tuner.is_settled:
                self.keep_winner(plan.variant, tuner)
        if tuner.is_settled or seconds < SHORTEST_TIMED:
            best = self._current[self._exact_plan(block)] = self._runner_at(plan, tuner.best, len(block))
            self._keep(block, best)
        return runner, fault

    def planned(self, block: bytes) -> tuple[Plan, Tuner]:
        """The plan of a launch, with its width left to the tuner."""
        plan = self._plan_for(block)
        if plan.variant not in self._tuners:
            self._tuners[plan.variant] = self._new_tuner(plan)
        return plan, self._tuners[plan.variant]

    def runnable(self, plan: Plan, width: int | None, block: bytes) -> Runnable:
        runner = self._runner_at(plan, width, len(block))
        lanes = self._code.load(runner.plan.variant).binary.width
        return Runnable(runner.alone, functools.partial(self._raise, runner, block), runner.task, runner.plan, lanes)

    def start_width(self, plan: Plan, width: int | None) -> bool:
        """Begin to compile a rival in the background. Tells whether it is ready."""
        return self._code.start(self._at_width(plan, width).variant)

    def start(self, block: bytes | None = None) -> None:
        """Begin to compile, in the background, what this launch will need, or else what `prepare` will."""
        self._code.start(self._at_best(self._latest_plan() if block is None else self._plan_for(block)).variant)

    def prepare(self) -> None:
        self._code.load(self._plan().variant)

    def shown_variant(self) -> Variant:
        """That of the latest new kind of launch, or else of a large one on contiguous arrays."""
        return self._plan().variant

    def inspect(self, stage: str) -> str:
        """The "ir", "llvm" or "asm" of `shown_variant`."""
        if stage == "ir":
            with build_lock:
                return format_function(self._planner.kernel.function)
        text = self.translate(self.shown_variant(), host_target()).text
        return text if stage == "llvm" else jit.assembly(text, host_target(), optimisation_level(self._options))

    def explain(self, plan: Plan | None = None) -> str:
        from treadle._core.cpu.explanation import explanation

        plan = plan or self._plan()
        return explanation(self._planner, plan, self.translate(plan.variant, host_target()))

    def object_code(self, target: Target) -> bytes:
        """The code for a large launch on contiguous arrays, on any processor that LLVM has been set up for."""
        text = self.translate(self._typical_plan().variant, target).text
        return jit.compile_object(text, target, optimisation_level(self._options))

    def typical_binary(self) -> tuple[Variant, Target, Binary]:
        """What `adopt` takes, in this process or another."""
        variant = self._typical_plan().variant
        return variant, host_target(), self._code.load(variant).binary

    def adopt(self, variant: Variant, target: Target, binary: Binary) -> None:
        """Use code that was compiled ahead of time, if that was for this kind of processor."""
        if target == host_target():
            self._code.adopt(variant, binary)

    def _typical_plan(self) -> Plan:
        key = "typical plan", usable_cores()
        return self._subject.notes.recall(key, lambda: self._planner.typical_plan(self.is_phased))

    def _latest_plan(self) -> Plan:
        return self._served(self._latest) if self._latest else self._typical_plan()

    def _plan(self) -> Plan:
        return self._at_best(self._latest_plan())

    def _at_best(self, plan: Plan) -> Plan:
        """At the width that has won the trials so far, or those of an earlier run."""
        tuner, ranked = self._tuners.get(plan.variant), self._subject.notes.get(("widths", plan.variant))
        return self._at_width(plan, tuner.best if tuner else ranked and ranked[0])

    def keep_winner(self, variant: Variant, tuner: Tuner) -> None:
        """The next run begins with it, and tries the others again, since its data may be different."""
        ranked = tuner.best, *(width for width in tuner.widths if width != tuner.best)
        if self._subject.notes.get(("widths", variant)) != ranked:
            self._subject.notes.put(("widths", variant), ranked)

    def _at_width(self, plan: Plan, width: int | None) -> Plan:
        return plan if width is None else plan._replace(variant=plan.variant._replace(width=width))

    def _exact_plan(self, block: bytes) -> Plan:
        self._latest = plan = self._plans.plan(block, self._dependence(block))
        return plan

    def _plan_for(self, block: bytes) -> Plan:
        return self._served(self._exact_plan(block))

    def _served(self, plan: Plan) -> Plan:
        """A launch of a few threads could never repay a compilation, so it takes any code that fits."""
        if plan.variant.most_threads is not None and plan.variant not in self._tuners:
            known = [each._replace(width=None) for each in self._code.variants]
            fitting = [each for each in known if each.serves(plan.variant)]
            plan = plan._replace(variant=fitting[0]) if fitting and plan.variant not in fitting else plan
        return plan

    def _find_runner(self, block: bytes) -> _Runner:
        """Programs often launch on new arrays of the same shapes, so that case is quick."""
        shapes = self._order.shapes(block)
        if (usual := self._usual.get(shapes)) and usual.is_like(block):
            self._latest = usual.plan
            return self._keep(block, usual.runner)
        exact = self._exact_plan(block)
        if runner := self._current.get(exact):
            if shapes not in self._usual and runner.tuner is None:
                test = self._order.likeness(block)
                self._usual[shapes] = test and _Usual(test, exact, runner)
            return self._keep(block, runner)
        plan = self._at_best(self._served(exact))
        draft = self._code.draft(plan.variant, plan.total * plan.inner_threads)
        if draft is not None:
            return self._make_runner(plan, draft, len(block))
        runner = self._current[exact] = self._runner(block)
        return self._keep(block, runner)

    def _keep(self, block: bytes, runner: _Runner) -> _Runner:
        if len(self._runners) > _MOST_REMEMBERED:
            self._runners.clear()
            self._usual.clear()
        self._facts = facts = self._order.facts
        self._runners[facts(block)] = runner
        return runner

    def _new_tuner(self, plan: Plan) -> Tuner:
        binary = self._code.load(self._at_best(plan).variant).binary
        if ranked := self._subject.notes.get(("widths", plan.variant)):
            return Tuner(ranked[0], ranked[1:], len(binary.code))
        rivals = binary.rivals
        if plan.variant.most_threads is not None:  # most lanes are off, which matters if each thread is long
            rivals = (1,) * (binary.width > 1 and not self._traits.is_predictable)
        rivals = () if self._traits.is_reproducible or plan.keeps_width else rivals
        growth = 2 if binary.width in rivals else 1  # then its trials add a steady state
        return Tuner(None, rivals, growth * len(binary.code))

    def _runner(self, block: bytes) -> _Runner:
        if len(self._current) > _MOST_REMEMBERED:
            self._current.clear()
            self._runners_by_plan.clear()
        plan, tuner = self.planned(block)
        runner = self._runner_at(plan, tuner.best, len(block))
        return runner if tuner.is_settled else runner._replace(plan=plan, tuner=tuner)

    def _runner_at(self, plan: Plan, width: int | None, block_size: int) -> _Runner:
        plan = self._at_width(plan, width)
        runner = self._runners_by_plan.get(plan)
        if runner is None:
            runner = self._runners_by_plan[plan] = self._make_runner(plan, self._code.load(plan.variant), block_size)
        return runner

    def _make_runner(self, plan: Plan, loaded: Loaded, block_size: int) -> _Runner:
        binary, library = loaded
        share = -(-plan.total // (plan.workers or usable_cores()))
        task = Task(
            self._cache,
            library.address(ENTRY),
            total=plan.total,
            grain=plan.row or max(min(binary.width, share), 1),
            cost=binary.time * plan.inner_threads if self._traits.is_predictable or plan.keeps_order else None,
            is_reluctant=plan.keeps_order,
            max_workers=plan.workers,
            scratch_bytes=binary.scratch_bytes,
            on_print=_printer(plan, binary) if self._traits.prints else None,
            block_stride=block_size if plan.copied else 0,
        )
        copies = PrivateCopies(self._cache, task.run, plan.copied, plan.workers or 1) if plan.copied else None
        run = alone = copies.run if copies else task.run
        if profiling.active:
            threads, explain = plan.total * plan.inner_threads, functools.partial(self.explain, plan)
            tally = profiling.Tally(self._traits.name, threads, binary.width, explain)
            run = alone = profiling.active.timed(alone, tally, task.work_address)
        if self.has_atomics:
            run = exclusion.exclusive(self._cache, alone, functools.partial(_atomic_ranges, self._subject))
        return _Runner(run, plan, binary.sites, task, alone, library)

    def _raise(self, runner: _Runner, block: bytes, fault: Fault) -> NoReturn:
        site, layout, name = runner.sites[fault.site], runner.plan.variant.layout, self._traits.name
        if layout is not None and layout.width > 1:
            raise fault_error(site.check, fault.values, site.location, name, [fault.thread], "block")
        index = thread_index(fault.thread, launch_extents(block))
        raise fault_error(site.check, fault.values, site.location, name, index)


def _argument_use(subject: Subject) -> ArgumentUse:
    from treadle._core.passes.analysis.argument_use import argument_use  # Plain launches do without it.

    return subject.notes.recall(
        "argument use", lambda: argument_use(subject.planner.kernel, subject.planner.kernel.function)
    )


def _atomic_ranges(subject: Subject, block: bytes) -> exclusion.Ranges:
    return exclusion.atomic_ranges([(_argument_use(subject), block)])


def _printer(plan: Plan, binary: Binary) -> Printer:
    def text_of(thread: int, number: int, slots: bytes) -> str:
        site = binary.sites[number]
        types = enumerate(map(scalar_type, site.types))
        return site.check.message % tuple(type.decode(slots[8 * k : 8 * k + type.size]) for k, type in types)

    return Printer(text_of, is_in_order=plan.workers == 1 and binary.width == 1 and not plan.variant.order)
