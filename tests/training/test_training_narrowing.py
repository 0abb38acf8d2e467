"""A loss that reads one token: both passes leave the others out, unless eager would find something in them."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from sot_executor.backends.native.training import passes

pytestmark = pytest.mark.needs_paddle_3_3("keeps its own nodes")


@pytest.fixture(autouse=True)
def narrowed(monkeypatch):
    """For each backward program that was compiled, whether it leaves rows out."""
    found, start_binding = [], passes.start_binding

    def watched(batch, program, *args, must_run=False):
        if must_run:
            found.append(bool(program.checks))
        return start_binding(batch, program, *args, must_run=must_run)

    monkeypatch.setattr("sot_kernels.autodiff.sparsity._WORTH_A_CHECK", 1)
    monkeypatch.setattr("sot_kernels.autodiff.sparsity._WORTH_A_COPY", 0)
    monkeypatch.setattr(passes, "start_binding", watched)
    return found


def tokens(length=6):
    x = paddle.randn([2, length, 8])
    x.stop_gradient = False
    return x


def step(model, function, *args):
    model.clear_gradients(set_to_zero=False)
    result = function(*args)
    (result * paddle.linspace(1, 2, 8)).sum().backward()
    return [result, *(x.grad.clone() for x in (args[0], *model.parameters()) if not x.stop_gradient)]


def first(y):
    return F.tanh(y[:, 0])  # a view that left the graph would take all of `y` with it


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))


@pytest.mark.parametrize(
    ("options", "pick"),
    [
        ({"activation": "gelu", "dropout": 0, "layer_norm_eps": 1e-12}, first),
        ({"activation": "relu", "dropout": 0.2, "normalize_before": True}, lambda y: y[:, -1] * 2),
        ({"activation": "silu", "dropout": 0}, lambda y: y[:, :2].mean(1)),
    ],
)
def test_an_encoder_whose_loss_reads_few_tokens(trained, narrowed, options, pick):
    layer = nn.TransformerEncoderLayer(8, 2, 16, **options)
    trained(lambda x: pick(layer(x))).agrees(lambda f: [step(layer, f, tokens(n)) for n in (6, 19, 2)])
    assert narrowed and all(narrowed)


@pytest.mark.parametrize(
    ("lowest", "expected"), [(-1e4, [True]), (np.finfo("float32").min, [True]), (-math.inf, [True, False])]
)
def test_masks(trained, narrowed, lowest, expected):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    mask = paddle.to_tensor([0, 0, 0, 0, lowest, lowest], "float32").reshape([1, 1, 1, 6])
    trained(lambda x, mask: first(layer(x, mask))).agrees(lambda f: step(layer, f, tokens(), mask))
    assert narrowed == expected


@pytest.mark.parametrize("trouble", [math.nan, math.inf, 3e38])
def test_trouble_in_a_token_that_is_not_read_reaches_the_gradients(trained, narrowed, trouble):
    model = mlp()
    model[0].weight.set_value(paddle.full([8, 12], 2.0))

    def scenario(function):
        x = tokens().detach()
        x[1, 4, 3] = trouble
        x.stop_gradient = False
        results = [step(model, function, tokens()), step(model, function, x), step(model, function, tokens())]
        assert results[1][0].isfinite().all() and results[1][-2].isnan().all()
        return results

    trained(lambda x: first(model(x))).agrees(scenario)
    assert narrowed == [True, False]


def test_trouble_in_one_call_leaves_another_narrowed(trained, narrowed):
    model = mlp()

    def scenario(function):
        x = tokens()
        function(x)
        result = function(x)
        function(paddle.to_tensor(np.full(x.shape, np.nan, "float32"), stop_gradient=False))
        return paddle.grad(result.sum(), [x, *model.parameters()])

    trained(lambda x: first(model(x))).agrees(scenario)
    assert narrowed == [True]


def test_retained_graphs_and_second_derivatives(trained, narrowed):
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))

    def scenario(function):
        x = tokens()
        loss = function(x).square().sum()
        again = paddle.grad(loss, model[2].weight, retain_graph=True)
        (slope,) = paddle.grad(loss, x, create_graph=True)
        return [again, slope, paddle.grad(slope.square().sum(), model[0].weight)]

    subject = trained(lambda x: first(model(x)))
    results = []
    for function in (subject.function, subject.fast, subject.fast, subject.fast):
        paddle.seed(0)
        results.append(paddle.utils.flatten(scenario(function)))
    for want, *others in zip(*results):
        np.testing.assert_allclose(others, [want] * 3, 1e-4, 1e-5)
    assert narrowed == [True]


@pytest.mark.parametrize(("new", "expected"), [(2.0, [True]), (-1e3, [True]), (math.inf, [True, False])])
def test_a_weight_that_changes_unseen_is_read_as_eager_reads_it(trained, narrowed, new, expected):
    model = mlp()

    def scenario(function):
        for layer in (model[0], model[2]):
            layer.weight.set_value(paddle.randn(layer.weight.shape))
        result = function(x := tokens())
        model[0].weight.set_value(-model[0].weight)  # the rows that were left out come from the old weights
        model[2].weight.set_value(model[2].weight.masked_fill(paddle.eye(12, 8).cast("bool"), new))
        return paddle.grad(result.sum(), [x, *model.parameters()])

    trained(lambda x: first(model(x))).agrees(scenario, rtol=1e-3)
    assert narrowed == expected


def test_tokens_that_leave_the_graph_are_all_computed(trained, narrowed):
    model = mlp()

    def forward(x):
        hidden = model(x)
        return hidden, first(hidden)

    def scenario(function):
        hidden, pooled = function(tokens())
        return hidden, paddle.grad(pooled.sum(), [hidden, *model.parameters()])

    trained(forward).agrees(scenario)
    assert narrowed and not any(narrowed)
