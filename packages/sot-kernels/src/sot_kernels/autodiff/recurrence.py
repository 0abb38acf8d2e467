"""Backpropagation through time, which is a recurrence again: backwards, and with the weights transposed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sot_kernels.autodiff.sums import swapped
from sot_kernels.ir.primitives import Span
from sot_kernels.ir.recurrence import recurrence, turn_types
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import Value, concat, const, make, narrow, param, reshape, whole, window

_Gradients: TypeAlias = Callable[[Value, Value, Sequence[Value]], Sequence[Value | None]]


@dataclass(frozen=True)
class _Adjoint:
    """Its state holds, side by side, the gradients of a turn's product, of its state, and of its inputs."""

    cell: Callable[..., Value]
    gradients: _Gradients

    def __call__(self, later: Value, pulled: Value, g: Value, product: Value, state: Value, *inputs: Value) -> Value:
        direct = narrow(later, 1, product.shape[1], state.shape[1])
        terms = self.terms(_plus_front(g + direct, pulled), product, state, *inputs)
        return concat(list(dict.fromkeys(terms)), 1)

    def terms(self, g: Value, product: Value, state: Value, *inputs: Value) -> list[Value]:
        """An input that is only added to the product has the same gradient, which is then kept once."""
        variables = [product, state, *inputs]
        found = self.gradients(self.cell(state, product, *inputs), g, variables)
        terms = [const(0, g.dtype, x.shape) if term is None else term for x, term in zip(variables, found, strict=True)]
        return [terms[0], make("copy", terms[1:2]), *terms[2:]]  # the state's is never shared, so its place is known


def of_recurrence(gradients: _Gradients, g: Value, states: Value, *operands: Value) -> list[Value | None]:
    (initial, weights, *sequences), adjoint = operands, _Adjoint(states.attrs[0].function, gradients)
    turns, (rows, width), (hidden, gates) = states.shape[0] - 1, initial.shape, weights.shape
    before = narrow(states, 0, 0, turns)
    factors = reshape(narrow(before, 2, 0, hidden), (turns * rows, hidden))
    products = reshape(factors @ weights, (turns, rows, gates))  # again, but all turns in one product

    state, _, *inputs = (param(*each) for each in turn_types(states))
    terms = adjoint.terms(param(*state.type), param(g.dtype, (rows, gates)), state, *inputs)
    starts: dict[Value, Size] = {}
    total: Size = 0
    for term in dict.fromkeys(terms):
        starts[term], total = total, total + term.shape[1]
    backwards = map(_reversed, (narrow(g, 0, 1, turns), products, before, *sequences))
    found = recurrence(adjoint, const(0, g.dtype, (rows, total)), swapped(weights), *backwards)
    of_products, of_states, *of_inputs = (
        narrow(_reversed(narrow(found, 0, 1, turns)), 2, starts[x], x.shape[1]) for x in terms
    )

    first, of_first = (reshape(narrow(x, 0, 0, 1), x.shape[1:]) for x in (g, of_products))
    direct = first + reshape(narrow(of_states, 0, 0, 1), (rows, width))
    of_weights = swapped(factors) @ reshape(of_products, (turns * rows, gates))
    return [_plus_front(direct, of_first @ swapped(weights)), of_weights, *of_inputs]


def _plus_front(x: Value, front: Value) -> Value:
    """Add to the first columns."""
    width, rest = front.shape[1], x.shape[1] - front.shape[1]
    return x + front if rest == 0 else concat([narrow(x, 1, 0, width) + front, narrow(x, 1, width, rest)], 1)


def _reversed(x: Value) -> Value:
    return window(x, [Span(x.shape[0] - 1, x.shape[0], -1), *whole(x.shape[1:])])
