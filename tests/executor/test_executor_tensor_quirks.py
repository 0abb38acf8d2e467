"""Where Paddle does something that its documentation would not suggest, translated code does the same."""

import math

import paddle
import pytest
from paddle.nn import functional

pytestmark = pytest.mark.parametrize("backend", ["replay", "native"])


def test_filling_with_a_number_that_turns_out_to_be_nan(same_as_eager, backend):
    def f(x, value):
        try:
            return (x * 2).fill_(value)
        except ValueError:
            return "refused"

    values = (1.0, 2.0, 3.0, math.nan)
    same_as_eager(lambda jit: [jit(f)(paddle.ones([2]), value) for value in values], backend=backend)


@pytest.mark.parametrize(
    "change", [lambda x: x.reshape_([3, 2]), lambda x: x.detach().unsqueeze_(0), lambda x: x.cast_("float64")]
)
def test_inputs_that_share_their_shape_and_dtype(same_as_eager, backend, change):
    def f(a, b):
        before = b.shape
        change(a)
        return list(before), list(b.shape), str(b.dtype), b + 1

    def scenario(jit):
        tensors = [paddle.ones([2, 3]) for _ in range(4)]
        others = [tensors[0].clone(), tensors[1].clone(), tensors[2].detach(), tensors[3].detach()]
        return list(map(jit(f), tensors, others))

    same_as_eager(scenario, backend=backend, fullgraph=True)


def test_an_adaptive_pool_does_not_mind_a_later_write_to_its_operand(same_as_eager, backend):
    def f(x):
        y = x * 2
        return y, functional.adaptive_avg_pool2d(y, 2)

    def gradient(function):
        x = paddle.rand([1, 1, 4, 4])
        x.stop_gradient = False
        y, pooled = function(x)
        y.scale_(2.0)
        pooled.sum().backward()
        return x.grad

    same_as_eager(lambda jit: [gradient(jit(f)) for _ in range(3)], backend=backend, fullgraph=True)


@pytest.mark.parametrize("index", [lambda x, rows: (x * 2).T[:, rows], lambda x, rows: x[:, rows] * 2])
def test_an_array_as_a_later_index_of_a_transposed_tensor(same_as_eager, backend, index):
    def scenario(jit):
        x, rows = paddle.rand([3, 3]), paddle.to_tensor([0, 1])
        return [jit(index)(operand, rows) for operand in (x, x, x.T, x.T)]

    same_as_eager(scenario, backend=backend, fullgraph=True)
