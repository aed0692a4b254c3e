"""Replays by a schedule. The steps' times are given, so nothing here depends on the machine's speed."""

import concurrent.futures
import itertools
import os
import signal
import sys

import numpy as np
import pytest

import treadle as wp
from treadle._core.cpu.launch.tuning import Tuner
from treadle._core.cpu.pool import native
from treadle._core.cpu.replay import player

from generated.graphs import COLUMNS, add_in_row, check, gather, mix, scatter, timings
from processes import finish, start_python

SHAPE = (64, COLUMNS)


@pytest.fixture(autouse=True)
def three_workers():
    wp.config.cpu_threads = 3
    with wp.ScopedDevice("cpu"):
        yield


@pytest.fixture
def stages(monkeypatch):
    """Those of the schedules that are made."""
    made, real = [], player.Stages
    monkeypatch.setattr(player, "Stages", lambda *given: (made.extend(given[1]), real(*given))[1])
    return made


def scheduled(program, cost=50_000):
    with timings(lambda: cost):
        with wp.ScopedCapture() as capture:
            program()
        for _ in range(3):
            wp.capture_launch(capture.graph)
    return capture.graph


def tables(count):
    return [wp.ones(SHAPE, dtype=int) for _ in range(count)]


def calls_in(stage):
    return max(len(piece.calls) for piece in stage.pieces)


@pytest.mark.parametrize("first_seed", range(0, 60, 10))
def test_generated_programs_give_what_plain_launches_do(first_seed):
    for seed in range(first_seed, first_seed + 10):
        check(seed)


def test_a_caller_that_has_given_up_its_helpers_does_all_the_work(monkeypatch):
    monkeypatch.setattr(native._pool, "crowded_until", 2**62)
    monkeypatch.setattr(native._pool, "awake_until", 0)
    for seed in range(5):
        check(seed)
    assert native._pool.awake_until == 0  # Sharing a stage would have set it.


def test_steps_that_keep_to_their_rows_need_no_barrier(stages):
    a, b, c = tables(3)

    def program():
        b.zero_()
        wp.launch(add_in_row, SHAPE, [b, a, 1])
        wp.launch(mix, SHAPE, [a, b, 1])
        wp.copy(c, a)
        wp.launch(gather, SHAPE, [b, c, 1])

    scheduled(program)
    assert [(stage.workers, calls_in(stage)) for stage in stages] == [(3, 4), (3, 1)]


def test_only_the_last_of_some_fused_launches_bypasses_the_caches(stages, monkeypatch):
    @wp.kernel
    def increment(out: wp.array[int], x: wp.array[int]):
        out[wp.tid()] = x[wp.tid()] + 1

    monkeypatch.setattr("treadle._core.cpu.launch.planning.LEAST_STREAMED_BYTES", 1)
    arrays = [wp.zeros(1000, dtype=int) for _ in range(4)]
    scheduled(lambda: [wp.launch(increment, 1000, [out, x]) for x, out in itertools.pairwise(arrays)])
    first, second, last = (call.entry for call in stages[0].pieces[0].calls)
    assert first == second != last and arrays[-1].list() == [3] * 1000


def test_rows_that_are_shifted_need_a_barrier(stages):
    a, b, c = tables(3)
    shape = (63, COLUMNS)
    scheduled(lambda: (wp.launch(mix, shape, [b[1:], a, 1]), wp.launch(mix, shape, [c, b, 1])))
    assert list(map(calls_in, stages)) == [1, 1]


@wp.kernel
def walk(x: wp.array[int]):
    for k in range(1, x.shape[0]):
        x[k] = x[k - 1] + 1


def test_independent_launches_run_side_by_side(stages):
    rows = wp.zeros((3, 100), dtype=int)
    scheduled(lambda: [wp.launch(walk, 1, [row]) for row in [*rows, rows[0]]])
    assert [[len(piece.calls) for piece in stage.pieces] for stage in stages] == [[1, 1, 1], [1]]
    assert (rows.numpy() == np.arange(100)).all()


