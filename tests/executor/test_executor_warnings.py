"""A warning is issued on every call, from the place that eager names."""

import warnings

import paddle
import pytest

import sot


def scaler(factor, level):
    def scale(x):
        warnings.warn("scaling", FutureWarning, level)
        return x * factor

    def outer(x):
        y = scale(x + factor)
        return y + 1

    return outer


def warnings_of(function, action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        results = [function(paddle.ones([2])).tolist() for _ in range(4)]
    return results, [(w.category, w.filename, w.lineno) for w in caught if str(w.message) == "scaling"]


@pytest.mark.parametrize(("action", "count"), [("always", 4), ("default", 1), ("ignore", 0)])
@pytest.mark.parametrize("level", [1, 2])
def test_a_warning_from_a_closure(action, count, level):
    for factor in (2, 3):
        function = scaler(factor, level)
        expected = warnings_of(function, action)
        assert len(expected[1]) == count
        assert warnings_of(sot.symbolic_translate(function, fullgraph=True), action) == expected
