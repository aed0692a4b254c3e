import treadle as wp


@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    y[wp.tid()] = x[wp.tid()] * x[wp.tid()]


@wp.kernel
def weigh(x: wp.array[float], mass: wp.array[float], y: wp.array[float], plain: wp.array[float]):
    i = wp.tid()
    cell = int(x[i])
    y[i] = (x[i] - float(cell)) * mass[cell]
    plain[i] = mass[i]


@wp.kernel
def quantise(x: wp.array[float], levels: wp.array[int], y: wp.array[float]):
    i = wp.tid()
    total = float(0.0)
    for _ in range(x.shape[0]):
        total += float(int(x[i] * 8.0))
    y[i] = total
    levels[i] = int(x[i])


@wp.kernel(enable_backward=False)
def forbidden(x: wp.array[float], y: wp.array[float]):
    wp.tile_store(y, wp.tile_load(x, 4) * 2.0)


def graded(size=4):
    return wp.zeros(size, requires_grad=True)


def cuts(tape):
    return {(cut.reason, cut.kernel, cut.argument): cut.launches for cut in tape.report().cuts}


def test_saved_memory_is_what_the_tape_copied(snapshots):
    x, y, z = graded(256), graded(256), graded(64)
    with wp.Tape() as tape:
        wp.launch(square, 256, [x, y])
        wp.launch(square, 256, [y, x])
        wp.launch(square, 64, [z, z])
    report = tape.report()
    assert [each.saved for each in report.launches] == [{"x": 1024}, {}, {"x": 256}]
    assert {each.array: (each.saved, each.kept) for each in report.arrays} == {
        x: (1024, 2048),
        y: (0, 2048),
        z: (256, 512),
    }
    assert report.saved_bytes == sum(snapshots) and not report.cuts
    assert "square (launch 0): x 1.00 KiB" in str(report)


def test_each_kind_of_cut():
    x, y = graded(), graded()
    with wp.Tape() as tape:
        wp.launch(square, 4, [x, wp.zeros(4)])
        wp.launch(weigh, 4, [x, wp.ones(4), y, wp.zeros(4)])
        wp.launch(quantise, 4, [x, wp.zeros(4, dtype=int), graded()])
        wp.launch_tiled(forbidden, 1, [x, graded()], block_dim=1)
        wp.launch(square, 4, [x, wp.zeros(4)])
        wp.launch(square, 4, [x, y], record_tape=False)
        wp.copy(wp.zeros(4), x)
    assert cuts(tape) == {
        ("requires_grad", "square", "y"): [0, 4],
        ("input", "weigh", "mass"): [1],
        ("integer", "quantise", "y"): [2],
        ("integer", "quantise", "levels"): [2],
        ("enable_backward", "forbidden", ""): [3],
        ("record_tape", "square", ""): [5],
        ("requires_grad", "copy", "dest"): [],
    }
    assert "total += float(int(x[i] * 8.0))" in str(tape.report())


def test_checkpoints_and_long_tapes():
    def steps():
        for _ in range(5):
            wp.launch(square, 4, [x, x])
        wp.launch(square, 4, [x, wp.zeros(4)])

    x = graded()
    with wp.Tape() as tape:
        for _ in range(50):
            wp.checkpoint(steps)
    report = tape.report()
    assert report.saved_bytes == 50 * 16 and cuts(tape) == {("requires_grad", "square", "y"): list(range(50))}
    assert len(str(report).splitlines()) < 10 and "checkpoint(steps) (50 launches from 0 on): x 800 B" in str(report)
    assert "holds 0 B" in str(wp.Tape().report())


def test_a_view_keeps_its_whole_array_alive(anywhere):
    history, extra = wp.zeros((8, 4), requires_grad=True), graded(16)
    with wp.Tape() as tape:
        wp.launch(square, 4, [history[0], history[1]])
        wp.launch(square, 4, [history.grad[2], history[2]])
        tape.record_func(lambda: None, [extra])
    report = tape.report()
    assert report.kept_bytes == 2 * (128 + 64) and "(4,), part of a larger array" in str(report)


def test_a_launch_that_is_left_out_cuts_the_gradient_of_its_inputs():
    with wp.Tape() as tape:
        wp.launch(square, 4, [graded(), graded()], record_tape=False)
        wp.launch(quantise, 4, [wp.zeros(4), wp.zeros(4, dtype=int), graded()], record_tape=False)
    assert cuts(tape) == {("record_tape", "square", ""): []}
