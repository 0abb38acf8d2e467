"""Recurrent layers in evaluation mode, as compiled recurrences."""

import math

import numpy as np
import paddle
import pytest
from paddle import nn

LAYERS = [
    lambda: nn.LSTM(3, 5, 2, "bidirect", dropout=0.5),
    lambda: nn.GRU(3, 17, 2, "bidirect", time_major=True),
    lambda: nn.SimpleRNN(3, 4),
]


def sequences(*shape):
    return paddle.to_tensor(np.random.default_rng(0).normal(size=shape), "float32")


@pytest.mark.parametrize("make", LAYERS, ids=["LSTM", "GRU", "SimpleRNN"])
@paddle.no_grad()
def test_any_length_and_batch_with_extreme_inputs(compiled, make):
    layer = make()
    layer(sequences(2, 2, 3))  # training gives the state of its dropout memory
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
