import signal
import sys
import threading

import pytest

from treadle._core.cpu.pool.replay import Call, If, Replay, While
from treadle._core.runtime.cache import kernel_cache

from _core.cpu.pool.kernels import block, cells, task
from processes import finish, start_python


def replay(*steps):
    return Replay(kernel_cache(), steps)


def increment(array):
    return Call(task("count", len(array), cost=1.0).run, block(array))


def test_steps_run_in_order_with_no_python_between_them():
    a, b = cells(5), cells(5)
    graph = replay(increment(a), increment(b), increment(b))
    python_calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and python_calls.append(frame.f_code.co_name))
    try:
        graph.run()
    finally:
        sys.setprofile(None)
    assert python_calls == ["run"]
    assert [runs for _, runs in graph.run_timed()] == [1, 1, 1]
    assert (a == 2).all() and (b == 4).all()


def test_conditions_are_read_at_replay():
    remaining, flag, taken, not_taken = cells(1), cells(1), cells(1), cells(1)
    branch = If(flag.ctypes.data, [increment(taken)], [increment(not_taken)])
    graph = replay(While(remaining.ctypes.data, [increment(remaining), branch]))
    for remaining[0], flag[0] in [(-3, 1), (0, 1), (-5, 0)]:
        graph.run()
    assert (taken[0], not_taken[0]) == (3, 5)


def test_a_fault_ends_the_replay():
    flags, after = cells(4), cells(1)

    def report(fault):
        raise IndexError(fault.thread)

    graph = replay(Call(task("fault_where_set", 4).run, block(flags), report), increment(after))
    flags[2] = 1
    with pytest.raises(IndexError, match="2"):
        graph.run()
    flags[2] = 0
    graph.run()
    assert after[0] == 1


def test_another_python_thread_can_end_a_loop():
    running = cells(1) + 1
    threading.Timer(0.02, running.fill, [0]).start()
    replay(While(running.ctypes.data, [])).run()
    assert running[0] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_ends_an_endless_loop():
    process = start_python("""
        import functools, signal
        from _core.cpu.pool.kernels import cells
        from treadle._core.cpu.pool.replay import Call, Replay, While
        from treadle._core.runtime.cache import kernel_cache

        signal.signal(signal.SIGINT, signal.default_int_handler)
        always = cells(1) + 1
        announce = Call(functools.partial(print, flush=True), "running")
        try:
            Replay(kernel_cache(), [announce, While(always.ctypes.data, [])]).run()
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert finish(process) == "interrupted\n"