def test_tiny_launches_are_one_piece_with_no_python_between_them(stages):
    def python_calls(repeats):
        graph, events = scheduled(lambda: [step() for _ in range(repeats) for step in steps], cost=50), []
        with timings(int):
            sys.setprofile(lambda frame, event, argument: events.append(event))
            wp.capture_launch(graph)
            sys.setprofile(None)
        return events.count("call")

    a = wp.zeros(6)
    steps = lambda: a[::2].fill_(2.0), lambda: wp.copy(a[1::2], a[::2]), lambda: wp.map(wp.neg, a, out=a)
    assert python_calls(100) < 100
    assert [len(stage.pieces) for stage in stages] == [1] and a.list() == [-2] * 6


@pytest.mark.parametrize("dtype", [wp.float32, wp.float64, wp.uint32, wp.int64, wp.vec3])
def test_a_small_scatter_is_shared_out_through_copies(stages, dtype):
    @wp.kernel
    def spread(out: wp.array[dtype], values: wp.array[dtype]):
        wp.atomic_add(out, wp.tid() * wp.tid() % 21, values[wp.tid()])

    out, values = wp.zeros(21, dtype=dtype), wp.ones(100, dtype=dtype)
    graph = scheduled(lambda: wp.launch(spread, 100, [out, values]))
    wp.capture_launch(graph)
    assert stages[0].workers == 3 and stages[0].pieces[0].calls[0].block_stride
    assert (4 * np.bincount(np.arange(100) ** 2 % 21, minlength=21) == out.numpy().T).all()


@pytest.mark.parametrize("dtype", [wp.uint8, wp.float32, wp.vec2, wp.vec3, wp.mat33d])
@pytest.mark.parametrize("key", [np.s_[:], np.s_[1:, ::2], np.s_[::-1, :, 1:4], np.s_[:, 2, :, ::3]], ids=str)
def test_copies_and_fills_of_every_layout(dtype, key):
    filled, copied = (wp.zeros((9, 5, 7, 40), dtype=dtype) for _ in range(2))
    source = wp.array(np.arange(filled.numpy().size).reshape(filled.numpy().shape) % 251, dtype=dtype)
    graph = scheduled(lambda: (filled[key].fill_(3), wp.copy(copied[key], source[key])))
    filled.zero_()
    copied.zero_()
    wp.capture_launch(graph)
    mask = np.zeros(filled.numpy().shape, bool)
    mask[key] = True
    assert (filled.numpy() == 3 * mask).all() and (copied.numpy() == source.numpy() * mask).all()


@wp.kernel
def look_up(out: wp.array[int], where: wp.array[int], table: wp.array[int]):
    out[wp.tid()] = table[where[wp.tid()]]


@wp.kernel
def look_up_too(out: wp.array[int], where: wp.array[int], table: wp.array[int]):
    wp.atomic_add(out, where[wp.tid()], table[0])


def test_the_first_fault_in_the_programs_order_is_reported(stages):
    table, first, second, where, elsewhere, sums = (wp.zeros(100, dtype=int) for _ in range(6))

    def program():
        table.fill_(1)
        wp.launch(look_up, 100, [first, where, table])  # It has to wait for the fill, and the next launch does not.
        wp.launch(look_up_too, 100, [sums, elsewhere, ones])
        wp.launch(look_up, 100, [second, table, first])

    ones = wp.ones(1, dtype=int)
    graph = scheduled(program)
    assert calls_in(stages[0]) == 2
    with timings(int):
        elsewhere.numpy()[5] = 1000
        first.zero_()
        second.zero_()
        with pytest.raises(IndexError, match=r"(?s)look_up_too.*thread 5\b|thread 5\b.*look_up_too"):
            wp.capture_launch(graph)
        assert first.list() == [1] * 100 and second.list() == [0] * 100
        where.numpy()[[70, 90]] = -200
        with pytest.raises(IndexError, match=r"thread 70\b") as caught:
            wp.capture_launch(graph)
        assert "look_up_too" not in str(caught.value)
        for cleared in (where, elsewhere, sums):
            cleared.zero_()
        wp.capture_launch(graph)
    assert sums.list() == [100] + [0] * 99


def test_output_comes_in_the_programs_order(stages, capsys):
    @wp.kernel
    def report(x: wp.array[int], label: int):
        if wp.tid() % 30 == 0:
            wp.printf("%d.%d.%d ", label, wp.tid(), x[wp.tid()])

    late, early = wp.zeros(100, dtype=int), wp.zeros(100, dtype=int)
    steps = (
        lambda: late[::-1].fill_(7),
        *(lambda x=x, k=k: wp.launch(report, 100, [x, k]) for k, x in enumerate([late, early])),
    )
    scheduled(lambda: [step() for step in steps])
    assert [stage.workers for stage in stages] == [3, 3]
    once = "".join(f"{k}.{thread}.{7 - 7 * k} " for k in range(2) for thread in range(0, 100, 30))
    assert capsys.readouterr().out == 3 * once


