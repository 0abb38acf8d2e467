"""Backpropagation through time, which is a recurrence again: the other way, and with the weights transposed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from sot_kernels.autodiff.sums import add_up, is_zero, swapped
from sot_kernels.ir.primitives import Span, require
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.recurrence import Cell, count_parts, joined_recurrence, parts_of
from sot_kernels.ir.values import Value, concat, const, narrow, param, reshape, whole

_Gradients: TypeAlias = Callable[[Value, Value, Sequence[Value]], Sequence[Value | None]]


class _Adjoint(NamedTuple):
    """A cell's derivative, in terms of scalar parameters."""

    seeds: list[Value]  # the gradient of each part of the next state
    known: list[Value]  # the cell's parameters, and then the next state
    terms: list[Value | None]  # the gradient of each parameter of the cell

    @staticmethod
    def of(cell: Cell, dtype: str, seeded: Sequence[bool], gradients: _Gradients) -> _Adjoint:
        variables = [param(dtype, ()) for _ in range(sum(cell.parts))]
        results = cell(*variables)
        seeds, following = ([param(dtype, ()) for _ in results] for _ in range(2))
        read = {x for value in Program(variables, results).body for x in value.operands} | {*results}
        parts = zip(results, seeds, seeded, variables, strict=False)
        total = add_up([result * seed for result, seed, is_seeded, old in parts if is_seeded or old in read])
        terms = gradients(total, const(1, dtype), variables)
        return _Adjoint(seeds, [*variables, *following], _rewritten(terms, dict(zip(results, following, strict=True))))


def of_recurrence(gradients: _Gradients, g: Value, states: Value, *operands: Value) -> list[Value | None]:
    (initial, weights, *sequences), (cell, reverse, packing) = operands, states.attrs
    require(packing is None, "a recurrence whose weights are packed has no derivative")
    turns, rows, width = states.shape[0] - 1, initial.shape[0], cell.width
    (count, gates, _), factors = cell.parts, count_parts(weights.shape[0], width)
    zeros = const(0, g.dtype, (rows, width))

    def before(x: Value) -> Value:
        return narrow(x, 0, int(reverse), turns)

    def after(x: Value) -> Value:
        return narrow(x, 0, int(not reverse), turns)

    def at_start(x: Value) -> Value:
        return reshape(narrow(x, 0, turns * reverse, 1), x.shape[1:])

    given = [_columns(g, Span(part * width, width)) for part in range(count)]
    adjoint = _Adjoint.of(cell, g.dtype, [x is not None or n < factors for n, x in enumerate(given)], gradients)
    of_state, of_inputs = adjoint.terms[:count], adjoint.terms[count + gates :]
    # The adjoint's state starts with the gradient of the product, which is the left operand of its own product.
    carried = [const(0, g.dtype) if x is None else x for x in adjoint.terms[count : count + gates]]
    carried += dict.fromkeys(x for x in (*of_state, *of_inputs) if x is not None and x not in carried)

    left = reshape(narrow(before(states), 2, 0, weights.shape[0]), (turns * rows, weights.shape[0]))
    products = reshape(left @ weights, (turns, rows, weights.shape[1]))
    sources = [part for x in (before(states), products, *sequences, after(states)) for part in parts_of(x, width)]
    needed = set(Program((), carried).body)
    inputs = {name: source for name, source in zip(adjoint.known, sources, strict=True) if name in needed}
    inputs |= {seed: after(x) for seed, x in zip(adjoint.seeds, given, strict=True) if x is not None}

    def seeds(direct: Sequence[Value | None], later: Sequence[Value], pulled: Sequence[Value]) -> list[Value | None]:
        """A state's gradient comes from outside, through the next turn's cell, and through that turn's product."""
        through_cell = [None if x is None else later[carried.index(x)] for x in of_state]
        terms = zip(direct, through_cell, [*pulled, *[None] * count], strict=False)
        return [add_up(some) if (some := [x for x in three if x is not None]) else None for three in terms]

    def backwards(later: Sequence[Value], pulled: Sequence[Value], scalars: Sequence[Value]) -> list[Value]:
        named = dict(zip(inputs, scalars, strict=True))
        totals = seeds([*map(named.get, adjoint.seeds)], later, pulled)
        named |= {seed: const(0, g.dtype) if x is None else x for seed, x in zip(adjoint.seeds, totals, strict=True)}
        return [x for x in _rewritten(carried, named) if x is not None]

    found = joined_recurrence(
        backwards, [zeros] * len(carried), swapped(weights), *inputs.values(), reverse=not reverse
    )

    def gathered(terms: Sequence[Value | None]) -> Value:
        places = [None if x is None else carried.index(x) for x in terms]
        if (first := places[0]) is not None and places == list(range(first, first + len(places))):
            return narrow(before(found), 2, first * width, len(places) * width)
        parts = parts_of(before(found), width)
        return concat([const(0, g.dtype, parts[0].shape) if at is None else parts[at] for at in places], 2)

    last = at_start(found)
    pulled = parts_of(narrow(last, 1, 0, weights.shape[1]) @ swapped(weights), width)
    of_initial = seeds([None if x is None else at_start(x) for x in given], parts_of(last, width), pulled)
    of_products = reshape(narrow(before(found), 2, 0, weights.shape[1]), (turns * rows, weights.shape[1]))
    remaining = iter(of_inputs)
    return [
        concat([zeros if x is None else x for x in of_initial], 1),
        swapped(swapped(of_products) @ left),  # layers keep their weights transposed
        *(gathered([next(remaining) for _ in range(count_parts(x.shape[2], width))]) for x in sequences),
    ]


def _columns(g: Value, span: Span) -> Value | None:
    """The gradient of one part of the states, or None if it is zero. Most parts are not read, and get none."""
    spans = (*whole(g.shape[:2]), span)
    while g.op == "update" and g.attrs[0][:2] == spans[:2] and _are_apart(g.attrs[0][2], span):
        g = g.operands[0]
    if g.op == "update" and g.attrs[0] == spans:
        return g.operands[1]
    return None if is_zero(g) else narrow(g, 2, span.start, span.length)


def _are_apart(a: Span, b: Span) -> bool:
    gaps = (a.start - b.start - b.length, b.start - a.start - a.length)
    return a.step == 1 and any(isinstance(gap, int) and gap >= 0 for gap in gaps)


def _rewritten(values: Sequence[Value | None], replacements: Mapping[Value, Value]) -> list[Value | None]:
    def rewrite(value: Value, operands: Sequence[Value]) -> Value:
        return replacements[value] if value in replacements else with_operands(value, operands) if operands else value

    new = iter(rebuild(Program((), [x for x in values if x is not None]), rewrite).outputs)
    return [None if x is None else next(new) for x in values]
