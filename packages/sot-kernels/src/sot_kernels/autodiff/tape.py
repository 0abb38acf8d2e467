"""Differentiating through whole operations, each with a derivative of its own choosing.

The derivative of the primitives that spell an operation is often not the one that is wanted: it overflows in a
sigmoid, does needless work in a softmax, and takes the wrong side of a kink.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from sot_kernels.autodiff.reverse import ancestors, gradients, substitute
from sot_kernels.autodiff.sums import add_up
from sot_kernels.ir.values import Value, make, param

# From the result's gradient, the result and the operands, to a gradient or None for each operand.
Derivative: TypeAlias = Callable[[Value, Value, Sequence[Value]], Sequence[Value | None]]


@dataclass(frozen=True, eq=False, repr=False)  # printed as a tree, a history is exponentially large
class Step:
    """A tensor, and how its gradient reaches its operands. Without operands it is a variable or a constant."""

    value: Value
    varies: bool
    operands: Sequence[Step] = ()
    names: Sequence[Value] = ()  # parameters that stand for its gradient, itself and its operands
    edges: Sequence[tuple[Step, Value]] = ()  # an operand that varies, and its gradient in terms of `names`
    serial: int = field(default_factory=itertools.count().__next__)


def record(value: Value, operands: Sequence[Step], derivative: Derivative) -> Step:
    names = [param(*x.type) for x in (value, value, *(operand.value for operand in operands))]
    pulled = zip(operands, derivative(names[0], names[1], names[2:]), strict=True)
    edges = [(operand, gradient) for operand, gradient in pulled if operand.varies and gradient is not None]
    return Step(value, bool(edges), operands, names, edges)


def snapshot(x: Value) -> Value:
    """In a derivative: the operand `x` as it was in the forward pass, even if it has been overwritten since.

    What a formula computes from a snapshot, such as a norm's statistics, is shared with the forward pass.
    """
    return make("copy", [x])


def _is_snapshot(value: Value, names: Container[Value]) -> bool:
    return value.op == "copy" and value.operands[0] in names


def history(roots: Iterable[Step], ends: Container[Step] = ()) -> list[Step]:
    """The steps that gradients pass on their way from `roots` to `ends` and to variables, newest first."""
    seen = set(pending := list(roots))
    while pending:
        fresh = {operand for operand, _ in pending.pop().edges} - seen
        seen |= fresh
        pending += (step for step in fresh if step not in ends)
    return sorted(seen, key=lambda step: -step.serial)


def backpropagate(
    root: Step, seed: Value, ends: Container[Step], read: Callable[[Step, Step], Value]
) -> dict[Step, Value]:
    """The gradients of the ends and variables that `root` depends on. `read(step, x)` is x as that step sees it."""
    terms: defaultdict[Step, list[Value]] = defaultdict(list, {root: [seed]})
    for step in history([root], ends):
        if step.edges and (step is root or step not in ends):
            (g, *names), formulas = step.names, [gradient for _, gradient in step.edges]
            tensors = dict(zip(names, (step, *step.operands), strict=True))
            known = {g: add_up(terms.pop(step))} | {name: read(step, x) for name, x in tensors.items()}
            order = ancestors(formulas)
            known |= {x: tensors[x.operands[0]].value for x in order if _is_snapshot(x, tensors)}
            pulled = substitute(formulas, known, order)
            for (operand, _), term in zip(step.edges, pulled, strict=True):
                terms[operand].append(term)
    return {step: add_up(parts) for step, parts in terms.items()}


def differentiate(
    seeds: Sequence[tuple[Step, Step]], variables: Sequence[Step], ends: Container[Step] = ()
) -> list[Step | None]:
    """Gradients that are steps themselves, and so can be differentiated again."""
    order = history((root for root, _ in seeds), ends)
    needed = set(variables)
    for step in reversed(order):
        if any(operand in needed for operand, _ in step.edges):
            needed.add(step)
    terms: defaultdict[Step, list[Step]] = defaultdict(list)
    for root, seed in seeds:
        terms[root].append(seed)
    totals: dict[Step, Step] = {}
    for step in (step for step in order if terms[step]):
        totals[step] = _sum(terms[step])
        known = dict(zip(step.names, (totals[step], step, *step.operands), strict=False))
        for operand, gradient in step.edges if step not in ends else ():
            if operand in needed:
                terms[operand].append(_computed(gradient, known))
    return [totals.get(variable) for variable in variables]


def _sum(terms: Sequence[Step]) -> Step:
    if len(terms) == 1:
        return terms[0]
    return record(add_up([term.value for term in terms]), terms, lambda g, _, operands: [g] * len(operands))


def _computed(expression: Value, known: Mapping[Value, Step]) -> Step:
    """A step with the derivative of its primitives."""
    values = ancestors([expression])
    names = [value for value in values if value in known]
    (expression,) = substitute([expression], {x: x.operands[0] for x in values if _is_snapshot(x, known)}, values)

    def spelt(values: Iterable[Value]) -> Value:
        return substitute([expression], dict(zip(names, values, strict=True)))[0]

    operands = [known[name] for name in names]
    return record(spelt(x.value for x in operands), operands, lambda g, _, xs: gradients(spelt(xs), g, xs))
