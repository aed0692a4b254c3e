"""Decides how each replay of a graph runs: step by step and timed, which is a probe, or by a schedule.

The first replays are probes. So are a few later ones: ever more rarely, sooner when the replays' time changes, and for
as long as a kernel's width is on trial.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from treadle._core.cpu.launch.tuning import Tuner
from treadle._core.cpu.pool import Fault, Printer, Task, native, replay
from treadle._core.cpu.pool.stages import Stages
from treadle._core.cpu.replay import jobs, steps
from treadle._core.cpu.replay.schedule import WORK_PER_WORKER, Schedule
from treadle._core.settings import profiling

_PROBES = 2  # Each step counts with its least time, so that one disturbance does no harm.

# In seconds.
_REVIEW_INTERVAL = 0.02
_ANALYSIS_PER_STEP = 8e-6  # A schedule costs about five times this. Until replays have taken as long, it is left out.

_LEAST_ALONE = 20_000  # nanoseconds; without a schedule, a step of this length may want helpers of its own

_PATIENCE = 30  # times as long as the last probes and their schedule took
_BACK_OFF = 4
_DRIFT = 1.5
# Times that of a trial in plain launches. Its compilation takes a core from every step, and its probes run unscheduled.
_TRIAL_COST = 4


class _Work:
    """A step that is not a branch or loop. Equal launches share one."""

    call: replay.Call  # It runs the step by itself.
    cost: float | None = None  # nanoseconds on one worker, once it has run in a probe
    least_cost = math.inf  # in the present round of probes
    runs = 0  # in the last probe

    def as_jobs(self, is_analysed: bool) -> list[jobs.Job] | None:
        """None if it is to run by itself. Jobs that are not analysed stay in order, on one worker."""
        if self.cost is None or profiling.active or (self.cost >= _LEAST_ALONE and not is_analysed):
            return None
        return self._jobs(self.cost, is_analysed)

    def _jobs(self, cost: float, is_analysed: bool) -> list[jobs.Job] | None:
        return None


class _Transfer(_Work):
    def __init__(self, job: jobs.Job, task: Task) -> None:
        self._job, run = job, task.run
        if profiling.active:
            run = profiling.active.timed(run, profiling.Tally("(copies and fills in graphs)"), task.work_address)
        self.call = replay.Call(run, job.block, None, task.work_address)

    def _jobs(self, cost: float, is_analysed: bool) -> list[jobs.Job] | None:
        return [self._job._replace(cost=cost)]


class _Launch(_Work):
    def __init__(self, step: steps.Launch, analyse: Callable[..., list[jobs.Job] | None]) -> None:
        (self.program, self.block), self._analyse = step, analyse
        self.plan, self.tuner = self.program.planned(self.block)
        self.use_width(self.tuner.best)
        # The IR is at hand now, or an earlier run has stored these. Later they could cost a lowering, in mid-replay.
        self.program.argument_use, self.program.summed_types  # noqa: B018

    def use_width(self, width: int | None) -> None:
        self.width, self.runnable = width, self.program.runnable(self.plan, width, self.block)
        self.call = replay.Call(
            self.runnable.run, self.block, self.runnable.raise_fault, self.runnable.task.work_address
        )

    def _jobs(self, cost: float, is_analysed: bool) -> list[jobs.Job] | None:
        if not is_analysed:
            return [jobs.launch_job(self.runnable, self.block, cost)]
        return self._analyse(self.program, self.runnable, self.block, cost)


class Player:
    """Any number of Python threads may call `run`, but not at once if the graph has atomics."""

    def __init__(self, cache: native.Cache, recorded: Sequence[steps.Step], workers: int) -> None:
        self._cache, self._workers = cache, workers
        self._memory = memory = jobs.Memory()
        self._analyse = functools.partial(jobs.launch_jobs, workers=workers, memory=memory, cache=cache)
        self._work: dict[Any, list[_Work]] = {}
        self._tree = list(self._expand(recorded))
        self._launches: dict[Tuner, list[_Launch]] = defaultdict(list)
        for work in self._all_work():
            if isinstance(work, _Launch) and not work.tuner.is_settled:
                self._launches[work.tuner].append(work)
        self._on_trial: list[Tuner] = []
        self._started: set[tuple[Tuner, int | None]] = set()  # rivals that have been asked for
        self._in_order: dict[tuple[int | None, ...], tuple[replay.Replay, list[_Work]]] = {}  # by widths
        self._plain, _ = self._in_order_at({tuner: tuner.best for tuner in self._launches})
        self._scheduled: replay.Replay | None = None
        self._helpers = 0
        self._probes_left = _PROBES
        self._deciding = threading.Lock()
        self._total_time = self._overhead = self._since_schedule = self._patience = 0.0
        self._usual_time: float | None = None
        self._recent: list[float] = []
        self._next_review = 0.0

    def _all_work(self) -> Iterator[_Work]:
        return itertools.chain.from_iterable(self._work.values())

    def _expand(self, recorded: Sequence[steps.Step]) -> Iterator[Any]:
        for step in recorded:
            if isinstance(step, steps.If):
                yield step._replace(then=list(self._expand(step.then)), otherwise=list(self._expand(step.otherwise)))
            elif isinstance(step, steps.While):
                yield step._replace(body=list(self._expand(step.body)))
            else:
                if step not in self._work:
                    self._work[step] = self._work_of(step)
                yield from self._work[step]

    def _work_of(self, step: steps.Launch | steps.Copy | steps.Fill | steps.HostCall) -> list[_Work]:
        if isinstance(step, steps.Launch):
            return [_Launch(step, self._analyse)]
        if isinstance(step, steps.HostCall):
            work = _Work()
            work.call = replay.Call(operator.call, step.action)
            return [work]
        return [_Transfer(job, self._task_of(job)) for job in jobs.transfer_jobs(step, self._memory, self._cache)]

    def _task_of(self, job: jobs.Job) -> Task:
        grain, workers = job.grain * (job.total // job.rows), min(self._workers, job.rows)
        return Task(
            self._cache, job.entry, total=job.total, grain=grain, cost=job.cost / job.total, max_workers=workers
        )

    def run(self) -> None:
        """An exception in a step, or Ctrl-C, ends the replay."""
        scheduled = self._scheduled
        if scheduled is None:
            if not self._deciding.acquire(blocking=False):
                return self._plain.run()
            try:
                if self._probes_left:
                    return self._probe()
                scheduled = self._scheduled or self._schedule()
            finally:
                self._deciding.release()
        if self._helpers:
            native.ensure_helpers(self._cache, self._helpers)
        start = time.perf_counter()
        try:
            scheduled.run()
        except BaseException:
            self._memory.clear_copies()
            raise
        end = time.perf_counter()
        self._recent.append(end - start)
        if end >= self._next_review and self._deciding.acquire(blocking=False):
            try:
                self._next_review = end + _REVIEW_INTERVAL
                self._review()
            finally:
                self._deciding.release()

    # Probes

    def _in_order_at(self, widths: dict[Tuner, int | None]) -> tuple[replay.Replay, list[_Work]]:
        """Also gives the work of each call."""

        def calls(run: list[_Work]) -> list[replay.Call]:
            order.extend(run)
            return [each.call for each in run]

        self._use_widths(widths)
        if (key := tuple(widths.values())) not in self._in_order:
            order: list[_Work] = []
            self._in_order[key] = replay.Replay(self._cache, self._lower(self._tree, calls)), order
        return self._in_order[key]

    def _probe(self) -> None:
        start = time.perf_counter()
        widths = {tuner: tuner.next_width() if tuner in self._on_trial else tuner.best for tuner in self._launches}
        in_order, order = self._in_order_at(widths)
        times: dict[_Work, float] = defaultdict(float)
        for work in order:
            work.runs = 0
        for work, (nanoseconds, runs) in zip(order, in_order.run_timed(), strict=True):
            times[work] += nanoseconds
            work.runs += runs
        self._total_time += time.perf_counter() - start
        if self._on_trial:
            self._record_trials(widths, times)
            return
        self._overhead += time.perf_counter() - start
        self._probes_left -= 1
        for work, total in times.items():
            if work.runs:
                work.cost = work.least_cost = min(work.least_cost, total / work.runs)

    def _use_widths(self, widths: dict[Tuner, int | None]) -> None:
        for tuner, width in widths.items():
            for launch in self._launches[tuner]:
                if launch.width != width:
                    launch.use_width(width)

    def _record_trials(self, widths: dict[Tuner, int | None], times: dict[_Work, float]) -> None:
        """All the launches of a variant in one replay count as one, since each may have other data."""
        for tuner in self._on_trial[:]:
            launches = self._launches[tuner]
            threads = sum(launch.runs * launch.plan.total * launch.plan.inner_threads for launch in launches)
            if threads:
                tuner.record(widths[tuner], 1e-9 * sum(times[launch] for launch in launches), threads)
            if not (threads and tuner.is_due):
                self._on_trial.remove(tuner)
            if tuner.is_settled:
                launches[0].program.keep_winner(launches[0].plan.variant, tuner)
        if not self._on_trial:
            self._in_order.clear()

    def _review(self) -> None:
        recent, self._recent = self._recent, []
        if not recent or self._scheduled is None:
            return
        self._total_time += sum(recent)
        self._since_schedule += sum(recent)
        least = min(recent)
        self._usual_time = self._usual_time or least
        has_drifted = not 1 / _DRIFT < least / self._usual_time < _DRIFT
        is_due = self._since_schedule >= (_PATIENCE * self._overhead if has_drifted else self._patience)
        self._on_trial = self._ready_for_trial(len(recent))
        has_new_width = any(launches[0].width != tuner.best for tuner, launches in self._launches.items())
        if is_due or self._on_trial or has_new_width:
            self._scheduled, self._probes_left, self._overhead = None, _PROBES, 0.0

    def _ready_for_trial(self, replays: int) -> list[Tuner]:
        """At most one rival starts to be compiled, so that no replay is held up for long."""
        ready, may_start = [], True
        for tuner, launches in self._launches.items():
            if not tuner.is_due:
                nanoseconds = sum((launch.cost or 0) * launch.runs for launch in launches)
                tuner.record(tuner.best, 1e-9 * nanoseconds * replays / _TRIAL_COST, 1)
            elif any(launch.runs for launch in launches):
                is_started = (tuner, tuner.rival) in self._started
                if is_started or may_start:
                    may_start &= is_started
                    self._started.add((tuner, tuner.rival))
                    ready += [tuner] * launches[0].program.start_width(launches[0].plan, tuner.rival)
        return ready

    # Schedules

    def _schedule(self) -> replay.Replay:
        start = time.perf_counter()
        self._use_widths({tuner: tuner.best for tuner in self._launches})
        work = list(self._all_work())
        is_repaid = self._total_time >= _ANALYSIS_PER_STEP * len(self._plain.calls)
        known = functools.cache(lambda each, is_analysed: each.as_jobs(is_analysed))
        self._helpers = 0

        def calls(run: list[_Work]) -> Iterator[replay.Call]:
            is_analysed = is_repaid and sum(each.cost or 0 for each in run) >= 2 * WORK_PER_WORKER
            for is_plain, group in itertools.groupby(run, lambda each: known(each, is_analysed) is None):
                if is_plain:
                    yield from (each.call for each in group)
                else:
                    schedule = Schedule([job for each in group for job in known(each, is_analysed)])
                    yield self._call_of(schedule, is_analysed)

        self._scheduled = scheduled = replay.Replay(self._cache, self._lower(self._tree, calls))
        for each in work:
            each.least_cost = math.inf
        self._overhead += time.perf_counter() - start
        self._patience = max(_PATIENCE * self._overhead, _BACK_OFF * min(self._patience, self._since_schedule))
        self._since_schedule, self._usual_time, self._recent = 0.0, None, []
        return scheduled

    def _call_of(self, schedule: Schedule, is_analysed: bool) -> replay.Call:
        planned = schedule.stages(self._workers) if is_analysed else schedule.in_order()
        stages = Stages(self._cache, planned, Printer(functools.partial(_text_of, schedule)))
        self._helpers = max(self._helpers, stages.workers - 1)
        return replay.Call(stages.task.run, stages.block, functools.partial(_raise_fault, schedule, stages))

    def _lower(self, tree: Sequence[Any], calls: Callable[[list[_Work]], Any]) -> list[replay.Step]:
        """`calls` gives those of a run of steps with no branch or loop."""
        lowered: list[replay.Step] = []
        for is_straight, items in itertools.groupby(tree, lambda item: isinstance(item, _Work)):
            if is_straight:
                lowered += calls(list(items))
                continue
            for item in items:
                bodies = (self._lower(body, calls) for body in item[1:])
                lowered.append((replay.If if isinstance(item, steps.If) else replay.While)(item.condition, *bodies))
        return lowered


def _raise_fault(schedule: Schedule, _records: Stages, fault: Fault) -> NoReturn:
    """Being bound to this is what keeps the records alive for as long as their call."""
    launch, thread = schedule.locate(fault.thread)
    launch.raise_fault(fault._replace(thread=thread))


def _text_of(schedule: Schedule, thread: int, site: int, values: bytes) -> str:
    launch, thread = schedule.locate(thread)
    assert launch.task.on_print is not None
    return launch.task.on_print.text_of(thread, site, values)
