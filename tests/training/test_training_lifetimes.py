import numpy as np
import paddle
import pytest

import sot


def derivatives(function, reduce, weigh):
    """Derivatives up to the third, taken after the function's result has been freed."""
    x, scale = (paddle.to_tensor(value, stop_gradient=False) for value in ([0.3, -0.7, 1.1], 1.5))
    for _ in range(3):  # so that plain passes have been compiled
        reduce(function(x)).backward()
    (first,) = paddle.grad(weigh(reduce(function(x)), scale), x, create_graph=True)
    second, by_scale = paddle.grad(first.sum(), [x, scale], create_graph=True, allow_unused=True)
    for _ in range(2):
        (first.sum() + second.sum()).backward(retain_graph=True)
    first, second = first.numpy(), second.numpy()
    if by_scale is not None:
        by_scale.backward()
    return first, second, x.grad.numpy(), np.nan if by_scale is None else by_scale.numpy()


def hooked(y, scale):
    y.register_hook(lambda gradient: gradient * 3)
    return y


WEIGHTS = {"none": lambda y, s: y, "leaf": lambda y, s: y * s, "itself": lambda y, s: y * y, "hook": hooked}


@pytest.mark.parametrize("backend", ["native", "pir"])
@pytest.mark.parametrize("weigh", WEIGHTS.values(), ids=list(WEIGHTS))
@pytest.mark.parametrize("is_scalar", [True, False])
def test_higher_derivatives_outlive_the_result(backend, weigh, is_scalar):
    def function(x):
        y = paddle.tanh(x) * x * x
        return y.sum() if is_scalar else y

    reduce = (lambda y: y) if is_scalar else paddle.sum
    sot.reset()
    found = derivatives(sot.symbolic_translate(function, backend=backend), reduce, weigh)
    for actual, expected in zip(found, derivatives(function, reduce, weigh), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("backend", ["native", "pir"])
def test_gradient_that_passes_unchanged_has_a_history(backend):
    def second_derivative(function):
        x, y = (paddle.to_tensor(value, stop_gradient=False) for value in ([0.3, -0.7], [1.5, 0.2]))
        for _ in range(3):
            function(x, y).sum().backward()
        (first,) = paddle.grad((function(x, y) ** 2).sum(), x, create_graph=True)
        return paddle.grad(first.sum(), y)[0].numpy()

    def function(x, y):
        return x + paddle.tanh(y) * y

    sot.reset()
    found = second_derivative(sot.symbolic_translate(function, backend=backend))
    np.testing.assert_allclose(found, second_derivative(function), rtol=1e-5)
