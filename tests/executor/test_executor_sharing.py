"""State that a translated call shares with other threads: counters, queues, flags and the random generator."""

import collections
import io
import itertools
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import paddle
import paddle.nn.functional as F
import pytest

import sot
from sot_executor.backends.choices import wrapping


def meanwhile(action):
    """A backend that has another thread do something in the middle of each run of a graph."""

    def backend(graph, _):
        def run(*inputs):
            in_another_thread(action)
            return graph(*inputs)

        return run

    return backend


def in_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


@pytest.fixture
def idle_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set()
    thread.join()


class Slotted:
    __slots__ = ("count",)


def test_no_increment_is_lost():
    plain, slotted, table, row, cell = types.SimpleNamespace(count=0), Slotted(), {"seconds": 0.0}, [0], 0
    slotted.count = 0

    def count():
        nonlocal cell
        plain.count += 1
        slotted.count = slotted.count + 1
        table["seconds"] += 0.5
        row[0] -= 1
        cell += 2

    @sot.symbolic_translate(backend=meanwhile(count))
    def function(x):
        count()
        x = x + 1
        count()
        return x

    for _ in range(6):
        function(paddle.ones([1]))
    total = 12 + sot.stats().cache_hits
    assert total > 12
    assert (plain.count, slotted.count, table, row, cell) == (total, total, {"seconds": total / 2}, [-total], 2 * total)


@pytest.mark.usefixtures("idle_thread")
@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda: list(range(20))[::-1], lambda items: items.pop()),
        (lambda: collections.deque(range(20)), lambda items: items.popleft()),
        (itertools.count, lambda items: next(items)),
    ],
)
def test_no_item_is_taken_twice(make, take):
    items, taken = make(), []
    backend = meanwhile(lambda: taken.append(take(items)))
    function = sot.symbolic_translate(lambda x: x + take(items), backend=backend, fullgraph=True)
    for _ in range(6):
        taken.append(function(paddle.zeros([1], "int64")).item())
    assert len(taken) > 6
    assert sorted(taken) == list(range(len(taken)))


@pytest.mark.parametrize("by_signal", [False, True])
def test_a_loop_sees_its_flag_change(by_signal):
    state = types.SimpleNamespace(is_done=False, turns=0)

    @sot.symbolic_translate(fullgraph=True, backend="replay")
    def function(x):
        while not state.is_done:
            x = x + 1
            state.turns += 1
        return x

    def finish(*_):
        state.is_done = True

    previous, main = signal.signal(signal.SIGUSR1, finish), threading.get_ident()
    try:
        for _ in range(3):
            state.is_done, state.turns = False, 0
            threading.Timer(0.03, (lambda: signal.pthread_kill(main, signal.SIGUSR1)) if by_signal else finish).start()
            assert function(paddle.zeros([1])).item() == state.turns
    finally:
        signal.signal(signal.SIGUSR1, previous)


def loss_of(x, label):
    return F.cross_entropy(F.dropout(x, 0.5), label)


def stream_after_an_error(function):
    paddle.seed(0)
    for _ in range(3):
        function(paddle.ones([2, 3]), paddle.to_tensor([0, 1]))
    with pytest.raises(IndexError, match="label"):
        function(paddle.ones([2, 3]), paddle.to_tensor([0, 7]))
    return paddle.rand([4]).tolist()


@pytest.mark.usefixtures("idle_thread")
@pytest.mark.parametrize("backend", ["replay", "native"])
def test_an_error_leaves_eagers_random_stream(backend):
    assert stream_after_an_error(sot.symbolic_translate(loss_of, backend=backend)) == stream_after_an_error(loss_of)
    assert sot.stats().graphs == 1


def test_a_backend_that_runs_the_graph_in_a_thread_of_its_own_leaves_no_trace(monkeypatch):
    monkeypatch.setattr("sot_executor.base.threads.program_has_several", lambda: False)  # pytest-xdist has one more

    def backend(graph, examples):
        in_another_thread(lambda: graph(*examples))
        return graph

    assert stream_after_an_error(sot.symbolic_translate(loss_of, backend=backend)) == stream_after_an_error(loss_of)


@pytest.mark.usefixtures("idle_thread")
def test_a_graph_that_fails_repeats_no_draw_of_another_thread():
    drawn = []

    def draw():
        drawn.extend(paddle.rand([64], "float64").tolist())

    def compiling(graph, examples):
        in_another_thread(draw)
        return meanwhile(draw)(graph, examples)

    drawn += stream_after_an_error(sot.symbolic_translate(loss_of, backend=compiling))
    draw()
    assert len(set(drawn)) == len(drawn)


def test_threads_that_reach_a_graph_together_compile_it_once():
    function, compiled, start = sot.symbolic_translate(lambda x: x * 2 + 1), [], threading.Barrier(4)

    def call(_):
        start.wait()
        return function(paddle.ones([1])).item()

    function(paddle.ones([1]))
    with wrapping(lambda graph, run: compiled.append(graph) or run), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == [3] * 4
    assert len(compiled) == 1


def test_the_progress_line_is_not_one_of_the_programs_threads(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    take = sot.symbolic_translate(lambda queue: queue.pop() + 1, backend="replay")
    assert [float(take([paddle.to_tensor(1.0)])) for _ in range(3)] == [2, 2, 2]
    on_a_terminal = sot.stats().translations, sot.stats().graph_breaks

    terminal.isatty = lambda: False
    sot.reset()
    assert [float(take([paddle.to_tensor(1.0)])) for _ in range(3)] == [2, 2, 2]
    assert on_a_terminal == (sot.stats().translations, sot.stats().graph_breaks)
