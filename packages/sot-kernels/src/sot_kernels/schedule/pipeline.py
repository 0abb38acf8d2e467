"""From fused loops to the steps that the code generator is given."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sot_kernels.loops.steps import Loop, Lowered
from sot_kernels.schedule.attention import tile_attention
from sot_kernels.schedule.axes import ordered, with_transpositions_first
from sot_kernels.schedule.convolutions import schedule_convolution
from sot_kernels.schedule.flattening import flatten
from sot_kernels.schedule.key_value import schedule_cache_reads
from sot_kernels.schedule.lookahead import plan_lookahead
from sot_kernels.schedule.packed import schedule_packed, share_roundings
from sot_kernels.schedule.plan import Product, Step
from sot_kernels.schedule.products import schedule_matmul
from sot_kernels.schedule.recurrences import schedule_recurrences
from sot_kernels.schedule.tiling import count_users, tile_rows
from sot_kernels.schedule.winograd_gradient import schedule_folded
from sot_kernels.target import Target


def schedule(loops: Sequence[Lowered], target: Target) -> list[Step]:
    nested = schedule_recurrences(schedule_cache_reads(list(tile_attention(loops, target)), target), target)
    steps = [step for loop in nested for step in _scheduled(loop, target)]
    steps = list(share_roundings(steps))
    return plan_lookahead(tile_rows(steps, count_users(steps)))


def _scheduled(step: Step, target: Target) -> Iterable[Step]:
    if not isinstance(step, Loop) or isinstance(step, Product):
        return [step]
    if step.patches:
        return schedule_convolution(step, target)
    if step.dot and step.dot.attr.packing:
        return schedule_packed(step, target)
    if step.dot and step.dot.attr.folds:
        return schedule_folded(step, target)
    if step.dot:
        return schedule_matmul(step, target)
    return (part for loop in with_transpositions_first(ordered(step)) for part in flatten(loop))
