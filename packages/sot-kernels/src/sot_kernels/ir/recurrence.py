"""A loop over time with one matrix product in each turn, as in an LSTM. Its length may be symbolic.

Every matrix in it consists of parts of one width, side by side: an LSTM's state has two, and its product has four.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from sot_kernels.ir.primitives import PRIMITIVES, Array, require
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import Size, estimate
from sot_kernels.ir.values import Value, concat, make, narrow, param

# From the parts of the state, of the product and of the inputs, to the parts of the next state.
CellFunction: TypeAlias = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], Sequence[Value]]
_T = TypeVar("_T")


class Assignment(NamedTuple):
    op: str
    args: tuple[int, ...]  # positions among the cell's parameters and then its assignments
    attrs: tuple[Any, ...]
    dtype: str


@dataclass(frozen=True, repr=False)
class Cell:
    """The elementwise work of one turn, on scalars."""

    width: int  # of a part
    parts: tuple[int, int, int]  # of the state, of the product and of the inputs: these are its parameters
    body: tuple[Assignment, ...]
    results: tuple[int, ...]

    @staticmethod
    def of(function: CellFunction, dtype: str, width: int, parts: tuple[int, int, int]) -> Cell:
        groups = [[param(dtype, ()) for _ in range(count)] for count in parts]
        program = Program([x for group in groups for x in group], function(*groups))
        is_plain = all(PRIMITIVES[x.op].elementwise or x.op == "const" for x in program.body)
        require(is_plain, "a cell must be elementwise, and read only its parameters")
        require([x.type for x in program.outputs] == [x.type for x in groups[0]], "a cell must give the next state")
        places = {x: place for place, x in enumerate((*program.params, *program.body))}
        body = (Assignment(x.op, tuple(map(places.__getitem__, x.operands)), x.attrs, x.dtype) for x in program.body)
        return Cell(width, parts, tuple(body), tuple(map(places.__getitem__, program.outputs)))

    def run(self, parameters: Sequence[_T], assign: Callable[[Assignment, list[_T]], _T]) -> list[_T]:
        known = list(parameters)
        for assignment in self.body:
            known.append(assign(assignment, [known[arg] for arg in assignment.args]))
        return [known[result] for result in self.results]

    def __call__(self, *parameters: Value) -> list[Value]:
        return self.run(parameters, lambda assignment, args: make(assignment.op, args, *assignment.attrs))

    def evaluate(self, state: Array, product: Array, *inputs: Array) -> Array:
        columns = np.concatenate([state, product, *inputs], 1)
        results = self.run(
            np.split(columns, sum(self.parts), 1),
            lambda x, args: np.asarray(PRIMITIVES[x.op].evaluate(args, *x.attrs)).astype(x.dtype),
        )
        return np.concatenate([np.broadcast_to(x, (len(state), self.width)) for x in results], 1)

    def __repr__(self) -> str:
        return f"cell({' '.join(assignment.op for assignment in self.body)})"


def recurrence(
    cell: CellFunction, initial: Sequence[Value], weights: Value, *sequences: Value, reverse: bool = False
) -> list[Value]:
    """For each part of the state, `[turns + 1, rows, width]`: its initial value, and its value after each turn.

    Each sequence is `[turns, rows, parts * width]`. A turn multiplies the first parts of the state by `weights`, and
    calls `cell(state, product, inputs)` with lists of parts. In `reverse`, time runs back from the last place.
    A derivative reads what the state holds, so a part that no turn reads can save it from computing the product again.
    """
    states = joined_recurrence(cell, initial, weights, *sequences, reverse=reverse)
    return parts_of(states, states.attrs[0].width)


def joined_recurrence(
    function: CellFunction, initial: Sequence[Value], weights: Value, *sequences: Value, reverse: bool
) -> Value:
    width, columns = initial[0].shape[-1], weights.shape[-1]
    require(all(x.shape == initial[0].shape for x in initial), "the parts of a state must have one shape")
    inputs = sum(count_parts(x.shape[-1], width) for x in sequences)
    assert isinstance(width, int)
    cell = Cell.of(function, weights.dtype, width, (len(initial), count_parts(columns, width), inputs))
    return make("recurrence", [concat(initial, 1), weights, *sequences], cell, reverse, None)


def count_parts(columns: Size, width: Size) -> int:
    complaint = f"{columns} columns are no whole number of parts of {width}"
    require(isinstance(columns, int) and isinstance(width, int) and columns % width == 0, complaint)
    return estimate(columns) // estimate(width)


def parts_of(x: Value, width: int) -> list[Value]:
    return [narrow(x, len(x.shape) - 1, part * width, width) for part in range(count_parts(x.shape[-1], width))]
