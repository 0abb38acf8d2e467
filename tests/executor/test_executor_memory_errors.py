"""A lack of memory reaches the call's own handlers, and no write is made twice or lost."""

import contextlib
import gc
import os
import weakref
from unittest import mock

import paddle
import pytest

import sot

HUGE = 1 << 58
SIZES = [3, 4, 5, HUGE, 6, HUGE, HUGE, 7]


def write_before_the_handler(total, size, log):
    log.append("begin")
    total.add_(paddle.ones([1]))
    try:
        return paddle.ones([size]).sum()
    except MemoryError:
        log.append("smaller")
        return paddle.ones([2]).sum()


def write_and_retry(total, size, log):
    while True:
        try:
            before = total * 1
            total[0] = total[0] + 1
            log.append("attempt")
            return paddle.ones([size]).sum() + before
        except MemoryError:
            log.append(before)
            size = 2
        finally:
            log.append("finally")


def write_with_no_handler(total, size, log):
    with paddle.no_grad():
        total.add_(paddle.ones([1]))
        log.append("written")
        result = paddle.ones([size]).sum()
        total.add_(result)
    log.append("done")
    return result


@pytest.mark.parametrize("backend", ["replay", "native"])
@pytest.mark.parametrize("program", [write_before_the_handler, write_and_retry, write_with_no_handler])
def test_a_graph_that_writes_runs_out_of_memory(same_as_eager, program, backend):
    def scenario(jit):
        function, total, log = jit(program), paddle.zeros([1]), []
        for size in SIZES:
            try:
                log.append(function(total, size, log))
            except MemoryError:
                log.append("escaped")
        return total, log, paddle.is_grad_enabled()

    assert same_as_eager(scenario, backend=backend).cache_hits


def test_an_unforeseen_lack_of_memory_reaches_the_handler():
    @sot.symbolic_translate(backend=lambda *_: mock.Mock(side_effect=MemoryError))
    def function(x):
        try:
            return x.add_(x).shape
        except MemoryError:
            return "no memory"

    x = paddle.ones([1])
    assert ([function(x) for _ in range(3)], x.item()) == ([[1], "no memory", "no memory"], 2)


def too_large(x):
    return paddle.ones([HUGE]) + x


def too_large_within_a_block(x):
    with paddle.no_grad():
        return too_large(x)


def refusing(x):
    raise MemoryError(len(x + 1))


def failing_at_a_break(x):
    return x + 1, os.close(-1)


def breaking_in_a_generator(x):
    return sum(y.sum().item() for y in (x * scale for scale in range(2))) / 0


@pytest.mark.parametrize(
    "program", [too_large, too_large_within_a_block, refusing, failing_at_a_break, breaking_in_a_generator]
)
def test_a_call_that_fails_frees_its_tensors_without_the_collector(program):
    """A second attempt with a smaller batch needs their memory at once."""
    function = sot.symbolic_translate(program, backend="replay")
    gc.disable()
    try:
        for _ in range(4):
            batches = [paddle.ones([1])]
            reference = weakref.ref(batches[0])
            with contextlib.suppress(MemoryError, OSError, ZeroDivisionError):
                function(batches.pop())
            assert reference() is None
    finally:
        gc.enable()
