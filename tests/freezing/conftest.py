import numpy as np
import paddle
import pytest

import sot


@pytest.fixture(autouse=True)
def strict():
    sot.reset()
    paddle.seed(0)
    with sot.override(strict_mode=True):
        yield


@pytest.fixture
def agrees():
    """The call that translates, the one that compiles and a later one, against a result."""

    def check(call, expected, tolerance=1e-5):
        for _ in range(3):
            for got, want in zip(*map(paddle.utils.flatten, (call(), expected)), strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                assert np.abs(got.numpy() - want.numpy()).max() <= tolerance * np.abs(want.numpy()).max()

    return check
