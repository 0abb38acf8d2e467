"""One compiled program serves sizes on both sides of a slice's bound, or of a window."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest


def with_a_corner_cleared(x):
    y = x * 2
    y[:, :, -4:, :5] = x[:, :, -4:, :5] + 1
    return y


@pytest.mark.parametrize(
    "function",
    [lambda x: x[:, :, -4:, :5] * 2, with_a_corner_cleared, lambda x: F.avg_pool2d(x, 3) * 2],
    ids=["slice", "assignment", "window"],
)
def test_neither_side_is_replayed(compiled, function):
    subject = compiled(function, dynamic=True)
    for sizes in [(7, 9), (2, 3), (6, 2), (4, 5)]:
        assert (
            subject.check(lambda sizes=sizes: [paddle.to_tensor(np.random.default_rng(0).random((2, 2, *sizes), "f4"))])
            == 1
        )
    assert subject.graphs == 1
