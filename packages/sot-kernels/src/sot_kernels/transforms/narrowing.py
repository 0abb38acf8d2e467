"""Computing only the part of a value that is read, as when a classifier takes one token of the last layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from sot_kernels.ir.cuts import Cut
from sot_kernels.ir.primitives import PRIMITIVES, Span
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.values import Value, make, reshape, window

# What is read of each operand, where None stands for all of it.
Needs: TypeAlias = Sequence[Cut | None]


def narrow_values(program: Program) -> Program:
    cuts = find_cuts(program)
    if not any(value.op in ("matmul", "packed_matmul", "reduce") for value in cuts):
        return program  # all else is computed where it is read in any case

    def narrow(value: Value, operands: Sequence[Value]) -> Value:
        if value.op == "slice" and value.operands[0] in cuts:
            cut, (spans,) = cuts[value.operands[0]], value.attrs
            return window(operands[0], (Span(0, cut.length) if i == cut.axis else x for i, x in enumerate(spans)))
        if value not in cuts:
            return with_operands(value, operands)
        triples = zip(value.operands, operands, _needs(value, cuts[value]) or (), strict=False)
        parts = [need.of(new) if need and old not in cuts else new for old, new, need in triples]
        return _on_parts(value, cuts[value], parts)

    return rebuild(program, narrow)


def find_cuts(program: Program) -> Mapping[Value, Cut]:
    """The values whose readers all want the same cut, and that can be computed for it alone."""
    cuts: dict[Value, Cut] = {}
    if not any(value.op == "slice" for value in program.body):
        return cuts
    wanted: dict[Value, Cut | None] = dict.fromkeys(program.results)
    for value in reversed(program.body):
        needs: Needs = [None] * len(value.operands)
        if value.op == "slice":
            needs = [Cut.around(value.attrs[0], value.operands[0].shape)]
        elif (cut := wanted[value]) and (found := _needs(value, cut)) is not None:
            cuts[value], needs = cut, found
        for operand, need in zip(value.operands, needs, strict=True):
            wanted[operand] = need if wanted.get(operand, need) == need else None
    return cuts


def _needs(value: Value, cut: Cut) -> Needs | None:
    if not cut.fits(value.shape):
        return None
    if PRIMITIVES[value.op].elementwise:
        return [cut] * len(value.operands)
    return _NEEDS[value.op](value, cut) if value.op in _NEEDS else None


def _of_reshape(value: Value, cut: Cut) -> Needs | None:
    moved = cut.reshaped(value.shape, value.operands[0].shape)
    return [moved] if moved else None


def _of_matmul(value: Value, cut: Cut) -> Needs:
    rows, columns = range(len(value.shape))[-2:]
    return [None if cut.axis == columns else cut, None if cut.axis == rows else cut]


_NEEDS: dict[str, Callable[[Value, Cut], Needs | None]] = {
    "const": lambda value, cut: [],
    "broadcast": lambda value, cut: [None if value.operands[0].shape[cut.axis] == 1 else cut],
    "reshape": _of_reshape,
    "transpose": lambda value, cut: [cut.on(value.attrs[0][cut.axis])],
    "reduce": lambda value, cut: [cut],  # a reduced axis has one element, so it is not the one that is cut
    "matmul": _of_matmul,
    "packed_matmul": lambda value, cut: None if cut.axis == len(value.shape) - 1 else [cut, None],
}


def _on_parts(value: Value, cut: Cut, parts: Sequence[Value]) -> Value:
    shape = cut.shape(value.shape)
    if value.op == "reshape":
        return reshape(parts[0], shape)
    attrs = {"const": (value.dtype, shape, *value.attrs[2:]), "broadcast": (shape,)}.get(value.op, value.attrs)
    return make(value.op, parts, *attrs)
