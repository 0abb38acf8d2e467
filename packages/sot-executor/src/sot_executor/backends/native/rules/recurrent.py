"""`nn.LSTM`, `nn.GRU` and `nn.SimpleRNN`: each direction of each layer is one recurrence."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Literal, TypeAlias, cast

from sot_executor.backends.native.dropout import RNN_BY_MASK
from sot_executor.backends.native.rules.context import Context, Float, Number, need
from sot_executor.backends.native.rules.registry import Arguments, as_spelt, lowers
from sot_kernels import Value, ops
from sot_kernels.autodiff.sums import is_zero

_LOWEST_GATE = {"float32": -87, "float64": -708}  # whose sigmoid is a normal number

_Parts: TypeAlias = Sequence[Value]
# From the state, the product and the inputs, to the next state and what its derivative needs besides.
_Cell: TypeAlias = Callable[[_Parts, _Parts, _Parts], tuple[_Parts, _Parts]]


def _sigmoid(x: Value) -> Value:
    """The derivative of its primitives would be NaN where the exponential overflows."""
    lowest = _LOWEST_GATE[x.dtype]
    return ops.sigmoid(ops.where(x < lowest, lowest, x))


def _lstm(state: _Parts, product: _Parts, x: _Parts) -> tuple[_Parts, _Parts]:
    entry, forget, candidate, output = gates = [a + b for a, b in zip(product, x, strict=True)]
    cell = _sigmoid(forget) * state[1] + _sigmoid(entry) * ops.apply("tanh", candidate)
    return [_sigmoid(output) * ops.apply("tanh", cell), cell], gates


def _gru(state: _Parts, product: _Parts, x: _Parts) -> tuple[_Parts, _Parts]:
    """The last input is the bias that the reset gate scales."""
    reset, keep, old = product[0] + x[0], product[1] + x[1], product[2] + x[3]
    candidate, kept = x[2] + _sigmoid(reset) * old, _sigmoid(keep)
    return [kept * state[0] + (1 - kept) * ops.apply("tanh", candidate)], [reset, keep, old, candidate]


def _tanh(_: _Parts, product: _Parts, x: _Parts) -> tuple[_Parts, _Parts]:
    return [ops.apply("tanh", total := product[0] + x[0])], [total]


def _relu(_: _Parts, product: _Parts, x: _Parts) -> tuple[_Parts, _Parts]:
    return [ops.where((total := product[0] + x[0]) > 0, total, 0)], [total]


_CELLS: dict[str, tuple[_Cell, int]] = {
    "LSTM": (_lstm, 4),
    "GRU": (_gru, 4),
    "RNN_TANH": (_tanh, 1),
    "RNN_RELU": (_relu, 1),
}


@lowers("rnn", RNN_BY_MASK)
def rnn(
    context: Context,
    x: Value,
    states: Sequence[Value],
    weights: Sequence[Value],
    lengths: Value | None,
    dropout_state: object,
    p: Number,
    both_ways: bool,
    mode: Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"],
    is_test: bool,
    mask: Value | None = None,
    **_others: object,
) -> list[Value | None]:
    """`weights` has the two matrices of each direction of each layer, and after all those the biases."""
    directions, count = 1 + both_ways, len(weights) // 4
    need(is_test or not isinstance(dropout_state, Value), "it writes the state of its dropout")
    if not is_test and count > directions and mask is None:
        need(p == 0 or isinstance(p, Float), "its dropout cannot be drawn beforehand")
        context.require(ops.equal(context.scalar(p, "float32"), 0), p)
    need(len(states) == 1 + (mode == "LSTM"), "it is given more states than it reads")
    valid = None if lengths is None else _valid_steps(context, lengths, x)
    finals: list[_Parts] = []
    for first in range(0, count, directions):
        if first and mask is not None:
            x = x * ops.cast(mask, x.dtype) / ops.cast(1 - context.scalar(p, "float32"), x.dtype)
        outputs = []
        for index in range(first, first + directions):
            initial = [ops.reshape(ops.narrow(state, 0, index, 1), state.shape[1:]) for state in states]
            parameters = (*weights[2 * index :][:2], *weights[2 * (count + index) :][:2])
            is_reverse, steps = index > first, x.shape[0]
            histories = _direction(mode, x, initial, parameters, valid, is_reverse, saves=not is_test)
            if mode == "GRU" and not is_test:  # Paddle's backward pass divides by the reset gate, which may be 0
                context.checks.append(ops.everywhere(~(histories[1] < _LOWEST_GATE[x.dtype])))
            histories = histories[: len(states)]
            outputs.append(ops.narrow(histories[0], 0, int(not is_reverse), steps))
            finals.append([ops.narrow(history, 0, 0 if is_reverse else steps, 1) for history in histories])
        x = ops.concat(outputs, 2) if valid is None else ops.concat(outputs, 2) * valid
    return [x, None, *(ops.concat(parts, 0) for parts in zip(*finals, strict=True))]  # the second is for its dropout


def _valid_steps(context: Context, lengths: Value, x: Value) -> Value:
    """1 before the end of each sequence, and 0 from there on."""
    need(lengths.dtype in ("int32", "int64") and len(lengths.shape) == 1, "its lengths are no vector of integers")
    lengths = ops.cast(lengths, "int64")
    context.checks.append(ops.in_range(lengths, 0, x.shape[0] + 1))
    return ops.cast(ops.positions(x, 0) < ops.reshape(lengths, (x.shape[1], 1)), x.dtype)


def _direction(
    mode: str, x: Value, initial: _Parts, parameters: _Parts, valid: Value | None, is_reverse: bool, saves: bool
) -> _Parts:
    """The history of each part of the state, and then of what the cell saves."""
    (w_x, w_h, b_x, b_h), (steps, batch, features), hidden = parameters, x.shape, initial[0].shape[1]
    (function, saved), shape = _CELLS[mode], (steps, batch, hidden)
    others = [] if valid is None else [ops.broadcast(valid, shape)]
    if mode == "GRU":
        others.insert(0, ops.broadcast(ops.narrow(b_h, 0, 2 * hidden, hidden), shape))
        b_h = ops.pad(ops.narrow(b_h, 0, 0, 2 * hidden), [(0, hidden)])
    projected = ops.reshape(x, (steps * batch, features)) @ ops.transpose(w_x, (1, 0)) + (b_x + b_h)

    def cell(state: _Parts, product: _Parts, inputs: _Parts) -> _Parts:
        following, extras = function(state, product, inputs if valid is None else inputs[:-1])
        if valid is not None:  # Paddle multiplies, so a NaN in the padding reaches the state
            following = [new * inputs[-1] + old * (1 - inputs[-1]) for new, old in zip(following, state, strict=False)]
        return [*following, *extras] if saves else following

    starts = [*initial, *[ops.const(0, x.dtype, (batch, hidden))] * (saved * saves)]
    sequences = ops.reshape(projected, (steps, batch, w_x.shape[0])), *others
    return ops.recurrence(cell, starts, ops.transpose(w_h, (1, 0)), *sequences, reverse=is_reverse)


def _departs(arguments: Arguments, wanted: Container[str]) -> bool:
    """In evaluation mode Paddle's backward pass fails.

    With lengths it is wrong for a GRU, and a reverse direction takes its initial state for zeros.
    """
    has_state = not is_zero(cast(Sequence[Value], arguments["states"])[0])
    is_wrong = arguments["mode"] == "GRU" or (arguments["both_ways"] and has_state)
    return bool(arguments["is_test"] or (arguments["lengths"] is not None and is_wrong))


as_spelt(f"rnn {RNN_BY_MASK}", keeps="x states weights lengths out", faulty=_departs, saves="recurrence")
