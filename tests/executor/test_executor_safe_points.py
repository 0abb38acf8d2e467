"""An interrupt at any moment of a translated call leaves what the eager call could have left."""

import contextlib
import ctypes
import functools
import itertools
import os
import random
import signal
import sys
import threading
import time
from _thread import interrupt_main
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

import sot
from sot import psdb


class Stop(Exception):
    pass


def stop(*_):
    raise Stop


@pytest.fixture(autouse=True)
def handler():
    previous = signal.signal(signal.SIGUSR1, stop)
    yield
    signal.signal(signal.SIGUSR1, previous)


class Send:
    """Unpacking `calls` sends an interrupt. After a plain call, the sender's own frame would look for one."""

    def __init__(self, function, *args):
        self.calls = itertools.starmap(function, [args])

    @staticmethod
    def by_signal():
        return Send(interrupt_main, signal.SIGUSR1)

    @staticmethod
    def by_thread():
        ident = ctypes.c_ulong(threading.get_ident())
        return Send(ctypes.pythonapi.PyThreadState_SetAsyncExc, ident, ctypes.py_object(Stop))


def interrupted(function, moment, make_sender):
    """Call `function`, with an interrupt on the way from its `moment`-th call or return. Gives their count."""
    sender, count, escaped = make_sender(), 0, False

    def profile(frame, event, _):
        nonlocal count
        count += 1
        if count == moment:
            sys.setprofile(None)
            [_] = sender.calls

    try:
        sys.setprofile(profile)
        function()
        sys.setprofile(None)
        time.sleep(0)
    except Stop:
        escaped = True
    return count, escaped


class State:
    def __init__(self):
        self.log, self.lock, self.weight, self.depth = [], threading.Lock(), paddle.zeros([2]), 0

    def check(self, escaped):
        assert self.log.count("caught") + escaped == 1, "the interrupt is raised once"
        assert self.log.count("try") <= self.log.count("finally") <= 1
        assert (self.depth, self.lock.locked(), paddle.is_grad_enabled()) == (0, False, True)
        assert self.weight.tolist() == [0, 0]


def inner(state, x):
    state.depth += 1
    try:
        return x + 1 if x.sum() > 0 else x
    finally:
        state.depth -= 1


def with_breaks(state, x):
    try:
        state.log.append("try")
        with state.lock:
            y = inner(state, x * 2)
            os.getpid()
        return y * y.max().item()
    except Stop:
        state.log.append("caught")
    finally:
        state.log.append("finally")


def in_one_graph(state, x):
    try:
        state.log.append("try")
        state.depth += 1
        with paddle.no_grad():
            state.weight[:] = 1
            return state.weight * x
    finally:
        state.depth = 0
        state.weight.zero_()
        state.log.append("finally")


@contextlib.contextmanager
def scope(state):
    state.depth += 1
    try:
        yield
    finally:
        state.depth -= 1


def with_generator(state, x):
    with scope(state), paddle.no_grad():
        psdb.breakgraph()
        for _ in range(2):
            x = x * 2
    return x


def sweep(program, make_sender, is_warm, most):
    fast, x = sot.symbolic_translate(program, backend="replay"), paddle.ones([2])

    def attempt(moment):
        if not is_warm:
            sot.reset()
        state = State()
        return state, *interrupted(functools.partial(fast, state, x), moment, make_sender)

    total = [attempt(0)[1] for _ in range(3)][-1] - 1
    for moment in sorted(random.Random(0).sample(range(1, total), min(most, total - 1))):
        state, count, escaped = attempt(moment)
        if count == moment:
            state.check(escaped)
    assert sot.stats().internal_errors == 0


@pytest.mark.parametrize(
    ("program", "make_sender"),
    [(with_breaks, Send.by_signal), (in_one_graph, Send.by_thread), (with_generator, Send.by_signal)],
)
def test_an_interrupt_at_every_moment_of_a_hit(program, make_sender):
    sweep(program, make_sender, is_warm=True, most=10_000)


@pytest.mark.parametrize("program", [with_breaks, in_one_graph, with_generator])
def test_an_interrupt_at_any_moment_of_a_miss(program):
    sweep(program, Send.by_signal, is_warm=False, most=12)


def test_an_exception_sent_to_a_worker_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sweep, with_breaks, Send.by_thread, is_warm=True, most=30).result()


def test_a_storm_of_real_signals():
    fast, x = sot.symbolic_translate(with_breaks), paddle.ones([2])
    for _ in range(3):
        fast(State(), x)
    delays, main = random.Random(0), threading.get_ident()
    for _ in range(50):
        timer = threading.Timer(delays.uniform(0, 0.002), signal.pthread_kill, (main, signal.SIGUSR1))
        states, escaped = [State() for _ in range(20)], False
        try:
            timer.start()
            for state in states:
                fast(state, x)
            timer.join()
            time.sleep(0)
        except Stop:
            escaped = True
        timer.join()
        assert sum(state.log.count("caught") for state in states) + escaped == 1
        assert all(state.log.count("try") <= state.log.count("finally") <= 1 for state in states)
        assert not any(state.depth or state.lock.locked() for state in states)
    assert sot.stats().internal_errors == 0


def signalling(graph, examples):
    def run(*inputs):
        signal.raise_signal(signal.SIGUSR1)
        return graph(*inputs)

    return run


@pytest.mark.parametrize("writes", [False, True])
def test_an_interrupt_in_a_graph_reaches_a_handler_within_that_graph(writes):
    @sot.symbolic_translate(backend=signalling)
    def function(x, counts):
        try:
            x.add_(x * 0 + 1) if writes else paddle.tanh(x)
            counts["done"] += 1
        except Stop:
            counts["stopped"] += 1

    for done in (1, 0, 0):
        x, counts = paddle.zeros([1]), {"done": 0, "stopped": 0}
        function(x, counts)
        assert (counts, x.item()) == ({"done": done, "stopped": 1 - done}, writes)


@contextlib.contextmanager
def ignoring(kind):
    try:
        yield
    except kind:
        return


@pytest.mark.parametrize("manager", [contextlib.suppress, ignoring])
@pytest.mark.parametrize("is_early", [False, True])
def test_an_interrupt_in_a_graph_that_writes_reaches_a_manager_that_suppresses_it(manager, is_early):
    @sot.symbolic_translate(backend=signalling)
    def function(x):
        with manager(Stop):
            if is_early:
                x.add_(x)
                return "done"
            x.add_(x)
            return "done"
        return "stopped"

    x = paddle.ones([1])
    assert ([function(x) for _ in range(3)], x.item()) == (["done", "stopped", "stopped"], 8)


def test_a_manager_that_only_cleans_up_does_not_split_a_graph_that_writes():
    @sot.symbolic_translate
    def function(x):
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False), contextlib.nullcontext():
            x.add_(x)
        return x + 1

    assert (function(paddle.ones([1])).item(), sot.stats().graphs) == (3, 1)


def test_an_interrupt_in_a_graph_is_raised_before_a_step_that_would_wait():
    @sot.symbolic_translate(backend=signalling)
    def function(x, lock):
        y = x.add_(x)
        return y, lock.acquire(timeout=60)

    lock = threading.Lock()
    function(paddle.ones([1]), lock)
    with pytest.raises(Stop):
        function(paddle.ones([1]), lock)


def test_a_loop_whose_only_break_is_in_clean_up_can_be_interrupted():
    @sot.symbolic_translate(backend=signalling)
    def function(x):
        while True:
            try:
                x.add_(x)
            finally:
                os.getpid()

    with pytest.raises(Stop):
        function(paddle.zeros([1]))
