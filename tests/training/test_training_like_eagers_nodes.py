"""One autograd node stands for many of Paddle's, and no program that works eagerly may be able to tell."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

pytestmark = pytest.mark.needs_paddle_3_3("keeps its own nodes")


def normalized(x):
    ones = paddle.ones([2])
    return F.batch_norm(x.reshape([4, 2]), ones * 0, ones * 1, ones, ones, training=True).reshape([2, 4])


def leaf(*shape):
    x = paddle.randn(shape)
    x.stop_gradient = False
    return x


@pytest.mark.parametrize(("wanted", "raises"), [(0, False), (1, True)])
def test_a_write_matters_only_to_the_ops_that_paddle_grad_runs(trained, wanted, raises):
    def scenario(function):
        x, y, z = leaf(3), leaf(3), paddle.randn([3])
        result = function(x, y, z)
        z.scale_(2.0)
        try:
            return paddle.grad(result.sum(), (x, y)[wanted]), False
        except RuntimeError:
            return None, True

    subject = trained(lambda x, y, z: x.tanh() + y * z)
    subject.agrees(scenario)
    assert scenario(subject.fast)[1] == raises


@pytest.mark.parametrize(
    "activation", [F.relu, F.leaky_relu, F.tanh, lambda x: x * 2, paddle.abs, lambda x: x * x.detach()]
)
def test_a_second_derivative_is_none_or_zeros_as_in_eager_code(trained, activation):
    first, second = nn.Linear(3, 4), nn.Linear(4, 1)

    def scenario(function):
        for _ in range(2):
            result = function(x := leaf(2, 3))  # so the region is compiled before `create_graph` is met
        (slope,) = paddle.grad(result.sum(), x, create_graph=True)
        return paddle.grad(slope.square().sum(), [x, *first.parameters(), *second.parameters()], allow_unused=True)

    subject = trained(lambda x: second(activation(first(x))))
    results = []
    for function in (subject.function, subject.fast):
        paddle.seed(0)
        results.append(scenario(function))
    assert not subject.left_to_paddle
    for want, got in zip(*results):
        assert got is None if want is None else paddle.allclose(got, want, atol=1e-6)


def test_hooks_on_several_weights_run_in_eagers_order(trained):
    model, order = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)), []
    for number, weight in enumerate(model.parameters()):
        weight.register_hook(lambda g, number=number: order.append(number) or g + paddle.randn(g.shape))

    def scenario(function):
        order.clear()
        model.clear_gradients(set_to_zero=False)
        function(paddle.randn([2, 3])).sum().backward()
        return [*order], [weight.grad.clone() for weight in model.parameters()]

    trained(model).agrees(scenario, compiled=False)


def test_a_check_for_nan_that_is_switched_on_between_the_passes(trained):
    def scenario(function):
        loss = function(leaf(3)).sum()
        paddle.set_flags({"FLAGS_check_nan_inf": True})
        try:
            with pytest.raises(RuntimeError, match="NAN or INF"):
                loss.backward()
        finally:
            paddle.set_flags({"FLAGS_check_nan_inf": False})
        return loss

    trained(lambda x: (x * 0).sqrt()).agrees(scenario)


@pytest.mark.parametrize("activation", [F.tanh, F.silu, F.softplus, F.leaky_relu, lambda x: x * x.exp(), normalized])
def test_second_derivatives_pair_the_saved_tensors_with_the_live_weights(trained, activation):
    first, second = nn.Linear(3, 4), nn.Linear(4, 1)

    def scenario(function):
        for weight in (*first.parameters(), *second.parameters()):
            weight.set_value(paddle.randn(weight.shape))
        for _ in range(2):
            result = function(x := leaf(2, 3), shift := paddle.randn([4]))
        shift.scale_(3.0)  # which no node of Paddle's has kept
        first.weight.set_value(first.weight * 2)
        (slope,) = paddle.grad(result.square().sum(), x, create_graph=True)
        return paddle.grad(slope.square().sum(), [x, first.weight, second.weight])

    subject = trained(lambda x, shift: second(activation(first(x) + shift)))
    results = []
    for function in (subject.function, subject.fast):
        paddle.seed(0)
        results.append(scenario(function))
    assert not subject.left_to_paddle
    for want, got in zip(*results):
        assert paddle.allclose(got, want, 1e-3, 1e-5)
