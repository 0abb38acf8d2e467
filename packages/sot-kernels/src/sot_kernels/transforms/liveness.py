"""When values are last read, and the rewrites that must heed that.

A loop over chunks is often there to save memory. It reaches the compiler unrolled, and no pass may keep the large
values of its turns alive together.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from sot_kernels.ir.primitives import PRIMITIVES, VIEWS
from sot_kernels.ir.program import Program, rebuild, with_operands
from sot_kernels.ir.sizes import Size, estimate, may_exceed
from sot_kernels.ir.values import Value

_SMALL_BYTES = 64 << 10
_FREE_BYTES = 4 << 20  # that sharing may keep alive, however small the program's values are
_CHEAP = 6  # a primitive's cost: such a value is computed where it is read, and so holds no memory


def is_large(nbytes: Size) -> bool:
    """Whether memory of this size is worth freeing early. A symbolic size may turn out to be anything."""
    return may_exceed(nbytes, _SMALL_BYTES)


def last_reads(program: Program) -> dict[Value, int]:
    """For each value, the position in the body of the last one that reads it, directly or through views."""
    last = dict.fromkeys(program.results, len(program.body))
    for time, value in reversed(list(enumerate(program.body))):
        read_at = last[value] if value.op in VIEWS else time
        for operand in value.operands:
            last[operand] = max(last.get(operand, 0), read_at)
    return last


def share_within_budget(program: Program) -> Program:
    """Eliminate common subexpressions, but keep no more alive for that than the size of the largest value.

    A program that visits its chunks twice computes them again on purpose.
    """
    last, times = last_reads(program), {value: time for time, value in enumerate(program.body)}
    sizes = {value: estimate(value.nbytes) for value in program.body if _holds_memory(value)}
    budget, kept = max([_FREE_BYTES, *sizes.values()]), np.zeros(len(program.body), np.int64)
    known: dict[Hashable, tuple[Value, int]] = {}  # with the time of its last read

    def share(value: Value, operands: Sequence[Value]) -> Value:
        key = (value.op, *operands, value.attrs)
        equal, dies = known.get(key, (None, 0))
        if equal is not None and value in sizes and dies < times[value]:
            meanwhile = kept[dies : times[value]]
            if meanwhile.max() + sizes[value] > budget:
                equal = None
            else:
                meanwhile += sizes[value]
        known[key] = with_operands(value, operands) if equal is None else equal, max(dies, last[value])
        return known[key][0]

    return rebuild(program, share)


def _holds_memory(value: Value) -> bool:
    primitive = PRIMITIVES[value.op]
    is_inlined = value.op in {*VIEWS, "const", "iota"} or (primitive.elementwise and primitive.cost <= _CHEAP)
    return not is_inlined and is_large(value.nbytes)
