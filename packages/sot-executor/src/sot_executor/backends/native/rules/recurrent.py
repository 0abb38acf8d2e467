"""`nn.LSTM`, `nn.GRU` and `nn.SimpleRNN` in evaluation mode: each direction of each layer is one recurrence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

from sot_executor.backends.native.rules.context import Context, constant
from sot_executor.backends.native.rules.registry import lowers
from sot_kernels import Value, ops


def _parts(x: Value, count: int) -> list[Value]:
    width = constant(x.shape[1]) // count
    return [ops.narrow(x, 1, part * width, width) for part in range(count)]


def _lstm(state: Value, product: Value, x: Value) -> Value:
    """The state is the hidden state beside the cell's."""
    entry, forget, candidate, output = _parts(product + x, 4)
    cell = ops.sigmoid(forget) * _parts(state, 2)[1] + ops.sigmoid(entry) * ops.apply("tanh", candidate)
    return ops.concat([ops.sigmoid(output) * ops.apply("tanh", cell), cell], 1)


def _gru(state: Value, product: Value, x: Value, bias: Value) -> Value:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = _parts(x, 3), _parts(product + bias, 3)
    keep = ops.sigmoid(x_keep + h_keep)
    return keep * state + (1 - keep) * ops.apply("tanh", x_new + ops.sigmoid(x_reset + h_reset) * h_new)


def _simple(state: Value, product: Value, x: Value) -> Value:
    return ops.apply("tanh", product + x)


_CELLS: dict[str, Callable[..., Value]] = {"LSTM": _lstm, "GRU": _gru, "RNN_TANH": _simple}


def _reversed(x: Value) -> Value:
    return ops.window(x, [ops.Span(x.shape[0] - 1, x.shape[0], -1), *(ops.Span(0, size) for size in x.shape[1:])])


@lowers("rnn")
def rnn(
    _: Context,
    x: Value,
    states: Sequence[Value],
    weights: Sequence[Value],
    lengths: None,
    both_ways: bool,
    hidden: int,
    mode: Literal["LSTM", "GRU", "RNN_TANH"],
    is_test: Literal[True],
    **_others: object,
) -> list[Value | None]:
    """`weights` has the two matrices of each direction of each layer, and after all those the biases."""
    directions, count, steps, finals = 1 + both_ways, len(weights) // 4, x.shape[0], []
    for first in range(0, count, directions):
        outputs = []
        for index in range(first, first + directions):
            in_order = _reversed if index > first else lambda sequence: sequence
            w_x, w_h = (ops.transpose(matrix, (1, 0)) for matrix in weights[2 * index :][:2])
            b_x, b_h = weights[2 * (count + index) :][:2]
            projected = in_order(x @ w_x + (b_x if mode == "GRU" else b_x + b_h))
            biases = [ops.broadcast(b_h, projected.shape)] if mode == "GRU" else []  # its reset gate scales this one
            initial = ops.concat([ops.reshape(ops.narrow(s, 0, index, 1), s.shape[1:]) for s in states], 1)
            history = ops.recurrence(_CELLS[mode], initial, w_h, projected, *biases)
            outputs.append(in_order(ops.narrow(ops.narrow(history, 0, 1, steps), 2, 0, hidden)))
            finals.append(ops.narrow(history, 0, steps, 1))
        x = ops.concat(outputs, 2)
    last = [ops.narrow(ops.concat(finals, 0), 2, part * hidden, hidden) for part in range(len(states))]
    return [x, None, *last]  # the second result is the state of its dropout