@pytest.mark.parametrize("cores", [1, 3])
def test_a_graphs_launches_get_their_trials(monkeypatch, cores):
    wp.config.cpu_threads = cores

    @wp.kernel
    def fresh(x: wp.array[int]):
        x[wp.tid()] += 1

    x, tuner, widths = wp.zeros(100, dtype=int), Tuner(None, [1], 0), []
    monkeypatch.setattr("treadle._core.cpu.launch.program.Program._new_tuner", lambda self, plan: tuner)
    monkeypatch.setattr(player, "_REVIEW_INTERVAL", 0)
    use_width, measure = player._Launch.use_width, player.replay.Replay.run_timed
    monkeypatch.setattr(player._Launch, "use_width", lambda self, n: (widths.append(n), use_width(self, n)))
    cost = {None: 10**7, 1: 10**6}
    monkeypatch.setattr(
        player.replay.Replay, "run_timed", lambda self: [[cost[widths[-1]], n] for _, n in measure(self)]
    )
    with wp.ScopedCapture() as capture:
        wp.launch(fresh, 100, [x])
    for replays in itertools.count(1):  # The rival is compiled in the background.
        wp.capture_launch(capture.graph)
        if tuner.is_settled:
            break
    for _ in range(4):
        wp.capture_launch(capture.graph)
    assert tuner.best == widths[-1] == 1 and x.list() == [replays + 4] * 100


def test_atomics_of_several_python_threads_all_land():
    out, a = tables(2)
    graph = scheduled(lambda: wp.launch(scatter, SHAPE, [out, a, 0]))
    out.zero_()
    counts = wp.zeros(100_000, dtype=int)

    @wp.kernel
    def count(counts: wp.array[int]):
        counts[wp.tid()] += 1

    with wp.ScopedCapture() as capture:
        wp.launch(count, len(counts), [counts])

    def work(number):
        for _ in range(150):
            wp.capture_launch(graph)
            wp.capture_launch(capture.graph) if number else wp.launch(count, len(counts), [counts], device="cpu")

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert (counts.numpy() == 450).all() and out.numpy().sum() == 450 * out.size


SCHEDULED = """
    import os, signal, threading
    import treadle as wp
    from generated.graphs import mix, timings

    wp.config.cpu_threads = 3
    wp.set_device("cpu")
    a, b, left = wp.ones((64, 8), dtype=int), wp.ones((64, 8), dtype=int), wp.ones(1, dtype=int)
    step = lambda: wp.launch(mix, a.shape, [a, b, 1])
    with timings(lambda: 50_000):
        with wp.ScopedCapture() as capture:
            step()
            left.zero_()
        for _ in range(3):
            wp.capture_launch(capture.graph)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_replays_survive_a_fork_and_a_daemon_thread_at_exit():
    process = start_python(
        SCHEDULED
        + """
    def forever():
        with timings(int):
            while True:
                wp.capture_launch(capture.graph)

    threading.Thread(target=forever, daemon=True).start()
    wp.capture_begin()
    if not (child := os.fork()):
        wp.capture_end()
        a.zero_()
        wp.capture_launch(capture.graph)
        os._exit(int(a.numpy().sum() != a.size))
    print(os.waitpid(child, 0)[1])
    """
    )
    assert finish(process) == "0\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_a_scheduled_loop():
    process = start_python(
        SCHEDULED
        + """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with timings(lambda: 50_000):
        with wp.ScopedCapture() as capture:
            wp.capture_while(left, lambda: (step(), wp.copy(left, b[0, :1])))
        b.zero_()
        for _ in range(3):
            left.fill_(1)
            wp.capture_launch(capture.graph)
    b.fill_(1)
    left.fill_(1)
    try:
        print("running", flush=True)
        wp.capture_launch(capture.graph)
    except KeyboardInterrupt:
        print("interrupted")
    """
    )
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert finish(process) == "interrupted\n"
