"""Strided arguments are read where they lie. One that lies otherwise than when traced still runs natively."""

import paddle
import paddle.nn.functional as F
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import sot
from sot_executor.backends.native.binding import bind_program
from sot_executor.capture.recording.operands import layout_of
from sot_kernels import Program, ops, param

SHAPE = [3, 5, 20]


def numbers(*shape):
    return (paddle.arange(paddle.to_tensor(shape).prod()) * 7 % 11 - 5).astype("float32").reshape(shape)


VIEWS = {
    "dense": lambda: numbers(*SHAPE),
    "crop": lambda: numbers(4, 7, 23)[1:, 2:, 3:],
    "wider crop": lambda: numbers(3, 9, 40)[:, :5, 20:],
    "rows": lambda: numbers(3, 8, 20)[:, 3:],
    "stepped": lambda: numbers(3, 10, 59)[:, ::2, ::3],
    "transposed": lambda: numbers(20, 3, 5).transpose([1, 2, 0]),
    "repeated": lambda: numbers(3, 20).as_strided(SHAPE, [20, 0, 1]),
    "overlapping": lambda: numbers(60).as_strided(SHAPE, [9, 2, 1]),
    "backwards": lambda: numbers(*SHAPE)[:, ::-1],
}
FUNCTIONS = [
    lambda x: (x * 2, x.sum(1), x[1:, 2].max(-1)),
    lambda x: (x @ x.transpose([0, 2, 1]), x[0].T @ x[1]),
    lambda x: (paddle.concat([x, x], 1), x.reshape([15, 20]) + 1, x.cumsum(2)),
    lambda x: (F.conv2d(x[None], paddle.ones([2, 3, 3, 3])), x[paddle.arange(2)], x.sort(-1)),
    lambda x: x.clone(),
]


@settings(
    max_examples=10,
    phases=[Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.sampled_from(FUNCTIONS), st.sampled_from(sorted(VIEWS)), st.booleans())
def test_any_layout_may_follow_any_other(compiled, function, first, dynamic):
    sot.reset()
    subject = compiled(function, dynamic=dynamic)
    for name in (first, *VIEWS):
        assert subject.check(lambda name=name: [VIEWS[name]()], atol=1e-6) >= 1


def test_a_strided_argument_is_not_copied():
    """A copy would take a terabyte."""
    huge = paddle.arange(4.0).as_strided([1 << 18, 1 << 18, 4], [0, 0, 1])
    x = param("float32", huge.shape)
    call = bind_program(Program([x], [ops.narrow(ops.narrow(x, 0, 5, 1), 1, 7, 1) + 1]), 0, [layout_of(huge)])
    assert call(huge)[0].flatten().tolist() == [1, 2, 3, 4]


def test_a_view_that_reaches_outside_its_memory_is_refused():
    x = param("float32", [2, 3])
    inside, outside = (paddle.ones([9]).as_strided([2, 3], [6, 1]) for _ in range(2))
    paddle.ones([8])._share_buffer_to(outside)
    call = bind_program(Program([x], [x + 1]), 0, [layout_of(inside)])
    assert call(inside) is not None
    assert call(outside) is None


def test_a_strided_argument_may_stand_beside_one_that_is_written(compiled):
    def add_rows(total, rows):
        total.add_(rows.sum(0))
        return rows * 2

    def overlapping():
        whole = numbers(4, 6)
        return [whole[0, :3], whole[:, :3]]

    subject = compiled(add_rows)
    assert subject.check(lambda: [numbers(3), numbers(4, 6)[:, :3]]) == 1
    assert subject.check(overlapping) == 0


@pytest.mark.parametrize("view", ["crop", "transposed"])
def test_gradients_read_a_strided_argument(view):
    def loss(x, w):
        return paddle.tanh(x @ w).square().mean() + (x @ w).sin().sum()

    fast, gradients = sot.symbolic_translate(loss), []
    for function in (loss, fast, fast):
        w = (numbers(20, 300) / 50).detach()
        w.stop_gradient = False
        function(VIEWS[view](), w).backward()
        gradients.append(w.grad)
    assert paddle.allclose(gradients[0], gradients[2], atol=1e-4)
