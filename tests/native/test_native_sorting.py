"""Sorting and selection leave ties, NaN and zeros where Paddle's kernels do."""

import numpy as np
import paddle
import pytest


def rows(length, distinct, dtype):
    x = np.random.default_rng(length).integers(-1, distinct, (3, length)).astype(dtype)
    if dtype.startswith("float"):
        x[0, ::7], x[0, 1::5], x[1, ::3], x[1, 1] = np.nan, -0.0, -np.inf, -np.nan
    return paddle.to_tensor(x)


def everything(x, k):
    return [
        paddle._C_ops.argsort(x, -1, True, False),
        paddle.argsort(x, stable=True),
        paddle.topk(x, k),
        paddle.topk(x.T, k, axis=0, largest=False, sorted=False),
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_ties_at_any_length(compiled, dtype):
    subject = compiled(everything, dynamic=True)
    for length, k in [(7, 3), (17, 17), (200, 2), (200, 70), (3000, 40)]:
        for distinct in (2, 60, 1 << 20):
            assert subject.check(lambda: [rows(length, distinct, dtype), k], rtol=0)  # noqa: B023
    assert not {"argsort", "topk"} & set(subject.replayed)


def test_keys_that_defeat_the_median_of_three(compiled):
    """Partitions make so little progress that both sorting and selection end in a heap."""
    half = 256
    keys = [*(i if i % 2 else half + i - 1 for i in range(1, half + 1)), *range(2, 2 * half + 1, 2)]
    subject = compiled(lambda x: [paddle.argsort(x), paddle.topk(x, 400, largest=False)])
    for divisor in (1, 2):
        assert subject.check(lambda: [paddle.to_tensor(np.array(keys, "int32") // divisor)])  # noqa: B023


def test_gradients_go_to_the_elements_that_paddle_picks(compiled):
    def arguments():
        x = paddle.to_tensor(np.random.default_rng(0).integers(0, 3, (40, 30)), "float32", stop_gradient=False)
        return [x]

    def step(f):
        (x,) = arguments()
        f(x).backward()
        return x.grad.numpy()

    def loss(x):
        return (paddle.topk(x * 2, 5)[0] * paddle.arange(5.0)).sum() + (paddle.sort(x, 0) * x.exp()).sum()

    subject = compiled(loss)
    for _ in range(2):
        np.testing.assert_allclose(step(subject.fast), step(loss), rtol=1e-5)
    assert not subject.replayed
