"""Which steps are divided among threads. No sum is ever divided, so results do not depend on how many there are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sot_kernels.ir.sizes import Size, may_exceed
from sot_kernels.loops.steps import Loop, Repeat
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import transposed_axis, vector_axis
from sot_kernels.schedule.plan import For, If, Product, Step


def parallelize(steps: Sequence[Step], work: Size) -> list[Step]:
    return list(map(_marked, steps) if may_exceed(work, costs.WORK_WORTH_WAKING) else steps)


def granule(loop: Loop) -> int:
    """Threads take multiples of this many rows, which keeps their vectors whole."""
    return costs.WIDEST_STRIP if 0 in (vector_axis(loop), transposed_axis(loop), len(loop.shape) - 1) else 1


def _marked(step: Step) -> Step:
    if isinstance(step, If):
        return If(step.condition, tuple(map(_marked, step.then)), tuple(map(_marked, step.otherwise)))
    if isinstance(step, Repeat):
        return replace(step, body=tuple(map(_marked, step.body)))
    if isinstance(step, For):
        return replace(step, is_parallel=step.is_independent)
    if isinstance(step, Loop) and (isinstance(step, Product) or _has_rows(step)):
        return replace(step, is_parallel=may_exceed(step.work, costs.WORK_WORTH_DIVIDING))
    return step


def _has_rows(loop: Loop) -> bool:
    adds_rows_up = 0 in loop.reduced or (loop.is_scatter and loop.stores[0].access.strides[0] == 0)
    return not adds_rows_up and may_exceed(loop.shape[0], granule(loop))
