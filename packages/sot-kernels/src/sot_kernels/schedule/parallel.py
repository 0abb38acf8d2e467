"""Which steps are divided among threads. No sum is ever divided, so results do not depend on how many there are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sot_kernels.ir.sizes import may_exceed
from sot_kernels.loops.steps import Band, Check, Loop, Step
from sot_kernels.schedule.axes import transposed_axis, vector_axis

WORK_WORTH_A_TEAM = 1 << 21  # of a program: waking a thread takes some tens of microseconds

_WORK_WORTH_SHARING = 1 << 16  # of a step, when the threads are awake
_WIDEST_STRIP = 64


def share(steps: Sequence[Step]) -> list[Step]:
    if not may_exceed(sum(step.work for step in steps), WORK_WORTH_A_TEAM):
        return list(steps)
    return [step if isinstance(step, Check) else replace(step, is_shared=_is_divisible(step)) for step in steps]


def granule(loop: Loop) -> int:
    """Threads take multiples of this many rows, which keeps their vectors whole."""
    return _WIDEST_STRIP if 0 in (vector_axis(loop), transposed_axis(loop), len(loop.shape) - 1) else 1


def _is_divisible(step: Loop | Band) -> bool:
    return (isinstance(step, Band) or bool(step.dot) or _has_rows(step)) and may_exceed(step.work, _WORK_WORTH_SHARING)


def _has_rows(loop: Loop) -> bool:
    adds_rows_up = 0 in loop.reduced or (loop.is_scatter and loop.stores[0].access.strides[0] == 0)
    return not adds_rows_up and may_exceed(loop.shape[0], granule(loop))
