"""`recompute(use_reentrant=False)`, whose hooks on saved tensors a compiled graph takes over."""

import gc
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import sot
from sot_executor.backends import recomputation
from sot_executor.paddle_abi import bridge

pytestmark = pytest.mark.skipif(not bridge.is_available(), reason="this Paddle keeps its own nodes")


class Block(nn.Layer):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.middle, self.calls, self.gain, self.shift = middle or (lambda x: x), [], 2.0, paddle.ones([4])

    def forward(self, x):
        self.calls.append(None)
        hidden = self.middle(F.dropout((self.first(x) * self.gain + self.shift).tanh(), 0.25))
        return self.last(hidden).sigmoid(), hidden[:, 1:]


def twice(block, x, **options):
    y, part = recompute(block, x.sin(), use_reentrant=False, **options)
    return recompute(block, y * 2, use_reentrant=False, **options)[0], part


def steps(jit, finish, middle=None, **options):
    """What each of three steps leaves behind. `finish` runs the backward pass."""
    paddle.seed(0)
    block, function, seen = Block(middle and middle()), jit(twice), []
    for _ in range(3):
        x = paddle.randn([3, 4]).requires_grad_()
        y, part = function(block, x, **options)
        found = finish(block, x, y, part) or []
        seen += [*found, x.grad, *(w.grad for w in block.parameters()), *block.parameters(), paddle.rand([1])]
        seen = [each.numpy().copy() if isinstance(each, paddle.Tensor) else each for each in seen]
        seen.append(len(block.calls))
    return seen


def assert_alike(found, wanted):
    for got, want in zip(found, wanted, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            np.testing.assert_allclose(got, want, 1e-4, 1e-6)


@pytest.fixture
def fetched(monkeypatch):
    """For each compiled node that has run, whether the second call gave it what it reads."""
    sot.reset()
    outcomes, fetch = [], recomputation._Call.fetch

    def watched(*args):
        reads = fetch(*args)
        outcomes.append(reads is not None)
        return reads

    monkeypatch.setattr(recomputation._Call, "fetch", watched)
    return outcomes


def once(block, x, y, part):
    (y.sum() + part.sum()).backward()


def again(block, x, y, part):
    y.sum().backward(retain_graph=True)
    y.square().sum().backward()


def some_gradients(block, x, y, part):
    return paddle.grad(y.sum(), [x, block.last.weight])


def after_a_write_to_the_result(block, x, y, part):
    y.scale_(3).sum().backward()


@pytest.mark.parametrize("finish", [once, again, some_gradients, after_a_write_to_the_result])
def test_gradients_draws_and_effects_are_eagers(fetched, finish):
    assert_alike(steps(sot.symbolic_translate, finish), steps(lambda f: f, finish))
    assert fetched and all(fetched)


def test_a_second_call_that_runs_other_code_leaves_the_first_ones_gradient(fetched):
    def changing(block, x, y, part):
        block.gain = 2  # another translation, with the same results
        once(block, x, y, part)
        block.gain = 2.0

    assert_alike(steps(sot.symbolic_translate, changing), steps(lambda f: f, changing))
    assert fetched and not any(fetched)


@pytest.mark.parametrize(
    "middle", [lambda: nn.BatchNorm1D(4), lambda: sot.force_dynamic(lambda x: x.exp()), lambda: paddle.i0]
)
def test_what_is_not_one_compiled_graph_keeps_paddles_pairing(fetched, middle):
    with sot.override(strict_mode=False):
        assert_alike(steps(sot.symbolic_translate, once, middle), steps(lambda f: f, once, middle))
    assert not fetched


@pytest.mark.parametrize("runs_backward", [True, False])
def test_saved_tensors_are_dropped_and_nothing_outlives_the_history(fetched, monkeypatch, runs_backward):
    block, fast, x = Block(), sot.symbolic_translate(twice), paddle.randn([3, 4]).requires_grad_()
    once(block, x, *fast(block, x))
    reads, calls, defer = [], [], recomputation.defer

    def watched(key, tensors):
        reads.extend(map(weakref.ref, tensors))
        calls.append(weakref.ref(recomputation._current.get()))
        return defer(key, tensors)

    monkeypatch.setattr(recomputation, "defer", watched)
    gc.disable()
    try:
        results = fast(block, x)
        assert not all(alive() is not None for alive in reads)
        if runs_backward:
            once(block, x, *results)
        del results
        assert all(alive() is None for alive in (*reads, *calls))
    finally:
        gc.enable()


def test_after_a_second_derivative_paddle_keeps_the_hooks(fetched):
    net, calls = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid()), []

    def function(x):
        return recompute(lambda x: calls.append(None) or net(x), x * 2, use_reentrant=False)

    def curvature(function):
        calls.clear()
        x = paddle.ones([2, 4]).requires_grad_()
        paddle.grad(function(x).sum(), x, create_graph=True)[0].square().sum().backward()
        return x.grad.numpy(), len(calls)

    fast, wanted = sot.symbolic_translate(function), curvature(function)
    found = [curvature(fast) for _ in range(3)]
    assert fetched == [True]
    assert_alike([found[1][0], *found[2]], [wanted[0], *wanted])
