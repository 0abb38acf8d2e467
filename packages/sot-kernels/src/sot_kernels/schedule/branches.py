"""Parallel branches that are added up, as in a re-parameterisable block, run a tile at a time.

Each branch is a product whose epilogue adds the sum so far. With few channels they are bound by memory, and tiles keep
their common input and that sum in the cache.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sot_kernels.ir.sizes import Size, estimate, may_exceed
from sot_kernels.loops.fusion import must_precede
from sot_kernels.loops.steps import Access, Buffer, Loop
from sot_kernels.schedule import costs
from sot_kernels.schedule.plan import Gemm, Nest, Product, Stencil, Step
from sot_kernels.schedule.tiling import count_users, local_buffers
from sot_kernels.target import Target


def tile_branches(steps: Sequence[Step], target: Target) -> Iterator[Step]:
    users = count_users(steps)
    group: list[Product] = []
    waiting: list[Step] = []  # small loops since the last branch, which go before the group if it goes on
    for step in steps:
        branch = step if isinstance(step, Product) and _is_bound_by_memory(step, target) else None
        if group and branch and _continues(group, branch):
            yield from waiting
            group, waiting = [*group, branch], []
        elif group and type(step) is Loop and len(step.shape) == 1 and not any(must_precede(x, step) for x in group):
            waiting.append(step)
        else:
            yield from (*_tiled(group, users, target), *waiting)
            group, waiting = [branch] if branch else [], []
            if not group:
                yield step
    yield from (*_tiled(group, users, target), *waiting)


def _is_bound_by_memory(loop: Product, target: Target) -> bool:
    (rows, columns), dot = loop.shape[-2:], loop.product
    if not may_exceed(rows * columns, 4 * costs.cached_elements(target, dot.dtype)):
        return False
    if not isinstance(schedule := loop.schedule, Gemm):
        return isinstance(schedule, Stencil)
    is_plain = not (loop.patches or dot.attr.folds or schedule.skips_zeros or schedule.dot_columns)
    is_small = not any(may_exceed(size, costs.FEW_CHANNELS) for size in (rows, dot.attr.length))
    return is_plain and is_small


def _continues(group: Sequence[Product], loop: Product) -> bool:
    """Whether it is one more branch on the same input, and meets the others' results only point by point."""
    first, loops = group[0], [*group, loop]
    if len({(x.shape, type(x.schedule), x.product.accesses[1]) for x in (first, loop)}) > 1:
        return False
    stores = {store.access.buffer: store.access for x in loops for store in x.stores}
    operands = {buffer for x in loops for buffer in (*x.gathered, *(a.buffer for a in x.product.accesses))}
    return operands.isdisjoint(stores) and all(stores.get(a.buffer, a) == a for x in loops for a in x.accesses)


def _tiled(group: Sequence[Product], users: Counter[Buffer], target: Target) -> Sequence[Step]:
    """Depthwise branches take a few channels at a time, and pointwise ones a few pixels."""
    if len(group) < 2:
        return group
    shape, by_channels = group[0].shape, isinstance(group[0].schedule, Stencil)
    axis, across = (-2, shape[-1]) if by_channels else (-1, shape[-2])
    room = costs.cached_elements(target, group[0].product.dtype) // (4 * estimate(across))
    step = max(room, 1) if by_channels else max(room - room % costs.WIDEST_STRIP, costs.WIDEST_STRIP)
    pitch: Size = across if by_channels else step + 16
    stored = {store.access.buffer for loop in group for store in loop.stores}
    local: dict[Buffer | None, Access] = {
        buffer: Access(Buffer("scratch", buffer.dtype, pitch * (step if by_channels else across)), 0, (pitch, 1))
        for buffer in local_buffers(group, users)
        if buffer in stored
    }
    nest = Nest("branch")
    with nest.points(shape[:-2]) as point, nest.tiles(shape[axis], step) as (start, count):
        for loop in group:
            part = loop.at(point).map_accesses(lambda x: local.get(x.buffer) or x.moved(axis, start))
            nest.steps.append(replace(part, shape=(count, across) if by_channels else (across, count)))
    return [nest.finish()]
