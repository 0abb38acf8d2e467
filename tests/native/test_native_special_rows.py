import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import sot

FUNCTIONS = [
    F.softmax,
    F.log_softmax,
    lambda x: F.softmax(x.T * 1, axis=0),
    lambda x: F.cross_entropy(x, paddle.ones([x.shape[0]], "int64"), reduction="none"),
]


def assert_native_matches_eager(function, inputs, **options):
    sot.reset()
    fast = sot.symbolic_translate(function, **options)
    for x in inputs:
        fast(x)
        runs = sot.stats().native_runs
        np.testing.assert_allclose(fast(x).numpy(), function(x).numpy(), rtol=1e-5)
        assert sot.stats().native_runs > runs


def special_rows(count, dtype):
    rows = np.zeros((8, count), dtype)
    rows[0], rows[1, 0] = -np.inf, -np.inf
    for row, place in enumerate((0, 1, -1)):
        rows[2 + row, place], rows[5 + row, place] = np.inf, np.nan
    return paddle.to_tensor(rows)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "dynamic"), [("float32", False), ("float32", True), ("float64", True)])
def test_softmax_of_masked_infinite_and_nan_rows(function, dtype, dynamic):
    assert_native_matches_eager(function, [special_rows(count, dtype) for count in (3, 8, 13, 40)], dynamic=dynamic)


def test_reflection_at_sizes_that_vary():
    images = [paddle.rand([1, 2, size, size + 1]) for size in (4, 5, 6)]
    assert_native_matches_eager(lambda x: F.pad(x, [1, 2, 0, 1], mode="reflect") * 2, images)
