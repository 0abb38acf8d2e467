"""Threads claim the parts of steps, and wait only where one step needs another."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from sot_kernels import CheckError, OwnTeam, Program, compile_program, ops, param
from sot_kernels.compiler import plan
from sot_kernels.schedule.arena import plan_arena
from sot_kernels.schedule.parallel import parallelize, waits


def chain():
    """Serial, parallel and independent steps in turn, with a check between them whose memory others could reuse."""
    x, w = param("float32", (90, 70)), param("float32", (70, 70))
    y = ops.apply("tanh", x @ w)
    check = ops.everywhere(ops.equal(y, y))
    for _ in range(6):
        y = ops.softmax(y @ w, 1) + ops.transpose(w @ ops.transpose(y, (1, 0)), (1, 0)) * ops.mean(y, [0, 1])
    return Program([x, w], [y, ops.argsort(y, 1)], checks=[check])


def threads():
    return len([*Path("/proc/self/task").iterdir()])


def operands():
    numbers = np.random.default_rng(0)
    return numbers.standard_normal((90, 70), "float32"), numbers.standard_normal((70, 70), "float32") / 8


@pytest.mark.parametrize("size", [2, 9])
def test_any_number_of_threads_and_callers_gives_the_same_bits(team, size):
    alone, shared = compile_program(chain())(*operands()), compile_program(chain(), team=OwnTeam(size))
    with ThreadPoolExecutor(2) as callers:
        for results in callers.map(lambda _: shared(*operands()), range(60)):
            assert all(map(np.array_equal, results, alone))
    with pytest.raises(CheckError):
        shared(np.full((90, 70), np.nan, "float32"), operands()[1])


def test_independent_steps_have_no_barrier_between_them(team):
    x, *weights = (param("float32", (64, 64)) for _ in range(4))
    program = Program([x, *weights], [(x @ weights[0]) @ ops.apply("exp", x @ weights[1]), x @ weights[2]])
    steps = parallelize(plan(program), 1 << 30)
    assert list(waits(steps, plan_arena(steps).overlap)) == [False, False, True, False]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_threads_of_its_own(team):
    shared = compile_program(chain(), team=team)
    expected = shared(*operands())[0]
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = int(not np.array_equal(shared(*operands())[0], expected) or threads() < 3)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
