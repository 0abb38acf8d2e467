"""Values whose contents are known while a program is compiled."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from sot_kernels.ir.primitives import PRIMITIVES, Array
from sot_kernels.ir.program import Program
from sot_kernels.ir.sizes import dims_in
from sot_kernels.ir.values import Value, make

_COMPARED_BY_CONTENTS = 1 << 10  # bytes


class Data:
    """An array that nobody writes any more. Two are equal if they are the same memory, or are small and alike."""

    __slots__ = ("_key", "array")

    def __init__(self, array: Array) -> None:
        self.array = array
        is_small = array.nbytes <= _COMPARED_BY_CONTENTS
        contents: Hashable = array.tobytes() if is_small else (array.ctypes.data, array.strides)
        self._key = (array.dtype, array.shape, contents)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<{self.array.nbytes} bytes>"


def data(array: Array) -> Value:
    """A constant. What depends only on constants is computed once, when the program is compiled."""
    return make("data", (), array.dtype.name, array.shape, Data(array))


def constants_in(program: Program) -> set[Value]:
    """The values that depend on no parameter and on no named size."""
    found: set[Value] = set()
    for value in program.body:
        if found.issuperset(value.operands) and not dims_in((value.attrs, value.shape)):
            found.add(value)
    return found


def ancestry(values: Iterable[Value]) -> list[Value]:
    """`values` and all that they depend on, each after its operands. Equal expressions give the same order."""
    order: dict[Value, None] = {}
    pending = [(value, False) for value in reversed(list(values))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            order[value] = None
        elif value not in order:
            pending += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(order)


def contents(constant: Value) -> Array:
    """Compute a constant with NumPy. The result may be a view of its data."""
    steps = ancestry([constant])
    last_use = {operand: value for value in steps for operand in value.operands}
    known: dict[Value, Array] = {}
    with np.errstate(all="ignore"):
        for value in steps:
            evaluate = _sliced if value.op == "slice" else PRIMITIVES[value.op].evaluate
            result = evaluate([known[operand] for operand in value.operands], *value.attrs)
            known[value] = np.asarray(result).astype(value.dtype, copy=False)
            for operand in set(value.operands):
                if last_use[operand] is value:
                    del known[operand]
    return known[constant]


def _sliced(arrays: Sequence[Array], window: Sequence[tuple[int, int, int]]) -> Array:
    """As a view, where the reference evaluator gathers."""
    onwards = arrays[0][tuple(slice(start, None, step) for start, _, step in window)]
    return onwards[tuple(slice(n) for _, n, _ in window)]
