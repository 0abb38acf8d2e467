"""Recurrent layers as compiled recurrences."""

import math

import numpy as np
import paddle
import pytest
from paddle import nn

import sot

LAYERS = [
    lambda: nn.LSTM(3, 5, 2, "bidirect", dropout=0.5),
    lambda: nn.GRU(3, 17, 2, "bidirect", time_major=True),
    lambda: nn.SimpleRNN(3, 4, activation="relu"),
]


def sequences(*shape):
    return paddle.to_tensor(np.random.default_rng(0).normal(size=shape), "float32")


@pytest.mark.parametrize("make", LAYERS, ids=["LSTM", "GRU", "SimpleRNN"])
@paddle.no_grad()
def test_any_length_and_batch_with_extreme_inputs(compiled, make):
    layer = make()
    layer.eval()
    subject = compiled(layer, dynamic=True)
    for batch, length in [(2, 4), (7, 1), (1, 9)]:
        assert subject.check(lambda: [sequences(batch, length, 3)], atol=1e-5)  # noqa: B023

    def extreme():
        x = sequences(4, 4, 3)
        x[0, 0, 0], x[1, 1, 1], x[2, 2, 2] = 1e30, -math.inf, math.nan
        return [x]

    assert subject.check(extreme, atol=1e-5) and "rnn" not in subject.replayed


@paddle.no_grad()
def test_given_states_and_a_region_that_is_replayed(compiled):
    layer, table = nn.LSTM(3, 5), sequences(6, 3)
    layer.eval()

    def function(ids, h, c):
        total = layer(table[ids], (h, c))[1][1]
        h.add_(total)  # a write to a strided argument has the region replayed
        return total

    def arguments(step):
        return [paddle.to_tensor([[0, 5], [2, 1]]), sequences(1, 2, 5 * step)[..., ::step], sequences(1, 2, 5)]

    subject = compiled(function)
    assert [subject.check(lambda: arguments(step), atol=1e-5) for step in (1, 2)] == [1, 0]  # noqa: B023


def trained(layer, function, *arguments):
    """The results, the gradients, and the next random number."""
    paddle.seed(1)
    layer.clear_gradients()
    leaves = [x.detach() for x in arguments]
    for leaf in leaves:
        leaf.stop_gradient = not leaf.is_floating_point()
    results = paddle.utils.flatten(function(*leaves))
    sum(x.sin().sum() for x in results).backward()
    gradients = [x.grad for x in (*leaves, *layer.parameters()) if not x.stop_gradient]
    return [x.numpy().copy() for x in (*results, *gradients, paddle.rand([1]))]


def assert_trains_alike(subject, layer, *arguments):
    wanted = trained(layer, subject.function, *arguments)
    for _ in range(2):
        before = sot.stats().native_runs
        for got, want in zip(trained(layer, subject.fast, *arguments), wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 2e-5)
    return sot.stats().native_runs - before


def test_training_with_dropout_at_any_length(compiled):
    layer = nn.LSTM(3, 5, 3, dropout=0.5)
    subject = compiled(lambda x: layer(x)[0])
    for batch, length in [(9, 40), (26, 2), (26, 2)]:
        assert assert_trains_alike(subject, layer, 30 * sequences(batch, length, 3))
    assert subject.graphs == 2 and set(subject.replayed) <= {"transpose"}


def test_gradients_of_given_and_final_states(compiled):
    layer = nn.GRU(3, 6, direction="bidirect")
    assert assert_trains_alike(compiled(layer), layer, sequences(30, 50, 3), sequences(2, 30, 6))


def test_a_reset_gate_that_shuts_leaves_the_gradient_to_paddle(compiled):
    layer, x = nn.GRU(3, 6), sequences(30, 50, 3)
    subject = compiled(layer)
    assert assert_trains_alike(subject, layer, x) > assert_trains_alike(
        subject, layer, 1000 * x[:, :, :1].sign() + 0 * x
    )


def test_a_replayed_layer_uses_the_mask_that_was_drawn(compiled):
    layer = nn.GRU(3, 4, 2, "bidirect", dropout=0.3)
    subject = compiled(lambda x, lengths: layer(x, None, lengths))
    assert_trains_alike(subject, layer, sequences(2, 3, 3), paddle.to_tensor([3, 1]))
    assert "rnn" in subject.replayed


@pytest.mark.parametrize(
    ("kind", "has_state", "is_compiled"), [(nn.LSTM, False, True), (nn.SimpleRNN, True, False), (nn.GRU, False, False)]
)
def test_lengths_are_compiled_where_paddles_gradient_is_the_derivative(compiled, kind, has_state, is_compiled):
    layer, lengths = kind(3, 8, direction="bidirect"), paddle.arange(40) % 31
    subject = compiled(lambda x, lengths, *state: layer(x, *state or [None], lengths)[0])
    assert_trains_alike(subject, layer, sequences(40, 30, 3), lengths, *[sequences(2, 40, 8)] * has_state)
    assert ("rnn" not in subject.replayed) == is_compiled


@paddle.no_grad()
def test_a_nan_in_the_padding_reaches_the_final_state(compiled):
    layer = nn.GRU(3, 4, 2, "bidirect")
    layer.eval()

    def arguments():
        x = sequences(3, 5, 3)
        x[1, 4] = math.nan
        return [x, None, paddle.to_tensor([0, 2, 5], "int32")]

    assert compiled(layer).check(arguments, atol=1e-5)
