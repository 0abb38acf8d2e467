"""Differentiating an expression, one primitive at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from sot_kernels.autodiff.recurrence import of_recurrence
from sot_kernels.autodiff.rules import RULES
from sot_kernels.autodiff.sums import add_up
from sot_kernels.ir.primitives import require
from sot_kernels.ir.program import Program, with_operands
from sot_kernels.ir.values import Value, reshape
from sot_kernels.transforms.simplify import share_equal_values


def gradients(result: Value, seed: Value, variables: Sequence[Value]) -> list[Value | None]:
    """The gradient of `sum(result * seed)` for each variable, with `seed` held fixed. None stands for zero."""
    varying = {variable for variable in variables if variable.is_float}
    order = []
    for value in ancestors([result]):
        if value.is_float and not varying.isdisjoint(value.operands):
            varying.add(value)
            order.append(value)
    terms: defaultdict[Value, list[Value]] = defaultdict(list, {result: [seed]})
    for value in reversed(order):
        if not terms[value]:
            continue
        require(value.op in _RULES, f"{value.op} has no derivative")
        pulled = _RULES[value.op](add_up(terms[value]), value, *value.operands)
        for operand, term in zip(value.operands, pulled, strict=True):
            if term is not None and operand in varying:
                terms[operand].append(term)
    return [add_up(terms[variable]) if terms[variable] else None for variable in variables]


# The derivative of a recurrence needs that of its cell.
_RULES: dict[str, Callable[..., Sequence[Value | None]]] = {**RULES, "recurrence": partial(of_recurrence, gradients)}


def ancestors(values: Sequence[Value]) -> list[Value]:
    """The values and all that they depend on, parameters included, oldest first."""
    return Program((), values).body


def substitute(
    values: Sequence[Value], replacements: Mapping[Value, Value], order: Sequence[Value] = ()
) -> list[Value]:
    """The same expressions of other parameters. A program computes them in the `order` of their ancestors here."""
    new = dict(replacements)
    for value in order or ancestors(values):
        if value in new or not any(operand in new for operand in value.operands):
            continue
        operands = tuple(new.get(operand, operand) for operand in value.operands)
        if value.op == "reshape":  # it may cancel against its new operand
            new[value] = reshape(operands[0], value.shape)
        else:
            new[value] = with_operands(value, operands)
    return [new.get(value, value) for value in values]


def replace_equal(values: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """`substitute`, also where an expression spells one of the keys anew."""
    outputs = [*replacements, *values]
    shared = share_equal_values(Program([x for x in ancestors(outputs) if x.op == "param"], outputs)).outputs
    return substitute(shared[len(replacements) :], dict(zip(shared, replacements.values(), strict=False)))
