"""Where regions end, and the reason that is given for each node that is replayed."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import sot
from sot_executor.backends.native import replayed_nodes
from sot_executor.backends.native.dropout import with_masks
from sot_executor.backends.native.planning import plan
from sot_executor.backends.native.regions import Region


def graph_of(function, *args, **options):
    (graph,) = sot.explain(function, **options)(*args).graphs
    return graph


def draws_before_each_region(graph):
    counts = [0]
    for part in plan(with_masks(graph)):
        if isinstance(part, Region):
            counts.append(0)
        else:
            counts[-1] += part.node.random
    return counts[:-1]


def walk(x):
    for _ in range(6):
        x = x * 0.99 + paddle.randn(x.shape) * 0.1
    return x


@pytest.mark.parametrize(
    ("side", "dynamic", "expected"), [(8, False, [6]), (1024, False, [1] * 6), (8, True, [2] * 3)], ids=str
)
def test_noise_is_drawn_ahead_only_while_it_is_small(side, dynamic, expected):
    assert draws_before_each_region(graph_of(walk, paddle.ones([side, side]), dynamic=dynamic)) == expected


@pytest.mark.needs_paddle_3_3("keeps its own nodes")
def test_each_micro_batch_draws_its_own_large_masks():
    model = nn.Sequential(nn.Linear(1, 1024), nn.Dropout(), nn.Dropout(), nn.Linear(1024, 1))

    def step(x):
        for part in x.split(3):
            model(part).mean().backward()

    graph = graph_of(step, paddle.ones([3 * 1024, 1]))
    assert draws_before_each_region(graph) == [2, 2, 2]
    assert not replayed_nodes(graph)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: paddle.digamma(x * 2), "the compiler has no rule for this op"),
        (lambda x: F.relu(x.cast("float16").cast("float32")), "the dtype float16 is not supported"),
        (lambda x: x.add_(x), "it reads the memory that it writes"),
        (lambda x: x.reshape([2, 2]).T, "it and the ops around it make only views, or nothing that is used"),
    ],
)
def test_a_replayed_node_has_the_reason_for_which_it_was_declined(function, reason):
    assert reason in replayed_nodes(graph_of(function, paddle.ones([4]))).values()


@pytest.mark.needs_paddle_3_3("keeps its own nodes")
def test_of_several_steps_only_the_last_gradients_leave_the_program():
    model = nn.Linear(4, 4)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())

    def steps(x):
        for _ in range(3):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()

    steps(paddle.ones([2, 4]))
    (region,) = plan(graph_of(steps, paddle.ones([2, 4])))
    assert sorted(var.shape for var in region.outputs) == [(4,), (4, 4)]
