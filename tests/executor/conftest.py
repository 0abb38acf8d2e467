import numpy as np
import paddle
import pytest

import sot


@pytest.fixture(autouse=True)
def fresh_translator():
    """Each test starts with empty caches and zeroed counters, and may not leave gradients switched off."""
    sot.reset()
    paddle.seed(0)
    yield
    assert paddle.is_grad_enabled()


def _plain(value):
    if isinstance(value, paddle.Tensor):
        return ("Tensor", str(value.dtype), value.stop_gradient, _plain(value.numpy()))
    if isinstance(value, np.ndarray):
        inexact = value.dtype.kind in "fc"
        flat = value.ravel().tolist()
        return ("array", str(value.dtype), value.shape, _Near(flat) if inexact else flat)
    if isinstance(value, dict):
        return (type(value).__name__, [(key, _plain(item)) for key, item in value.items()])
    if isinstance(value, (list, tuple)):
        return (type(value).__name__, [_plain(item) for item in value])
    return (type(value).__name__, value)


class _Near(list):
    def __eq__(self, other):
        return len(self) == len(other) and np.allclose(self, other, rtol=1e-4, atol=1e-5, equal_nan=True)


def _observe(scenario, jit):
    paddle.seed(0)
    np.random.seed(0)
    return _plain(scenario(jit))


@pytest.fixture
def same_as_eager():
    """`same_as_eager(scenario, **options)`: `scenario(jit)` observes the same eagerly, cold and warm.

    It returns the counters after the cold run. No run may meet an internal error.
    """

    def check(scenario, **options):
        expected = _observe(scenario, lambda function: function)
        counters = []
        for _ in range(2):
            assert _observe(scenario, lambda function: sot.symbolic_translate(function, **options)) == expected
            counters.append(sot.stats())
        assert counters[-1].internal_errors == 0
        return counters[0]

    return check
