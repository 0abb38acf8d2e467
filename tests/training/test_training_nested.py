"""`paddle.grad` inside translated code."""

from types import SimpleNamespace

import paddle
import paddle.nn.functional as F
import pytest

import sot

SMOOTH = {
    "tanh": paddle.tanh,
    "sin": lambda h: paddle.sin(h) * paddle.cos(h),
    "sigmoid": F.sigmoid,
    "relu": lambda h: F.relu(h) * h,
    "exp and log": lambda h: paddle.log(paddle.exp(h) + 1),
    "root": lambda h: paddle.sqrt(h.square() + 1),
    "power": lambda h: (2 - h / 3) ** 3,
    "quotient": lambda h: h / (1 + h * h),
    "reductions": lambda h: h * h.sum(1, keepdim=True) * h.mean(0).unsqueeze(0),
    "views": lambda h: paddle.concat([h[:, 1:], h.T.reshape([3, 5, 1]).squeeze(2).T[:, :1]], 1) * h,
    "parts": lambda h: paddle.concat(paddle.split(h, 3, 1)[::-1], 1) * paddle.split(h, [1, 2], 1)[0],
    "linear": lambda h: h,
    "without a rule": paddle.atan,
    "without a second derivative": F.hardswish,
}


def leaves():
    tensors = [paddle.randn(shape, "float64") * 0.5 for shape in ([5, 2], [2, 3], [3], [3, 1], [1])]
    for x in tensors:
        x.stop_gradient = False
    return tensors


def network(activation, order):
    def function(x, w, b, v, c):
        results = [activation(F.linear(x, w, b)) @ v + c]
        for _ in range(order):
            results += paddle.grad(results[-1], x, create_graph=True)
        return results[0], (results[-1] * results[-1]).mean()

    return function


def one_step(f):
    tensors = leaves()
    try:
        u, penalty = f(*tensors)
        penalty.backward()
    except (RuntimeError, ValueError) as error:
        return type(error)
    return u, penalty, [x.grad for x in tensors]


@pytest.mark.parametrize(("name", "order"), [*((name, order) for name in SMOOTH for order in (1, 2)), ("tanh", 3)])
def test_derivatives_in_the_loss(trained, name, order):
    with sot.override(strict_mode=False):
        trained(network(SMOOTH[name], order)).agrees(one_step, rtol=1e-8, atol=1e-10, compiled=False)
    assert sot.stats().internal_errors == 0


def test_physics_informed_loss_is_one_compiled_graph(trained):
    def function(x, w, b, v, c):
        u = F.linear(paddle.tanh(F.linear(x, w, b)), v, c)
        (slope,) = paddle.grad(u, x, create_graph=True)
        return u, (paddle.grad(slope, [x], x.detach(), create_graph=True)[0] + u * slope).square().mean()

    trained(function, fullgraph=True).agrees(one_step, rtol=1e-8, atol=1e-10)


def test_fields_that_are_split_from_one_network_and_memoised(trained):
    memo = SimpleNamespace(slopes={})

    def slope_of(field, x):
        if (field, x) not in memo.slopes:
            (memo.slopes[field, x],) = paddle.grad(field, x, create_graph=True)
        return memo.slopes[field, x]

    def function(x, w, b, v, c):
        u, p, _ = paddle.split(paddle.tanh(F.linear(x, w, b)), 3, 1)
        residual = slope_of(slope_of(u, x), x) + u * slope_of(u, x) + slope_of(p, x)
        memo.slopes = {}
        return v + c, residual.square().mean()

    trained(function, fullgraph=True).agrees(one_step, rtol=1e-8, atol=1e-10)


def test_forces_without_a_history(trained):
    def function(x, w):
        x = x.detach()
        x.stop_gradient = False
        hidden = paddle.tanh(x @ w)
        return paddle.grad(hidden.square().sum(), [x, hidden, w * 2], allow_unused=True)

    trained(function, fullgraph=True).agrees(lambda f: f(*leaves()[:2]), compiled=False)


def slope(x, y):
    return paddle.grad(paddle.sin(x * y), x, create_graph=True)


def test_hook_that_comes_later_is_called(trained):
    def scenario(f):
        x, seen = leaves()[0], []
        before = f(x, x.detach())
        x.register_hook(lambda g: seen.append(g.clone()) or g * 2)
        return before, f(x, x.detach()), seen

    trained(slope).agrees(scenario, compiled=False)


def test_history_from_outside_is_followed(trained):
    def scenario(f):
        x = leaves()[0]
        return f(x, leaves()[0]), f(x, x * x)

    trained(slope).agrees(scenario, compiled=False)
