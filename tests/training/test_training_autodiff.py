"""The derivatives of the primitives, against finite differences in float64, and what is saved for them."""

from functools import partial

import numpy as np
import pytest

from sot_kernels import Program, evaluate, ops, param
from sot_kernels.autodiff import Step, differentiate, gradients, record, split
from sot_kernels.autodiff.rules import RULES
from sot_kernels.ops import Slide, Span

M = (3, 4)
UNARY = "copy neg abs sqrt newton_sqrt exp expm1 log log1p tanh erf sin cos atan floor ceil trunc rint"
CASES = {
    **{op: (partial(ops.apply, op), M) for op in UNARY.split()},
    **{op: (partial(ops.apply, op), M, (4,)) for op in "add sub mul div fmod pow max min".split()},
    "cast": (lambda x: x * ops.cast(ops.cast(x, "int64"), "float64"), M),
    "select": (lambda x, y: ops.where(x > y, x * y, y), M, M),
    "broadcast": (lambda x: ops.broadcast(x, (2, 3, 4)), (3, 1)),
    "reshape": (lambda x: ops.reshape(x, (2, 6)), M),
    "transpose": (lambda x: ops.transpose(x, (1, 2, 0)), (2, 3, 4)),
    "slice": (lambda x: ops.window(x, [Span(2, 2, -1), Span(0, 2, 2)]) * ops.window(x, [Span(0, 2), Span(1, 2)]), M),
    "tiling slices": (lambda x: ops.narrow(x, 1, 2, 2) * ops.narrow(x, 1, 0, 2), M),
    "update": (lambda x, y: ops.update(x, [Span(1, 2), Span(0, 2, 3)], y * y), M, (2, 2)),
    "concat": (lambda x, y: ops.concat([x, y, x], 1), M, (3, 2)),
    "take": (lambda x: ops.take(x, ops.iota(5) / 2, 1) * ops.take(x, ops.iota(5) - 1, 1), M),
    "scatter": (lambda x, y: ops.scatter(x, ops.iota(5) / 2, y * y), M, (5, 4)),
    "cumsum": (lambda x: ops.cumsum(x, 1), M),
    "reduce": (lambda x: ops.reduce("add", x, [0]) * ops.reduce("max", x, [1]), M),
    "matmul": (lambda x, y: x @ y, (2, 3, 4), (4, 2)),
    "contract": (lambda x, y: ops.contract(x, y, 2), (2, 3, 2, 2, 2), (2, 4, 3)),
    "depthwise": (lambda x, w: ops.convolve(x, w, [Slide(2, 3), Slide(3, 3, 2, 1, 1)], 2), (2, 2, 4, 5), (2, 1, 2, 3)),
    "windows": (lambda x: ops.windows(x, [Slide(2, 2), Slide(2, 2, 2, 2)]), (2, 3, 5)),
    "conv": (lambda x, w: ops.convolve(x, w, [Slide(3, 3, 2, 1, 1)], 2), (2, 4, 5), (4, 2, 3)),
    "softmax": (lambda x: ops.softmax(x, 1), M),
    "normalize": (lambda x: ops.normalize(x, [1], 1e-5), M),
}


def check(params, result, found, seed, random):
    """Compare along a random direction for each parameter."""
    arrays = [random.uniform(0.2, 2, x.shape) for x in params]
    weights = random.normal(size=result.shape)

    def at(*point):
        return (evaluate(Program(params, [result]), *point)[0] * weights).sum()

    for position, gradient in enumerate(found):
        step = 1e-6 * random.normal(size=arrays[position].shape)
        ends = [at(*(x + sign * step if i == position else x for i, x in enumerate(arrays))) for sign in (1, -1)]
        slope = 0 if gradient is None else evaluate(Program([*params, seed], [gradient]), *arrays, weights)[0]
        assert (slope * step).sum() == pytest.approx((ends[0] - ends[1]) / 2, rel=1e-5, abs=1e-12)


def test_every_rule_has_a_case():
    assert set(RULES) <= set(CASES)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("order", [1, 2])
def test_against_finite_differences(name, order):
    function, *shapes = CASES[name]
    params = [param("float64", shape) for shape in shapes]
    result = function(*params)
    if order == 2:
        result = gradients(result * result, ops.const(1, "float64", result.shape), params)[0]
        result = function(*params) if result is None else result
    seed = param(*result.type)
    check(params, result, gradients(result, seed, params), seed, np.random.default_rng(0))


def test_steps_use_their_own_derivatives_to_any_order():
    x = param("float64", (3,))
    variable = Step(x, varies=True)
    step = record(ops.apply("floor", x), [variable], lambda g, out, xs: [g * ops.apply("sin", xs[0])])
    for expected in (np.sin, np.cos, lambda a: -np.sin(a)):
        (step,) = differentiate([(step, Step(ops.const(1, "float64", (3,)), varies=False))], [variable])
        np.testing.assert_allclose(evaluate(Program([x], [step.value]), np.arange(3.0))[0], expected(np.arange(3.0)))


def test_only_what_is_dear_is_saved():
    x, w, seed = param("float32", (64, 8)), param("float32", (8, 32)), param("float32", (64, 32))
    product = x @ w
    result = ops.apply("tanh", product * product) * ops.sigmoid(product)
    backward = gradients(result, seed, [x])
    parts = split(Program([x, w], [result]), [backward], int)
    assert sorted(value.op for value in parts.forward.outputs[1:]) == ["matmul", "param"]

    arrays = [np.random.default_rng(0).normal(size=value.shape).astype("float32") for value in (x, w, seed)]
    saved = evaluate(parts.forward, *arrays[:2])[1:]
    actual = evaluate(Program([*parts.saved, seed], parts.backwards[0]), *saved, arrays[2])
    np.testing.assert_array_equal(actual, evaluate(Program([x, w, seed], backward), *arrays))


def test_nothing_is_repeated_before_it_is_read():
    x, w, seed = param("float32", (64, 8)), param("float32", (8, 8)), param("float32", (64, 8))
    result = x
    for _ in range(3):
        result = ops.apply("sin", result) @ w
    parts = split(Program([x, w], [result]), [gradients(result, seed, [x, w])], int)
    order = [value.op for value in Program((), parts.backwards[0]).body if value.op in ("sin", "cos")]
    assert order == ["sin", "cos"] * 3
