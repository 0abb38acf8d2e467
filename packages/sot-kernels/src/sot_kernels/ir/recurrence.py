"""A loop over time with one matrix product in each turn, as in an LSTM. Its length may be symbolic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sot_kernels.ir.primitives import Array, Type, require
from sot_kernels.ir.program import Program, evaluate
from sot_kernels.ir.values import Value, make, narrow, param


@dataclass(frozen=True)
class Cell:
    """One turn of a recurrence."""

    function: Callable[..., Value]

    def program(self, types: Sequence[Type]) -> Program:
        """From a state, the weights and an element of each sequence, to the next state."""
        state, weights, *inputs = params = [param(*each) for each in types]
        following = self.function(state, narrow(state, 1, 0, weights.shape[0]) @ weights, *inputs)
        require(following.dtype == state.dtype and len(following.shape) == 2, "a cell must give the next state")
        return Program(params, [following])

    def evaluate(self, *arrays: Array) -> Array:
        return evaluate(self.program([Type(str(x.dtype), x.shape) for x in arrays]), *arrays)[0]


def recurrence(cell: Callable[..., Value], initial: Value, weights: Value, *sequences: Value) -> Value:
    """`[turns + 1, rows, width]`: the initial state, and then the state after each turn.

    Each sequence is `[turns, rows, any]`. A turn computes `cell(state, state[:, :len(weights)] @ weights, *inputs)`.
    Recurrences are shared only if their cells compare equal, so prefer a plain function to a closure.
    """
    result = make("recurrence", [initial, weights, *sequences], Cell(cell))
    (following,) = Cell(cell).program(turn_types(result)).outputs
    require(following.shape == initial.shape, "a cell must keep the shape of the state")
    return result


def turn_types(states: Value) -> list[Type]:
    """Of the parameters of a recurrence's cell."""
    initial, weights, *sequences = states.operands
    return [initial.type, weights.type, *(Type(x.dtype, (initial.shape[0], x.shape[2])) for x in sequences)]
