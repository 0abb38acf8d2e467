"""Long stretches of plain Python are left to the interpreter, and the tensor work around them is still captured."""

import contextlib
import random

import paddle
import pytest

import sot
from sot_executor.capture.vm import plain_python
from sot_executor.translation import plain_loops

TURNS = 3000


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(plain_python, "MOST_TURNS", 100)
    monkeypatch.setattr(plain_python, "MOST_INSTRUCTIONS", 5000)
    monkeypatch.setattr(plain_loops, "MOST_RUNS", 10)


def counted(x):
    y, total = x * 2, 0
    for i in range(TURNS):
        total += i % 3
    return y + total, i


def conditional(x):
    y, n = x * 2, 0
    while n < TURNS:
        n += 1
        if n % 2:
            continue
        last = n
    return y + last


def nested_with_a_break(x):
    y, total = x * 2, 0
    for i in range(TURNS):
        for j in range(20):
            total += i ^ j
        if i == 200:
            break
    else:
        unbound = 1
    with contextlib.suppress(UnboundLocalError):
        total += unbound
    return y + total


def in_blocks(x):
    y, caught, total = x * 2, [], 0

    def add(n):
        nonlocal total
        total += n

    with paddle.no_grad():
        for i in range(TURNS):
            try:
                add(12 // (i % 500))
            except ZeroDivisionError:
                caught.append(i)
        return y + total, caught, paddle.is_grad_enabled()


def comprehension(x):
    y = x * 2
    return y.scale(len([i % 3 for i in range(TURNS) if i % 2]))


def generator(x):
    y = x * 2
    return y + sum(i % 3 for i in range(TURNS))


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def recursive(x):
    y = x * 2
    return y + fibonacci(17)


def returning(x):
    def search():
        for i in range(10 * TURNS):
            if i == TURNS:
                return [i]
        return None

    y = x * 2
    return y + search()[0]


@pytest.mark.parametrize(
    "f", [counted, conditional, nested_with_a_break, in_blocks, comprehension, generator, recursive, returning]
)
def test_the_tensor_work_on_both_sides_is_captured(same_as_eager, f):
    stats = same_as_eager(lambda jit: [jit(f)(paddle.full([2], v)) for v in (1.0, 2.0)], backend="replay")
    assert (stats.translations, stats.graphs, stats.fallbacks) == (2, 2, 0)


def test_an_error_in_the_loop_comes_from_its_line():
    def f(x):
        for i in range(TURNS):
            ratio = 1 / (TURNS - 1 - i)
        return x * ratio

    fast = sot.symbolic_translate(f)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as caught:
            fast(paddle.ones([2]))
        assert caught.traceback[-1].lineno == f.__code__.co_firstlineno + 1
        assert caught.traceback[-1].locals["i"] == TURNS - 1


def test_an_outer_loop_with_tensor_work_goes_on(same_as_eager):
    def f(x):
        for round_ in range(6):
            total = 0
            for i in range(TURNS):
                total += i % (round_ + 2)
            x = x * 0.5 + total
        return x

    assert same_as_eager(lambda jit: jit(f)(paddle.ones([2])), backend="replay").graphs >= 2


def test_an_outer_loop_with_none_is_handed_over_too(same_as_eager):
    def f(x):
        total = 0
        for _ in range(400):
            for i in range(300):
                total ^= i
        return x + total

    stats = same_as_eager(lambda jit: jit(f)(paddle.ones([2])), backend="replay")
    assert (stats.graphs, stats.cache_hits < 200) == (1, True)


def test_fullgraph_follows_any_loop(same_as_eager):
    assert same_as_eager(lambda jit: jit(counted)(paddle.ones([2])), fullgraph=True).graphs == 1


@pytest.mark.parametrize("has_ops", [False, True])
def test_a_loop_that_breaks_on_every_turn_is_kept_only_for_its_ops(same_as_eager, has_ops):
    def f(x, draw):
        total = 0.0
        for _ in range(200):
            total += draw.random() - draw.gauss()
            if has_ops:
                x = x + 1
        return x * total

    stats = same_as_eager(lambda jit: jit(f)(paddle.ones([2]), random.Random(0)), backend="replay")
    assert stats.cache_hits > 300 if has_ops else stats.cache_hits < 50
    assert stats.graphs >= 1
