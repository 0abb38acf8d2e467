"""Recurrences: each turn reads all the weights, so those are what the cache must keep.

Rows never meet, and neither do the two directions of a layer. So a thread takes some rows of one direction through all
their turns, and waits for no other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from sot_kernels.ir.precisions import Packing
from sot_kernels.ir.sizes import Dim, Size, estimate
from sot_kernels.loops.fusion import must_precede
from sot_kernels.loops.steps import Access, Buffer, Loop, Recurrence
from sot_kernels.schedule import costs
from sot_kernels.schedule.axes import ordered
from sot_kernels.schedule.packed import schedule_packed
from sot_kernels.schedule.parallel import THREADS
from sot_kernels.schedule.plan import If, Nest, Step
from sot_kernels.schedule.products import as_gemm, schedule_matmul
from sot_kernels.target import Target

_LOOK_AHEAD = 24  # steps from one direction to the other


def schedule_recurrences(steps: Sequence[Step], target: Target) -> Iterator[Step]:
    target = replace(target, has_idle_adders=False)  # a turn has too few rows to repay scaling the weights
    pending = list(steps)
    while pending:
        step = pending.pop(0)
        if not isinstance(step, Recurrence):
            yield step
            continue
        before, group, after = _with_partner(step, pending[:_LOOK_AHEAD])
        pending[: len(before) + len(group) - 1 + len(after)] = after
        yield from before
        spare = THREADS * costs.RECURRENCE_ROWS - len(group) * (step.cell.shape[1] + costs.RECURRENCE_ROWS)
        if all(map(_is_worth_dividing, group)) and isinstance(spare, Dim):
            yield If(spare, (_by_columns(group, target),), (_by_rows(group, target),))
        else:
            yield _by_rows(group, target)


def _with_partner(first: Recurrence, following: Sequence[Step]) -> tuple[list[Step], list[Recurrence], list[Step]]:
    """The next recurrence joins this one if it need not wait for it. The steps between them go before or after."""
    before: list[Step] = []
    after: list[Step] = []
    for step in following:
        waits = any(must_precede(earlier, step) for earlier in (first, *after))
        if not isinstance(step, Recurrence):
            (after if waits else before).append(step)
        elif waits or step.cell.shape != first.cell.shape:
            break
        else:
            return before, [first, step], after
    return [], [first], []


def _is_worth_dividing(recurrence: Recurrence) -> bool:
    packing = _packing(recurrence.product)
    return packing is not None and packing.depth * packing.columns >= costs.WEIGHTS_WORTH_DIVIDING


def _by_columns(group: Sequence[Recurrence], target: Target) -> Step:
    """For more threads than tiles of rows: they divide each turn, and each keeps its own weights in its cache."""
    nest, (turns, rows, _) = Nest("turn"), group[0].cell.shape
    with nest.tiles(turns, is_independent=False) as (turn, _):
        nest.steps += (step for x in group for step in _scheduled(x.product.at([turn]), rows, "temporary", target))
        nest.steps += (ordered(x.cell.at([turn])) for x in group)
    return nest.finish()


def _by_rows(group: Sequence[Recurrence], target: Target) -> Step:
    nest, rows = Nest("rows"), group[0].cell.shape[1]
    with nest.tiles(rows, costs.RECURRENCE_ROWS) as (first, count), nest.tiles(len(group)) as (which, _):
        one, *other = (_turns(recurrence, first, count, target) for recurrence in group)
        nest.steps.append(If(is_first, (one,), (*other,)) if isinstance(is_first := -1 * which, Dim) else one)
    return nest.finish()


def _turns(recurrence: Recurrence, first: Size, count: Size, target: Target) -> Step:
    (turns, _, columns), (shared,) = recurrence.product.shape, recurrence.product.writes
    height = _height(recurrence.cell.shape[1])
    sums = Buffer("scratch", shared.dtype, height * columns)

    def tile(loop: Loop, turn: Size) -> Loop:
        moved = loop.map_accesses(lambda a: a._replace(buffer=sums) if a.buffer is shared else a.moved(1, first))
        return replace(moved.at([turn]), shape=(count, loop.shape[2]))

    nest = Nest("turn")
    with nest.tiles(turns, is_independent=False) as (turn, _):
        *before, product = _scheduled(tile(recurrence.product, turn), height, "scratch", target)
        nest.steps += before
        if isinstance(product, Loop) and (width := _slice_width(product, target)):
            # Odd turns start where the last one ended, with the weights that the cache has if it cannot hold all.
            is_odd = turn - 2 * nest.let("floordiv", turn, 2)
            with nest.tiles(columns, width, is_independent=False) as (start, _):
                nest.steps.append(_slice(product, start + is_odd * (columns - width - 2 * start), width))
        else:
            nest.steps.append(product)
        nest.steps.append(ordered(tile(recurrence.cell, turn)))
    return nest.finish()


def _height(rows: Size) -> int:
    return min(rows, costs.RECURRENCE_ROWS) if isinstance(rows, int) else costs.RECURRENCE_ROWS


def _packing(product: Loop) -> Packing | None:
    assert product.dot is not None
    packing: Packing | None = product.dot.attr.packing
    return packing


def _scheduled(product: Loop, most: Size, role: Literal["temporary", "scratch"], target: Target) -> list[Step]:
    """A product of at `most` so many rows. It is scheduled for a tile of them, so the bits do not depend on tiling."""
    (rows, columns), height = product.shape, _height(most)
    if _packing(product) is None and rows == height:
        return list(schedule_matmul(product, target))
    tile = replace(product, shape=(height, columns))
    if _packing(product) is None:
        loops: list[Loop] = [as_gemm(tile, target)]
    else:
        loops = [
            x for x in schedule_packed(tile.with_axes([0]) if columns == 1 else tile, target) if isinstance(x, Loop)
        ]
    rounded = {x: Buffer(role, x.dtype, estimate(x.length) // height * most) for x in loops[0].writes & loops[-1].reads}

    def placed(access: Access) -> Access:
        return access._replace(buffer=rounded[access.buffer]) if access.buffer in rounded else access

    return [replace(loop.map_accesses(placed), shape=(rows, loop.shape[1])) for loop in loops]


def _slice_width(product: Loop, target: Target) -> int:
    """0, unless the weights would crowd L2, and are packed in slices of equal width."""
    packing = _packing(product)
    if packing is None or (nbytes := 4 * math.prod(packing.words)) <= target.l2_bytes // 2:
        return 0
    widths = (costs.RECURRENCE_COLUMNS << n for n in reversed(range(4)))
    most = max(packing.columns * target.l2_bytes // (costs.RECURRENCE_SLICES * nbytes), costs.RECURRENCE_COLUMNS)
    return next((width for width in widths if width <= most and packing.columns % width == 0), 0)


def _slice(product: Loop, start: Size, width: int) -> Loop:
    part = replace(product.map_accesses(lambda access: access.moved(1, start)), shape=(product.shape[0], width))
    assert part.dot is not None
    depth = part.dot.attr
    return part.with_dot(part.dot._replace(attr=depth._replace(packing=depth.packing._replace(columns=width))))
