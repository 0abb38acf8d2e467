"""Elementwise ops, reductions, losses and optimizers where Paddle's kernels depart from their formulas.

There is no absolute tolerance here: a tiny result must be tiny in the same way, and a zero must have the same sign.
"""

import math
import operator

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot

INF, NAN = math.inf, math.nan
# Eigen computes the last three with the C library, and the rest with vector code.
POINTS = [0.0, -0.0, 5e-39, 1e-30, -1e-20, 1, -1, 3, -3, 8, 9, 25, -25, 100, -100, 800, -800, 1e20, -1e20, 3e38]
POINTS += [INF, -INF, NAN, -5e-39, -INF, INF, -0.0]
FEW = [0.0, -0.0, 1e-30, 5e-16, 2e-15, 1, -1, 2, -2.5, 100, -100, 1e20, INF, -INF, NAN]
ROWS = [[1, 3, 3, 0], [2] * 4, [0] * 4, [1e-10] * 4, [1e-16, 2e-16, 0, 0], [-INF] * 4, [INF, INF, 1, 0], [NAN, 1, 2, 0]]

OF_ONE = {
    **{name: getattr(paddle, name) for name in "exp log sqrt rsqrt erf abs floor sign neg".split()},
    **{name: getattr(F, name) for name in "silu swish softplus mish elu log_sigmoid".split()},
    **{f"x ** {n}": lambda x, n=n: x**n for n in (0, 3, 4, -1, 2.5)},
    "leaky_relu": lambda x: F.leaky_relu(x, 0.0),
    "saturated tanh": lambda x: x.tanh().abs().floor(),
    "3 - x": lambda x: 3 - x,
    "3 / x": lambda x: 3 / x,
}
OF_TWO = {
    "divide": operator.truediv,
    "pow": paddle.pow,
    "equal": lambda x, y: paddle.where(x == y, x, y),
    "safe division": lambda x, y: paddle.where(y != 0, x / y, paddle.zeros_like(x)),
    "lerp": lambda x, y: paddle.lerp(x, y, 0.0),
    "prelu": lambda x, y: F.prelu(x[None], y)[0] * 1,
    "swiglu": paddle._C_ops.swiglu,
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach(), reduction="none"),
}
OF_ROWS = {
    "max": lambda x: x.max(1),
    "min": lambda x: x.min(1),
    "max of one": lambda x: x[:, :1].max(1),
    "sum of one": lambda x: (x * -paddle.ones_like(x)).unsqueeze(2).sum(2),
    "1-norm": lambda x: paddle.linalg.vector_norm(x, 1, 1),
    "2-norm": lambda x: paddle.linalg.vector_norm(x, 2, 1),
    "nll_loss": lambda x: F.nll_loss(x, paddle.arange(len(ROWS)) % 4, ignore_index=1, reduction="none"),
}
SCHEDULED = {
    "pow": operator.pow,
    "huber": lambda x, delta: F.smooth_l1_loss(x, x.detach() / 2, "none", delta),
    "softplus": lambda x, threshold: F.softplus(x, 1, threshold),
    "hardtanh": F.hardtanh,
}


def assert_same(got, want, name):
    np.testing.assert_allclose(got, want, 1e-4 if want.dtype == "float32" else 1e-7, err_msg=name)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]), f"zeros of {name}")


def check(trained, table, arrays, *calls):
    """All the table's ops in one graph, each with leaves of its own."""

    def observe(function, numbers):
        leaves = [[paddle.to_tensor(array, stop_gradient=False) for array in arrays] for _ in table]
        seen = {}
        for name, result, own in zip(table, function(leaves, *numbers), leaves):
            seen[name] = result.numpy()
            for seed in (1.5, -0.0, INF):
                found = paddle.grad(result, own, paddle.full_like(result, seed), True, allow_unused=True)
                seen |= {f"{name}, gradient {at} from {seed}": g.numpy() for at, g in enumerate(found) if g is not None}
        return seen

    ops = list(table.values())
    subject = trained(
        lambda leaves, *numbers: [op(*own, *numbers) for op, own in zip(ops, leaves)], dynamic=bool(calls)
    )
    for numbers in calls or [()]:
        observe(subject.fast, numbers)
        runs = sot.stats().native_runs
        got, want = observe(subject.fast, numbers), observe(subject.function, numbers)
        assert got.keys() == want.keys()
        assert sot.stats().native_runs > runs and not subject.left_to_paddle
        for name in want:
            assert_same(got[name], want[name], name)


@pytest.mark.needs_paddle_3_3("has no compiled gradients")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("table", "data"),
    [(OF_ONE, [POINTS]), (OF_TWO, [grid.ravel() for grid in np.meshgrid(FEW, FEW)]), (OF_ROWS, [ROWS])],
    ids=["one", "two", "rows"],
)
def test_values_and_gradients(trained, table, data, dtype):
    check(trained, table, [np.array(values, dtype) for values in data])


@pytest.mark.needs_paddle_3_3("has no compiled gradients")
def test_numbers_that_follow_a_schedule(trained):
    check(trained, SCHEDULED, [np.array(POINTS, "float32")], *[[x] for x in (0.3, 0.7, 0.0, 1.0, 3.0, -1.0)])


def compare_calls(function, calls, **options):
    fast = sot.symbolic_translate(function, **options)
    for arguments in calls:
        fast(*arguments)
        runs = sot.stats().native_runs
        for at, (got, want) in enumerate(zip(fast(*arguments), function(*arguments), strict=True)):
            assert_same(got.numpy(), want.numpy(), f"result {at}")
        assert sot.stats().native_runs > runs


def test_the_vector_code_ends_where_paddles_does_at_every_length():
    def function(x):
        return (-x).exp(), x.sqrt(), (-x) ** 3, paddle._C_ops.frobenius_norm(x[:, None], [1], False, False)

    compare_calls(function, [[paddle.full([length], INF)] for length in range(2, 35)], dynamic=True)


def test_comparing_and_dividing_by_a_number_that_varies():
    x = paddle.to_tensor(FEW, "float32")
    numbers = (0.3, 0.0, 1e-15, 1e39, INF, NAN)
    compare_calls(lambda x, n: (x == n, x != n, x / n), [(x, n) for n in numbers], dynamic=True)


def test_sgd_with_a_rate_of_zero_and_a_gradient_that_is_not_finite():
    def step(rate, gradient):
        weight = paddle.ones_like(gradient) * 2
        with paddle.no_grad():
            paddle._C_ops.sgd_(weight, rate, gradient, None, False)
        return [weight]

    gradients = [paddle.to_tensor([1, 2, INF, NAN] * copies) for copies in (1, 2)]
    compare_calls(step, [(paddle.full([1], rate), gradient) for rate in (0.5, 0.0) for gradient in gradients])


def test_a_limit_that_varies_and_leaves_its_range_raises_paddles_error():
    fast = sot.symbolic_translate(
        lambda x, limit: paddle._C_ops.clip_by_norm(x * 2, limit).clip(limit, 2), dynamic=True
    )
    for limit in (0.3, 0.7, 0.9):
        np.testing.assert_allclose(fast(paddle.ones([4]), limit).numpy(), limit)
    for limit in (0.0, 2.5):
        with pytest.raises(ValueError, match="InvalidArgument"):
            fast(paddle.ones([4]), limit)


def test_the_second_derivative_of_a_fractional_power_at_zero(trained):
    def scenario(function):
        x = paddle.to_tensor([0.0, 4.0], stop_gradient=False)
        return paddle.grad(function(x), x)

    trained(lambda x: paddle.grad(x**2.5, x, create_graph=True)[0] * 2).agrees(scenario)
