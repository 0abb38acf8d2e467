"""A recurrence as two loops whose first axis is the turn: its product, and its cell."""

from __future__ import annotations

from collections.abc import Sequence

from sot_kernels.ir.recurrence import Assignment, count_parts
from sot_kernels.ir.sizes import Size
from sot_kernels.ir.values import Value
from sot_kernels.loops.steps import Access, Body, Buffer, Depth, Instr, Loop, Recurrence, Store


def lower_turns(value: Value, states: Access, weights: Access, sequences: Sequence[Access]) -> Recurrence:
    """The accesses are those of the recurrence's result and of its operands, each with that value's own axes."""
    (cell, reverse, packing), turns, rows = value.attrs, value.shape[0] - 1, value.shape[1]
    depth, columns = (packing.depth, packing.columns) if packing else value.operands[1].shape

    def in_turns(access: Access, last: Size) -> Access:
        if not reverse:
            return access
        return access.moved(0, last)._replace(strides=(-1 * access.strides[0], *access.strides[1:]))

    def parts(access: Access, number: int) -> list[Access]:
        return [access.moved(2, part * cell.width) for part in range(number)]

    old = in_turns(states, turns)
    sums = Access(Buffer("temporary", value.dtype, rows * columns), 0, (0, columns, 1))
    down, across = (0, packing.words[1]) if packing else weights.strides
    operands = old._replace(strides=(*old.strides[:2], 0)), weights._replace(strides=(0, 0, across))
    dot = Instr("dot", value.dtype, (), operands, Depth(depth, 1, down, packing=packing))
    product = Loop((turns, rows, columns), (dot,), (Store(sums, 0),))

    places = [*parts(old, cell.parts[0]), *parts(sums, cell.parts[1])]
    for sequence, access in zip(value.operands[2:], sequences, strict=True):
        places += parts(in_turns(access, turns - 1), count_parts(sequence.shape[2], cell.width))
    body = Body()

    def position(x: int | Access) -> int:
        """A parameter is loaded only if it is read."""
        return x if isinstance(x, int) else body.add(Instr("load", value.dtype, (), (x,)))

    def assign(assignment: Assignment, args: list[int | Access]) -> int:
        op, _, attrs, dtype = assignment
        if op == "copy":
            return position(args[0])
        return body.add(Instr(op, dtype, tuple(map(position, args)), attr=attrs[-1] if op == "const" else None))

    results = [position(x) for x in cell.run(places, assign)]
    stores = tuple(map(Store, parts(old.moved(0, 1), len(results)), results))
    return Recurrence(product, Loop((turns, rows, cell.width), body.finish(), stores))
