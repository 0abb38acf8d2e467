"""Leaving out of both passes what a slice keeps from the result.

The gradient of a slice is zero outside it, and stays so on its way back through whatever treats rows one by one. Then
neither pass needs those rows. But zero times infinity is NaN, so the backward pass checks that they would be finite,
and where that is in doubt its caller runs the whole pass instead.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from sot_kernels.autodiff.magnitudes import are_finite
from sot_kernels.autodiff.reverse import ancestors
from sot_kernels.autodiff.sums import is_zero
from sot_kernels.ir.cuts import Cut
from sot_kernels.ir.program import Program, rebuild, verify, with_operands
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import Value, make
from sot_kernels.transforms.narrowing import find_cuts, narrow_values
from sot_kernels.transforms.simplify import share_equal_values

_WORTH_A_CHECK = 1 << 20  # multiplications in products
_WORTH_A_COPY = 8  # multiplications for each weight

# For each operand, the cut outside which it is zero.
_Supports: TypeAlias = Sequence[Cut | None]


class Narrowed(NamedTuple):
    forward: Program  # with further outputs: bounds that are worth saving
    # The results of each pass, and then a bool scalar that says whether they hold. Empty for a pass that gains nothing.
    backwards: list[list[Value]]


def narrow_passes(
    forward: Program,
    backwards: Sequence[Sequence[Value]],
    seeds: Collection[Value],
    stand_ins: Mapping[Value, Value],
    hint: Callable[[Size], int],
) -> Narrowed | None:
    """`stand_ins` are the parameters by which backward passes read the inputs and outputs of `forward`."""
    later = [value for values in backwards for value in values]
    zeros = _Zeros(later, seeds)
    work = sum(hint(x.size * x.operands[0].shape[-1]) for x in zeros.products)
    # The whole passes need the weights as they were, so those are saved in place of the rows.
    weights = sum(hint(x.size) for x in set(ancestors(zeros.factors)).intersection(stand_ins))
    if work < max(_WORTH_A_CHECK, _WORTH_A_COPY * weights):
        return None
    others = [x for x in ancestors(later) if x.op == "param" and x not in forward.params]
    groups = forward.outputs, later, zeros.factors
    joint = replace(forward, params=[*forward.params, *others], outputs=[x for group in groups for x in group])
    joint = share_equal_values(zeros.left_out_of(joint))
    outputs, later, factors = _regrouped(joint.outputs, groups)
    joint = replace(joint, outputs=[*outputs, *later])

    is_finite = are_finite(factors, set(replace(joint, outputs=outputs).body).difference(find_cuts(joint)))
    if not set(ancestors([is_finite])).isdisjoint(set(others).difference(stand_ins)):
        return None
    joint = narrow_values(replace(joint, outputs=[*joint.outputs, is_finite]))
    outputs, *results, (is_finite,) = _regrouped(joint.outputs, [outputs, *backwards, [is_finite]])
    outputs += _known_early(is_finite, stand_ins)
    return Narrowed(
        replace(joint, params=forward.params, outputs=outputs, nonnegative=verify(forward)),
        [[*new, is_finite] if zeros.affect(old) else [] for old, new in zip(backwards, results, strict=True)],
    )


def _known_early(condition: Value, stand_ins: Collection[Value]) -> list[Value]:
    """The scalars on the way to `condition` that the forward pass can compute, while their tensors are at hand."""
    late, values = set(stand_ins), ancestors([condition])
    for value in values:
        if not late.isdisjoint(value.operands):
            late.add(value)
    read = [condition, *(operand for value in values if value in late for operand in value.operands)]
    return [value for value in dict.fromkeys(read) if value not in late and not value.shape]


def _regrouped(values: Sequence[Value], groups: Sequence[Sequence[Value]]) -> list[list[Value]]:
    remaining = iter(values)
    return [[next(remaining) for _ in group] for group in groups]


class _Zeros:
    """The gradients that are zero outside a cut, provided that `factors` are finite."""

    def __init__(self, results: Sequence[Value], seeds: Collection[Value]) -> None:
        self.factors: list[Value] = []
        self.products: list[Value] = []  # that have less to do
        self._supports: dict[Value, Cut] = {}
        self._sums: dict[Value, _Supports] = {}  # that go along a cut, with the part of each operand that counts
        gradients = set(seeds)  # only in those may the sign of a zero change
        for value in ancestors(results):
            if not gradients.isdisjoint(value.operands):
                gradients.add(value)
                self._visit(value)

    def _visit(self, value: Value) -> None:
        supports = [self._supports.get(x) for x in value.operands]
        cut = next(filter(None, supports), None)
        others = [x for x, support in zip(value.operands, supports, strict=True) if support != cut]
        if value.op == "update" and is_zero(value.operands[0]):
            cut = Cut.around(value.attrs[0], value.shape)
        elif cut is None or value.op not in _FACTORS or (factors := _FACTORS[value.op](value, others)) is None:
            return
        elif parts := _summed_parts(value, supports):
            self._sums[value], cut = parts, None
            self.factors += factors
        elif cut := _moved(value, cut):
            self.factors += factors
        self.products += [value] if value.op == "matmul" else []
        if cut and cut.fits(value.shape):
            self._supports[value] = cut

    def affect(self, results: Sequence[Value]) -> bool:
        return any(value in self._supports for value in ancestors(results))

    def left_out_of(self, program: Program) -> Program:
        """Whatever reads such a gradient takes only its cut, so that `narrow_values` can do the rest."""
        new = rebuild(program, self._rewrite)
        return replace(new, outputs=list(map(self._padded, program.outputs, new.outputs)))

    def _rewrite(self, value: Value, operands: Sequence[Value]) -> Value:
        if value in self._sums:
            parts = [cut.of(x) if cut else x for cut, x in zip(self._sums[value], operands, strict=True)]
            return make(value.op, parts, *value.attrs)
        if value not in self._supports:
            operands = list(map(self._padded, value.operands, operands))
        return with_operands(value, operands)

    def _padded(self, old: Value, new: Value) -> Value:
        cut = self._supports.get(old)
        return cut.among_zeros(cut.of(new), new.shape) if cut and old.op != "update" else new


def _summed_parts(value: Value, supports: _Supports) -> _Supports:
    """If it sums along the axis that is cut, that cut of each operand."""
    cut, last = next(filter(None, supports)), len(value.shape) - 1
    if value.op == "reduce":
        return [cut] if cut.axis in value.attrs[1] else []
    is_depth = value.op == "matmul" and cut.axis == (last if supports[0] else last - 1)
    return [cut.on(last), cut.on(last - 1)] if is_depth else []


def _moved(value: Value, cut: Cut) -> Cut | None:
    if value.op == "reshape":
        return cut.reshaped(value.operands[0].shape, value.shape)
    return cut.on(value.attrs[0].index(cut.axis)) if value.op == "transpose" else cut


def _zeros_only(value: Value, others: Sequence[Value]) -> Sequence[Value] | None:
    return () if all(is_zero(x) for x in others if x.is_float) else None


# From the operands that lack the cut, what must be finite for a result to be zero outside it. None if that will not do.
_FACTORS: dict[str, Callable[[Value, Sequence[Value]], Sequence[Value] | None]] = {
    **dict.fromkeys(("broadcast", "reshape", "transpose", "copy", "neg", "add", "sub", "select"), _zeros_only),
    "cast": lambda value, others: () if value.is_float else None,
    "reduce": lambda value, others: () if value.attrs[0] == "add" else None,
    "mul": lambda value, others: others,
    "matmul": lambda value, others: others if len(others) == 1 else None,
    "div": lambda value, others: [1 / others[0]] if others == [value.operands[1]] else None,
}
