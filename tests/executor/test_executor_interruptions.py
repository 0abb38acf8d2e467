"""Whatever cuts a call short, the program's `except`, `finally` and `__exit__` get their turn."""

import contextlib
import inspect
import itertools
import signal
import sys
import threading
from unittest import mock

import paddle
import pytest

import sot
from sot import psdb
from sot_guards import cache


@pytest.mark.filterwarnings("ignore::sot.TranslationWarning")
def test_runaway_recursion_through_a_break_runs_every_finally():
    entered = [0]

    @sot.symbolic_translate
    def recurse():
        entered[0] += 1
        try:
            psdb.breakgraph()
            recurse()
        finally:
            entered[0] -= 1

    def from_depth(depth):
        return from_depth(depth - 1) if depth else recurse()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 200)
    try:
        for depth in (0, 3):
            with pytest.raises(RecursionError):
                from_depth(depth)
    finally:
        sys.setrecursionlimit(limit)
    assert entered == [0]
    assert sot.stats().cache_hits > 0


def test_an_interrupt_while_an_entry_is_stored_unwinds_the_frames():
    @sot.symbolic_translate
    def function(x):
        try:
            with paddle.no_grad():
                return x.item()
        except KeyboardInterrupt:
            return paddle.is_grad_enabled()

    with mock.patch.object(cache, "store", side_effect=[KeyboardInterrupt, None]):
        assert function(paddle.zeros([1])) is True


@pytest.fixture
def time_out():
    """Calling it has a signal's handler raise TimeoutError."""

    def handler(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, handler)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def failing_on_a_hit(fail):
    return lambda graph, _: lambda *inputs: fail()


def test_an_error_from_a_signal_is_not_taken_for_the_translators(time_out):
    @sot.symbolic_translate
    def function(x):
        try:
            return x + 1
        except TimeoutError:
            return "timed out"

    with mock.patch("sot_executor.capture.recording.modes.guard_for_op", lambda _: time_out()):
        assert function(paddle.ones([1])) == "timed out"
    assert (function(paddle.ones([1])).item(), sot.stats().internal_errors) == (2, 0)


def test_an_interrupt_in_a_graph_after_a_break_unwinds_the_frames(time_out):
    lock = threading.Lock()

    @sot.symbolic_translate(backend=failing_on_a_hit(time_out))
    def function(x):
        try:
            with lock, paddle.no_grad():
                return (x + 1).shape[0]
        except TimeoutError:
            return "timed out"

    assert [function(paddle.ones([1])) for _ in range(3)] == [1, "timed out", "timed out"]
    assert not lock.locked()


def test_a_graph_that_runs_out_of_memory_is_left_to_the_interpreter():
    function = sot.symbolic_translate(lambda x: x + 1, backend=failing_on_a_hit(mock.Mock(side_effect=MemoryError)))
    assert [function(paddle.ones([1])).item() for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("room", [0, 4, 12])
def test_a_call_that_lowers_the_recursion_limit_runs_its_finally(room):
    limit, log = sys.getrecursionlimit(), []

    @sot.force_dynamic
    def lower():
        for candidate in itertools.count(1):  # the lowest that CPython accepts tells the depth
            try:
                sys.setrecursionlimit(candidate)
                return sys.setrecursionlimit(candidate + room + 1)
            except RecursionError:
                continue

    @sot.symbolic_translate
    def function(x):
        try:
            lower()
            return (x + 1).item()
        finally:
            sys.setrecursionlimit(limit)
            log.append("finally")

    try:
        for _ in range(3):
            with contextlib.suppress(RecursionError):
                function(paddle.ones([1]))
    finally:
        sys.setrecursionlimit(limit)
    assert log == ["finally"] * 3
