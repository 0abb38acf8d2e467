"""`sot check` finds a wrong derivative, raises no alarm over rounding, and leaves the training as it was."""

import dataclasses

import paddle
import pytest
from paddle import nn

import sot
from sot_executor.backends.choices import wrapping
from sot_executor.tools.check import Checker


def train(whole_step, optimizer=paddle.optimizer.Adam, backend=None):
    """The bias before the batch norm has a gradient that is all rounding."""
    paddle.seed(0)
    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1D(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))
    optimizer = optimizer(1e-5, parameters=net.parameters())
    forward = net if whole_step else sot.symbolic_translate(net, backend=backend)

    def step(x):
        forward(x).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()

    run = sot.symbolic_translate(step, backend=backend) if whole_step else step
    for _ in range(5):
        run(paddle.randn([16, 8]))
    return [value.numpy().tobytes() for value in (*net.state_dict().values(), paddle.rand([1]))]


def with_a_wrong_derivative(graph, _):
    def tanh(x, *_, **__):
        return paddle.tanh(x) + 0.05 * (x - x.detach())

    nodes = [dataclasses.replace(node, target=tanh) if node.op == "tanh" else node for node in graph.nodes]
    return dataclasses.replace(graph, nodes=nodes)


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.needs_paddle_3_3("has gradients replayed")
def test_sound_training_passes_and_is_unchanged(whole_step):
    unchecked = train(whole_step)
    sot.reset()
    with wrapping(checker := Checker()):
        assert train(whole_step) == unchecked
    assert checker.runs >= 3 and checker.first_difference is None


@pytest.mark.parametrize(
    ("whole_step", "optimizer", "culprit"),
    [
        (False, paddle.optimizer.SGD, "the gradient of"),
        (True, paddle.optimizer.Momentum, "the update of"),
        (True, paddle.optimizer.Adam, "the update of"),
    ],
)
def test_a_wrong_derivative_is_named(whole_step, optimizer, culprit):
    with wrapping(checker := Checker()):
        train(whole_step, optimizer, with_a_wrong_derivative)
    assert culprit in checker.first_difference and "(linear_" in checker.first_difference
